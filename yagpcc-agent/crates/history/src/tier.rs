//! Which rows give way first when history reaches its size limit.

use yagpcc_model::{Metric, QueryRecord, SLOW_NANOS, StatementStatus};

/// How valuable a row of `statements` is. The numbers are stored.
///
/// Deleting a tier's rows up to some time also deletes the lower tiers' rows up to that time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// Buckets, quick statements and snapshots of sessions.
    #[default]
    Brief = 0,
    /// Slow statements that failed or were cancelled.
    SlowFailure = 1,
    /// Slow statements that succeeded.
    Slow = 2,
    /// The statements that were chosen as their hour's costliest, when the others began to go.
    Costliest = 3,
}

impl Tier {
    pub const ALL: [Self; 4] = [Self::Brief, Self::SlowFailure, Self::Slow, Self::Costliest];

    pub fn of(record: &QueryRecord) -> Self {
        match record {
            QueryRecord::Precise(statement)
                if record.is_slow() && statement.status == StatementStatus::Done =>
            {
                Self::Slow
            }
            QueryRecord::Precise(_) if record.is_slow() => Self::SlowFailure,
            _ => Self::Brief,
        }
    }

    /// An SQL expression that gives what [`Self::of`] does, for a row of `statements`.
    pub fn of_new_row() -> String {
        let elapsed = Metric::Elapsed.column();
        format!(
            "case when histogram is not null or {elapsed} < {SLOW_NANOS} then 0 when status = 'done' then 2 else 1 end"
        )
    }

    /// An SQL expression for the tier of a row of `statements`.
    pub fn expression() -> String {
        format!("case when is_costliest = 1 then 3 else {} end", Self::of_new_row())
    }

    /// The number that stands for it in the tables.
    pub const fn number(self) -> i64 {
        self as i64
    }

    /// The tier that a stored number stands for. An unknown number counts as the most valuable.
    pub fn from_number(number: i64) -> Self {
        Self::ALL.into_iter().find(|tier| tier.number() == number).unwrap_or(Self::Costliest)
    }

    /// This tier and those below it.
    pub fn and_lower(self) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(move |&tier| tier <= self)
    }

    /// Its part of a full history, against the parts of the other tiers and tables.
    const fn share(self) -> u64 {
        match self {
            Self::Brief | Self::SlowFailure => 2,
            Self::Slow => 8,
            Self::Costliest => 4,
        }
    }
}

/// How long a row of `rollups` lasts. The numbers are stored, and the lower tiers go with a higher one, as with [`Tier`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RollupTier {
    /// Each second's samples, and each shape's sums for five minutes.
    Minutes = 0,
    /// Each shape's sums for an hour, and the owners' for five minutes.
    Hours = 1,
    /// The sums of an hour's costliest shapes, and of its owners.
    Lasting = 2,
}

impl RollupTier {
    pub const ALL: [Self; 3] = [Self::Minutes, Self::Hours, Self::Lasting];

    pub const fn number(self) -> i64 {
        self as i64
    }

    /// Its part of a full history, as [`Tier::share`] is.
    pub const fn share(self) -> u64 {
        match self {
            Self::Minutes => 2,
            Self::Hours => 3,
            Self::Lasting => 4,
        }
    }
}

/// Roughly how many bytes each tier takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct TierSizes([u64; Tier::ALL.len()]);

impl TierSizes {
    pub const fn bytes(&self, tier: Tier) -> u64 {
        self.0[tier as usize]
    }

    pub const fn add(&mut self, tier: Tier, bytes: u64) {
        self.0[tier as usize] = self.bytes(tier).saturating_add(bytes);
    }

    /// A tier's size for each of its shares. Whatever has the most gives way first.
    pub const fn pressure(&self, tier: Tier) -> u64 {
        self.bytes(tier) / tier.share()
    }

    /// The tier whose oldest rows go next. A flood thus pushes out its own tier, and no higher one.
    pub fn next_to_trim(&self) -> Tier {
        Tier::ALL.into_iter().max_by_key(|&tier| self.pressure(tier)).unwrap_or(Tier::Slow)
    }
}
