//! Sums over many statements, and changes between them, with their marks.

use yagpcc_model::Metric;
use yagpcc_proto::{
    DataQuality, QueryStat,
    ext::v1::{Regression, Totals},
};

use crate::{Cell, Mark, units};

/// Formats the figures of one sum, which all have its quality.
#[derive(Clone, Copy)]
pub struct MarkedSums<'a> {
    pub quality: Option<&'a DataQuality>,
    /// The size of a memory page on the agent's host; 0 will do if no metric in pages is shown.
    pub page_size: u64,
}

impl<'a> MarkedSums<'a> {
    pub const fn of(totals: &'a Totals, page_size: u64) -> Self {
        Self { quality: totals.data_quality.as_ref(), page_size }
    }

    fn lists(self, metric: Metric, names: fn(&DataQuality) -> &[String]) -> bool {
        self.quality.is_some_and(|quality| names(quality).iter().any(|name| name == metric.name()))
    }

    fn is_sampled(self, metric: Metric) -> bool {
        self.lists(metric, |quality| &quality.sampled)
    }

    /// Formats a sum, a mean or a percentile of a metric, with a time given in seconds.
    pub fn amount(self, metric: Metric, value: f64) -> Cell {
        if self.lists(metric, |quality| &quality.missing) {
            return Cell::missing();
        }
        units::amount(metric, value, self.page_size)
            .marked_if(self.is_sampled(metric), Mark::Sampled)
            .marked_if(self.lists(metric, |quality| &quality.partial), Mark::Partial)
    }

    /// Formats a metric's figure in `totals`.
    pub fn figure(self, totals: &Totals, metric: Metric) -> Cell {
        totals.figures.get(metric.name()).map_or_else(Cell::missing, |&figure| self.amount(metric, figure))
    }

    /// Formats a time per call, such as a percentile. Work that belongs to no call has none.
    pub fn latency(self, calls: u64, seconds: f64) -> Cell {
        if calls == 0 { Cell::missing() } else { self.amount(Metric::Elapsed, seconds) }
    }

    /// Formats the mean elapsed time of the calls in `totals`.
    pub fn mean(self, totals: &Totals) -> Cell {
        let seconds = totals.figures.get(Metric::Elapsed.name()).copied().unwrap_or(0.0);
        self.latency(totals.calls, seconds / totals.calls.max(1) as f64)
    }

    /// Formats a number of failures, which is partial if some outcomes are not known.
    pub fn failures(self, failures: u64) -> Cell {
        let is_partial =
            self.quality.is_some_and(|quality| quality.partial.iter().any(|name| name == "status"));
        Cell::count(failures).marked_if(is_partial, Mark::Partial)
    }

    /// Formats a number of calls, which is an estimate if the elapsed time is. A sum that lacks some of the time can
    /// lack calls too.
    pub fn calls(self, calls: u64) -> Cell {
        Cell::count(calls)
            .marked_if(self.is_sampled(Metric::Elapsed), Mark::Sampled)
            .marked_if(self.lists(Metric::Elapsed, |quality| &quality.partial), Mark::Partial)
            .marked_if(self.quality.is_some_and(|quality| quality.batch), Mark::Batch)
    }
}

/// Formats the calls of a statement or a bucket.
pub fn record_calls(stat: &QueryStat) -> Cell {
    let quality = stat.data_quality.as_ref();
    match stat.aggregated_metrics {
        Some(bucket) => MarkedSums { quality, page_size: 0 }.calls(bucket.calls.unsigned_abs()),
        // An agent of an earlier release does not send the calls.
        None => Cell::count(stat.calls.max(1))
            .marked_if(quality.is_some_and(|quality| quality.batch), Mark::Batch),
    }
}

/// The figures of a group that costs more than it did.
pub struct MarkedChange {
    pub extra: Cell,
    /// How many times as much a call costs now. It is empty if a call cost nothing before.
    pub ratio: Cell,
    pub before: Cell,
    pub after: Cell,
    pub calls_before: Cell,
    pub calls_after: Cell,
}

