//! `yagpcc history tables`: which tables and indexes were read most, and by whom.

use anyhow::Result;
use clap::Args;
use yagpcc_present::{Cell, plans, units};
use yagpcc_proto::ext::v1::{self as ext, history_client::HistoryClient};

use super::{groups::GroupColumns, options::HistoryArgs, run::print_reply, tables::HistoryTables};
use crate::client::{AgentChannel, rpc_error};

/// How many users a table's row names.
const MAX_NAMED_READERS: usize = 3;

#[derive(Args)]
pub struct TablesArgs {
    /// Only these tables or indexes, with or without their schemas
    #[arg(value_name = "TABLE")]
    names: Vec<String>,
    /// A row for each table's readers, told apart by one or two of those of `top`
    #[arg(long, value_delimiter = ',', value_name = "WHAT")]
    by: Vec<String>,
}

/// The cells that every row begins with, for what has been `read` of a table by that many statements.
fn first_cells(table: &ext::TableUse, read: Option<&ext::TableRead>, calls: u64) -> Vec<Cell> {
    let mut row = plans::read_cells(&read.cloned().unwrap_or_default()).to_vec();
    row.extend([Cell::count(calls), Cell::text(&table.database)]);
    row.extend(plans::table_cells(&table.read.clone().unwrap_or_default()));
    row
}

fn table_row(table: &ext::TableUse) -> Vec<Cell> {
    let bytes = |read: &Option<ext::TableRead>| read.as_ref().map_or(0, |read| read.bytes) as f64;
    let reader = |reader: &ext::TableReader| {
        format!(
            "{} {:.0}%",
            reader.values.concat(),
            100.0 * bytes(&reader.read) / bytes(&table.read).max(1.0)
        )
    };
    let mut readers: Vec<_> = table.readers.iter().take(MAX_NAMED_READERS).map(reader).collect();
    readers.extend((table.readers.len() > MAX_NAMED_READERS).then(|| "and others".into()));
    let mut row = first_cells(table, table.read.as_ref(), table.calls);
    row.push(Cell::elastic(&readers.join(", ")));
    row
}

fn print(tables: &HistoryTables, reply: &ext::ListTablesResponse, by: GroupColumns) -> Result<()> {
    let header = ["read", "rows", "calls", "database", "table", "index"];
    if by.0.is_empty() {
        return tables
            .print_marked(&[&header[..], &["read_by"]].concat(), reply.tables.iter().map(table_row));
    }
    let names = by.header();
    let header: Vec<_> = header.into_iter().chain(["key"]).chain(names.iter().map(String::as_str)).collect();
    let rows = reply.tables.iter().flat_map(|table| {
        table.readers.iter().map(move |reader| {
            let mut row = first_cells(table, reader.read.as_ref(), reader.calls);
            row.push(Cell::text(units::key(reader.query_key)));
            row.extend(by.cells(reader.query_id, &reader.values));
            row
        })
    });
    tables.print_marked(&header, rows)
}

pub async fn run(
    options: &HistoryArgs,
    args: &TablesArgs,
    history: &mut HistoryClient<AgentChannel>,
    tables: &HistoryTables,
) -> Result<()> {
    let request = ext::ListTablesRequest {
        filter: Some(options.filter()),
        tables: args.names.clone(),
        dimensions: args.by.clone(),
        order_by: options.sort.clone().unwrap_or_default(),
        limit: options.limit.unwrap_or(0),
    };
    let reply = history.list_tables(request).await.map_err(rpc_error)?.into_inner();
    print_reply(tables.format, "ListTablesResponse", &reply, reply.coverage.as_ref(), || {
        print(tables, &reply, GroupColumns(&args.by))
    })?;
    eprintln!(
        "yagpcc: This covers only statements whose plans were read, which are those that ran for --plan-after: {} here.",
        reply.statements
    );
    if reply.total > reply.tables.len() as u64 {
        eprintln!("yagpcc: These are {} of {}; raise --limit for more.", reply.tables.len(), reply.total);
    }
    Ok(())
}
