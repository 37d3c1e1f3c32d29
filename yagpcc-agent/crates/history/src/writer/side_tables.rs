//! Measures and trims the side tables, which are `rollups`, `shapes` and those of events.

use std::time::{Duration, Instant};

use yagpcc_model::Timestamp;

use super::rejected::delete_rejected_before;
use crate::{
    backend::{Backend, TrimLimits, WritableBackend, select_time},
    error::Result,
    events::{EVENT_TABLES, EventTable},
    horizons::Horizons,
    rollup,
    sql::Sql,
    tier::RollupTier,
};

/// Measuring is a scan, and the tables grow slowly.
const MEASURE_EVERY: Duration = Duration::from_mins(1);

/// Something that has a share of the size limit.
#[derive(Clone, Copy)]
enum Part {
    Rollups(RollupTier),
    Events(&'static EventTable),
}

struct MeasuredPart {
    part: Part,
    bytes: u64,
    /// Whether it has nothing that can go now.
    is_spent: bool,
}

impl MeasuredPart {
    const fn pressure(&self) -> u64 {
        match self.part {
            _ if self.is_spent => 0,
            Part::Rollups(tier) => self.bytes / tier.share(),
            Part::Events(table) => 2 * self.bytes / table.half_shares,
        }
    }
}

#[derive(Default)]
pub struct SideTables {
    parts: Vec<MeasuredPart>,
    measured_at: Option<Instant>,
}

impl SideTables {
    pub const fn forget_sizes(&mut self) {
        self.measured_at = None;
    }

    fn measure(&mut self, backend: &mut dyn Backend) -> Result<()> {
        let mut sizes: Vec<_> =
            RollupTier::ALL.map(Part::Rollups).into_iter().zip(rollup::trim::sizes(backend)?).collect();
        for table in EVENT_TABLES {
            sizes.push((Part::Events(table), table.size(backend)?));
        }
        self.parts =
            sizes.into_iter().map(|(part, bytes)| MeasuredPart { part, bytes, is_spent: false }).collect();
        self.measured_at = Some(Instant::now());
        Ok(())
    }

    pub fn limits(&mut self, backend: &mut dyn Backend, deletable_before: Timestamp) -> Result<TrimLimits> {
        if self.measured_at.is_none_or(|measured_at| measured_at.elapsed() >= MEASURE_EVERY) {
            self.measure(backend)?;
        }
        Ok(TrimLimits {
            deletable_before,
            side_bytes: self.parts.iter().map(|part| part.bytes).sum(),
            side_pressure: self.parts.iter().map(MeasuredPart::pressure).max().unwrap_or(0),
        })
    }

    /// Deletes the oldest of the part that takes the most for its share. If the costliest statements must first be
    /// chosen, it returns up to when.
    pub fn shrink(
        &mut self,
        backend: &mut dyn WritableBackend,
        horizons: &Horizons,
        now: Timestamp,
    ) -> Result<Option<Timestamp>> {
        let Some(largest) = self.parts.iter_mut().max_by_key(|part| part.pressure()) else { return Ok(None) };
        match largest.part {
            Part::Events(table) => table.shrink(backend)?,
            Part::Rollups(tier) => {
                // The present hour keeps its totals, however little room there is.
                let can_go = |end: &Timestamp| tier != RollupTier::Lasting || *end <= now;
                let Some(end) = rollup::trim::next_end(backend, tier)?.filter(can_go) else {
                    largest.is_spent = true;
                    return Ok(None);
                };
                // The hour's leaders go too.
                let needed = end.min(horizons.rolled_until);
                if horizons.chosen_until < needed {
                    return Ok(Some(needed));
                }
                rollup::trim::shrink(backend, horizons, tier, end)?;
            }
        }
        self.forget_sizes();
        Ok(None)
    }

    /// Applies the retention, if it has anything to delete.
    pub fn expire(backend: &mut dyn WritableBackend, horizons: &Horizons, cutoff: Timestamp) -> Result<()> {
        delete_rejected_before(backend, cutoff)?;
        let mut changes = Vec::new();
        if horizons.rolled_until != Timestamp(0)
            && horizons.began < cutoff
            && horizons.retained_since < cutoff
        {
            changes = rollup::trim::expire(cutoff);
        }
        for table in EVENT_TABLES {
            let oldest = Sql::plain(format!("select min({}) from {}", table.time_column, table.table.name));
            if select_time(backend, &oldest)?.is_some_and(|oldest| oldest < cutoff) {
                changes.push(table.delete_before("true", cutoff));
            }
        }
        if changes.is_empty() { Ok(()) } else { backend.apply(&changes) }
    }
}
