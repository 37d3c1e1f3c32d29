//! What `top` shows, and what each key does to that.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use yagpcc_proto::QueryKey;

use super::{
    fetch::Picture,
    rows::{self, FIGURES, Rates, Row, Table},
};

const PAGE: isize = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum View {
    #[default]
    Queries,
    Blocking,
    Query(QueryKey),
}

#[derive(Default)]
pub enum Prompt {
    #[default]
    None,
    Filter,
    /// The statement as it was when the key was pressed, whatever the list has done since.
    Cancel(QueryKey, String),
}

pub enum Request {
    Quit,
    Refresh,
    Cancel(QueryKey),
}

#[derive(Default)]
pub struct State {
    pub view: View,
    /// Where Esc leads from a query.
    came_from: View,
    pub picture: Option<Picture>,
    pub table: Table,
    rates: Rates,
    selected: Option<i64>,
    /// Steps from the CPU among the figures.
    sort: usize,
    pub filter: String,
    pub is_paused: bool,
    pub prompt: Prompt,
    /// Why the picture is old.
    pub error: String,
    pub notice: String,
}

impl State {
    pub fn wants_news(&self) -> bool {
        !self.is_paused || self.picture.as_ref().is_none_or(|picture| picture.view != self.view)
    }

    pub const fn sorted_by(&self) -> usize {
        (self.sort + 1) % FIGURES.len()
    }

    pub fn take(&mut self, picture: Result<Picture, String>) {
        match picture {
            Err(why) => self.error = why,
            Ok(_) if !self.wants_news() => {}
            Ok(picture) => {
                self.table = match picture.view {
                    View::Queries => rows::queries(&picture.sessions, &mut self.rates),
                    View::Blocking => rows::blocking(&picture.sessions),
                    View::Query(_) => picture.query.as_ref().map(rows::segments).unwrap_or_default(),
                };
                (self.picture, self.error) = (Some(picture), String::new());
            }
        }
    }

    /// Filtered and sorted, with the place of the selected one.
    pub fn rows(&self) -> (Vec<&Row>, usize) {
        let (wanted, by) = (self.filter.to_lowercase(), self.sorted_by());
        let matches = |row: &&Row| {
            wanted.is_empty()
                || row
                    .cells
                    .iter()
                    .any(|cell| !cell.is_figure && cell.readable.to_lowercase().contains(&wanted))
        };
        let mut rows: Vec<_> =
            self.table.rows.iter().filter(|row| self.view != View::Queries || matches(row)).collect();
        rows.sort_by(|a, b| b.figures[by].total_cmp(&a.figures[by]));
        let place = rows.iter().position(|row| Some(row.id) == self.selected).unwrap_or(0);
        (rows, place)
    }

    fn step(&mut self, by: isize) {
        let (rows, place) = self.rows();
        self.selected = rows.get(place.saturating_add_signed(by)).or(rows.last()).map(|row| row.id);
    }

    /// The statement that a key would act on, with its text.
    fn target(&self) -> Option<(QueryKey, String)> {
        if let View::Query(key) = self.view {
            let stat = self.picture.as_ref()?.query.as_ref()?.query_stat.as_ref()?;
            return Some((key, stat.query_info.as_ref()?.query_text.clone()));
        }
        let (rows, place) = self.rows();
        rows.get(place).and_then(|row| Some((row.key?, row.text.clone())))
    }

    fn idle_selection(&self) -> Option<i64> {
        let (rows, place) = self.rows();
        rows.get(place).filter(|row| row.is_idle).map(|row| row.id)
    }

    fn open(&mut self, view: View) -> Request {
        (self.came_from, self.view, self.table, self.picture) = (self.view, view, Table::default(), None);
        Request::Refresh
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Request> {
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return (key.code == KeyCode::Char('c')).then_some(Request::Quit);
        }
        self.notice.clear();
        match (std::mem::take(&mut self.prompt), key.code) {
            (Prompt::Cancel(key, _), KeyCode::Char('y' | 'Y')) => return Some(Request::Cancel(key)),
            (Prompt::Cancel(..), _) => self.notice = "nothing was done".into(),
            (Prompt::Filter, KeyCode::Enter) => {}
            (Prompt::Filter, KeyCode::Esc) => self.filter.clear(),
            (Prompt::Filter, code) => {
                self.filter.extend(code.as_char());
                if code == KeyCode::Backspace {
                    self.filter.pop();
                }
                self.prompt = Prompt::Filter;
            }
            (Prompt::None, code) => return self.command(code),
        }
        None
    }

    fn command(&mut self, code: KeyCode) -> Option<Request> {
        match (code, self.view) {
            (KeyCode::Char('q'), _) => return Some(Request::Quit),
            (KeyCode::Esc, View::Query(_)) => return Some(self.open(self.came_from)),
            (KeyCode::Esc | KeyCode::Char('b'), View::Blocking) => return Some(self.open(View::Queries)),
            (KeyCode::Char('b'), _) => return Some(self.open(View::Blocking)),
            (KeyCode::Enter, View::Queries | View::Blocking) => {
                return self.target().map(|(key, _)| self.open(View::Query(key)));
            }
            (KeyCode::Char('c'), _) if let Some(id) = self.idle_selection() => {
                self.notice = format!("It runs nothing; `yagpcc terminate {id}` ends it and its transaction");
            }
            (KeyCode::Char('c'), _) => {
                self.prompt = self.target().map_or(Prompt::None, |(key, text)| Prompt::Cancel(key, text));
            }
            (KeyCode::Char('/'), View::Queries) => self.prompt = Prompt::Filter,
            (KeyCode::Esc, View::Queries) => self.filter.clear(),
            (KeyCode::Char('s') | KeyCode::Right, _) => self.sort = (self.sort + 1) % FIGURES.len(),
            (KeyCode::Left, _) => self.sort = (self.sort + FIGURES.len() - 1) % FIGURES.len(),
            (KeyCode::Char(' ' | 'p'), _) => self.is_paused = !self.is_paused,
            (KeyCode::Up | KeyCode::Char('k'), _) => self.step(-1),
            (KeyCode::Down | KeyCode::Char('j'), _) => self.step(1),
            (KeyCode::PageUp, _) => self.step(-PAGE),
            (KeyCode::PageDown, _) => self.step(PAGE),
            (KeyCode::Home, _) => self.selected = None,
            (KeyCode::End, _) => self.step(isize::MAX),
            _ => {}
        }
        None
    }
}
