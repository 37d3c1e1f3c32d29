//! Estimates of the short statements at the level `sampled`.
//!
//! What the short statements of one owner have used together is known exactly, from their sessions' counters.
//! It is divided among their shapes by two kinds of evidence:
//!
//! - A **sample** is a round trip that ends in a window, and has exact figures. Windows take a share of the
//!   time, so they see that share of the calls, however little CPU those use.
//! - A **tick** of the timer names the statement that is on a CPU. Ticks never pause, so they see the bursts
//!   that fall between windows, and every statement that runs for a few of their periods.
//!
//! A statement is long if it has [`LONG_TICKS`] or more, has been found by a scan, or is known to have had parallel
//! workers. It is then counted by itself. Any other is brief. Where one session runs nothing but one shape, its own
//! change count gives the calls: see `batch` and `dedicated`.
//!
//! `shape` turns the evidence of one shape into figures. `calls` fits the counts of an owner's shapes to the
//! server's own count of changes, and `owner` scales their other figures to the exact totals.

mod batch;
mod bucket;
mod calls;
mod clumping;
mod cut_ticks;
mod dedicated;
mod owner;
mod profile;
mod shape;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use foldhash::HashMap;
use owner::OwnerEvidence;
use yagpcc_common::Window;
use yagpcc_model::{Bucket, MetricSet, Metrics, Owner, QueryKey, Statement, sql::SqlText};

use crate::clock::WallClock;

/// A statement in which this many ticks fall is long.
pub const LONG_TICKS: u32 = 2;

/// Past this many shapes in all, further ones share one for each owner.
const MAX_SHAPES: usize = 10_000;

/// The statement that some evidence is of.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub owner: &'a Arc<Owner>,
    pub sql: &'a SqlText,
    pub server_query_id: i64,
    /// A key that no other report has.
    pub key: QueryKey,
    /// The window that it has ended in, if it is a sample.
    pub window: Window,
}

/// What kind of call a brief sample is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CountsAs {
    Success,
    /// It has failed while the probe on errors was away.
    Failure,
    /// It has fetched more from an earlier call, and is no new one.
    Fetch,
}

/// What a sample counts for.
#[derive(Clone, Copy, Debug)]
pub enum SampleRole {
    /// It stands for the brief statements that no window has seen.
    Brief { ticks: u32, counts_as: CountsAs },
    /// Ticks have counted it, so it only shows what long statements of its shape use.
    Long { ticks: u32 },
    /// It has been reported by itself, so it only shows what brief statements of its shape use.
    Failed,
}

/// What is known of a long statement.
#[derive(Debug, Default)]
pub struct LongRun {
    pub ticks: u32,
    /// What its own process has used from its first tick to its last.
    pub between: Metrics,
    /// All that its parallel workers have used.
    pub workers: Metrics,
    /// The nanoseconds from its start to its last tick, and to its end as far as scans and workers have told that.
    pub until_last_tick: u64,
    pub without_ticks: u64,
}

/// One thing that has been seen of a shape. `changes` is the rise of the status entry's change count.
#[derive(Clone, Copy)]
pub enum Evidence<'a> {
    Sample {
        statement: &'a Statement,
        changes: Option<f64>,
        role: SampleRole,
    },
    /// Calls in a window whose cost could not be told from that of their neighbours.
    Calls {
        calls: u64,
        rows: Option<u64>,
        changes: Option<f64>,
    },
    /// Calls of a pipeline in a window that were long, and so have been counted.
    CountedCalls {
        calls: u64,
    },
    /// The rows of long calls in a window, which ticks have counted.
    RowsOfLong {
        calls: u64,
        rows: u64,
    },
    /// A tick in a brief statement. One before or after its execution may be the second of one call.
    Tick {
        is_in_execution: bool,
    },
    /// A tick between two messages, whose subject is only the start of a long text.
    CutTick,
    LongRun(&'a LongRun),
    /// All that a batch has done from one tick to the next.
    BatchSpan {
        used: &'a Metrics,
        changes: u64,
        /// The mean rows of its last calls.
        rows_each: Option<f64>,
    },
    /// Some calls of a batch, which show what each does. Spans have counted them.
    BatchCalls {
        calls: u64,
        rows: Option<u64>,
        changes: u64,
        elapsed: u64,
    },
    /// A brief statement that has been reported by itself, with no counters.
    Uncosted,
}

