//! Users' text, made harmless to a terminal or a spreadsheet.

use crate::Cell;

/// Whether a character must not be printed as it is. Control characters could drive the terminal, and
/// direction overrides could disguise a text.
pub fn is_unsafe(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes every unsafe character, line breaks included.
pub fn one_line(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Escapes every unsafe character but line breaks, and turns tabs into spaces.
pub fn lines(text: &str) -> String {
    text.lines().map(|line| one_line(&line.replace('\t', "    "))).collect::<Vec<_>>().join("\n")
}

/// The text of a cell in CSV. Unsafe characters become spaces, and a leading apostrophe keeps a spreadsheet
/// from running the text as a formula.
pub fn csv_text(cell: &Cell) -> String {
    let text: String = cell
        .exact
        .chars()
        .map(
            |character| {
                if is_unsafe(character) && !matches!(character, '\n' | '\t') { ' ' } else { character }
            },
        )
        .collect();
    if !cell.is_figure && text.trim_start().starts_with(['=', '+', '-', '@']) {
        format!("'{text}")
    } else {
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_in_csv_is_never_a_formula() {
        for (cell, written) in [
            (Cell::text("=1+1"), "'=1+1"),
            (Cell::text("\r@x"), "' @x"),
            (Cell::text("a\n\x1bb"), "a\n b"),
            (Cell::count(-1), "-1"),
            (Cell::missing(), ""),
        ] {
            assert_eq!(csv_text(&cell), written);
        }
    }
}
