//! What the reader and the writer need from a database. Every call blocks.

use yagpcc_model::Timestamp;

use crate::{
    batch::Batch,
    error::Result,
    sql::{Row, Sql},
};

/// What a database is opened for. Only the writer makes or upgrades the tables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OpenMode {
    Read,
    Write,
}

/// A database that can be queried.
pub trait Backend: Send {
    /// Whether someone has deleted it, so that it must be opened afresh.
    fn is_gone(&self) -> bool {
        false
    }

    /// Begins a reader's transaction, in which its queries all see the same rows, and starts the time that it has.
    fn begin_question(&mut self) -> Result<()>;

    fn end_question(&mut self) -> Result<()> {
        self.query(&Sql::plain("commit"), &mut |_| {})
    }

    /// The condition that a row of `statements` has lasted over a minute, as its index has it.
    fn is_long_statement(&self) -> &'static str;

    /// A column for a condition that must not choose the query's index.
    fn unindexed(&self, column: &str) -> String {
        column.into()
    }

    fn query(&mut self, sql: &Sql, on_row: &mut dyn FnMut(Row)) -> Result<()>;
}

/// Runs a query, and returns what `read` makes of each row.
pub fn collect<T>(backend: &mut dyn Backend, sql: &Sql, mut read: impl FnMut(Row) -> T) -> Result<Vec<T>> {
    let mut results = Vec::new();
    backend.query(sql, &mut |row| results.push(read(row)))?;
    Ok(results)
}

/// Runs a query for one time, which is `None` if it gives no row or a null.
pub fn select_time(backend: &mut dyn Backend, sql: &Sql) -> Result<Option<Timestamp>> {
    Ok(collect(backend, sql, |mut row| row.read::<Option<Timestamp>>())?.pop().flatten())
}

/// A database that can also be changed.
pub trait WritableBackend: Backend {
    /// Runs a statement that returns no rows.
    fn execute(&mut self, sql: &Sql) -> Result<()> {
        self.query(sql, &mut |_| {})
    }

    /// Stores a batch and then makes some changes, all in one transaction. It fails if there is no room for more.
    fn write(&mut self, batch: &Batch, changes: &[Sql]) -> Result<()>;

    /// Makes some changes in one transaction, however full the database is.
    fn apply(&mut self, changes: &[Sql]) -> Result<()>;

    /// Whether an earlier version's rows are still being moved into the tables, which [`Self::trim`] goes on with.
    fn is_upgrading(&self) -> bool {
        false
    }

    /// Whether it is time for [`Self::trim`]. One that has not finished is always due.
    fn is_trim_due(&self) -> bool {
        true
    }

    /// Deletes some of the statements and snapshots that are too old or too many, and says what is left.
    fn trim(&mut self, now: Timestamp, limits: TrimLimits) -> Result<Extent>;

    /// Closes a connection that a smart shutdown may be waiting for. It is opened again when needed.
    fn make_way_for_shutdown(&mut self) {}
}

/// What a backend must know of the side tables, which are `rollups`, `shapes` and those of events.
#[derive(Clone, Copy, Default)]
pub struct TrimLimits {
    /// The size limit may delete only the rows before this.
    pub deletable_before: Timestamp,
    pub side_bytes: u64,
    /// The most bytes that any part of them takes for each of its shares.
    pub side_pressure: u64,
}

/// How a call of [`WritableBackend::trim`] has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrimOutcome {
    Done,
    /// There is more to do, so it should be called again soon.
    Unfinished,
    /// It is too large, and the next rows to go are before this time and are not deletable yet.
    AwaitsRollup(Timestamp),
    /// It is too large, and it is the side tables' turn to give way.
    AwaitsSideTables,
}

/// How much a database holds, and how far back it reaches.
pub struct Extent {
    pub bytes: u64,
    pub oldest: Option<Timestamp>,
    /// The retention deletes what is before this.
    pub cutoff: Timestamp,
    pub outcome: TrimOutcome,
}
