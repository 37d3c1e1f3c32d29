//! A session that rules may touch, and what they can know of it.

use std::sync::Arc;

use yagpcc_model::{
    Activity, Bound, BriefSql, ExpectedActivity, HitFigure, Level, Login, Owner, RuleHit, SessionCommand,
    StackEnd, StatementStatus, Timestamp, sql::SqlText,
};
use yagpcc_store::{LiveSession, Store};

use super::{
    Baselines, MAX_AGE, Reading, WantedReadings,
    blockers::{Blockers, Blocking},
    statement::RunningStatement,
};
use crate::{
    definition::{Action, Labels, Measure, Rule},
    ledger::Episode,
};

pub struct Subject<'a> {
    pub session: &'a LiveSession,
    pub running: Option<RunningStatement<'a>>,
    /// Its row of `pg_stat_activity`, if that is fresh.
    row: Option<&'a Activity>,
    blocking: Option<Blocking>,
    pub now: Timestamp,
}

/// Whether a row is that of a client. Greenplum 6 has no types of backend, and gives its own processes no port.
fn is_client(row: &Activity) -> bool {
    let is_hidden_from_agent = row.login.started.is_none();
    row.login.backend_type == Login::CLIENT && (row.login.client_port != 0 || is_hidden_from_agent)
}

impl<'a> Subject<'a> {
    /// Returns `None` for a session that no rule may touch, and for one that has nothing open.
    pub fn new(
        session: &'a LiveSession,
        store: &'a Store,
        blockers: &Blockers,
        now: Timestamp,
    ) -> Option<Self> {
        let blocking = blockers.get(session.key);
        let last_row = session.activity.as_deref();
        let is_in_transaction =
            |row: &Activity| row.transaction_start.is_some() || row.state.starts_with("idle in");
        if session.stack.is_empty() && blocking.is_none() && !last_row.is_some_and(is_in_transaction) {
            return None;
        }
        let server = store.server_of(session).filter(|server| server.info.takes_clients())?;
        // Only the server's own row says for certain whose a session is. While it cannot be asked, rules still notify.
        let is_ordinary = last_row.map_or(server.connection_error.is_some(), is_client);
        if !is_ordinary || session.is_system(&[]) || session.is_orphaned {
            return None;
        }
        let is_fresh = server.connection_error.is_none() && now.since(session.last_polled()) <= MAX_AGE;
        let row = last_row.filter(|_| is_fresh);
        let running = RunningStatement::new(session, row, &server.info, store, now);
        Some(Self { session, running, row, blocking, now })
    }

