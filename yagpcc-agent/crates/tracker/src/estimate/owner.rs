//! Scales the estimates of one owner's shapes to what its sessions have used.

use std::sync::Arc;

use foldhash::HashMap;
use yagpcc_common::Window;
use yagpcc_model::{
    Bucket, Metric, MetricSet, Metrics, OVERFLOW_TEXT, Owner, QueryKey, Timing, sql::SqlText,
};

use super::{
    Evidence, Flush, Kept, Moment, Room, Sampling, SeenSpan, Subject, Unclaimed,
    bucket::{blank_bucket, round_with, whole},
    calls::{CallCounter, USUAL_CHANGES},
    clumping::OwnerCounts,
    cut_ticks::CutTicks,
    dedicated::DedicatedSessions,
    shape::{ShapeEstimate, ShapeEvidence},
};
use crate::clock::WallClock;

const SECOND: u64 = 1_000_000_000;
/// An owner's estimates wait this long for a first sample of a shape that has many ticks or many calls.
const MAX_HOLD_NANOS: u64 = 6 * SECOND;
/// They wait only for a shape that has this share of the owner's ticks, or whose session has this share of the
/// owner's changes and about this many calls.
const MIN_AWAITED_SHARE: f64 = 0.02;
const MIN_AWAITED_CALLS: f64 = 100.0;
/// Work that no evidence has explained for this long is reported under no shape.
const MAX_UNEXPLAINED_NANOS: u64 = 10 * SECOND;
/// An estimate is raised by no more than this factor to meet the total, since the rest is likelier to belong
/// to a shape that has not been seen.
const MAX_STRETCH: f64 = 2.0;
/// The same for CPU time, which ticks tell well. With very short sessions, much of it goes to their ends.
const MAX_CPU_STRETCH: f64 = 1.25;
const MAX_CPU_STRETCH_OF_SHORT_SESSIONS: f64 = 1.02;
/// Less unexplained work than this waits to become more.
const NOTABLE: [(Metric, u64); 4] =
    [(Metric::Cpu, 1_000_000), (Metric::Rchar, 1 << 16), (Metric::Wchar, 1 << 16), (Metric::SpillBytes, 1)];
/// The change count is of no use if it is unknown for this share of the CPU time, as with very short sessions.
const MAX_UNCOUNTED_SHARE: f64 = 0.1;
/// The hooks' cost in a sample is corrected by at least this share of each period's error, and by all of the first.
/// That needs this many calls that average less than this CPU time.
const MIN_PROBE_GAIN: f64 = 0.3;
const MIN_CALLS_TO_CORRECT: f64 = 2000.0;
const MAX_NANOS_TO_CORRECT: f64 = 150_000.0;
/// It stays within this many times the cost of a record.
const MAX_PROBE_FACTOR: f64 = 3.0;
/// How long a shape's profile is kept after its last evidence, and how long while there are many.
const KEEP_NANOS: u64 = 300 * SECOND;
const KEEP_WHILE_CROWDED_NANOS: u64 = 4 * SECOND;
/// How long a set of labels is kept after its last evidence, unless there are many.
const KEEP_LABELS_NANOS: u64 = 60 * SECOND;

/// Whose some work is, as far as its sessions agree, and when it was done.
#[derive(Clone, Debug)]
struct Origin {
    owner: Arc<Owner>,
    seen: SeenSpan,
}

impl Origin {
    fn with(self, other: Option<Self>) -> Self {
        match other {
            Some(other) => Self { owner: other.owner.either(&self.owner), seen: other.seen.with(self.seen) },
            None => self,
        }
    }
}

/// Work that is reported under no shape.
struct Overdue {
    key: QueryKey,
    origin: Origin,
    used: Metrics,
    /// About how many calls it has been.
    calls: u64,
}

