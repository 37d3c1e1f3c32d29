//! Whether every host of a cluster has reported its part of a statement.

use crate::Timestamp;

/// An executor's record can be a moment younger than its statement's end, and clocks are not exact.
const SLACK_NANOS: u64 = 50_000_000;

/// When segments may have worked for a statement, or for all the statements of a bucket.
#[derive(Clone, Copy, Debug)]
pub struct WorkSpan {
    pub began: Timestamp,
    /// No statement ended before this.
    pub first_end: Timestamp,
    /// The end of the last statement, or `None` while segments are still at work.
    pub last_end: Option<Timestamp>,
}

impl WorkSpan {
    /// The latest that a host can have worked for a statement that ended at `ended`.
    pub const fn last_work(ended: Timestamp) -> Timestamp {
        ended.plus_nanos(SLACK_NANOS)
    }
}

/// Which hosts have their part in some figures.
#[derive(Clone, Debug)]
pub struct HostCoverage {
    /// How many hosts should have reported.
    pub expected: usize,
    pub missing: Vec<String>,
    /// How far the host that is furthest behind has got, if that is not past the statement's end.
    pub reported_through: Option<Timestamp>,
}

impl Default for HostCoverage {
    /// The coverage of a statement that ran on this host alone.
    fn default() -> Self {
        Self { expected: 1, missing: Vec::new(), reported_through: None }
    }
}

/// How far the hosts of a cluster have reported.
pub trait HostProgress {
    /// Returns the time before which no more work is expected.
    fn settled(&self, now: Timestamp) -> Timestamp;

    /// Says which hosts lack in figures of that span. `own_name` stands for this host.
    fn coverage_of(&self, span: WorkSpan, own_name: &str, now: Timestamp) -> HostCoverage;
}
