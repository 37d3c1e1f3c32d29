//! Totals by shape, user or database, in one period or against another.

use std::ops::Range;

use yagpcc_model::{Merge, Metric, Timestamp};
use yagpcc_store::OVERFLOW_TEXT;

use crate::{
    Filter, Reader, Result,
    filter::during,
    lists::LISTED_CHARACTERS,
    schema::{HOUR_MICROS, HOURLY},
    value::{Row, Sql},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    Shape,
    User,
    Database,
}

#[derive(Clone, Copy, Debug)]
pub enum Ranking {
    Calls,
    Failures,
    Metric(Metric),
}

#[derive(Clone, Debug, Default)]
pub struct Totals {
    pub calls: u64,
    pub failures: u64,
    /// Each in its own unit.
    pub figures: Vec<(Metric, f64)>,
}

#[derive(Clone, Debug)]
pub struct Group {
    pub query_id: u64,
    pub name: String,
    pub totals: Totals,
}

#[derive(Clone, Debug)]
pub struct Regression {
    pub query_id: u64,
    pub name: String,
    /// These two are before and after.
    pub calls: [u64; 2],
    pub per_call: [f64; 2],
    pub extra: f64,
}

/// As a real number, whose sum cannot overflow.
fn merged(metric: Metric) -> String {
    let value = format!("cast({} as double precision)", metric.column());
    match metric.merge() {
        Merge::Sum => format!("sum({value})"),
        Merge::Max => format!("max({value})"),
        Merge::Min => format!("coalesce(min(nullif({value}, 0)), 0)"),
    }
}

/// Whole hours come from `hours`, and the two ends from `statements`.
fn pieces(period: &Range<Timestamp>, use_hours: bool) -> Vec<(&'static str, Range<Timestamp>)> {
    let hour = |time: Timestamp| Timestamp(time.0 - time.0.rem_euclid(HOUR_MICROS * 1000));
    let whole = hour(Timestamp(period.start.0.saturating_add(HOUR_MICROS * 1000 - 1)))..hour(period.end);
    if !use_hours || whole.is_empty() {
        return vec![("statements", period.clone())];
    }
    vec![("statements", period.start..whole.start), ("statements", whole.end..period.end), ("hours", whole)]
}

impl Grouping {
    const fn column(self) -> &'static str {
        match self {
            Self::Shape => "query_id",
            Self::User => "user_name",
            Self::Database => "database_name",
        }
    }

    /// Puts an id and a name before the columns of `ranked`, of which `place` orders it.
    fn named(self, ranked: &str, columns: &str) -> String {
        let (id, name, join) = match self {
            Self::Shape => (
                "name",
                &*format!(
                    "case when name = 0 then '{OVERFLOW_TEXT}' else substr(text, 1, {LISTED_CHARACTERS}) end"
                ),
                "left join texts on id = name",
            ),
            _ => ("0", "name", ""),
        };
        format!("select {id}, {name}, {columns} from ({ranked}) ranked {join} order by place desc, name")
    }
}

impl Reader {
    /// A query with `name`, `calls`, `failures` and each metric's column.
    fn totals(&self, sql: &mut Sql, filter: &Filter, by: Grouping, metrics: &[Metric]) -> String {
        let use_hours = self.0.has_summaries()
            && filter.text.is_empty()
            && metrics.iter().all(|metric| HOURLY.contains(metric));
        let (name, conditions) = (by.column(), filter.on_statements(sql));
        let list = |form: &dyn Fn(Metric) -> String| {
            metrics.iter().map(|&metric| form(metric)).collect::<Vec<_>>().join(", ")
        };
        let piece = |(table, period)| {
            let columns = list(&|metric| metric.column().into());
            format!(
                "select {name} as name, calls, status, {columns} from {table} where {}{conditions}",
                during(sql, "ended", &period)
            )
        };
        let rows =
            pieces(&filter.period, use_hours).into_iter().map(piece).collect::<Vec<_>>().join(" union all ");
        format!(
            "select name, cast(sum(calls) as bigint) as calls, cast(sum(case when status = 'done' then 0 else calls end) as bigint) as failures, {} \
             from ({rows}) pieces group by name",
            list(&|metric| format!("{} as {}", merged(metric), metric.column()))
        )
    }

    pub fn groups(
        &mut self,
        filter: &Filter,
        by: Grouping,
        ranking: Ranking,
        limit: usize,
    ) -> Result<Vec<Group>> {
        let (mut sql, mut metrics) = (Sql::default(), HOURLY.to_vec());
        let place = match ranking {
            Ranking::Calls => "calls",
            Ranking::Failures => "failures",
            Ranking::Metric(metric) => {
                metrics.extend(Some(metric).filter(|metric| !HOURLY.contains(metric)));
                metric.column()
            }
        };
        let totals = self.totals(&mut sql, filter, by, &metrics);
        let ranked = format!(
            "select totals.*, {place} as place from ({totals}) totals order by place desc, name limit {limit}"
        );
        let columns: Vec<_> =
            ["calls", "failures"].into_iter().chain(metrics.iter().map(|metric| metric.column())).collect();
        self.all(&sql.with(by.named(&ranked, &columns.join(", "))), |mut row: Row| Group {
            query_id: row.id(),
            name: row.text(),
            totals: Totals {
                calls: row.number(),
                failures: row.number(),
                figures: metrics.iter().map(|&metric| (metric, row.real())).collect(),
            },
        })
    }

    pub fn compare(
        &mut self,
        filter: &Filter,
        before: Range<Timestamp>,
        by: Grouping,
        metric: Metric,
        limit: usize,
    ) -> Result<Vec<Regression>> {
        let (mut sql, earlier) = (Sql::default(), Filter { period: before, ..filter.clone() });
        let [a, b] = [&earlier, filter].map(|filter| self.totals(&mut sql, filter, by, &[metric]));
        let weight = |side| if metric.merge() == Merge::Sum { format!("{side}.calls") } else { "1".into() };
        let [old, new] = ["a", "b"].map(|side| format!("{side}.{} / {}", metric.column(), weight(side)));
        let ranked = format!(
            "select b.name as name, a.calls as old_calls, b.calls as new_calls, {old} as old_mean, {new} as new_mean, ({new} - {old}) * {} as place \
             from ({a}) a join ({b}) b on a.name = b.name where {new} > {old} order by place desc, b.name limit {limit}",
            weight("b")
        );
        self.all(
            &sql.with(by.named(&ranked, "old_calls, new_calls, old_mean, new_mean, place")),
            |mut row: Row| Regression {
                query_id: row.id(),
                name: row.text(),
                calls: [row.number(), row.number()],
                per_call: [row.real(), row.real()],
                extra: row.real(),
            },
        )
    }
}
