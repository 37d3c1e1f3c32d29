//! Live sessions and recent statements, in bounded memory. Reports are its only way in.

mod annotations;
mod archive;
mod audit;
mod buckets;
mod coverage;
mod executors;
mod finished;
#[cfg(test)]
mod flood_tests;
mod gang;
mod gaps;
mod handover;
mod journal;
mod lookup;
mod orphans;
mod repeats;
mod retained;
mod revise;
mod server;
mod session;
mod steps;
mod tally;
mod window;

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use annotations::Annotations;
pub use archive::{Archive, ArchiveRules, Sum};
use audit::WorkAudit;
use buckets::Buckets;
pub use buckets::{Bucket, OVERFLOW_TEXT};
pub use coverage::{Coverage, Span};
use executors::{Placed, Remote};
use finished::{Finished, Folded};
use foldhash::HashMap;
use gang::Gang;
use handover::Interrupted;
pub use journal::{Attendance, BatchLimit, Journal, SLOW_NANOS};
use repeats::{Occurrence, Repeats};
use retained::Retained;
pub use server::Server;
pub use session::{Session, State, Summary};
pub use tally::{DURATION_BOUNDS, TALLIED, Tally};
use yagpcc_model::{
    ActivitySnapshot, CollectorStatus, Distribution, Executor, ExecutorId, LockSnapshot, Login, Metric,
    QueryKey, Report, ServerInfo, SessionKey, Statement, StatementStatus, Timestamp,
};

/// The newest of the agent's own backends are remembered, for sessions that are reported after the claim.
const OWN_BACKENDS: usize = 256;

const MAX_STOPPED_COORDINATORS: usize = 8;

#[derive(Clone)]
pub enum QueryRecord {
    Precise(Arc<Statement>),
    /// With the key in full.
    Aggregated(QueryKey, Box<Bucket>),
}

pub struct Store {
    pub min_precise: Duration,
    pub servers: Vec<Server>,
    /// The last few coordinators that have stopped, the newest first.
    stopped_coordinators: VecDeque<Server>,
    /// Of every server that has been seen.
    pub server_owners: BTreeSet<u32>,
    pub collector: CollectorStatus,
    pub collector_heard: Instant,
    /// Top-level statements that have ended, not counting the agent's own.
    pub statements: u64,
    pub tally: Tally,
    sessions: HashMap<SessionKey, Box<Session>>,
    gangs: HashMap<SessionKey, Box<Gang>>,
    pub coverage: Coverage,
    /// As [`Coverage::settled`] last had it.
    settled: Timestamp,
    remotes: HashMap<Arc<str>, Remote>,
    placed: HashMap<ExecutorId, Placed>,
    /// Executors whose coordinator is not known yet, or is not watched.
    unplaced: HashMap<ExecutorId, Arc<Executor>>,
    work_audit: WorkAudit,
    slow: Retained,
    /// Apart from the slow ones, so that a storm of errors cannot push those out.
    failed: Retained,
    repeats: Repeats,
    /// The newest of the errors that history has only in `error_buckets`.
    folded_errors: Retained,
    buckets: Buckets,
    error_buckets: Buckets,
    /// `None` while there is no history.
    pub journal: Option<Journal>,
    /// `None` while no statements are archived.
    pub archive: Option<Archive>,
    annotations: Annotations,
    is_handing_over: bool,
    interrupted: HashMap<QueryKey, Interrupted>,
    /// When a source last began to follow a server. An earlier statement may be in history already.
    newest_server_at: Timestamp,
    /// The epoch of an extension's sessions whose server is not watched.
    unwatched_epoch: Option<i32>,
    own_backends: VecDeque<(i32, Timestamp)>,
    minute: i64,
}

