//! Totals by shape, user or database, in one period or against another.

use std::ops::Range;

use yagpcc_model::{MarkPlace, Merge, Metric, MetricSet, OVERFLOW_TEXT, Quality, Timestamp};

use super::{
    connection::{Reader, listed_template},
    filter::{Filter, during},
    marks::read_marks,
};
use crate::{
    error::Result,
    sql::{Sql, comma_list},
    tables::{HOUR_MICROS, MarkCount, SUMMARY_METRICS, StoredMark, missing_calls_column},
};

const HOUR_NANOS: i64 = HOUR_MICROS * 1000;

/// What the statements of a group have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    Shape,
    User,
    Database,
}

/// What groups are sorted by, the highest first.
#[derive(Clone, Copy, Debug)]
pub enum Ranking {
    Calls,
    Failures,
    Metric(Metric),
}

/// What some statements add up to.
#[derive(Clone, Debug, Default)]
pub struct Totals {
    pub calls: u64,
    pub failures: u64,
    /// The merged figure of each metric, in the metric's own unit. Unless a metric is one of the summary
    /// metrics, it is left out if none of the statements had it measured.
    pub figures: Vec<(Metric, f64)>,
    /// The marks of those metrics, and whether a batch is among the statements. It has no level.
    pub quality: Quality,
}

/// The statements of one shape, user or database.
#[derive(Clone, Debug)]
pub struct Group {
    /// The shape's id, or 0 in another grouping.
    pub query_id: u64,
    /// The shape's template, or the name of the user or the database.
    pub name: String,
    pub totals: Totals,
}

/// A [`Group`] that costs more per call than in an earlier period.
#[derive(Clone, Debug)]
pub struct Regression {
    pub query_id: u64,
    pub name: String,
    /// The calls in the earlier period and in the later one.
    pub calls: [u64; 2],
    /// The cost per call in the earlier period and in the later one.
    pub per_call: [f64; 2],
    /// The rise in cost. For a metric that adds up, it is multiplied by the later period's calls.
    pub extra: f64,
    /// The marks of the metric and of the elapsed time, in the earlier period and in the later one.
    pub quality: [Quality; 2],
}

impl Reader {
    /// Lists the groups that rank highest, with the summary metrics and the one that they are ranked by.
    pub fn groups(
        &mut self,
        filter: &Filter,
        by: Grouping,
        ranking: Ranking,
        limit: usize,
    ) -> Result<Vec<Group>> {
        let mut metrics = SUMMARY_METRICS.to_vec();
        let score = match ranking {
            Ranking::Calls => "calls",
            Ranking::Failures => "failures",
            Ranking::Metric(metric) => {
                if !metrics.contains(&metric) {
                    metrics.push(metric);
                }
                metric.column()
            }
        };
        let mut sql = Sql::default();
        let totals = self.select_totals(&mut sql, filter, by, &metrics);
        let ranked = format!(
            "select totals.*, coalesce({score}, -1) as score from ({totals}) totals order by score desc, name limit {limit}"
        );
        let marks = comma_list(mark_columns(&metrics));
        let columns = format!("calls, failures, {}, {marks}", metric_list(&metrics));
        self.collect(&sql.with_text(by.with_names(&ranked, &columns)), |mut row| Group {
            query_id: row.read_id(),
            name: row.read(),
            totals: Totals {
                calls: row.read(),
                failures: row.read(),
                figures: metrics
                    .iter()
                    .filter_map(|&metric| {
                        let figure = row.read::<Option<f64>>();
                        Some((metric, figure.or(SUMMARY_METRICS.contains(&metric).then_some(0.0))?))
                    })
                    .collect(),
                quality: read_marks(&mut row, &metrics),
            },
        })
    }

