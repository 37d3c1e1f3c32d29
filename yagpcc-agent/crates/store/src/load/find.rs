//! Copies out of the store what a sample needs of the sessions that are active.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use foldhash::HashMap;
use yagpcc_model::{
    Activity, ActivitySnapshot, LockWait, Login, SampledBlocker, SegmentKey, SessionKey, StackEnd, Statement,
    Timestamp, WorkSpan,
};

use super::shares::TimeCounters;
use crate::{sessions::LiveSession, store::Store};

/// An older poll does not say what the sessions are doing now.
const MAX_POLL_AGE: Duration = Duration::from_millis(2500);
const PARALLEL_WORKER: &str = "parallel worker";

/// A session that was in a statement.
pub struct ActiveSession {
    pub key: SessionKey,
    /// Its row in a fresh poll.
    pub row: Option<Arc<Activity>>,
    /// The rows of its parallel workers.
    pub workers: Vec<Arc<Activity>>,
    /// The statement that it was in, if that is followed by itself.
    pub statement: Option<Arc<Statement>>,
    /// Whether the last statement that was seen of it had set a role.
    pub had_role: bool,
    pub totals: TimeCounters,
    /// The name of its wait for a lock or in a queue.
    pub lock: Option<String>,
    pub blocker: Option<SampledBlocker>,
    /// Whether its server names its waits, so that a process in no wait event can run.
    pub has_wait_events: bool,
    /// `track_activity_query_size`.
    pub text_limit: usize,
}

#[derive(Default)]
pub struct Found {
    pub sessions: Vec<ActiveSession>,
    /// The other hosts' agents, by their segments.
    pub agents: Arc<BTreeMap<SegmentKey, Arc<str>>>,
    pub is_partial: bool,
}

impl ActiveSession {
    fn new(key: SessionKey, session: Option<&LiveSession>, statement: Option<&Arc<Statement>>) -> Self {
        let lock = session.and_then(|session| session.state().lock);
        let blocker = lock.filter(|lock| lock.blocker != 0).map(|lock| {
            let holder = lock.holders.iter().find(|holder| holder.session == lock.blocker);
            SampledBlocker {
                session: lock.blocker,
                application: holder.map(|holder| holder.application.clone()).unwrap_or_default(),
            }
        });
        let shown = session.and_then(|session| session.shown(StackEnd::Outermost));
        Self {
            key,
            row: None,
            workers: Vec::new(),
            statement: statement.cloned(),
            had_role: shown.is_some_and(|shown| !shown.owner.role.is_empty()),
            totals: session.map(|session| TimeCounters::of(&session.total)).unwrap_or_default(),
            lock: lock.map(|lock| LockWait::wait_name(&lock.lock_type, &lock.item)),
            blocker,
            has_wait_events: false,
            text_limit: 0,
        }
    }
}

/// Whether a row is in a statement. A WAL sender that streams has no start.
fn is_active(row: &Activity) -> bool {
    matches!(&*row.state, "active" | "fastpath function call") && row.query_start.is_some() && !row.own
}

/// Whether a row does not tell, since the role may not see it or `track_activities` is off.
fn is_silent(row: &Activity) -> bool {
    matches!(&*row.state, "" | "disabled") && row.login.backend_type == Login::CLIENT
}

impl Store {
    /// Returns `None` if no server that takes clients is running.
    pub(super) fn find_active(&self, own_host: &str, now: Timestamp) -> Option<Found> {
        let mut servers = self.servers.iter().filter(|server| server.info.takes_clients()).peekable();
        servers.peek()?;
        let mut found = Found { agents: Arc::clone(self.coverage.agents()), ..Found::default() };
        for server in servers {
            let poll = server.last_poll.as_deref().filter(|poll| now.since(poll.taken) <= MAX_POLL_AGE);
            if let Some(poll) = poll {
                self.add_polled(poll, &mut found.sessions);
            }
            if poll.is_none_or(|poll| poll.rows.iter().any(|row| is_silent(row))) {
                self.add_unpolled(server.info.pid, poll.is_some(), &mut found.sessions);
                found.is_partial |= poll.is_none();
            }
        }
        let mut statements = found.sessions.iter().filter_map(|session| session.statement.as_ref());
        let span =
            statements.find_map(|statement| statement.work_span().filter(|_| !statement.status.is_final()));
        // A host that was missing earlier in the statement's time does not make this moment partial.
        let second_ago = Timestamp(now.0 - 1_000_000_000);
        let span = span.map(|span| WorkSpan { began: span.began.max(second_ago), ..span });
        found.is_partial |= !self.coverage_of(span, own_host, now).missing.is_empty();
        Some(found)
    }

    fn add_polled(&self, poll: &ActivitySnapshot, found: &mut Vec<ActiveSession>) {
        let has_wait_events = poll.rows.iter().any(|row| !row.wait_event_type.is_empty());
        let (workers, leaders): (Vec<_>, Vec<_>) = poll
            .rows
            .iter()
            .filter(|row| is_active(row))
            .partition(|row| row.login.backend_type == PARALLEL_WORKER);
        // PostgreSQL 12 does not name a worker's leader, but both have the same starts.
        let mut workers_by_start = HashMap::<_, Vec<_>>::default();
        for worker in workers {
            workers_by_start.entry((worker.transaction_start, worker.query_start)).or_default().push(worker);
        }
        for row in leaders {
            let key = SessionKey { id: row.session, epoch: poll.epoch };
            let session = self.sessions.get(key);
            if session.is_some_and(LiveSession::is_own)
                || row.active_text.as_deref() == Some(Login::IDENTIFYING_STATEMENT.as_bytes())
            {
                continue;
            }
            let statement = session.and_then(|session| session.statement_polled(row, poll.taken));
            let alike = workers_by_start.get_mut(&(row.transaction_start, row.query_start));
            let own = alike.into_iter().flat_map(|alike| {
                alike.extract_if(.., |worker| worker.leader.is_none_or(|leader| leader == row.login.pid))
            });
            found.push(ActiveSession {
                row: Some(Arc::clone(row)),
                workers: own.cloned().collect(),
                has_wait_events,
                text_limit: poll.text_limit,
                ..ActiveSession::new(key, session, statement)
            });
        }
    }

    /// Adds the running statements of the sessions that the server's poll says nothing of.
    fn add_unpolled(&self, postmaster: i32, has_poll: bool, found: &mut Vec<ActiveSession>) {
        for session in self.sessions.iter().filter(|session| !session.stack.is_empty() && !session.is_own()) {
            let is_polled = has_poll && !session.activity.as_deref().is_some_and(is_silent);
            if session.login.postmaster == postmaster && !is_polled {
                found.push(ActiveSession::new(session.key, Some(session), session.stack.first()));
            }
        }
    }
}