impl Store {
    pub fn new(min_precise: Duration) -> Self {
        Self {
            min_precise,
            servers: Vec::new(),
            stopped_coordinators: VecDeque::new(),
            server_owners: BTreeSet::new(),
            collector: CollectorStatus::default(),
            collector_heard: Instant::now(),
            statements: 0,
            tally: Tally::default(),
            sessions: HashMap::default(),
            gangs: HashMap::default(),
            coverage: Coverage::default(),
            settled: Timestamp(0),
            remotes: HashMap::default(),
            placed: HashMap::default(),
            unplaced: HashMap::default(),
            work_audit: WorkAudit::default(),
            slow: Retained::new(10_000, 12 << 20, 96 << 20),
            failed: Retained::new(5_000, 4 << 20, 32 << 20),
            repeats: Repeats::default(),
            folded_errors: Retained::new(5_000, 4 << 20, 32 << 20),
            buckets: Buckets::default(),
            error_buckets: Buckets::default(),
            journal: None,
            archive: None,
            annotations: Annotations::default(),
            is_handing_over: false,
            interrupted: HashMap::default(),
            newest_server_at: Timestamp(0),
            unwatched_epoch: None,
            own_backends: VecDeque::new(),
            minute: 0,
        }
    }

    pub fn apply(&mut self, report: Report) {
        match report {
            Report::Statement(statement)
                if self.is_handing_over && statement.depth == 0 && statement.quality.outcome_missing =>
            {
                self.interrupt(statement);
            }
            Report::Statement(statement) => self.take_statement(statement),
            Report::Usage(usage) => {
                if let Some(session) = self.sessions.get_mut(&usage.session) {
                    if let Some(gang) = self.gangs.get_mut(&usage.session) {
                        gang.credit(session, usage.observed);
                    }
                    session.take_usage(&usage);
                    let doubts =
                        self.collector.audit_marks.iter().filter(|doubt| doubt.covers(usage.session));
                    doubts.for_each(|doubt| doubt.mark(&mut session.quality));
                }
            }
            Report::SessionOpened(key, login) => self.open_session(key, *login),
            Report::SessionIdentified(key, login) => {
                if let Some(session) = self.sessions.get_mut(&key) {
                    session.identify(*login);
                    self.own_backends.iter().for_each(|&(pid, started)| session.claim_if_it_is(pid, started));
                }
            }
            Report::Annotation(key, annotation) => self.take_annotation(key, *annotation),
            Report::SessionClosed(key) => {
                let mut session = self.sessions.remove(&key);
                if let Some(session) = &mut session {
                    self.tally.collect(session);
                }
                if let Some(gang) = self.gangs.get_mut(&key) {
                    gang.departed = session;
                }
            }
            Report::SessionRenamed(key, id) => {
                if let Some(mut session) = self.sessions.remove(&key) {
                    for (lost, gang) in self.gangs.iter_mut().filter(|(lost, _)| lost.epoch == key.epoch) {
                        if gang.heir.unwrap_or(lost.id) == key.id {
                            gang.heir = Some(id);
                        }
                    }
                    if let Some(gang) = self.gangs.get_mut(&key) {
                        gang.departed = Some(Box::new(session.remnant()));
                    }
                    session.rename(id);
                    self.sessions.insert(session.key, session);
                }
            }
            Report::ExecutorJoined(executor) => self.place(executor),
            Report::Work(work) => self.take_work(&work),
            Report::ExecutorLeft(executor) => self.dismiss(executor),
            Report::Topology(pid, mut segments) => {
                segments.sort_by_key(|segment| segment.key);
                if let Some(server) = self.servers.iter_mut().find(|server| server.info.pid == pid) {
                    server.segments = segments;
                }
                self.compare_coverage();
            }
            Report::Progress(progress) => self.coverage.advance(&None, &progress),
            Report::Host(report) => self.take_host_report(*report),
            Report::HostGone(host) => self.forget_host(&host),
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
            Report::HandoverBegun => self.is_handing_over = true,
            Report::HandoverEnded => self.is_handing_over = false,
            Report::Collector(status) => {
                self.mark_earlier_statements(&status.audit_marks);
                (self.collector, self.collector_heard) = (*status, Instant::now());
                self.annotations.sweep(Timestamp::now());
                self.end_interrupted();
                self.advance(Timestamp::now());
                self.coverage.check_clock(Timestamp::now());
                self.settled = self.coverage.settled(Timestamp::now());
                self.review_gangs(Timestamp::now());
                self.review_work(Timestamp::now());
                self.tally.sample(self.sessions.values_mut().map(|session| &mut **session), Timestamp::now());
            }
        }
    }

