//! Totals and percentiles over time. Histograms cannot be added up in SQL, so the rows come here.

use std::collections::BTreeMap;

use yagpcc_model::{Histogram, Metric, Timestamp};

use crate::{Filter, Reader, Result, Totals, filter::during, records, schema::HOURLY, value::Sql};

#[derive(Clone, Debug)]
pub struct Point {
    pub start: Timestamp,
    pub totals: Totals,
    histogram: Histogram,
    min_nanos: u64,
    pub max_nanos: u64,
}

impl Point {
    pub fn percentile(&self, percent: u8) -> u64 {
        self.histogram.percentile(percent).max(self.min_nanos).min(self.max_nanos)
    }
}

impl Reader {
    /// The caller keeps the number of steps in bounds.
    pub fn series(&mut self, filter: &Filter, step_nanos: u64) -> Result<Vec<Point>> {
        let (mut sql, mut points) = (Sql::default(), BTreeMap::new());
        let conditions = during(&mut sql, "ended", &filter.period) + &filter.on_statements(&mut sql);
        let (figures, elapsed) = (HOURLY.map(Metric::column).join(", "), Metric::Elapsed.column());
        let sql = sql.with(format!(
            "select ended, calls, case when status = 'done' then 0 else calls end, {figures}, \
             coalesce(min_ns, {elapsed}), coalesce(max_ns, {elapsed}), histogram from statements where {conditions}"
        ));
        self.0.read(&sql, &mut |mut row| {
            let start = filter
                .period
                .start
                .plus_nanos(row.time().nanos_since(filter.period.start) / step_nanos * step_nanos);
            let point = points.entry(start).or_insert_with(|| {
                let totals =
                    Totals { figures: HOURLY.map(|metric| (metric, 0.0)).into(), ..Totals::default() };
                Point { start, totals, histogram: Histogram::default(), min_nanos: u64::MAX, max_nanos: 0 }
            });
            let totals = &mut point.totals;
            (totals.calls, totals.failures) =
                (totals.calls.saturating_add(row.number()), totals.failures.saturating_add(row.number()));
            totals.figures.iter_mut().for_each(|(_, sum)| *sum += row.real());
            let (min, max, bins) = (row.number(), row.number(), row.text());
            (point.min_nanos, point.max_nanos) = (point.min_nanos.min(min), point.max_nanos.max(max));
            if bins.is_empty() {
                point.histogram.add(max, 1);
            } else {
                records::histogram(&bins)
                    .bins()
                    .iter()
                    .for_each(|&(nanos, count)| point.histogram.add(nanos, count));
            }
        })?;
        Ok(points.into_values().collect())
    }
}
