//! The calls by which the catalog reaches the rest of the agent.

use std::{sync::Arc, time::Duration};

use yagpcc_model::{Report, Timestamp};

/// Receives what the polls have read.
pub type Forward = Arc<dyn Fn(Report) + Send + Sync>;

/// Tells whether an executor waits for a lock on a segment, given the pid of its coordinator's postmaster.
pub type WaitsOnSegments = Arc<dyn Fn(i32) -> bool + Send + Sync>;

/// Receives the pid and the start time of each backend that the agent opens, as soon as they are known.
pub type Claim = Arc<dyn Fn(i32, Timestamp) + Send + Sync>;

/// Receives the CPU time that a poll of sessions has used, where no probes watch the server. Returns how long the
/// next one, which is due, has to wait.
pub type Pace = Arc<dyn Fn(Duration) -> Duration + Send + Sync>;