/// What a session has used outside the statements that are reported by themselves.
pub struct Unclaimed {
    pub used: Metrics,
    /// The rise of its status entry's change count, which is nearly a count of its statements.
    pub changes: u64,
    /// The part of the CPU time for which that rise is not known.
    pub uncounted_cpu: u64,
}

/// How much a flush reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    /// What the evidence explains. The rest may wait a few seconds for more.
    Explained,
    All,
}

/// How the evidence is being gathered.
#[derive(Clone, Copy, Debug, Default)]
struct Sampling {
    /// The CPU time between two ticks.
    tick_nanos: f64,
    /// The CPU time that the hooks add to a round trip in a window.
    probe_nanos: f64,
}

/// A moment, with how many windows there had been by then, and how long they had been open in all.
#[derive(Clone, Copy, Debug, Default)]
struct Moment {
    at: u64,
    windows: u64,
    in_windows: u64,
}

/// Gathers the evidence on short statements, and turns it into buckets.
#[derive(Debug, Default)]
pub struct Estimator {
    owners: HashMap<Arc<Owner>, OwnerEvidence>,
    shapes: usize,
    sampling: Sampling,
    windows: u64,
    in_windows: u64,
    flushed: Moment,
}

impl Estimator {
    /// Notes how far apart the ticks come, and what the hooks of a window add to a round trip.
    pub fn configure(&mut self, tick_nanos: u64, probe_nanos: f64) {
        self.sampling = Sampling { tick_nanos: tick_nanos as f64, probe_nanos };
    }

    /// Starts over, for evidence that is gathered from the monotonic time `now`.
    pub fn begin(&mut self, now: u64) {
        *self = Self {
            sampling: self.sampling,
            flushed: Moment { at: now, ..Moment::default() },
            ..Self::default()
        };
    }

    /// Notes that a window has been open for this long.
    pub const fn on_window(&mut self, nanos: u64) {
        self.windows += 1;
        self.in_windows += nanos;
    }

    /// Whether there has been evidence on that shape of the owner's.
    pub(crate) fn knows(&self, owner: &Arc<Owner>, sql: &SqlText) -> bool {
        self.owners.get(owner).is_some_and(|evidence| evidence.knows(sql))
    }

    fn owner(&mut self, owner: &Arc<Owner>) -> &mut OwnerEvidence {
        self.owners
            .entry(Arc::clone(owner))
            .or_insert_with(|| OwnerEvidence::new(self.flushed, self.sampling))
    }

    pub(crate) fn add(&mut self, subject: Subject, evidence: Evidence) {
        let (sampling, has_room) = (self.sampling, self.shapes < MAX_SHAPES);
        let is_new = self.owner(subject.owner).add(subject, evidence, sampling, has_room);
        self.shapes += usize::from(is_new);
    }

    /// Adds to an owner's exact total. `missing` are the metrics that cannot be measured in its server.
    pub(crate) fn on_usage(
        &mut self,
        owner: &Arc<Owner>,
        key: QueryKey,
        usage: &Unclaimed,
        missing: MetricSet,
    ) {
        self.owner(owner).on_usage(key, usage, missing);
    }

    /// Returns the estimates for the time since the last call.
    pub(crate) fn flush(&mut self, now: u64, clock: WallClock, flush: Flush) -> Vec<Bucket> {
        self.flushed = Moment { at: now, windows: self.windows, in_windows: self.in_windows };
        let mut estimates = Vec::new();
        let is_crowded = self.shapes > MAX_SHAPES / 2;
        self.owners.retain(|owner, evidence| {
            estimates.extend(evidence.flush(owner, self.flushed, clock.wall(now), self.sampling, flush));
            evidence.forget_unseen(now, is_crowded);
            !evidence.is_empty()
        });
        self.shapes = self.owners.values().map(OwnerEvidence::shapes).sum();
        estimates
    }
}
