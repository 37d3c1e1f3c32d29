//! One live session, with its running statements. `totals` has what it has used, and `state` what it is doing.

use std::sync::Arc;

use yagpcc_model::{
    Activity, HostCoverage, Login, Metric, MetricSet, Metrics, Quality, QueryKey, SessionCommand,
    SessionDetails, SessionKey, SliceUpdate, StackEnd, StaleSources, Statement, StatementStatus, Timestamp,
    Timing, Usage, sql::SqlText,
};

use super::{state::PolledLockWait, summary::SessionSummary, totals::TotalParts, window::LastHour};
use crate::trail::SessionTrail;

/// A session that is listed. The fields that a listing scans come first, to share a cache line.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct LiveSession {
    pub key: SessionKey,
    pub first_seen: Timestamp,
    pub summary: SessionSummary,
    pub login: Login,
    /// Running statements, outermost first.
    pub stack: Vec<Arc<Statement>>,
    /// The running top-level statement as it was first reported under its present `query_start`, with all its processes.
    pub first_reading: Option<Arc<Statement>>,
    /// The last top-level statement that ended.
    pub(super) latest: Option<Arc<Statement>>,
    /// Its row in the last poll of `pg_stat_activity`.
    pub activity: Option<Arc<Activity>>,
    pub(super) activity_at: Timestamp,
    pub(super) lock_wait: Option<Box<PolledLockWait>>,
    pub(super) in_transaction: bool,
    /// The `ccnt` of the last statement that the agent has signalled to stop.
    pub(super) cancelled: Option<i32>,
    /// The elapsed times of its finished top-level statements.
    pub timing: Timing,
    pub quality: Quality,
    pub(super) lost_records: u64,
    /// When its totals last changed.
    pub observed: Timestamp,
    /// Until when the last hour reaches back to before we watched.
    pub(super) last_hour_partial_until: Timestamp,
    /// How much of its totals subscribers have been told of, or are never to be.
    pub(super) published: Usage,
    /// How much of its backend's CPU time its segment's total has, or is never to have.
    pub(super) counted_cpu: u64,
    pub total: Metrics,
    pub(super) last_hour: LastHour,
    /// `None` until an executor has reported.
    pub(super) parts: Option<Box<TotalParts>>,
    /// Whether one of its executors waits for a lock.
    pub(super) waits_on_segment: bool,
    /// Whether its backend is gone, and some of its executors are not.
    pub is_orphaned: bool,
    pub(crate) trail: SessionTrail,
}

impl LiveSession {
    pub(crate) fn new(key: SessionKey, login: Login) -> Self {
        Self {
            key,
            summary: SessionSummary::of(&login),
            login,
            first_seen: Timestamp::now(),
            stack: Vec::new(),
            first_reading: None,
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
            last_hour_partial_until: Timestamp(0),
            published: Usage::default(),
            counted_cpu: 0,
            total: Metrics::default(),
            last_hour: LastHour::default(),
            parts: None,
            waits_on_segment: false,
            is_orphaned: false,
            trail: SessionTrail::default(),
        }
    }

    pub(crate) fn is_backend(&self, pid: i32, started: Timestamp) -> bool {
        self.login.pid == pid && self.login.started == Some(started)
    }

    /// Marks the session as the agent's own if its backend is that one.
    #[inline]
    pub(crate) fn claim_if_backend(&mut self, pid: i32, started: Timestamp) {
        self.summary.is_own |= self.is_backend(pid, started);
    }

    pub(crate) fn identify(&mut self, login: Login) {
        self.summary = SessionSummary::of(&login);
        self.login = login;
    }

    /// Whether a listing shows it only with `show_system`.
    #[inline]
    pub fn is_system(&self, hidden_users: &[String]) -> bool {
        !self.summary.is_client
            || self.is_own()
            || self.may_be_connecting_agent()
            || hidden_users.contains(&self.login.owner.user)
    }

    /// Whether it has done no more than the agent's connections do before the agent can claim them.
    fn may_be_connecting_agent(&self) -> bool {
        let mut statements = self.stack.iter().chain(&self.latest);
        self.summary.application == SessionSummary::hash(Login::AGENT_APPLICATION)
            && self.timing.calls <= 1
            && self.login.earlier_statement.is_none()
            && statements.all(|statement| *statement.sql.text == *Login::IDENTIFYING_STATEMENT)
    }

    pub(crate) fn rename(&mut self, id: i32) {
        self.key.id = id;
        self.trail.mark_gap();
        self.waits_on_segment = false;
        self.cancelled = None;
    }

    /// A copy of the session with its last statement and no totals, for the gang that it leaves behind
    /// when it takes a new id.
    pub(crate) fn without_totals(&self) -> Self {
        Self {
            summary: self.summary,
            first_seen: self.first_seen,
            latest: self.latest.clone(),
            quality: self.quality,
            observed: self.observed,
            ..Self::new(self.key, self.login.clone())
        }
    }

    /// Gives an update of the slices under one count to the running statements that have that count.
    pub(crate) fn apply_slices(&mut self, ccnt: i32, update: &SliceUpdate) {
        for running in &mut self.stack {
            if !running.distribution.as_ref().is_some_and(|distribution| distribution.commands.contains(ccnt))
            {
                continue;
            }
            let part = match running.step() {
                Some(step) => step.part_of_update(ccnt, update),
                None => Some(update.clone()),
            };
            if let Some(part) = part {
                Arc::make_mut(running).amend(ccnt, &part);
            }
        }
    }

    /// The place of its last finished statement, if that has this key.
    pub(crate) fn latest_slot(&mut self, key: QueryKey) -> Option<&mut Option<Arc<Statement>>> {
        let has_key = self.latest.as_ref().is_some_and(|latest| latest.key == key);
        has_key.then_some(&mut self.latest)
    }

