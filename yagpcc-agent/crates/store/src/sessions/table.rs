//! All the live sessions, by their keys.

use std::{collections::VecDeque, time::Duration};

use foldhash::HashMap;
use yagpcc_model::{ActivitySnapshot, LockSnapshot, LockWait, Login, SessionKey, SessionLoad, Timestamp};

use super::session::LiveSession;
use crate::{subscribers::Subscribers, trail::RecentLog};

/// This many of the agent's own backends are remembered, for sessions that are reported after the claim.
const MAX_OWN_BACKENDS: usize = 256;

const SAMPLE_LOAD_EVERY: Duration = Duration::from_secs(5);

/// One of the agent's own backends. It goes by pid and start, since anyone can take an application name.
struct OwnBackend {
    pid: i32,
    started: Timestamp,
}

#[derive(Default)]
pub struct SessionTable {
    by_key: HashMap<SessionKey, Box<LiveSession>>,
    /// The newest first.
    own_backends: VecDeque<OwnBackend>,
    /// The agent's own sessions that have closed, the newest first. An estimate can come after its session's end.
    closed_own: VecDeque<SessionKey>,
    /// By postmaster, the waits of its last poll of locks whose sessions the collector had not reported yet.
    early_locks: HashMap<i32, EarlyLocks>,
    load_sampled_at: Option<Timestamp>,
}

struct EarlyLocks {
    taken: Timestamp,
    waits: HashMap<SessionKey, LockWait>,
}

impl SessionTable {
    pub fn get(&self, key: SessionKey) -> Option<&LiveSession> {
        self.by_key.get(&key).map(|session| &**session)
    }

    #[inline]
    pub fn get_mut(&mut self, key: SessionKey) -> Option<&mut LiveSession> {
        self.by_key.get_mut(&key).map(|session| &mut **session)
    }

    pub fn contains(&self, key: SessionKey) -> bool {
        self.by_key.contains_key(&key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &LiveSession> {
        self.by_key.values().map(|session| &**session)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut LiveSession> {
        self.by_key.values_mut().map(|session| &mut **session)
    }

    pub fn insert(&mut self, session: Box<LiveSession>) {
        self.by_key.insert(session.key, session);
    }

    pub fn remove(&mut self, key: SessionKey) -> Option<Box<LiveSession>> {
        self.by_key.remove(&key)
    }

    /// Removes a session that has ended.
    pub fn close(&mut self, key: SessionKey) -> Option<Box<LiveSession>> {
        let session = self.remove(key)?;
        if session.is_own() {
            self.closed_own.truncate(MAX_OWN_BACKENDS);
            self.closed_own.push_front(key);
        }
        Some(session)
    }

    /// Whether this is one of the agent's own sessions, or lately was.
    pub fn is_own(&self, key: SessionKey) -> bool {
        self.get(key).map_or_else(|| self.closed_own.contains(&key), LiveSession::is_own)
    }

    /// Lists a new session, with what has been heard of it before it was reported.
    pub fn open(&mut self, mut session: Box<LiveSession>) {
        // A later session can be given the same key.
        self.closed_own.retain(|closed| *closed != session.key);
        for own in &self.own_backends {
            session.claim_if_backend(own.pid, own.started);
        }
        if let Some(early) = self.early_locks.get_mut(&session.login.postmaster) {
            session.apply_lock_wait(early.waits.remove(&session.key), early.taken);
        }
        self.insert(session);
    }

    /// Gives its login to a session that only an extension's messages had told of.
    pub fn identify(&mut self, key: SessionKey, login: Login) {
        let Some(session) = self.by_key.get_mut(&key) else { return };
        session.identify(login);
        for own in &self.own_backends {
            session.claim_if_backend(own.pid, own.started);
        }
    }

    pub fn claim_backend(&mut self, pid: i32, started: Timestamp) {
        self.own_backends.truncate(MAX_OWN_BACKENDS);
        self.own_backends.push_front(OwnBackend { pid, started });
        for session in self.by_key.values_mut() {
            session.claim_if_backend(pid, started);
        }
    }

    /// Slides the last hour of every session, which must move even for one that does nothing.
    pub fn advance(&mut self, now: Timestamp) {
        for session in self.by_key.values_mut() {
            session.advance(now);
        }
        // No poll of a server that has stopped would replace its waits.
        self.early_locks.retain(|_, early| now.since(early.taken) < Duration::from_mins(1));
    }

    pub fn apply_activity(&mut self, snapshot: &ActivitySnapshot, log: &mut RecentLog) {
        for row in &snapshot.rows {
            let key = SessionKey { id: row.session, epoch: snapshot.epoch };
            // A role that may not see other sessions gets no start times.
            if let Some(session) = self.by_key.get_mut(&key)
                && (row.login.started.is_none() || row.login.started == session.login.started)
            {
                session.apply_activity(row, snapshot.taken);
                if session.summary.is_client && !session.is_own() {
                    session.trail.on_poll(key, row, snapshot.taken, log);
                }
            }
        }
    }

    pub fn apply_locks(&mut self, snapshot: LockSnapshot) {
        let mut waits: HashMap<_, _> = snapshot.waits.into_iter().collect();
        for session in
            self.by_key.values_mut().filter(|session| session.login.postmaster == snapshot.postmaster)
        {
            let wait = waits.remove(&session.key);
            let is_unknown = snapshot.lacks_segments && session.waits_on_segment();
            if !is_unknown {
                session.apply_lock_wait(wait, snapshot.taken);
            }
        }
        self.early_locks.insert(snapshot.postmaster, EarlyLocks { taken: snapshot.taken, waits });
    }

    /// Every few seconds, publishes what each session has used and how many are in a statement. Returns whether
    /// it was time to.
    pub fn sample_load(&mut self, subscribers: &mut Subscribers, now: Timestamp) -> bool {
        if self.load_sampled_at.is_some_and(|last| last <= now && now.since(last) < SAMPLE_LOAD_EVERY) {
            return false;
        }
        self.load_sampled_at = Some(now);
        let mut load = SessionLoad { at: now, ..SessionLoad::default() };
        for session in self.by_key.values_mut() {
            session.publish_usage(subscribers);
            if session.stack.is_empty() || session.is_own() {
                continue;
            }
            subscribers.notify(|subscriber| subscriber.on_running(&session.stack[0]));
            if session.state().reason.is_empty() {
                load.running += 1;
            } else {
                load.waiting += 1;
            }
        }
        subscribers.notify(|subscriber| subscriber.on_load(load));
        true
    }
}
