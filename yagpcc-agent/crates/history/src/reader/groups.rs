//! Totals by shape or by label, in one period or against another.

use std::ops::Range;

use foldhash::HashMap;
use yagpcc_model::{Merge, Metric, MetricSet, Quality, StatementStatus, Timestamp};

use super::{
    connection::Reader,
    coverage::Coverage,
    entries::WantedSums,
    filter::Filter,
    grouper::{GroupKey, GroupName, Grouper},
};
use crate::{
    error::Result,
    labels::Dimension,
    rollup::totals::{Outcome, Sum},
};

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
    /// The merged figure of each metric, in the metric's own unit. Unless a metric is one of the common
    /// ones, it is left out if none of the statements had it measured.
    pub figures: Vec<(Metric, f64)>,
    /// The marks of those metrics, and whether a batch, or a statement whose outcome is not known, is among the statements. It has no level.
    pub quality: Quality,
}

/// The common metrics, and then one more, which may be one of them again.
#[derive(Clone, Copy)]
pub(super) struct Figures([Metric; Metric::COMMON.len() + 1]);

impl Figures {
    const LAST: usize = Metric::COMMON.len();

    pub fn with(metric: Metric) -> Self {
        Self(std::array::from_fn(|index| Metric::COMMON.get(index).map_or(metric, |common| common.1)))
    }

    pub const fn set(self) -> MetricSet {
        MetricSet::of(&self.0)
    }
}

/// The totals of one group or one step, as they are added up. Their figures are real numbers, which cannot overflow.
#[derive(Clone, Default)]
pub(super) struct Accumulator {
    calls: u64,
    failures: u64,
    lacks_outcomes: bool,
    figures: [f64; Figures::LAST + 1],
    /// The calls in which the last metric was measured.
    measured_calls: u64,
    quality: Option<Quality>,
}

impl Accumulator {
    pub fn add(&mut self, metrics: Figures, outcome: Outcome, sum: &Sum) {
        self.calls = self.calls.saturating_add(sum.calls);
        if outcome.status != StatementStatus::Done {
            self.failures = self.failures.saturating_add(sum.calls);
        }
        self.lacks_outcomes |= outcome.quality.outcome_missing;
        let missing = outcome.quality.missing;
        for (figure, metric) in
            self.figures.iter_mut().zip(metrics.0).filter(|(_, metric)| !missing.contains(*metric))
        {
            let more = sum.metrics[metric] as f64;
            *figure = match metric.merge() {
                Merge::Sum => *figure + more,
                Merge::Min if *figure > 0.0 && more > 0.0 => figure.min(more),
                Merge::Max | Merge::Min => figure.max(more),
            };
        }
        if !missing.contains(metrics.0[Figures::LAST]) {
            self.measured_calls = self.measured_calls.saturating_add(sum.calls);
        }
        self.quality.get_or_insert(outcome.quality).merge(&outcome.quality);
    }

    /// The marks of some metrics. With `is_doubtful`, a part of the group may have been folded in with others.
    fn quality(&self, metrics: MetricSet, is_doubtful: bool) -> Quality {
        let quality = self.quality.unwrap_or_default();
        let measured = metrics.without(quality.missing);
        Quality {
            missing: quality.missing.within(metrics),
            sampled: quality.sampled.within(measured),
            partial: if is_doubtful { measured } else { quality.partial.within(measured) },
            batch: quality.batch,
            outcome_missing: self.lacks_outcomes,
            ..Quality::default()
        }
    }

    /// The last metric's figure, if it was measured.
    fn last_figure(&self, metrics: Figures) -> Option<f64> {
        let is_missing =
            self.quality.is_some_and(|quality| quality.missing.contains(metrics.0[Figures::LAST]));
        (!is_missing).then_some(self.figures[Figures::LAST])
    }

    pub fn totals(&self, metrics: Figures, is_doubtful: bool) -> Totals {
        let mut figures: Vec<_> = metrics.0.into_iter().zip(self.figures).take(Figures::LAST).collect();
        let last = metrics.0[Figures::LAST];
        if !metrics.0[..Figures::LAST].contains(&last) {
            figures.extend(self.last_figure(metrics).map(|figure| (last, figure)));
        }
        Totals {
            calls: self.calls,
            failures: self.failures,
            figures,
            quality: self.quality(metrics.set(), is_doubtful),
        }
    }
}

/// The statements of one shape or label, or of a pair of those.
#[derive(Clone, Debug)]
pub struct Group {
    pub name: GroupName,
    pub totals: Totals,
}

/// A [`Group`] that costs more per call than in an earlier period.
#[derive(Clone, Debug)]
pub struct Regression {
    pub name: GroupName,
    /// The calls in the earlier period and in the later one.
    pub calls: [u64; 2],
    /// The cost per call in the earlier period and in the later one.
    pub per_call: [f64; 2],
    /// The rise in cost. For a metric that adds up, it is multiplied by the later period's calls.
    pub extra: f64,
    /// The marks of the metric and of the elapsed time, in the earlier period and in the later one.
    pub quality: [Quality; 2],
}

