//! The gang of every session: sends work on to statements, and lists the gangs that outlive their sessions.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use yagpcc_model::{
    ExecutorId, Login, Metric, QueryKey, Retention, SegmentWork, SessionExecutors, SessionKey, SliceSource,
    SliceUpdate, Statement, Timestamp,
};

use super::{finished::FinishedClaim, gang::Gang, segment_cpu::SegmentCpuTotals};
use crate::{
    coverage::ClusterCoverage,
    recent::RecentStatements,
    servers::WatchedServers,
    sessions::{LiveSession, SessionTable},
    subscribers::Subscribers,
    trail::{LateWork, RecentLog},
};

/// Executors exit a moment after their coordinator's backend does.
const ORPHANED_AFTER: Duration = Duration::from_secs(2);
/// How long a gang with no session and no executors outlasts the last report that could be for it.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(10);

/// The other parts of the store that executors' work reaches.
pub struct JoinTargets<'a> {
    pub servers: &'a WatchedServers,
    pub sessions: &'a mut SessionTable,
    pub recent: &'a mut RecentStatements,
    pub coverage: &'a mut ClusterCoverage,
    pub subscribers: &'a mut Subscribers,
    pub log: &'a mut RecentLog,
}

/// An executor whose coordinator is watched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListedExecutor {
    pub session: SessionKey,
    pub id: ExecutorId,
    /// The command count that it is running, or 0.
    pub ccnt: i32,
}

#[derive(Default)]
pub struct Gangs {
    by_session: HashMap<SessionKey, Box<Gang>>,
    pub cpu: SegmentCpuTotals,
}

impl Gangs {
    pub fn get(&self, key: SessionKey) -> Option<&Gang> {
        self.by_session.get(&key).map(|gang| &**gang)
    }

    pub fn get_mut(&mut self, key: SessionKey) -> Option<&mut Gang> {
        self.by_session.get_mut(&key).map(|gang| &mut **gang)
    }

    #[inline]
    pub fn get_or_make(&mut self, key: SessionKey) -> &mut Gang {
        self.by_session.entry(key).or_default()
    }

    /// Replaces the list of a session's executors at one source. `None` says that it has none there.
    pub fn set_executors(
        &mut self,
        session: SessionKey,
        source: SliceSource,
        list: Option<SessionExecutors>,
    ) {
        let Some(gang) = self.get_mut(session) else { return };
        match list {
            Some(list) => gang.executors.insert(source, list),
            None => gang.executors.remove(&source),
        };
    }

    /// Notes that a session is about to take a new id. It stays charged with the gangs that it has lost.
    pub fn on_renamed(&mut self, session: &LiveSession, new_id: i32) {
        let key = session.key;
        for (lost, gang) in &mut self.by_session {
            if lost.epoch == key.epoch && gang.successor_id.unwrap_or(lost.id) == key.id {
                gang.successor_id = Some(new_id);
            }
        }
        if let Some(gang) = self.get_mut(key) {
            gang.departed = Some(Box::new(session.without_totals()));
        }
    }

    /// Gives an update to every statement that ran under `key`'s count, running or finished.
    /// Returns false if it has come too late for a statement's bucket.
    pub fn apply(&mut self, key: QueryKey, update: &SliceUpdate, targets: &mut JoinTargets) -> bool {
        let Some(gang) = self.by_session.get_mut(&key.session) else { return true };
        gang.apply(key.ccnt, update, targets.servers.watched_since());
        if let SliceUpdate::Finished(slices) = update
            && !targets.sessions.is_own(key.session)
        {
            self.cpu.add_finished(gang.postmaster, slices, &mut gang.counted_cpu);
        }
        if let Some(session) = targets.sessions.get_mut(key.session) {
            session.apply_slices(key.ccnt, update);
            session.set_waits_on_segment(gang.waits_for_lock());
        }
        let claims = gang.finished.under(key.ccnt);
        let rest = gang.hold_later_work(key.ccnt, update);
        let mut is_in_time = true;
        for claim in &claims {
            if let Some(part) = claim.step().and_then(|step| step.part_of_update(key.ccnt, update)) {
                is_in_time &= self.apply_part(key, claim, &part, targets);
            }
        }
        is_in_time & rest.is_none_or(|rest| self.apply_to_top_level(key, rest, targets))
    }

