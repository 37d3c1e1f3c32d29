//! One live session: what the collector says of it, and what the server's own views say.

use std::{num::NonZeroU64, sync::Arc, time::Duration};

use yagpcc_model::{
    Activity, LockWait, Login, Metric, MetricSet, Metrics, Quality, QueryKey, SessionKey, SessionUsage,
    SliceUpdate, Statement, StatementStatus, Timestamp, Timing, sql::SqlText,
};

use crate::{
    tally::{Amounts, TALLIED, add},
    window::{Window, increase},
};

/// A session first heard of later than this after its start was there before we watched.
const FRESH_SESSION: Duration = Duration::from_secs(10);
const WINDOW_NANOS: u64 = 3_600_000_000_000;

/// What a session is doing, from whichever source has the newer word.
#[derive(Clone, Copy, Debug)]
pub struct State<'a> {
    pub name: &'a str,
    /// The server's row, if the wait that it shows can still be going on.
    pub waits: Option<&'a Activity>,
    pub lock: Option<&'a LockWait>,
    /// "lock", "replication", "resgroup", "resqueue" or empty.
    pub reason: &'a str,
}

/// What a listing asks of every session. The texts lie behind pointers, each a cache miss, so
/// their hashes stand in for them here.
#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    pub user: u64,
    pub database: u64,
    pub application: u64,
    /// `None` from a statement's report until the next of any other kind, to keep those cheap.
    state: Option<NonZeroU64>,
    pub is_client: bool,
    is_own: bool,
}

impl Summary {
    pub fn hash(text: &str) -> u64 {
        xxhash_rust::xxh3::xxh3_64(text.as_bytes())
    }
}

/// The fields that a listing scans come first, to share a cache line.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Session {
    pub key: SessionKey,
    pub first_seen: Timestamp,
    pub summary: Summary,
    pub login: Login,
    /// Running statements, outermost first.
    pub stack: Vec<Arc<Statement>>,
    /// The last top-level statement that ended.
    pub latest: Option<Arc<Statement>>,
    pub activity: Option<Arc<Activity>>,
    activity_at: Timestamp,
    lock_wait: Option<Box<(LockWait, Timestamp)>>,
    in_transaction: bool,
    cancelled: Option<i32>,
    /// Of its finished top-level statements.
    pub timing: Timing,
    pub quality: Quality,
    pub lost_records: u64,
    /// When its totals last changed.
    pub observed: Timestamp,
    /// Until when the window reaches back to before we watched.
    window_partial_until: Timestamp,
    /// What the tally has of its totals.
    pub(super) tallied: Amounts,
    pub total: Metrics,
    window: Window,
    /// `None` until an executor has reported.
    parts: Option<Box<Parts>>,
    pub(super) waits_on_segment: bool,
    /// Its backend is gone, and some of its executors are not.
    pub is_orphaned: bool,
}

/// What the totals are made of.
#[derive(Debug, Default)]
struct Parts {
    own: Metrics,
    segments: Metrics,
    quality: Quality,
}

impl Parts {
    fn sum(&self) -> Metrics {
        let mut sum = self.own.clone();
        sum.merge(&self.segments);
        sum
    }
}

impl Session {
    pub fn new(key: SessionKey, login: Login) -> Self {
        Self {
            key,
            summary: Summary {
                user: Summary::hash(&login.owner.user),
                database: Summary::hash(&login.owner.database),
                application: Summary::hash(&login.application),
                is_client: login.backend_type == Login::CLIENT,
                ..Summary::default()
            },
            login,
            first_seen: Timestamp::now(),
            stack: Vec::new(),
            latest: None,
            activity: None,
            activity_at: Timestamp(0),
            lock_wait: None,
            in_transaction: false,
            cancelled: None,
            timing: Timing::default(),
            quality: Quality { missing: MetricSet::ALL.without(MetricSet::NETWORK), ..Quality::default() },
            lost_records: 0,
            observed: Timestamp(0),
            window_partial_until: Timestamp(0),
            tallied: Amounts::default(),
            total: Metrics::default(),
            window: Window::default(),
            parts: None,
            waits_on_segment: false,
            is_orphaned: false,
        }
    }

    pub(super) fn take_usage(&mut self, usage: &SessionUsage) {
        let mut happened = usage.observed;
        if self.observed == Timestamp(0)
            && let Some(started) =
                self.login.started.filter(|&started| usage.observed.since(started) > FRESH_SESSION)
        {
            // Nobody knows when this work was done, so it leaves the window as early as it may.
            happened = started;
            add(&mut self.tallied, &TALLIED.map(|metric| usage.metrics[metric]));
            self.window_partial_until = usage.observed.plus_nanos(WINDOW_NANOS);
        }
        (self.quality, self.lost_records) = (usage.quality, usage.lost_records);
        let amount = if let Some(parts) = &mut self.parts {
            parts.own.clone_from(&usage.metrics);
            self.quality.add_segments(&parts.quality);
            increase(&mut self.total, &parts.sum())
        } else {
            increase(&mut self.total, &usage.metrics)
        };
        self.window.add(happened.minute(), &amount);
        self.window.advance(usage.observed.minute());
        (self.observed, self.in_transaction) = (usage.observed, usage.in_transaction);
        self.summarize_state();
    }

