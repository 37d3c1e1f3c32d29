//! Keeps `rollups` and `shapes` within the retention, and within their shares of the size limit.

use yagpcc_model::Timestamp;

use super::{
    blocks::{self, Block, Layer, NEW_MOMENTS, Span},
    cube::{Cube, Losses, Measure},
    load::SampledTime,
    plan_runs::PlanRuns,
    templates,
    totals::Sum,
};
use crate::{
    backend::{Backend, WritableBackend, collect, select_time},
    error::Result,
    horizons::Horizons,
    sql::Sql,
    tier::RollupTier,
};

/// The bytes that each tier takes, in the order of [`RollupTier::ALL`].
pub fn sizes(backend: &mut dyn Backend) -> Result<[u64; RollupTier::ALL.len()]> {
    let mut sizes = [0; RollupTier::ALL.len()];
    for table in ["rollups", "shapes"] {
        let select =
            Sql::plain(format!("select tier, cast(sum(bytes) as bigint) from {table} group by tier"));
        for (tier, bytes) in collect(backend, &select, |mut row| (row.read::<usize>(), row.read::<u64>()))? {
            sizes[tier.min(RollupTier::Lasting as usize)] += bytes;
        }
    }
    Ok(sizes)
}

/// The statements that delete the blocks of these tiers that end by a time, and the templates that only they need.
fn delete_through(tiers: &[RollupTier], time: Timestamp) -> Vec<Sql> {
    let mut changes = Vec::new();
    for tier in tiers.iter().map(|tier| tier.number()) {
        for (table, column) in [("rollups", "ended"), ("shapes", "needed_until")] {
            changes.push(Sql::build(|sql| {
                format!("delete from {table} where tier = {tier} and {column} <= {}", sql.bind(time))
            }));
        }
    }
    changes
}

/// The statements that apply the retention.
pub fn expire(cutoff: Timestamp) -> Vec<Sql> {
    let mut changes = delete_through(&RollupTier::ALL, cutoff);
    changes.push(Horizons::advance("retained_since", cutoff));
    changes
}

/// The end of the oldest hour that has blocks or templates of a tier, which is as far as that tier can shrink next.
pub fn next_end(backend: &mut dyn Backend, tier: RollupTier) -> Result<Option<Timestamp>> {
    let tier = tier.number();
    let mut ends = Vec::new();
    for select in [
        format!(
            "select ended from rollups where tier = {tier} and kind <> '{NEW_MOMENTS}' order by ended limit 1"
        ),
        format!("select min(needed_until) from shapes where tier = {tier}"),
    ] {
        ends.extend(select_time(backend, &Sql::plain(select))?);
    }
    Ok(ends.into_iter().min().map(|end| Span::Hour.ceil(end)))
}

/// The statements that leave only the costliest shapes in the sums of the hours before a time.
fn abridge<M: Measure>(
    backend: &mut dyn Backend,
    horizons: &Horizons,
    before: Timestamp,
) -> Result<Vec<Sql>> {
    let layer = Layer { span: Span::Hour, has_shapes: true };
    let kind = layer.kind::<M>();
    let tier = RollupTier::Lasting;
    let mut changes = Vec::new();
    blocks::read(backend, &kind, &(horizons.hours_since..before), |row| {
        let mut cube = Cube::<M>::decode(&row.data, Losses(row.losses));
        cube.fold(layer.max_entries(tier));
        changes.extend(templates::keep(cube.templates(), tier, row.ended));
        let (losses, records) = (cube.losses, row.records);
        changes.extend(
            Block { kind: &kind, period: row.began..row.ended, tier, losses, records, data: cube.encode() }
                .replace(),
        );
    })?;
    Ok(changes)
}

/// Deletes a tier and the lower ones up to the end of an hour.
pub fn shrink(
    backend: &mut dyn WritableBackend,
    horizons: &Horizons,
    tier: RollupTier,
    end: Timestamp,
) -> Result<()> {
    let mut changes = Vec::new();
    if tier == RollupTier::Hours {
        changes.extend(abridge::<Sum>(backend, horizons, end)?);
        changes.extend(abridge::<SampledTime>(backend, horizons, end)?);
        changes.extend(abridge::<PlanRuns>(backend, horizons, end)?);
    }
    let tiers = &RollupTier::ALL[..=tier as usize];
    changes.extend(delete_through(tiers, end));
    let columns = ["minutes_since", "hours_since", "lasting_since"];
    changes.extend(tiers.iter().map(|&tier| Horizons::advance(columns[tier as usize], end)));
    backend.apply(&changes)
}
