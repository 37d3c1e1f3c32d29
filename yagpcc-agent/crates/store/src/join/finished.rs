//! A session's finished statements by their command counts, for the work that is reported after them.

use std::collections::VecDeque;

use smallvec::SmallVec;
use yagpcc_model::{CommandRange, NestedStep, QuerySerial, Retention, Statement, StepKind, Timestamp};

use crate::recent::BucketSlot;

/// Each list always keeps this many statements.
const USUAL_LENGTH: usize = 1024;
/// A list grows to this while some host's reports are late.
const MAX_LENGTH: usize = 16_384;

/// Where a finished statement has gone.
#[derive(Clone, Copy, Debug)]
pub struct Kept {
    /// The number that it was published under.
    pub serial: QuerySerial,
    /// Its place in a bucket, unless it is kept by itself.
    pub bucket: Option<BucketSlot>,
}

impl Kept {
    pub const fn retention(bucket: Option<BucketSlot>) -> Retention {
        if bucket.is_some() { Retention::Folded } else { Retention::Precise }
    }
}

/// A finished statement's claim to the work under its command counts.
#[derive(Clone, Copy, Debug)]
pub struct FinishedClaim {
    /// The command count in the statement's key.
    pub ccnt: i32,
    /// `None` for one of the agent's own statements, which is only its session's latest.
    pub kept: Option<Kept>,
    commands: CommandRange,
    inherited_count: Option<i32>,
    depth: u32,
    step_kind: StepKind,
    pub began: Timestamp,
    ended: Timestamp,
    lingers: bool,
}

impl FinishedClaim {
    /// Returns `None` unless the statement has ended, and may have dispatched under some command count.
    #[inline]
    pub fn of(statement: &Statement, kept: Option<Kept>) -> Option<Self> {
        let distribution = statement.distribution.as_ref()?;
        let commands = distribution.commands;
        let inherited_count = statement.inherited_count();
        if commands.first > commands.last && inherited_count.is_none() {
            return None;
        }
        Some(Self {
            ccnt: statement.key.ccnt,
            kept,
            commands,
            inherited_count,
            depth: statement.depth,
            step_kind: distribution.step_kind,
            began: statement.submitted,
            ended: statement.ended()?,
            lingers: distribution.lingers,
        })
    }

    pub fn retention(&self) -> Retention {
        self.kept.map_or(Retention::Folded, |kept| Kept::retention(kept.bucket))
    }

    /// `None` for a top-level statement, which owns all the work under its counts.
    pub const fn step(&self) -> Option<NestedStep> {
        if self.depth == 0 {
            return None;
        }
        let ended = if self.lingers { None } else { Some(self.ended) };
        Some(NestedStep { kind: self.step_kind, commands: self.commands, began: self.began, ended })
    }
}

/// A cursor in a function. It ends long after its own counts, so its list is ordered by another.
#[derive(Debug)]
struct FinishedCursor {
    /// The highest count of this cursor and of all that ended before it.
    highest_count: i32,
    claim: FinishedClaim,
}

/// Each list is in the order that its statements ended, and so of their last counts.
#[derive(Debug, Default)]
pub struct FinishedClaims {
    top_level: VecDeque<FinishedClaim>,
    nested: VecDeque<FinishedClaim>,
    cursors: VecDeque<FinishedCursor>,
    /// Top-level statements whose segments work on. A cursor can outlast any number of the others.
    lingering: VecDeque<FinishedClaim>,
    /// Top-level statements that have an inherited count, whether or not they are in another list too.
    heirs: VecDeque<FinishedClaim>,
    /// When the last top-level statement ended.
    pub latest_end: Timestamp,
}

/// Drops the oldest of a list that is too long, and returns the end of the last that went.
fn trim<T>(list: &mut VecDeque<T>, settled: Timestamp, end_of: impl Fn(&T) -> Timestamp) -> Timestamp {
    let mut forgotten = Timestamp(0);
    while let Some(ended) = list.front().map(&end_of)
        && (list.len() > MAX_LENGTH || (list.len() > USUAL_LENGTH && ended < settled))
    {
        list.pop_front();
        forgotten = ended;
    }
    forgotten
}

impl FinishedClaims {
    /// Adds a claim, and returns the end of the last statement that made room for it.
    /// Every host has reported what ended before `settled`.
    pub fn push(&mut self, claim: FinishedClaim, settled: Timestamp) -> Timestamp {
        if claim.depth == 0 {
            self.latest_end = claim.ended;
        }
        let mut forgotten = Timestamp(0);
        // A polled statement whose counts are unknown would be out of order.
        if claim.inherited_count >= self.heirs.back().map_or(Some(0), |heir| heir.inherited_count) {
            self.heirs.push_back(claim);
            forgotten = trim(&mut self.heirs, settled, |oldest| oldest.ended);
        }
        if claim.commands.first <= claim.commands.last {
            forgotten = forgotten.max(self.push_counted(claim, settled));
        }
        forgotten
    }

    fn push_counted(&mut self, claim: FinishedClaim, settled: Timestamp) -> Timestamp {
        if matches!(claim.step_kind, StepKind::Cursor { .. }) {
            let highest_before = self.cursors.back().map_or(0, |cursor| cursor.highest_count);
            self.cursors
                .push_back(FinishedCursor { highest_count: highest_before.max(claim.commands.last), claim });
            return trim(&mut self.cursors, settled, |cursor| cursor.claim.ended);
        }
        let list = match claim {
            FinishedClaim { depth: 1.., .. } => &mut self.nested,
            FinishedClaim { lingers: true, .. } => &mut self.lingering,
            _ => &mut self.top_level,
        };
        list.push_back(claim);
        trim(list, settled, |oldest| oldest.ended)
    }

    /// The top-level statement that took this count.
    pub fn top_level(&self, ccnt: i32) -> Option<&FinishedClaim> {
        [&self.top_level, &self.lingering]
            .into_iter()
            // Most work is reported before its statement has ended, and a search would cost it cache misses.
            .filter(|list| list.back().is_some_and(|newest| ccnt <= newest.commands.last))
            .filter_map(|list| list.get(list.partition_point(|claim| claim.commands.last < ccnt)))
            .find(|claim| claim.commands.contains(ccnt))
    }

    /// The statements that have inherited this count, the latest first.
    pub fn heirs_of(&self, ccnt: i32) -> SmallVec<[FinishedClaim; 2]> {
        let end = self.heirs.partition_point(|heir| heir.inherited_count <= Some(ccnt));
        let earlier = self.heirs.range(..end).rev();
        earlier.take_while(|heir| heir.inherited_count == Some(ccnt)).copied().collect()
    }

    /// The statements that ran under this count, the top-level one last.
    pub fn under(&self, ccnt: i32) -> SmallVec<[FinishedClaim; 2]> {
        let top = self.top_level(ccnt).copied();
        let last = top.map_or(i32::MAX, |top| top.commands.last);
        let mut claims = SmallVec::new();

        let start = self.nested.partition_point(|nested| nested.commands.last < ccnt);
        for nested in self.nested.range(start..).take_while(|nested| nested.commands.last <= last) {
            if nested.commands.contains(ccnt) {
                claims.push(*nested);
            } else if nested.depth == 1 {
                // It began under a later count, and so did all that ended after it.
                break;
            }
        }

        let start = self.cursors.partition_point(|cursor| cursor.highest_count < ccnt);
        let mut cursors = self.cursors.range(start..).take_while(|cursor| cursor.highest_count <= last);
        claims.extend(cursors.find(|cursor| cursor.claim.commands.contains(ccnt)).map(|cursor| cursor.claim));
        claims.extend(top);
        claims
    }
}
