//! The evidence on one shape of one owner.

mod figures;

pub use figures::{FirstCount, ShapeEstimate};
use yagpcc_model::{
    Bucket, Histogram, LabelRoom, Metric, Metrics, QueryKey, Statement, Timing, sql::SqlText,
};

use super::{
    CountsAs, Evidence, LONG_TICKS, LongRun, SampleRole, Sampling, Subject,
    batch::BatchEvidence,
    bucket::{add_time, whole},
    calls::MIN_SHARE,
    clumping::ShapeCounts,
    dedicated::SessionPeriod,
    labels::{ShapeLabels, WholeEstimate},
    profile::{Amounts, Profile, add_amounts},
};
use crate::{clock::WallClock, counters::MEMORY};

/// With this many ticks a shape is no chance find, and its ticks count even before it has had a sample.
pub const COMMON_TICKS: u32 = 8;

/// The long statements of a shape since the last flush.
#[derive(Debug)]
struct LongRuns {
    runs: f64,
    used: Amounts,
    elapsed: f64,
    /// Whether any of them has shown its other counters.
    has_counters: bool,
}

/// What has been seen of a shape since the last flush.
#[derive(Debug, Default)]
struct Period {
    /// The key for its estimate. `None` if nothing has been seen.
    key: Option<QueryKey>,
    /// The brief executions in windows.
    sampled: f64,
    /// The long executions among the statements of the pipelines that windows have seen.
    sampled_long: f64,
    /// The ticks in brief statements.
    ticks: u32,
    /// Those of them that have found it executing, each of which is in a call of its own.
    ticked_calls: u32,
    /// The brief statements that have been reported with no counters.
    uncosted: f64,
    /// The executions and the CPU time of the sessions that have run nothing else, whose evidence is left out above.
    dedicated: f64,
    dedicated_cpu: f64,
    long: Option<Box<LongRuns>>,
    /// The elapsed times of the brief samples, and of the long statements.
    brief_times: (Timing, Histogram),
    long_times: (Timing, Histogram),
    memory: [u64; MEMORY.len()],
    is_batch: bool,
}

#[derive(Debug)]
pub struct ShapeEvidence {
    pub counts: ShapeCounts,
    /// How many of the shape's executions the owner's latest window has sampled.
    pub in_window: f64,
    pub labels: ShapeLabels,
    sql: SqlText,
    server_query_id: i64,
    period: Period,
    brief: Profile,
    long: Profile,
    batches: Option<Box<BatchEvidence>>,
    /// Whether an earlier period has had a sample with counters. The ticks of a shape that only a sample of this
    /// period has made known are left out, since they would count only when that sample does.
    was_known: bool,
    /// How much evidence there has been in all.
    sightings: u64,
    /// When the last flush that had evidence was.
    pub last_seen: u64,
    /// The long calls that were reported before any sample had told their rows.
    calls_without_rows: f64,
    /// The ticks that were reported before any sample had told how many calls one stands for, and as how many.
    ticks_without_calls: f64,
    calls_for_ticks: f64,
    /// What rounding has left over of the calls and the rows.
    remainders: [f64; 2],
}

impl ShapeEvidence {
    pub fn new(sql: SqlText, server_query_id: i64) -> Self {
        Self {
            counts: ShapeCounts::default(),
            in_window: 0.0,
            labels: ShapeLabels::default(),
            sql,
            server_query_id,
            period: Period::default(),
            brief: Profile::default(),
            long: Profile::default(),
            batches: None,
            was_known: false,
            sightings: 0,
            last_seen: 0,
            calls_without_rows: 0.0,
            ticks_without_calls: 0.0,
            calls_for_ticks: 0.0,
            remainders: [0.0; 2],
        }
    }

    pub fn text_bytes(&self) -> usize {
        self.sql.bytes()
    }

    pub const fn has_news(&self) -> bool {
        self.period.key.is_some()
    }

    /// Whether it has been seen only once, as each of an endless variety of shapes is.
    pub const fn is_chance_find(&self) -> bool {
        self.sightings < 2
    }

    pub const fn brief_ticks(&self) -> u32 {
        self.period.ticks
    }

    /// Whether only ticks in brief statements have found it, so that nothing tells how much CPU one takes.
    pub fn lacks_sample(&self) -> bool {
        self.brief.is_empty() && self.long.is_empty() && self.period.long.is_none() && self.batches.is_none()
    }

    /// Whether it lacks a sample, and its ticks show that it has run many brief statements.
    pub fn awaits_sample(&self) -> bool {
        self.lacks_sample() && self.period.ticks >= COMMON_TICKS
    }

