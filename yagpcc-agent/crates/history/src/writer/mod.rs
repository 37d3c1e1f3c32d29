//! Writes history: one thread that moves the pending records to the database, takes snapshots
//! of sessions, and has the database delete what is too old.

mod batches;
mod loss_log;
mod rejected;
mod snapshots;
mod thread;

#[cfg(test)]
pub use batches::{BatchQueue, WriteStep};
#[cfg(test)]
pub use rejected::delete_rejected_before;
pub use thread::{HistoryWriter, WriterRequest};
