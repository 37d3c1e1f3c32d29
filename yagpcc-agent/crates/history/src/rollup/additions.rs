//! Gathers rows and moments, and makes the statements that bring them into their blocks.

use std::{collections::BTreeMap, ops::Range};

use foldhash::HashSet;
use yagpcc_model::Timestamp;

use super::{
    blocks::{self, Block, LEADERS, Layer, Span},
    cube::{Cube, Losses, Measure},
    leaders::Leaders,
    load::SampledTime,
    moments::StoredMoment,
    plan_runs::{PlanFacet, PlanRuns},
    templates,
    totals::{Outcome, Sum},
};
use crate::{
    backend::Backend,
    error::Result,
    horizons::Horizons,
    labels::{Labels, tags_from_json, tags_to_json},
    sql::Sql,
    tables::StatementRow,
    tier::RollupTier,
};

/// Whether a row is coming into the sums, or going out of them because another replaces it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
}

#[derive(Default)]
struct CubeChange<M: Measure> {
    added: Cube<M>,
    removed: Cube<M>,
}

/// One measure's changes, by the starts of their five minutes.
#[derive(Default)]
struct CubeChanges<M: Measure>(BTreeMap<Timestamp, CubeChange<M>>);

/// Where the statements that store the changes are gathered.
struct Plan<'a> {
    backend: &'a mut dyn Backend,
    horizons: &'a Horizons,
    changes: Vec<Sql>,
    /// The templates that are needed, by the tier and the end of the hour that need them.
    templates: BTreeMap<(RollupTier, Timestamp), HashSet<u64>>,
}

impl Plan<'_> {
    /// Gives `read` the block of this kind and period, if there is one.
    fn stored<T: Default>(
        &mut self,
        kind: &str,
        period: &Range<Timestamp>,
        read: impl Fn(&[u8], Losses) -> T,
    ) -> Result<T> {
        let mut stored = T::default();
        if period.start < self.horizons.rolled_until {
            blocks::read(self.backend, kind, period, |row| stored = read(&row.data, Losses(row.losses)))?;
        }
        Ok(stored)
    }
}

impl<M: Measure> CubeChanges<M> {
    fn cube(&mut self, time: Timestamp, direction: Direction) -> &mut Cube<M> {
        let change = self.0.entry(Span::FiveMinutes.floor(time)).or_default();
        if direction == Direction::In { &mut change.added } else { &mut change.removed }
    }

    fn store(&self, plan: &mut Plan) -> Result<()> {
        let changes: Vec<_> = self.0.iter().collect();
        for layer in Layer::all::<M>() {
            let kind = layer.kind::<M>();
            for of_block in
                changes.chunk_by(|one, other| layer.span.floor(*one.0) == layer.span.floor(*other.0))
            {
                let period = layer.span.around(*of_block[0].0);
                let Some(tier) = layer.tier(period.start, plan.horizons) else { continue };
                let mut cube = plan.stored(&kind, &period, Cube::<M>::decode)?;
                let known = cube.templates();
                for (_, change) in of_block {
                    cube.remove_all(&change.removed, layer.has_shapes);
                    cube.add_all(&change.added, layer.has_shapes);
                }
                cube.fold(layer.max_entries(tier));

                let hour_end = Span::Hour.around(period.start).end;
                plan.templates
                    .entry((tier, hour_end))
                    .or_default()
                    .extend(cube.templates().difference(&known));
                let (losses, records) = (cube.losses, cube.records());
                plan.changes.extend(
                    Block { kind: &kind, period, tier, losses, records, data: cube.encode() }.replace(),
                );
            }
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Additions {
    totals: CubeChanges<Sum>,
    plans: CubeChanges<PlanRuns>,
    load: CubeChanges<SampledTime>,
    leaders: BTreeMap<Timestamp, Leaders>,
}

impl Additions {
    pub fn add_row(&mut self, row: &StatementRow, direction: Direction) {
        let owner = crate::records::owner_of(row);
        let tags = tags_to_json(&tags_from_json(&row.tags).for_sums());
        let labels = Labels::of(&owner, &tags);
        let shape = row.query_id.cast_unsigned();
        let outcome = Outcome::of(row);
        self.totals.cube(row.ended, direction).add(shape, labels, outcome, &Sum::of(row));
        if let Some(plan_id) = row.plan_id {
            let facet = PlanFacet { plan_id: plan_id.cast_unsigned(), outcome };
            self.plans.cube(row.ended, direction).add(shape, labels, facet, &PlanRuns::of(row));
        }
        if direction == Direction::In {
            self.leaders.entry(Span::FiveMinutes.floor(row.ended)).or_default().add(row);
        }
    }

    pub fn add_moment(&mut self, moment: &StoredMoment) {
        let cube = self.load.cube(moment.time, Direction::In);
        for (shape, labels, kind, time) in moment.entries() {
            cube.add(shape, labels, kind, &time);
        }
    }

    /// Reads the blocks that change, and returns the statements that replace them.
    pub fn into_changes(self, backend: &mut dyn Backend, horizons: &Horizons) -> Result<Vec<Sql>> {
        let mut plan = Plan { backend, horizons, changes: Vec::new(), templates: BTreeMap::new() };
        self.totals.store(&mut plan)?;
        self.plans.store(&mut plan)?;
        self.load.store(&mut plan)?;
        for (began, added) in self.leaders {
            if began < horizons.minutes_since {
                continue;
            }
            let period = Span::FiveMinutes.around(began);
            let mut leaders =
                plan.stored(LEADERS, &period, |bytes, _| Leaders::decode(bytes, began, None))?;
            leaders.merge(&added);
            let data = leaders.encode(began);
            let block = Block {
                kind: LEADERS,
                period,
                tier: RollupTier::Minutes,
                losses: Losses::NONE,
                records: 0,
                data,
            };
            plan.changes.extend(block.replace());
        }

        let Plan { mut changes, templates, .. } = plan;
        // The highest tier comes first, which leaves the others nothing to update.
        for ((tier, until), ids) in templates.into_iter().rev() {
            changes.extend(templates::keep(ids, tier, until));
        }
        Ok(changes)
    }
}
