//! Tables, JSON and CSV. Whatever users wrote stays text in all three.

use std::io::{self, Write};

use anyhow::{Context, Result};
use prost_reflect::{DescriptorPool, DynamicMessage};
use yagpcc_present::{Cell, text::is_unsafe};

use crate::{table, table::Screen};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// For people: readable units, and ? for what was not measured
    Table,
    /// The API's own reply
    Json,
    /// Seconds and bytes, and an empty cell for what was not measured
    Csv,
}

/// The text of a cell in CSV. Unsafe characters become spaces, and a leading apostrophe keeps a spreadsheet
/// from running the text as a formula.
fn csv_cell(cell: &Cell) -> String {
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

/// Prints a line as it is, so users' text must have been escaped. Unlike `println!`, it does not panic on a
/// closed pipe.
pub fn print_line(line: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

/// Prints rows as CSV, or else as a table.
pub fn print_rows(format: Format, header: &[&str], rows: &[Vec<Cell>]) -> Result<()> {
    print_sorted_rows(format, header, rows, "")
}

/// Like [`print_rows`], but a narrow terminal keeps the column `sorted_by`.
pub fn print_sorted_rows(format: Format, header: &[&str], rows: &[Vec<Cell>], sorted_by: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    if format == Format::Csv {
        let mut csv = csv::Writer::from_writer(Vec::new());
        csv.write_record(header)?;
        for row in rows {
            csv.write_record(row.iter().map(csv_cell))?;
        }
        return Ok(out.write_all(&csv.into_inner()?)?);
    }
    Ok(writeln!(out, "{}", table::render(Screen::of_stdout(), header, rows, sorted_by))?)
}

/// Prints a message in the standard JSON form of protobuf, as grpcurl does.
pub fn print_json(type_name: &str, message: &impl prost::Message) -> Result<()> {
    let descriptor = DescriptorPool::decode(yagpcc_proto::DESCRIPTORS)?
        .get_message_by_name(type_name)
        .context("unknown message")?;
    let json = serde_json::to_string_pretty(&DynamicMessage::decode(descriptor, &*message.encode_to_vec())?)?;
    // JSON allows some characters that a terminal would act on, and also allows escaping them.
    let escape = |character: char| {
        if is_unsafe(character) && character != '\n' {
            format!("\\u{:04x}", u32::from(character))
        } else {
            character.into()
        }
    };
    Ok(writeln!(io::stdout(), "{}", json.chars().map(escape).collect::<String>())?)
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
            assert_eq!(csv_cell(&cell), written);
        }
    }
}
