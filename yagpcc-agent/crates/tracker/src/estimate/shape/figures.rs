//! The figures that follow from the evidence on one shape.
//!
//! If windows see the share `p` of all statements, and a tick falls in the share `x` of a shape's brief ones,
//! then its samples and its ticks together are `p + x` of its brief calls. That weighs each kind of evidence by
//! how much there is of it: windows for what is quick, and ticks for what is not, or comes in clumps.
//!
//! The fewer calls ticks miss, the less they leave to chance. So each of them weighs `1 / (1 - x)`.

use yagpcc_model::{Bucket, Metric, MetricSet, Metrics, QueryKey, StatementStatus};

use super::{COMMON_TICKS, Period, ShapeEvidence};
use crate::{
    counters::MEMORY,
    estimate::{
        Sampling,
        bucket::{round_with, stretch_times, whole},
        profile::{Amounts, SCALED, add_amounts},
    },
};

/// The error of an estimate by ticks hangs on the CPU time of a sample, in which the hooks' own cost is not known
/// well. That matters for statements of up to about this much.
const CHEAP_NANOS: f64 = 200_000.0;
/// Every estimate takes at least this part in a correction, against the most doubtful.
const MIN_DOUBT: f64 = 0.05;
/// However long a shape's calls are, its ticks weigh as if they missed this share of them.
const MIN_MISSED_SHARE: f64 = 0.1;

/// One shape's figures, before they are scaled to the owner's totals.
pub struct ShapeEstimate {
    pub used: Amounts,
    /// For the sessions that have run only this shape, the CPU nanoseconds that samples predict minus those that
    /// the sessions really used. The hooks' own cost in a sample is learnt from this excess.
    pub overstated_cpu: f64,
    /// The part of the CPU time that those sessions have used, which is no estimate.
    pub exact_cpu: f64,
    pub brief_calls: f64,
    pub failures: f64,
    /// The counters that no evidence has told.
    unknown: MetricSet,
    lacks_batch_calls: bool,
    rows: Option<f64>,
    elapsed: f64,
}

/// A first count of a shape's brief executions.
#[derive(Clone, Copy)]
pub struct FirstCount {
    pub executions: f64,
    /// Ticks have found this many, so no fit makes them fewer.
    pub least: f64,
    /// From 0 to 1, how much of a common error it is likely to have.
    pub doubt: f64,
    /// The square of its own relative error, from the amount of evidence.
    pub variance: f64,
    /// The factor by which a few samples with far more CPU time than the rest may have made `executions` too low.
    pub outlier_factor: f64,
    /// The mean rise of the change count in its samples.
    pub changes_each: Option<f64>,
    /// The shape's executions that need no estimate, such as the long ones and those reported by themselves.
    pub counted: f64,
    /// The rise of the change count in its batches.
    pub in_batches: f64,
}

