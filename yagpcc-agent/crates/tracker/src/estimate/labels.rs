//! Divides a shape's estimate among the labels that its calls have had: applications, roles, clients and tags.
//!
//! The shape's figures come first, from all of its evidence together, so that many labels make them no rougher. Each set
//! of labels then gets the part that its own evidence stands for.

use std::sync::Arc;

use foldhash::HashMap;
use yagpcc_model::{
    Bucket, Histogram, LabelRoom, Metric, MetricSet, Metrics, Owner, QueryKey, StatementStatus, Timing,
    sql::SqlText,
};

use super::{
    CountsAs, Evidence, SampleRole, Sampling, SeenSpan, Subject,
    bucket::{add_time, round_with, split_off_failures, stretch_times, whole},
    profile::{Amounts, Profile, SCALED, add_amounts},
};
use crate::{clock::WallClock, counters::MEMORY};

/// A longer text is not kept for each set of labels. The shape's first text stands in for it.
const MAX_OWN_TEXT_BYTES: usize = 1024;
/// A call of a batch raises the change count by about this much.
const CHANGES_PER_BATCHED_CALL: f64 = 8.0;

/// What has been seen under one set of labels since the last flush.
#[derive(Debug)]
struct Period {
    /// The key for its estimate, and that for the estimate of its failures.
    key: QueryKey,
    second_key: Option<QueryKey>,
    seen: SeenSpan,
    /// The brief executions in windows, the ticks in brief statements, and the failures that had no counters.
    sampled: f64,
    ticks: f64,
    uncosted: f64,
    /// What the long statements and the batches have used, and about how many calls the batches have made.
    counted: Option<Box<Amounts>>,
    batched: f64,
    brief_times: (Timing, Histogram),
    long_times: (Timing, Histogram),
}

impl Period {
    fn new(subject: Subject) -> Self {
        Self {
            key: subject.key,
            second_key: None,
            seen: subject.seen,
            sampled: 0.0,
            ticks: 0.0,
            uncosted: 0.0,
            counted: None,
            batched: 0.0,
            brief_times: Default::default(),
            long_times: Default::default(),
        }
    }

    fn counted(&mut self) -> &mut Amounts {
        self.counted.get_or_insert_with(|| Box::new([0.0; Metric::COUNT]))
    }
}

/// The evidence on one shape under one set of labels.
#[derive(Debug)]
struct Labelled {
    owner: Arc<Owner>,
    /// A text that it was seen with, and the tags that it is summed by.
    sql: SqlText,
    brief: Profile,
    period: Option<Period>,
    /// The monotonic time of its latest evidence.
    last_seen: u64,
}

/// What the evidence under one set of labels stands for. Only the proportions among a shape's are used.
struct Weights {
    /// The calls that were not long, of which the successful and the failed ones are told apart.
    calls: f64,
    failures: f64,
    /// It also has the rows, and the elapsed time of the calls that were not long.
    used: Amounts,
}

impl Labelled {
    fn add(&mut self, subject: Subject, evidence: Evidence, sampling: Sampling) {
        let period = self.period.get_or_insert_with(|| Period::new(subject));
        if period.key != subject.key {
            period.second_key = Some(subject.key);
        }
        period.seen = period.seen.with(subject.seen);
        self.last_seen = period.seen.ended;
        match evidence {
            Evidence::Sample { statement, role: SampleRole::Brief { counts_as, .. }, .. } => {
                let known =
                    |metric| (!statement.quality.missing.contains(metric)).then(|| statement.metrics[metric]);
                let executions = statement.calls as f64;
                let counted_as = |wanted| if counts_as == wanted { executions } else { 0.0 };
                period.sampled += executions;
                self.brief.add_calls(executions, counted_as(CountsAs::Success), known(Metric::Rows), None);
                self.brief.failures.add(counted_as(CountsAs::Failure), executions);
                if let Some(elapsed) = known(Metric::Elapsed) {
                    self.brief.elapsed.add(elapsed as f64, executions);
                    add_time(&mut period.brief_times, statement.calls, elapsed);
                }
                if let Some(cpu) = known(Metric::Cpu).map(|cpu| sampling.without_hooks(cpu)) {
                    self.brief.add_counters(statement, cpu, cpu.min(executions * sampling.tick_nanos));
                }
            }
            Evidence::Sample { statement, role: SampleRole::Long { .. }, .. } => {
                if !statement.quality.missing.contains(Metric::Rows) {
                    self.brief.rows.add(statement.metrics[Metric::Rows] as f64, statement.calls as f64);
                }
            }
            Evidence::Calls { calls, rows, .. } => {
                period.sampled += calls as f64;
                self.brief.add_calls(calls as f64, calls as f64, rows, None);
            }
            Evidence::RowsOfLong { calls, rows } | Evidence::BatchCalls { calls, rows: Some(rows), .. } => {
                self.brief.rows.add(rows as f64, calls as f64);
            }
            Evidence::Tick { .. } => period.ticks += 1.0,
            Evidence::LongRun(run) => {
                add_amounts(period.counted(), &run.used(sampling));
                add_time(&mut period.long_times, 1, whole(run.elapsed(sampling)));
            }
            Evidence::BatchSpan { used, changes, .. } => {
                period.batched += changes as f64 / CHANGES_PER_BATCHED_CALL;
                let counted = period.counted();
                for metric in SCALED.iter() {
                    counted[metric as usize] += used[metric] as f64;
                }
                counted[Metric::Elapsed as usize] += used[Metric::ProcessTime] as f64;
            }
            Evidence::Uncosted => period.uncosted += 1.0,
            Evidence::Sample { .. }
            | Evidence::BatchCalls { .. }
            | Evidence::CountedCalls { .. }
            | Evidence::CutTick => {}
        }
    }