    /// Whether it has run in a batch, and no look has told how many calls that was.
    pub fn awaits_batch_calls(&self) -> bool {
        self.batches.as_ref().is_some_and(|batches| batches.awaits_calls())
    }

    fn changes_in_batches(&self) -> f64 {
        self.batches.as_ref().map_or(0.0, |batches| batches.changes())
    }

    /// Whether a window, a batch or a long run has shown that it ran.
    pub fn is_counted(&self) -> bool {
        self.period.sampled > 0.0
            || self.period.long.is_some()
            || self.changes_in_batches() > 0.0
            || self.counts_ticks()
    }

    pub fn add(&mut self, subject: Subject, evidence: Evidence, room: &mut LabelRoom, sampling: Sampling) {
        self.period.key.get_or_insert(subject.key);
        self.labels.add(subject, evidence, &self.sql, room, sampling);
        self.sightings += 1;
        if self.server_query_id == 0 && self.sql.shape.id != 0 {
            self.server_query_id = subject.server_query_id;
        }
        match evidence {
            Evidence::Sample { statement, changes, role } => {
                self.add_sample(statement, changes, role, sampling);
            }
            Evidence::Calls { calls, rows, changes } => {
                self.period.sampled += calls as f64;
                self.in_window += calls as f64;
                self.brief.add_calls(calls as f64, calls as f64, rows, changes);
            }
            Evidence::CountedCalls { calls } => self.period.sampled_long += calls as f64,
            Evidence::RowsOfLong { calls, rows } => self.long.rows.add(rows as f64, calls as f64),
            Evidence::Tick { is_in_execution } => {
                self.add_ticks(1);
                self.period.ticked_calls += u32::from(is_in_execution);
            }
            Evidence::CutTick => self.add_ticks(1),
            Evidence::LongRun(run) => {
                self.sightings += 1;
                self.add_long_run(run, sampling);
            }
            Evidence::BatchSpan { used, changes, rows_each } => {
                self.batches.get_or_insert_default().add_span(used, changes, rows_each);
                self.keep_peaks(used);
            }
            Evidence::BatchCalls { calls, rows, changes, elapsed } => {
                self.batches.get_or_insert_default().add_calls(calls, rows, changes, elapsed);
            }
            Evidence::Uncosted => self.period.uncosted += 1.0,
        }
    }

    /// Divides the bucket of a period that has been closed among the labels that the shape was seen with.
    pub fn divide(
        &mut self,
        bucket: Option<Bucket>,
        estimate: &ShapeEstimate,
        of_time: f64,
        clock: WallClock,
        sampling: Sampling,
    ) -> Vec<Bucket> {
        let (failures, of_time) = (whole(estimate.failures), of_time.max(MIN_SHARE));
        let estimate = bucket.map(|bucket| WholeEstimate { bucket, failures, brief: &self.brief, of_time });
        self.labels.close(estimate, clock, sampling)
    }

    pub const fn add_ticks(&mut self, ticks: u32) {
        self.period.ticks += ticks;
    }

    /// Whether a text of this shape may have been cut to `start`.
    pub fn begins_like(&self, start: &SqlText) -> bool {
        start.is_start_of_shape(&self.sql)
    }

