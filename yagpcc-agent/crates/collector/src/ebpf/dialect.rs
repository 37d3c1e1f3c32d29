//! What must be known of a server in order to read its records.

use yagpcc_common::{Probe, ProbeSet};
use yagpcc_model::{Metric, MetricSet};
use yagpcc_target::{BufferLayout, Postmaster, Target, epoch_behind};
use yagpcc_tracker::{GreenplumTraits, Traits};

use super::Kernel;

#[derive(Clone, Debug)]
pub struct Dialect {
    pub postmaster: i32,
    /// For the sessions of a server that keeps none of its own.
    pub epoch: i32,
    /// The address of the postmaster's pointer to its own epoch, or 0.
    pub epoch_pointer: u64,
    /// `None` if the buffer counters cannot be read.
    pub buffers: Option<BufferLayout>,
    /// `track_activity_query_size`.
    pub text_limit: usize,
    /// The most detailed tier whose probes can all fire in it.
    pub top_tier: ProbeSet,
    pub traits: Traits,
}

impl Dialect {
    /// The epoch of a session that has not told its own. A probe cannot read a page of shared memory
    /// that its process has yet to touch, and one in utility mode has no use for that page.
    pub fn current_epoch(&self) -> i32 {
        epoch_behind(self.epoch_pointer, self.postmaster).unwrap_or(self.epoch)
    }

    pub fn new(postmaster: &Postmaster, target: &Target, kernel: &Kernel) -> Self {
        let layout = &target.server.greenplum;
        let greenplum = postmaster.segment.filter(|_| layout.is_present()).map(|segment| GreenplumTraits {
            segment,
            has_wide_motion: layout.motion_width == 8,
            counts_packets: layout.counted_header != 0,
        });
        let mut missing = if target.buffers.is_some() { MetricSet::NONE } else { MetricSet::BUFFERS };
        if layout.is_present() && layout.statistics == 0 && layout.counted_header == 0 {
            missing |= MetricSet::INTERCONNECT;
        }
        if kernel.layout.task_run_delay == 0 {
            missing |= Metric::CpuWait;
        }
        // Cloudberry tears its interconnects down in a library.
        if layout.is_present() && !target.binary.exports("TeardownInterconnect") {
            missing |= MetricSet::MOTION;
        }
        if target.binary.cannot_fire(Probe::TempFile) {
            missing |= MetricSet::SPILL;
        }
        // The server itself adds its parallel workers' buffer counts to their leader's.
        let partial = if target.binary.cannot_fire(Probe::Worker) {
            MetricSet::COUNTERS.without(MetricSet::BUFFERS)
        } else {
            MetricSet::NONE
        };
        Self {
            postmaster: postmaster.pid,
            epoch: target.started.epoch(),
            epoch_pointer: target.server.greenplum.epoch,
            buffers: target.buffers.clone(),
            text_limit: target.text_limit,
            top_tier: target.binary.top_tier(),
            traits: Traits {
                missing,
                partial,
                sampled: if kernel.has_exact_cpu_time() { MetricSet::NONE } else { MetricSet::CPU },
                blind_to_errors: target.server.error_depth == 0 || target.binary.cannot_fire(Probe::Error),
                delegates_reads: target.delegates_reads,
                sums_fetches: target.server.estate_rows != target.estate_live_rows,
                greenplum,
            },
        }
    }
}
