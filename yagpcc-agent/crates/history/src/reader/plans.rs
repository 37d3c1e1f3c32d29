//! Which plans a query's shape has run with, and when.

use yagpcc_model::{Metric, Quality, QueryKey, Timestamp};

use super::{
    connection::{Reader, listed_template},
    filter::Filter,
    marks::read_marks,
};
use crate::{
    error::Result,
    sql::{Sql, comma_list},
    tables::MarkCount,
};

/// The statements of one shape that had one plan.
#[derive(Clone, Debug)]
pub struct PlanUse {
    pub query_id: u64,
    pub plan_id: u64,
    /// When the first of them ended.
    pub first: Timestamp,
    /// When the last of them ended.
    pub last: Timestamp,
    pub calls: u64,
    pub mean_nanos: f64,
    pub query_template: String,
    pub plan_template: String,
    /// The key of the last of them.
    pub latest: QueryKey,
    /// The marks of the elapsed time.
    pub quality: Quality,
}

impl Reader {
    /// Lists the plans of each shape, starting with the one that came into use last.
    /// With `only_changed`, the shapes that had a single plan are left out.
    pub fn plans(&mut self, filter: &Filter, only_changed: bool, limit: usize) -> Result<Vec<PlanUse>> {
        let mut sql = Sql::default();
        let conditions = filter.on_statements(&mut sql);
        let elapsed = Metric::Elapsed.column();
        let template = listed_template("query.text");
        let min_plans = if only_changed { 2 } else { 1 };
        let counts = MarkCount::of_rows(&[Metric::Elapsed], "");
        let marks = comma_list(counts.iter().map(|count| &count.column));
        let count_marks = comma_list(
            counts
                .iter()
                .map(|count| format!("cast(sum({}) over same as bigint) as {}", count.amount, count.column)),
        );
        // From the inside out: `runs` has the statements, `uses` the last one with each plan, and `chosen` the page.
        let sql = sql.with_text(format!(
            "select query_id, plan_id, earliest, ended, calls, mean, {template}, plan.text, tmid, ssid, ccnt, {marks} from ( \
               select * from ( \
                 select *, count(*) over (partition by query_id) as plans from ( \
                   select query_id, plan_id, ended, tmid, ssid, ccnt, min(ended) over same as earliest, \
                     cast(sum(calls) over same as bigint) as calls, {count_marks}, \
                     sum(cast({elapsed} as double precision)) over same / nullif(sum(calls) over same, 0) as mean, \
                     row_number() over (partition by query_id, plan_id order by ended desc) as age \
                   from statements where {conditions} and plan_id is not null window same as (partition by query_id, plan_id) \
                 ) runs where age = 1 \
               ) uses where plans >= {min_plans} order by earliest desc limit {limit} \
             ) chosen left join texts query on query.id = query_id left join texts plan on plan.id = plan_id order by earliest desc"
        ));
        self.collect(&sql, |mut row| PlanUse {
            query_id: row.read_id(),
            plan_id: row.read_id(),
            first: row.read(),
            last: row.read(),
            calls: row.read(),
            mean_nanos: row.read(),
            query_template: row.read(),
            plan_template: row.read(),
            latest: row.read(),
            quality: read_marks(&mut row, &[Metric::Elapsed]),
        })
    }
}
