//! What a collector is told when it starts.

use std::{path::PathBuf, sync::Arc, time::Duration};

use yagpcc_common::{ProbeSet, Process};
use yagpcc_target::{Admission, Epochs, Layouts};
use yagpcc_tracker::UnfinishedWork;

use crate::observer::RecordObserver;

/// The collector level that the user has asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum RequestedLevel {
    /// The most detail that fits the overhead budget; without eBPF, procfs until an extension reports
    Auto,
    /// Uprobes on every statement, nested ones too, whatever that costs
    Detail,
    /// One record per round trip, from the backends' socket calls
    Lean,
    /// Slow and failed statements one by one, and the others estimated within the overhead budget
    Sampled,
    /// Polling, with no eBPF and no root
    Procfs,
    /// Only what upstream's extension, or Cloudberry's, sends
    Extension,
}

impl RequestedLevel {
    /// The probes that this level always has. `None` leaves the choice to the governor.
    pub(crate) const fn fixed_probe_set(self) -> Option<ProbeSet> {
        match self {
            Self::Detail => Some(ProbeSet::Nested),
            Self::Lean => Some(ProbeSet::Lean),
            Self::Sampled => Some(ProbeSet::Sampled),
            Self::Auto | Self::Procfs | Self::Extension => None,
        }
    }

    pub(crate) const fn allows_polling(self) -> bool {
        !matches!(self, Self::Extension)
    }

    pub(crate) const fn wants_ebpf(self) -> bool {
        !matches!(self, Self::Procfs | Self::Extension)
    }
}

/// How a collector works.
#[derive(Clone, Debug)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent flags")]
pub struct CollectorSettings {
    pub requested_level: RequestedLevel,
    /// Go on at procfs if eBPF does not load, whatever level was requested.
    pub may_fall_back: bool,
    /// The overhead budget, as a fraction of the host's CPU.
    pub budget: f64,
    /// The servers to watch. Empty means every server whose owner the [`Bounds`] admit.
    pub data_directories: Vec<PathBuf>,
    pub layouts: Layouts,
    /// Where statement numbers and checkpoints are kept; `None` keeps none.
    pub state_directory: Option<PathBuf>,
    pub epochs: Epochs,
    /// What becomes of the work that is reported for running executors when the collector stops.
    pub work_at_exit: UnfinishedWork,
    /// Replace the constants in every text and plan.
    pub redact_constants: bool,
    /// How long a statement runs before its plan is read; `None` reads none.
    pub plans_after: Option<Duration>,
    /// Use only what the oldest supported kernel has.
    pub portable: bool,
    /// Count Greenplum's datagrams even where its own counters can be found.
    pub count_packets: bool,
    /// Something that is shown every record of the probes.
    pub record_observer: Option<Arc<dyn RecordObserver>>,
}

impl CollectorSettings {
    /// The settings of a collector that keeps no state, reads no plans, and has no budget to keep.
    pub fn new(requested_level: RequestedLevel, data_directories: Vec<PathBuf>, layouts: Layouts) -> Self {
        Self {
            requested_level,
            may_fall_back: false,
            budget: 1.0,
            data_directories,
            layouts,
            state_directory: None,
            epochs: Epochs::default(),
            work_at_exit: UnfinishedWork::Discarded,
            redact_constants: false,
            plans_after: None,
            portable: false,
            count_packets: false,
            record_observer: None,
        }
    }
}

/// What keeps other users of the host from giving a collector work.
#[derive(Clone, Debug)]
pub struct Bounds {
    /// Names and uids of those whose servers are watched.
    pub owners: Vec<String>,
    /// How many of the servers' processes the probes can follow at once.
    pub max_processes: u32,
}

impl Default for Bounds {
    fn default() -> Self {
        Self { owners: Admission::usual_owners(), max_processes: Process::CAPACITY }
    }
}

impl Bounds {
    /// The rule for which servers are watched.
    pub fn admission(&self, settings: &CollectorSettings) -> Admission {
        Admission::new(settings.data_directories.clone(), &self.owners)
    }
}