/// The exact totals that no estimate has had yet.
#[derive(Debug, Default)]
struct Unexplained {
    used: Metrics,
    /// The rise of the change counts.
    changes: f64,
    /// The CPU time since the last flush, and the part of it for which that rise is not known.
    newest_cpu: u64,
    uncounted_cpu: u64,
    /// The part of `used` that has been there since `overdue_since`.
    overdue: Metrics,
    overdue_changes: f64,
    overdue_since: u64,
    /// The origin of the work before `overdue_since`, and of that since.
    overdue_origin: Option<Origin>,
    newer_origin: Option<Origin>,
    /// A key for reporting it under no shape.
    key: Option<QueryKey>,
}

#[derive(Debug)]
pub struct OwnerEvidence {
    shapes: HashMap<u64, ShapeEvidence>,
    unexplained: Unexplained,
    missing: MetricSet,
    counts: OwnerCounts,
    counter: CallCounter,
    sessions: DedicatedSessions,
    cut_ticks: CutTicks,
    /// The last window that had samples, and their shapes.
    window: (Window, Vec<u64>),
    /// The CPU time that the hooks add to one of its samples.
    probe_nanos: f64,
    /// How many periods have corrected that.
    probe_corrections: f64,
    /// The beginning of the time that the shapes' evidence is of.
    since: Moment,
}

fn other_queries() -> SqlText {
    SqlText { text: OVERFLOW_TEXT.into(), ..SqlText::default() }
}

impl OwnerEvidence {
    pub fn new(since: Moment, sampling: Sampling) -> Self {
        let unexplained = Unexplained { overdue_since: since.at, ..Unexplained::default() };
        Self {
            shapes: HashMap::default(),
            unexplained,
            missing: MetricSet::NONE,
            counts: OwnerCounts::default(),
            counter: CallCounter::default(),
            sessions: DedicatedSessions::default(),
            cut_ticks: CutTicks::default(),
            window: (Window::CLOSED, Vec::new()),
            probe_nanos: sampling.probe_nanos,
            probe_corrections: 0.0,
            since,
        }
    }

    pub fn count_into(&self, kept: &mut Kept) {
        for shape in self.shapes.values() {
            kept.space.shapes += 1;
            kept.space.text_bytes += shape.text_bytes();
            kept.extra_labels += shape.labels.extra();
        }
    }

    pub fn knows(&self, sql: &SqlText) -> bool {
        self.shapes.contains_key(&sql.shape.id)
    }

    /// Whether nothing is left to report, and no shape is remembered.
    pub fn is_empty(&self) -> bool {
        self.shapes.is_empty()
            && self.unexplained.used.pack().is_empty()
            && self.unexplained.changes < USUAL_CHANGES
    }

    pub fn add(&mut self, subject: Subject, evidence: Evidence, sampling: Sampling, room: &mut Room) {
        let cost = evidence.cost(sampling);
        room.shapes.add_cost(cost);
        let mut id = subject.sql.shape.id;
        if matches!(evidence, Evidence::CutTick) {
            let is_it = |id: &u64| self.shapes.get(id).is_some_and(|shape| shape.begins_like(subject.sql));
            let Some(only_shape) = self.sessions.only_shape(subject.key.session).filter(is_it) else {
                self.cut_ticks.add(subject.sql);
                return;
            };
            id = only_shape;
        }
        let has_place =
            id == 0 || self.shapes.contains_key(&id) || room.shapes.admit(id, subject.sql.bytes(), cost);
        let id = if has_place { id } else { 0 };
        let new = || ShapeEvidence::new(if id == 0 { other_queries() } else { subject.sql.clone() }, 0);
        if matches!(evidence, Evidence::Sample { .. } | Evidence::Calls { .. })
            && subject.window != self.window.0
        {
            self.count_window();
            self.window.0 = subject.window;
        }
        self.sessions.add(subject.key.session, id, evidence);
        let shape = self.shapes.entry(id).or_insert_with(new);
        let was_in_window = shape.in_window > 0.0;
        shape.add(
            subject,
            evidence,
            &mut room.labels,
            Sampling { probe_nanos: self.probe_nanos, ..sampling },
        );
        if !was_in_window && shape.in_window > 0.0 {
            self.window.1.push(id);
        }
    }