impl ShapeEvidence {
    /// How many brief executions there have been, if windows have seen that share of them in such clumps.
    pub fn first_count(&self, share: f64, clumping: f64, sampling: Sampling) -> FirstCount {
        let Period { sampled, sampled_long, ticks, ticked_calls, uncosted, dedicated, ref long, .. } =
            self.period;
        let has_succeeded = self.brief.calls.get().is_none_or(|calls| calls > 0.0);
        let long_runs = long.as_ref().map_or(0.0, |long| long.runs);
        let mut least = 0.0;
        let mut tick_weight = 1.0;
        let (executions, doubt) = match self.brief.ticked_cpu.get() {
            Some(cpu) if self.was_known || self.counts_ticks() => {
                let by_windows = share / clumping;
                let by_ticks = cpu / sampling.tick_nanos;
                tick_weight = 1.0 / (1.0 - by_ticks).max(MIN_MISSED_SHARE);
                let seen = by_windows + tick_weight * by_ticks;
                let doubt = (by_windows / seen).max(CHEAP_NANOS / (CHEAP_NANOS + cpu));
                least = (f64::from(ticked_calls) - uncosted).max(0.0);
                (
                    ((sampled / clumping + tick_weight * f64::from(ticks)) / seen).max(least),
                    doubt.max(MIN_DOUBT),
                )
            }
            // No sample of a pipeline tells what one call uses. Whether a call was long is a matter of chance, so all of
            // them show how many there are beside the pipeline's other statements.
            None if sampled + sampled_long > 0.0 && ticks >= COMMON_TICKS => {
                (((sampled + sampled_long) / share - long_runs).max(ticks.into()), 1.0)
            }
            // Each tick has found at least one, unless those have all failed and been reported.
            None if sampled == 0.0 && has_succeeded && self.counts_ticks() => (ticks.into(), MIN_DOUBT),
            _ => (sampled / share, 1.0),
        };
        FirstCount {
            executions,
            least,
            doubt,
            variance: 1.0 / (sampled / clumping + tick_weight * f64::from(ticks)).max(1.0),
            outlier_factor: self.brief.mean_over_typical_cpu(),
            changes_each: self.brief.changes.get().or(self.long.changes.get()),
            counted: uncosted + dedicated + long_runs,
            in_batches: self.changes_in_batches(),
        }
    }

    fn unknown_counters(&self) -> MetricSet {
        let long = self.period.long.as_ref();
        if self.brief.ticked_cpu.get().is_some()
            || self.changes_in_batches() > 0.0
            || long.is_some_and(|long| long.has_counters || self.long.ticked_cpu.get().is_some())
        {
            MetricSet::NONE
        } else if long.is_some() || self.period.ticks > 0 {
            SCALED.without(MetricSet::CPU)
        } else {
            SCALED
        }
    }

    /// The period's figures, if it has had that many brief executions.
    pub fn estimate(&mut self, executions: f64, sampling: Sampling) -> ShapeEstimate {
        // Each tick has found a call of its own, whatever the fit says.
        let ticked =
            if self.brief.is_empty() && self.counts_ticks() { self.period.ticks.into() } else { 0.0 };
        let executions = executions.max(self.period.sampled).max(ticked);
        let mut used = self.brief.used_by(executions + self.period.uncosted).unwrap_or_else(|| {
            let mut used = [0.0; Metric::COUNT];
            if self.counts_ticks() || self.period.sampled > 0.0 {
                used[Metric::Cpu as usize] = f64::from(self.period.ticks) * sampling.tick_nanos;
            }
            used
        });
        let mut executions = executions + self.period.dedicated;
        let mut overstated_cpu = 0.0;
        if let Some(mut more) = self.brief.used_by(self.period.dedicated) {
            overstated_cpu = more[Metric::Cpu as usize] - self.period.dedicated_cpu;
            more[Metric::Cpu as usize] = self.period.dedicated_cpu;
            add_amounts(&mut used, &more);
        }
        if let Some(cpu) = self.brief.ticked_cpu.get() {
            // Their CPU time has been reported already.
            let calls = std::mem::take(&mut self.ticks_without_calls) * sampling.tick_nanos / cpu.max(1.0);
            executions += (calls - std::mem::take(&mut self.calls_for_ticks)).max(0.0);
        } else if self.counts_ticks() {
            self.ticks_without_calls += f64::from(self.period.ticks);
            self.calls_for_ticks += executions;
        }
        let brief_rows =
            self.brief.rows.get().or(self.long.rows.get()).or_else(|| self.batches.as_ref()?.rows());
        let mut estimate = ShapeEstimate {
            overstated_cpu,
            exact_cpu: self.period.dedicated_cpu,
            brief_calls: executions * self.brief.calls.get().unwrap_or(1.0),
            failures: executions * self.brief.failures.get().unwrap_or(0.0),
            unknown: self.unknown_counters(),
            lacks_batch_calls: self.awaits_batch_calls(),
            rows: brief_rows.map(|rows| rows * executions),
            elapsed: self
                .brief
                .elapsed
                .get()
                .map_or(used[Metric::Cpu as usize], |elapsed| elapsed * executions),
            used,
        };
        let mut long_calls = 0.0;
        if let Some(long) = &self.period.long {
            // Ticks miss what a statement does at its very start and end, and samples do not.
            let cpu = long.used[Metric::Cpu as usize];
            // Statements that mostly wait have too few ticks to be weighed by those.
            let runs = |mean: f64| if mean < sampling.tick_nanos { long.runs } else { cpu / mean };
            let like_samples = self.long.ticked_cpu.get().and_then(|mean| self.long.used_by(runs(mean)));
            add_amounts(&mut estimate.used, like_samples.as_ref().unwrap_or(&long.used));
            estimate.elapsed += long.elapsed;
            long_calls = long.runs;
        }
        match self.long.rows.get().or(brief_rows) {
            Some(rows) => {
                let calls = long_calls + std::mem::take(&mut self.calls_without_rows);
                estimate.rows = Some(estimate.rows.unwrap_or(0.0) + rows * calls);
            }
            None => self.calls_without_rows += long_calls + executions,
        }
        if let Some(batches) = &mut self.batches {
            let batch = batches.estimate();
            add_amounts(&mut estimate.used, &batch.used);
            estimate.brief_calls += batch.calls;
            estimate.elapsed += batch.elapsed;
            if let Some(rows) = batch.rows {
                *estimate.rows.get_or_insert(0.0) += rows;
            }
        }
        estimate
    }

