//! The record of one wait while it lasts.

use std::{sync::Arc, time::Duration};

use yagpcc_model::{
    Blocker, BlockerSpan, BriefSql, LockWait, Precision, RecordedWait, SessionKey, Statement,
    StatementStatus, Timestamp,
};

use super::explain::POLL_SLACK_NANOS;
use crate::sessions::LiveSession;

/// A wait lists this many holders and roots. The time behind any further root is charged to none.
const MAX_BLOCKERS: usize = LockWait::MAX_HOLDERS + 28;
/// The ends of the statements that tell when a wait ended are reported within this time.
const REPORT_DELAY: Duration = Duration::from_millis(600);
/// Polls that are further apart than this have not been watching in between.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(5);
const MAX_PUBLISH_INTERVAL: Duration = Duration::from_secs(15);

/// Tells when a blocker's session, by its id, was seen to end its transaction.
pub type ReleaseTimes<'a> = &'a dyn Fn(i32) -> Option<Timestamp>;

#[derive(Clone, Copy)]
struct StatementEnd {
    at: Timestamp,
    has_failed: bool,
}

pub struct OpenWait {
    /// Its `ended` is the last poll that found the wait.
    pub record: RecordedWait,
    pub postmaster: i32,
    in_queue: bool,
    /// The index among the record's blockers of the present root.
    root: Option<usize>,
    /// The first poll that did not find it, or the end of its session.
    pub gone_at: Option<Timestamp>,
    statement_end: Option<StatementEnd>,
    published_at: Option<Timestamp>,
}

impl OpenWait {
    pub fn new(key: SessionKey, postmaster: i32, wait: &LockWait) -> Self {
        let record = RecordedWait {
            key: key.query(0),
            owner: Arc::default(),
            sql: BriefSql::default(),
            began: wait.began,
            ended: wait.began,
            is_over: false,
            precision: wait.start_precision,
            earliest_start: match wait.start_precision {
                Precision::Exact => wait.began,
                _ => wait.statement_start.unwrap_or(wait.began),
            },
            lock_type: wait.lock_type.clone(),
            mode: wait.wanted_mode.clone(),
            relation: String::new(),
            is_relation_guessed: false,
            segment: wait.segment,
            holder_count: 0,
            blockers: Vec::new(),
        };
        Self {
            record,
            postmaster,
            in_queue: wait.in_queue,
            root: None,
            gone_at: None,
            statement_end: None,
            published_at: None,
        }
    }

    /// Applies a poll that has found it.
    pub fn update(
        &mut self,
        wait: &LockWait,
        waiter: Option<&LiveSession>,
        taken: Timestamp,
        released: ReleaseTimes,
    ) {
        let taken = taken.max(self.record.ended);
        if !wait.relation.is_empty() {
            self.record.relation.clone_from(&wait.relation);
            self.record.is_relation_guessed = wait.is_relation_guessed();
        }
        self.record.holder_count = self.record.holder_count.max(wait.holder_count);
        if let Some(root) = &wait.root {
            self.update_root(root, taken, released);
        }
        for holder in &wait.holders {
            if let Some(index) = self.span_of(holder, |_| true) {
                self.record.blockers[index].held_until = Some(taken);
            }
        }
        self.record.ended = taken;
        if let Some(waiter) = waiter {
            self.note_waiter(waiter);
        }
    }

    /// Notes who waits, and in which statement. That can be reported after the poll that has found the wait.
    pub fn note_waiter(&mut self, waiter: &LiveSession) {
        match waiter.stack.first() {
            Some(running) if self.statement_end.is_none() && self.is_during(running) => {
                self.set_statement(running);
            }
            _ if self.record.key.ccnt == 0 => self.record.owner = Arc::clone(&waiter.login.owner),
            _ => {}
        }
    }

    fn is_during(&self, statement: &Statement) -> bool {
        statement.submitted <= self.record.ended.plus_nanos(POLL_SLACK_NANOS)
    }

    fn set_statement(&mut self, statement: &Statement) {
        self.record.key.ccnt = statement.key.ccnt;
        self.record.owner = Arc::clone(&statement.owner);
        self.record.sql = BriefSql::of(&statement.sql);
    }

    /// Applies the end of one of its session's top-level statements.
    pub fn on_statement_end(&mut self, statement: &Statement) {
        if self.statement_end.is_none()
            && self.is_during(statement)
            && statement.observed >= self.record.ended
        {
            self.set_statement(statement);
            let has_failed = statement.status != StatementStatus::Done;
            self.statement_end = Some(StatementEnd { at: statement.observed, has_failed });
        }
    }