    /// `of_shape` has the means of the whole shape, which stand in for those that no sample of its own has told.
    fn weights(&self, period: &Period, of_shape: &Profile, of_time: f64, sampling: Sampling) -> Weights {
        let by_windows = period.sampled / of_time;
        let executions = match self.brief.ticked_cpu.get() {
            Some(cpu) => (period.sampled + period.ticks) / (of_time + cpu / sampling.tick_nanos),
            None => by_windows.max(period.ticks),
        };
        let mut used = self.brief.used_by(executions + period.uncosted).unwrap_or_else(|| {
            let ticked = period.ticks * sampling.tick_nanos;
            let by_ticks = of_shape.ticked_cpu.get().map_or(0.0, |cpu| ticked / cpu.max(1.0));
            let mut used =
                of_shape.used_by(by_ticks.max(by_windows) + period.uncosted).unwrap_or([0.0; Metric::COUNT]);
            used[Metric::Cpu as usize] = used[Metric::Cpu as usize].max(ticked);
            used
        });
        let elapsed = self.brief.elapsed.get().map(|each| each * executions);
        used[Metric::Elapsed as usize] = elapsed.unwrap_or(used[Metric::Cpu as usize]);
        if let Some(counted) = &period.counted {
            add_amounts(&mut used, counted);
        }
        let rows_each = self.brief.rows.get().or(of_shape.rows.get()).unwrap_or(1.0);
        used[Metric::Rows as usize] =
            rows_each * (executions + period.batched + period.long_times.0.calls as f64);
        Weights {
            calls: executions * self.brief.calls.get().unwrap_or(1.0) + period.batched,
            failures: executions * self.brief.failures.get().unwrap_or(0.0),
            used,
        }
    }
}

/// Divides `total` by one kind of weight. If no part has any of that, it goes by CPU time, by calls, or evenly.
fn divide(total: u64, weights: &[Weights], weight: impl Fn(&Weights) -> f64) -> Vec<u64> {
    let kinds: [&dyn Fn(&Weights) -> f64; 4] =
        [&weight, &|part| part.used[Metric::Cpu as usize], &|part| part.calls, &|_| 1.0];
    let summed = kinds.into_iter().map(|kind| (kind, weights.iter().map(kind).sum::<f64>()));
    let Some((kind, sum)) = summed.into_iter().find(|&(_, sum)| sum > 0.0) else { return Vec::new() };
    let mut remainder = 0.0;
    let mut left = total;
    let mut parts = Vec::with_capacity(weights.len());
    for part in weights {
        let amount = round_with(&mut remainder, total as f64 * kind(part) / sum).min(left);
        left -= amount;
        parts.push(amount);
    }
    // Only a total that is too large for an `f64` to hold exactly leaves something.
    if let Some(largest) = parts.iter_mut().max() {
        *largest += left;
    }
    parts
}

/// A shape's whole estimate, and what is needed in order to divide it.
pub struct WholeEstimate<'a> {
    pub bucket: Bucket,
    /// The estimated calls that have failed.
    pub failures: u64,
    pub brief: &'a Profile,
    /// The windows' share of the time.
    pub of_time: f64,
}

impl WholeEstimate<'_> {
    /// The figures of each part. `periods` and `weights` are in the same order.
    fn parts(&self, periods: &mut [Period], weights: &[Weights]) -> Vec<Bucket> {
        let all = &self.bucket;
        let mut parts = vec![Metrics::default(); weights.len()];
        for metric in (SCALED | Metric::Rows).iter().filter(|&metric| all.metrics[metric] != 0) {
            let like = if MetricSet::CPU.contains(metric) { Metric::Cpu } else { metric };
            let amounts = divide(all.metrics[metric], weights, |part| part.used[like as usize]);
            for (part, amount) in parts.iter_mut().zip(amounts) {
                part[metric] = amount;
            }
        }
        let long_calls: u64 = periods.iter().map(|period| period.long_times.0.calls).sum();
        let long_nanos: u64 = periods.iter().map(|period| period.long_times.0.total).sum();
        let calls = divide(all.timing.calls.saturating_sub(long_calls), weights, |part| part.calls);
        let brief_nanos = all.metrics[Metric::Elapsed].saturating_sub(long_nanos);
        let nanos = divide(brief_nanos, weights, |part| part.used[Metric::Elapsed as usize]);

        let mut buckets = Vec::new();
        for (index, (mut metrics, period)) in parts.into_iter().zip(periods).enumerate() {
            let (long_timing, mut histogram) = std::mem::take(&mut period.long_times);
            let brief_times = std::mem::take(&mut period.brief_times);
            let mut timing = stretch_times(brief_times, calls[index], nanos[index], &mut histogram);
            timing.merge(&long_timing);
            metrics[Metric::Elapsed] = timing.total;
            metrics[Metric::ProcessTime] = timing.total.max(metrics[Metric::Cpu]);
            metrics[Metric::KernelCpu] = metrics[Metric::KernelCpu].min(metrics[Metric::Cpu]);
            metrics[Metric::UserCpu] = metrics[Metric::Cpu] - metrics[Metric::KernelCpu];
            if timing.calls > 0 {
                for metric in MEMORY {
                    metrics[metric] = all.metrics[metric];
                }
            }
            let mut bucket = Bucket { timing, histogram, ..all.with_metrics(metrics) };
            bucket.quality.settle(&mut bucket.metrics);
            buckets.push(bucket);
        }
        buckets
    }
}

