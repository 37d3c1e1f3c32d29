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
    /// Whether it has the summary tables `hours` and `peaks`.
    fn has_summaries(&self) -> bool;

    /// Whether someone has deleted it, so that it must be opened afresh.
    fn is_gone(&self) -> bool {
        false
    }

    /// Starts the time that a reader has for one question.
    fn start_deadline(&mut self) -> Result<()> {
        Ok(())
    }

    fn query(&mut self, sql: &Sql, on_row: &mut dyn FnMut(Row)) -> Result<()>;
}

/// A database that can also be changed.
pub trait WritableBackend: Backend {
    /// Runs a statement that returns no rows.
    fn execute(&mut self, sql: &Sql) -> Result<()> {
        self.query(sql, &mut |_| {})
    }

    /// Stores all of a batch, or none of it.
    fn write(&mut self, batch: &Batch) -> Result<()>;

    /// Deletes some of what is too old or too much, and says what is left.
    /// Returns `None` if it is too soon to look again.
    fn trim(&mut self, now: Timestamp) -> Result<Option<Extent>>;

    /// Closes a connection that a smart shutdown may be waiting for. It is opened again when needed.
    fn make_way_for_shutdown(&mut self) {}
}

/// How much a database holds, and how far back it reaches.
pub struct Extent {
    pub bytes: u64,
    pub oldest: Option<Timestamp>,
    /// The time before which the size limit has deleted the rows of some tiers.
    pub thinned_before: Option<Timestamp>,
    /// Whether there is more to do, so that `trim` should be called again soon.
    pub is_unfinished: bool,
}

impl Extent {
    /// The time before which only slow statements are left, if any are.
    pub fn complete_since(&self) -> Option<Timestamp> {
        let oldest = self.oldest?;
        self.thinned_before.filter(|&thinned_before| oldest < thinned_before)
    }
}