    /// Lists the groups whose cost per call has risen since the period `before`, the largest extra cost first.
    pub fn compare(
        &mut self,
        filter: &Filter,
        before: Range<Timestamp>,
        by: Grouping,
        metric: Metric,
        limit: usize,
    ) -> Result<Vec<Regression>> {
        // The marks of the elapsed time tell whether the calls are estimates.
        let mut metrics = vec![Metric::Elapsed, metric];
        metrics.dedup();
        let mut sql = Sql::default();
        let earlier =
            self.select_totals(&mut sql, &Filter { period: before, ..filter.clone() }, by, &metrics);
        let later = self.select_totals(&mut sql, filter, by, &metrics);
        let of_sides = |name: fn(&str, &str) -> String| {
            let side = |side| comma_list(mark_columns(&metrics).map(|column| name(side, &column)));
            comma_list(["earlier", "later"].map(side))
        };
        // A highest or lowest figure is compared as it is.
        let weight = |side| {
            if metric.merge() == Merge::Sum {
                format!("nullif({side}.calls - {side}.{}, 0)", missing_calls_column(metric))
            } else {
                "1".into()
            }
        };
        let per_call = |side| format!("{side}.{} / {}", metric.column(), weight(side));
        let ranked = format!(
            "select later.name as name, earlier.calls as old_calls, later.calls as new_calls, \
               {old} as old_mean, {new} as new_mean, ({new} - {old}) * {new_weight} as score, {marks} \
             from ({earlier}) earlier join ({later}) later on earlier.name = later.name \
             where {new} > {old} order by score desc, later.name limit {limit}",
            old = per_call("earlier"),
            new = per_call("later"),
            new_weight = weight("later"),
            marks = of_sides(|side, column| format!("{side}.{column} as {side}_{column}")),
        );
        let marks = of_sides(|side, column| format!("{side}_{column}"));
        let select =
            by.with_names(&ranked, &format!("old_calls, new_calls, old_mean, new_mean, score, {marks}"));
        self.collect(&sql.with_text(select), |mut row| Regression {
            query_id: row.read_id(),
            name: row.read(),
            calls: [row.read(), row.read()],
            per_call: [row.read(), row.read()],
            extra: row.read(),
            quality: [read_marks(&mut row, &metrics), read_marks(&mut row, &metrics)],
        })
    }

    /// A query with a row for each group, which has `name`, `calls`, `failures`, each metric's column and the
    /// counts of their marks. It also counts the calls in which the last of `metrics` is missing.
    fn select_totals(&self, sql: &mut Sql, filter: &Filter, by: Grouping, metrics: &[Metric]) -> String {
        let can_use_hours = self.backend.has_summaries()
            && filter.text.is_empty()
            && metrics.iter().all(|metric| SUMMARY_METRICS.contains(metric));
        let sources = match whole_hours(&filter.period) {
            Some(hours) if can_use_hours => vec![
                (Source::Statements, filter.period.start..hours.start),
                (Source::Statements, hours.end..filter.period.end),
                (Source::Hours, hours),
            ],
            _ => vec![(Source::Statements, filter.period.clone())],
        };
        let conditions = filter.and_all_but_period(sql);
        let mut counts = MarkCount::of_rows(metrics, "");
        counts.extend(metrics.last().map(|&metric| MarkCount::of_missing_calls(metric, "")));
        let mut selects = Vec::new();
        for (source, period) in sources {
            let conditions = during(sql, "ended", &period) + &conditions;
            selects.push(format!(
                "select {} as name, calls, status, {}, {} from {}",
                by.column(),
                comma_list(metrics.iter().map(|&metric| source.figure(metric))),
                comma_list(counts.iter().map(|count| source.count(count))),
                source.rows(by, metrics, &conditions),
            ));
        }
        format!(
            "select name, cast(sum(calls) as bigint) as calls, \
               cast(sum(case when status = 'done' then 0 else calls end) as bigint) as failures, {}, {} \
             from ({}) pieces group by name",
            comma_list(metrics.iter().map(|&metric| format!("{} as {}", aggregate(metric), metric.column()))),
            comma_list(counts.iter().map(|count| format!("cast(sum({0}) as bigint) as {0}", count.column))),
            selects.join(" union all ")
        )
    }
}

