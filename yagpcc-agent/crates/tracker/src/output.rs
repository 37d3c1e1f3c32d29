//! The way from a source to the store, and what every source needs in order to make reports.

use yagpcc_model::{Report, Sink, WhenBusy, sql::Analyzer};

use crate::{
    attribution::CpuAttribution,
    ccnt::CcntAllocator,
    checkpoint::CheckpointStore,
    clock::WallClock,
    estimate::{Estimator, Flush},
};

/// Reports are offered to the store in batches of this many. The C library keeps seven freed blocks of each size at
/// hand, so the next batch's statements take the memory of this one's, which is still in the CPU's cache.
const BATCH: usize = 6;
/// While readers hold the store, reports gather up to this many before the collector waits.
const MAX_BACKLOG: usize = 4096;

/// What becomes of the work that a source reports for the executors that it leaves running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnfinishedWork {
    /// It reaches a store that lives on, so the next source must report only the rest.
    Delivered,
    /// The store ends with this process, so the next source must report all of it again.
    Discarded,
}

/// Batches reports for the store, and holds what all sources share.
pub struct Reporter {
    pub analyzer: Analyzer,
    pub ccnts: CcntAllocator,
    pub checkpoints: Box<dyn CheckpointStore>,
    pub clock: WallClock,
    /// `None` while nothing is audited.
    pub attribution: Option<CpuAttribution>,
    pub estimator: Estimator,
    handover: Option<UnfinishedWork>,
    pending: Vec<Report>,
    sink: Sink,
}

impl Reporter {
    pub fn new(
        analyzer: Analyzer,
        ccnts: CcntAllocator,
        checkpoints: Box<dyn CheckpointStore>,
        clock: WallClock,
        sink: Sink,
    ) -> Self {
        let pending = Vec::with_capacity(BATCH);
        let estimator = Estimator::default();
        Self {
            analyzer,
            ccnts,
            checkpoints,
            clock,
            attribution: None,
            estimator,
            handover: None,
            pending,
            sink,
        }
    }

    pub fn send(&mut self, report: Report) {
        if let Some(attribution) = &mut self.attribution {
            attribution.on_report(&report);
        }
        self.pending.push(report);
        if self.pending.len().is_multiple_of(BATCH) {
            let when_busy = if self.pending.len() < MAX_BACKLOG { WhenBusy::Defer } else { WhenBusy::Wait };
            (self.sink)(&mut self.pending, when_busy);
        }
    }

    /// Reports the estimates of the short statements since the last call. `now` is a monotonic time.
    pub fn send_estimates(&mut self, now: u64, flush: Flush) {
        for estimate in self.estimator.flush(now, self.clock, flush) {
            self.send(Report::Estimate(Box::new(estimate)));
        }
    }

    /// Passes on every pending report, and waits for the store if need be.
    pub fn flush(&mut self) {
        if !self.pending.is_empty() {
            (self.sink)(&mut self.pending, WhenBusy::Wait);
        }
    }

    /// Runs `close`, in which a source lets go of sessions and statements that go on, for another source to
    /// follow.
    pub fn hand_over(&mut self, work: UnfinishedWork, close: impl FnOnce(&mut Self)) {
        self.send(Report::HandoverBegun);
        self.handover = Some(work);
        close(self);
        self.handover = None;
        self.send(Report::HandoverEnded);
    }

    /// The kind of handover that is under way, if one is.
    pub const fn handover(&self) -> Option<UnfinishedWork> {
        self.handover
    }
}
