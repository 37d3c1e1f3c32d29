//! Answers look-ups across the parts of the store. In a key that is looked up, epoch 0 stands for that of any
//! running server.

use std::{collections::BTreeSet, sync::Arc};

use yagpcc_model::{
    Bucket, HostCoverage, HostProgress, Problem, QueryContext, QueryKey, QueryRecord, SegmentHosts,
    SessionDetails, SessionKey, StackEnd, StaleSources, Statement, Timestamp, WorkSpan,
};

use crate::{
    coverage::ClusterCoverage,
    join::ListedExecutor,
    servers::{KnownServer, WatchedServers},
    sessions::LiveSession,
    store::Store,
};

impl Store {
    pub const fn servers(&self) -> &WatchedServers {
        &self.servers
    }

    pub const fn coverage(&self) -> &ClusterCoverage {
        &self.coverage
    }

    pub fn sessions(&self) -> impl Iterator<Item = &LiveSession> {
        self.sessions.iter()
    }

    pub fn session(&self, key: SessionKey) -> Option<&LiveSession> {
        self.servers.resolve(key).into_iter().find_map(|key| self.sessions.get(key))
    }

    /// The keys of all the sessions that `key` can mean, in order. Servers in containers give out the same ids.
    pub fn sessions_named(&self, key: SessionKey) -> BTreeSet<SessionKey> {
        self.servers.resolve(key).into_iter().filter(|&key| self.sessions.get(key).is_some()).collect()
    }

    pub fn server_of(&self, session: &LiveSession) -> Option<&KnownServer> {
        self.servers.get(session.login.postmaster)
    }

    /// Finds a statement or its bucket. On Greenplum, any count that a statement took finds it, as the one in a
    /// log line may be.
    pub fn query(&self, key: QueryKey) -> Option<QueryRecord> {
        let mut keys = self.servers.resolve(key.session).into_iter().map(|session| session.query(key.ccnt));
        keys.find_map(|key| self.record(key).or_else(|| self.record(self.owner_of_count(key)?)))
    }

    /// The statement with exactly this key, if it is held by itself.
    pub(crate) fn statement(&self, key: QueryKey) -> Option<&Arc<Statement>> {
        let live = self.sessions.get(key.session).and_then(|session| session.statement(key));
        live.or_else(|| self.handover.get(key)).or_else(|| self.recent.get(key))
    }

    fn record(&self, key: QueryKey) -> Option<QueryRecord> {
        match self.statement(key) {
            Some(statement) => Some(QueryRecord::Precise(Arc::clone(statement))),
            None => {
                Some(QueryRecord::Aggregated(key, Box::new(self.recent.bucket_of(key)?.shown_under(key))))
            }
        }
    }

    /// The key of the top-level statement that took the count in `key`.
    fn owner_of_count(&self, key: QueryKey) -> Option<QueryKey> {
        let took_count = |statement: &Statement| {
            statement
                .distribution
                .as_ref()
                .is_some_and(|distribution| distribution.commands.contains(key.ccnt))
        };
        if let Some(running) = self.sessions.get(key.session).and_then(|session| session.stack.first())
            && took_count(running)
        {
            return Some(key.session.query(running.key.ccnt));
        }
        if let Some(claim) =
            self.join.gangs.get(key.session).and_then(|gang| gang.finished.top_level(key.ccnt))
        {
            return Some(key.session.query(claim.ccnt));
        }
        // The session is forgotten. A simple query takes two counts in a row, and either can be its key.
        let neighbours =
            [key.ccnt.saturating_sub(1), key.ccnt.saturating_add(1)].map(|ccnt| key.session.query(ccnt));
        neighbours.into_iter().find(|&neighbour| {
            self.statement(neighbour).is_some_and(|statement| statement.depth == 0 && took_count(statement))
        })
    }

