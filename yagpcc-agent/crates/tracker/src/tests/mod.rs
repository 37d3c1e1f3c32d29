//! Tables of events, and the statements that they must give. They need no root and no server.
//!
//! `steps` has the vocabulary of the tables, and `lines` says how a report is written down.

mod batches;
mod endings;
mod estimates;
mod executed;
mod executors;
mod greenplum;
mod harness;
mod labels;
mod levels;
mod lines;
mod nesting;
mod protocols;
mod singles;
mod steps;
mod store;

pub use harness::GREENPLUM;
pub use store::MemoryStore;
