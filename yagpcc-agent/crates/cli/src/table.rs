//! Lays rows out in columns, and on a terminal makes them fit it.

use std::io::{self, IsTerminal};

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};
use yagpcc_model::sql::split_cut_ending;
use yagpcc_present::{Cell, Tone, text::one_line};

/// The width at which an elastic text is cut when the output is no terminal. CSV and JSON have it whole.
const MAX_PIPED_TEXT_WIDTH: usize = 60;
/// Other columns are dropped before an elastic text gets narrower than this.
const MIN_TEXT_WIDTH: usize = 24;
/// The columns that a narrow terminal may lose, first to last. Those that commands take as arguments stay.
const DISPENSABLE: [&str; 29] = [
    "written",
    "session_cpu",
    "rows",
    "version",
    "application",
    "xact",
    "resent",
    "failures",
    "spill",
    "database",
    "clock",
    "group",
    "write/s",
    "net/s",
    "wait",
    "memory",
    "spill/s",
    "read",
    "remaining",
    "blocked",
    "holders",
    "since",
    "status",
    "user",
    "read/s",
    "progress",
    "calls",
    "mean",
    "cpu",
];

const BOLD: &str = "\x1b[1m";
const RED: &str = "\x1b[31m";
const YELLOW: &str = "\x1b[33m";
const RESET: &str = "\x1b[0m";

/// What a table is drawn on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Screen {
    /// The width of a terminal; `None` for a pipe or a file.
    width: Option<usize>,
    has_colour: bool,
}

impl Screen {
    pub const fn plain(width: usize) -> Self {
        Self { width: Some(width), has_colour: false }
    }

    /// The same screen, on which lines may wrap.
    pub const fn of_any_width(self) -> Self {
        Self { width: None, ..self }
    }

    pub fn of_stdout() -> Self {
        let size = rustix::termios::tcgetwinsize(io::stdout()).ok();
        let is_plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_some_and(|value| value == "dumb");
        Self {
            width: size.map(|size| size.ws_col.into()).filter(|&width| width > 0),
            has_colour: io::stdout().is_terminal() && !is_plain,
        }
    }
}

struct TableColumn<'a> {
    name: &'a str,
    /// The heading, and then the escaped text of each row.
    texts: Vec<String>,
    width: usize,
    is_figure: bool,
    is_elastic: bool,
}

impl<'a> TableColumn<'a> {
    fn new(name: &'a str, index: usize, rows: &[Vec<Cell>]) -> Self {
        let cells = || rows.iter().map(|row| &row[index]);
        let mut texts = vec![one_line(&name.to_uppercase())];
        texts.extend(cells().map(|cell| one_line(&cell.readable)));
        Self {
            name,
            width: texts.iter().map(|text| text.width()).max().unwrap_or(0),
            texts,
            is_figure: cells().any(|cell| cell.is_figure),
            is_elastic: cells().any(|cell| cell.is_elastic),
        }
    }

    /// The column's part of a line, cut, coloured and padded. Line 0 is the heading.
    fn render(&self, line: usize, screen: Screen) -> String {
        let mut text = cut(&self.texts[line], self.width);
        let padding = " ".repeat(self.width.saturating_sub(text.width()));
        let style = if line == 0 { Some(BOLD) } else { colour(self.name, &text) };
        if screen.has_colour
            && let Some(style) = style
        {
            text = format!("{style}{text}{RESET}");
        }
        if self.is_figure { padding + &text } else { text + &padding }
    }
}

/// Cuts a text to a width on the screen, ending it with an ellipsis. The template of a statement that was
/// cut when it was read keeps the ending that says so.
fn cut(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    let (_, ending) = split_cut_ending(text);
    let ending = if ending.len() < width { ending } else { "" };
    let mut used = ending.len();
    let fits = |character: &char| {
        used += character.width().unwrap_or(0);
        used < width
    };
    text.chars().take_while(fits).chain(['…']).chain(ending.chars()).collect()
}

fn colour(column: &str, text: &str) -> Option<&'static str> {
    if !["state", "status"].contains(&column) {
        return None;
    }
    match Tone::of(text) {
        Tone::Bad => Some(RED),
        Tone::Warning => Some(YELLOW),
        Tone::Good | Tone::Quiet => None,
    }
}

/// Drops columns, and narrows the text, until a line is no wider than `room`.
fn fit(columns: &mut Vec<TableColumn>, room: usize, sorted_by: &str) {
    // Each column is counted with a space after it. The last has none, hence `room + 1`.
    let min_width = |column: &TableColumn| {
        1 + if column.is_elastic { column.width.min(MIN_TEXT_WIDTH) } else { column.width }
    };
    for name in DISPENSABLE.into_iter().filter(|name| *name != sorted_by) {
        if columns.iter().map(min_width).sum::<usize>() > room + 1 {
            columns.retain(|column| column.name != name || column.is_elastic);
        }
    }
    let fixed: usize =
        columns.iter().map(|column| 1 + if column.is_elastic { 0 } else { column.width }).sum();
    for column in columns.iter_mut().filter(|column| column.is_elastic) {
        column.width = column.width.min((room + 1).saturating_sub(fixed)).max(column.name.len());
    }
}

/// Lays out a table, with no line break at its end. The column `sorted_by` is never dropped.
pub fn render(screen: Screen, header: &[&str], rows: &[Vec<Cell>], sorted_by: &str) -> String {
    let mut columns: Vec<_> =
        header.iter().enumerate().map(|(index, name)| TableColumn::new(name, index, rows)).collect();
    if let Some(room) = screen.width {
        fit(&mut columns, room, sorted_by);
    } else {
        for column in columns.iter_mut().filter(|column| column.is_elastic) {
            column.width = column.width.min(MAX_PIPED_TEXT_WIDTH);
        }
    }
    let render_line = |line: usize| {
        let cells: Vec<_> = columns.iter().map(|column| column.render(line, screen)).collect();
        cells.join(" ").trim_end().to_owned()
    };
    (0..=rows.len()).map(render_line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colour_takes_no_width_and_only_the_table_adds_it() {
        let rows = [vec![Cell::text("error"), Cell::text("\x1b[2J")]];
        let table = render(Screen { width: None, has_colour: true }, &["status", "user"], &rows, "");
        assert_eq!(table, format!("{BOLD}STATUS{RESET} {BOLD}USER{RESET}\n{RED}error{RESET}  \\u{{1b}}[2J"));
    }

    #[test]
    fn a_shortened_template_still_shows_that_its_text_was_cut() {
        assert_eq!(cut("select a, b, c from t /* cut */", 20), "select a,… /* cut */");
        assert_eq!(cut("select a, b, c from t /* cut */", 7), "select…");
    }

    #[test]
    fn a_narrow_terminal_loses_the_least_columns_and_then_text() {
        let header = ["key", "written", "read", "status", "query"];
        let rows = [vec![
            Cell::text("1-2-3"),
            Cell::count(1),
            Cell::count(22),
            Cell::text("error"),
            Cell::elastic(&"漢\n".repeat(40)),
        ]];
        let on = |width| render(Screen { width, has_colour: false }, &header, &rows, "written");
        assert!(on(None).starts_with("KEY   WRITTEN READ STATUS QUERY\n1-2-3       1   22 error  漢 漢 "));
        assert!(on(Some(48)).starts_with("KEY   WRITTEN STATUS QUERY\n") && !on(Some(200)).contains('…'));
        assert!((20..120).all(|width| on(Some(width)).lines().all(|line| line.width() <= width)));
    }
}
