//! Live sessions and recent statements, in bounded memory.
//!
//! Reports go in, and finished statements come out to subscribers, which the store does not know.
//! [`SharedStore`] owns the lock. [`Store`] hands each report to the part whose job it is:
//!
//! - `servers`: the watched servers, and the collector's status;
//! - `sessions`: live sessions, with their running statements and their totals;
//! - `join`: gives the work of Greenplum's executors to sessions and statements;
//! - `recent`: finished statements, one by one or in buckets;
//! - `trail`: each session's transaction, steps and last statements, and the log of those worth listing;
//! - `waits`: each wait for a lock or in a queue, with who is in its way;
//! - `load`: samples the active sessions for history;
//! - `workload`: the longest statement and the like, for `/metrics`;
//! - `coverage`: how far each host has reported;
//! - `annotations` and `handover`: what waits for a statement's next report.

mod annotations;
mod coverage;
mod handover;
mod join;
mod listings;
mod load;
mod lookups;
mod recent;
mod servers;
mod sessions;
mod shared;
mod store;
mod subscribers;
#[cfg(test)]
mod tests;
mod trail;
mod waits;
mod workload;

pub use coverage::ClusterCoverage;
pub use join::ListedExecutor;
pub use load::LoadSampler;
pub use servers::{KnownServer, WatchedServers};
pub use sessions::{LiveSession, SessionSummary};
pub use shared::SharedStore;
pub use store::Store;
pub use yagpcc_model::QueryRecord;
