//! What must be known of a server in order to read its records.

use std::sync::Arc;

use yagpcc_common::{Probe, ProbeSet};
use yagpcc_model::{Metric, MetricSet, RoleDirectory};
use yagpcc_target::{EpochReader, Postmaster, PreparedStatements, ServerCounters, Target};
use yagpcc_tracker::{GreenplumCapabilities, ServerCapabilities};

use super::kernel::Kernel;

/// How one server's records are to be read, and what they can tell.
#[derive(Clone, Debug)]
pub struct RecordFormat {
    /// The pid of its postmaster.
    pub postmaster: i32,
    pub epoch: EpochReader,
    pub counters: ServerCounters,
    /// The most detailed probe set whose probes can all fire in it.
    pub max_probe_set: ProbeSet,
    pub capabilities: ServerCapabilities,
    pub prepared_statements: PreparedStatements,
    /// The names of its roles, as the catalog has last read them.
    pub roles: Arc<RoleDirectory>,
}

impl RecordFormat {
    pub(super) fn new(postmaster: &Postmaster, target: &Target, kernel: &Kernel) -> Self {
        let allowed_by_layout = if target.knows_nodes { ProbeSet::Nested } else { ProbeSet::Statements };
        Self {
            postmaster: postmaster.pid,
            epoch: target.epoch.clone(),
            counters: target.counters.clone(),
            max_probe_set: target.binary.max_probe_set().min(allowed_by_layout),
            capabilities: capabilities(postmaster, target, kernel),
            prepared_statements: target.prepared_statements,
            roles: Arc::new(RoleDirectory::new(target.resource_manager)),
        }
    }
}

fn capabilities(postmaster: &Postmaster, target: &Target, kernel: &Kernel) -> ServerCapabilities {
    let layout = &target.server.greenplum;
    let mut capabilities = ServerCapabilities {
        missing: missing_metrics(target, kernel),
        blind_to_errors: target.server.error_depth == 0 || target.binary.cannot_fire(Probe::Error),
        delegates_reads: target.delegates_reads,
        sums_fetches: target.server.estate_rows != target.estate_live_rows,
        ..ServerCapabilities::default()
    };
    if target.binary.cannot_fire(Probe::Worker) {
        // The server itself adds its parallel workers' buffer and WAL counts to their leader's.
        capabilities.partial = MetricSet::COUNTERS.without(MetricSet::SERVER_COUNTERS);
    }
    if !kernel.has_exact_cpu_time() {
        capabilities.sampled = MetricSet::CPU;
    }
    if target.product.is_greenplum() {
        capabilities.greenplum = postmaster.segment.map(|segment| GreenplumCapabilities {
            segment,
            has_wide_motion: layout.motion_width == 8,
            counts_packets: layout.counted_header != 0,
        });
    }
    capabilities
}

/// The metrics that the probes cannot measure in this server on this kernel.
fn missing_metrics(target: &Target, kernel: &Kernel) -> MetricSet {
    let layout = &target.server.greenplum;
    let mut missing = target.counters.missing();
    if target.product.is_greenplum() && layout.statistics == 0 && layout.counted_header == 0 {
        missing |= MetricSet::INTERCONNECT;
    }
    if kernel.layout.task_run_delay == 0 {
        missing |= Metric::CpuWait;
    }
    if target.product.is_greenplum() && !target.sees_teardowns {
        missing |= MetricSet::MOTION;
    }
    if target.product.is_greenplum() && !target.knows_nodes {
        missing |= MetricSet::NETWORK;
    }
    if target.binary.cannot_fire(Probe::TempFile) {
        missing |= MetricSet::SPILL;
    }
    missing
}
