//! The servers that are watched, what their polls have said, and how the collector follows them.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use yagpcc_model::{
    ActivitySnapshot, CollectorStatus, Level, Login, RoleDirectory, SegmentConfig, ServerInfo, ServerName,
    SessionKey, SessionRef, StaleSources, Timestamp, UNNUMBERED,
};

/// A poll that has been silent for this long is stale.
const STALE_AFTER: Duration = Duration::from_secs(4);

/// More than another host's times are off once they are converted, and less than a recovery takes.
const CLOCK_ERROR_NANOS: i64 = 20_000_000;

const MAX_STOPPED_COORDINATORS: usize = 8;

/// A server, with what its SQL connections have said of it.
#[derive(Clone, Debug)]
pub struct KnownServer {
    pub info: ServerInfo,
    pub connection_error: Option<String>,
    /// For a Greenplum coordinator, its cluster in the order of the keys.
    pub segments: Arc<[SegmentConfig]>,
    /// Its last poll of `pg_stat_activity`.
    pub(crate) last_poll: Option<Arc<ActivitySnapshot>>,
    activity_at: Timestamp,
    locks_at: Timestamp,
    /// Since when some session has been waiting for a lock.
    waiting_since: Option<Timestamp>,
    earlier_epoch: Option<EarlierEpoch>,
    /// Whether a login has been seen in the present epoch.
    has_had_session: bool,
}

/// A server's epoch before its last crash recovery.
#[derive(Clone, Copy, Debug)]
struct EarlierEpoch {
    epoch: i32,
    until: Timestamp,
}

impl KnownServer {
    fn new(info: ServerInfo) -> Self {
        Self {
            info,
            connection_error: None,
            segments: Arc::default(),
            last_poll: None,
            activity_at: Timestamp(0),
            locks_at: Timestamp(0),
            waiting_since: None,
            earlier_epoch: None,
            has_had_session: false,
        }
    }

    fn update(&mut self, info: ServerInfo) {
        if let Some(epoch) = info.epoch {
            self.note_epoch(epoch);
        }
        self.info = ServerInfo { epoch: self.info.epoch, ..info };
    }

    fn note_epoch(&mut self, epoch: i32) {
        if self.info.epoch < Some(epoch) {
            let until = Timestamp(i64::from(epoch) * 1_000_000_000);
            self.earlier_epoch = self.info.epoch.replace(epoch).map(|epoch| EarlierEpoch { epoch, until });
            self.has_had_session = false;
        }
    }

    /// An epoch counts whole seconds. If probes see every login, the first one's time says better
    /// which executors are from before it.
    fn note_login(&mut self, epoch: i32, started: Timestamp) {
        if !self.info.probed || self.info.epoch != Some(epoch) || self.has_had_session {
            return;
        }
        if let Some(earlier) = &mut self.earlier_epoch {
            earlier.until = Timestamp(started.0 - CLOCK_ERROR_NANOS);
        }
        self.has_had_session = true;
    }

    /// Its roles and its resource groups or queues, as its last poll had them.
    pub fn roles(&self) -> Option<&RoleDirectory> {
        Some(&self.last_poll.as_ref()?.roles)
    }

    pub(crate) fn epoch_at(&self, time: Timestamp) -> Option<i32> {
        match self.earlier_epoch {
            Some(earlier) if time < earlier.until => Some(earlier.epoch),
            _ => self.info.epoch,
        }
    }

    /// Whether its sessions are found by polling, and no poll has been taken since `time`.
    pub(crate) fn is_unpolled_since(&self, time: Timestamp) -> bool {
        !self.info.probed && self.activity_at < time
    }

    pub(crate) fn on_activity(&mut self, taken: Timestamp) {
        self.activity_at = taken;
        self.connection_error = None;
    }

    /// Notes whether any session was waiting for a lock at the last poll. Locks are read only then.
    pub(crate) fn set_waiting(&mut self, anyone_waits: bool) {
        self.waiting_since = if anyone_waits { self.waiting_since.or(Some(self.activity_at)) } else { None };
    }