    /// Divides an update among the finished top-level statements that dispatched under `key`'s count.
    fn apply_to_top_level(
        &mut self,
        key: QueryKey,
        mut update: SliceUpdate,
        targets: &mut JoinTargets,
    ) -> bool {
        let Some(gang) = self.get(key.session) else { return true };
        let counted = gang.finished.top_level(key.ccnt).copied();
        let mut is_in_time = true;
        for heir in &gang.finished.heirs_of(key.ccnt) {
            let split = update.split_at(heir.began);
            if let Some(later) = &split.later {
                is_in_time &= self.apply_part(key, heir, later, targets);
            }
            let Some(rest) = split.rest else { return is_in_time };
            update = rest;
        }
        is_in_time & counted.is_none_or(|claim| self.apply_late(key, &claim, &update, targets))
    }

    /// Like `apply_late`, for one of several statements that share a count. Every step of a loop can have that
    /// count, and most of them have nothing to take back.
    fn apply_part(
        &mut self,
        key: QueryKey,
        claim: &FinishedClaim,
        part: &SliceUpdate,
        targets: &mut JoinTargets,
    ) -> bool {
        let takes_back = matches!(part, SliceUpdate::Running(_, None));
        if takes_back && !has_running_work(key.session.query(claim.ccnt), targets) {
            return true;
        }
        self.apply_late(key, claim, part, targets)
    }

    /// Gives the held work that no later command has claimed to the statements that had ended before it.
    fn release_held_work(&mut self, targets: &mut JoinTargets, now: Timestamp) {
        let mut released = Vec::new();
        for (session, gang) in &mut self.by_session {
            while let Some((ccnt, update)) = gang.inherited.release(now) {
                released.push((session.query(ccnt), update));
            }
        }
        for (key, update) in released {
            self.apply_to_top_level(key, update, targets);
        }
    }

    /// Gives an update to a finished statement, and to its bucket. Returns false if that is forgotten.
    fn apply_late(
        &mut self,
        key: QueryKey,
        claim: &FinishedClaim,
        update: &SliceUpdate,
        targets: &mut JoinTargets,
    ) -> bool {
        let statement_key = key.session.query(claim.ccnt);
        self.revise(statement_key, claim.retention(), targets, |statement| statement.amend(key.ccnt, update));
        let (Some(kept), SliceUpdate::Finished(work)) = (claim.kept, update) else { return true };
        targets.subscribers.notify(|subscriber| subscriber.on_late_work(kept.serial, work));
        let late = LateWork {
            key: statement_key,
            began: claim.began,
            is_top_level: claim.step().is_none(),
            slices: work,
        };
        targets.log.add_late_work(&late);
        if let Some(session) = targets.sessions.get_mut(key.session) {
            session.trail.add_late_work(&late);
        }
        kept.bucket.is_none_or(|slot| targets.recent.add_late_work(slot, work))
    }

    /// Changes a finished statement, whose session may be listed or may have departed from its gang.
    pub fn revise(
        &mut self,
        key: QueryKey,
        retention: Retention,
        targets: &mut JoinTargets,
        change: impl FnOnce(&mut Statement),
    ) {
        let departed = self.get_mut(key.session).and_then(|gang| gang.departed.as_deref_mut());
        let session = targets.sessions.get_mut(key.session).or(departed);
        targets.recent.revise(key, retention, session, targets.subscribers, targets.coverage, change);
    }

    /// Brings sessions' totals up to date, lists the orphans, and forgets the gangs that are over.
    pub fn review(&mut self, targets: &mut JoinTargets, now: Timestamp) {
        self.release_held_work(targets, now);
        self.by_session.retain(|&key, gang| {
            credit(key, gang, targets, now);
            let Some(since) = alone_since(key, gang, targets.sessions, now) else { return true };
            if !gang.executors.is_empty() {
                list_if_orphaned(key, gang, since, targets, now);
                return true;
            }
            if let Some(mut orphan) = targets.sessions.remove(key) {
                orphan.publish_usage(targets.subscribers);
            }
            let is_over = targets.coverage.last_settled().since(since) >= FORGOTTEN_AFTER;
            if is_over {
                targets.coverage.forget(since);
            }
            !is_over
        });
    }