    /// Ends the period, and returns its bucket. `used` is its part of the owner's exact total.
    pub fn close(
        &mut self,
        estimate: &ShapeEstimate,
        mut used: Metrics,
        blank: impl FnOnce(QueryKey) -> Bucket,
    ) -> Option<Bucket> {
        // Without a sample, each tick has counted as one call, though it may stand for many.
        let are_calls_too_few = self.lacks_sample();
        let period = std::mem::take(&mut self.period);
        self.was_known = self.brief.ticked_cpu.get().is_some();
        self.brief.age();
        self.long.age();

        let [calls_left, rows_left] = &mut self.remainders;
        let brief_calls = round_with(calls_left, estimate.brief_calls);
        let (long_timing, mut histogram) = period.long_times;
        if brief_calls == 0 && long_timing.calls == 0 && estimate.failures < 0.5 && used.pack().is_empty() {
            return None;
        }
        used[Metric::Rows] = round_with(rows_left, estimate.rows.unwrap_or(0.0));
        used[Metric::Elapsed] = whole(estimate.elapsed);
        for metric in MetricSet::TIMES.iter() {
            used[metric] = whole(estimate.used[metric as usize]);
        }
        used[Metric::ProcessTime] = used[Metric::Elapsed].max(used[Metric::Cpu]);
        for (peak, metric) in period.memory.into_iter().zip(MEMORY) {
            used[metric] = peak;
        }

        let brief_total = used[Metric::Elapsed].saturating_sub(long_timing.total);
        let mut timing = stretch_times(period.brief_times, brief_calls, brief_total, &mut histogram);
        timing.merge(&long_timing);
        let mut bucket = blank(period.key?);
        bucket.sql = self.sql.clone();
        bucket.server_query_id = self.server_query_id;
        if timing.calls == 0 && (estimate.failures >= 0.5 || period.uncosted > 0.0) {
            // Its calls have all failed, and are counted elsewhere.
            bucket.status = StatementStatus::Failed;
        }
        bucket.quality.batch = period.is_batch;
        bucket.quality.missing |= estimate.unknown;
        if are_calls_too_few {
            bucket.quality.partial |= Metric::Elapsed;
        }
        if estimate.lacks_batch_calls {
            bucket.quality.partial |= MetricSet::of(&[Metric::Elapsed, Metric::Rows]);
        }
        if estimate.rows.is_none() {
            bucket.quality.missing |= Metric::Rows;
        }
        bucket.quality.settle(&mut used);
        Some(Bucket { timing, histogram, metrics: used, ..bucket })
    }
}
