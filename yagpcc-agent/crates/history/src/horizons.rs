//! The table `horizons`, whose one row says how far each kind of record reaches back.

use yagpcc_model::Timestamp;

use crate::{
    backend::Backend,
    error::Result,
    sql::{Dialect, Sql, comma_list},
    tables::{Table, columns, columns_of},
    tier::{RollupTier, Tier},
};

static HORIZONS: Table = Table::new("horizons", &[], columns_of::<Horizons>);

columns! {
    /// A time here is 0 until it has a meaning.
    #[derive(Clone, Copy, Debug, Default)]
    pub struct Horizons {
        /// The time of the first thing that was rolled up.
        began: Timestamp,
        /// Every row of `statements` before this is in the sums in `rollups`, and no later one is.
        rolled_until: Timestamp,
        /// The costliest statements before this have been chosen, so the others may be deleted.
        chosen_until: Timestamp,
        /// Before this, an earlier version deleted rows that it had no sums of.
        complete_since: Timestamp,
        /// Before this, the size limit has deleted buckets and quick statements.
        detail_since: Timestamp,
        /// Before this, it has deleted the slow statements too, but for the costliest.
        slow_since: Timestamp,
        /// Before each of these three, it has deleted that tier of `rollups`.
        minutes_since: Timestamp,
        hours_since: Timestamp,
        lasting_since: Timestamp,
        /// The retention has deleted what was before this.
        retained_since: Timestamp,
        /// How far the renaming of an earlier version's shapes has got. It is null once that is done.
        reshaped_through: Option<i64>,
    }
}

impl Horizons {
    pub fn read(backend: &mut dyn Backend) -> Result<Self> {
        let mut horizons = Self::default();
        let select = Sql::plain(format!("select {} from horizons", HORIZONS.column_list()));
        backend.query(&select, &mut |mut row| horizons = row.read())?;
        Ok(horizons)
    }

    /// The statements that make the table in a new database.
    pub fn create(dialect: Dialect) -> String {
        let never = if dialect == Dialect::Sqlite { "0" } else { "'epoch'" };
        let times: Vec<_> = HORIZONS.column_names().filter(|&name| name != "reshaped_through").collect();
        format!(
            "create table horizons ({}, check (rolled_until is not null)) {}; insert into horizons ({}) values ({});",
            HORIZONS.declarations(dialect),
            dialect.any_distribution(),
            times.join(", "),
            comma_list(times.iter().map(|_| never)),
        )
    }

    /// The time of the oldest thing that is kept, once anything has been rolled up.
    pub fn oldest(&self) -> Option<Timestamp> {
        (self.rolled_until != Timestamp(0))
            .then(|| self.began.max(self.retained_since).max(self.lasting_since))
    }

    /// The time from which a tier of `rollups` is kept.
    pub const fn kept_since(&self, tier: RollupTier) -> Timestamp {
        match tier {
            RollupTier::Minutes => self.minutes_since,
            RollupTier::Hours => self.hours_since,
            RollupTier::Lasting => self.lasting_since,
        }
    }

    /// The statement that moves a horizon forward, unless it is there already.
    pub fn advance(column: &str, time: Timestamp) -> Sql {
        Sql::build(|sql| format!("update horizons set {column} = {0} where {column} < {0}", sql.bind(time)))
    }

    /// The statements which note that the rows of this tier and the lower ones have gone before a time.
    pub fn note_thinning(tier: Tier, before: Timestamp) -> Vec<Sql> {
        let mut changes = vec![Self::advance("detail_since", before)];
        if tier >= Tier::Slow {
            changes.push(Self::advance("slow_since", before));
        }
        changes
    }

    /// The statement that moves `rolled_until`. It fails if another agent has moved that since this was read.
    pub fn roll_to(&self, time: Timestamp) -> Sql {
        Sql::build(|sql| {
            format!(
                "update horizons set rolled_until = case when rolled_until = {} then {} end",
                sql.bind(self.rolled_until),
                sql.bind(time)
            )
        })
    }
}