    pub(super) fn add_segments(&mut self, amount: &Metrics, quality: Quality, now: Timestamp) {
        let parts =
            self.parts.get_or_insert_with(|| Box::new(Parts { own: self.total.clone(), ..Parts::default() }));
        parts.segments.merge(amount);
        parts.quality = quality;
        self.quality.add_segments(&quality);
        self.window.add(now.minute(), &increase(&mut self.total, &parts.sum()));
    }

    #[inline]
    pub(super) fn claim_if_it_is(&mut self, pid: i32, started: Timestamp) {
        self.summary.is_own |= self.login.pid == pid && self.login.started == Some(started);
    }

    pub(super) fn identify(&mut self, login: Login) {
        let Self { summary, login, .. } = Self::new(self.key, login);
        (self.summary, self.login) = (summary, login);
    }

    /// Whether a listing shows it only with `show_system`.
    #[inline]
    pub fn is_system(&self, hidden_users: &[String]) -> bool {
        !self.summary.is_client || self.is_own() || hidden_users.contains(&self.login.owner.user)
    }

    pub(super) fn rename(&mut self, id: i32) {
        (self.key.id, self.waits_on_segment, self.cancelled) = (id, false, None);
    }

    /// A copy of the session with its last statement and no totals, for the gang that it leaves behind
    /// when it takes a new id.
    pub(super) fn remnant(&self) -> Self {
        Self {
            summary: self.summary,
            first_seen: self.first_seen,
            latest: self.latest.clone(),
            quality: self.quality,
            observed: self.observed,
            ..Self::new(self.key, self.login.clone())
        }
    }

    /// `waits_for_lock` is about any of its executors.
    pub(super) fn take_change(&mut self, ccnt: i32, change: &SliceUpdate, waits_for_lock: bool) {
        let has_count =
            |it: &&mut Arc<Statement>| it.distribution.as_ref().is_some_and(|it| it.commands.contains(ccnt));
        for running in self.stack.iter_mut().filter(has_count) {
            let part = match running.step() {
                Some(step) => step.part_of_change(ccnt, change),
                None => Some(change.clone()),
            };
            if let Some(part) = part {
                Arc::make_mut(running).amend(ccnt, &part);
            }
        }
        if std::mem::replace(&mut self.waits_on_segment, waits_for_lock) != waits_for_lock {
            self.lock_wait = None;
            self.summarize_state();
        }
    }

    pub(super) fn orphan(&mut self) {
        (self.is_orphaned, self.activity, self.lock_wait, self.login.pid) = (true, None, None, 0);
        self.summarize_state();
    }

    /// Only the server's views know which group a statement is in, and whether it is still queued.
    pub(super) fn apply_resource_group(&self, statement: &mut Statement) {
        let running =
            self.stack.first().filter(|_| statement.status.is_final()).map(|running| &running.owner);
        let polled = self.activity.as_ref().and_then(|row| row.charged_to.as_ref());
        if let Some(owner) = running.filter(|owner| !owner.resource_group.is_empty()).or(polled) {
            statement.owner = Arc::clone(owner);
        }
        if statement.status == StatementStatus::Started
            && matches!(self.state().reason, "resgroup" | "resqueue")
        {
            (statement.status, statement.started) = (StatementStatus::Submitted, None);
        }
    }

    pub(super) fn advance(&mut self, now: Timestamp) {
        self.window.advance(now.minute());
    }

    #[inline]
    pub(super) fn take_statement(&mut self, statement: Arc<Statement>) {
        self.summary.state = None;
        let place = self.stack.iter().rposition(|running| running.key == statement.key);
        match (statement.status.is_final(), place) {
            (true, _) if statement.depth == 0 => {
                self.stack.clear();
                self.timing.add(statement.metrics[Metric::Elapsed]);
                self.latest = Some(statement);
            }
            (true, Some(place)) => _ = self.stack.remove(place),
            (true, None) => {}
            (false, Some(place)) => self.stack[place] = statement,
            (false, None) => self.stack.push(statement),
        }
    }

    pub(super) fn note_cancel(&mut self, ccnt: i32) {
        self.cancelled = Some(ccnt);
        let mut stack = std::mem::take(&mut self.stack);
        for statement in &mut stack {
            self.apply_cancel(statement);
        }
        self.stack = stack;
    }

