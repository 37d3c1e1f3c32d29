//! Which rows give way first when history reaches its size limit.

use yagpcc_model::{Metric, QueryRecord, SLOW_NANOS, StatementStatus};

/// How valuable a row is. The numbers are stored.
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
}

impl Tier {
    pub const ALL: [Self; 3] = [Self::Brief, Self::SlowFailure, Self::Slow];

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
    pub fn expression() -> String {
        let elapsed = Metric::Elapsed.column();
        format!(
            "case when histogram is not null or {elapsed} < {SLOW_NANOS} then 0 when status = 'done' then 2 else 1 end"
        )
    }

    /// The number that stands for it in the tables.
    pub const fn number(self) -> i64 {
        self as i64
    }

    /// The tier that a stored number stands for. An unknown number counts as the most valuable.
    pub fn from_number(number: i64) -> Self {
        Self::ALL.into_iter().find(|tier| tier.number() == number).unwrap_or(Self::Slow)
    }

    /// This tier and those below it.
    pub fn and_lower(self) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(move |&tier| tier <= self)
    }
}

/// How many times the room of each other tier slow statements take before they give way. Without
/// such a point, old slow statements would leave no room for today's totals.
const SLOW_ADVANTAGE: u64 = 4;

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

    /// The tier whose oldest rows go next. A flood thus pushes out its own tier, and no higher one.
    pub fn next_to_trim(&self) -> Tier {
        let weight = |tier: &Tier| match tier {
            Tier::Slow => self.bytes(*tier),
            _ => self.bytes(*tier).saturating_mul(SLOW_ADVANTAGE),
        };
        Tier::ALL.into_iter().max_by_key(weight).unwrap_or(Tier::Slow)
    }
}
