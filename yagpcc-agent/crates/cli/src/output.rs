//! Tables, JSON and CSV. Whatever users wrote stays text in all three.

use std::io::{self, Write};

use anyhow::{Context, Result};
use prost_reflect::{DescriptorPool, DynamicMessage};
use yagpcc_present::{
    Cell,
    text::{csv_text, is_unsafe},
};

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

/// Lists the marks in a row, each after the name of its column, as in `calls:sampled cpu:partial`.
pub fn marks_cell(header: &[&str], row: &[Cell]) -> Cell {
    let marks = header
        .iter()
        .zip(row)
        .flat_map(|(column, cell)| cell.marks.iter().map(move |mark| format!("{column}:{}", mark.name())));
    Cell::text(marks.collect::<Vec<_>>().join(" "))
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
            csv.write_record(row.iter().map(csv_text))?;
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
    print_json_text(&serde_json::to_string_pretty(&DynamicMessage::decode(
        descriptor,
        &*message.encode_to_vec(),
    )?)?)
}

pub fn print_json_text(json: &str) -> Result<()> {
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