    /// Polling sees no signals and no errors, so it cannot know of our own cancel request.
    #[inline]
    pub(super) fn apply_cancel(&self, statement: &mut Arc<Statement>) {
        if self.cancelled != Some(statement.key.ccnt) {
            return;
        }
        let cause_unknown = statement.failure.as_ref().is_some_and(|failure| failure.sqlstate.is_empty());
        if !statement.status.is_final() {
            Arc::make_mut(statement).status = StatementStatus::Cancelling;
        } else if statement.quality.outcome_missing || cause_unknown {
            Arc::make_mut(statement).status = StatementStatus::Canceled;
        }
    }

    pub(super) fn take_activity(&mut self, row: &Arc<Activity>, taken: Timestamp) {
        let repeats = self.activity.as_ref().is_some_and(|known| Arc::ptr_eq(known, row));
        if repeats && self.summary.state.is_some() && self.observed < self.activity_at {
            self.activity_at = taken;
            return;
        }
        if !row.waits_for_lock() && !self.waits_on_segment {
            self.lock_wait = None;
        }
        self.summary.application = Summary::hash(&row.login.application);
        self.summary.is_own |= row.own;
        (self.activity, self.activity_at) = (Some(Arc::clone(row)), taken);
        self.summarize_state();
    }

    pub(super) fn take_lock_wait(&mut self, wait: Option<LockWait>, taken: Timestamp) {
        if wait.is_some() || self.lock_wait.is_some() {
            self.lock_wait = wait.map(|wait| Box::new((wait, taken)));
            self.summarize_state();
        }
    }

    fn summarize_state(&mut self) {
        self.summary.state = NonZeroU64::new(Summary::hash(self.state().name));
    }

    pub fn state_hash(&self) -> u64 {
        self.summary.state.map_or_else(|| Summary::hash(self.state().name), NonZeroU64::get)
    }

    pub fn statement(&self, key: QueryKey) -> Option<&Arc<Statement>> {
        self.stack.iter().chain(&self.latest).find(|statement| statement.key == key)
    }

    /// The outermost or innermost running statement, or else the last one.
    pub fn shown(&self, innermost: bool) -> Option<&Statement> {
        if innermost { self.stack.last() } else { self.stack.first() }.or(self.latest.as_ref()).map(|s| &**s)
    }

    /// The text of [`Self::shown`], or of what it ran before it was watched.
    pub fn shown_sql(&self, innermost: bool) -> Option<&SqlText> {
        self.shown(innermost).map(|statement| &statement.sql).or(self.login.earlier_statement.as_ref())
    }

    pub const fn last_hour(&self) -> &Metrics {
        &self.window.sum
    }

    pub fn is_last_hour_partial(&self, now: Timestamp) -> bool {
        now < self.window_partial_until
    }

    pub const fn is_own(&self) -> bool {
        self.summary.is_own
    }

    pub fn application(&self) -> &str {
        &self.activity.as_ref().map_or(&self.login, |row| &row.login).application
    }

    /// With `log_hostname` on, the backend itself keeps only the name.
    pub fn client_address(&self) -> &str {
        let from_row =
            self.activity.as_ref().map(|row| &row.login.client_address).filter(|address| !address.is_empty());
        from_row.unwrap_or(&self.login.client_address)
    }

    /// How many statements deep it is: 0 when idle.
    pub fn depth(&self) -> u32 {
        self.stack.last().map_or(0, |innermost| innermost.depth + 1)
    }

    pub fn state(&self) -> State<'_> {
        // The collector has news of every change; a row is as old as the last poll.
        let changed = self
            .stack
            .first()
            .map(|running| running.submitted)
            .or(self.latest.as_ref().map(|last| last.observed));
        let since_change = |taken: Timestamp| changed.is_none_or(|changed| taken >= changed);
        let row = self.activity.as_deref().filter(|_| since_change(self.activity_at));
        let lock = self.lock_wait.as_deref().filter(|(_, taken)| since_change(*taken)).map(|(wait, _)| wait);
        let failed = || self.latest.as_ref().is_some_and(|last| last.status != StatementStatus::Done);
        let reason = match lock {
            Some(lock) if lock.in_queue => "resqueue",
            _ if lock.is_some() || self.waits_on_segment => "lock",
            _ => row.map_or("", |row| &row.waiting_reason),
        };
        let name = match row {
            _ if self.is_orphaned => "orphaned",
            _ if reason == "lock" => "blocked",
            _ if !reason.is_empty() => "waiting",
            Some(row) if !row.state.is_empty() || self.login.backend_type != Login::CLIENT => &row.state,
            _ if !self.stack.is_empty() => "active",
            _ if !self.in_transaction => "idle",
            _ if failed() => "idle in transaction (aborted)",
            _ => "idle in transaction",
        };
        State { name, waits: row, lock, reason }
    }
}
