//! What a live session is doing, by the collector's reports and by the server's own views.

use std::{num::NonZeroU64, sync::Arc};

use yagpcc_model::{Activity, LockWait, Login, Statement, StatementStatus, Timestamp};

use super::{session::LiveSession, summary::SessionSummary};

/// What a session is doing, from whichever source has the newer word.
#[derive(Clone, Copy, Debug)]
pub struct CurrentState<'a> {
    pub name: &'a str,
    /// The server's row, if the wait that it shows can still be going on.
    pub waits: Option<&'a Activity>,
    pub lock: Option<&'a LockWait>,
    /// "lock", "replication", "resgroup", "resqueue" or empty.
    pub reason: &'a str,
}

#[derive(Debug)]
pub struct PolledLockWait {
    wait: LockWait,
    taken: Timestamp,
}

impl LiveSession {
    pub(crate) const fn waits_on_segment(&self) -> bool {
        self.waits_on_segment
    }

    pub(crate) fn set_waits_on_segment(&mut self, waits: bool) {
        if self.waits_on_segment != waits {
            self.waits_on_segment = waits;
            self.lock_wait = None;
            self.summarize_state();
        }
    }

    pub(crate) fn set_in_transaction(&mut self, in_transaction: bool) {
        self.in_transaction = in_transaction;
        self.summarize_state();
    }

    /// Notes that its backend is gone, and some of its executors are not.
    pub(crate) fn orphan(&mut self) {
        self.is_orphaned = true;
        self.activity = None;
        self.lock_wait = None;
        self.login.pid = 0;
        self.summarize_state();
    }

    pub(crate) fn apply_activity(&mut self, row: &Arc<Activity>, taken: Timestamp) {
        // The catalog hands on the same row for as long as it does not change.
        let repeats = self.activity.as_ref().is_some_and(|known| Arc::ptr_eq(known, row));
        if repeats && self.summary.state.is_some() && self.observed < self.activity_at {
            self.activity_at = taken;
            return;
        }
        if !row.waits_for_lock() && row.waiting_reason != "resgroup" && !self.waits_on_segment {
            self.lock_wait = None;
        }
        self.summary.application = SessionSummary::hash(&row.login.application);
        self.summary.is_own |= row.own;
        self.follow_user(row);
        self.activity = Some(Arc::clone(row));
        self.activity_at = taken;
        self.summarize_state();
    }

    pub(crate) fn apply_lock_wait(&mut self, wait: Option<LockWait>, taken: Timestamp) {
        if wait.is_some() || self.lock_wait.is_some() {
            self.lock_wait = wait.map(|wait| Box::new(PolledLockWait { wait, taken }));
            self.summarize_state();
        }
    }

    /// When the poll that gave it its row of `pg_stat_activity` was taken.
    pub const fn last_polled(&self) -> Timestamp {
        self.activity_at
    }

    /// Its wait for a lock or in a queue, with the time of the poll that last found it.
    pub fn polled_wait(&self) -> Option<(&LockWait, Timestamp)> {
        let taken = self.lock_wait.as_ref()?.taken;
        Some((self.state().lock?, taken))
    }

    /// When a poll of locks last found it waiting.
    pub(crate) fn lock_wait_taken(&self) -> Option<Timestamp> {
        self.lock_wait.as_ref().map(|polled| polled.taken)
    }

    /// Its row, if the poll of that time had one for it.
    pub(crate) fn row_polled_at(&self, taken: Timestamp) -> Option<&Arc<Activity>> {
        self.activity.as_ref().filter(|_| self.activity_at == taken)
    }

    pub(super) fn summarize_state(&mut self) {
        self.summary.state = NonZeroU64::new(SessionSummary::hash(self.state().name));
    }

    /// The [`SessionSummary::hash`] of the name of its state.
    pub fn state_hash(&self) -> u64 {
        self.summary.state.map_or_else(|| SessionSummary::hash(self.state().name), NonZeroU64::get)
    }

    /// The top-level statement that a poll has found it in, if that is its running one or its last.
    pub(crate) fn statement_polled(&self, row: &Activity, taken: Timestamp) -> Option<&Arc<Statement>> {
        let is_polled = |statement: &&Arc<Statement>| {
            let has_its_start =
                statement.activity_start.is_some() && statement.activity_start == row.query_start;
            // A string of several statements has one start, and a pipeline at `lean` one record.
            let had_begun = statement.submitted <= taken || has_its_start;
            let went_on = !statement.status.is_final()
                || row.query_start.is_some_and(|start| start < statement.observed);
            had_begun && went_on
        };
        self.latest.iter().filter(|latest| latest.observed >= taken).chain(self.stack.first()).find(is_polled)
    }

    pub fn state(&self) -> CurrentState<'_> {
        // The collector has news of every change, whereas a poll says nothing of what came after it.
        let changed_at = match self.stack.first() {
            Some(running) => Some(running.submitted),
            None => self.latest.as_ref().map(|latest| latest.observed),
        };
        let is_current = |taken: Timestamp| changed_at.is_none_or(|changed_at| taken >= changed_at);
        let row = if is_current(self.activity_at) { self.activity.as_deref() } else { None };
        let lock =
            self.lock_wait.as_deref().filter(|polled| is_current(polled.taken)).map(|polled| &polled.wait);
        let reason = match lock {
            Some(lock) => lock.reason(),
            None if self.waits_on_segment => "lock",
            None => row.map_or("", |row| &row.waiting_reason),
        };
        let has_failed = || self.latest.as_ref().is_some_and(|latest| latest.status != StatementStatus::Done);
        let name = match row {
            _ if self.is_orphaned => "orphaned",
            _ if reason == "lock" => "blocked",
            _ if !reason.is_empty() => "waiting",
            Some(row) if !row.state.is_empty() || self.login.backend_type != Login::CLIENT => &row.state,
            _ if !self.stack.is_empty() => "active",
            _ if !self.in_transaction => "idle",
            _ if has_failed() => "idle in transaction (aborted)",
            _ => "idle in transaction",
        };
        CurrentState { name, waits: row, lock, reason }
    }
}
