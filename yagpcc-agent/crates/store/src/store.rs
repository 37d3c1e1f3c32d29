//! Hands each report to the parts of the store that it concerns, and answers look-ups across those parts.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use yagpcc_model::{
    ActivitySnapshot, Annotation, AuditMarks, Bucket, CollectorStatus, FinishedQuery, HostCoverage,
    HostProgress, LockSnapshot, Login, Problem, Quality, QueryContext, QueryKey, QueryRecord, Report,
    SegmentConfig, SegmentHosts, ServerInfo, SessionDetails, SessionKey, SessionUsage, StackEnd,
    StaleSources, Statement, StatementStatus, StoreSubscriber, Timestamp, WorkSpan,
};

use crate::{
    annotations::Annotations,
    coverage::ClusterCoverage,
    handover::Handover,
    join::{FinishedClaim, JoinTargets, Kept, ListedExecutor, SegmentJoin},
    recent::RecentStatements,
    servers::{KnownServer, WatchedServers},
    sessions::{LiveSession, SessionTable},
    subscribers::Subscribers,
};

/// All that the agent knows of the present and the recent past.
pub struct Store {
    servers: WatchedServers,
    sessions: SessionTable,
    join: SegmentJoin,
    recent: RecentStatements,
    coverage: ClusterCoverage,
    annotations: Annotations,
    handover: Handover,
    subscribers: Subscribers,
    /// By postmaster, the clusters that the catalog has read before the collector's report of their coordinator.
    early_topologies: HashMap<i32, Vec<SegmentConfig>>,
    /// The minute of the last tick.
    minute: i64,
}

/// Writing.
impl Store {
    /// A statement that succeeds faster than `min_precise` is folded into a bucket.
    pub fn new(min_precise: Duration) -> Self {
        Self {
            servers: WatchedServers::new(),
            sessions: SessionTable::default(),
            join: SegmentJoin::default(),
            recent: RecentStatements::new(min_precise),
            coverage: ClusterCoverage::default(),
            annotations: Annotations::default(),
            handover: Handover::default(),
            subscribers: Subscribers::default(),
            early_topologies: HashMap::default(),
            minute: 0,
        }
    }

    pub fn subscribe(&mut self, subscriber: impl StoreSubscriber + 'static) {
        self.subscribers.add(Box::new(subscriber));
    }

    pub fn apply(&mut self, report: Report) {
        self.apply_all([report]);
    }

    pub(crate) fn apply_all(&mut self, reports: impl IntoIterator<Item = Report>) {
        for report in reports {
            self.dispatch(report);
        }
        self.subscribers.notify(|subscriber| subscriber.on_batch_end());
    }

    pub(crate) const fn set_min_precise(&mut self, min_precise: Duration) {
        self.recent.set_min_precise(min_precise);
    }

    pub(crate) fn claim_backend(&mut self, pid: i32, started: Timestamp) {
        self.sessions.claim_backend(pid, started);
    }

    pub(crate) fn publish_buckets(&mut self) {
        self.recent.publish_buckets(&mut self.subscribers);
    }

    /// Lends the join the other parts that it reads and changes.
    fn with_join<T>(&mut self, call: impl FnOnce(&mut SegmentJoin, &mut JoinTargets) -> T) -> T {
        let Self { servers, sessions, join, recent, coverage, subscribers, .. } = self;
        call(join, &mut JoinTargets { servers, sessions, recent, coverage, subscribers })
    }