    /// Adds the samples of the last window to the sums over windows.
    fn count_window(&mut self) {
        let ids = std::mem::take(&mut self.window.1);
        let total: f64 = ids.iter().filter_map(|id| self.shapes.get(id)).map(|shape| shape.in_window).sum();
        self.counts.add(total);
        for id in ids {
            if let Some(shape) = self.shapes.get_mut(&id) {
                shape.counts.add(std::mem::take(&mut shape.in_window), total);
            }
        }
    }

    pub fn on_usage(&mut self, key: QueryKey, usage: &Unclaimed, missing: MetricSet) {
        self.sessions.on_usage(key.session, usage);
        let unexplained = &mut self.unexplained;
        for metric in MetricSet::COUNTERS.iter() {
            unexplained.used.add(metric, usage.used[metric]);
        }
        unexplained.newest_cpu += usage.used[Metric::Cpu];
        unexplained.changes += usage.changes as f64;
        unexplained.uncounted_cpu += usage.uncounted_cpu;
        unexplained.key = Some(key);
        let origin =
            Origin { owner: Arc::clone(&usage.owner), seen: SeenSpan { began: usage.at, ended: usage.at } };
        unexplained.newer_origin = Some(origin.with(unexplained.newer_origin.take()));
        self.missing = missing;
    }

    pub fn forget_unseen(&mut self, now: u64, kept: Kept) {
        let keep = if kept.has_many_shapes() { KEEP_WHILE_CROWDED_NANOS } else { KEEP_NANOS };
        self.shapes
            .retain(|_, shape| shape.has_news() || (!shape.is_chance_find() && now - shape.last_seen < keep));
        let labels_since =
            if kept.has_many_labels() { u64::MAX } else { now.saturating_sub(KEEP_LABELS_NANOS) };
        for shape in self.shapes.values_mut() {
            shape.labels.forget_unseen(labels_since);
        }
    }

    /// Whether the estimates would be much better for waiting.
    fn awaits_evidence(&self) -> bool {
        let ticks: u32 = self.shapes.values().map(ShapeEvidence::brief_ticks).sum();
        let matters =
            |shape: &ShapeEvidence| f64::from(shape.brief_ticks()) >= MIN_AWAITED_SHARE * f64::from(ticks);
        let is_awaited =
            |shape: &ShapeEvidence| (shape.awaits_sample() && matters(shape)) || shape.awaits_batch_calls();
        // A very quick shape has few ticks however often it runs, but its session's change count shows the calls.
        let min_changes =
            (MIN_AWAITED_SHARE * self.unexplained.changes).max(MIN_AWAITED_CALLS * USUAL_CHANGES);
        let mut of_busy_sessions =
            self.sessions.busy_shapes(min_changes).filter_map(|id| self.shapes.get(&id));
        self.shapes.values().any(is_awaited) || of_busy_sessions.any(ShapeEvidence::lacks_sample)
    }

    /// Whether the rise of the change counts can be held against the estimates.
    fn are_changes_known(&self) -> bool {
        let Unexplained { changes, newest_cpu, uncounted_cpu, .. } = self.unexplained;
        changes > 0.0 && uncounted_cpu as f64 <= MAX_UNCOUNTED_SHARE * newest_cpu as f64
    }

