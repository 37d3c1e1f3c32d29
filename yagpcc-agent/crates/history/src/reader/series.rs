//! Totals and percentiles over time.

use std::collections::BTreeMap;

use yagpcc_model::{Metric, Timestamp};

use super::{
    connection::Reader,
    entries::WantedSums,
    filter::Filter,
    groups::{Accumulator, Figures, Totals},
    steps::StepRequest,
};
use crate::{
    error::Result,
    rollup::totals::{Durations, Sum},
};

/// The statements that ended in one step of a series.
#[derive(Clone, Debug)]
pub struct Point {
    pub start: Timestamp,
    pub totals: Totals,
    durations: Durations,
}

impl Point {
    /// The duration, in nanoseconds, that this share of the statements does not exceed.
    pub fn percentile(&self, percent: u8) -> u64 {
        self.durations.percentile(percent)
    }

    pub const fn max_nanos(&self) -> u64 {
        self.durations.max
    }
}

#[derive(Clone, Debug, Default)]
pub struct Series {
    pub step_nanos: u64,
    pub points: Vec<Point>,
}

impl Reader {
    /// Returns a point for each step in which a statement ended. The caller keeps the number of steps in bounds.
    pub fn series(&mut self, filter: &Filter, step: StepRequest) -> Result<Series> {
        let (scan, steps) = self.prepare_series::<Sum>(filter, &[], step)?;
        let metrics = Figures::with(Metric::Elapsed);
        let mut sums = BTreeMap::<_, (Accumulator, Durations)>::new();
        let wanted = WantedSums { metrics: metrics.set(), durations: true };
        let doubts = self.scan::<Sum>(&scan, wanted, &mut |entry| {
            let (sum, durations) = sums.entry(steps.start_of(entry.time)).or_default();
            sum.add(metrics, entry.facet, entry.measure);
            durations.merge(&entry.measure.durations);
        })?;
        let since = self.coverage.widened_to.as_ref().unwrap_or(&filter.period).start;
        let is_doubtful = doubts.covers(None);
        let points = sums.into_iter().map(|(start, (sum, durations))| Point {
            start: start.max(since),
            totals: sum.totals(metrics, is_doubtful),
            durations,
        });
        Ok(Series { step_nanos: steps.nanos, points: points.collect() })
    }
}
