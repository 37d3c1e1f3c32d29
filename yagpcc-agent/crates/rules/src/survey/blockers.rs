//! Finds the sessions that others wait behind, and since when.
//!
//! Only a session that waits for no lock itself is a blocker. One in the middle of a chain is a victim too, and to end it
//! would only move the next one up. All who wait behind a blocker count, however far down the chain.

use foldhash::{HashMap, HashSet};
use yagpcc_model::{Blocker, LockWait, LockingStatement, SessionKey, Timestamp};
use yagpcc_store::{LiveSession, Store};

use super::MAX_AGE;

/// What one session is in the way of.
#[derive(Clone, Copy, Debug)]
pub struct Blocking {
    pub sessions: u64,
    /// Some session has waited behind it from this time at the latest.
    pub since: Timestamp,
    pub polled_at: Timestamp,
    /// The start of its transaction as it was first found blocking. A lock of the session can outlast that.
    pub episode: Timestamp,
    /// Whether all that others wait for may be advisory locks of its session, which no cancel frees.
    pub outlasts_cancel: bool,
}

/// One session's wait, as one of those in its way sees it.
struct Waiter<'a> {
    session: &'a LiveSession,
    wait: &'a LockWait,
    polled_at: Timestamp,
    holder: &'a Blocker,
}

struct KnownBlocker {
    blocking: Blocking,
    transaction_start: Option<Timestamp>,
    /// The session and the start of the oldest wait for the blocker itself.
    oldest_wait: (SessionKey, Timestamp),
}

#[derive(Default)]
pub struct Blockers(HashMap<SessionKey, KnownBlocker>);

type WaitersByHolder<'a> = HashMap<SessionKey, Vec<Waiter<'a>>>;

fn waiters_by_holder(store: &Store, now: Timestamp) -> WaitersByHolder<'_> {
    let mut waiters = WaitersByHolder::default();
    for session in store.sessions().filter(|session| !session.is_own()) {
        let Some((wait, polled_at)) = session.polled_wait() else { continue };
        if wait.in_queue || now.since(polled_at) > MAX_AGE {
            continue;
        }
        for holder in wait.holders.iter().filter(|holder| holder.prepared.is_none()) {
            let key = SessionKey { id: holder.session, ..session.key };
            waiters.entry(key).or_default().push(Waiter { session, wait, polled_at, holder });
        }
    }
    waiters
}

fn count_behind(root: SessionKey, waiters: &WaitersByHolder) -> u64 {
    let mut found = HashSet::default();
    let mut unvisited = vec![root];
    while let Some(holder) = unvisited.pop() {
        let behind = waiters.get(&holder).into_iter().flatten().map(|waiter| waiter.session.key);
        unvisited.extend(behind.filter(|&key| found.insert(key)));
    }
    found.len() as u64
}

impl Waiter<'_> {
    /// `pg_locks` does not tell a session's advisory lock from a transaction's. Only the statement that took it does.
    fn may_be_for_session_lock(&self) -> bool {
        let is_of_transaction =
            |taker: &LockingStatement| taker.sql.text.to_ascii_lowercase().contains("advisory_xact_lock");
        self.wait.lock_type == "advisory" && !self.holder.statement.as_ref().is_some_and(is_of_transaction)
    }

    /// From when this wait has certainly been for its holder. A lock can change hands while one wait for it goes on.
    fn behind_holder_since(&self, idle_since: Option<Timestamp>) -> Timestamp {
        if self.wait.lock_type == "transactionid" {
            return self.wait.begun_by;
        }
        // A session that is idle has taken no lock since.
        idle_since.map_or(self.polled_at, |idle_since| idle_since.max(self.wait.begun_by).min(self.polled_at))
    }
}

impl Blockers {
    pub fn get(&self, session: SessionKey) -> Option<Blocking> {
        self.0.get(&session).map(|known| known.blocking)
    }

    pub fn update(&mut self, store: &Store, now: Timestamp) {
        let waiters = waiters_by_holder(store, now);
        let earlier = std::mem::take(&mut self.0);
        for (&key, direct) in &waiters {
            let Some(mut found) = store.session(key).and_then(|holder| describe(holder, direct)) else {
                continue;
            };
            found.blocking.sessions = count_behind(key, &waiters);
            let is_same = |known: &&KnownBlocker| {
                let is_same_transaction =
                    known.transaction_start.is_some() && known.transaction_start == found.transaction_start;
                is_same_transaction || known.oldest_wait == found.oldest_wait
            };
            if let Some(known) = earlier.get(&key).filter(is_same) {
                found.blocking.since = found.blocking.since.min(known.blocking.since);
                found.blocking.episode = known.blocking.episode;
            }
            self.0.insert(key, found);
        }
    }
}

/// Describes a holder by the waits for it, without their count. `None` if it waits too, or has gone on since they were read.
fn describe(holder: &LiveSession, direct: &[Waiter]) -> Option<KnownBlocker> {
    let row = holder.activity.as_deref()?;
    let oldest = direct.iter().min_by_key(|waiter| (waiter.wait.began, waiter.session.key))?;
    let state = holder.state();
    if state.reason == "lock"
        || oldest.holder.is_ahead_in_queue
        || oldest.holder.transaction_start != row.transaction_start
    {
        return None;
    }
    let idle_since = row.state_change.filter(|_| state.waits.is_some() && row.state.starts_with("idle"));
    let since = direct.iter().map(|waiter| waiter.behind_holder_since(idle_since)).min()?;
    let episode = row.transaction_start.or(row.state_change)?;
    Some(KnownBlocker {
        blocking: Blocking {
            sessions: 0,
            since,
            polled_at: oldest.polled_at,
            episode,
            outlasts_cancel: direct.iter().all(Waiter::may_be_for_session_lock),
        },
        transaction_start: row.transaction_start,
        oldest_wait: (oldest.session.key, oldest.wait.began),
    })
}
