//! Writes history: one thread that moves records from the store's journal to the database, takes snapshots
//! of sessions, and has the database delete what is too old.

mod loss_log;
mod pending;
mod rejected;
mod snapshots;
mod thread;

#[cfg(test)]
pub use pending::{PendingWrites, WriteStep};
#[cfg(test)]
pub use rejected::delete_rejected_before;
pub use thread::{HistoryWriter, WriterRequest};