    /// Brings the segments' CPU time up to date with the slices that are running.
    pub fn count_running_cpu(&mut self, servers: &WatchedServers, sessions: &SessionTable) {
        for (&key, gang) in &mut self.by_session {
            if gang.running.is_running() && !sessions.is_own(key) {
                self.cpu.add_running(gang.postmaster, &gang.running, &mut gang.counted_cpu);
            }
        }
        self.cpu.retain(|postmaster| servers.get(postmaster).is_some());
    }

    /// The executors of the wanted sessions, in order.
    pub fn executors(&self, is_wanted: impl Fn(SessionKey) -> bool) -> Vec<ListedExecutor> {
        let mut all = Vec::new();
        for (&session, gang) in self.by_session.iter().filter(|(session, _)| is_wanted(**session)) {
            let mut running = HashMap::default();
            for (ccnt, slices) in gang.running.running() {
                running.extend(slices.iter_up_to(Metric::Cpu).map(|(id, _)| (id, ccnt)));
            }
            for &id in gang.executors.values().flat_map(|list| &list.executors) {
                all.push(ListedExecutor { session, id, ccnt: running.get(&id).copied().unwrap_or(0) });
            }
        }
        all.sort_unstable();
        all
    }

    /// Whether an executor of that coordinator waits for a lock.
    pub fn waits_for_lock(&self, postmaster: i32) -> bool {
        self.by_session.values().any(|gang| gang.postmaster == postmaster && gang.waits_for_lock())
    }
}

fn has_running_work(key: QueryKey, targets: &JoinTargets) -> bool {
    let live = targets.sessions.get(key.session).and_then(|session| session.statement(key));
    let statement = live.or_else(|| targets.recent.get(key));
    statement.and_then(|statement| statement.segment_work()).is_some_and(SegmentWork::is_running)
}

/// Adds a gang's new work to the totals of the session that is charged with it.
fn credit(key: SessionKey, gang: &mut Gang, targets: &mut JoinTargets, now: Timestamp) {
    let charged = SessionKey { id: gang.successor_id.unwrap_or(key.id), ..key };
    if let Some(session) = targets.sessions.get_mut(charged) {
        gang.credit(session, now);
    } else if let Some(mut session) = gang.departed.take() {
        // Other hosts report a session's last statement after it has gone.
        gang.credit(&mut session, now);
        session.publish_usage(targets.subscribers);
        gang.departed = Some(session);
    }
}

/// Notes and returns since when a gang has had no session. `None` if it has one, or needs none.
fn alone_since(
    key: SessionKey,
    gang: &mut Gang,
    sessions: &SessionTable,
    now: Timestamp,
) -> Option<Timestamp> {
    let has_session = sessions.get(key).is_some_and(|session| !session.is_orphaned);
    // The coordinator's own workers, such as the deadlock detector, keep idle gangs and show
    // no session. So a gang whose session was never seen is an orphan only while it works.
    let had_session = gang.departed.is_some() || sessions.contains(key);
    let is_idle_worker = !had_session && !gang.executors.is_empty() && !gang.running.is_running();
    gang.alone_since = if has_session || is_idle_worker { None } else { gang.alone_since.or(Some(now)) };
    gang.alone_since
}

/// Lists a gang as an orphaned session, once some executor is known to have outlived its backend.
fn list_if_orphaned(
    key: SessionKey,
    gang: &mut Gang,
    since: Timestamp,
    targets: &mut JoinTargets,
    now: Timestamp,
) {
    let may_be_unseen =
        targets.servers.get(gang.postmaster).is_some_and(|server| server.is_unpolled_since(since));
    if may_be_unseen || targets.sessions.contains(key) {
        return;
    }
    // A host that is silent may have seen its executors go.
    let last_heard = |source: &SliceSource| match source {
        SliceSource::Executor(_) => now,
        SliceSource::Host(host) => targets.coverage.through(&Some(Arc::clone(host))).unwrap_or_default(),
    };
    let survivors =
        gang.executors.iter().find(|(source, _)| last_heard(source).since(since) >= ORPHANED_AFTER);
    let Some((_, survivors)) = survivors else { return };
    let login = Login {
        postmaster: gang.postmaster,
        owner: Arc::clone(&survivors.owner),
        backend_type: Login::CLIENT.into(),
        ..Login::default()
    };
    let mut session = gang.departed.take().unwrap_or_else(|| Box::new(LiveSession::new(key, login)));
    session.orphan();
    gang.successor_id = None;
    targets.sessions.insert(session);
}
