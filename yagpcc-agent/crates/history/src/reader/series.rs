//! Totals and percentiles over time. Histograms cannot be added up in SQL, so the rows are added up here.

use std::collections::BTreeMap;

use yagpcc_model::{Histogram, Metric, MetricSet, PackedMarks, Quality, Timestamp};

use super::{connection::Reader, filter::Filter, groups::Totals};
use crate::{
    error::Result,
    records::parse_histogram,
    sql::{Row, Sql},
    tables::SUMMARY_METRICS,
};

/// The statements that ended in one step of a series.
#[derive(Clone, Debug)]
pub struct Point {
    pub start: Timestamp,
    pub totals: Totals,
    histogram: Histogram,
    /// Whether any row has been added.
    has_rows: bool,
    min_nanos: u64,
    pub max_nanos: u64,
}

impl Point {
    fn new(start: Timestamp) -> Self {
        let figures = SUMMARY_METRICS.map(|metric| (metric, 0.0)).into();
        let totals = Totals { figures, ..Totals::default() };
        Self {
            start,
            totals,
            histogram: Histogram::default(),
            has_rows: false,
            min_nanos: u64::MAX,
            max_nanos: 0,
        }
    }

    /// The duration, in nanoseconds, that this share of the statements does not exceed.
    pub fn percentile(&self, percent: u8) -> u64 {
        self.histogram.percentile(percent).max(self.min_nanos).min(self.max_nanos)
    }

    /// The select list that [`Self::add`] reads.
    fn select_list() -> String {
        let figures = SUMMARY_METRICS.map(Metric::column).join(", ");
        let mean = format!("{} / nullif(calls, 0)", Metric::Elapsed.column());
        format!(
            "calls, case when status = 'done' then 0 else calls end, {figures}, \
             missing, sampled, partial, later_marks, is_batch, missing_hosts, \
             coalesce(min_ns, {mean}), coalesce(max_ns, {mean}), histogram"
        )
    }

    fn add(&mut self, mut row: Row) {
        let calls = row.read();
        self.totals.calls = self.totals.calls.saturating_add(calls);
        self.totals.failures = self.totals.failures.saturating_add(row.read());
        for (_, sum) in &mut self.totals.figures {
            *sum += row.read::<f64>();
        }
        let quality = read_quality(&mut row);
        if std::mem::replace(&mut self.has_rows, true) {
            self.totals.quality.merge(&quality);
        } else {
            self.totals.quality = quality;
        }
        let min_nanos = row.read();
        let max_nanos = row.read();
        if max_nanos == 0 {
            // None of the row's calls was timed.
            return;
        }
        self.min_nanos = self.min_nanos.min(min_nanos);
        self.max_nanos = self.max_nanos.max(max_nanos);
        let histogram: String = row.read();
        if histogram.is_empty() {
            // The row is a single statement, or a batch whose calls count as having taken their mean.
            self.histogram.add(max_nanos, calls);
        } else {
            self.histogram.merge(&parse_histogram(&histogram));
        }
    }
}

/// Reads a row's marks, as far as they bear on the summary metrics.
fn read_quality(row: &mut Row) -> Quality {
    let marks = row.read::<PackedMarks>().unpack();
    let batch = row.read();
    let lacks_hosts = !row.read::<String>().is_empty();
    let partial = if lacks_hosts { marks.partial | MetricSet::PER_PROCESS } else { marks.partial };
    let summary = MetricSet::of(&SUMMARY_METRICS);
    let measured = summary.without(marks.missing);
    Quality {
        missing: marks.missing.within(summary),
        sampled: marks.sampled.within(measured),
        partial: partial.within(measured),
        batch,
        ..Quality::default()
    }
}

impl Reader {
    /// Returns a point for each step in which a statement ended. The caller keeps the number of steps in bounds.
    pub fn series(&mut self, filter: &Filter, step_nanos: u64) -> Result<Vec<Point>> {
        let mut sql = Sql::default();
        let conditions = filter.on_statements(&mut sql);
        let select = format!("select ended, {} from statements where {conditions}", Point::select_list());
        let mut points = BTreeMap::new();
        self.backend.query(&sql.with_text(select), &mut |mut row| {
            let ended: Timestamp = row.read();
            let steps = ended.nanos_since(filter.period.start) / step_nanos;
            let start = filter.period.start.plus_nanos(steps * step_nanos);
            points.entry(start).or_insert_with(|| Point::new(start)).add(row);
        })?;
        Ok(points.into_values().collect())
    }
}
