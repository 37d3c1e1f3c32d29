//! Gives the work that Greenplum's executors report to the sessions and statements of their coordinator.
//!
//! `router` finds the session of each piece of work. That session's `gang` keeps the work until a statement
//! claims it, or sends it after a statement that has ended. `audit` checks that work does find its session.

mod audit;
mod finished;
mod gang;
mod gangs;
mod inherited;
mod router;
mod segment_cpu;
mod steps;

pub use finished::{FinishedClaim, Kept};
pub use gangs::{JoinTargets, ListedExecutor};
pub use router::SegmentJoin;
