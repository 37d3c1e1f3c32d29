//! Tables, JSON and CSV. Whatever users wrote stays text in all three.

use std::io::{self, Write};

use anyhow::{Context, Result};
use prost_reflect::{DescriptorPool, DynamicMessage};
use yagpcc_present::text::is_unsafe;
pub use yagpcc_present::{
    Cell,
    text::{lines, one_line},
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

/// An apostrophe keeps a spreadsheet from running the cell as a formula.
fn csv_cell(cell: &Cell) -> String {
    let text: String =
        cell.exact.chars().map(|c| if is_unsafe(c) && !matches!(c, '\n' | '\t') { ' ' } else { c }).collect();
    if !cell.is_figure && text.trim_start().starts_with(['=', '+', '-', '@']) {
        format!("'{text}")
    } else {
        text
    }
}

/// Unlike `println!`, it does not panic on a closed pipe.
pub fn print_line(line: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

pub fn print_rows(format: Format, header: &[&str], rows: &[Vec<Cell>]) -> Result<()> {
    print_sorted_rows(format, header, rows, "")
}

/// A narrow terminal keeps the column `sorted_by`.
pub fn print_sorted_rows(format: Format, header: &[&str], rows: &[Vec<Cell>], sorted_by: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    if format == Format::Csv {
        let mut csv = csv::Writer::from_writer(Vec::new());
        csv.write_record(header)?;
        rows.iter().try_for_each(|row| csv.write_record(row.iter().map(csv_cell)))?;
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
    // JSON leaves these as they are, though it may escape them.
    let escape =
        |c: char| if is_unsafe(c) && c != '\n' { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    Ok(writeln!(io::stdout(), "{}", json.chars().map(escape).collect::<String>())?)
}
