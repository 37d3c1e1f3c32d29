//! Finds the session that each executor and its work belong to, on this host and on others.

use std::sync::Arc;

use foldhash::HashMap;
use yagpcc_model::{
    CollectorProgress, Executor, ExecutorId, HostReport, HostSlices, Level, Metric, PackedSlices, Problem,
    QueryKey, SessionExecutors, SessionKey, SessionRef, SliceReport, SliceSource, SliceUpdate, Timestamp,
};

use super::{
    audit::WorkAudit,
    gangs::{Gangs, JoinTargets},
};
use crate::servers::WatchedServers;

/// What another host has reported last, so that its next report can replace it.
#[derive(Debug, Default)]
struct RemoteHost {
    /// The counts that it is running, in order.
    running: Vec<QueryKey>,
    /// The sessions that it has executors of.
    sessions: Vec<SessionKey>,
}

/// An executor on this host whose session is known.
#[derive(Clone, Debug)]
struct PlacedExecutor {
    session: SessionKey,
    executor: Arc<Executor>,
    /// Whether that session was listed when the executor was found.
    found_session: bool,
    /// The count that it was last reported to be running.
    running: Option<i32>,
}

#[derive(Default)]
pub struct SegmentJoin {
    pub gangs: Gangs,
    placed: HashMap<ExecutorId, PlacedExecutor>,
    /// Executors whose coordinator is not known yet, or is not watched.
    unplaced: HashMap<ExecutorId, Arc<Executor>>,
    remotes: HashMap<Arc<str>, RemoteHost>,
    audit: WorkAudit,
}

impl SegmentJoin {
    /// Works out the key of an executor's session, and makes sure that the session has a gang.
    fn resolve(&mut self, session: &SessionRef, servers: &WatchedServers) -> Option<SessionKey> {
        let coordinator = servers.coordinator_of_executor(session);
        let epoch = match coordinator {
            Some(coordinator) => session.epoch.or(coordinator.epoch_at(session.seen))?,
            // An extension's messages need no server that we can see.
            None if servers.collector().level == Level::Extension => session.epoch?,
            None => return None,
        };
        let key = SessionKey { id: session.id, epoch };
        self.gangs.get_or_make(key).postmaster = coordinator.map_or(0, |coordinator| coordinator.info.pid);
        Some(key)
    }

    pub fn on_executor_joined(&mut self, executor: Arc<Executor>, targets: &JoinTargets) {
        let id = executor.id;
        let Some(session) = self.resolve(&executor.session, targets.servers) else {
            self.unplaced.insert(id, executor);
            return;
        };
        let list = SessionExecutors { owner: Arc::clone(&executor.owner), executors: vec![id] };
        self.gangs.set_executors(session, SliceSource::Executor(id), Some(list));
        let found_session = targets.sessions.get(session).is_some_and(|listed| !listed.is_orphaned);
        self.placed.insert(id, PlacedExecutor { session, executor, found_session, running: None });
    }

    pub fn on_executor_left(&mut self, id: ExecutorId) {
        self.unplaced.remove(&id);
        self.audit.forget_running(&SliceSource::Executor(id));
        if let Some(placed) = self.placed.remove(&id) {
            self.gangs.set_executors(placed.session, SliceSource::Executor(id), None);
        }
    }

    /// Places the executors that have waited for their coordinator, or were put in the wrong epoch.
    pub fn on_servers_changed(&mut self, targets: &mut JoinTargets) {
        let misplaced = self.placed.values().filter(|placed| self.is_misplaced(placed, targets));
        for placed in misplaced.cloned().collect::<Vec<_>>() {
            let id = placed.executor.id;
            if let Some(ccnt) = placed.running {
                self.stop_running(placed.session.query(ccnt), SliceSource::Executor(id), targets);
            }
            self.on_executor_left(id);
            self.unplaced.insert(id, placed.executor);
        }
        for executor in std::mem::take(&mut self.unplaced).into_values() {
            self.on_executor_joined(executor, targets);
        }
    }