    /// Its row, if it has begun and ended no statement since that was read.
    fn current_row(&self) -> Option<&'a Activity> {
        self.row.and(self.session.state().waits)
    }

    /// The time from `since` to a poll. It goes on growing with the clock, unless the next poll says otherwise.
    fn length(&self, since: Timestamp, polled_at: Timestamp, bound: Bound) -> Reading {
        Reading {
            value: polled_at.nanos_since(since),
            bound,
            projected: self.now.max(polled_at).nanos_since(since),
        }
    }

    pub fn read(&self, measure: Measure, baselines: &mut Baselines) -> Reading {
        let polled_at = self.session.last_polled();
        let reading = match measure {
            Measure::Metric(metric) => {
                self.running.as_ref().and_then(|running| running.metric(metric, baselines))
            }
            Measure::Skew => self.running.as_ref().and_then(RunningStatement::skew),
            Measure::Slices => self.running.as_ref().and_then(RunningStatement::slices),
            Measure::Waiting => self.waiting(),
            Measure::IdleInTransaction => {
                self.idle_since().map(|since| self.length(since, polled_at, Bound::Exact))
            }
            Measure::TransactionAge => {
                let began = self.row.and_then(|row| row.transaction_start);
                began.map(|began| self.length(began, polled_at, Bound::Exact))
            }
            Measure::Blocks => self.blocking.map(|blocking| Reading::fixed(blocking.sessions, Bound::Exact)),
            Measure::BlockingTime => {
                self.blocking.map(|it| self.length(it.since, it.polled_at, Bound::AtLeast))
            }
        };
        reading.unwrap_or_default()
    }

    fn waiting(&self) -> Option<Reading> {
        let (wait, polled_at) = self.session.polled_wait()?;
        let bound = if wait.begun_by == wait.began { Bound::Exact } else { Bound::AtLeast };
        let is_fresh = self.row.is_some() && self.now.since(polled_at) <= MAX_AGE;
        is_fresh.then(|| self.length(wait.begun_by, polled_at, bound))
    }

    fn idle_since(&self) -> Option<Timestamp> {
        if !self.session.stack.is_empty() {
            return None;
        }
        self.current_row().filter(|row| row.state.starts_with("idle in transaction"))?.state_change
    }

    /// Asks for a figure to be read again.
    pub fn want(&self, measure: Measure, wanted: &mut WantedReadings) {
        if matches!(measure, Measure::Metric(_)) {
            wanted.statements |= self.running.as_ref().is_some_and(RunningStatement::is_worth_reading);
        } else {
            wanted.polls.insert(self.session.login.postmaster);
        }
    }

    /// Asks for a poll, if that would tell the application's name.
    pub fn want_labels(&self, wanted: &mut WantedReadings) {
        if self.application().is_none() {
            wanted.polls.insert(self.session.login.postmaster);
        }
    }

    /// The name that its application has now. `None` until a poll has shown that.
    fn application(&self) -> Option<&'a str> {
        match &self.running {
            None => Some(self.session.application()),
            Some(running) if running.may_have_earlier_labels() && self.row.is_some() => {
                Some(&self.current_row()?.login.application)
            }
            Some(running) => Some(&running.statement.owner.application),
        }
    }

    /// The text that says what it runs, or ran last. For a fetch that is the `DECLARE` of its cursor.
    fn telling_sql(&self) -> Option<&'a SqlText> {
        let sql = match &self.running {
            Some(running) => running.own_sql()?,
            None => self.session.shown_sql(StackEnd::Outermost)?,
        };
        let mut telling = Some(sql);
        SessionCommand::find(sql, |command| {
            if matches!(command, SessionCommand::Fetch { .. }) && !sql.declares_cursor() {
                telling = self.session.declaration_of(&command);
            }
        });
        telling
    }

    pub fn labels(&self) -> Labels<'a> {
        self.labels_with(self.telling_sql())
    }

    /// Its labels, without those of its statement.
    pub fn owner_labels(&self) -> Labels<'a> {
        self.labels_with(None)
    }

    fn labels_with(&self, sql: Option<&'a SqlText>) -> Labels<'a> {
        let charged_to =
            self.row.filter(|_| self.running.is_none()).and_then(|row| row.charged_to.as_deref());
        let shown = self.session.shown(StackEnd::Outermost).map(|shown| &*shown.owner);
        let owner = charged_to.or(shown).unwrap_or(&self.session.login.owner);
        Labels { application: self.application().and_then(Labels::known), ..Labels::of(owner, sql) }
    }

    /// Whether it takes part in replication or in a backup, as a client can.
    fn is_protected(&self) -> bool {
        const BACKUP_CALLS: [&str; 4] =
            ["pg_backup_start(", "pg_backup_stop(", "pg_start_backup(", "pg_stop_backup("];
        let template = self.session.shown_sql(StackEnd::Outermost).map_or("", |sql| &sql.shape.template);
        // A poll can find a statement before the probes have reported it.
        let polled = self.row.and_then(|row| row.active_text.as_deref()).unwrap_or_default();
        let polled = String::from_utf8_lossy(polled).to_lowercase();
        self.session.state().reason == "replication"
            || BACKUP_CALLS.iter().any(|call| template.contains(call) || polled.contains(call))
    }

    /// What a rule hits once. `None` if the session's figures may not all be of the same moment.
    pub fn episode(&self, rule: &Rule) -> Option<Episode> {
        if rule.is_about_statements() {
            let statement = self.running.as_ref()?.statement;
            let is_all_of_statement =
                rule.conditions.iter().all(|condition| condition.measure.is_of_statement());
            if !is_all_of_statement {
                self.current_row()?;
            }
            return Some(Episode::Statement {
                ccnt: statement.key.ccnt,
                began: statement.activity_start.unwrap_or(statement.submitted),
            });
        }
        let row = self.row?;
        match self.blocking {
            Some(blocking) if rule.is_about_blockers() => {
                Some(Episode::Transaction { began: blocking.episode })
            }
            // A transaction that has failed no longer shows its start.
            _ => Some(Episode::Transaction { began: row.transaction_start.or(row.state_change)? }),
        }
    }

    /// What the server must still find when a rule's action arrives. `None` if that action must not be tried now.
    pub fn expected(&self, rule: &Rule) -> Option<ExpectedActivity> {
        let waits_for = self.session.state().reason;
        if rule.action.is_destructive() && self.is_protected() {
            return None;
        }
        let mut expected = ExpectedActivity::default();
        if rule.is_about_statements() {
            let running = self.running.as_ref()?;
            let statement = running.statement;
            let frees_no_lock =
                rule.is_about_blockers() && self.blocking.is_some_and(|blocking| blocking.outlasts_cancel);
            let is_needless = match &rule.action {
                Action::Cancel => statement.status == StatementStatus::Cancelling || frees_no_lock,
                // A statement that is queued has no place to move from.
                Action::Move(group) => statement.owner.resource_group == *group || waits_for == "resgroup",
                _ => false,
            };
            if is_needless {
                return None;
            }
            // At `detail` a key names one statement, whose start changes with each fetch. Elsewhere it can name a pipeline.
            let is_named_by_key = statement.quality.level == Level::Detail && rule.action.needs_statement();
            expected.query_start = statement.activity_start.filter(|_| !is_named_by_key);
            expected.is_working = running.never_waits_for_client();
        }
        if rule.conditions.iter().any(|condition| !condition.measure.is_of_statement()) {
            let row = self.row?;
            expected.transaction_start = row.transaction_start;
            if rule.has(Measure::IdleInTransaction)
                || (row.transaction_start.is_none() && self.running.is_none())
            {
                expected.idle_since = row.state_change;
            }
        }
        // With nothing to check, the session could be ended in the middle of whatever it does next.
        let checked = expected.query_start.or(expected.transaction_start).or(expected.idle_since);
        let is_unchecked = rule.action == Action::Terminate && checked.is_none();
        (!is_unchecked).then_some(expected)
    }

    pub fn hit(&self, rule: &Rule, figures: Vec<HitFigure>) -> RuleHit {
        let session = self.session;
        let shown = session.shown(StackEnd::Outermost);
        let owner = shown.map_or(&session.login.owner, |shown| &shown.owner);
        let owner = Arc::new(Owner {
            application: self.application().unwrap_or(&owner.application).into(),
            client_address: session.client_address().into(),
            ..Owner::clone(owner)
        });
        let mut sql = session.shown_sql(StackEnd::Outermost).map(BriefSql::of).unwrap_or_default();
        if let Some(declaration) = self.telling_sql().filter(|telling| telling.shape.id != sql.query_id) {
            let declaration = BriefSql::of(declaration);
            sql.text = format!("{} /* {} */", sql.text, declaration.text).into();
            sql.is_cut |= declaration.is_cut;
        }
        RuleHit {
            rule: rule.name.clone(),
            action: rule.action.to_string(),
            key: shown.map_or(session.key.query(0), |shown| shown.key),
            pid: session.login.pid,
            owner,
            sql,
            figures,
            ..RuleHit::default()
        }
    }
}

impl Reading {
    /// A figure that does not grow by itself.
    pub const fn fixed(value: u64, bound: Bound) -> Self {
        Self { value, bound, projected: value }
    }
}
