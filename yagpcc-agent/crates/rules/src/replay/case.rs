//! One statement or transaction from history, with the figures that a rule can be tried on.

use std::sync::Arc;

use yagpcc_history::{HistoryError, Reader};
use yagpcc_model::{
    Bound, BriefSql, Level, Merge, Metric, MetricSet, Owner, QueryDetails, QueryKey, RuleHit, Timestamp,
    has_one_working_statement, sql::SqlText,
};

use crate::{
    definition::{Labels, Measure, Rule, SKEW_SCALE},
    survey::{MIN_SKEWED_CPU_NANOS, Reading, bound_of},
};

/// Rules look at the statements twice a second, and so miss most that are shorter than this.
pub const MIN_SEEN_NANOS: u64 = 500_000_000;

#[derive(Clone, Copy)]
pub struct Figure {
    pub reading: Reading,
    /// Whether it is what the rule would have read. If not, it only shows that the condition can have held.
    pub is_as_live: bool,
}

impl Figure {
    pub const fn known(value: u64, bound: Bound) -> Self {
        Self { reading: Reading::fixed(value, bound), is_as_live: true }
    }

    pub const fn at_most(value: u64) -> Self {
        Self { reading: Reading::fixed(value, Bound::AtMost), is_as_live: false }
    }
}

/// Whether a statement begins with one of these words.
pub fn is_one_of(query: &QueryDetails, verbs: &[&str]) -> bool {
    let text = query.sql.shape.template.trim_start_matches('(');
    verbs.iter().any(|verb| text.starts_with(verb))
}

/// A metric of a finished statement. It is an upper estimate if a rule may have seen less of it. `None` if it is missing.
fn read_metric(metric: Metric, query: &QueryDetails) -> Option<Reading> {
    let bound = bound_of(metric, &query.quality)?;
    let calls = query.execution().map_or(1, |execution| execution.calls.max(1));
    let is_of_several = query.quality.batch
        && !query.is_distributed
        && !has_one_working_statement(&SqlText { several: true, ..query.sql.clone() });
    // The rows of some statements are counted only at their end.
    let has_live_rows = is_one_of(query, &["select", "with", "fetch"])
        || (query.quality.level == Level::Detail && !is_one_of(query, &["copy"]));
    let was_less_live =
        is_of_several || MetricSet::MEMORY.contains(metric) || (metric == Metric::Rows && !has_live_rows);
    // Of a batch's calls, at least one has had the mean.
    let value = if metric.merge() == Merge::Sum { query.total[metric] / calls } else { query.total[metric] };
    Some(Reading::fixed(Measure::scale(metric, value), if was_less_live { Bound::AtMost } else { bound }))
}

/// A statement or a transaction, with what history knows of it.
#[derive(Default)]
pub struct Case {
    pub key: QueryKey,
    pub owner: Arc<Owner>,
    pub sql: BriefSql,
    /// The statement, if it is stored by itself.
    pub query: Option<QueryDetails>,
    pub ended: Timestamp,
    /// The figures that are not the statement's own. A length comes with the time at which it began.
    pub figures: Vec<(Measure, Figure, Option<Timestamp>)>,
}

impl Case {
    pub fn of_query(query: QueryDetails) -> Self {
        let (owner, sql) = (Arc::clone(&query.owner), BriefSql::of(&query.sql));
        Self { key: query.key, owner, sql, ended: query.observed, query: Some(query), figures: Vec::new() }
    }

    /// Adds the stored statement with the case's key, if there is one.
    pub fn look_up(mut self, reader: &mut Reader) -> Result<Self, HistoryError> {
        self.query = reader.find(self.key)?.filter(|query| query.execution().is_some());
        Ok(self)
    }

    pub fn labels(&self) -> Labels<'_> {
        match &self.query {
            Some(query) => {
                // A rule goes by the `DECLARE` of a fetch, and by the name that a batch has given its application.
                let labels = Labels::of(
                    &query.owner,
                    Some(&query.sql).filter(|_| !is_one_of(query, &["fetch", "move"])),
                );
                let may_be_renamed =
                    query.quality.batch && query.sql.shape.template.contains("application_name");
                Labels { application: labels.application.filter(|_| !may_be_renamed), ..labels }
            }
            // The rows of waits and of transactions have no group and no tags.
            None => Labels {
                group: None,
                query_id: Some(self.sql.query_id).filter(|&id| id != 0),
                ..Labels::of(&self.owner, None)
            },
        }
    }

    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "skew is between 0 and a million"
    )]
    pub fn figure(&self, measure: Measure) -> Option<Figure> {
        if let Some((_, figure, _)) = self.figures.iter().find(|(own, ..)| *own == measure) {
            return Some(*figure);
        }
        let query = self.query.as_ref()?;
        let is_as_live = query.total[Metric::Elapsed] >= MIN_SEEN_NANOS;
        let reading = match measure {
            Measure::Metric(metric) => {
                // A rule does not act on a figure that is missing.
                let reading = read_metric(metric, query).unwrap_or_default();
                return Some(Figure { reading, is_as_live: is_as_live && reading.bound != Bound::AtMost });
            }
            Measure::Slices => Reading::fixed(query.slices as u64, Bound::Exact),
            Measure::Skew => {
                let is_telling =
                    query.coverage.missing.is_empty() && query.total[Metric::Cpu] >= MIN_SKEWED_CPU_NANOS;
                let skew = query.execution()?.skew.filter(|_| is_telling);
                Reading::fixed(skew.map_or(0, |skew| (skew.ratio * SKEW_SCALE) as u64), Bound::Exact)
            }
            _ => return None,
        };
        Some(Figure { reading, is_as_live })
    }

    /// When a rule's conditions would all have held. An amount is taken to have grown at an even rate.
    fn time_met(&self, rule: &Rule) -> Timestamp {
        let times = rule.conditions.iter().filter_map(|condition| {
            if let Some((_, _, began)) = self.figures.iter().find(|(own, ..)| *own == condition.measure) {
                return began.map(|began| began.plus_nanos(condition.threshold));
            }
            let query = self.query.as_ref()?;
            let value = self.figure(condition.measure)?.reading.value.max(condition.threshold);
            let length = u128::from(query.observed.nanos_since(query.submitted));
            let part = length * u128::from(condition.threshold) / u128::from(value);
            Some(query.submitted.plus_nanos(part.try_into().unwrap_or(u64::MAX)))
        });
        times.max().unwrap_or(self.ended).min(self.ended)
    }

    /// The parts of a hit that tell of the case.
    pub fn hit(&self, rule: &Rule) -> RuleHit {
        let owner = Arc::clone(self.query.as_ref().map_or(&self.owner, |query| &query.owner));
        RuleHit {
            time: self.time_met(rule),
            key: self.key,
            owner,
            sql: self.sql.shortened(600),
            ..RuleHit::default()
        }
    }
}
