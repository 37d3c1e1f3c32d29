//! The tables of `yagpcc history`.

use std::collections::BTreeMap;

use anyhow::Result;
use yagpcc_model::{Metric, MetricSet};
use yagpcc_present::{
    Cell, MarkedChange, MarkedMetrics, MarkedSums, coverage, legend, local_time, record_calls,
    statement::APPEND_OPTIMIZED_NOTE,
    text::{lines, one_line},
    units,
};
use yagpcc_proto::{
    QueryStat, SessionState,
    ext::v1::{ComparePeriodsResponse, Group, HistoryStatus, PlanUse, Point, Regression, Totals},
};

use super::groups::GroupColumns;
use crate::output::{Format, marks_cell, print_line, print_rows, print_sorted_rows};

/// Prints history's replies as tables or as CSV.
pub struct HistoryTables {
    pub format: Format,
    pub page_size: u64,
    pub sorted_by: Option<Metric>,
    pub is_greenplum: bool,
    pub has_since: bool,
}

impl HistoryTables {
    /// The metrics that get a column: the common ones, and the one that the rows are sorted by.
    fn metrics(&self) -> impl Iterator<Item = (&'static str, Metric)> {
        let other = self.sorted_by.filter(|metric| Metric::COMMON.iter().all(|common| common.1 != *metric));
        Metric::COMMON.into_iter().chain(other.map(|metric| (metric.name(), metric)))
    }

    pub(super) fn print(&self, header: &[&str], rows: impl Iterator<Item = Vec<Cell>>) -> Result<()> {
        let rows: Vec<_> = rows.collect();
        if rows.is_empty() && self.format == Format::Table {
            return print_line(if self.has_since {
                "Nothing in history matches."
            } else {
                "Nothing in history matches. Without --since, only a day is looked at."
            });
        }
        let sorted_by = self.metrics().find(|(_, metric)| Some(*metric) == self.sorted_by);
        print_sorted_rows(self.format, header, &rows, sorted_by.map_or("", |(name, _)| name))?;
        if self.format == Format::Table
            && self.is_greenplum
            && self.sorted_by.is_some_and(|metric| MetricSet::BUFFERS.contains(metric))
        {
            eprintln!("{APPEND_OPTIMIZED_NOTE}");
        }
        Ok(())
    }

    /// Prints rows whose figures can have marks. CSV gets a last column for them, and a table a legend.
    pub(super) fn print_marked(&self, header: &[&str], rows: impl Iterator<Item = Vec<Cell>>) -> Result<()> {
        if self.format == Format::Csv {
            let with_marks = |mut row: Vec<Cell>| {
                row.push(marks_cell(header, &row));
                row
            };
            return self.print(&[header, &["marks"]].concat(), rows.map(with_marks));
        }
        let rows: Vec<_> = rows.collect();
        let legend = legend(rows.iter().flatten());
        self.print(header, rows.into_iter())?;
        // Like the warnings, it is kept out of what a pipe reads.
        if !legend.is_empty() {
            eprintln!("{legend}");
        }
        Ok(())
    }