/// The sets of labels that one shape has been seen with, by their keys in the [`LabelRoom`].
#[derive(Debug, Default)]
pub struct ShapeLabels(HashMap<u64, Labelled>);

impl ShapeLabels {
    /// How many sets there are beside the first.
    pub fn extra(&self) -> usize {
        self.0.len().saturating_sub(1)
    }

    /// Adds evidence on the shape whose first text was `first_sql`.
    pub fn add(
        &mut self,
        subject: Subject,
        evidence: Evidence,
        first_sql: &SqlText,
        room: &mut LabelRoom,
        sampling: Sampling,
    ) {
        // The tags at the end of a text are lost with it, so such a tick tells of labels only if nothing else has.
        let is_cut = matches!(evidence, Evidence::CutTick);
        if is_cut && self.0.values().any(|labelled| labelled.period.is_some()) {
            return;
        }
        let tags = if is_cut { first_sql } else { subject.sql }.tags.for_sums();
        let mut labels = room.labels_of(subject.owner, &tags);
        if !self.0.contains_key(&labels.key()) {
            room.fit(&mut labels, self.0.is_empty(), |key| self.0.contains_key(&key));
        }
        let labelled = self.0.entry(labels.key()).or_insert_with(|| {
            let (owner, tags) = labels.apply(subject.owner, &tags);
            let own = subject.sql;
            let is_usable = own.shape.id == first_sql.shape.id
                && own.shape.id != 0
                && own.text.len() <= MAX_OWN_TEXT_BYTES;
            let text = if is_usable { own } else { first_sql };
            let sql = SqlText { tags, shape: Arc::clone(&first_sql.shape), ..text.clone() };
            Labelled { owner, sql, brief: Profile::default(), period: None, last_seen: 0 }
        });
        labelled.add(subject, evidence, sampling);
    }

    /// Ends the period, and returns the shape's estimate in parts. A shape with no figures has no estimate.
    pub fn close(
        &mut self,
        estimate: Option<WholeEstimate>,
        clock: WallClock,
        sampling: Sampling,
    ) -> Vec<Bucket> {
        let with_news = self.0.values_mut().filter_map(|labelled| Some((labelled.period.take()?, labelled)));
        let (mut periods, mut labelled): (Vec<_>, Vec<_>) = with_news.unzip();
        for labelled in &mut labelled {
            labelled.brief.age();
        }
        let Some(estimate) = estimate else { return Vec::new() };
        let weigh = |(labelled, period): (&&mut Labelled, &Period)| {
            labelled.weights(period, estimate.brief, estimate.of_time, sampling)
        };
        let weights: Vec<_> = labelled.iter().zip(&periods).map(weigh).collect();
        let failures = divide(estimate.failures, &weights, |part| part.failures);
        let parts =
            if periods.len() == 1 { vec![estimate.bucket] } else { estimate.parts(&mut periods, &weights) };

        let mut buckets = Vec::new();
        for (((part, period), labelled), failures) in
            parts.into_iter().zip(periods).zip(labelled).zip(failures)
        {
            let mut bucket = Bucket {
                owner: Arc::clone(&labelled.owner),
                sql: labelled.sql.clone(),
                first_key: period.key,
                latest_key: period.key,
                began: clock.wall(period.seen.began),
                ended: clock.wall(period.seen.ended),
                ..part
            };
            let uncosted = whole(period.uncosted);
            if bucket.timing.calls == 0 && failures + uncosted > 0 {
                bucket.status = StatementStatus::Failed;
            } else if bucket.timing.calls == 0 && bucket.metrics.pack().is_empty() {
                continue;
            }
            if let Some(key) = period.second_key {
                buckets.extend(split_off_failures(&mut bucket, key, failures, uncosted));
            }
            buckets.push(bucket);
        }
        buckets
    }

    /// Forgets the sets that have had no evidence since the monotonic time `since`.
    pub fn forget_unseen(&mut self, since: u64) {
        self.0.retain(|_, labelled| labelled.period.is_some() || labelled.last_seen >= since);
    }
}