    pub fn flush(&mut self, now: Moment, clock: WallClock, sampling: Sampling, flush: Flush) -> Vec<Bucket> {
        let may_wait = flush == Flush::Explained && now.at - self.since.at < MAX_HOLD_NANOS;
        let has_evidence = self.shapes.values().any(ShapeEvidence::is_counted);
        let has_work = self.unexplained.used[Metric::Cpu] > 0;
        if may_wait && (self.awaits_evidence() || has_evidence != has_work) {
            return Vec::new();
        }
        self.count_window();
        self.counts.add_windows(now.windows - self.since.windows);
        self.cut_ticks.share_among(&mut self.shapes);
        for (id, session) in self.sessions.close(now.at) {
            if let Some(shape) = self.shapes.get_mut(&id) {
                shape.count_by_session(session);
            }
        }
        for shape in self.shapes.values_mut() {
            shape.give_ticks_to_batches(sampling);
            shape.give_ticks_to_long_runs(sampling);
        }
        let are_changes_known = self.are_changes_known();
        let has_awaited = self.awaits_evidence();
        if !are_changes_known {
            self.unexplained.changes = 0.0;
        }
        let changes = are_changes_known.then_some(&mut self.unexplained.changes);
        let of_time =
            (now.in_windows - self.since.in_windows) as f64 / (now.at - self.since.at).max(1) as f64;
        let mut shapes: Vec<_> = self.shapes.values_mut().filter(|shape| shape.has_news()).collect();
        let counts = self.counter.count(&shapes, self.counts, of_time, changes, sampling);
        let estimates: Vec<_> = shapes
            .iter_mut()
            .zip(counts)
            .map(|(shape, count)| shape.estimate(count.executions, sampling))
            .collect();
        if are_changes_known
            && !has_awaited
            && let Some(excess) = excess_cpu_per_call(&estimates, self.unexplained.newest_cpu)
        {
            self.probe_corrections += 1.0;
            let correction = excess * MIN_PROBE_GAIN.max(1.0 / self.probe_corrections);
            self.probe_nanos =
                (self.probe_nanos + correction).clamp(0.0, MAX_PROBE_FACTOR * sampling.probe_nanos);
        }
        let max_cpu_stretch =
            if are_changes_known { MAX_CPU_STRETCH } else { MAX_CPU_STRETCH_OF_SHORT_SESSIONS };
        let parts = divide(&mut self.unexplained.used, &estimates, max_cpu_stretch);
        let blank = |key| blank_bucket(key, clock.wall(now.at), self.missing);
        let mut buckets = Vec::new();
        for ((shape, estimate), used) in shapes.into_iter().zip(&estimates).zip(parts) {
            shape.last_seen = now.at;
            let bucket = shape.close(estimate, used, blank);
            buckets.extend(shape.divide(bucket, estimate, of_time, clock, sampling));
        }
        self.since = now;
        self.counts.age();
        self.shapes.values_mut().for_each(|shape| shape.counts.age());
        self.unexplained.newest_cpu = 0;
        self.unexplained.uncounted_cpu = 0;
        if let Some(Overdue { key, origin, used, calls }) = self.unexplained.take_overdue(now.at, flush) {
            let timing = Timing::restore(calls, 0, 0..=0, 0.0);
            let mut other = Bucket {
                sql: other_queries(),
                owner: origin.owner,
                began: clock.wall(origin.seen.began),
                ended: clock.wall(origin.seen.ended),
                metrics: used,
                timing,
                ..blank(key)
            };
            if calls > 0 {
                other.quality.partial |= MetricSet::of(&[Metric::Elapsed, Metric::Rows]);
            }
            buckets.push(other);
        }
        buckets
    }
}