    fn dispatch(&mut self, report: Report) {
        match report {
            Report::Statement(statement) if self.handover.interrupts(&statement) => {
                self.on_interrupted(statement);
            }
            Report::Statement(statement) => self.on_statement(statement),
            Report::Estimate(estimate) => self.on_estimate(estimate),
            Report::Sample(statement) => self.on_sample(statement),
            Report::Annotation(key, annotation) => self.on_annotation(key, *annotation),
            Report::HandoverBegun => self.handover.begin(),
            Report::HandoverEnded => self.handover.end(),

            Report::SessionOpened(key, login) => self.on_session_opened(key, *login),
            Report::SessionIdentified(key, login) => self.sessions.identify(key, *login),
            Report::SessionRenamed(key, id) => self.on_session_renamed(key, id),
            Report::SessionClosed(key) => self.on_session_closed(key),
            Report::Usage(usage) => self.on_usage(&usage),
            Report::CancelSent(key) => {
                if let Some(session) = self.sessions.get_mut(key.session) {
                    session.note_cancel(key.ccnt);
                }
            }

            Report::ExecutorJoined(executor) => {
                self.with_join(|join, targets| join.on_executor_joined(executor, targets));
            }
            Report::Slice(slice) => self.with_join(|join, targets| join.on_slice(&slice, targets)),
            Report::ExecutorLeft(id) => self.join.on_executor_left(id),
            Report::Host(report) => {
                let follows_others = self.with_join(|join, targets| join.on_host_report(*report, targets));
                if follows_others {
                    self.compare_coverage();
                }
            }
            Report::HostGone(name) => self.join.on_host_gone(name),
            Report::Progress(progress) => self.coverage.advance(&None, &progress),

            Report::Servers(servers) => self.on_servers(servers),
            Report::Topology(postmaster, segments) => self.on_topology(postmaster, segments),
            Report::Activity(snapshot) => self.on_activity(&snapshot),
            Report::Locks(snapshot) => self.on_locks(snapshot),
            Report::ConnectionLost(postmaster, why) => {
                if let Some(server) = self.servers.get_mut(postmaster) {
                    server.connection_error = Some(why);
                }
            }
            Report::Collector(status) => self.on_collector_status(*status),
        }
    }

    /// Completes a statement with what else is known of it, and if it has ended, keeps and publishes it.
    #[inline]
    fn on_statement(&mut self, mut statement: Arc<Statement>) {
        let key = statement.key;
        self.handover.resume(key);
        for marks in self.servers.collector().audit_marks.iter().filter(|marks| marks.covers(key.session)) {
            apply_marks(marks, Arc::make_mut(&mut statement));
        }
        let session = self.sessions.get_mut(key.session);
        if let Some(session) = &session {
            session.apply_cancel(&mut statement);
        }
        let mut gang = None;
        if statement.distribution.is_some() {
            let statement = Arc::make_mut(&mut statement);
            let stack = session.as_ref().map_or(&[][..], |session| &session.stack);
            gang.insert(self.join.gangs.get_or_make(key.session)).claim(statement, stack);
            if let Some(session) = &session {
                session.apply_resource_group(statement);
            }
        }
        self.annotations.apply(&mut statement);

        // A batch has the text of only one of its statements, and the work of them all.
        let is_identifying = *statement.sql.text == *Login::IDENTIFYING_STATEMENT && !statement.quality.batch;
        let is_own = is_identifying || session.as_ref().is_some_and(|session| session.is_own());
        let mut kept = None;
        if statement.status.is_final() && !is_own {
            let watched_since = self.servers.watched_since();
            let bucket = self.recent.add(&statement, watched_since, &self.subscribers, &mut self.coverage);
            let query = FinishedQuery { statement: &statement, retention: Kept::retention(bucket) };
            kept = Some(Kept { serial: self.subscribers.publish(query), bucket });
        }
        if let Some(gang) = gang
            && let Some(claim) = FinishedClaim::of(&statement, kept)
        {
            let forgotten = gang.finished.push(claim, self.coverage.last_settled());
            self.coverage.forget(forgotten);
        }
        if let Some(session) = session {
            session.apply_statement(statement);
        }
    }

    fn on_estimate(&mut self, mut estimate: Box<Bucket>) {
        let session = estimate.first_key.session;
        if self.sessions.is_own(session) {
            return;
        }
        for marks in self.servers.collector().audit_marks.iter().filter(|marks| marks.covers(session)) {
            marks.mark(&mut estimate.quality);
            estimate.quality.settle(&mut estimate.metrics);
        }
        self.recent.add_estimate(&estimate);
        self.subscribers.notify(|subscriber| subscriber.on_estimate(&estimate));
    }

    fn on_sample(&mut self, statement: Arc<Statement>) {
        self.handover.resume(statement.key);
        if let Some(session) = self.sessions.get_mut(statement.key.session) {
            session.apply_sample(statement);
        }
    }