    pub(crate) const fn on_locks(&mut self, taken: Timestamp) {
        self.locks_at = taken;
    }

    pub(crate) fn stale_sources(&self, now: Timestamp) -> StaleSources {
        self.sources_older_than(STALE_AFTER, now)
    }

    /// Which of its polls have failed, or have been silent for longer than `limit`.
    pub(crate) fn sources_older_than(&self, limit: Duration, now: Timestamp) -> StaleSources {
        let activity = self.connection_error.is_some() || now.since(self.activity_at) > limit;
        let locks_are_late =
            self.waiting_since.is_some_and(|since| now.since(since.max(self.locks_at)) > limit);
        StaleSources { activity, locks: activity || locks_are_late }
    }
}

/// The servers on this host, and the collector's last report on itself.
pub struct WatchedServers {
    running: Vec<KnownServer>,
    /// The last few coordinators that have stopped, the newest first.
    stopped_coordinators: VecDeque<KnownServer>,
    /// The uid of every server that has been seen.
    owners: BTreeSet<u32>,
    watched_since: Timestamp,
    /// The epoch of an extension's sessions whose server is not watched.
    unwatched_epoch: Option<i32>,
    collector: CollectorStatus,
    collector_heard: Instant,
}

impl WatchedServers {
    pub(crate) fn new() -> Self {
        Self {
            running: Vec::new(),
            stopped_coordinators: VecDeque::new(),
            owners: BTreeSet::new(),
            watched_since: Timestamp(0),
            unwatched_epoch: None,
            collector: CollectorStatus::default(),
            collector_heard: Instant::now(),
        }
    }

    /// Replaces the list of running servers.
    pub(crate) fn replace(&mut self, servers: Vec<ServerInfo>) {
        let mut known = std::mem::take(&mut self.running);
        for stopped in known.extract_if(.., |old| servers.iter().all(|info| info.pid != old.info.pid)) {
            if stopped.info.is_coordinator() {
                self.stopped_coordinators.push_front(stopped);
                self.stopped_coordinators.truncate(MAX_STOPPED_COORDINATORS);
            }
        }
        for info in servers {
            self.watched_since = self.watched_since.max(info.watched_since);
            self.owners.insert(info.uid);
            let mut server = match known.iter().position(|old| old.info.pid == info.pid) {
                Some(index) => known.swap_remove(index),
                None => self.new_server(&info),
            };
            server.update(info);
            self.running.push(server);
        }
    }

    fn new_server(&self, info: &ServerInfo) -> KnownServer {
        let mut server = KnownServer::new(info.clone());
        // A coordinator most likely has the segments that it had, and its first statements come before they are read.
        let mut stopped = self.stopped_coordinators.iter();
        if info.is_coordinator()
            && let Some(before) = stopped.find(|before| before.info.data_directory == info.data_directory)
        {
            server.segments = Arc::clone(&before.segments);
        }
        server
    }

    pub(crate) fn on_login(&mut self, key: SessionKey, login: &Login) {
        if login.postmaster == 0 {
            self.unwatched_epoch = Some(key.epoch);
        }
        // After a crash recovery, a new session and its executors are the first to tell of the new epoch.
        if let Some(server) = self.get_mut(login.postmaster)
            && server.info.is_coordinator()
        {
            server.note_epoch(key.epoch);
            if let Some(started) = login.started {
                server.note_login(key.epoch, started);
            }
        }
    }

    pub(crate) fn set_collector(&mut self, status: CollectorStatus) {
        self.collector = status;
        self.collector_heard = Instant::now();
    }

    pub(crate) fn get_mut(&mut self, postmaster: i32) -> Option<&mut KnownServer> {
        self.running.iter_mut().find(|server| server.info.pid == postmaster)
    }

    pub(crate) fn get(&self, postmaster: i32) -> Option<&KnownServer> {
        self.iter().find(|server| server.info.pid == postmaster)
    }

