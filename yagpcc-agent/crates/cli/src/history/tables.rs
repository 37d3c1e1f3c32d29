//! The tables of `yagpcc history`.

use anyhow::Result;
use yagpcc_model::Metric;
use yagpcc_present::{
    Cell, MarkedMetrics, local_time,
    text::{lines, one_line},
    units,
};
use yagpcc_proto::{
    QueryStat, SessionState,
    ext::v1::{Group, Grouping, HistoryStatus, PlanUse, Point, Regression, Totals},
};

use crate::output::{Format, print_line, print_rows, print_sorted_rows};

/// Prints history's replies as tables or as CSV.
pub struct HistoryTables {
    pub format: Format,
    pub page_size: u64,
    pub sorted_by: Option<Metric>,
}

impl HistoryTables {
    /// The metrics that get a column: the common ones, and the one that the rows are sorted by.
    fn metrics(&self) -> impl Iterator<Item = (&'static str, Metric)> {
        let other = self.sorted_by.filter(|metric| Metric::COMMON.iter().all(|common| common.1 != *metric));
        Metric::COMMON.into_iter().chain(other.map(|metric| (metric.name(), metric)))
    }

    fn print(&self, header: &[&str], rows: impl Iterator<Item = Vec<Cell>>) -> Result<()> {
        let rows: Vec<_> = rows.collect();
        if rows.is_empty() && self.format == Format::Table {
            return print_line("Nothing in history matches. Without --since, only a day is looked at.");
        }
        let sorted_by = self.metrics().find(|(_, metric)| Some(*metric) == self.sorted_by);
        print_sorted_rows(self.format, header, &rows, sorted_by.map_or("", |(name, _)| name))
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
        self.metrics().map(|(_, metric)| match totals.figures.get(metric.name()) {
            Some(&figure) => self.cell(metric, figure),
            None => Cell::missing(),
        })
    }

    fn cell(&self, metric: Metric, on_wire: f64) -> Cell {
        units::amount(metric, on_wire, self.page_size)
    }

    pub fn plans(&self, plans: &[PlanUse]) -> Result<()> {
        let is_table = self.format == Format::Table;
        let row = |plan: &PlanUse| {
            let mut row = vec![local_time::cell(plan.first_seen), local_time::cell(plan.last_seen)];
            row.extend([plan.query_id.to_string(), plan.plan_id.to_string()].map(Cell::text));
            row.extend([
                Cell::count(plan.calls),
                self.cell(Metric::Elapsed, plan.mean_seconds),
                Cell::elastic(&plan.template_query_text),
            ]);
            if !is_table {
                row.push(Cell::text(&plan.template_plan_text));
            }
            row
        };
        let header = ["first", "last", "query_id", "plan_id", "calls", "mean", "query"];
        if !is_table {
            return self.print(&[&header[..], &["plan"]].concat(), plans.iter().map(row));
        }
        // A plan has too many lines for a cell, so the plans follow the table.
        self.print(&header, plans.iter().map(row))?;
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
        let row = |stat: &QueryStat| {
            let info = stat.query_info.clone().unwrap_or_default();
            let quality = stat.data_quality.as_ref();
            let time = if stat.aggregated_metrics.is_some() { stat.start_time } else { stat.end_time };
            let mut row = vec![local_time::cell(time)];
            row.extend(
                [
                    units::key(stat.query_key),
                    info.user_name,
                    info.database_name,
                    units::status(stat.query_status(), quality).into(),
                ]
                .map(Cell::text),
            );
            row.push(Cell::count(stat.aggregated_metrics.map_or(1, |all| all.calls)));
            let figures = MarkedMetrics::new(stat.total_query_metrics.as_ref(), quality, self.page_size);
            row.extend(
                self.metrics()
                    .map(|(_, metric)| figures.cell(metric))
                    .chain([Cell::elastic(&info.query_text)]),
            );
            row
        };
        self.print(
            &self.header(&["when", "key", "user", "database", "status", "calls"], &["query"]),
            queries.iter().map(row),
        )
    }

    pub fn groups(&self, groups: &[Group], by: Grouping) -> Result<()> {
        let row = |group: &Group| {
            let totals = group.totals.clone().unwrap_or_default();
            let mean = totals
                .figures
                .get(Metric::Elapsed.name())
                .map_or(0.0, |time| time / totals.calls.max(1) as f64);
            let first =
                [Cell::count(totals.calls), Cell::count(totals.failures), self.cell(Metric::Elapsed, mean)];
            first
                .into_iter()
                .chain(self.totals(&totals))
                .chain(group_cells(by, group.query_id, &group.name))
                .collect()
        };
        self.print(&self.header(&["calls", "failures", "mean"], group_header(by)), groups.iter().map(row))
    }

    pub fn series(&self, points: &[Point]) -> Result<()> {
        let row = |point: &Point| {
            let totals = point.totals.clone().unwrap_or_default();
            let times = [point.p50_seconds, point.p95_seconds, point.p99_seconds, point.max_seconds]
                .map(|seconds| self.cell(Metric::Elapsed, seconds));
            let first =
                [local_time::cell(point.start), Cell::count(totals.calls), Cell::count(totals.failures)];
            first.into_iter().chain(times).chain(self.totals(&totals)).collect()
        };
        self.print(
            &self.header(&["from", "calls", "failures", "p50", "p95", "p99", "max"], &[]),
            points.iter().map(row),
        )
    }

    pub fn regressions(&self, regressions: &[Regression], by: Grouping) -> Result<()> {
        if regressions.is_empty() && self.format == Format::Table {
            return print_line("Nothing that ran in both periods got worse.");
        }
        let metric = self.sorted_by.unwrap_or(Metric::Elapsed);
        let row = |group: &Regression| {
            let ratio = group.after / group.before;
            let change = if ratio.is_finite() {
                Cell::figure(format!("{ratio:.2}x"), ratio)
            } else {
                Cell::figure("", "")
            };
            let [extra, before, after] =
                [group.extra, group.before, group.after].map(|value| self.cell(metric, value));
            [
                vec![
                    extra,
                    change,
                    before,
                    after,
                    Cell::count(group.calls_before),
                    Cell::count(group.calls_after),
                ],
                group_cells(by, group.query_id, &group.name),
            ]
            .concat()
        };
        self.print(
            &[&["extra", "change", "before", "after", "calls_before", "calls_after"][..], group_header(by)]
                .concat(),
            regressions.iter().map(row),
        )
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
        ];
        if self.format == Format::Csv {
            let (header, row): (Vec<_>, Vec<_>) = facts.into_iter().unzip();
            return print_rows(self.format, &header, &[row]);
        }
        for (name, cell) in facts.iter().filter(|(_, cell)| !cell.readable.is_empty()) {
            print_line(&format!("{name:13} {}", one_line(&cell.readable)))?;
        }
        Ok(())
    }
}

/// The columns that name a group. Only a shape has an id.
const fn group_header(by: Grouping) -> &'static [&'static str] {
    match by {
        Grouping::Shape => &["query_id", "query"],
        Grouping::User => &["user"],
        Grouping::Database => &["database"],
    }
}

/// The cells under [`group_header`].
fn group_cells(by: Grouping, query_id: u64, name: &str) -> Vec<Cell> {
    if by == Grouping::Shape {
        vec![Cell::text(query_id.to_string()), Cell::elastic(name)]
    } else {
        vec![Cell::elastic(name)]
    }
}
