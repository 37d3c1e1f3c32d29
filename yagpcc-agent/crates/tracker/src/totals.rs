//! What a session has used since it began.
//!
//! Whatever the process counts for itself is taken from its latest counters and not summed from
//! statements, so it is right even when statements were missed.

use std::sync::Arc;

use yagpcc_common::ProbeSet;
use yagpcc_model::{Level, Metric, MetricSet, Metrics, Quality, SessionUsage, Statement};

use crate::{
    Mark, Sample,
    output::Output,
    publish::{Session, quality},
    reading::{MEMORY, Reading},
    traffic::accumulate,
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

#[derive(Debug)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct Totals {
    /// Finished parallel workers included.
    pub latest: Mark,
    workers: Option<Box<Reading>>,
    sums: [u64; SUMMED.len()],
    /// Motion and interconnect, which are summed from statements too.
    network: Option<Box<Metrics>>,
    peaks: Reading,
    /// Of the statements summed so far.
    quality: Option<Quality>,
    /// Some statements were not seen.
    has_gaps: bool,
    /// Counters that lack some work for good.
    pub partial: MetricSet,
    untracked: bool,
    lost_records: u64,
    pub running: Option<Arc<Statement>>,
    pub in_transaction: bool,
    changed: bool,
}

impl Totals {
    pub fn new(now: &Mark, at_login: bool) -> Self {
        Self {
            latest: *now,
            workers: None,
            sums: [0; SUMMED.len()],
            network: None,
            peaks: now.reading,
            quality: None,
            has_gaps: !at_login,
            partial: MetricSet::NONE,
            untracked: false,
            lost_records: 0,
            running: None,
            in_transaction: false,
            changed: true,
        }
    }

    /// Adds the finished workers to a mark of the process's own, and remembers it.
    #[inline]
    pub fn advance(&mut self, mark: &mut Mark) {
        if let Some(workers) = &self.workers {
            mark.reading.absorb(workers);
        }
        mark.complete_from(&self.latest);
        if mark.at >= self.latest.at {
            self.latest = *mark;
        }
        self.changed = true;
    }

    /// The latest counters without the finished workers.
    pub fn own_reading(&self) -> Reading {
        Reading::between(self.workers.as_deref().unwrap_or(&Reading::default()), &self.latest.reading)
    }

    pub fn observe(&mut self, sample: &mut Sample) {
        self.advance(&mut sample.mark);
        self.untracked = sample.untracked;
        self.has_gaps |= sample.untracked;
    }

    pub fn add_worker(&mut self, worker: &Reading) {
        let workers = self.workers.get_or_insert_default();
        workers.absorb(worker);
        // Its memory was freed with it, and must not show in later statements.
        MetricSet::MEMORY.iter().for_each(|metric| workers[metric] = 0);
    }

    #[inline]
    pub fn add(&mut self, finished: &Statement) {
        let metrics = &finished.metrics;
        self.sums.iter_mut().zip(SUMMED).for_each(|(sum, metric)| *sum = sum.wrapping_add(metrics[metric]));
        for metric in MEMORY {
            self.peaks[metric] = self.peaks[metric].max(metrics[metric]);
        }
        if finished.distribution.is_some() {
            accumulate(self.network.get_or_insert_default(), metrics);
        }
        self.quality.get_or_insert(finished.quality).merge(&finished.quality);
        self.running = None;
        self.changed = true;
    }

    pub fn note_losses(&mut self, records: u64) {
        self.lost_records += records;
        (self.has_gaps, self.changed) = (true, true);
    }

    /// `None` if nothing has changed since the last call.
    pub fn usage(&mut self, session: &Session, out: &Output) -> Option<SessionUsage> {
        if !std::mem::take(&mut self.changed) {
            return None;
        }
        let mut reading = self.latest.reading;
        reading.keep_peaks(&std::mem::take(&mut self.peaks));
        let mut metrics: Metrics = reading.since(&Reading::default());
        let running = self.running.as_ref().map(|statement| &statement.metrics);
        for (metric, sum) in SUMMED.into_iter().zip(self.sums) {
            metrics[metric] = sum.wrapping_add(running.map_or(0, |running| running[metric]));
        }

        let mut summed = MetricSet::of(&SUMMED);
        if session.dispatch.is_some() {
            summed |= MetricSet::NETWORK;
            self.network
                .as_deref()
                .into_iter()
                .chain(running)
                .for_each(|more| accumulate(&mut metrics, more));
        }
        let mut quality = quality(&session.traits, &metrics);
        let statements = self.quality.unwrap_or_default();
        quality.missing |= statements.missing.within(summed);
        quality.partial |= statements.partial.within(summed) | self.partial;
        if self.has_gaps {
            quality.partial |= summed | MetricSet::SPILL;
        }
        if self.latest.newest_child != 0 {
            quality.partial |= MetricSet::CPU | MetricSet::IO;
        }
        if self.untracked {
            quality.missing |= summed;
        }
        quality.partial = quality.partial.without(quality.missing);
        if self.latest.mode.probe_set() == ProbeSet::Lean {
            quality.level = Level::Lean;
        }
        Some(SessionUsage {
            session: session.numbers.session,
            observed: out.clock.wall(self.latest.at),
            metrics,
            quality,
            lost_records: self.lost_records,
            in_transaction: self.in_transaction,
        })
    }
}
