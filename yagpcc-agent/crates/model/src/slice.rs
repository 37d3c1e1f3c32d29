//! What one process has spent on one slice of a Greenplum statement.

use crate::{ExecutorId, Metric, Metrics, NodeReadings, Quality, StatementStatus, Timestamp};

/// What one slice of a statement cost on one segment.
#[derive(Clone, Debug)]
pub struct SliceStats {
    /// The slice's number: -1 for the coordinator's own backend, and 0 for a command without a plan.
    pub slice: i32,
    pub status: StatementStatus,
    pub began: Timestamp,
    /// When the figures were read. Once the slice has finished, that is its end.
    pub observed: Timestamp,
    pub metrics: Metrics,
}

impl SliceStats {
    /// Adds another part. The sum is running while any part is, and otherwise has failed if any part has.
    pub fn merge(&mut self, other: &Self) {
        let precedence = |status: &StatementStatus| match status {
            StatementStatus::Done => 0,
            StatementStatus::Canceled => 1,
            StatementStatus::Failed => 2,
            StatementStatus::Submitted | StatementStatus::Started | StatementStatus::Cancelling => 3,
        };
        self.status = std::cmp::max_by_key(other.status, self.status, precedence);
        self.began = self.began.min(other.began);
        self.observed = self.observed.max(other.observed);
        self.metrics.merge(&other.metrics);
    }

    /// The time that the process did not spend waiting for the statement's other processes.
    /// The process with the most of it holds the others up.
    pub fn own_time(&self) -> u64 {
        let own = self.metrics[Metric::ProcessTime].saturating_sub(self.metrics[Metric::InterconnectWait]);
        // The time of programs that it ran is in its figures, and overlaps its own.
        own.min(self.observed.nanos_since(self.began))
    }
}

/// What an executor has done for one message from its coordinator. Until the message is finished,
/// each report replaces the one before.
#[derive(Clone, Debug)]
pub struct SliceReport {
    pub executor: ExecutorId,
    /// `gp_command_count` as the coordinator sent it, or 0 for work that only the session can be charged with.
    pub ccnt: i32,
    pub stats: SliceStats,
    pub quality: Quality,
    pub waits_for_lock: bool,
    pub nodes: NodeReadings,
}
