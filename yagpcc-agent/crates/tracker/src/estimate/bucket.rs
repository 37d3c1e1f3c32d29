//! Turns estimates, which need not be whole, into the figures of a bucket.

use std::sync::Arc;

use yagpcc_model::{
    Bucket, Generator, Histogram, Level, Metric, MetricSet, Metrics, Quality, QueryKey, StatementStatus,
    Timestamp, Timing, sql::SqlText,
};

use super::profile::SCALED;

/// Rounds `amount` together with what earlier roundings have left over.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
pub fn round_with(remainder: &mut f64, amount: f64) -> u64 {
    let whole = (amount + *remainder).round().max(0.0);
    *remainder += amount - whole;
    whole as u64
}

/// The nearest whole amount.
pub fn whole(amount: f64) -> u64 {
    round_with(&mut 0.0, amount)
}

/// Adds calls that took `nanos` together.
pub fn add_time((timing, histogram): &mut (Timing, Histogram), calls: u64, nanos: u64) {
    timing.merge(&Timing::restore(calls, nanos, nanos / calls..=nanos / calls, 0.0));
    histogram.add(nanos / calls, calls);
}

/// Lets the samples' elapsed times stand for `calls` that took `total` together.
pub fn stretch_times(
    (seen, bins): (Timing, Histogram),
    calls: u64,
    total: u64,
    histogram: &mut Histogram,
) -> Timing {
    let mean = total / calls.max(1);
    if calls == 0 {
        return Timing::restore(0, total, 0..=0, 0.0);
    }
    if seen.calls == 0 {
        histogram.add(mean, calls);
        return Timing::restore(calls, total, mean..=mean, 0.0);
    }
    let mut remainder = 0.0;
    for &(nanos, count) in bins.bins() {
        let count = round_with(&mut remainder, count as f64 * calls as f64 / seen.calls as f64);
        if count > 0 {
            histogram.add(nanos, count);
        }
    }
    Timing::restore(calls, total, seen.min.min(mean)..=seen.max.max(mean), seen.standard_deviation())
}

/// Takes from a shape's estimate the part of its counters that its failed calls have used, and returns their bucket.
/// `calls` of them are estimated, and `uncosted` have been reported by themselves.
pub fn split_off_failures(all: &mut Bucket, key: QueryKey, calls: u64, uncosted: u64) -> Option<Bucket> {
    if calls + uncosted == 0 {
        return None;
    }
    let mut failed = Bucket {
        status: StatementStatus::Failed,
        first_key: key,
        latest_key: key,
        timing: Timing::restore(calls, 0, 0..=0, 0.0),
        ..all.emptied(all.start)
    };
    let share = (calls + uncosted) as f64 / (calls + uncosted + all.timing.calls) as f64;
    for metric in MetricSet::COUNTERS.iter() {
        failed.metrics[metric] = whole(all.metrics[metric] as f64 * share).min(all.metrics[metric]);
        all.metrics[metric] -= failed.metrics[metric];
    }
    (calls > 0 || !failed.metrics.pack().is_empty()).then_some(failed)
}

/// An estimate with no text, no owner and no figures. `missing` are the metrics that its server cannot measure.
pub fn blank_bucket(key: QueryKey, now: Timestamp, missing: MetricSet) -> Bucket {
    let missing = missing | MetricSet::PLAN_NODE | MetricSet::INHERITED | Metric::StartupTime;
    let sampled = (SCALED | MetricSet::MEMORY | Metric::Rows | Metric::Elapsed).without(missing);
    Bucket {
        start: Timestamp::at_minute(now.minute()),
        sql: SqlText::default(),
        owner: Arc::default(),
        server_query_id: 0,
        nested: false,
        status: StatementStatus::Done,
        failure: None,
        first_key: key,
        first_end: now,
        latest_key: key,
        timing: Timing::default(),
        histogram: Histogram::default(),
        quality: Quality { level: Level::Sampled, missing, sampled, ..Quality::default() },
        generator: Some(Generator::Planner),
        slices: 1,
        is_distributed: false,
        began: now,
        ended: now,
        metrics: Metrics::default(),
    }
}
