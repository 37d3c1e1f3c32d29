//! Writes history: one thread that moves the pending records to the database, takes snapshots
//! of sessions, rolls up what has settled, and deletes what is too old.

mod batches;
mod database;
mod loss_log;
mod rejected;
pub mod sampler;
mod side_tables;
mod snapshots;
mod thread;

#[cfg(test)]
pub use batches::{BatchQueue, WriteStep};
pub use database::Database;
#[cfg(test)]
pub use rejected::delete_rejected_before;
pub use thread::{HistoryWriter, WriterRequest};