impl MarkedChange {
    pub fn of(change: &Regression, metric: Metric, page_size: u64) -> Self {
        let sides = [&change.quality_before, &change.quality_after]
            .map(|quality| MarkedSums { quality: quality.as_ref(), page_size });
        // A cost per call is an estimate if the calls are, too.
        let is_sampled = sides.iter().any(|side| side.is_sampled(metric) || side.is_sampled(Metric::Elapsed));
        let marked = |cell: Cell| {
            cell.marked_if(is_sampled, Mark::Sampled).marked_if(change.is_uncertain, Mark::Uncertain)
        };
        let ratio = change.after / change.before;
        let [before, after] = sides;
        Self {
            extra: marked(units::amount(metric, change.extra, page_size)),
            ratio: if ratio.is_finite() {
                marked(Cell::figure(format!("{ratio:.2}x"), ratio))
            } else {
                Cell::figure("", "")
            },
            before: before.amount(metric, change.before),
            after: after.amount(metric, change.after),
            calls_before: before.calls(change.calls_before),
            calls_after: after.calls(change.calls_after),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::legend;

    fn names(metric: Metric) -> Vec<String> {
        vec![metric.name().into()]
    }

    #[test]
    fn calls_can_lack_what_their_time_lacks() {
        let marks_of_calls = |partial| {
            let quality = DataQuality { partial, ..DataQuality::default() };
            let calls = MarkedSums { quality: Some(&quality), page_size: 0 }.calls(5);
            calls.marks.iter().map(|mark| mark.name()).collect::<Vec<_>>()
        };
        assert_eq!(marks_of_calls(names(Metric::Elapsed)), ["partial"]);
        assert_eq!(marks_of_calls(names(Metric::Cpu)), [""; 0]);
    }

    #[test]
    fn totals_have_the_signs_of_their_marks_and_no_mean_without_calls() {
        let quality = DataQuality {
            missing: names(Metric::Rows),
            sampled: names(Metric::Elapsed),
            partial: names(Metric::Cpu),
            batch: true,
            ..DataQuality::default()
        };
        let metrics = [Metric::Elapsed, Metric::Cpu, Metric::Rows];
        let figures = metrics.map(|metric| (metric.name().into(), 4.0)).into();
        let totals = Totals { calls: 2, failures: 0, figures, data_quality: Some(quality) };
        let sums = MarkedSums::of(&totals, 0);
        let mut cells = vec![sums.calls(2), sums.mean(&totals), sums.latency(0, 4.0)];
        cells.extend(metrics.map(|metric| sums.figure(&totals, metric)));

        let shown: Vec<_> = cells.iter().map(|cell| &cell.readable).collect();
        assert_eq!(shown, ["~2*", "~2.00 s", "?", "~4.00 s", "4.00 s+", "?"]);
        assert_eq!(legend(&cells[3..]), "? not measured, ~ sampled, + partial");
    }

    #[test]
    fn a_change_from_a_partial_figure_is_not_shown_as_firm() {
        let firm = Regression { before: 1.0, after: 3.0, extra: 2.0, ..Regression::default() };
        let partial = DataQuality { partial: names(Metric::Cpu), ..DataQuality::default() };
        let estimated = DataQuality { sampled: names(Metric::Elapsed), ..DataQuality::default() };
        for (change, shown) in [
            (
                Regression { quality_before: Some(partial), is_uncertain: true, ..firm.clone() },
                ["(2.00 s)", "(3.00x)", "1.00 s+"],
            ),
            (Regression { quality_after: Some(estimated), ..firm.clone() }, ["~2.00 s", "~3.00x", "1.00 s"]),
            (firm, ["2.00 s", "3.00x", "1.00 s"]),
        ] {
            let MarkedChange { extra, ratio, before, .. } = MarkedChange::of(&change, Metric::Cpu, 0);
            assert_eq!([extra, ratio, before].map(|cell| cell.readable), shown);
        }
    }
}
