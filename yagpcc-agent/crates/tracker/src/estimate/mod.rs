//! Estimates of the short statements at the level `sampled`.
//!
//! What the short statements of one user in one database have used together is known exactly, from their sessions'
//! counters. Only those two make an owner here, since a session can change its other labels unseen. The total
//! is divided among their shapes by two kinds of evidence:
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
//! server's own count of changes, and `owner` scales their other figures to the exact totals. Last, `labels` divides
//! each shape's figures among the applications, roles, clients and tags that it was seen with.

mod batch;
mod bucket;
mod calls;
mod clumping;
mod cut_ticks;
mod dedicated;
mod labels;
mod owner;
mod profile;
mod shape;
#[cfg(test)]
mod tests;

use std::{hash::BuildHasher, sync::Arc};

use foldhash::{HashMap, HashSet};
use owner::OwnerEvidence;
use profile::{Amounts, SCALED};
use yagpcc_common::Window;
use yagpcc_model::{
    Bucket, LabelRoom, Metric, MetricSet, Metrics, Owner, QueryKey, ShapeRoom, ShapeSpace, Statement,
    sql::SqlText,
};

use crate::clock::WallClock;

/// A statement in which this many ticks fall is long.
pub const LONG_TICKS: u32 = 2;

/// Past this much in all, a further shape shares one with its owner's others, unless it is costly enough for the reserve.
const ORDINARY_ROOM: ShapeSpace = ShapeSpace { shapes: 10_000, text_bytes: 16 << 20 };
const RESERVE: ShapeSpace = ShapeSpace { shapes: 2_000, text_bytes: 8 << 20 };
/// With more sets of labels than this beside each shape's first, none is kept that has had no news.
const MANY_EXTRA_LABELS: usize = 4_000;

/// The monotonic times of the earliest and the latest moment at which something is known to have run.
#[derive(Clone, Copy, Debug, Default)]
pub struct SeenSpan {
    pub began: u64,
    pub ended: u64,
}

impl SeenSpan {
    fn with(self, other: Self) -> Self {
        Self { began: self.began.min(other.began), ended: self.ended.max(other.ended) }
    }
}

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
    pub seen: SeenSpan,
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

impl LongRun {
    /// What it has used. The CPU time is its ticks times their period, and the other counters are scaled up from the
    /// span between its first and its last tick.
    fn used(&self, sampling: Sampling) -> Amounts {
        // Half a period lies before the first tick, on average, and half after the last.
        let stretch = f64::from(self.ticks) / f64::from(self.ticks.max(LONG_TICKS) - 1);
        let mut used = [0.0; Metric::COUNT];
        for metric in SCALED.iter() {
            used[metric as usize] = self.between[metric] as f64 * stretch + self.workers[metric] as f64;
        }
        used[Metric::Cpu as usize] =
            f64::from(self.ticks) * sampling.tick_nanos + self.workers[Metric::Cpu] as f64;
        used
    }

    fn elapsed(&self, sampling: Sampling) -> f64 {
        (self.until_last_tick as f64 + sampling.tick_nanos / 2.0).max(self.without_ticks as f64)
    }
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

impl Evidence<'_> {
    /// The nanoseconds that it shows its shape to have taken.
    fn cost(self, sampling: Sampling) -> u64 {
        match self {
            Self::Sample { statement, .. } => statement.metrics[Metric::Elapsed],
            Self::Tick { .. } | Self::CutTick => bucket::whole(sampling.tick_nanos),
            Self::LongRun(run) => bucket::whole(run.elapsed(sampling)),
            Self::BatchSpan { used, .. } => used[Metric::Cpu],
            _ => 0,
        }
    }
}

/// What a session has used outside the statements that are reported by themselves.
#[derive(Default)]
pub struct Unclaimed {
    /// What the session's owners have had in common meanwhile.
    pub owner: Arc<Owner>,
    /// The monotonic time at which it was read, which is within a second or so of the work.
    pub at: u64,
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

impl Sampling {
    /// A sample's CPU time without what the hooks have added.
    fn without_hooks(self, cpu: u64) -> f64 {
        (cpu as f64 - self.probe_nanos).max(cpu as f64 / 2.0)
    }
}

/// The room that all owners' shapes and labels share.
#[derive(Debug)]
struct Room {
    shapes: ShapeRoom,
    labels: LabelRoom,
}

impl Default for Room {
    fn default() -> Self {
        Self { shapes: ShapeRoom::new(ORDINARY_ROOM, RESERVE), labels: LabelRoom::default() }
    }
}

/// How much is kept from one flush to the next.
#[derive(Clone, Copy, Debug, Default)]
struct Kept {
    space: ShapeSpace,
    extra_labels: usize,
}

impl Kept {
    const fn has_many_shapes(self) -> bool {
        self.space.shapes > ORDINARY_ROOM.shapes / 2 || self.space.text_bytes > ORDINARY_ROOM.text_bytes / 2
    }

    const fn has_many_labels(self) -> bool {
        self.extra_labels > MANY_EXTRA_LABELS
    }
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
    /// The evidence by a hash of the user and the database.
    owners: HashMap<u64, OwnerEvidence>,
    room: Room,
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

    fn key_of(&self, owner: &Owner) -> u64 {
        self.owners.hasher().hash_one((&owner.user, &owner.database))
    }

    /// Whether there has been evidence on that shape of the owner's.
    pub(crate) fn knows(&self, owner: &Owner, sql: &SqlText) -> bool {
        self.owners.get(&self.key_of(owner)).is_some_and(|evidence| evidence.knows(sql))
    }

    pub(crate) fn add(&mut self, subject: Subject, evidence: Evidence) {
        let owner = self.owners.entry(self.key_of(subject.owner));
        let owner = owner.or_insert_with(|| OwnerEvidence::new(self.flushed, self.sampling));
        owner.add(subject, evidence, self.sampling, &mut self.room);
    }

    /// Adds to an owner's exact total. `missing` are the metrics that cannot be measured in its server.
    pub(crate) fn on_usage(&mut self, key: QueryKey, usage: &Unclaimed, missing: MetricSet) {
        let owner = self.owners.entry(self.key_of(&usage.owner));
        owner
            .or_insert_with(|| OwnerEvidence::new(self.flushed, self.sampling))
            .on_usage(key, usage, missing);
    }

    fn kept(&self) -> Kept {
        let mut kept = Kept::default();
        for evidence in self.owners.values() {
            evidence.count_into(&mut kept);
        }
        kept
    }

    /// Returns the estimates for the time since the last call.
    pub(crate) fn flush(&mut self, now: u64, clock: WallClock, flush: Flush) -> Vec<Bucket> {
        self.flushed = Moment { at: now, windows: self.windows, in_windows: self.in_windows };
        let mut estimates = Vec::new();
        let before = self.kept();
        self.owners.retain(|_, evidence| {
            estimates.extend(evidence.flush(self.flushed, clock, self.sampling, flush));
            evidence.forget_unseen(now, before);
            !evidence.is_empty()
        });
        self.room.shapes.restart(self.kept().space, HashSet::default());
        self.room.labels.restart();
        estimates
    }
}
