//! Stores finished statements, buckets, the load and snapshots of sessions, and answers questions about them.
//!
//! History is kept in an `SQLite` file, or in a PostgreSQL or Greenplum database that is called a warehouse.
//! [`History`] is the handle to it.
//!
//! - `pending` subscribes to the store, and holds what that publishes.
//! - `writer` is one thread, which stores the pending records each second and deletes what is too old. A
//!   row replaces any that has its key, so a write whose outcome is unknown is simply made again.
//!   Collection never waits for it.
//! - `reader` answers each question on a blocking thread, with a connection that is not the writer's.
//! - `rollup` sums the statements and the load for every five minutes and hour, so that questions read little and
//!   have answers after the size limit has deleted the rows. `horizons` says how far each kind of record reaches back.
//! - `events` has the tables whose rows are only listed.
//! - `sqlite` and `postgres` are the two backends, behind the traits in `backend`.
//! - `tables` lists the columns of each table, and `records` turns statements into rows and back.
//! - `migrations` has the frozen SQL that brings the tables of an earlier release up to date.

mod backend;
mod batch;
mod error;
mod events;
mod filler;
mod handle;
mod horizons;
mod labels;
mod migrations;
mod pending;
mod postgres;
mod reader;
mod records;
mod rollup;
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
pub use events::rules::StoredProfile;
pub use filler::Filler;
pub use handle::History;
pub use labels::{Dimension, Label, MAX_DIMENSIONS};
pub use reader::{
    ActiveStatement, Activity, Comparison, Competitor, Contention, Coverage, Effort, Filter, Group,
    GroupName, HitCount, HostWait, Load, LoadGroup, LoadPoint, PlanUse, Point, Position, Ranking, ReadSum,
    Reader, Regression, Resource, Rival, RootBlocker, Series, StepRequest, TableOrder, TableQuestion,
    TableUse, TableUses, Totals, TransactionOrder, Victim, WaitSessions,
};
pub use records::Snapshot;
pub use settings::{HistorySettings, Location};
pub use shared::Progress;
