//! Narrows a ranking of statements down to the times at which its rows can have ended.
//!
//! Each five minutes have a list of their highest figures. A row that is not in a list is no higher than that
//! list's last, so most spans need not be read at all.

use std::ops::Range;

use yagpcc_model::{Metric, Timestamp};

use super::connection::Reader;
use crate::{
    error::Result,
    rollup::{
        blocks::{self, LEADERS, Span},
        leaders::{Class, Leader, Leaders, PER_LIST},
    },
};

/// A period, and a figure and a time that no row which ended in it is ahead of.
#[derive(Clone, Debug)]
pub struct BoundedPeriod {
    pub bound: Leader,
    pub period: Range<Timestamp>,
}

impl BoundedPeriod {
    pub const fn is_one_instant(&self) -> bool {
        self.period.end.0 - self.period.start.0 <= 1000
    }
}

impl Reader {
    /// Covers a period with bounded ones, the lowest bound first. A row may be in several.
    pub(super) fn bounded_periods(
        &mut self,
        whole: &Range<Timestamp>,
        metric: Metric,
    ) -> Result<Vec<BoundedPeriod>> {
        let rolled_until = self.horizons.rolled_until;
        let listed = self.horizons.minutes_since.min(rolled_until)..rolled_until;
        let unbounded = Leader { figure: u64::MAX, ended: Timestamp(i64::MAX) };
        let mut all = vec![
            BoundedPeriod { bound: unbounded, period: whole.start..listed.start },
            BoundedPeriod { bound: unbounded, period: listed.end..whole.end },
        ];
        let starts = Span::FiveMinutes.floor(whole.start).max(listed.start)..whole.end.min(listed.end);
        blocks::read(&mut *self.backend, LEADERS, &starts, |row| {
            let leaders = Leaders::decode(&row.data, row.began, Some(metric));
            let period = row.began..row.ended.min(rolled_until);
            let mut rest = Leader { figure: 0, ended: period.end };
            for list in [Class::Single, Class::Other].map(|class| leaders.list(class, metric)) {
                all.extend(list.iter().map(|&bound| BoundedPeriod {
                    bound,
                    period: bound.ended..bound.ended.plus_nanos(1000),
                }));
                rest = list.get(PER_LIST - 1).map_or(rest, |&last| last.max(rest));
            }
            all.push(BoundedPeriod { bound: rest, period });
        })?;

        for bounded in &mut all {
            bounded.period = bounded.period.start.max(whole.start)..bounded.period.end.min(whole.end);
        }
        all.retain(|bounded| !bounded.period.is_empty());
        // At the same bound, the row itself comes before the rest of its span.
        all.sort_by_key(|bounded| (bounded.bound, bounded.is_one_instant()));
        Ok(all)
    }
}