    fn open_session(&mut self, key: SessionKey, login: Login) {
        // After a crash recovery, a new session and its executors are the first to tell of the new epoch.
        let is_its =
            |server: &&mut Server| server.info.pid == login.postmaster && server.info.is_coordinator();
        if let Some(server) = self.servers.iter_mut().find(is_its) {
            server.note_epoch(key.epoch, login.started);
        }
        if login.postmaster == 0 {
            self.unwatched_epoch = Some(key.epoch);
        }
        let mut session = Box::new(Session::new(key, login));
        if let Some(gang) = self.gangs.get_mut(&key) {
            gang.reopen(&mut session);
        }
        self.own_backends.iter().for_each(|&(pid, started)| session.claim_if_it_is(pid, started));
        self.sessions.insert(key, session);
    }

    /// Takes in that a backend is one of the agent's own, whose statements are not kept. It goes by
    /// pid and start, since anyone can take an application name.
    pub fn claim_backend(&mut self, pid: i32, started: Timestamp) {
        self.own_backends.truncate(OWN_BACKENDS);
        self.own_backends.push_front((pid, started));
        self.sessions.values_mut().for_each(|session| session.claim_if_it_is(pid, started));
    }

    /// Slides the sessions' windows, which must move even for a session that does nothing.
    fn advance(&mut self, now: Timestamp) {
        if std::mem::replace(&mut self.minute, now.minute()) != now.minute() {
            self.sessions.values_mut().for_each(|session| session.advance(now));
            // While history is stuck, its buckets wait in the journal, or are counted as dropped.
            self.journal_buckets();
        }
    }

    #[inline]
    fn take_statement(&mut self, mut statement: Arc<Statement>) {
        if !self.interrupted.is_empty() {
            self.interrupted.remove(&statement.key);
        }
        self.mark_if_in_doubt(&mut statement);
        let session = self.sessions.get_mut(&statement.key.session);
        if let Some(session) = &session {
            session.apply_cancel(&mut statement);
        }
        let mut gang = None;
        if statement.distribution.is_some() {
            let statement = Arc::make_mut(&mut statement);
            let stack = session.as_ref().map_or(&[][..], |session| &session.stack);
            gang.insert(self.gangs.entry(statement.key.session).or_default()).claim(statement, stack);
            if let Some(session) = &session {
                session.apply_resource_group(statement);
            }
        }
        self.annotations.apply(&mut statement);
        let (distribution, mut folded, mut summed, mut is_kept) =
            (statement.distribution.as_deref(), None, None, false);
        // A batch has the text of only one of its statements, and the work of them all.
        let is_identifying = *statement.sql.text == *Login::IDENTIFYING_STATEMENT && !statement.quality.batch;
        let is_own = is_identifying || session.as_ref().is_some_and(|session| session.is_own());
        if statement.status.is_final() && !is_own {
            if statement.depth == 0 {
                self.statements += 1;
                self.tally.count(&statement);
            }
            // A bucket could not take back the figures that the executors' next reports replace.
            let lingers = distribution.is_some_and(|it| it.lingers || it.work.is_running());
            let min_precise = self
                .archive
                .as_ref()
                .map_or(self.min_precise, |it| it.rules.min_duration.min(self.min_precise));
            let is_slow = Duration::from_nanos(statement.metrics[Metric::Elapsed]) >= min_precise;
            let can_fold = !is_slow && !lingers && statement.submitted >= self.newest_server_at;
            if statement.status == StatementStatus::Done {
                if can_fold {
                    folded = Some(Folded::Success(self.buckets.fold(&statement)));
                } else {
                    self.slow.push(Arc::clone(&statement));
                }
            } else {
                match self.repeats.classify(&statement) {
                    Occurrence::Repeat if can_fold => {
                        folded = Some(Folded::Error(self.error_buckets.fold(&statement)));
                        self.folded_errors.push(Arc::clone(&statement));
                    }
                    Occurrence::Example if !can_fold => self.slow.push(Arc::clone(&statement)),
                    Occurrence::Example | Occurrence::Repeat => self.failed.push(Arc::clone(&statement)),
                }
            }
            is_kept = folded.is_none();
            summed = self.archive.as_mut().and_then(|archive| archive.add(&statement, is_kept));
            if is_kept && let Some(journal) = &mut self.journal {
                journal.add(QueryRecord::Precise(Arc::clone(&statement)));
            }
        }
        if let Some((gang, &Distribution { commands: counts, lingers, step_kind, .. })) =
            gang.zip(distribution)
            && let Some(ended) = statement.ended().filter(|_| counts.first <= counts.last)
        {
            let finished = Finished {
                ccnt: statement.key.ccnt,
                counts,
                depth: statement.depth,
                step_kind,
                began: statement.submitted,
                ended,
                lingers,
                is_kept,
                folded,
                summed,
            };
            self.coverage.forget(gang.finished.push(finished, self.settled));
        }
        if let Some(session) = session {
            session.take_statement(statement);
        }
    }

