//! One wait from its start to its end, as it is published and stored.

use std::{ops::Range, sync::Arc, time::Duration};

use crate::{Blocker, BriefSql, Owner, Precision, QueryKey, Timestamp};

/// A wait for a lock or in a queue, with all who have been in its way. Its session and `began` identify it.
#[derive(Clone, Debug)]
pub struct RecordedWait {
    /// The statement that waited. Its `ccnt` is 0 if it was not seen.
    pub key: QueryKey,
    pub owner: Arc<Owner>,
    pub sql: BriefSql,
    pub began: Timestamp,
    /// When it ended, or else when it was last seen.
    pub ended: Timestamp,
    pub is_over: bool,
    /// How well its length is known.
    pub precision: Precision,
    /// The earliest that it can have begun. It is not stored.
    pub earliest_start: Timestamp,
    pub lock_type: String,
    pub mode: String,
    /// The name of the relation, the queue or the group. For a row it is the table's.
    pub relation: String,
    pub is_relation_guessed: bool,
    pub segment: Option<i32>,
    /// The most holders that were in its way at once.
    pub holder_count: u32,
    /// The holders and the root blockers, in the order in which they were first seen.
    pub blockers: Vec<BlockerSpan>,
}

/// The part that one transaction has had in a wait.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockerSpan {
    pub blocker: Arc<Blocker>,
    /// Until when it was in the way itself. `None` if it only blocked those who were.
    pub held_until: Option<Timestamp>,
    /// The part of the wait in which it was the root blocker. The parts of one wait never overlap.
    pub root_during: Option<Range<Timestamp>>,
}

impl RecordedWait {
    /// Shorter waits are not recorded.
    pub const MIN_LENGTH: Duration = Duration::from_secs(1);

    pub fn length(&self) -> Duration {
        self.ended.since(self.began)
    }

    /// The root blocker at that time.
    pub fn root_at(&self, time: Timestamp) -> Option<&Blocker> {
        let has_begun =
            |span: &&BlockerSpan| span.root_during.as_ref().is_some_and(|root| root.start <= time);
        let begun = self.blockers.iter().filter(has_begun);
        let latest = begun.max_by_key(|span| span.root_during.as_ref().map(|root| root.start))?;
        Some(&latest.blocker)
    }

    /// The first of those that were in the way themselves at that time.
    pub fn holder_at(&self, time: Timestamp) -> Option<&Blocker> {
        let mut holders = self.blockers.iter().filter(|span| span.held_until.is_some());
        let last = holders.clone().next_back();
        holders.find(|span| span.held_until >= Some(time)).or(last).map(|span| &*span.blocker)
    }

    /// Whether this is the rest of a wait that an earlier agent has recorded without its end.
    pub fn continues(&self, earlier: &Self) -> bool {
        !earlier.is_over
            && earlier.key.session == self.key.session
            && (&earlier.lock_type, &earlier.mode) == (&self.lock_type, &self.mode)
            && (self.earliest_start..=self.ended).contains(&earlier.ended)
            && (self.precision == Precision::AtLeast || self.began <= earlier.ended)
    }

    /// Makes this the whole of a wait that it [continues](Self::continues). The earlier agent saw its start, and the
    /// statements that took the locks.
    pub fn prepend(&mut self, earlier: &Self) {
        if self.precision == Precision::AtLeast {
            self.precision = earlier.precision.max(Precision::Estimated);
        }
        self.began = earlier.began;
        self.holder_count = self.holder_count.max(earlier.holder_count);
        let later_spans = std::mem::replace(&mut self.blockers, earlier.blockers.clone());
        for mut later in later_spans {
            later.root_during = later.root_during.filter(|root| root.end > earlier.ended);
            if let Some(root) = &mut later.root_during {
                root.start = root.start.max(earlier.ended);
            }
            self.add_later_span(later, earlier.ended);
        }
    }

    /// Adds a span from after `joint`, to that of the same transaction if there is one that it can lengthen.
    fn add_later_span(&mut self, later: BlockerSpan, joint: Timestamp) {
        let can_lengthen = |known: &&mut BlockerSpan| {
            let was_root_earlier = known.root_during.as_ref().is_some_and(|root| root.end < joint);
            known.blocker.is_same(&later.blocker) && !(was_root_earlier && later.root_during.is_some())
        };
        let Some(known) = self.blockers.iter_mut().find(can_lengthen) else {
            return self.blockers.push(later);
        };
        if known.blocker.statement.is_none() {
            known.blocker = later.blocker;
        }
        known.held_until = known.held_until.max(later.held_until);
        if let Some(root) = later.root_during {
            known.root_during.get_or_insert(root.clone()).end = root.end;
        }
    }
}