impl Grouping {
    const fn column(self) -> &'static str {
        match self {
            Self::Shape => "query_id",
            Self::User => "user_name",
            Self::Database => "database_name",
        }
    }

    /// A query that gives each group's id and name, and then these columns of `ranked`, in the order of its `score`.
    fn with_names(self, ranked: &str, columns: &str) -> String {
        match self {
            Self::Shape => format!(
                "select name, case when name = 0 then '{OVERFLOW_TEXT}' else {template} end, \
                 {columns} from ({ranked}) ranked left join texts on id = name order by score desc, name",
                template = listed_template("text"),
            ),
            Self::User | Self::Database => {
                format!("select 0, name, {columns} from ({ranked}) ranked order by score desc, name")
            }
        }
    }
}

fn metric_list(metrics: &[Metric]) -> String {
    comma_list(metrics.iter().map(|metric| metric.column()))
}

/// The names of the columns that [`read_marks`] reads.
fn mark_columns(metrics: &[Metric]) -> impl Iterator<Item = String> + use<> {
    MarkCount::of_rows(metrics, "").into_iter().map(|count| count.column)
}

/// A table that totals are read from.
#[derive(Clone, Copy)]
enum Source {
    Statements,
    Hours,
}

impl Source {
    /// The SQL after `from` that gives the rows which meet some conditions.
    ///
    /// Statements with the same marks are added up first, since testing every mark of every row would take longer
    /// than all the rest. They then count as one record, which is enough to tell none from some and from all.
    fn rows(self, by: Grouping, metrics: &[Metric], conditions: &str) -> String {
        if matches!(self, Self::Hours) {
            return format!("hours where {conditions}");
        }
        let mut columns =
            vec!["status", by.column(), "missing", "sampled", "partial", "is_batch", "missing_hosts"];
        if metrics.iter().any(|&metric| matches!(MarkPlace::of(metric), MarkPlace::Digit(_))) {
            columns.push("later_marks");
        }
        let columns = comma_list(columns);
        let mut key = columns.clone();
        let mut summed = MetricSet::of(metrics);
        if !summed.within(MetricSet::TIMES).is_empty() {
            // In the oldest rows, only this tells that the processes' times are missing.
            key = format!("{key}, statements.{} = 0", Metric::ProcessTime.column());
            summed |= Metric::ProcessTime;
        }
        let sums =
            comma_list(summed.iter().map(|metric| format!("{} as {}", aggregate(metric), metric.column())));
        format!(
            "(select {columns}, sum(calls) as calls, {sums} from statements where {conditions} group by {key}) alike"
        )
    }

    /// A metric's figure in a row, which is null if it was not measured.
    fn figure(self, metric: Metric) -> String {
        let is_missing = match self {
            Self::Statements => StoredMark::Missing.condition(metric, ""),
            Self::Hours => format!("{} = records", StoredMark::Missing.column(metric)),
        };
        format!("case when {is_missing} then null else {0} end as {0}", metric.column())
    }

    /// What a row adds to a count of marks.
    fn count(self, count: &MarkCount) -> String {
        match self {
            Self::Statements => format!("{} as {}", count.amount, count.column),
            Self::Hours => count.column.clone(),
        }
    }
}

/// The expression that merges a metric over a group. It is a real number, whose sum cannot overflow.
fn aggregate(metric: Metric) -> String {
    let value = format!("cast({} as double precision)", metric.column());
    match metric.merge() {
        Merge::Sum => format!("sum({value})"),
        Merge::Max => format!("max({value})"),
        Merge::Min => format!("coalesce(min(nullif({value}, 0)), max({value}))"),
    }
}

/// The part of a period that consists of whole hours, if it has one.
fn whole_hours(period: &Range<Timestamp>) -> Option<Range<Timestamp>> {
    let start_of_hour = |nanos: i64| Timestamp(nanos - nanos.rem_euclid(HOUR_NANOS));
    let start = start_of_hour(period.start.0.saturating_add(HOUR_NANOS - 1));
    let end = start_of_hour(period.end.0);
    (start < end).then_some(start..end)
}
