//! Gets a batch into the database whole or in parts, and sets aside the records that cannot go in.

use std::time::{Duration, Instant};

use super::{database::Database, rejected::RejectedRecord};
use crate::{
    backend::WritableBackend,
    batch::Batch,
    error::{HistoryError, Result},
    pending::BatchLimit,
};

const FULL_BATCH: BatchLimit = BatchLimit { records: 2000, bytes: 4 << 20 };
/// Batches get this many times smaller at most, which is one record each.
const MAX_HALVINGS: u32 = FULL_BATCH.records.ilog2();
/// After a write as quick as this, one of twice the size is well within the warehouse's deadline.
const QUICK_WRITE: Duration = Duration::from_secs(10);

/// What one attempt to write has done.
pub enum WriteStep {
    /// This many records are stored.
    Written(usize),
    /// The database refused some record, and the halves of its batch are tried next.
    Split,
    Rejected(RejectedRecord),
}

/// The records that have been put in batches and are not stored yet.
#[derive(Default)]
pub struct BatchQueue {
    /// The batches, of which the last is written first.
    batches: Vec<Batch>,
    /// How many times the size of new batches is halved, since the database has been too slow.
    halvings: u32,
}

impl BatchQueue {
    pub fn records(&self) -> usize {
        self.batches.iter().map(Batch::len).sum()
    }

    /// How large the next batch may be.
    pub const fn limit(&self) -> BatchLimit {
        BatchLimit { records: FULL_BATCH.records >> self.halvings, bytes: FULL_BATCH.bytes >> self.halvings }
    }

    pub fn push(&mut self, batch: Batch) {
        if batch.len() != 0 {
            self.batches.push(batch);
        }
    }

    fn push_halves(&mut self, mut batch: Batch) {
        self.push(batch.split_off_half());
        self.push(batch);
    }

    /// Makes one attempt, or gives `None` if nothing waits. After an error every record still waits.
    pub fn write_next(&mut self, database: &mut Database) -> Result<Option<WriteStep>> {
        let Some(batch) = self.batches.pop() else { return Ok(None) };
        let began = Instant::now();
        match database.write(&batch) {
            Ok(()) => {
                if self.batches.is_empty() && began.elapsed() < QUICK_WRITE {
                    self.halvings = self.halvings.saturating_sub(1);
                }
                Ok(Some(WriteStep::Written(batch.len())))
            }
            Err(HistoryError::BadRow(_)) if batch.len() > 1 => {
                self.push_halves(batch);
                Ok(Some(WriteStep::Split))
            }
            Err(HistoryError::BadRow(reason)) => self.set_aside(batch, &reason, &mut *database.backend),
            Err(HistoryError::NoAnswer) => {
                self.halvings = MAX_HALVINGS.min(self.halvings + 1);
                self.push_halves(batch);
                Err(HistoryError::NoAnswer)
            }
            Err(error) => {
                self.push(batch);
                Err(error)
            }
        }
    }

    fn set_aside(
        &mut self,
        batch: Batch,
        reason: &str,
        backend: &mut dyn WritableBackend,
    ) -> Result<Option<WriteStep>> {
        let Some(rejected) = RejectedRecord::first_of(&batch, reason) else { return Ok(None) };
        match rejected.store(backend) {
            // A record that cannot even be described is only counted and logged.
            Ok(()) | Err(HistoryError::BadRow(_)) => Ok(Some(WriteStep::Rejected(rejected))),
            Err(error) => {
                self.push(batch);
                Err(error)
            }
        }
    }
}
