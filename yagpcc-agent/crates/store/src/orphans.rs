//! Gangs that have outlived their sessions.

use std::{sync::Arc, time::Duration};

use yagpcc_model::{Login, SessionKey, SliceSource, Timestamp};

use crate::{Server, Session, Store};

/// Executors exit a moment after their coordinator's backend does.
const ORPHANED_AFTER: Duration = Duration::from_secs(2);
/// How long a gang with no session and no executors outlasts the last report that could be for it.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(10);

impl Store {
    /// Brings sessions' totals up to date, lists the orphans, and forgets the gangs that are over.
    pub(super) fn review_gangs(&mut self, now: Timestamp) {
        let (sessions, servers, coverage, tally, settled) =
            (&mut self.sessions, &self.servers, &mut self.coverage, &mut self.tally, self.settled);
        self.gangs.retain(|&key, gang| {
            if let Some(session) = sessions.get_mut(&SessionKey { id: gang.heir.unwrap_or(key.id), ..key }) {
                gang.credit(session, now);
            } else if let Some(mut session) = gang.departed.take() {
                // Other hosts report its last statement after it has gone.
                gang.credit(&mut session, now);
                tally.collect(&mut session);
                gang.departed = Some(session);
            }
            if sessions.get(&key).is_some_and(|session| !session.is_orphaned) {
                gang.alone_since = None;
                return true;
            }
            // The coordinator's own workers, such as the deadlock detector, keep idle gangs and show
            // no session. So a gang whose session was never seen is an orphan only while it works.
            let had_session = gang.departed.is_some() || sessions.contains_key(&key);
            if !had_session && !gang.rosters.is_empty() && !gang.running.is_running() {
                gang.alone_since = None;
                return true;
            }
            let since = *gang.alone_since.get_or_insert(now);
            if gang.rosters.is_empty() {
                if let Some(mut orphan) = sessions.remove(&key) {
                    tally.collect(&mut orphan);
                }
                let is_over = settled.since(since) >= FORGOTTEN_AFTER;
                if is_over {
                    coverage.forget(since);
                }
                return !is_over;
            }
            // A host that is silent may have seen its executors go.
            let heard = |source: &SliceSource| match source {
                SliceSource::Executor(_) => now,
                SliceSource::Host(host) => coverage.through(&Some(Arc::clone(host))).unwrap_or_default(),
            };
            let survivor =
                gang.rosters.iter().find(|(source, _)| heard(source).since(since) >= ORPHANED_AFTER);
            let may_be_unseen =
                |it: &Server| it.info.pid == gang.postmaster && !it.info.probed && it.activity_at < since;
            if let Some((_, roster)) =
                survivor.filter(|_| !sessions.contains_key(&key) && !servers.iter().any(may_be_unseen))
            {
                let login = Login {
                    postmaster: gang.postmaster,
                    owner: Arc::clone(&roster.owner),
                    backend_type: Login::CLIENT.into(),
                    ..Login::default()
                };
                let mut session = gang.departed.take().unwrap_or_else(|| Box::new(Session::new(key, login)));
                session.orphan();
                gang.heir = None;
                sessions.insert(key, session);
            }
            true
        });
    }
}