    /// Whether an executor has been put in an epoch that had ended by the time that it was first seen. Polling can
    /// find a segment's new processes before it learns that their coordinator has restarted.
    fn is_misplaced(&self, placed: &PlacedExecutor, targets: &JoinTargets) -> bool {
        let session = &placed.executor.session;
        if session.cluster_start.is_some() || session.epoch.is_some() {
            return false;
        }
        // An epoch counts whole seconds, so it cannot tell about one that was seen just before a crash.
        let departed = || self.gangs.get(placed.session)?.departed.as_deref();
        let listed = targets.sessions.get(placed.session).or_else(departed);
        if placed.found_session || listed.is_some_and(|listed| listed.first_seen >= session.seen) {
            return false;
        }
        let epoch = targets.servers.coordinator_of_executor(session).and_then(|server| server.info.epoch);
        epoch.is_some_and(|epoch| placed.session.epoch < epoch && i64::from(epoch) <= session.seen.seconds())
    }

    /// Takes back what a source was reported to be running under `key`'s count.
    fn stop_running(&mut self, key: QueryKey, source: SliceSource, targets: &mut JoinTargets) {
        self.gangs.apply(key, &SliceUpdate::Running(source, None), targets);
    }

    /// Applies the report of an executor on this host.
    pub fn on_slice(&mut self, report: &SliceReport, targets: &mut JoinTargets) {
        let source = SliceSource::Executor(report.executor);
        let update = SliceUpdate::from(report);
        let Some(placed) = self.placed.get_mut(&report.executor) else {
            if let Some(session) = self.unplaced.get(&report.executor).map(|executor| executor.session) {
                self.audit.forget_running(&source);
                self.audit_update(&source, &update, &session, None, targets);
            }
            return;
        };
        let key = placed.session;
        let session = placed.executor.session;
        let running = if report.stats.status.is_final() { None } else { Some(report.ccnt) };
        let ran_before = std::mem::replace(&mut placed.running, running);

        self.audit.forget_running(&source);
        self.audit_update(&source, &update, &session, Some(key), targets);
        if ran_before != running
            && let Some(ccnt) = ran_before
        {
            self.stop_running(key.query(ccnt), source, targets);
        }
        self.gangs.apply(key.query(report.ccnt), &update, targets);
    }

    /// Applies the report of another host. Returns whether the segments that it follows have changed.
    pub fn on_host_report(&mut self, report: HostReport, targets: &mut JoinTargets) -> bool {
        let name = report.host;
        let source = SliceSource::Host(Arc::clone(&name));
        let mut remote = self.remotes.remove(&name).unwrap_or_default();
        // In a backlog, no newer running figures come with finished work, so that takes back the old ones.
        let superseded = if report.running.is_none() { &remote.running[..] } else { &[] };
        for work in &report.finished {
            self.apply_finished(&name, work, superseded, targets);
        }
        if let Some(running) = report.running {
            self.replace_running(&source, &mut remote, running, targets);
        }
        if let Some(lists) = report.executors {
            self.remove_executors(&source, &mut remote);
            for (session, list) in lists {
                let Some(key) = self.resolve(&session, targets.servers) else { continue };
                self.gangs.set_executors(key, source.clone(), Some(list));
                remote.sessions.push(key);
            }
        }
        self.remotes.insert(Arc::clone(&name), remote);

        let host = Some(name);
        let has_changed = report.segments.is_some_and(|segments| targets.coverage.follow(&host, &segments));
        for missed in report.missed {
            targets.coverage.add_outage(&host, missed);
        }
        targets.coverage.advance(&host, &CollectorProgress { through: report.through, missed: None });
        has_changed
    }

    fn apply_finished(
        &mut self,
        name: &Arc<str>,
        work: &HostSlices,
        superseded: &[QueryKey],
        targets: &mut JoinTargets,
    ) {
        let source = SliceSource::Host(Arc::clone(name));
        let update = SliceUpdate::Finished(Arc::clone(&work.slices));
        let session = self.resolve(&work.session, targets.servers);
        self.audit_update(&source, &update, &work.session, session, targets);
        let Some(key) = session.map(|session| session.query(work.ccnt)) else { return };
        if superseded.binary_search(&key).is_ok() {
            self.stop_running(key, source, targets);
        }
        let is_in_time = self.gangs.apply(key, &update, targets);
        if !is_in_time {
            let host = Some(Arc::clone(name));
            for (_, stats) in work.slices.iter_up_to(Metric::Cpu) {
                let since = targets.coverage.through(&host).unwrap_or(stats.began);
                targets.coverage.add_outage(&host, since..stats.observed);
            }
        }
    }

