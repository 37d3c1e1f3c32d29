//! Which session each executor belongs to, and which executors have outlived theirs.

use std::{sync::Arc, time::Duration};

use super::{Server, Session, Store, gang::Member};
use crate::model::{Executor, ExecutorId, Login, QueryKey, SegmentKey, SessionKey, Timestamp, Work};

/// Executors exit a moment after their coordinator's backend does.
const ORPHANED_AFTER: Duration = Duration::from_secs(2);
/// How long a gang with no session and no executors waits for late reports.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(10);

impl Store {
    /// Polling cannot tell which cluster a process belongs to, and so needs there to be only one.
    fn coordinator_of(&self, executor: &Executor) -> Option<&Server> {
        let may_be =
            |server: &&Server| server.info.started.zip(executor.cluster_start).is_none_or(|(a, b)| a == b);
        let mut candidates = self.servers.iter().filter(|server| server.info.is_coordinator()).filter(may_be);
        candidates.next().filter(|_| candidates.next().is_none())
    }

    pub(super) fn place(&mut self, executor: Arc<Executor>) {
        let found = self
            .coordinator_of(&executor)
            .and_then(|it| Some((it.info.pid, executor.epoch.or(it.info.epoch)?)));
        let Some((postmaster, epoch)) = found else {
            self.unplaced.insert(executor.id, executor);
            return;
        };
        let key = SessionKey { id: executor.session, epoch };
        self.placed.insert(executor.id, key);
        let gang = self.gangs.entry(key).or_default();
        gang.postmaster = postmaster;
        gang.join(executor);
    }

    pub(super) fn place_the_rest(&mut self) {
        for executor in std::mem::take(&mut self.unplaced).into_values() {
            self.place(executor);
        }
    }

    pub(super) fn dismiss(&mut self, executor: ExecutorId) {
        self.unplaced.remove(&executor);
        if let Some(gang) = self.placed.remove(&executor).and_then(|key| self.gangs.get_mut(&key)) {
            gang.leave(executor);
        }
    }

    pub(super) fn take_work(&mut self, work: &Work) {
        let Some(&key) = self.placed.get(&work.executor) else { return };
        let Some(gang) = self.gangs.get_mut(&key) else { return };
        let Some((amount, finished)) = gang.take(work) else { return };
        let waits = gang.waits_for_lock();
        if let Some(session) = self.sessions.get_mut(&key).or(gang.departed.as_mut()) {
            session.take_work(&amount, &work.quality, waits);
        }
        finished.into_iter().for_each(|ccnt| self.amend(key.query(ccnt), work));
    }

    /// Adds work to every copy of a finished statement.
    fn amend(&mut self, key: QueryKey, work: &Work) {
        let departed = self.gangs.get_mut(&key.session).and_then(|gang| gang.departed.as_mut());
        let session = self.sessions.get_mut(&key.session).or(departed);
        let is_own = session.as_ref().is_some_and(|session| session.is_own());
        let latest = session
            .map(|session| &mut session.latest)
            .filter(|it| it.as_ref().is_some_and(|it| it.key == key));
        let kept = [&mut self.slow, &mut self.failed].into_iter().find(|kept| kept.get(key).is_some());
        match (kept, latest) {
            (Some(kept), Some(latest)) => {
                // With no second owner it is changed in place.
                *latest = None;
                *latest = kept.amend(key, work);
            }
            (Some(kept), None) => _ = kept.amend(key, work),
            (None, latest) => {
                latest.into_iter().flatten().for_each(|latest| Arc::make_mut(latest).amend(work));
                if work.share.status.is_final() && !is_own {
                    self.buckets.amend(key, work);
                }
            }
        }
    }

    /// Lists the gangs that have outlived their sessions, and forgets those that are over.
    pub(super) fn review_gangs(&mut self, now: Timestamp) {
        let (sessions, servers) = (&mut self.sessions, &self.servers);
        self.gangs.retain(|&key, gang| {
            if sessions.get(&key).is_some_and(|session| !session.is_orphaned) {
                gang.alone_since = None;
                return true;
            }
            let since = *gang.alone_since.get_or_insert(now);
            let Some(member) = gang.members.values().next() else {
                sessions.remove(&key);
                return now.since(since) < FORGOTTEN_AFTER;
            };
            let may_be_unseen =
                |it: &Server| it.info.pid == gang.postmaster && !it.info.probed && it.activity_at < since;
            if now.since(since) >= ORPHANED_AFTER
                && !sessions.contains_key(&key)
                && !servers.iter().any(may_be_unseen)
            {
                let login = Login {
                    postmaster: gang.postmaster,
                    owner: Arc::clone(&member.executor.owner),
                    backend_type: Login::CLIENT.into(),
                    ..Login::default()
                };
                let mut session = gang.departed.take().unwrap_or_else(|| Box::new(Session::new(key, login)));
                session.orphan();
                sessions.insert(key, session);
            }
            true
        });
    }

    /// Every executor whose coordinator is watched, with its session's key.
    pub fn executors(&self) -> impl Iterator<Item = (SessionKey, &Member)> {
        self.gangs.iter().flat_map(|(&key, gang)| gang.members.values().map(move |member| (key, member)))
    }

    pub fn segments_of(&self, session: SessionKey) -> impl Iterator<Item = SegmentKey> {
        self.gangs
            .get(&session)
            .into_iter()
            .flat_map(|gang| gang.members.keys())
            .map(|executor| executor.segment)
    }

    /// Whether an executor of that coordinator waits for a lock, which its own views do not show.
    pub fn waits_on_segments(&self, postmaster: i32) -> bool {
        self.gangs.values().any(|gang| gang.postmaster == postmaster && gang.waits_for_lock())
    }
}
