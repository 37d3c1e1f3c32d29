//! Which plans a query's shape has run with, and when.

use yagpcc_model::{Metric, QueryKey, Timestamp};

use crate::{Filter, Reader, Result, filter::during, value::Sql};

/// The statements of one shape that had one plan.
#[derive(Clone, Debug)]
pub struct PlanUse {
    pub query_id: u64,
    pub plan_id: u64,
    pub first: Timestamp,
    pub last: Timestamp,
    pub calls: u64,
    pub mean_nanos: f64,
    pub query_template: String,
    pub plan_template: String,
    pub latest: QueryKey,
}

impl Reader {
    /// The plan that came into use last is first. With `only_changed`, only of the shapes that had several.
    pub fn plans(&mut self, filter: &Filter, only_changed: bool, limit: usize) -> Result<Vec<PlanUse>> {
        let mut sql = Sql::default();
        let conditions = during(&mut sql, "ended", &filter.period) + &filter.on_statements(&mut sql);
        let (elapsed, fewest, characters) =
            (Metric::Elapsed.column(), 1 + u8::from(only_changed), super::lists::LISTED_CHARACTERS);
        let sql = sql.with(format!(
            "select query_id, plan_id, earliest, ended, calls, mean, substr(query.text, 1, {characters}), plan.text, tmid, ssid, ccnt from ( \
               select * from ( \
                 select *, count(*) over (partition by query_id) as plans from ( \
                   select query_id, plan_id, ended, tmid, ssid, ccnt, min(ended) over same as earliest, count(*) over same as calls, \
                     avg(cast({elapsed} as double precision)) over same as mean, \
                     row_number() over (partition by query_id, plan_id order by ended desc) as age \
                   from statements where {conditions} and plan_id is not null window same as (partition by query_id, plan_id) \
                 ) runs where age = 1 \
               ) uses where plans >= {fewest} order by earliest desc limit {limit} \
             ) chosen left join texts query on query.id = query_id left join texts plan on plan.id = plan_id order by earliest desc"
        ));
        self.all(&sql, |mut row| PlanUse {
            query_id: row.id(),
            plan_id: row.id(),
            first: row.time(),
            last: row.time(),
            calls: row.number(),
            mean_nanos: row.real(),
            query_template: row.text(),
            plan_template: row.text(),
            latest: row.key(),
        })
    }
}