    /// Puts a statement in its resource group, or back in the queue. Only the server's views know of either.
    pub(crate) fn apply_resource_group(&self, statement: &mut Statement) {
        self.follow_resource_group(statement);
        if statement.status == StatementStatus::Started
            && matches!(self.state().reason, "resgroup" | "resqueue")
        {
            statement.status = StatementStatus::Submitted;
            statement.started = None;
        }
    }

    #[inline]
    pub(crate) fn apply_statement(&mut self, statement: Arc<Statement>) {
        self.summary.state = None;
        if statement.depth == 0 {
            self.note_reading(&statement);
        }
        let index = self.stack.iter().rposition(|running| running.key == statement.key);
        match (statement.status.is_final(), index) {
            (true, _) if statement.depth == 0 => {
                self.stack.clear();
                self.timing.add_calls(statement.calls, statement.metrics[Metric::Elapsed]);
                self.latest = Some(statement);
            }
            (true, Some(index)) => _ = self.stack.remove(index),
            (true, None) => {}
            (false, Some(index)) => self.stack[index] = statement,
            (false, None) => self.stack.push(statement),
        }
    }

    #[inline]
    fn note_reading(&mut self, statement: &Arc<Statement>) {
        let is_same = |first: &Arc<Statement>| {
            first.key == statement.key
                && first.activity_start == statement.activity_start
                && !first.may_lack_processes()
        };
        if statement.status.is_final() {
            self.first_reading = None;
        } else if !self.first_reading.as_ref().is_some_and(is_same) {
            self.first_reading = Some(Arc::clone(statement));
        }
    }

    /// Shows a finished top-level statement as its latest, without counting it.
    pub(crate) fn apply_sample(&mut self, statement: Arc<Statement>) {
        self.summary.state = None;
        self.stack.clear();
        self.first_reading = None;
        self.latest = Some(statement);
    }

    pub(crate) fn note_cancel(&mut self, ccnt: i32) {
        self.cancelled = Some(ccnt);
        let mut stack = std::mem::take(&mut self.stack);
        for statement in &mut stack {
            self.apply_cancel(statement);
        }
        self.stack = stack;
    }

    /// Shows the agent's own cancel request in a statement. Polling sees no signals and no errors, so it cannot.
    #[inline]
    pub(crate) fn apply_cancel(&self, statement: &mut Arc<Statement>) {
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

    pub(crate) fn statement(&self, key: QueryKey) -> Option<&Arc<Statement>> {
        self.stack.iter().chain(&self.latest).find(|statement| statement.key == key)
    }

    /// The running statement at that end of the stack, or else the last one.
    pub fn shown(&self, end: StackEnd) -> Option<&Arc<Statement>> {
        let running = match end {
            StackEnd::Outermost => self.stack.first(),
            StackEnd::Innermost => self.stack.last(),
        };
        running.or(self.latest.as_ref())
    }

    /// The text of [`Self::shown`], or of what the session ran before it was watched.
    pub fn shown_sql(&self, end: StackEnd) -> Option<&SqlText> {
        self.shown(end).map(|statement| &statement.sql).or(self.login.earlier_statement.as_ref())
    }

    /// The `DECLARE` of the cursor that a fetch reads from, if that is known.
    pub fn declaration_of(&self, fetch: &SessionCommand) -> Option<&SqlText> {
        self.trail.declaration_of(fetch)
    }

    /// The start of [`Self::shown`], or else the server's own record of one.
    pub fn query_start(&self, end: StackEnd) -> Option<Timestamp> {
        self.shown(end).map(|shown| shown.submitted).or_else(|| self.activity.as_ref()?.query_start)
    }

    /// Whether this is one of the agent's own connections.
    pub const fn is_own(&self) -> bool {
        self.summary.is_own
    }

    pub fn application(&self) -> &str {
        &self.activity.as_ref().map_or(&self.login, |row| &row.login).application
    }

    /// The client's address. With `log_hostname` on, the backend itself keeps only the name.
    pub fn client_address(&self) -> &str {
        let from_row =
            self.activity.as_ref().map(|row| &row.login.client_address).filter(|address| !address.is_empty());
        from_row.unwrap_or(&self.login.client_address)
    }

    /// How many statements deep it is: 0 when idle.
    pub fn depth(&self) -> u32 {
        self.stack.last().map_or(0, |innermost| innermost.depth + 1)
    }

    pub(crate) fn details(
        &self,
        end: StackEnd,
        coverage: HostCoverage,
        stale: StaleSources,
        now: Timestamp,
    ) -> SessionDetails {
        let state = self.state();
        let shown = self.shown(end).cloned();
        SessionDetails {
            key: self.key,
            pid: self.login.pid,
            owner: Arc::clone(&self.login.owner),
            application: self.application().into(),
            client_address: self.client_address().into(),
            client_port: self.login.client_port,
            started: self.login.started,
            backend_type: self.login.backend_type.clone(),
            state: state.name.into(),
            waiting_reason: state.reason.into(),
            lock: state.lock.cloned(),
            activity: self.activity.clone(),
            is_activity_current: state.waits.is_some(),
            stack: self.stack.clone(),
            depth: self.depth(),
            earlier_sql: if shown.is_none() { self.login.earlier_statement.clone() } else { None },
            shown,
            query_start: self.query_start(end),
            coverage,
            stale,
            timing: self.timing,
            total: self.total.clone(),
            last_hour: self.last_hour().clone(),
            is_last_hour_partial: now < self.last_hour_partial_until,
            quality: self.quality,
            lost_records: self.lost_records,
        }
    }
}
