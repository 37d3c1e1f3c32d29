//! What `top` shows, and what each key does to that.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use yagpcc_proto::QueryKey;

use super::{
    calls::{TopSnapshot, TopView},
    rows::{self, Rates, SORT_COLUMNS, TopRow, TopTable},
};

const PAGE_ROWS: isize = 10;

/// What the last line is asking for.
#[derive(Default)]
pub enum Prompt {
    #[default]
    None,
    Filter,
    /// Whether to cancel this statement, as it was when the key was pressed, whatever the list has done
    /// since.
    Cancel(QueryKey, String),
}

/// What a key asks of the event loop.
pub enum KeyEffect {
    Quit,
    Refresh,
    Cancel(QueryKey),
}

#[derive(Default)]
pub struct TopState {
    pub view: TopView,
    /// Where Esc leads from a query.
    came_from: TopView,
    pub snapshot: Option<TopSnapshot>,
    pub table: TopTable,
    rates: Rates,
    /// The id of the selected row; `None` keeps the selection on the first.
    selected: Option<i64>,
    /// How many columns to the right of the CPU the sort column is, wrapping around.
    sort_offset: usize,
    pub filter: String,
    pub is_paused: bool,
    pub prompt: Prompt,
    /// Why the last fetch failed; empty if it did not.
    pub error: String,
    /// A message for the last line, which stays until the next key.
    pub notice: String,
}

impl TopState {
    /// Whether to fetch. A paused screen still needs the first snapshot of a new view.
    pub fn needs_snapshot(&self) -> bool {
        !self.is_paused || self.snapshot.as_ref().is_none_or(|snapshot| snapshot.view != self.view)
    }

    /// The index of the sort column in [`SORT_COLUMNS`].
    pub const fn sorted_by(&self) -> usize {
        (self.sort_offset + 1) % SORT_COLUMNS.len()
    }

    /// Applies the result of a fetch. After an error, the last snapshot stays on the screen.
    pub fn apply(&mut self, snapshot: Result<TopSnapshot, String>) {
        match snapshot {
            Err(why) => self.error = why,
            Ok(_) if !self.needs_snapshot() => {}
            Ok(snapshot) => {
                self.table = match snapshot.view {
                    TopView::Queries => rows::queries(&snapshot.sessions, &mut self.rates),
                    TopView::Blocking => rows::blocking(&snapshot.sessions),
                    TopView::Query(_) => snapshot.query.as_ref().map(rows::segments).unwrap_or_default(),
                };
                self.snapshot = Some(snapshot);
                self.error.clear();
            }
        }
    }

    /// The rows to show, filtered and sorted, and the index of the selected one.
    pub fn rows(&self) -> (Vec<&TopRow>, usize) {
        let wanted = self.filter.to_lowercase();
        let by = self.sorted_by();
        let matches = |row: &&TopRow| {
            wanted.is_empty()
                || row
                    .cells
                    .iter()
                    .any(|cell| !cell.is_figure && cell.readable.to_lowercase().contains(&wanted))
        };
        let mut rows: Vec<_> =
            self.table.rows.iter().filter(|row| self.view != TopView::Queries || matches(row)).collect();
        rows.sort_by(|left, right| right.figures[by].total_cmp(&left.figures[by]));
        let index = rows.iter().position(|row| Some(row.id) == self.selected).unwrap_or(0);
        (rows, index)
    }

    fn move_selection(&mut self, by: isize) {
        let (rows, index) = self.rows();
        self.selected = rows.get(index.saturating_add_signed(by)).or(rows.last()).map(|row| row.id);
    }

    /// The statement that a key would act on, with its text.
    fn target(&self) -> Option<(QueryKey, String)> {
        if let TopView::Query(key) = self.view {
            let stat = self.snapshot.as_ref()?.query.as_ref()?.query_stat.as_ref()?;
            return Some((key, stat.query_info.as_ref()?.query_text.clone()));
        }
        let (rows, index) = self.rows();
        rows.get(index).and_then(|row| Some((row.key?, row.text.clone())))
    }

    fn idle_selection(&self) -> Option<i64> {
        let (rows, index) = self.rows();
        rows.get(index).filter(|row| row.is_idle).map(|row| row.id)
    }

    fn open(&mut self, view: TopView) -> KeyEffect {
        self.came_from = self.view;
        self.view = view;
        self.table = TopTable::default();
        self.snapshot = None;
        KeyEffect::Refresh
    }

