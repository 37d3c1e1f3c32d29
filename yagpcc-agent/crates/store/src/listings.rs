//! Publishes the sessions' waits, transactions, logged statements and totals, and copies them for a reply.

use std::{sync::Arc, time::Duration};

use yagpcc_model::{
    Cost, Importance, LoggedStatement, Metric, SessionKey, SessionRecords, SessionTotals, Timestamp,
};

use crate::{sessions::LiveSession, store::Store, trail::mark_missing_hosts};

const PUBLISH_EVERY: Duration = Duration::from_millis(500);
/// A session's totals are published again for this long after a change, since they are reported after its statements.
const TOTALS_DELAY: Duration = Duration::from_millis(700);

fn totals_of(session: &LiveSession, importance: Importance) -> SessionTotals {
    let mut cost = Cost::new(&session.total, session.quality);
    if cost.quality.missing.contains(Metric::Elapsed) && session.timing.calls > 0 {
        // A poll knows the times of only those statements that it has seen.
        cost.figures[0] = session.timing.total;
        cost.quality.missing = cost.quality.missing.without(Metric::Elapsed.into());
        cost.mark_partial(Metric::Elapsed.into());
    }
    let owner =
        session.shown(yagpcc_model::StackEnd::Outermost).map_or(&session.login.owner, |shown| &shown.owner);
    let started = session.login.started.unwrap_or(session.first_seen);
    SessionTotals {
        key: session.key,
        pid: session.login.pid,
        owner: Arc::clone(owner),
        started,
        observed: session.observed.max(started),
        is_over: false,
        last_place: session.trail.last_place(),
        cost,
        importance,
    }
}

impl Store {
    /// Publishes what is due. If `is_urgent`, the agent may be about to exit, and nothing is put off.
    pub(crate) fn publish_listings(&mut self, now: Timestamp, is_urgent: bool) {
        let last = self.listings_published_at;
        if !is_urgent && last <= now && now.since(last) < PUBLISH_EVERY {
            return;
        }
        self.listings_published_at = now;
        self.waits.publish(&self.sessions, &mut self.subscribers, now, is_urgent);
        for session in self.sessions.iter_mut().filter(|session| session.trail.has_transaction()) {
            let busy_since = session.stack.first().map(|running| running.submitted);
            session.trail.publish_transaction(now, busy_since, is_urgent, &mut self.log);
        }
        self.log.publish(&mut self.subscribers, &self.coverage);
        self.publish_totals(now);
    }

    fn publish_totals(&mut self, now: Timestamp) {
        self.log.changed_sessions.retain(|key, changed| {
            let mut totals = match (&changed.closed, self.sessions.get_mut(*key)) {
                (Some(closed), _) => {
                    // Its executors' last work can be reported after it has ended.
                    let departed = self.join.gangs.get(*key).and_then(|gang| gang.departed.as_deref());
                    let cost =
                        departed.map_or(closed.cost, |session| totals_of(session, closed.importance).cost);
                    SessionTotals { cost, ..closed.clone() }
                }
                (None, Some(session)) => {
                    let importance = changed.importance.max(session.trail.importance.unwrap_or_default());
                    session.trail.importance = Some(importance);
                    totals_of(session, importance)
                }
                (None, None) => return false,
            };
            let awaits_host =
                mark_missing_hosts(&mut totals.cost, totals.started, totals.observed, &self.coverage);
            self.subscribers.notify(|subscriber| subscriber.on_session_totals(&totals));
            awaits_host || now.since(changed.changed_at) < TOTALS_DELAY
        });
    }

    /// Ends the waits and the transaction of a session that is no longer listed, unless it goes on under another source.
    pub(crate) fn close_listings(&mut self, session: &mut LiveSession) {
        let now = Timestamp::now();
        let is_over = !self.handover.is_under_way();
        if is_over {
            self.waits.on_session_closed(session.key, now);
            session.trail.on_closed(session.observed, &mut self.log);
        }
        let pending = self.log.changed_sessions.get(&session.key).map(|changed| changed.importance);
        if let Some(importance) = pending.max(session.trail.importance) {
            let totals = SessionTotals { is_over, ..totals_of(session, importance) };
            self.log.note_session(session.key, importance).closed = Some(totals);
        }
    }

    /// Copies what the store has of a session's statements, transactions and waits.
    pub fn session_records(&self, key: SessionKey, now: Timestamp) -> SessionRecords {
        let mut records = SessionRecords {
            totals: self.log.changed_sessions.get(&key).and_then(|changed| changed.closed.clone()),
            statements: self.log.statements_of(key).cloned().collect(),
            transactions: self.log.transactions_of(key).cloned().collect(),
            waits: self.waits.waits_of(key).cloned().collect(),
        };
        if let Some(session) = self.sessions.get(key).filter(|session| !session.is_own()) {
            let running = session.stack.iter().map(|statement| session.trail.describe_running(statement));
            let busy_since = session.stack.first().map(|running| running.submitted);
            records.update(SessionRecords {
                totals: Some(SessionTotals { observed: now, ..totals_of(session, Importance::ORDINARY) }),
                statements: session.trail.statements().cloned().chain(running).collect(),
                transactions: session.trail.transaction(now, busy_since).into_iter().collect(),
                waits: Vec::new(),
            });
        }
        records
    }

    /// The finished statements of a session that are kept by themselves.
    pub fn precise_statements_of(&self, key: SessionKey) -> Vec<LoggedStatement> {
        let own = self.recent.iter().filter(|statement| statement.key.session == key);
        own.map(|statement| LoggedStatement::of(statement)).collect()
    }
}
