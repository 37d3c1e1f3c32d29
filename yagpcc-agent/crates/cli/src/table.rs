//! Lays rows out in columns, and on a terminal makes them fit it.

use std::io::{self, IsTerminal};

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};
use yagpcc_present::Tone;

use crate::output::{Cell, one_line};

/// Off a terminal, a text is cut here; CSV and JSON have it whole.
const PIPED_TEXT_WIDTH: usize = 60;
/// Columns go before a text gets less than this.
const LEAST_TEXT_WIDTH: usize = 24;
/// In the order that they go. Those that commands take as arguments stay.
const DISPENSABLE: [&str; 23] = [
    "written",
    "session_cpu",
    "rows",
    "version",
    "application",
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
    "status",
    "user",
    "read/s",
    "calls",
    "mean",
    "cpu",
];

const BOLD: &str = "\x1b[1m";
const RED: &str = "\x1b[31m";
const YELLOW: &str = "\x1b[33m";
const PLAIN: &str = "\x1b[0m";

#[derive(Clone, Copy, Debug, Default)]
pub struct Screen {
    /// `None` unless it is a terminal.
    width: Option<usize>,
    has_colour: bool,
}

impl Screen {
    pub const fn plain(width: usize) -> Self {
        Self { width: Some(width), has_colour: false }
    }

    pub fn of_stdout() -> Self {
        let size = rustix::termios::tcgetwinsize(io::stdout()).ok();
        let is_plain = std::env::var_os("NO_COLOR").is_some_and(|it| !it.is_empty())
            || std::env::var_os("TERM").is_some_and(|it| it == "dumb");
        Self {
            width: size.map(|size| size.ws_col.into()).filter(|&width| width > 0),
            has_colour: io::stdout().is_terminal() && !is_plain,
        }
    }
}

struct Column<'a> {
    name: &'a str,
    /// The header first.
    texts: Vec<String>,
    width: usize,
    is_figure: bool,
    is_elastic: bool,
}

fn cut(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    let mut used = 0;
    let fits = |character: &char| {
        used += character.width().unwrap_or(0);
        used < width
    };
    text.chars().take_while(fits).chain(['…']).collect()
}

fn colour(column: &str, text: &str) -> Option<&'static str> {
    match ["state", "status"].contains(&column).then(|| Tone::of(text))? {
        Tone::Bad => Some(RED),
        Tone::Warning => Some(YELLOW),
        Tone::Good | Tone::Quiet => None,
    }
}

/// Drops columns, and narrows the text, until a line is no wider than `room`.
fn fit(columns: &mut Vec<Column>, room: usize, sorted_by: &str) {
    let least = |column: &Column| {
        1 + if column.is_elastic { column.width.min(LEAST_TEXT_WIDTH) } else { column.width }
    };
    for name in DISPENSABLE.into_iter().filter(|name| *name != sorted_by) {
        if columns.iter().map(least).sum::<usize>() > room + 1 {
            columns.retain(|column| column.name != name || column.is_elastic);
        }
    }
    let fixed: usize =
        columns.iter().map(|column| 1 + if column.is_elastic { 0 } else { column.width }).sum();
    for column in columns.iter_mut().filter(|column| column.is_elastic) {
        column.width = column.width.min((room + 1).saturating_sub(fixed)).max(column.name.len());
    }
}

/// The column `sorted_by` is never dropped.
pub fn render(screen: Screen, header: &[&str], rows: &[Vec<Cell>], sorted_by: &str) -> String {
    let column = |(place, &name): (usize, &&'_ str)| {
        let cells = || rows.iter().map(move |row| &row[place]);
        let texts: Vec<_> =
            [name.to_uppercase()].into_iter().chain(cells().map(|cell| one_line(&cell.readable))).collect();
        let width = texts.iter().map(|text| text.width()).max().unwrap_or(0);
        (texts, width, cells().any(|cell| cell.is_figure), cells().any(|cell| cell.is_elastic))
    };
    let columns = header.iter().enumerate().map(column).zip(header);
    let mut columns: Vec<_> = columns
        .map(|((texts, width, is_figure, is_elastic), name)| Column {
            name,
            texts,
            width,
            is_figure,
            is_elastic,
        })
        .collect();
    match screen.width {
        Some(room) => fit(&mut columns, room, sorted_by),
        None => columns
            .iter_mut()
            .filter(|it| it.is_elastic)
            .for_each(|it| it.width = it.width.min(PIPED_TEXT_WIDTH)),
    }
    let line = |row: usize| {
        let cell = |column: &Column| {
            let text = cut(&column.texts[row], column.width);
            let padding = " ".repeat(column.width.saturating_sub(text.width()));
            let style =
                if row == 0 { Some(BOLD) } else { colour(column.name, &text) }.filter(|_| screen.has_colour);
            let text = style.map_or_else(|| text.clone(), |style| format!("{style}{text}{PLAIN}"));
            if column.is_figure { padding + &text } else { text + &padding }
        };
        columns.iter().map(cell).collect::<Vec<_>>().join(" ").trim_end().to_owned()
    };
    (0..=rows.len()).map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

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