    fn replace_running(
        &mut self,
        source: &SliceSource,
        remote: &mut RemoteHost,
        running: Vec<HostSlices>,
        targets: &mut JoinTargets,
    ) {
        let ran_before = std::mem::take(&mut remote.running);
        self.audit.forget_running(source);
        for work in running {
            let update = SliceUpdate::Running(source.clone(), Some(work.slices));
            let session = self.resolve(&work.session, targets.servers);
            self.audit_update(source, &update, &work.session, session, targets);
            let Some(key) = session.map(|session| session.query(work.ccnt)) else { continue };
            self.gangs.apply(key, &update, targets);
            remote.running.push(key);
        }
        remote.running.sort_unstable();
        for key in ran_before.into_iter().filter(|key| remote.running.binary_search(key).is_err()) {
            self.stop_running(key, source.clone(), targets);
        }
    }

    fn remove_executors(&mut self, source: &SliceSource, remote: &mut RemoteHost) {
        for session in remote.sessions.drain(..) {
            self.gangs.set_executors(session, source.clone(), None);
        }
    }

    /// Forgets a host's executors. What it was running stays as last reported, marked by the coverage,
    /// until it comes back.
    pub fn on_host_gone(&mut self, name: Arc<str>) {
        let Some(mut remote) = self.remotes.remove(&name) else { return };
        self.remove_executors(&SliceSource::Host(Arc::clone(&name)), &mut remote);
        self.remotes.insert(name, remote);
    }

    /// Tells the audit whether some work has found its session. `key` is `None` if no watched coordinator
    /// could be its own.
    fn audit_update(
        &mut self,
        source: &SliceSource,
        update: &SliceUpdate,
        session: &SessionRef,
        key: Option<SessionKey>,
        targets: &mut JoinTargets,
    ) {
        let (SliceUpdate::Finished(slices) | SliceUpdate::Running(_, Some(slices))) = update else { return };
        if !self.is_unplaced(slices, session, key, targets) {
            self.audit.count_placed(update);
            return;
        }
        let host = self.audit.count_unplaced(source, update, slices);
        // It could be any statement's, so all that ran meanwhile are marked at once.
        if key.is_none() {
            for (_, stats) in slices.iter_up_to(Metric::Cpu) {
                targets.coverage.add_outage(&host, stats.began..stats.observed);
            }
        }
    }

    /// Whether work has no session, and should have had one.
    fn is_unplaced(
        &self,
        slices: &PackedSlices,
        session: &SessionRef,
        key: Option<SessionKey>,
        targets: &JoinTargets,
    ) -> bool {
        let has_session = |key: SessionKey| {
            targets.sessions.contains(key)
                || self
                    .gangs
                    .get(key)
                    .is_some_and(|gang| gang.departed.is_some() || gang.successor_id.is_some())
        };
        if key.is_some_and(has_session) || targets.servers.collector().level == Level::Extension {
            return false;
        }
        let is_excused = targets.servers.coordinators().any(|server| {
            let is_from_earlier_run =
                session.cluster_start.is_some() && session.cluster_start < server.info.started;
            // Polling misses short sessions.
            is_from_earlier_run || (key.is_some() && !server.info.probed)
        });
        // A session may have ended before its coordinator was watched.
        let watched_since = targets.servers.watched_since();
        let began_unwatched = slices.iter_up_to(Metric::Cpu).any(|(_, stats)| stats.began < watched_since);
        !is_excused && !began_unwatched
    }

    /// Brings sessions' totals and the list of orphans up to date, and ends a round of the audit.
    pub fn tick(&mut self, targets: &mut JoinTargets, now: Timestamp) {
        self.gangs.review(targets, now);
        self.audit.end_round(targets.servers, targets.coverage, now);
    }

    pub fn unplaced_work(&self, servers: &WatchedServers) -> Option<Problem> {
        self.audit.finding(servers)
    }
}
