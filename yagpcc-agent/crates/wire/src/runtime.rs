//! A statement's figures in the units of `/proc`, as `RuntimeMetrics`.

use std::time::Duration;

use yagpcc_model::{Execution, Metric, Metrics};
use yagpcc_proto::{
    CellMetrics, DataQuality, GetGpQueryRunningMatricsResponse, ProcIo, ProcSpill, RuntimeMetrics,
};

use crate::{
    limits::fit_with_overhead,
    values::{count, skew},
};

/// The most that a cell adds to the two lists beside that of the cells.
const CELL_INDEX_BYTES: usize = 20;

/// Whether any of the processes behind some figures is still working on the statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkState {
    Active,
    Idle,
}

impl WorkState {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Idle => "idle",
        }
    }
}

pub fn runtime_metrics(metrics: &Metrics, state: WorkState) -> RuntimeMetrics {
    let nanos_per_tick = 1_000_000_000 / procfs::ticks_per_second();
    let figure = |metric| count(metrics[metric]);
    RuntimeMetrics {
        utime: count(metrics[Metric::UserCpu] / nanos_per_tick),
        stime: count(metrics[Metric::KernelCpu] / nanos_per_tick),
        vm_peak: count(metrics[Metric::VmPeak].saturating_mul(1024)),
        vm_rss: count(metrics[Metric::Rss].saturating_mul(procfs::page_size())),
        proc_io: Some(ProcIo {
            rchar: figure(Metric::Rchar),
            wchar: figure(Metric::Wchar),
            syscr: figure(Metric::Syscr),
            syscw: figure(Metric::Syscw),
            read_bytes: figure(Metric::ReadBytes),
            write_bytes: figure(Metric::WriteBytes),
            cancelled_write_bytes: figure(Metric::CancelledWriteBytes),
        }),
        proc_spill: Some(ProcSpill { size: figure(Metric::SpillBytes), files: figure(Metric::SpillFiles) }),
        state: state.name().into(),
        cpu_seconds: Duration::from_nanos(metrics[Metric::Cpu]).as_secs_f64(),
        private_bytes: figure(Metric::PrivateBytes),
    }
}

/// Lists a statement's figures for each slice on each segment. `quality` is the statement's.
pub fn running_matrix(execution: &Execution, mut quality: DataQuality) -> GetGpQueryRunningMatricsResponse {
    let cells = execution.processes.slices_by(|segment, slice| (slice, segment.index));
    let cells = cells.into_iter().map(|((slice, segindex), stats)| {
        let state = if stats.status.is_final() { WorkState::Idle } else { WorkState::Active };
        let runtime_metrics = Some(runtime_metrics(&stats.metrics, state));
        CellMetrics { slice_id: slice.into(), segindex, runtime_metrics }
    });
    let cells = fit_with_overhead(cells, CELL_INDEX_BYTES);
    if cells.is_truncated {
        quality.partial.push("cell_metrics".into());
        quality.is_partial = true;
    }
    GetGpQueryRunningMatricsResponse {
        slice_id: cells.messages.iter().map(|cell| cell.slice_id).collect(),
        segindex: cells.messages.iter().map(|cell| cell.segindex).collect(),
        cell_metrics: cells.messages,
        skew: execution.skew.map(skew),
        data_quality: Some(quality),
    }
}
