//! What a rule has found, and what it has done about it.

use std::sync::Arc;

use crate::{BriefSql, Owner, QueryKey, Timestamp};

/// One occasion on which a rule's conditions held. No two hits of an agent have the same time.
#[derive(Clone, Debug, Default)]
pub struct RuleHit {
    pub time: Timestamp,
    pub rule: String,
    /// The rule's action as the configuration file gives it, such as `cancel` or `move: slow`.
    pub action: String,
    pub outcome: HitOutcome,
    /// Why the action was not done, or empty.
    pub reason: String,
    /// The session's running statement, or else its last one. Its `ccnt` is 0 if none was seen.
    pub key: QueryKey,
    pub pid: i32,
    pub owner: Arc<Owner>,
    pub sql: BriefSql,
    /// A figure for each of the rule's conditions.
    pub figures: Vec<HitFigure>,
    /// The id of the profile that the rule has started, or 0.
    pub profile_id: u64,
}

/// What has become of a rule's action.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum HitOutcome {
    #[default]
    Done,
    DryRun,
    /// The rules had done as much as they may, so this one has only notified.
    Limited,
    /// A figure may be too high, so the rule has only notified.
    Withheld,
    Failed,
}

impl HitOutcome {
    pub const ALL: [Self; 5] = [Self::Done, Self::DryRun, Self::Limited, Self::Withheld, Self::Failed];

    /// The outcome's name in history, in the API, in `/metrics` and in notifications.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::DryRun => "dry_run",
            Self::Limited => "limited",
            Self::Withheld => "withheld",
            Self::Failed => "failed",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|outcome| outcome.name() == name)
    }
}

/// The figure that has met one condition. Times are in seconds, and sizes in bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct HitFigure {
    /// The condition's key in the rule.
    pub name: String,
    pub unit: FigureUnit,
    pub value: f64,
    pub threshold: f64,
    pub bound: Bound,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FigureUnit {
    Seconds,
    Bytes,
    #[default]
    Count,
    /// A share between 0 and 1.
    Ratio,
}

impl FigureUnit {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Seconds => "seconds",
            Self::Bytes => "bytes",
            Self::Count => "count",
            Self::Ratio => "ratio",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Seconds, Self::Bytes, Self::Count, Self::Ratio].into_iter().find(|unit| unit.name() == name)
    }
}

/// How a figure stands to the truth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Bound {
    #[default]
    Exact,
    /// It comes from samples, and may be a little too high or too low.
    Sampled,
    /// The true figure may be higher.
    AtLeast,
    /// The true figure may be far lower.
    AtMost,
}

impl Bound {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Sampled => "sampled",
            Self::AtLeast => "at_least",
            Self::AtMost => "at_most",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Exact, Self::Sampled, Self::AtLeast, Self::AtMost]
            .into_iter()
            .find(|bound| bound.name() == name)
    }
}

/// What a session must still be doing when a rule's action reaches it. The server itself checks each part that is set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpectedActivity {
    pub query_start: Option<Timestamp>,
    pub transaction_start: Option<Timestamp>,
    /// The `state_change` of a session that must have stayed idle.
    pub idle_since: Option<Timestamp>,
    /// Whether it must not be waiting for its client's next message. In a pipeline that still shows as `active`.
    pub is_working: bool,
}
