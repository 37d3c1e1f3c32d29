//! The kinds of block in `rollups`, and the SQL that reads and replaces one.

use std::{borrow::Cow, ops::Range};

use yagpcc_model::Timestamp;

use super::cube::{Losses, Measure};
use crate::{
    backend::Backend,
    error::Result,
    horizons::Horizons,
    sql::Sql,
    tables::{ROLLUPS, RollupRow},
    tier::RollupTier,
};

/// The moments that are in no sums yet. Each write adds a block.
pub const NEW_MOMENTS: &str = "new moments";
/// The moments that are in the sums, in blocks that stay within five minutes.
pub const MOMENTS: &str = "moments";
/// The leaders of five minutes.
pub const LEADERS: &str = "leaders";

/// A length of time into which the days divide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Span {
    FiveMinutes,
    Hour,
}

impl Span {
    pub const fn nanos(self) -> i64 {
        match self {
            Self::FiveMinutes => 300_000_000_000,
            Self::Hour => 3_600_000_000_000,
        }
    }

    pub const fn floor(self, time: Timestamp) -> Timestamp {
        Timestamp(time.0 - time.0.rem_euclid(self.nanos()))
    }

    pub const fn ceil(self, time: Timestamp) -> Timestamp {
        self.floor(Timestamp(time.0.saturating_add(self.nanos() - 1)))
    }

    /// The span that a time is in.
    pub const fn around(self, time: Timestamp) -> Range<Timestamp> {
        let start = self.floor(time);
        start..Timestamp(start.0.saturating_add(self.nanos()))
    }
}

/// One of the series of blocks that a measure has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layer {
    pub span: Span,
    /// Whether the sums tell shapes apart. A block that does not is much smaller, and can keep more of the labels.
    pub has_shapes: bool,
}

impl Layer {
    pub fn all<M: Measure>() -> impl Iterator<Item = Self> {
        let layers = [Span::FiveMinutes, Span::Hour]
            .map(|span| [false, true].map(|has_shapes| Self { span, has_shapes }));
        layers.into_iter().flatten().filter(|layer| layer.has_shapes || M::HAS_OWNER_BLOCKS)
    }

    /// Its blocks' `kind`, as in `totals of shapes by hour`.
    pub fn kind<M: Measure>(self) -> String {
        let of = if self.has_shapes { "shapes" } else { "owners" };
        let by = if self.span == Span::Hour { "hour" } else { "5 minutes" };
        format!("{} of {of} by {by}", M::SUBJECT)
    }

    /// The tier of its block that starts at a time, or `None` if the size limit has taken such blocks.
    pub fn tier(self, began: Timestamp, horizons: &Horizons) -> Option<RollupTier> {
        let tiers: &[_] = match (self.span, self.has_shapes) {
            (Span::FiveMinutes, true) => &[RollupTier::Minutes],
            (Span::FiveMinutes, false) => &[RollupTier::Hours],
            (Span::Hour, true) => &[RollupTier::Hours, RollupTier::Lasting],
            (Span::Hour, false) => &[RollupTier::Lasting],
        };
        tiers.iter().copied().find(|&tier| began >= horizons.kept_since(tier))
    }

    /// How many entries its block has at most in that tier.
    pub fn max_entries(self, tier: RollupTier) -> usize {
        if self.has_shapes && tier != RollupTier::Lasting { 10_000 } else { 400 }
    }
}

/// A block, as it is written.
pub struct Block<'a> {
    pub kind: &'a str,
    pub period: Range<Timestamp>,
    pub tier: RollupTier,
    pub losses: Losses,
    pub records: u64,
    pub data: Vec<u8>,
}

impl Block<'_> {
    /// The statements that store it in place of any of its kind with the same start.
    pub fn replace(self) -> [Sql; 2] {
        /// Roughly what a row takes besides its data, with its indexes.
        const ROW_BYTES: usize = 150;
        let kind = self.kind.to_owned();
        let row = RollupRow {
            kind: Cow::Owned(kind.clone()),
            began: self.period.start,
            ended: self.period.end,
            tier: self.tier.number(),
            losses: self.losses.0,
            records: self.records,
            bytes: self.data.len() + ROW_BYTES,
            data: Cow::Owned(self.data),
        };
        [
            Sql::build(|sql| {
                format!(
                    "delete from rollups where kind = {} and began = {}",
                    sql.bind(kind),
                    sql.bind(row.began)
                )
            }),
            Sql { text: ROLLUPS.insert(), parameters: ROLLUPS.values(row) },
        ]
    }
}

/// The condition that a row of `rollups` is of this kind, and starts in this period.
pub fn starting_in(sql: &mut Sql, kind: &str, period: &Range<Timestamp>) -> String {
    let kind = sql.bind(kind.to_owned());
    format!("kind = {kind} and began >= {} and began < {}", sql.bind(period.start), sql.bind(period.end))
}

/// Gives `each` the blocks of one kind that start in a period, in no order.
pub fn read(
    backend: &mut dyn Backend,
    kind: &str,
    period: &Range<Timestamp>,
    mut each: impl FnMut(RollupRow),
) -> Result<()> {
    let select = Sql::build(|sql| {
        format!("select {} from rollups where {}", ROLLUPS.column_list(), starting_in(sql, kind, period))
    });
    backend.query(&select, &mut |mut row| each(row.read()))
}
