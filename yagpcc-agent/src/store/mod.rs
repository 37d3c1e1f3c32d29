//! Live sessions and recent statements, in bounded memory. Reports are its only way in.

mod buckets;
mod retained;
mod session;
mod window;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

pub use buckets::Bucket;
use buckets::Buckets;
use foldhash::HashMap;
use retained::Retained;
pub use session::{Session, State, Summary};

use crate::model::{
    ActivitySnapshot, CollectorStatus, LockSnapshot, Metric, QueryKey, Report, ServerInfo, SessionKey,
    Statement, Status, Timestamp,
};

/// A source that has been silent for this long is stale.
const STALE_AFTER: Duration = Duration::from_secs(4);

#[derive(Clone, Debug)]
pub struct Server {
    pub info: ServerInfo,
    pub connection_error: Option<String>,
    activity_at: Timestamp,
    locks_at: Timestamp,
    /// Since when some session has been waiting for a lock.
    waiting_since: Option<Timestamp>,
}

impl Server {
    /// The names of the SQL sources that have stopped answering.
    pub fn stale_sources(&self, now: Timestamp) -> impl Iterator<Item = &'static str> {
        let activity = self.connection_error.is_some() || now.since(self.activity_at) > STALE_AFTER;
        let locks = activity
            || self.waiting_since.is_some_and(|since| now.since(since.max(self.locks_at)) > STALE_AFTER);
        [("activity", activity), ("locks", locks)]
            .into_iter()
            .filter_map(|(name, stale)| stale.then_some(name))
    }
}

pub enum Found {
    Precise(Arc<Statement>),
    /// With the key in full.
    Aggregated(QueryKey, Box<Bucket>),
}

pub struct Store {
    min_precise_nanos: u64,
    pub servers: Vec<Server>,
    /// Of every server that has been seen.
    pub server_owners: BTreeSet<u32>,
    pub collector: CollectorStatus,
    /// Top-level statements that have ended, not counting the agent's own.
    pub statements: u64,
    sessions: HashMap<SessionKey, Box<Session>>,
    slow: Retained,
    /// Apart from the slow ones, so that a storm of errors cannot push those out.
    failed: Retained,
    buckets: Buckets,
    minute: i64,
}

impl Store {
    pub fn new(min_precise: Duration) -> Self {
        Self {
            min_precise_nanos: min_precise.as_nanos().try_into().unwrap_or(u64::MAX),
            servers: Vec::new(),
            server_owners: BTreeSet::new(),
            collector: CollectorStatus::default(),
            statements: 0,
            sessions: HashMap::default(),
            slow: Retained::new(10_000, 12 << 20),
            failed: Retained::new(5_000, 4 << 20),
            buckets: Buckets::default(),
            minute: 0,
        }
    }

    pub fn apply(&mut self, report: Report) {
        match report {
            Report::Statement(statement) => self.take_statement(statement),
            Report::Usage(usage) => {
                if let Some(session) = self.sessions.get_mut(&usage.session) {
                    session.take_usage(&usage);
                }
            }
            Report::SessionOpened(key, login) => {
                self.sessions.insert(key, Box::new(Session::new(key, *login)));
            }
            Report::SessionClosed(key) => _ = self.sessions.remove(&key),
            Report::CancelSent(key) => {
                if let Some(session) = self.sessions.get_mut(&key.session) {
                    session.note_cancel(key.ccnt);
                }
            }
            Report::Activity(snapshot) => self.take_activity(&snapshot),
            Report::Locks(snapshot) => self.take_locks(snapshot),
            Report::Servers(servers) => self.take_servers(servers),
            Report::ConnectionLost(pid, why) => {
                self.servers
                    .iter_mut()
                    .filter(|server| server.info.pid == pid)
                    .for_each(|s| s.connection_error = Some(why.clone()));
            }
            Report::Collector(status) => {
                self.collector = *status;
                self.advance(Timestamp::now());
            }
        }
    }

    /// Slides the sessions' windows, which must move even for a session that does nothing.
    fn advance(&mut self, now: Timestamp) {
        if std::mem::replace(&mut self.minute, now.minute()) != now.minute() {
            self.sessions.values_mut().for_each(|session| session.advance(now));
        }
    }