    /// Finds or adds a blocker's span, and gives it what is newly known of the blocker. `None` if there is no room.
    fn span_of(&mut self, blocker: &Arc<Blocker>, is_usable: impl Fn(&BlockerSpan) -> bool) -> Option<usize> {
        let spans = &mut self.record.blockers;
        let Some(index) = spans.iter().position(|span| span.blocker.is_same(blocker) && is_usable(span))
        else {
            let has_room = spans.len() < MAX_BLOCKERS;
            return has_room.then(|| {
                spans.push(BlockerSpan { blocker: Arc::clone(blocker), held_until: None, root_during: None });
                spans.len() - 1
            });
        };
        // Its trail may have lost the statement by now, and a transaction that is ending no longer shows its start.
        let certainty = |blocker: &Blocker| {
            (
                blocker.transaction_start.is_some(),
                blocker.statement.as_ref().map(|statement| !statement.is_guess),
            )
        };
        if certainty(blocker) >= certainty(&spans[index].blocker) {
            spans[index].blocker = Arc::clone(blocker);
        }
        Some(index)
    }

    fn update_root(&mut self, root: &Arc<Blocker>, taken: Timestamp, released: ReleaseTimes) {
        let last_seen = self.record.ended;
        let mut since = last_seen;
        if let Some(span) = self.root.map(|index| &mut self.record.blockers[index])
            && let Some(during) = &mut span.root_during
        {
            if span.blocker.is_same(root) {
                during.end = taken;
                self.span_of(root, |span| {
                    span.root_during.as_ref().is_some_and(|during| during.end == taken)
                });
                return;
            }
            let seen_end = released(span.blocker.session).filter(|end| (last_seen..=taken).contains(end));
            since = seen_end.unwrap_or(Timestamp(last_seen.0.midpoint(taken.0)));
            during.end = since;
        }
        self.root = self.span_of(root, |span| span.root_during.is_none());
        if let Some(index) = self.root {
            self.record.blockers[index].root_during = Some(since..taken);
        }
    }

    /// Whether it has ended, and all that can tell when has been reported.
    pub fn is_settled(&self, now: Timestamp) -> bool {
        let known_ends = [self.gone_at, self.statement_end.map(|end| end.at)];
        known_ends.into_iter().flatten().any(|end| now.since(end) >= REPORT_DELAY)
    }

    pub const fn has_ended(&self) -> bool {
        self.gone_at.is_some() || self.statement_end.is_some()
    }

    /// When its last holders let go: the last of them for a lock, and the first in a queue.
    fn release_time(&self, released: ReleaseTimes) -> Option<Timestamp> {
        let holders = self.record.blockers.iter().filter(|span| span.held_until == Some(self.record.ended));
        let times =
            holders.map(|span| released(span.blocker.session).filter(|time| *time >= self.record.ended));
        if self.in_queue {
            times.flatten().min()
        } else {
            times.collect::<Option<Vec<_>>>()?.into_iter().max()
        }
    }

    /// Gives the record its end, which lies between the last poll that found the wait and the first sign that it is over.
    pub fn finish(mut self, released: ReleaseTimes) -> RecordedWait {
        let last_seen = self.record.ended;
        let statement_end = self.statement_end.filter(|end| self.gone_at.is_none_or(|gone| end.at <= gone));
        let over_by = statement_end.map(|end| end.at).or(self.gone_at).unwrap_or(last_seen).max(last_seen);
        let (ended, precision) = match (self.release_time(released), statement_end) {
            (None, _) if over_by.since(last_seen) > MAX_POLL_INTERVAL => (last_seen, Precision::AtLeast),
            // The waiter can finish before the holder's `COMMIT` does.
            (Some(time), _) if time <= over_by.plus_nanos(POLL_SLACK_NANOS) => {
                let is_sure = !self.in_queue && self.record.lock_type != "advisory";
                (time.min(over_by), if is_sure { Precision::Exact } else { Precision::Estimated })
            }
            (_, Some(StatementEnd { has_failed: true, .. })) => (over_by, Precision::Exact),
            (_, Some(_)) => (over_by, Precision::Estimated),
            (_, None) => (Timestamp(last_seen.0.midpoint(over_by.0)), Precision::Estimated),
        };
        for span in self.record.blockers.iter_mut().filter(|span| span.held_until == Some(last_seen)) {
            span.held_until = Some(ended);
        }
        if let Some(during) = self.root.and_then(|index| self.record.blockers[index].root_during.as_mut()) {
            during.end = ended;
        }
        RecordedWait { ended, is_over: true, precision: self.record.precision.max(precision), ..self.record }
    }

    /// Whether it is time to publish it while it lasts, which is then noted. The longer it is, the more seldom that is.
    pub fn take_turn_to_publish(&mut self, is_urgent: bool) -> bool {
        let length = self.record.length();
        let interval = if is_urgent { Duration::ZERO } else { (length / 10).min(MAX_PUBLISH_INTERVAL) };
        let is_due = length >= RecordedWait::MIN_LENGTH
            && self.published_at.is_none_or(|last| self.record.ended.since(last) > interval);
        if is_due {
            self.published_at = Some(self.record.ended);
        }
        is_due
    }
}