    fn take_servers(&mut self, servers: Vec<ServerInfo>) {
        self.newest_server_at =
            servers.iter().map(|info| info.watched_since).fold(self.newest_server_at, Ord::max);
        self.server_owners.extend(servers.iter().map(|info| info.uid));
        self.coverage.follow(&None, &servers.iter().filter_map(ServerInfo::watched).collect::<Vec<_>>());
        let mut known = std::mem::take(&mut self.servers);
        for stopped in known.extract_if(.., |old| servers.iter().all(|info| info.pid != old.info.pid)) {
            if stopped.info.is_coordinator() {
                self.stopped_coordinators.push_front(stopped);
                self.stopped_coordinators.truncate(MAX_STOPPED_COORDINATORS);
            }
        }
        for info in servers {
            let old =
                known.iter().position(|old| old.info.pid == info.pid).map(|place| known.swap_remove(place));
            let mut server = old.unwrap_or_else(|| self.new_server(&info));
            server.update(info);
            self.servers.push(server);
        }
        self.compare_coverage();
        self.place_the_rest();
    }

    fn new_server(&mut self, info: &ServerInfo) -> Server {
        let mut server = Server::new(info.clone());
        if info.is_coordinator() {
            self.coverage.begin(info.watched_since);
            // Its segments are most likely those that it had, and its first statements come before they are read.
            let mut stopped = self.stopped_coordinators.iter();
            if let Some(before) = stopped.find(|it| it.info.data_directory == info.data_directory) {
                server.segments.clone_from(&before.segments);
            }
        }
        server
    }

    fn compare_coverage(&mut self) {
        let is_unread =
            self.servers.iter().any(|server| server.info.is_coordinator() && server.segments.is_empty());
        self.coverage.compare(self.servers.iter().flat_map(|server| &server.segments), is_unread);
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
            if !(snapshot.lacks_segments && session.waits_on_segment) {
                session.take_lock_wait(waits.remove(key), snapshot.taken);
            }
        }
        self.servers
            .iter_mut()
            .filter(|server| server.info.pid == snapshot.postmaster && !snapshot.lacks_segments)
            .for_each(|s| s.locks_at = snapshot.taken);
    }
}

#[cfg(test)]
mod tests;
