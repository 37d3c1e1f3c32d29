//! Live sessions and recent statements, in bounded memory. Reports are its only way in.

mod buckets;
mod executors;
mod gang;
mod retained;
mod server;
mod session;
mod window;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

pub use buckets::Bucket;
use buckets::Buckets;
use foldhash::HashMap;
use gang::Gang;
use retained::Retained;
pub use server::Server;
pub use session::{Session, State, Summary};

use crate::model::{
    ActivitySnapshot, CollectorStatus, Executor, ExecutorId, LockSnapshot, Login, Metric, QueryKey, Report,
    ServerInfo, SessionKey, Shares, Statement, Status, Timestamp, UNNUMBERED,
};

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
    gangs: HashMap<SessionKey, Box<Gang>>,
    placed: HashMap<ExecutorId, SessionKey>,
    /// Executors whose coordinator is not known yet, or is not watched.
    unplaced: HashMap<ExecutorId, Arc<Executor>>,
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
            gangs: HashMap::default(),
            placed: HashMap::default(),
            unplaced: HashMap::default(),
            slow: Retained::new(10_000, 12 << 20, 96 << 20),
            failed: Retained::new(5_000, 4 << 20, 32 << 20),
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
            Report::SessionOpened(key, login) => self.open_session(key, *login),
            Report::SessionClosed(key) => {
                let session = self.sessions.remove(&key);
                if let Some(gang) = self.gangs.get_mut(&key).filter(|gang| !gang.members.is_empty()) {
                    gang.departed = session;
                }
            }
            Report::SessionRenamed(key, id) => {
                if let Some(mut session) = self.sessions.remove(&key) {
                    session.key.id = id;
                    self.sessions.insert(session.key, session);
                }
            }
            Report::ExecutorJoined(executor) => self.place(executor),
            Report::Work(work) => self.take_work(&work),
            Report::ExecutorLeft(executor) => self.dismiss(executor),
            Report::Topology(pid, mut segments) => {
                segments.sort_by_key(|segment| segment.key);
                if let Some(server) = self.servers.iter_mut().find(|server| server.info.pid == pid) {
                    server.segments = segments.into_iter().map(|segment| (segment, false)).collect();
                }
                self.match_segments();
            }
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
                self.review_gangs(Timestamp::now());
            }
        }
    }

    fn open_session(&mut self, key: SessionKey, login: Login) {
        // After a crash recovery, a new session and its executors are the first to tell of the new epoch.
        let is_its =
            |server: &&mut Server| server.info.pid == login.postmaster && server.info.is_coordinator();
        if let Some(server) = self.servers.iter_mut().find(is_its) {
            server.info.epoch = server.info.epoch.max(Some(key.epoch));
        }
        self.sessions.insert(key, Box::new(Session::new(key, login)));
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
        let mut lingers = false;
        if let Some(distribution) = &statement.distribution {
            lingers = distribution.lingers;
            let statement = Arc::make_mut(&mut statement);
            let stack = session.as_ref().map_or(&[][..], |session| &session.stack);
            self.gangs.entry(statement.key.session).or_default().claim(statement, stack);
            if let Some(session) = &session {
                session.apply_resource_group(statement);
            }
            // A bucket could not take back the figures that the executors' next reports replace.
            lingers |= statement.shares().is_some_and(Shares::is_running);
        }
        if statement.status.is_final() && !session.as_ref().is_some_and(|session| session.is_own()) {
            self.statements += u64::from(statement.depth == 0);
            if statement.metrics[Metric::Elapsed] >= self.min_precise_nanos || lingers {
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
                Some(old) => Server {
                    info: ServerInfo { epoch: info.epoch.max(old.info.epoch), ..info },
                    ..old.clone()
                },
                None => Server::new(info),
            }
        }));
        self.match_segments();
        self.place_the_rest();
    }

    fn match_segments(&mut self) {
        let watched: Vec<_> =
            self.servers.iter().filter_map(|it| Some((it.info.segment?, it.info.port))).collect();
        self.servers.iter_mut().for_each(|server| server.match_segments(&watched));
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
        let anyone_waits = snapshot.rows.iter().any(|row| row.waits_for_lock())
            || self.waits_on_segments(snapshot.postmaster);
        if let Some(server) = self.servers.iter_mut().find(|server| server.info.pid == snapshot.postmaster) {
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
        let servers =
            self.servers.iter().filter(|server| server.info.takes_clients() || key.id >= UNNUMBERED);
        let present = servers.filter_map(|server| server.info.epoch);
        if key.epoch == 0 { present.map(|epoch| SessionKey { epoch, ..key }).collect() } else { vec![key] }
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Session> {
        self.sessions.values().map(|session| &**session)
    }

    pub fn session(&self, key: SessionKey) -> Option<&Session> {
        self.meanings(key).iter().find_map(|key| self.sessions.get(key)).map(|session| &**session)
    }

    /// On Greenplum, any count that a statement took finds it, as the one in a log line may be.
    pub fn query(&self, key: QueryKey) -> Option<Found> {
        let mut keys = self.meanings(key.session).into_iter().map(|session| session.query(key.ccnt));
        keys.find_map(|key| {
            self.exactly(key).or_else(|| self.exactly(key.session.query(self.counted_in(key)?)))
        })
    }

    fn exactly(&self, key: QueryKey) -> Option<Found> {
        let live = self.sessions.get(&key.session).and_then(|session| session.statement(key.ccnt));
        let precise = live.or_else(|| self.slow.get(key)).or_else(|| self.failed.get(key));
        let folded = || self.buckets.find(key).map(|bucket| Found::Aggregated(key, Box::new(bucket)));
        precise.cloned().map(Found::Precise).or_else(folded)
    }

    fn counted_in(&self, key: QueryKey) -> Option<i32> {
        let running = self.sessions.get(&key.session).and_then(|session| session.stack.first());
        let running =
            running.filter(|it| it.distribution.as_ref().is_some_and(|it| it.counts.contains(key.ccnt)));
        running.map(|running| running.key.ccnt).or_else(|| self.gangs.get(&key.session)?.key_of(key.ccnt))
    }

    /// The coordinator that a key's statement ran on, even after its session has ended.
    pub fn coordinator(&self, key: SessionKey) -> Option<&Server> {
        self.servers
            .iter()
            .find(|server| server.info.is_coordinator() && server.info.epoch == Some(key.epoch))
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
