//! Which session each executor and its work belong to, on this host and on others.

use std::sync::Arc;

use yagpcc_model::{
    CollectorProgress, Executor, ExecutorId, HostReport, Level, Metric, QueryKey, SegmentWork,
    SessionExecutors, SessionKey, SessionRef, Slice, SliceSource, SliceUpdate,
};

use crate::{
    Server, Store,
    audit::Placement,
    finished::{Finished, Folded},
};

/// What the store holds from another host, so that its next report can replace it.
#[derive(Debug, Default)]
pub struct Remote {
    running: Vec<QueryKey>,
    rosters: Vec<SessionKey>,
}

/// An executor on this host.
#[derive(Debug)]
pub struct Placed {
    session: SessionKey,
    /// It has that session as the executor itself knows it.
    executor: Arc<Executor>,
    /// That session was listed when the executor was found.
    found_session: bool,
    /// The count that it was last reported to be running.
    running: Option<i32>,
}

impl Store {
    /// Polling cannot tell which cluster a process belongs to, and so needs there to be only one.
    fn coordinator_of(&self, session: &SessionRef) -> Option<&Server> {
        let may_be =
            |server: &&Server| server.info.started.zip(session.cluster_start).is_none_or(|(a, b)| a == b);
        let mut candidates = self.servers.iter().filter(|server| server.info.is_coordinator()).filter(may_be);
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

    /// Also makes sure that the session has a gang.
    fn key_of(&mut self, session: &SessionRef) -> Option<SessionKey> {
        let (epoch, postmaster) = match self.coordinator_of(session) {
            Some(coordinator) => {
                (session.epoch.or(coordinator.epoch_at(session.seen))?, coordinator.info.pid)
            }
            // An extension's messages need no server that we can see.
            None => (session.epoch.filter(|_| self.collector.level == Level::Extension)?, 0),
        };
        let key = SessionKey { id: session.id, epoch };
        self.gangs.entry(key).or_default().postmaster = postmaster;
        Some(key)
    }

    fn enrol(&mut self, session: SessionKey, source: SliceSource, roster: Option<SessionExecutors>) {
        if let Some(gang) = self.gangs.get_mut(&session) {
            match roster {
                Some(roster) => gang.rosters.insert(source, roster),
                None => gang.rosters.remove(&source),
            };
        }
    }

    pub(super) fn place(&mut self, executor: Arc<Executor>) {
        let Some(session) = self.key_of(&executor.session) else {
            self.unplaced.insert(executor.id, executor);
            return;
        };
        let found_session = self.sessions.get(&session).is_some_and(|it| !it.is_orphaned);
        let placed = Placed { session, executor: Arc::clone(&executor), found_session, running: None };
        self.placed.insert(executor.id, placed);
        let roster = SessionExecutors { owner: Arc::clone(&executor.owner), executors: vec![executor.id] };
        self.enrol(session, SliceSource::Executor(executor.id), Some(roster));
    }

    /// Whether it has been put in an epoch that had ended by the time that it was first seen. Polling can
    /// find a segment's new processes before it learns that their coordinator has restarted.
    fn is_misplaced(&self, placed: &Placed) -> bool {
        let session = &placed.executor.session;
        if session.cluster_start.is_some() || session.epoch.is_some() {
            return false;
        }
        // An epoch counts whole seconds, so it cannot tell about one that was seen just before a crash.
        let departed = || self.gangs.get(&placed.session)?.departed.as_ref();
        let listed = self.sessions.get(&placed.session).or_else(departed);
        if placed.found_session || listed.is_some_and(|it| it.first_seen >= session.seen) {
            return false;
        }
        let epoch = self.coordinator_of(session).and_then(|coordinator| coordinator.info.epoch);
        epoch.is_some_and(|epoch| placed.session.epoch < epoch && i64::from(epoch) <= session.seen.seconds())
    }

    pub(super) fn place_the_rest(&mut self) {
        let misplaced = self.placed.values().filter(|placed| self.is_misplaced(placed));
        let misplaced: Vec<_> =
            misplaced.map(|it| (Arc::clone(&it.executor), it.session, it.running)).collect();
        for (executor, session, running) in misplaced {
            if let Some(ccnt) = running {
                self.change(
                    session.query(ccnt),
                    &SliceUpdate::Running(SliceSource::Executor(executor.id), None),
                );
            }
            self.dismiss(executor.id);
            self.unplaced.insert(executor.id, executor);
        }
        for executor in std::mem::take(&mut self.unplaced).into_values() {
            self.place(executor);
        }
    }

    pub(super) fn dismiss(&mut self, executor: ExecutorId) {
        self.unplaced.remove(&executor);
        self.work_audit.forget_running(&SliceSource::Executor(executor));
        if let Some(placed) = self.placed.remove(&executor) {
            self.enrol(placed.session, SliceSource::Executor(executor), None);
        }
    }

    pub(super) fn take_work(&mut self, work: &Slice) {
        let change = SliceUpdate::from(work);
        self.audit_own_work(work.executor, &change);
        let Some(placed) = self.placed.get_mut(&work.executor) else { return };
        let (session, running) = (placed.session, Some(work.ccnt).filter(|_| !work.stats.status.is_final()));
        if let Some(before) =
            std::mem::replace(&mut placed.running, running).filter(|&before| Some(before) != running)
        {
            self.change(
                session.query(before),
                &SliceUpdate::Running(SliceSource::Executor(work.executor), None),
            );
        }
        self.change(session.query(work.ccnt), &change);
    }

    fn audit_own_work(&mut self, executor: ExecutorId, change: &SliceUpdate) {
        let (session, key) = match (self.placed.get(&executor), self.unplaced.get(&executor)) {
            (Some(placed), _) => (placed.executor.session, Some(placed.session)),
            (None, Some(unplaced)) => (unplaced.session, None),
            (None, None) => return,
        };
        let source = &SliceSource::Executor(executor);
        self.work_audit.forget_running(source);
        match change {
            SliceUpdate::Finished(block) => {
                self.audit_finished_work(&Placement { source, block, session: &session, key });
            }
            SliceUpdate::Running(_, Some(block)) => {
                self.audit_running_work(&Placement { source, block, session: &session, key });
            }
            SliceUpdate::Running(_, None) => {}
        }
    }

    pub(super) fn take_host_report(&mut self, report: HostReport) {
        let (host, source) = (Some(Arc::clone(&report.host)), SliceSource::Host(Arc::clone(&report.host)));
        let mut remote = self.remotes.remove(&report.host).unwrap_or_default();
        for work in report.finished {
            let key = self.key_of(&work.session);
            self.audit_finished_work(&Placement {
                source: &source,
                block: &work.slices,
                session: &work.session,
                key,
            });
            let Some(session) = key else { continue };
            if report.running.is_none() && remote.running.binary_search(&session.query(work.ccnt)).is_ok() {
                // In a backlog, no newer running figures come with it.
                self.change(session.query(work.ccnt), &SliceUpdate::Running(source.clone(), None));
            }
            if !self.change(session.query(work.ccnt), &SliceUpdate::Finished(Arc::clone(&work.slices))) {
                for (_, share) in work.slices.iter_up_to(Metric::Cpu) {
                    self.coverage
                        .add_gap(&host, self.coverage.through(&host).unwrap_or(share.began)..share.observed);
                }
            }
        }
        if let Some(running) = report.running {
            let before = std::mem::take(&mut remote.running);
            self.work_audit.forget_running(&source);
            for work in running {
                let key = self.key_of(&work.session);
                self.audit_running_work(&Placement {
                    source: &source,
                    block: &work.slices,
                    session: &work.session,
                    key,
                });
                let Some(key) = key.map(|session| session.query(work.ccnt)) else { continue };
                self.change(key, &SliceUpdate::Running(source.clone(), Some(work.slices)));
                remote.running.push(key);
            }
            remote.running.sort_unstable();
            for key in before.into_iter().filter(|key| remote.running.binary_search(key).is_err()) {
                self.change(key, &SliceUpdate::Running(source.clone(), None));
            }
        }
        if let Some(rosters) = report.executors {
            remote.rosters.drain(..).for_each(|session| self.enrol(session, source.clone(), None));
            for (session, roster) in rosters {
                let Some(session) = self.key_of(&session) else { continue };
                self.enrol(session, source.clone(), Some(roster));
                remote.rosters.push(session);
            }
        }
        self.remotes.insert(report.host, remote);
        if report.segments.is_some_and(|segments| self.coverage.follow(&host, &segments)) {
            self.compare_coverage();
        }
        report.missed.into_iter().for_each(|gap| self.coverage.add_gap(&host, gap));
        self.coverage.advance(&host, &CollectorProgress { through: report.through, missed: None });
    }

    /// What it was running stays as last reported, marked by the coverage, until it comes back.
    pub(super) fn forget_host(&mut self, host: &Arc<str>) {
        let rosters = self.remotes.get_mut(host).map(|remote| std::mem::take(&mut remote.rosters));
        rosters
            .into_iter()
            .flatten()
            .for_each(|session| self.enrol(session, SliceSource::Host(Arc::clone(host)), None));
    }

    /// `key` has the count that the executors were sent. False if it has come too late for its bucket.
    fn change(&mut self, key: QueryKey, change: &SliceUpdate) -> bool {
        let Some(gang) = self.gangs.get_mut(&key.session) else { return true };
        let mut is_in_time = true;
        gang.take(key.ccnt, change, self.newest_server_at);
        let (waits, finished) = (gang.waits_for_lock(), gang.finished.with(key.ccnt));
        if let Some(session) = self.sessions.get_mut(&key.session) {
            session.take_change(key.ccnt, change, waits);
        }
        for finished in &finished {
            let Some(step) = finished.step() else {
                is_in_time &= self.amend(key, finished, change);
                continue;
            };
            let Some(part) = step.part_of_change(key.ccnt, change) else { continue };
            // Every step of a loop can have this count, and most of them have nothing to take back.
            let takes_back = matches!(part, SliceUpdate::Running(_, None));
            if !takes_back || self.has_running_work(key.session.query(finished.ccnt)) {
                is_in_time &= self.amend(key, finished, &part);
            }
        }
        is_in_time
    }

    fn has_running_work(&self, key: QueryKey) -> bool {
        self.held(key).and_then(|statement| statement.segment_work()).is_some_and(SegmentWork::is_running)
    }

    /// Applies a change to every copy of a finished statement. False if its bucket is forgotten.
    fn amend(
        &mut self,
        QueryKey { session, ccnt }: QueryKey,
        finished: &Finished,
        change: &SliceUpdate,
    ) -> bool {
        self.revise(session.query(finished.ccnt), finished.is_kept, |statement| {
            statement.amend(ccnt, change);
        });
        if let (Some(archive), Some(sum), SliceUpdate::Finished(block)) =
            (&mut self.archive, finished.summed, change)
        {
            archive.add_work(sum, block);
        }
        match (finished.folded, change) {
            (Some(Folded::Success(number)), SliceUpdate::Finished(block)) => {
                self.buckets.amend(number, block)
            }
            (Some(Folded::Error(number)), SliceUpdate::Finished(block)) => {
                self.error_buckets.amend(number, block)
            }
            _ => true,
        }
    }

    /// Every executor whose coordinator is watched, with the count that it is running or 0.
    pub fn executors(&self, is_wanted: impl Fn(SessionKey) -> bool) -> Vec<(SessionKey, ExecutorId, i32)> {
        let mut all = Vec::new();
        for (&key, gang) in self.gangs.iter().filter(|(key, _)| is_wanted(**key)) {
            let counts = gang
                .running
                .running()
                .flat_map(|(ccnt, block)| block.iter_up_to(Metric::Cpu).map(move |(id, _)| (id, ccnt)));
            let counts: foldhash::HashMap<_, _> = counts.collect();
            let members = gang.rosters.values().flat_map(|roster| &roster.executors);
            all.extend(members.map(|id| (key, *id, counts.get(id).copied().unwrap_or(0))));
        }
        all.sort_unstable();
        all
    }

    /// One executor of the session for each host that it has any on, and each of those on this one.
    pub fn places_of(&self, session: SessionKey) -> impl Iterator<Item = ExecutorId> {
        let rosters = self.gangs.get(&session).into_iter().flat_map(|gang| gang.rosters.values());
        rosters.filter_map(|roster| roster.executors.first().copied())
    }

    /// Whether an executor of that coordinator waits for a lock, which its own views do not show.
    pub fn waits_on_segments(&self, postmaster: i32) -> bool {
        self.gangs.values().any(|gang| gang.postmaster == postmaster && gang.waits_for_lock())
    }
}
