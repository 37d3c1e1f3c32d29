//! What a session has used since it began.
//!
//! Whatever the process counts for itself is taken from its latest counters and not summed from
//! statements, so it is right even when statements were missed.

use std::sync::Arc;

use yagpcc_model::{Metric, MetricSet, Metrics, Quality, SessionUsage, Statement};

use crate::{
    counters::{MEMORY, ProcessCounters},
    event::ProcessExit,
    network::add_traffic,
    output::Reporter,
    session::ProbedSession,
    snapshot::CounterSnapshot,
};

/// The figures that exist only per statement.
const SUMMED: [Metric; 11] = [
    Metric::Rows,
    Metric::Elapsed,
    Metric::StartupTime,
    Metric::InheritedCalls,
    Metric::InheritedTime,
    Metric::ProcessTime,
    Metric::CpuWait,
    Metric::DiskWait,
    Metric::LockWait,
    Metric::InterconnectWait,
    Metric::ClientWait,
];

/// The running totals of one probed session.
#[derive(Debug)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct SessionTotals {
    /// The backend's latest counters, with its finished parallel workers included.
    pub latest: CounterSnapshot,
    /// The sum over the finished parallel workers.
    workers: Option<Box<ProcessCounters>>,
    /// How many parallel workers were stopped by an error or a signal.
    failed_workers: u32,
    /// The sums of [`SUMMED`] over the finished statements.
    sums: [u64; SUMMED.len()],
    /// Motion and interconnect, which are summed from statements too.
    network: Option<Box<Metrics>>,
    /// The largest memory figures since the last report.
    peaks: ProcessCounters,
    /// The merged quality of the statements summed so far.
    quality: Option<Quality>,
    /// Some statements were not seen.
    has_gaps: bool,
    /// Some statements were only estimated, and are in no session's sums.
    pub was_sampled: bool,
    /// Counters that lack some work for good.
    pub partial: MetricSet,
    /// `track_activities` is off, so no statement is seen.
    untracked: bool,
    lost_records: u64,
    /// The latest report of the running statement.
    pub running: Option<Arc<Statement>>,
    pub in_transaction: bool,
    /// Something has changed since the last report.
    changed: bool,
}

impl SessionTotals {
    pub fn new(now: &CounterSnapshot) -> Self {
        Self {
            latest: *now,
            workers: None,
            failed_workers: 0,
            sums: [0; SUMMED.len()],
            network: None,
            peaks: now.counters,
            quality: None,
            has_gaps: false,
            was_sampled: false,
            partial: MetricSet::NONE,
            untracked: false,
            lost_records: 0,
            running: None,
            in_transaction: false,
            changed: true,
        }
    }

    /// Adds the finished workers to a snapshot of the process's own counters, and remembers it.
    #[inline]
    pub fn advance(&mut self, now: &mut CounterSnapshot) {
        if let Some(workers) = &self.workers {
            now.counters.merge(workers);
            now.failed_workers = self.failed_workers;
        }
        now.complete_from(&self.latest);
        if now.at >= self.latest.at {
            self.latest = *now;
        }
        self.changed = true;
    }

    /// The latest counters without the finished workers.
    pub fn own_counters(&self) -> ProcessCounters {
        ProcessCounters::between(
            self.workers.as_deref().unwrap_or(&ProcessCounters::default()),
            &self.latest.counters,
        )
    }

    pub const fn set_untracked(&mut self, untracked: bool) {
        self.untracked = untracked;
        self.has_gaps |= untracked;
    }

    pub fn add_worker(&mut self, mut worker: ProcessCounters, how: ProcessExit) {
        if matches!(how, ProcessExit::Clean) {
            // The server adds these to the leader's itself, unless the plan fails before it gets to that.
            worker.clear(MetricSet::SERVER_COUNTERS);
        } else {
            self.failed_workers = self.failed_workers.wrapping_add(1);
            self.partial |= MetricSet::SERVER_COUNTERS;
        }
        let workers = self.workers.get_or_insert_default();
        workers.merge(&worker);
        // Its memory was freed with it, and must not show in later statements.
        workers.clear(MetricSet::MEMORY);
    }

    #[inline]
    pub fn add_finished(&mut self, finished: &Statement) {
        let metrics = &finished.metrics;
        for (sum, metric) in self.sums.iter_mut().zip(SUMMED) {
            *sum = sum.wrapping_add(metrics[metric]);
        }
        for metric in MEMORY {
            self.peaks[metric] = self.peaks[metric].max(metrics[metric]);
        }
        if finished.distribution.is_some() {
            add_traffic(self.network.get_or_insert_default(), metrics);
        }
        if finished.failure.is_some() {
            self.partial |= finished.quality.partial.within(MetricSet::SERVER_COUNTERS);
        }
        self.quality.get_or_insert(finished.quality).merge(&finished.quality);
        self.running = None;
        self.changed = true;
    }

    /// Adds the rows of statements that have no other figures.
    pub const fn add_rows(&mut self, rows: u64) {
        const { assert!(matches!(SUMMED[0], Metric::Rows)) };
        self.sums[0] = self.sums[0].wrapping_add(rows);
    }

    pub const fn add_lost_records(&mut self, records: u64) {
        self.lost_records += records;
        self.mark_gap();
    }

    /// Notes that some statements may have gone unseen.
    pub const fn mark_gap(&mut self) {
        self.has_gaps = true;
        self.changed = true;
    }

    /// The report that is due, or `None` if nothing has changed since the last one.
    pub fn take_usage(&mut self, session: &ProbedSession, out: &Reporter) -> Option<SessionUsage> {
        if !std::mem::take(&mut self.changed) {
            return None;
        }
        let mut counters = self.latest.counters;
        counters.keep_peaks(&std::mem::take(&mut self.peaks));
        let mut metrics = counters.used_since(&ProcessCounters::default());
        let running = self.running.as_ref().map(|statement| &statement.metrics);
        for (metric, sum) in SUMMED.into_iter().zip(self.sums) {
            metrics[metric] = sum.wrapping_add(running.map_or(0, |running| running[metric]));
        }
        let mut summed = MetricSet::of(&SUMMED);
        if session.coordinator.is_some() {
            summed |= MetricSet::NETWORK;
            for traffic in self.network.as_deref().into_iter().chain(running) {
                add_traffic(&mut metrics, traffic);
            }
        }
        let mut quality = session.capabilities.quality_of(&metrics);
        self.add_marks(summed, &mut quality);
        Some(SessionUsage {
            session: session.key(),
            observed: out.clock.wall(self.latest.at),
            metrics,
            quality,
            lost_records: self.lost_records,
            in_transaction: self.in_transaction,
        })
    }

    /// Marks what the totals lack. `summed` are the metrics that come from statements and not from counters.
    fn add_marks(&self, summed: MetricSet, quality: &mut Quality) {
        let of_statements = self.quality.unwrap_or_default();
        quality.missing |= of_statements.missing.within(summed);
        quality.partial |= of_statements.partial.within(summed) | self.partial;
        if self.has_gaps {
            quality.partial |= summed | MetricSet::SPILL;
        }
        if self.was_sampled {
            quality.partial |= summed;
        }
        if self.latest.newest_child != 0 {
            quality.partial |= MetricSet::KERNEL_COUNTERS;
        }
        if self.untracked {
            quality.missing |= summed;
        }
        quality.partial = quality.partial.without(quality.missing);
        if self.latest.is_lean() {
            quality.level = self.latest.untraced_level();
        }
    }
}