#[derive(Clone, Debug, Default)]
pub struct Comparison {
    pub regressions: Vec<Regression>,
    /// How many groups each period has, the earlier one first.
    pub groups: [usize; 2],
    /// How many groups had the metric measured in both.
    pub compared: usize,
    /// What is lacking of the earlier period.
    pub coverage_before: Coverage,
}

/// The groups of one period, each with whether it may be too low.
type Accumulators = HashMap<GroupKey, (Accumulator, bool)>;

impl Reader {
    fn sum_groups(
        &mut self,
        filter: &Filter,
        by: &[Dimension],
        grouper: &mut Grouper,
        metrics: Figures,
    ) -> Result<Accumulators> {
        let scan = self.prepare::<Sum>(filter, by)?;
        let mut sums = Accumulators::default();
        let wanted = WantedSums { metrics: metrics.set(), durations: false };
        let doubts = self.scan::<Sum>(&scan, wanted, &mut |entry| {
            let (group, _) = sums.entry(grouper.key(entry.shape, entry.labels)).or_default();
            group.add(metrics, entry.facet, entry.measure);
        })?;
        for (&key, (_, is_doubtful)) in &mut sums {
            *is_doubtful = doubts.covers(grouper.shape(key));
        }
        Ok(sums)
    }

    /// Lists the groups that rank highest, with the common metrics and the one that they are ranked by.
    pub fn groups(
        &mut self,
        filter: &Filter,
        by: &[Dimension],
        ranking: Ranking,
        limit: usize,
    ) -> Result<Vec<Group>> {
        let metrics =
            Figures::with(if let Ranking::Metric(metric) = ranking { metric } else { Metric::Elapsed });
        let mut grouper = Grouper::new(by);
        let mut ranked: Vec<_> = self.sum_groups(filter, by, &mut grouper, metrics)?.into_iter().collect();
        grouper.rank(&mut ranked, limit, |(group, _)| match ranking {
            Ranking::Calls => group.calls as f64,
            Ranking::Failures => group.failures as f64,
            Ranking::Metric(_) => group.last_figure(metrics).unwrap_or(-1.0),
        });
        let (keys, sums): (Vec<_>, Vec<_>) = ranked.into_iter().unzip();
        let groups = grouper.names(self, &keys)?.into_iter().zip(sums);
        Ok(groups
            .map(|(name, (group, is_doubtful))| Group { name, totals: group.totals(metrics, is_doubtful) })
            .collect())
    }

    /// Lists the groups whose cost per call has risen since the period `before`, the largest extra cost first.
    pub fn compare(
        &mut self,
        filter: &Filter,
        before: Range<Timestamp>,
        by: &[Dimension],
        metric: Metric,
        limit: usize,
    ) -> Result<Comparison> {
        let metrics = Figures::with(metric);
        let mut grouper = Grouper::new(by);
        let earlier =
            self.sum_groups(&Filter { period: before, ..filter.clone() }, by, &mut grouper, metrics)?;
        let coverage_before = self.take_coverage();
        let later = self.sum_groups(filter, by, &mut grouper, metrics)?;

        // A highest or lowest figure is compared as it is.
        let weight = |group: &Accumulator| {
            if metric.merge() == Merge::Sum { group.measured_calls as f64 } else { 1.0 }
        };
        let per_call = |group: &Accumulator| {
            Some(group.last_figure(metrics)? / weight(group)).filter(|cost| cost.is_finite())
        };
        // The marks of the elapsed time tell whether the calls are estimates.
        let marked = MetricSet::of(&[Metric::Elapsed, metric]);
        // The other queries of two periods need not be the same ones.
        let comparable = later.iter().filter(|(key, _)| grouper.shape(**key) != Some(0));
        let changes = comparable.filter_map(|(&key, after)| {
            let sides = [earlier.get(&key)?, after];
            let per_call = [per_call(&sides[0].0)?, per_call(&sides[1].0)?];
            let regression = Regression {
                name: GroupName::default(),
                calls: sides.map(|(group, _)| group.calls),
                per_call,
                extra: (per_call[1] - per_call[0]) * weight(&after.0),
                quality: sides.map(|(group, is_doubtful)| group.quality(marked, *is_doubtful)),
            };
            Some((key, regression))
        });
        let mut ranked: Vec<_> = changes.collect();
        let compared = ranked.len();
        ranked.retain(|(_, regression)| regression.per_call[1] > regression.per_call[0]);
        grouper.rank(&mut ranked, limit, |regression| regression.extra);

        let (keys, regressions): (Vec<_>, Vec<_>) = ranked.into_iter().unzip();
        let named = grouper.names(self, &keys)?.into_iter().zip(regressions);
        Ok(Comparison {
            regressions: named.map(|(name, regression)| Regression { name, ..regression }).collect(),
            groups: [earlier.len(), later.len()],
            compared,
            coverage_before,
        })
    }
}
