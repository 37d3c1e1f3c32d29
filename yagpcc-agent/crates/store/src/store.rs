//! Hands each report to the parts of the store that it concerns.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use yagpcc_model::{
    ActivitySnapshot, Annotation, AuditMarks, Bucket, CollectorStatus, FinishedQuery, Importance,
    LockSnapshot, Login, Metric, Quality, QueryKey, Report, SegmentConfig, SegmentKey, ServerInfo,
    SessionKey, SessionUsage, Statement, StatementStatus, StoreSubscriber, Timestamp,
};

use crate::{
    annotations::Annotations,
    coverage::ClusterCoverage,
    handover::Handover,
    join::{FinishedClaim, JoinTargets, Kept, SegmentJoin},
    recent::RecentStatements,
    servers::WatchedServers,
    sessions::{LiveSession, SessionTable},
    subscribers::Subscribers,
    trail::{FinishedContext, RecentLog, SessionTrail},
    waits::{self, WaitTracker},
};

/// All that the agent knows of the present and the recent past.
pub struct Store {
    pub(crate) servers: WatchedServers,
    pub(crate) sessions: SessionTable,
    pub(crate) join: SegmentJoin,
    pub(crate) recent: RecentStatements,
    pub(crate) coverage: ClusterCoverage,
    annotations: Annotations,
    pub(crate) handover: Handover,
    pub(crate) subscribers: Subscribers,
    pub(crate) log: RecentLog,
    pub(crate) waits: WaitTracker,
    pub(crate) listings_published_at: Timestamp,
    /// The trails of the sessions that a source has let go of in a transaction, for the next source to go on with.
    handed_over: HashMap<SessionKey, SessionTrail>,
    /// By postmaster, the clusters that the catalog has read before the collector's report of their coordinator.
    early_topologies: HashMap<i32, Vec<SegmentConfig>>,
    /// The minute of the last tick.
    minute: i64,
}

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
            log: RecentLog::default(),
            waits: WaitTracker::default(),
            listings_published_at: Timestamp(0),
            handed_over: HashMap::default(),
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
        let Self { servers, sessions, join, recent, coverage, subscribers, log, .. } = self;
        call(join, &mut JoinTargets { servers, sessions, recent, coverage, subscribers, log })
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
            Report::HandoverBegun => {
                self.handover.begin();
                self.handed_over.clear();
                self.publish_listings(Timestamp::now(), true);
            }
            Report::HandoverEnded => {
                self.handover.end();
                self.publish_listings(Timestamp::now(), true);
                self.sessions.iter_mut().for_each(|session| session.trail.mark_gap());
            }

            Report::SessionOpened(key, login) => self.on_session_opened(key, *login),
            Report::SessionIdentified(key, login) => self.sessions.identify(key, *login),
            Report::SessionRenamed(key, id) => self.on_session_renamed(key, id),
            Report::SessionClosed(key) => self.on_session_closed(key),
            Report::Usage(usage) => self.on_usage(&usage),
            Report::InTransaction(key, in_transaction) => {
                if let Some(session) = self.sessions.get_mut(key) {
                    session.set_in_transaction(in_transaction);
                }
            }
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
            if let Some(kept) = kept {
                let awaits_hosts = statement.distribution.is_some() && !self.coverage.agents().is_empty();
                let context = FinishedContext { is_precise: kept.bucket.is_none(), awaits_hosts };
                session.trail.on_finished(&statement, context, &mut self.log);
                if statement.depth == 0 {
                    self.waits.on_statement_end(&statement, session.trail.has_transaction());
                }
            }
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
            if !session.is_own() {
                let context = FinishedContext { is_precise: false, awaits_hosts: false };
                session.trail.on_finished(&statement, context, &mut self.log);
            }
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
        if let Some(session) = session {
            session.trail.log_steps(Importance::of(running.metrics[Metric::Elapsed]), &mut self.log);
        }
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
        let watched_since = self.servers.watched_since();
        let is_older = login.earlier_statement.is_some() || login.started < Some(watched_since);
        let mut session = Box::new(LiveSession::new(key, login));
        if let Some(trail) = self.handed_over.remove(&key) {
            session.trail = trail;
            session.trail.mark_gap();
        } else if is_older {
            session.trail.begin_unseen(Timestamp::now());
        }
        if let Some(changed) = self.log.changed_sessions.get_mut(&key) {
            changed.closed = None;
        }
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
            self.close_listings(session);
            if session.trail.has_transaction() {
                self.handed_over.insert(key, std::mem::take(&mut session.trail));
            }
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
        let cpu = session.take_backend_cpu(usage);
        self.join.gangs.cpu.add(session.login.postmaster, SegmentKey::COORDINATOR.index, cpu);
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
        self.waits.on_servers_changed(|postmaster| self.servers.get(postmaster).is_some());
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

    fn on_activity(&mut self, snapshot: &Arc<ActivitySnapshot>) {
        self.sessions.apply_activity(snapshot, &mut self.log);
        let anyone_waits = snapshot.rows.iter().any(|row| row.waits_for_lock())
            || self.waits_on_segments(snapshot.postmaster);
        if let Some(server) = self.servers.get_mut(snapshot.postmaster) {
            server.on_activity(snapshot.taken);
            server.last_poll = Some(Arc::clone(snapshot));
            server.set_waiting(anyone_waits);
        }
    }

    fn on_locks(&mut self, mut snapshot: LockSnapshot) {
        if !snapshot.lacks_segments
            && let Some(server) = self.servers.get_mut(snapshot.postmaster)
        {
            server.on_locks(snapshot.taken);
        }
        waits::explain(&mut snapshot, &self.sessions, &self.log);
        self.waits.on_poll(&snapshot, &mut self.sessions);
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
        self.publish_listings(now, false);
        if self.sessions.sample_load(&mut self.subscribers, now) {
            self.join.gangs.count_running_cpu(&self.servers, &self.sessions);
        }
    }
}

fn apply_marks(marks: &AuditMarks, statement: &mut Statement) {
    marks.mark(&mut statement.quality);
    statement.quality.outcome_missing |= marks.outcome_missing && statement.status.is_final();
    statement.quality.settle(&mut statement.metrics);
}
