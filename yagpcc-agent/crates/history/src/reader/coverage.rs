//! Says where an answer's period reaches past what is kept.

use std::ops::Range;

use yagpcc_model::Timestamp;

use super::connection::Reader;
use crate::{backend::select_time, error::Result, rollup::blocks::NEW_MOMENTS, sql::Sql};

/// What an answer lacks. Each time is set only if the period begins before it, and the answer suffers from that.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    /// Whether history has nothing at all.
    pub is_empty: bool,
    /// History has nothing from before this.
    pub kept_since: Option<Timestamp>,
    /// Buckets, quick statements and snapshots of sessions have gone before this.
    pub detail_since: Option<Timestamp>,
    /// Only each hour's costliest statements are left before this.
    pub slow_since: Option<Timestamp>,
    /// Each second's samples have gone before this.
    pub seconds_since: Option<Timestamp>,
    /// Some waits, transactions or logged statements have gone before this, the least important first.
    pub listed_since: Option<Timestamp>,
    /// An earlier version has deleted rows before this, so that totals are too low.
    pub complete_since: Option<Timestamp>,
    /// The period that the answer is of, if only sums of longer spans are left at the edges of the one asked about.
    pub widened_to: Option<Range<Timestamp>>,
    /// Whether some of the sums no longer tell apart all that the question does.
    pub is_abridged: bool,
}

impl Reader {
    /// Returns what the answers since the last call lack.
    pub fn take_coverage(&mut self) -> Coverage {
        std::mem::take(&mut self.coverage)
    }

    /// The time of the oldest thing that is kept.
    fn kept_since(&mut self) -> Result<Option<Timestamp>> {
        if let Some(oldest) = self.horizons.oldest() {
            return Ok(Some(oldest));
        }
        let mut times = Vec::new();
        for select in [
            "select min(ended) from statements".into(),
            format!("select min(began) from rollups where kind = '{NEW_MOMENTS}'"),
        ] {
            times.extend(select_time(&mut *self.backend, &Sql::plain(select))?);
        }
        Ok(times.into_iter().min())
    }

    /// A horizon, if the part of a period that is kept begins before it.
    pub(super) fn if_reached(&self, period: &Range<Timestamp>, horizon: Timestamp) -> Option<Timestamp> {
        Some(horizon).filter(|&horizon| self.coverage.kept_since.unwrap_or(period.start) < horizon)
    }

    /// Notes what any answer about this period lacks.
    pub(super) fn cover(&mut self, period: &Range<Timestamp>) -> Result<()> {
        let kept_since = self.kept_since()?;
        self.coverage.is_empty = kept_since.is_none();
        self.coverage.kept_since = kept_since.filter(|&kept_since| period.start < kept_since);
        Ok(())
    }

    /// Notes what a listing of the statements of this period lacks.
    pub(super) fn cover_rows(&mut self, period: &Range<Timestamp>) -> Result<()> {
        self.cover(period)?;
        self.coverage.detail_since = self.if_reached(period, self.horizons.detail_since);
        self.coverage.slow_since = self.if_reached(period, self.horizons.slow_since);
        Ok(())
    }
}