    #[inline]
    fn take_statement(&mut self, mut statement: Arc<Statement>) {
        let session = self.sessions.get_mut(&statement.key.session);
        if let Some(session) = &session {
            session.apply_cancel(&mut statement);
        }
        if statement.status.is_final() && !session.as_ref().is_some_and(|session| session.is_own()) {
            self.statements += u64::from(statement.depth == 0);
            if statement.total()[Metric::Elapsed] >= self.min_precise_nanos {
                self.slow.push(Arc::clone(&statement));
            } else if statement.status == Status::Done {
                self.buckets.fold(&statement);
            } else {
                self.failed.push(Arc::clone(&statement));
            }
        }
        if let Some(session) = session {
            session.take_statement(statement);
        }
    }

    fn take_servers(&mut self, servers: Vec<ServerInfo>) {
        self.server_owners.extend(servers.iter().map(|info| info.uid));
        let known = std::mem::take(&mut self.servers);
        self.servers.extend(servers.into_iter().map(|info| {
            match known.iter().find(|old| old.info.pid == info.pid) {
                Some(old) => Server { info, ..old.clone() },
                None => Server {
                    info,
                    connection_error: None,
                    activity_at: Timestamp(0),
                    locks_at: Timestamp(0),
                    waiting_since: None,
                },
            }
        }));
    }

    fn take_activity(&mut self, snapshot: &ActivitySnapshot) {
        for row in &snapshot.rows {
            let session = self.sessions.get_mut(&SessionKey { id: row.session, epoch: snapshot.epoch });
            // A role that may not see other sessions gets no start times.
            if let Some(session) =
                session.filter(|s| row.login.started.is_none() || s.login.started == row.login.started)
            {
                session.take_activity(row, snapshot.taken);
            }
        }
        if let Some(server) = self.servers.iter_mut().find(|server| server.info.pid == snapshot.postmaster) {
            let anyone_waits = snapshot.rows.iter().any(|row| row.waits_for_lock());
            server.waiting_since = server.waiting_since.or(Some(snapshot.taken)).filter(|_| anyone_waits);
            (server.activity_at, server.connection_error) = (snapshot.taken, None);
        }
    }

    fn take_locks(&mut self, snapshot: LockSnapshot) {
        let mut waits: HashMap<_, _> = snapshot.waits.into_iter().collect();
        for (key, session) in
            self.sessions.iter_mut().filter(|(_, session)| session.login.postmaster == snapshot.postmaster)
        {
            session.take_lock_wait(waits.remove(key), snapshot.taken);
        }
        self.servers
            .iter_mut()
            .filter(|server| server.info.pid == snapshot.postmaster)
            .for_each(|s| s.locks_at = snapshot.taken);
    }

    pub fn server(&self, session: &Session) -> Option<&Server> {
        self.servers.iter().find(|server| server.info.pid == session.login.postmaster)
    }

    /// The keys that a request can mean: epoch 0 stands for that of any running server.
    fn meanings(&self, key: SessionKey) -> Vec<SessionKey> {
        let present = self.servers.iter().filter_map(|server| server.info.epoch);
        if key.epoch == 0 { present.map(|epoch| SessionKey { epoch, ..key }).collect() } else { vec![key] }
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Session> {
        self.sessions.values().map(|session| &**session)
    }

    pub fn session(&self, key: SessionKey) -> Option<&Session> {
        self.meanings(key).iter().find_map(|key| self.sessions.get(key)).map(|session| &**session)
    }

    pub fn query(&self, key: QueryKey) -> Option<Found> {
        self.meanings(key.session).into_iter().map(|session| session.query(key.ccnt)).find_map(|key| {
            let live = self.sessions.get(&key.session).and_then(|session| session.statement(key.ccnt));
            let precise = live.or_else(|| self.slow.get(key)).or_else(|| self.failed.get(key));
            precise
                .cloned()
                .map(Found::Precise)
                .or_else(|| self.buckets.find(key).map(|b| Found::Aggregated(key, Box::new(b))))
        })
    }

    /// Every statement that is held one by one, running or finished.
    pub fn precise(&self) -> impl Iterator<Item = &Arc<Statement>> {
        let running = self.sessions().filter(|session| !session.is_own()).flat_map(|session| &session.stack);
        running.chain(self.slow.iter()).chain(self.failed.iter())
    }

    /// The `limit` buckets with the most CPU time.
    pub fn costliest_buckets(&self, limit: usize, with_nested: bool) -> Vec<Bucket> {
        self.buckets.costliest(limit, with_nested)
    }
}

#[cfg(test)]
mod tests;
