//! The tables of events, whose rows are listed and never added to the statements' totals.
//!
//! An event is stored while it lasts, and again when it changes: a row replaces any with its key. The retention
//! applies to each table, and so does a share of the size limit.
//!
//! `listings` subscribes to the store, `waits`, `sessions` and `rules` declare the tables, `pending` holds the rows that
//! wait, and `trim` deletes the least important.

mod cells;
mod listings;
mod pending;
pub mod rules;
pub mod sessions;
mod trim;
pub mod waits;

pub use listings::{ListingSubscriber, make_events};
pub use pending::{Event, PendingEvents};

use crate::{sql::Dialect, tables::Table};

/// Every table of events.
pub static EVENT_TABLES: [&EventTable; 7] = [
    &waits::WAITS,
    &waits::BLOCKERS,
    &sessions::TRANSACTIONS,
    &sessions::SESSION_LOG,
    &sessions::SESSION_TOTALS,
    &rules::RULE_HITS,
    &rules::RULE_PROFILES,
];

pub struct EventTable {
    /// The table's key identifies an event, and never changes while the event lasts. It must have a column `importance`.
    pub table: &'static Table,
    /// The column that says when an event was last seen. It gets an index.
    pub time_column: &'static str,
    /// The SQL for roughly how many bytes a row takes, with its indexes.
    pub bytes: &'static str,
    /// The table's part of the size limit, in half shares. For comparison, the tier of slow statements has 8 whole shares.
    pub half_shares: u64,
}

/// The statements that make the tables in a new database.
pub fn create(dialect: Dialect) -> String {
    let anywhere = dialect.any_distribution();
    let time = if dialect == Dialect::Sqlite { "bigint" } else { "timestamptz" };
    let mut statements =
        vec![format!("create table thinned (table_name text, listed_since {time}) {anywhere};")];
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
    }
    statements.concat()
}