impl Unexplained {
    /// Takes the work that has waited too long for evidence.
    fn take_overdue(&mut self, now: u64, flush: Flush) -> Option<Overdue> {
        let takes_all = flush == Flush::All;
        for metric in MetricSet::COUNTERS.iter() {
            let left = self.used[metric];
            self.overdue[metric] = if takes_all { left } else { self.overdue[metric].min(left) };
        }
        self.overdue_changes = if takes_all { self.changes } else { self.overdue_changes.min(self.changes) };
        if !takes_all && now - self.overdue_since < MAX_UNEXPLAINED_NANOS {
            return None;
        }
        let calls = whole((self.overdue_changes / USUAL_CHANGES).floor());
        let is_notable =
            |(metric, least): (Metric, u64)| self.overdue[metric] >= if takes_all { 1 } else { least };
        let key = self.key.filter(|_| calls > 0 || NOTABLE.into_iter().any(is_notable));
        let overdue = std::mem::take(&mut self.overdue);
        if key.is_some() {
            for metric in MetricSet::COUNTERS.iter() {
                self.used[metric] -= overdue[metric];
            }
            self.changes -= self.overdue_changes;
        }
        self.overdue_since = now;
        self.overdue.clone_from(&self.used);
        self.overdue_changes = self.changes;
        let newer = self.newer_origin.take();
        let origin = match self.overdue_origin.take() {
            Some(older) if takes_all => Some(older.with(newer.clone())),
            older => older.or_else(|| newer.clone()),
        };
        self.overdue_origin = newer.or_else(|| origin.clone());
        Some(Overdue { key: key?, origin: origin?, used: overdue, calls })
    }
}

/// Returns the estimated CPU nanoseconds minus those really `used`, divided by the calls. That is the hooks' cost
/// that is still in each sample. It is `None` unless the calls are many and quick, since chance would hide that cost.
fn excess_cpu_per_call(estimates: &[ShapeEstimate], used: u64) -> Option<f64> {
    let calls: f64 = estimates.iter().map(|estimate| estimate.brief_calls).sum();
    let estimated: f64 =
        estimates.iter().map(|estimate| estimate.used[Metric::Cpu as usize] + estimate.overstated_cpu).sum();
    let can_tell = calls >= MIN_CALLS_TO_CORRECT && used as f64 / calls < MAX_NANOS_TO_CORRECT;
    can_tell.then(|| (estimated - used as f64) / calls)
}

/// Takes from `total` the part of each estimate: what is exact in it, and of the rest a share in proportion.
fn divide(total: &mut Metrics, estimates: &[ShapeEstimate], max_cpu_stretch: f64) -> Vec<Metrics> {
    let mut parts = vec![Metrics::default(); estimates.len()];
    for metric in MetricSet::COUNTERS.without(MetricSet::CPU_SPLIT).iter() {
        let exact = |estimate: &ShapeEstimate| if metric == Metric::Cpu { estimate.exact_cpu } else { 0.0 };
        let estimated = |estimate: &ShapeEstimate| estimate.used[metric as usize] - exact(estimate);
        let left = (total[metric] as f64 - estimates.iter().map(exact).sum::<f64>()).max(0.0);
        let max_stretch = if metric == Metric::Cpu { max_cpu_stretch } else { MAX_STRETCH };
        let factor = (left / estimates.iter().map(estimated).sum::<f64>()).min(max_stretch);
        let mut remainder = 0.0;
        for (part, estimate) in parts.iter_mut().zip(estimates) {
            let amount = exact(estimate) + estimated(estimate) * factor;
            part[metric] = round_with(&mut remainder, amount).min(total[metric]);
            total[metric] -= part[metric];
        }
    }
    // The kernel splits CPU time by its own ticks, which few samples have, so each part is split as the total is.
    for part in &mut parts {
        let (user, kernel) = (total[Metric::UserCpu], total[Metric::KernelCpu]);
        let cpu = part[Metric::Cpu];
        let in_kernel = u128::from(cpu) * u128::from(kernel) / u128::from(user + kernel).max(1);
        part[Metric::KernelCpu] = in_kernel.try_into().unwrap_or(cpu).min(cpu);
        part[Metric::UserCpu] = cpu - part[Metric::KernelCpu];
        total[Metric::UserCpu] = user.saturating_sub(part[Metric::UserCpu]);
        total[Metric::KernelCpu] = kernel.saturating_sub(part[Metric::KernelCpu]);
    }
    total[Metric::KernelCpu] = total[Metric::KernelCpu].min(total[Metric::Cpu]);
    total[Metric::UserCpu] = total[Metric::Cpu] - total[Metric::KernelCpu];
    parts
}