    /// Keeps a statement running that its source has reported as cut off.
    fn on_interrupted(&mut self, ended: Arc<Statement>) {
        let key = ended.key;
        let quality = Quality { outcome_missing: false, ..ended.quality };
        let resumed = Statement { status: StatementStatus::Started, quality, ..Statement::clone(&ended) };
        self.on_statement(Arc::new(resumed));

        let session = self.sessions.get(key.session).filter(|session| !session.is_own());
        let Some(running) = session.and_then(|session| session.statement(key)).cloned() else { return };
        let quality = Quality { outcome_missing: true, ..running.quality };
        let as_it_stood = Arc::new(Statement { status: ended.status, quality, ..Statement::clone(&running) });
        self.subscribers.notify(|subscriber| subscriber.on_interrupted(&as_it_stood));
        self.handover.hold(running, ended);
    }

    /// Ends the interrupted statements that no source has resumed.
    fn end_abandoned_statements(&mut self) {
        for ended in self.handover.take_abandoned() {
            // Its session has moved on, and must keep what it shows now.
            let session = self.sessions.remove(ended.key.session);
            self.on_statement(ended);
            if let Some(session) = session {
                self.sessions.insert(session);
            }
        }
    }

    fn on_annotation(&mut self, key: QueryKey, later: Annotation) {
        let mut annotation = self.annotations.take(key).unwrap_or_default();
        annotation.merge(later);
        // The statement's key can be one below the extension's.
        let finished = [key.ccnt, key.ccnt.wrapping_sub(1)]
            .into_iter()
            .filter_map(|ccnt| self.statement(key.session.query(ccnt)))
            .find(|statement| statement.status.is_final() && annotation.is_about(key.ccnt, statement))
            .map(|statement| statement.key);
        if let Some(finished) = finished {
            self.revise(finished, |statement| annotation.apply(statement));
        } else {
            let stack = self.sessions.get_mut(key.session).map_or(&mut [][..], |session| &mut session.stack);
            self.annotations.add(key, annotation, stack);
        }
    }

    fn revise(&mut self, key: QueryKey, change: impl FnOnce(&mut Statement)) {
        let retention = self.recent.retention_of(key);
        self.with_join(|join, targets| join.gangs.revise(key, retention, targets, change));
    }

    fn on_session_opened(&mut self, key: SessionKey, login: Login) {
        self.servers.on_login(key, &login);
        let mut session = Box::new(LiveSession::new(key, login));
        if let Some(gang) = self.join.gangs.get_mut(key) {
            gang.reopen(&mut session);
        }
        self.sessions.open(session);
    }

    fn on_session_renamed(&mut self, key: SessionKey, new_id: i32) {
        let Some(mut session) = self.sessions.remove(key) else { return };
        self.join.gangs.on_renamed(&session, new_id);
        session.rename(new_id);
        self.sessions.insert(session);
    }

    fn on_session_closed(&mut self, key: SessionKey) {
        let mut session = self.sessions.close(key);
        if let Some(session) = &mut session {
            session.publish_usage(&mut self.subscribers);
        }
        if let Some(gang) = self.join.gangs.get_mut(key) {
            gang.departed = session;
        }
    }

    fn on_usage(&mut self, usage: &SessionUsage) {
        let Some(session) = self.sessions.get_mut(usage.session) else { return };
        if let Some(gang) = self.join.gangs.get_mut(usage.session) {
            gang.credit(session, usage.observed);
        }
        session.apply_usage(usage);
        for marks in self.servers.collector().audit_marks.iter().filter(|marks| marks.covers(usage.session)) {
            marks.mark(&mut session.quality);
        }
    }

    fn on_servers(&mut self, servers: Vec<ServerInfo>) {
        let watched: Vec<_> = servers.iter().filter_map(ServerInfo::watched).collect();
        self.coverage.follow(&None, &watched);
        for info in
            servers.iter().filter(|info| info.is_coordinator() && self.servers.get(info.pid).is_none())
        {
            self.coverage.begin(info.watched_since);
        }
        self.servers.replace(servers);
        for (postmaster, segments) in self.early_topologies.drain() {
            if let Some(server) = self.servers.get_mut(postmaster) {
                server.segments = segments.into();
            }
        }
        self.compare_coverage();
        self.with_join(SegmentJoin::on_servers_changed);
    }

