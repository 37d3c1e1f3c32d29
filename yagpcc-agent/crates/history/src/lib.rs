//! Stores finished statements, buckets and snapshots of sessions, and answers questions about them.
//!
//! History is kept in an `SQLite` file, or in a PostgreSQL or Greenplum database that is called a warehouse.
//! [`History`] is the handle to it.
//!
//! - `pending` subscribes to the store, and holds what that publishes.
//! - `writer` is one thread, which stores the pending records each second and deletes what is too old. A
//!   row replaces any that has its key, so a write whose outcome is unknown is simply made again.
//!   Collection never waits for it.
//! - `reader` answers each question on a blocking thread, with a connection that is not the writer's.
//! - `sqlite` and `postgres` are the two backends, behind the traits in `backend`.
//! - `tables` lists the columns of each table, and `records` turns statements into rows and back.
//! - `migrations` has the frozen SQL that brings the tables of an earlier release up to date.

mod backend;
mod batch;
mod error;
mod handle;
mod migrations;
mod pending;
mod postgres;
mod reader;
mod records;
mod settings;
mod shared;
mod sql;
mod sqlite;
mod tables;
#[cfg(test)]
mod tests;
mod tier;
mod writer;

pub use error::HistoryError;
pub use handle::History;
pub use reader::{
    Effort, Filter, Group, Grouping, PlanUse, Point, Position, Ranking, Reader, Regression, Totals,
};
pub use records::Snapshot;
pub use settings::{HistorySettings, Location};
pub use shared::Progress;
