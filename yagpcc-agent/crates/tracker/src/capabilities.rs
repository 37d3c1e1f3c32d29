//! What can be measured on a server, and the quality marks that follow from that.

use yagpcc_model::{Level, Metric, MetricSet, Metrics, Quality, SegmentKey};

/// What can be measured on one server.
#[derive(Clone, Copy, Debug, Default)]
pub struct ServerCapabilities {
    /// The metrics that cannot be measured at all.
    pub missing: MetricSet,
    /// The metrics that can only be sampled.
    pub sampled: MetricSet,
    /// The metrics that may lack some process's part in any statement.
    pub partial: MetricSet,
    /// Errors go unseen, so a failure looks like a success.
    pub blind_to_errors: bool,
    /// Other processes read tables for the backends, as PostgreSQL 18's I/O workers do.
    pub delegates_reads: bool,
    /// The server's executor adds up the rows of all of a cursor's fetches, and not only of the last.
    pub sums_fetches: bool,
    /// `None` on PostgreSQL.
    pub greenplum: Option<GreenplumCapabilities>,
}

/// What a Greenplum server adds to [`ServerCapabilities`].
#[derive(Clone, Copy, Debug)]
pub struct GreenplumCapabilities {
    pub segment: SegmentKey,
    /// Motion counters have 64 bits, and not 32.
    pub has_wide_motion: bool,
    /// The probes count datagrams, because the server's own counters cannot be found.
    pub counts_packets: bool,
}

impl ServerCapabilities {
    /// The quality of `used`, which is the difference between two snapshots of a process on this server.
    #[inline]
    pub(crate) fn quality_of(&self, used: &Metrics) -> Quality {
        let mut partial = self.partial;
        if self.delegates_reads && used[Metric::SharedRead] != 0 {
            partial = partial | Metric::Rchar | Metric::Syscr | Metric::ReadBytes;
        }
        Quality {
            level: Level::Detail,
            missing: self.missing | MetricSet::PLAN_NODE | untimed_block_io(used),
            sampled: self.sampled | MetricSet::CPU_SPLIT | MetricSet::WAITS,
            partial,
            ..Quality::default()
        }
    }
}

/// The block times that are zero only because `track_io_timing` is off.
#[inline]
fn untimed_block_io(used: &Metrics) -> MetricSet {
    let mut untimed = MetricSet::NONE;
    for (time, shared, local) in [
        (Metric::BlockReadTime, Metric::SharedRead, Metric::LocalRead),
        (Metric::BlockWriteTime, Metric::SharedWritten, Metric::LocalWritten),
    ] {
        if used[time] == 0 && (used[shared] != 0 || used[local] != 0) {
            untimed |= time;
        }
    }
    untimed
}