    /// Whether the key names a running statement, or the count that its segments are running.
    pub fn is_running(&self, key: QueryKey) -> bool {
        if self.query(key).is_some_and(|record| record.is_running()) {
            return true;
        }
        let work = self.session(key.session).and_then(|session| session.stack.first()?.segment_work());
        work.is_some_and(|work| work.running().any(|(ccnt, _)| ccnt == key.ccnt))
    }

    /// Every statement that is held by itself, running or finished.
    pub fn precise(&self) -> impl Iterator<Item = &Arc<Statement>> {
        let running = self.sessions().filter(|session| !session.is_own()).flat_map(|session| &session.stack);
        running.chain(self.recent.iter())
    }

    /// The `limit` buckets with the most CPU time. A `max_depth` of 0 leaves out nested statements.
    pub fn costliest_buckets(&self, limit: usize, max_depth: u32) -> Vec<Bucket> {
        self.recent.costliest_buckets(limit, max_depth)
    }

    /// The executors of the wanted sessions, in order.
    pub fn executors(&self, is_wanted: impl Fn(SessionKey) -> bool) -> Vec<ListedExecutor> {
        self.join.gangs.executors(is_wanted)
    }

    /// The hosts of a session's executors, by the cluster's names and by their agents'. It leaves out the
    /// executors for which it has neither.
    pub fn executor_hosts(&self, session: SessionKey) -> impl Iterator<Item = &str> {
        let lists = self.join.gangs.get(session).into_iter().flat_map(|gang| gang.executors.values());
        // The executors in one list are all on one host.
        let segments = lists.filter_map(|list| Some(list.executors.first()?.segment));
        segments.flat_map(move |segment| {
            let cluster = self.servers.coordinator_of(session).map_or(&[][..], |server| &server.segments);
            let index = cluster.binary_search_by_key(&segment, |config| config.key).ok();
            let configured = index.map(|index| &*cluster[index].host);
            configured.into_iter().chain(self.coverage.agents().get(&segment).map(|name| &**name))
        })
    }

    /// Whether an executor of that coordinator waits for a lock, which the coordinator's views do not show.
    pub fn waits_on_segments(&self, postmaster: i32) -> bool {
        self.join.gangs.waits_for_lock(postmaster)
    }

    /// The finding that segments' work reaches no statement, while it stands.
    pub fn unplaced_work(&self) -> Option<Problem> {
        self.join.unplaced_work(&self.servers)
    }

    /// Says which hosts have their part in figures of that span. `own_name` stands for this host.
    pub fn coverage_of(&self, span: Option<WorkSpan>, own_name: &str, now: Timestamp) -> HostCoverage {
        span.map(|span| self.coverage.coverage_of(span, own_name, now)).unwrap_or_default()
    }

    /// The names of the hosts in a session's cluster.
    pub fn segment_hosts(&self, session: SessionKey) -> SegmentHosts {
        let coordinator = self.servers.coordinator_of(session);
        SegmentHosts {
            configured: coordinator.map(|server| Arc::clone(&server.segments)).unwrap_or_default(),
            agents: Arc::clone(self.coverage.agents()),
        }
    }

    /// Copies what a reply about one of a session's statements says of the present.
    pub fn query_context(&self, key: SessionKey, now: Timestamp) -> QueryContext {
        let hosts = self.segment_hosts(key);
        let Some(session) = self.session(key) else {
            return QueryContext { hosts, ..QueryContext::default() };
        };
        let state = session.state();
        QueryContext {
            session_state: state.name.into(),
            lock: state.lock.cloned(),
            stale: self.stale_sources(session, now),
            hosts,
        }
    }

    /// Copies a session for a reply.
    pub fn session_details(
        &self,
        session: &LiveSession,
        end: StackEnd,
        own_name: &str,
        now: Timestamp,
    ) -> SessionDetails {
        let span = session.shown(end).and_then(|shown| shown.work_span());
        session.details(end, self.coverage_of(span, own_name, now), self.stale_sources(session, now), now)
    }

    fn stale_sources(&self, session: &LiveSession, now: Timestamp) -> StaleSources {
        self.server_of(session).map(|server| server.stale_sources(now)).unwrap_or_default()
    }
}
