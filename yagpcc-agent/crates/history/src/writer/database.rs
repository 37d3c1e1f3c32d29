//! The writer's database: a backend, with the sums that must follow its rows.

use std::time::{Duration, Instant};

use yagpcc_model::{Moment, Timestamp};

use super::side_tables::SideTables;
use crate::{
    backend::{Extent, TrimOutcome, WritableBackend},
    batch::Batch,
    error::Result,
    events::Event,
    horizons::Horizons,
    migrations::reshape,
    rollup::{
        blocks::Span,
        costliest,
        roller::{self, ThinnedRows},
    },
    settings::HistorySettings,
};

/// How long one call rolls up, or goes on to further rounds of deleting. The records that wait are written in between.
const MAX_WORK_TIME: Duration = Duration::from_millis(400);

pub struct Database {
    pub backend: Box<dyn WritableBackend>,
    settings: HistorySettings,
    side_tables: SideTables,
    thinned_rows: ThinnedRows,
    /// The last target that everything has been rolled up to.
    caught_up_to: Option<Timestamp>,
}

impl Database {
    pub fn new(backend: Box<dyn WritableBackend>, settings: &HistorySettings) -> Self {
        Self {
            backend,
            settings: settings.clone(),
            side_tables: SideTables::default(),
            thinned_rows: ThinnedRows::default(),
            caught_up_to: None,
        }
    }

    /// They are read each time, since a write whose outcome is unknown may have changed them.
    fn horizons(&mut self) -> Result<Horizons> {
        Horizons::read(&mut *self.backend)
    }

    /// Stores all of a batch, or none of it.
    pub fn write(&mut self, batch: &Batch) -> Result<()> {
        let horizons = self.horizons()?;
        let changes = self.thinned_rows.amend(&mut *self.backend, &horizons, batch)?;
        self.backend.write(batch, &changes)
    }

    pub fn write_moments(&mut self, moments: &[Moment]) -> Result<()> {
        let changes = roller::store_moments(&mut *self.backend, moments)?;
        self.backend.write(&Batch::default(), &changes)
    }

    pub fn write_events(&mut self, events: &[Event]) -> Result<()> {
        self.backend.write(&Batch::default(), &Event::changes(events))
    }

    /// Rolls up what has settled, for a short while. Returns whether that is all done.
    pub fn roll_up(&mut self, now: Timestamp) -> Result<bool> {
        let target = roller::usual_target(now);
        if self.caught_up_to == Some(target) {
            return Ok(true);
        }
        let is_done = self.roll_up_to(target, Instant::now())?;
        if is_done {
            self.caught_up_to = Some(target);
            self.side_tables.forget_sizes();
        }
        Ok(is_done)
    }

    fn roll_up_to(&mut self, target: Timestamp, began: Instant) -> Result<bool> {
        if self.backend.is_upgrading() {
            return Ok(false);
        }
        if self.horizons()?.reshaped_through.is_some() && !reshape::advance(&mut *self.backend)? {
            return Ok(false);
        }
        loop {
            let horizons = self.horizons()?;
            if roller::step(&mut *self.backend, &horizons, target)? {
                return Ok(true);
            }
            if began.elapsed() >= MAX_WORK_TIME {
                return Ok(false);
            }
        }
    }

    /// Takes a step towards letting the rows before `needed` be deleted. Returns false if none can be taken now.
    fn prepare_deletion(&mut self, needed: Timestamp, now: Timestamp, began: Instant) -> Result<bool> {
        let mut horizons = self.horizons()?;
        if horizons.rolled_until < needed {
            // An hour's costliest are best chosen from all of it.
            let target = Span::Hour.ceil(needed).min(now);
            if !self.roll_up_to(target, began)? {
                return Ok(false);
            }
            horizons = self.horizons()?;
            if horizons.rolled_until < target {
                self.backend.apply(&[horizons.roll_to(target)])?;
                horizons = self.horizons()?;
            }
        }
        if horizons.chosen_until >= horizons.rolled_until {
            return Ok(false);
        }
        costliest::step(&mut *self.backend, &horizons, &self.settings)?;
        Ok(true)
    }

    /// Deletes some of what is too old or too much, and says what is left.
    pub fn trim(&mut self, now: Timestamp) -> Result<Extent> {
        let began = Instant::now();
        loop {
            let horizons = self.horizons()?;
            let limits = self.side_tables.limits(&mut *self.backend, horizons.chosen_until)?;
            self.thinned_rows.remember(&mut *self.backend, horizons.chosen_until, now)?;
            let mut extent = self.backend.trim(now, limits)?;
            let can_go_on = match extent.outcome {
                TrimOutcome::Done | TrimOutcome::Unfinished => false,
                TrimOutcome::AwaitsRollup(needed) => {
                    self.side_tables.forget_sizes();
                    self.prepare_deletion(needed, now, began)?
                }
                TrimOutcome::AwaitsSideTables => {
                    match self.side_tables.shrink(&mut *self.backend, &horizons, now)? {
                        Some(needed) => self.prepare_deletion(needed, now, began)?,
                        None => true,
                    }
                }
            };
            if !can_go_on || began.elapsed() >= MAX_WORK_TIME {
                SideTables::expire(&mut *self.backend, &horizons, extent.cutoff)?;
                if extent.outcome != TrimOutcome::Done {
                    extent.outcome = TrimOutcome::Unfinished;
                }
                return Ok(extent);
            }
        }
    }
}
