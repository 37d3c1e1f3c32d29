//! The average number of active sessions over time, by wait, shape or label.

use std::collections::BTreeMap;

use foldhash::HashMap;
use yagpcc_model::Timestamp;

use super::{
    connection::Reader,
    filter::Filter,
    grouper::{GroupKey, GroupName, Grouper},
    steps::StepRequest,
};
use crate::{
    error::Result,
    labels::Dimension,
    rollup::load::{SampledTime, TimeKind},
};

#[derive(Clone, Debug)]
pub struct LoadGroup {
    pub name: GroupName,
    /// The time that its sessions were active in the whole period.
    pub active_millis: u64,
    /// Whether a part of it may have been folded in with others.
    pub is_partial: bool,
}

/// One step in which the agent took samples.
#[derive(Clone, Debug, Default)]
pub struct LoadPoint {
    pub start: Timestamp,
    /// The time that the samples stand for, which the active times are divided by to give averages.
    pub watched_millis: u64,
    /// Whether some samples may lack sessions.
    pub is_partial: bool,
    /// The active time of all groups, those past the limit included.
    pub active_millis: u64,
    /// The active time of each of [`Load::groups`].
    pub by_group: Vec<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Load {
    pub step_nanos: u64,
    /// The busiest first.
    pub groups: Vec<LoadGroup>,
    pub points: Vec<LoadPoint>,
}

impl Reader {
    /// Returns the load in each step, with that of the `limit` busiest groups. The caller keeps the number of steps in bounds.
    pub fn load(
        &mut self,
        filter: &Filter,
        by: &[Dimension],
        step: StepRequest,
        limit: usize,
    ) -> Result<Load> {
        let (scan, steps) = self.prepare_series::<SampledTime>(filter, by, step)?;
        let mut grouper = Grouper::new(by);
        let mut points = BTreeMap::<Timestamp, LoadPoint>::new();
        let mut cells = HashMap::<(GroupKey, Timestamp), u64>::default();
        let doubts = self.scan::<SampledTime>(&scan, (), &mut |entry| {
            let start = steps.start_of(entry.time);
            let point = points.entry(start).or_default();
            let millis = entry.measure.millis;
            if entry.facet == TimeKind::Active {
                point.active_millis += millis;
                *cells.entry((grouper.key(entry.shape, entry.labels), start)).or_default() += millis;
            } else {
                point.watched_millis += millis;
                point.is_partial |= entry.facet == TimeKind::PartlyWatched;
            }
        })?;
        if steps.nanos > step.nanos() && matches!(step, StepRequest::Given(_)) {
            self.coverage.seconds_since = self.if_reached(&filter.period, self.horizons.minutes_since);
        }

        let mut totals = HashMap::<GroupKey, u64>::default();
        for (&(key, _), millis) in &cells {
            *totals.entry(key).or_default() += millis;
        }
        let mut ranked: Vec<_> = totals.into_iter().collect();
        grouper.rank(&mut ranked, limit, |&millis| millis as f64);
        let keys: Vec<_> = ranked.iter().map(|&(key, _)| key).collect();
        let groups =
            grouper.names(self, &keys)?.into_iter().zip(ranked).map(|(name, (key, active_millis))| {
                LoadGroup { name, active_millis, is_partial: doubts.covers(grouper.shape(key)) }
            });

        let since = self.coverage.widened_to.as_ref().unwrap_or(&filter.period).start;
        let points = points.into_iter().map(|(start, point)| LoadPoint {
            start: start.max(Timestamp(since.seconds() * 1_000_000_000)),
            by_group: keys.iter().map(|&key| cells.get(&(key, start)).copied().unwrap_or(0)).collect(),
            ..point
        });
        Ok(Load { step_nanos: steps.nanos, groups: groups.collect(), points: points.collect() })
    }
}
