//! Which plans a query's shape has run with, and when.

use foldhash::HashMap;
use yagpcc_model::{Metric, MetricSet, Quality, QueryKey, Timestamp};

use super::{connection::Reader, filter::Filter};
use crate::{
    error::Result,
    labels::{Dimension, Label},
    rollup::{cube::Measure, plan_runs::PlanRuns},
};

/// The statements of one shape in one database that had one plan.
#[derive(Clone, Debug)]
pub struct PlanUse {
    pub query_id: u64,
    pub database: String,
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

/// The runs of each plan, with their marks, by the plan's id.
type Plans = HashMap<u64, (PlanRuns, Quality)>;

fn elapsed_marks(quality: Quality, is_doubtful: bool) -> Quality {
    let elapsed = MetricSet::from(Metric::Elapsed);
    let measured = elapsed.without(quality.missing);
    Quality {
        missing: quality.missing.within(elapsed),
        sampled: quality.sampled.within(measured),
        partial: if is_doubtful { measured } else { quality.partial.within(measured) },
        batch: quality.batch,
        ..Quality::default()
    }
}

impl Reader {
    /// Lists the plans of each shape, starting with the one that came into use last.
    ///
    /// With `only_changed`, a shape is left out of each database in which it had a single plan. The same text has other
    /// tables in another database, so another plan there is no change.
    pub fn plans(&mut self, filter: &Filter, only_changed: bool, limit: usize) -> Result<Vec<PlanUse>> {
        let scan =
            self.prepare::<PlanRuns>(filter, &[Dimension::Shape, Dimension::Label(Label::Database)])?;
        let mut by_shape = HashMap::<(u64, String), Plans>::default();
        let doubts = self.scan::<PlanRuns>(&scan, (), &mut |entry| {
            if entry.facet.plan_id == 0 {
                return;
            }
            let quality = entry.facet.outcome.quality;
            let plans = by_shape.entry((entry.shape, entry.labels[Label::Database].into())).or_default();
            let merge = |(runs, marks): &mut (PlanRuns, Quality)| {
                runs.merge(entry.measure);
                marks.merge(&quality);
            };
            plans
                .entry(entry.facet.plan_id)
                .and_modify(merge)
                .or_insert_with(|| (entry.measure.clone(), quality));
        })?;

        let mut uses = Vec::new();
        for ((query_id, database), plans) in
            by_shape.into_iter().filter(|(_, plans)| !only_changed || plans.len() > 1)
        {
            for (plan_id, (runs, quality)) in plans {
                uses.extend(runs.latest.map(|latest| PlanUse {
                    query_id,
                    database: database.clone(),
                    plan_id,
                    first: runs.first_end,
                    last: runs.last_end,
                    calls: runs.calls,
                    mean_nanos: runs.elapsed as f64 / runs.calls.max(1) as f64,
                    query_template: String::new(),
                    plan_template: String::new(),
                    latest,
                    quality: elapsed_marks(quality, doubts.covers(Some(query_id))),
                }));
            }
        }
        uses.sort_by_key(|plan| std::cmp::Reverse((plan.first, plan.latest)));
        uses.truncate(limit);

        let queries = self.templates(uses.iter().map(|plan| plan.query_id))?;
        let plans = self.texts(uses.iter().map(|plan| plan.plan_id), "text")?;
        for plan in &mut uses {
            plan.query_template = queries.get(&plan.query_id).cloned().unwrap_or_default();
            plan.plan_template = plans.get(&plan.plan_id).cloned().unwrap_or_default();
        }
        Ok(uses)
    }
}