    fn add_sample(&mut self, sample: &Statement, changes: Option<f64>, role: SampleRole, sampling: Sampling) {
        let known = |metric| (!sample.quality.missing.contains(metric)).then(|| sample.metrics[metric]);
        let executions = sample.calls as f64;
        let profile = if matches!(role, SampleRole::Long { .. }) { &mut self.long } else { &mut self.brief };
        let mut cpu = known(Metric::Cpu).map(|cpu| sampling.without_hooks(cpu));
        let mut ticked_cpu = None;
        match role {
            // Until a sample says otherwise, the shape's ticks are in statements that have been reported.
            SampleRole::Failed if profile.is_empty() => profile.add_calls(executions, 0.0, None, changes),
            SampleRole::Failed => {}
            SampleRole::Long { ticks } => {
                profile.add_calls(executions, executions, known(Metric::Rows), changes);
                // Its like are counted by their ticks. Only a batch or parallel workers use much more than those.
                let by_ticks = f64::from(ticks) * sampling.tick_nanos;
                let is_by_ticks = |cpu| ticks >= LONG_TICKS && cpu < by_ticks + sampling.tick_nanos;
                cpu = cpu.map(|cpu| if is_by_ticks(cpu) { by_ticks } else { cpu });
            }
            SampleRole::Brief { ticks, counts_as } => {
                self.period.sampled += executions;
                self.in_window += executions;
                profile.add_calls(
                    executions,
                    if counts_as == CountsAs::Success { executions } else { 0.0 },
                    known(Metric::Rows),
                    changes,
                );
                profile
                    .failures
                    .add(if counts_as == CountsAs::Failure { executions } else { 0.0 }, executions);
                if let Some(elapsed) = known(Metric::Elapsed) {
                    profile.elapsed.add(elapsed as f64, executions);
                    add_time(&mut self.period.brief_times, sample.calls, elapsed);
                }
                // With another tick it would have been long and counted by its ticks, so it is by those here too.
                match cpu.map(|cpu| cpu / executions / sampling.tick_nanos) {
                    // Ticks have missed the rest, as they miss what parallel workers use.
                    Some(2.0..) => ticked_cpu = Some(executions * sampling.tick_nanos),
                    Some(1.0..) => cpu = Some(f64::from(ticks.max(1)) * sampling.tick_nanos),
                    _ => {}
                }
            }
        }
        if let Some(cpu) = cpu {
            profile.add_counters(sample, cpu, ticked_cpu.unwrap_or(cpu));
        }
        self.period.is_batch |= sample.quality.batch;
        self.keep_peaks(&sample.metrics);
    }

    fn add_long_run(&mut self, run: &LongRun, sampling: Sampling) {
        let long = self.period.long.get_or_insert_with(|| {
            Box::new(LongRuns { runs: 0.0, used: [0.0; Metric::COUNT], elapsed: 0.0, has_counters: false })
        });
        add_amounts(&mut long.used, &run.used(sampling));
        long.has_counters |= run.ticks >= LONG_TICKS || run.workers[Metric::Cpu] > 0;
        let elapsed = run.elapsed(sampling);
        long.runs += 1.0;
        long.elapsed += elapsed;
        add_time(&mut self.period.long_times, 1, whole(elapsed));
        self.keep_peaks(&run.between);
    }

    fn keep_peaks(&mut self, metrics: &Metrics) {
        for (peak, metric) in self.period.memory.iter_mut().zip(MEMORY) {
            *peak = metrics[metric].max(*peak);
        }
    }

    fn counts_ticks(&self) -> bool {
        self.period.ticks >= COMMON_TICKS
            || (self.period.ticks > 0 && (self.was_known || self.sightings > COMMON_TICKS.into()))
    }

    /// Counts the calls of a session that has run nothing else by its change count, and not by its evidence.
    pub fn count_by_session(&mut self, session: SessionPeriod) {
        let (Some(changes), Some(cpu)) = (self.brief.changes.get(), self.brief.ticked_cpu.get()) else {
            return;
        };
        let executions = session.changes / changes;
        if session.is_like_samples(executions, cpu) {
            self.period.sampled = (self.period.sampled - session.sampled).max(0.0);
            self.period.ticks = self.period.ticks.saturating_sub(session.ticks);
            self.period.ticked_calls = self.period.ticked_calls.saturating_sub(session.ticks);
            self.period.dedicated += executions;
            self.period.dedicated_cpu += session.cpu;
        }
    }

    /// Takes the brief statements for calls of batches, if only batches have shown what the shape uses.
    pub fn give_ticks_to_batches(&mut self, sampling: Sampling) {
        if let Some(batches) = &mut self.batches
            && self.brief.ticked_cpu.get().is_none()
        {
            batches.add_cpu(f64::from(std::mem::take(&mut self.period.ticks)) * sampling.tick_nanos);
            self.period.sampled = 0.0;
        }
    }

    /// Adds a few lone ticks to the shape's long statements, if no sample has shown a brief one. Such a tick has most
    /// likely fallen in a long statement's Parse or Bind. If it counted as a brief call, the fit to the change counts
    /// would multiply it to explain the calls of other shapes.
    pub fn give_ticks_to_long_runs(&mut self, sampling: Sampling) {
        let Some(long) = &mut self.period.long else { return };
        let cpu = &mut long.used[Metric::Cpu as usize];
        let ticks = f64::from(self.period.ticks);
        let are_far_longer = *cpu >= long.runs * f64::from(COMMON_TICKS) * sampling.tick_nanos;
        let are_few = self.period.ticks < COMMON_TICKS && ticks <= long.runs;
        if are_far_longer && are_few && self.brief.is_empty() {
            *cpu += ticks * sampling.tick_nanos;
            self.period.ticks = 0;
        }
    }
}
