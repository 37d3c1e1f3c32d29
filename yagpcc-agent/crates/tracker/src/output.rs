//! What every source needs in order to turn what it sees into reports.

use nix::time::ClockId;
use yagpcc_model::{Report, Sink, Timestamp, sql::Analyzer};

use crate::{attribution::Attribution, checkpoints::Checkpoints, ledger::Ledger};

/// Reports are offered to the store in batches of this many: few enough to still be in the CPU's
/// cache, and enough to make taking its lock cheap.
const BATCH: usize = 64;
/// While readers hold the store, reports gather up to this many before the collector waits.
const BACKLOG: usize = 64 * BATCH;

/// What becomes of the work that a source reports for the executors that it leaves running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnfinishedWork {
    /// It reaches a store that lives on, so the next source must report only the rest.
    Delivered,
    /// The store ends with this process, so the next source must report all of it again.
    Discarded,
}

pub struct Output {
    pub analyzer: Analyzer,
    pub ledger: Ledger,
    pub checkpoints: Checkpoints,
    /// Present while a source lets go of processes that another one is to follow.
    pub handover: Option<UnfinishedWork>,
    pub clock: WallClock,
    /// `None` while nothing is audited.
    pub attribution: Option<Attribution>,
    pending: Vec<Report>,
    sink: Sink,
}

impl Output {
    pub fn new(analyzer: Analyzer, ledger: Ledger, sink: Sink) -> Self {
        Self {
            analyzer,
            ledger,
            checkpoints: Checkpoints::default(),
            handover: None,
            clock: WallClock::now(),
            attribution: None,
            pending: Vec::with_capacity(BATCH),
            sink,
        }
    }

    pub fn send(&mut self, report: Report) {
        if let Some(attribution) = &mut self.attribution {
            attribution.observe(&report);
        }
        self.pending.push(report);
        if self.pending.len().is_multiple_of(BATCH) {
            let insist = self.pending.len() >= BACKLOG;
            (self.sink)(&mut self.pending, insist);
        }
    }

    /// Runs `close`, whose sessions and statements go on, and are for another source to follow.
    pub fn hand_over(&mut self, work: UnfinishedWork, close: impl FnOnce(&mut Self)) {
        self.send(Report::HandoverBegun);
        self.handover = Some(work);
        close(self);
        self.handover = None;
        self.send(Report::HandoverEnded);
    }

    pub fn flush(&mut self) {
        if !self.pending.is_empty() {
            (self.sink)(&mut self.pending, true);
        }
    }
}

pub fn nanos(clock: ClockId) -> u64 {
    clock.now().map_or(0, |time| std::time::Duration::from(time).as_nanos().try_into().unwrap_or(u64::MAX))
}

/// The clock that the probes stamp records with.
pub fn monotonic() -> u64 {
    nanos(ClockId::CLOCK_MONOTONIC)
}

/// Converts monotonic time to the wall clock. Durations never pass through it, so a step of the
/// wall clock does not change them.
#[derive(Clone, Copy, Debug)]
pub struct WallClock {
    boot: Timestamp,
}

impl WallClock {
    pub fn now() -> Self {
        // Being preempted between two readings would shift every timestamp, so the tightest of a
        // few tries counts.
        let attempt = |_| {
            let (before, wall) = (monotonic(), Timestamp::now());
            (monotonic() - before, Timestamp(wall.0.saturating_sub_unsigned(before)))
        };
        Self { boot: (0..3).map(attempt).min().unwrap_or_default().1 }
    }

    pub const fn wall(self, monotonic: u64) -> Timestamp {
        self.boot.plus_nanos(monotonic)
    }

    pub fn monotonic(self, wall: Timestamp) -> u64 {
        wall.nanos_since(self.boot)
    }
}