    /// A header with the metrics' columns between `before` and `after`.
    fn header<'a>(&self, before: &[&'a str], after: &[&'a str]) -> Vec<&'a str> {
        before
            .iter()
            .copied()
            .chain(self.metrics().map(|(name, _)| name))
            .chain(after.iter().copied())
            .collect()
    }

    fn totals(&self, totals: &Totals) -> impl Iterator<Item = Cell> {
        let sums = MarkedSums::of(totals, self.page_size);
        self.metrics().map(move |(_, metric)| sums.figure(totals, metric))
    }

    pub fn plans(&self, plans: &[PlanUse]) -> Result<()> {
        let is_table = self.format == Format::Table;
        let row = |plan: &PlanUse| {
            let mut row = vec![local_time::cell(plan.first_seen), local_time::cell(plan.last_seen)];
            row.extend([plan.query_id.to_string(), plan.plan_id.to_string()].map(Cell::text));
            let sums = MarkedSums { quality: plan.data_quality.as_ref(), page_size: self.page_size };
            row.extend([Cell::count(plan.calls), sums.latency(plan.calls, plan.mean_seconds)]);
            let (database, query) = (Cell::text(&plan.database), Cell::elastic(&plan.template_query_text));
            if is_table {
                row.extend([database, query]);
            } else {
                row.extend([query, Cell::text(&plan.template_plan_text), database]);
            }
            row
        };
        let header = ["first", "last", "query_id", "plan_id", "calls", "mean"];
        if !is_table {
            return self.print_marked(
                &[&header[..], &["query", "plan", "database"]].concat(),
                plans.iter().map(row),
            );
        }
        // A plan has too many lines for a cell, so the plans follow the table.
        self.print_marked(&[&header[..], &["database", "query"]].concat(), plans.iter().map(row))?;
        for plan in plans {
            let key = units::key(plan.query_key);
            print_line(&format!(
                "\nPlan {}, last in {key}:\n{}",
                plan.plan_id,
                lines(&plan.template_plan_text)
            ))?;
        }
        Ok(())
    }

    pub fn queries(&self, queries: &[QueryStat]) -> Result<()> {
        if self.format == Format::Csv {
            // Scripts may count columns, so the later ones go at the end.
            let last =
                ["query", "started", "ended", "kind", "application", "client", "role", "group", "tags"];
            let header = self.header(&["when", "key", "user", "database", "status", "calls"], &last);
            return self.print_marked(&header, queries.iter().map(|stat| self.query_as_csv(stat)));
        }
        let row = |stat: &QueryStat| {
            let info = stat.query_info.clone().unwrap_or_default();
            let mut row = vec![
                local_time::cell(stat.start_time),
                local_time::cell_after(stat.end_time, stat.start_time),
            ];
            row.extend(
                [units::key(stat.query_key), info.user_name, info.database_name, info.application_name]
                    .map(Cell::text),
            );
            row.push(Cell::text(units::status(stat.query_status(), stat.data_quality.as_ref())));
            let mut calls = record_calls(stat);
            if stat.aggregated_metrics.is_some() {
                calls.readable.insert_str(0, "sum of ");
            }
            row.extend(
                [calls].into_iter().chain(self.figures(stat)).chain([Cell::elastic(&info.query_text)]),
            );
            row
        };
        let header = self.header(
            &["started", "ended", "key", "user", "database", "application", "status", "calls"],
            &["query"],
        );
        self.print_marked(&header, queries.iter().map(row))
    }

    fn figures(&self, stat: &QueryStat) -> Vec<Cell> {
        let figures =
            MarkedMetrics::new(stat.total_query_metrics.as_ref(), stat.data_quality.as_ref(), self.page_size);
        self.metrics().map(|(_, metric)| figures.cell(metric)).collect()
    }

    fn query_as_csv(&self, stat: &QueryStat) -> Vec<Cell> {
        let info = stat.query_info.clone().unwrap_or_default();
        let is_bucket = stat.aggregated_metrics.is_some();
        let status = units::status(stat.query_status(), stat.data_quality.as_ref());
        let mut row = vec![local_time::cell(if is_bucket { stat.start_time } else { stat.end_time })];
        row.extend(
            [units::key(stat.query_key), info.user_name, info.database_name, status.into()].map(Cell::text),
        );
        row.push(record_calls(stat));
        row.extend(self.figures(stat));
        row.extend([
            Cell::elastic(&info.query_text),
            local_time::cell(stat.start_time),
            local_time::cell(stat.end_time),
        ]);
        let group = if info.rsgname.is_empty() { info.resource_queue } else { info.rsgname };
        let tags: BTreeMap<_, _> = info.tags.into_iter().collect();
        let tags =
            if tags.is_empty() { String::new() } else { serde_json::to_string(&tags).unwrap_or_default() };
        let kind = if is_bucket { "bucket" } else { "statement" };
        row.extend(
            [kind.into(), info.application_name, info.client_addr, info.role_name, group, tags]
                .map(Cell::text),
        );
        row
    }

    pub fn groups(&self, groups: &[Group], by: GroupColumns) -> Result<()> {
        let row = |group: &Group| {
            let totals = group.totals.clone().unwrap_or_default();
            let sums = MarkedSums::of(&totals, self.page_size);
            let first = [sums.calls(totals.calls), sums.failures(totals.failures), sums.mean(&totals)];
            first
                .into_iter()
                .chain(self.totals(&totals))
                .chain(by.cells(group.query_id, &group.values))
                .collect()
        };
        let names = by.header();
        self.print_marked(
            &self.header(
                &["calls", "failures", "mean"],
                &names.iter().map(String::as_str).collect::<Vec<_>>(),
            ),
            groups.iter().map(row),
        )
    }

    pub fn series(&self, points: &[Point]) -> Result<()> {
        let row = |point: &Point| {
            let totals = point.totals.clone().unwrap_or_default();
            let sums = MarkedSums::of(&totals, self.page_size);
            let times = [point.p50_seconds, point.p95_seconds, point.p99_seconds, point.max_seconds]
                .map(|seconds| sums.latency(totals.calls, seconds));
            let first =
                [local_time::cell(point.start), sums.calls(totals.calls), sums.failures(totals.failures)];
            first.into_iter().chain(times).chain(self.totals(&totals)).collect()
        };
        self.print_marked(
            &self.header(&["from", "calls", "failures", "p50", "p95", "p99", "max"], &[]),
            points.iter().map(row),
        )
    }

    pub fn regressions(&self, comparison: &ComparePeriodsResponse, by: GroupColumns) -> Result<()> {
        if comparison.regressions.is_empty() && self.format == Format::Table {
            return print_line(coverage::without_regressions(comparison));
        }
        let metric = self.sorted_by.unwrap_or(Metric::Elapsed);
        let row = |group: &Regression| {
            let MarkedChange { extra, ratio, before, after, calls_before, calls_after } =
                MarkedChange::of(group, metric, self.page_size);
            let mut row = vec![extra, ratio, before, after, calls_before, calls_after];
            row.extend(by.cells(group.query_id, &group.values));
            row
        };
        let names = by.header();
        let first = ["extra", "change", "before", "after", "calls_before", "calls_after"];
        let header: Vec<_> = first.into_iter().chain(names.iter().map(String::as_str)).collect();
        self.print_marked(&header, comparison.regressions.iter().map(row))
    }

    pub fn sessions(&self, sessions: &[SessionState]) -> Result<()> {
        let row = |session: &SessionState| {
            let info = session.session_info.clone().unwrap_or_default();
            let state = if info.blocked_by_sess_id == 0 {
                info.state
            } else {
                format!("blocked by {}", info.blocked_by_sess_id)
            };
            let texts = [
                session.session_key.unwrap_or_default().sess_id.to_string(),
                info.user,
                info.database,
                info.application_name,
                state,
                info.wait_event,
            ];
            let cpu =
                MarkedMetrics::new(session.total_metrics.as_ref(), None, self.page_size).cell(Metric::Cpu);
            let text = Cell::elastic(session.running_query_info.as_ref().map_or("", |info| &info.query_text));
            [local_time::cell(session.time)]
                .into_iter()
                .chain(texts.map(Cell::text))
                .chain([cpu, Cell::text(units::key(session.running_query)), text])
                .collect()
        };
        self.print(
            &[
                "when",
                "session",
                "user",
                "database",
                "application",
                "state",
                "wait",
                "session_cpu",
                "key",
                "query",
            ],
            sessions.iter().map(row),
        )
    }

    pub fn status(&self, status: &HistoryStatus) -> Result<()> {
        let seconds = status.retention.map_or(0, |retention| retention.seconds.unsigned_abs());
        let retention = if seconds.is_multiple_of(86_400) {
            format!("{} days", seconds / 86_400)
        } else if seconds > 7 * 86_400 {
            format!("{:.1} days", seconds as f64 / 86_400.0)
        } else {
            units::duration(seconds.saturating_mul(1_000_000_000))
        };
        let kept = status.coverage.unwrap_or_default();
        let facts = [
            ("location", Cell::text(&status.location)),
            ("error", Cell::text(&status.error)),
            ("oldest", local_time::cell(status.oldest)),
            ("retention", Cell::figure(retention, seconds)),
            ("size", Cell::bytes(status.bytes)),
            ("max_size", Cell::bytes(status.max_bytes)),
            ("written", Cell::count(status.written)),
            ("waiting", Cell::count(status.waiting)),
            ("dropped", Cell::count(status.dropped)),
            ("failed_writes", Cell::count(status.failed_writes)),
            ("rejected", Cell::count(status.rejected)),
            ("complete_since", local_time::cell(status.complete_since)),
            ("totals_since", local_time::cell(kept.kept_since)),
            ("seconds_since", local_time::cell(kept.seconds_since)),
            ("slow_since", local_time::cell(kept.slow_since)),
            ("detail_since", local_time::cell(kept.detail_since)),
        ];
        if self.format == Format::Csv {
            let (header, row): (Vec<_>, Vec<_>) = facts.into_iter().unzip();
            return print_rows(self.format, &header, &[row]);
        }
        for (name, cell) in facts.iter().filter(|(_, cell)| !cell.readable.is_empty()) {
            print_line(&format!("{name:14} {}", one_line(&cell.readable)))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use yagpcc_present::Mark;

    use super::*;

    #[test]
    fn csv_names_each_mark_by_its_column() {
        let row = [Cell::count(5).marked(Mark::Sampled).marked(Mark::Batch), Cell::count(0), Cell::missing()];
        let marks = marks_cell(&["calls", "failures", "rows"], &row);
        assert_eq!((&*row[0].exact, &*marks.exact), ("5", "calls:sampled calls:batch rows:missing"));
    }
}