    pub fn iter(&self) -> impl Iterator<Item = &KnownServer> {
        self.running.iter()
    }

    pub const fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub(crate) fn coordinators(&self) -> impl Iterator<Item = &KnownServer> {
        self.iter().filter(|server| server.info.is_coordinator())
    }

    /// The coordinator that a session ran on, even after the session has ended.
    pub(crate) fn coordinator_of(&self, session: SessionKey) -> Option<&KnownServer> {
        self.coordinators().find(|server| server.info.epoch == Some(session.epoch))
    }

    /// The coordinator that an executor works for. Polling cannot tell which cluster a process belongs to,
    /// and so needs there to be only one.
    pub(crate) fn coordinator_of_executor(&self, session: &SessionRef) -> Option<&KnownServer> {
        let mut candidates = self.coordinators().filter(|server| {
            server.info.started.zip(session.cluster_start).is_none_or(|(own, reported)| own == reported)
        });
        match (candidates.next(), candidates.next()) {
            (Some(only), None) => Some(only),
            (Some(_), Some(_)) => None,
            // Executors outlive their coordinator, and other hosts report after it has stopped.
            (None, _) => {
                let start = session.cluster_start?;
                self.stopped_coordinators.iter().find(|server| server.info.started == Some(start))
            }
        }
    }

    /// Whether a coordinator's epoch is known. Until then, what other hosts report cannot be placed.
    pub fn has_coordinator(&self) -> bool {
        self.coordinators().any(|server| server.info.epoch.is_some())
    }

    /// The name of the coordinator that stopped last, as far as it is known.
    pub fn last_coordinator(&self) -> ServerName {
        let last = self.stopped_coordinators.front();
        last.map_or_else(ServerName::unknown_coordinator, |server| server.info.name())
    }

    /// When a source last began to follow a server. An earlier statement may be in history already.
    pub(crate) const fn watched_since(&self) -> Timestamp {
        self.watched_since
    }

    /// Whether every server that has been seen, and at least one, has belonged to this user.
    pub fn all_belong_to(&self, uid: u32) -> bool {
        self.owners.iter().eq([&uid])
    }

    /// The keys that a request can mean: epoch 0 stands for that of any running server.
    pub fn resolve(&self, key: SessionKey) -> Vec<SessionKey> {
        if key.epoch != 0 {
            return vec![key];
        }
        let servers = self.iter().filter(|server| server.info.takes_clients() || key.id >= UNNUMBERED);
        let epochs = servers.filter_map(|server| server.info.epoch).chain(self.unwatched_epoch);
        epochs.map(|epoch| SessionKey { epoch, ..key }).collect()
    }

    /// Whether some server's running statements are still unknown, because its first poll is under way.
    pub fn awaits_first_poll(&self) -> bool {
        self.iter().any(|server| {
            server.info.takes_clients()
                && server.is_unpolled_since(server.info.watched_since)
                && server.connection_error.is_none()
        })
    }

    pub const fn collector(&self) -> &CollectorStatus {
        &self.collector
    }

    /// When the collector last reported on itself.
    pub const fn collector_heard(&self) -> Instant {
        self.collector_heard
    }

    /// The level at which that server is followed.
    pub fn level_of(&self, info: &ServerInfo) -> Level {
        let status = self.collector.servers.iter().find(|status| status.pid == info.pid);
        status.map_or(self.collector.level, |status| status.level)
    }

    /// The lowest level that any server has, which is the collector's own unless one cannot have that.
    pub fn level(&self) -> Level {
        self.collector.servers.iter().map(|status| status.level).min().unwrap_or(self.collector.level)
    }

    /// Why the host is at [`Self::level`].
    pub fn level_reason(&self) -> String {
        let CollectorStatus { level, reason, .. } = &self.collector;
        let lowest = self.level();
        match self.iter().find(|server| self.level_of(&server.info) == lowest) {
            Some(server) if lowest != *level => {
                format!("{} cannot be followed at {}; {reason}", server.info.name(), level.name())
            }
            _ => reason.clone(),
        }
    }
}