    pub fn on_key(&mut self, key: KeyEvent) -> Option<KeyEffect> {
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return (key.code == KeyCode::Char('c')).then_some(KeyEffect::Quit);
        }
        self.notice.clear();
        match (std::mem::take(&mut self.prompt), key.code) {
            (Prompt::Cancel(key, _), KeyCode::Char('y' | 'Y')) => return Some(KeyEffect::Cancel(key)),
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
            (Prompt::None, code) => return self.on_command_key(code),
        }
        None
    }

    fn on_command_key(&mut self, code: KeyCode) -> Option<KeyEffect> {
        match (code, self.view) {
            (KeyCode::Char('q'), _) => return Some(KeyEffect::Quit),
            (KeyCode::Esc, TopView::Query(_)) => return Some(self.open(self.came_from)),
            (KeyCode::Esc | KeyCode::Char('b'), TopView::Blocking) => {
                return Some(self.open(TopView::Queries));
            }
            (KeyCode::Char('b'), _) => return Some(self.open(TopView::Blocking)),
            (KeyCode::Enter, TopView::Queries | TopView::Blocking) => {
                return self.target().map(|(key, _)| self.open(TopView::Query(key)));
            }
            (KeyCode::Char('c'), _) if let Some(id) = self.idle_selection() => {
                self.notice = format!("It runs nothing; `yagpcc terminate {id}` ends it and its transaction");
            }
            (KeyCode::Char('c'), _) => {
                self.prompt = self.target().map_or(Prompt::None, |(key, text)| Prompt::Cancel(key, text));
            }
            (KeyCode::Char('/'), TopView::Queries) => self.prompt = Prompt::Filter,
            (KeyCode::Esc, TopView::Queries) => self.filter.clear(),
            (KeyCode::Char('s') | KeyCode::Right, _) => {
                self.sort_offset = (self.sort_offset + 1) % SORT_COLUMNS.len();
            }
            (KeyCode::Left, _) => {
                self.sort_offset = (self.sort_offset + SORT_COLUMNS.len() - 1) % SORT_COLUMNS.len();
            }
            (KeyCode::Char(' ' | 'p'), _) => self.is_paused = !self.is_paused,
            (KeyCode::Up | KeyCode::Char('k'), _) => self.move_selection(-1),
            (KeyCode::Down | KeyCode::Char('j'), _) => self.move_selection(1),
            (KeyCode::PageUp, _) => self.move_selection(-PAGE_ROWS),
            (KeyCode::PageDown, _) => self.move_selection(PAGE_ROWS),
            (KeyCode::Home, _) => self.selected = None,
            (KeyCode::End, _) => self.move_selection(isize::MAX),
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use yagpcc_proto::{QueryDesc, SessionKey, SessionState};

    use super::*;

    fn key_of(ssid: i32) -> QueryKey {
        QueryKey { tmid: 1, ssid, ccnt: 1 }
    }

    fn show_running(state: &mut TopState, ids: &[i32]) {
        let session = |&id: &i32| SessionState {
            session_key: Some(SessionKey { sess_id: id.into(), tm_id: 1 }),
            running_query: Some(key_of(id)),
            running_queries_stack: vec![QueryDesc::default()],
            ..SessionState::default()
        };
        state
            .apply(Ok(TopSnapshot { sessions: ids.iter().map(session).collect(), ..TopSnapshot::default() }));
    }

    fn type_keys(state: &mut TopState, keys: &str) {
        for key in keys.chars() {
            state.on_key(KeyCode::Char(key).into());
        }
    }

    #[test]
    fn keys_move_the_selection_within_the_rows_that_match() {
        for (keys, selected) in [("", 1), ("j", 2), ("jjjj", 3), ("jkk", 1), ("/3", 3)] {
            let mut state = TopState::default();
            show_running(&mut state, &[1, 2, 3]);
            type_keys(&mut state, keys);
            let (rows, index) = state.rows();
            assert_eq!(rows[index].id, selected, "{keys}");
        }
    }

    #[test]
    fn a_cancel_is_of_the_statement_that_was_asked_about() {
        let mut state = TopState::default();
        show_running(&mut state, &[1, 2]);
        type_keys(&mut state, "c");
        show_running(&mut state, &[2]);
        let effect = state.on_key(KeyCode::Char('y').into());
        assert!(matches!(effect, Some(KeyEffect::Cancel(key)) if key == key_of(1)));
    }

    #[test]
    fn a_paused_screen_changes_only_with_its_view() {
        let mut state = TopState::default();
        show_running(&mut state, &[1]);
        type_keys(&mut state, "p");
        show_running(&mut state, &[1, 2]);
        assert_eq!(state.table.rows.len(), 1);
        type_keys(&mut state, "b");
        assert!(state.needs_snapshot());
    }
}