    fn on_topology(&mut self, postmaster: i32, mut segments: Vec<SegmentConfig>) {
        segments.sort_by_key(|segment| segment.key);
        if let Some(server) = self.servers.get_mut(postmaster) {
            server.segments = segments.into();
            self.compare_coverage();
        } else {
            self.early_topologies.insert(postmaster, segments);
        }
    }

    fn compare_coverage(&mut self) {
        self.coverage.compare(self.servers.iter().flat_map(|server| server.segments.iter()));
        if self.servers.coordinators().any(|server| server.segments.is_empty()) {
            self.coverage.expect_unknown_hosts();
        }
    }

    fn on_activity(&mut self, snapshot: &ActivitySnapshot) {
        self.sessions.apply_activity(snapshot);
        let anyone_waits = snapshot.rows.iter().any(|row| row.waits_for_lock())
            || self.waits_on_segments(snapshot.postmaster);
        if let Some(server) = self.servers.get_mut(snapshot.postmaster) {
            server.on_activity(snapshot.taken);
            server.set_waiting(anyone_waits);
        }
    }

    fn on_locks(&mut self, snapshot: LockSnapshot) {
        if !snapshot.lacks_segments
            && let Some(server) = self.servers.get_mut(snapshot.postmaster)
        {
            server.on_locks(snapshot.taken);
        }
        self.sessions.apply_locks(snapshot);
    }

    /// The collector reports on itself at every tick, and so is the store's clock.
    fn on_collector_status(&mut self, status: CollectorStatus) {
        for marks in &status.audit_marks {
            if !self.servers.collector().audit_marks.contains(marks) {
                self.mark_earlier_statements(marks);
            }
        }
        self.servers.set_collector(status);
        self.tick(Timestamp::now());
    }

    /// Marks the finished statements that a new finding of the audit reaches back to.
    fn mark_earlier_statements(&mut self, marks: &AuditMarks) {
        let lacks_marks = |statement: &Statement| {
            let mut marked = statement.quality;
            marks.mark(&mut marked);
            marked != statement.quality || (marks.outcome_missing && !marked.outcome_missing)
        };
        let reached = self
            .recent
            .iter()
            .filter(|statement| statement.observed >= marks.since && marks.covers(statement.key.session));
        let keys: Vec<_> =
            reached.filter(|statement| lacks_marks(statement)).map(|statement| statement.key).collect();
        for key in keys {
            self.revise(key, |statement| apply_marks(marks, statement));
        }
    }

    pub(crate) fn tick(&mut self, now: Timestamp) {
        self.annotations.drop_unused(now);
        self.end_abandoned_statements();
        if self.minute != now.minute() {
            self.minute = now.minute();
            self.sessions.advance(now);
            // A subscriber that is stuck still gets each bucket before the store forgets it.
            self.publish_buckets();
        }
        self.coverage.tick(now);
        self.recent.evict(&mut self.coverage);
        self.with_join(|join, targets| join.tick(targets, now));
        self.sessions.sample_load(&mut self.subscribers, now);
    }
}

fn apply_marks(marks: &AuditMarks, statement: &mut Statement) {
    marks.mark(&mut statement.quality);
    statement.quality.outcome_missing |= marks.outcome_missing && statement.status.is_final();
    statement.quality.settle(&mut statement.metrics);
}

/// Reading. In a key that is looked up, epoch 0 stands for that of any running server.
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
    fn statement(&self, key: QueryKey) -> Option<&Arc<Statement>> {
        let live = self.sessions.get(key.session).and_then(|session| session.statement(key));
        live.or_else(|| self.handover.get(key)).or_else(|| self.recent.get(key))
    }

    fn record(&self, key: QueryKey) -> Option<QueryRecord> {
        match self.statement(key) {
            Some(statement) => Some(QueryRecord::Precise(Arc::clone(statement))),
            None => Some(QueryRecord::Aggregated(key, Box::new(self.recent.bucket_of(key)?))),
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
