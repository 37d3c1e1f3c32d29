//! The tables of events, whose rows are listed and never added to the statements' totals.
//!
//! An event is stored while it lasts, and again when it changes: a row replaces any with its key. The retention
//! applies to each table, and so does a share of the size limit.

mod pending;
mod trim;

pub use pending::{Event, PendingEvents};
pub use trim::EventHorizons;

use crate::{sql::Dialect, tables::Table};

/// Every table of events.
pub static EVENT_TABLES: [&EventTable; 0] = [];

pub struct EventTable {
    /// Its key is what tells its events apart, and never changes while one lasts.
    pub table: &'static Table,
    /// The column that says when an event was last seen. It gets an index.
    pub time_column: &'static str,
    /// The columns of any other indexes, each list with its commas.
    pub indexes: &'static [&'static str],
    /// The SQL for roughly how many bytes a row takes, with its indexes.
    pub bytes: &'static str,
    /// The condition that a row is of little value. At the size limit such rows go first, until they take half the room.
    pub is_minor: &'static str,
    /// Its part of a full history, in which slow statements have 8.
    pub share: u64,
}

/// The statements that make the tables in a new database.
pub fn create(dialect: Dialect) -> String {
    let anywhere = dialect.any_distribution();
    let time = if dialect == Dialect::Sqlite { "bigint" } else { "timestamptz" };
    let mut statements = vec![format!(
        "create table thinned (table_name text, minor_since {time}, complete_since {time}) {anywhere};"
    )];
    for events in EVENT_TABLES {
        let name = events.table.name;
        statements.push(format!(
            "create table {name} ({}) {anywhere};
             create index {name}_by_key on {name} ({});
             create index {name}_by_time on {name} ({});",
            events.table.declarations(dialect),
            events.table.key.join(", "),
            events.time_column,
        ));
        for (number, columns) in (1..).zip(events.indexes) {
            statements.push(format!("create index {name}_{number} on {name} ({columns});"));
        }
    }
    statements.concat()
}
