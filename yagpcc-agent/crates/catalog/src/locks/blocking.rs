//! Works out who blocks whom from the rows of `pg_locks`.
//!
//! `pg_blocking_pids` would do, but each call of it holds up the whole lock manager, and it is
//! needed once per waiter just when the server is in trouble.

use std::{cmp::Reverse, sync::Arc};

use foldhash::HashMap;
use yagpcc_model::{Blocker, LockWait, Timestamp};

/// The lock modes, weakest first, each with an `X` at the index of every mode that it conflicts with.
const MODES: [(&str, &[u8; 8]); 8] = [
    ("AccessShareLock", b".......X"),
    ("RowShareLock", b"......XX"),
    ("RowExclusiveLock", b"....XXXX"),
    ("ShareUpdateExclusiveLock", b"...XXXXX"),
    ("ShareLock", b"..XX.XXX"),
    ("ShareRowExclusiveLock", b"..XXXXXX"),
    ("ExclusiveLock", b".XXXXXXX"),
    ("AccessExclusiveLock", b"XXXXXXXX"),
];

/// A lock that a transaction holds or waits for.
#[derive(Clone, Debug, Default)]
pub struct Lock {
    /// A key that is equal for all locks on one object.
    pub object: String,
    /// The transaction, with the lock's mode. For a parallel worker the session is the leader's.
    pub owner: Arc<Blocker>,
    /// What the transaction waits for, without who is in its way. `None` for a lock that is held.
    pub wait: Option<LockWait>,
    /// When the wait began, as far as that gives the order of the queue.
    pub waiting_since: Option<Timestamp>,
}

/// A session's wait, and the key of the object that it is for.
pub struct ObjectWait {
    pub object: String,
    pub wait: LockWait,
}

/// Returns what each waiting session waits for, by session id. Of several waits, as on several segments, that is one.
pub fn waits(mut locks: Vec<Lock>) -> HashMap<i32, ObjectWait> {
    // Holders come first, since they are in the way of the whole queue. A transaction's strongest lock is its first.
    let queue_order = |lock: &Lock| {
        let owner = &lock.owner;
        let since = match (&lock.wait, &owner.prepared) {
            (Some(_), _) => lock.waiting_since,
            (None, Some(prepared)) => prepared.prepared_at,
            (None, None) => owner.transaction_start,
        };
        let xid = owner.prepared.as_ref().map(|prepared| prepared.xid);
        (lock.wait.is_some(), since.is_none(), since, owner.session, xid, Reverse(mode_index(&owner.mode)))
    };
    locks.sort_by(|a, b| a.object.cmp(&b.object).then_with(|| queue_order(a).cmp(&queue_order(b))));
    let mut waits = HashMap::default();
    for queue in locks.chunk_by(|a, b| a.object == b.object) {
        add_waits(queue, &mut waits);
    }
    measure_chains(&mut waits);
    waits
}

fn mode_index(mode: &str) -> Option<usize> {
    MODES.iter().position(|(name, _)| *name == mode)
}

/// The locks that one mode conflicts with, in an object's queue.
struct Conflicts<'a> {
    /// One lock of each transaction that holds any.
    held: Vec<&'a Arc<Blocker>>,
    /// The waiters, with their positions in the queue.
    wanted: Vec<(usize, &'a Arc<Blocker>)>,
}

impl<'a> Conflicts<'a> {
    /// In a resource queue every holder takes up a place, and no waiter is to blame.
    fn find(queue: &'a [Lock], wait: &LockWait) -> Self {
        let wanted_mode = mode_index(&wait.wanted_mode);
        let conflicts = |lock: &Lock| match wanted_mode.zip(mode_index(&lock.owner.mode)) {
            _ if wait.in_queue => lock.wait.is_none(),
            Some((wanted, other)) => MODES[wanted].1[other] == b'X',
            None => false,
        };
        let mut found = Self { held: Vec::new(), wanted: Vec::new() };
        for (position, lock) in queue.iter().enumerate().filter(|(_, lock)| conflicts(lock)) {
            if lock.wait.is_some() {
                found.wanted.push((position, &lock.owner));
            } else if found.held.last().is_none_or(|last| !last.is_same(&lock.owner)) {
                found.held.push(&lock.owner);
            }
        }
        found
    }
}

/// Adds the waits in one object's queue. Each is blocked by the other sessions that hold a conflicting lock, or with
/// none by the first that waits for one ahead of it.
fn add_waits(queue: &[Lock], waits: &mut HashMap<i32, ObjectWait>) {
    let mut conflicts_by_mode = HashMap::default();
    for (position, lock) in queue.iter().enumerate() {
        let session = lock.owner.session;
        let Some(wait) = lock.wait.as_ref().filter(|_| !waits.contains_key(&session)) else { continue };
        let conflicts =
            conflicts_by_mode.entry(&wait.wanted_mode).or_insert_with(|| Conflicts::find(queue, wait));
        let mut holders: Vec<_> =
            conflicts.held.iter().copied().filter(|holder| holder.session != session).collect();
        if holders.is_empty() {
            let ahead = conflicts.wanted.iter().take_while(|(earlier, _)| *earlier < position);
            holders.extend(ahead.map(|(_, waiter)| *waiter).find(|waiter| waiter.session != session));
        }
        let mut wait = wait.clone();
        wait.holder_count = holders.len().try_into().unwrap_or(u32::MAX);
        wait.holders = holders.into_iter().take(LockWait::MAX_HOLDERS).cloned().collect();
        if let Some(first) = wait.holders.first().filter(|_| !wait.in_queue) {
            wait.blocker = first.session;
            wait.blocker_mode.clone_from(&first.mode);
        }
        waits.insert(session, ObjectWait { object: lock.object.clone(), wait });
    }
}

/// Sets the depth of each wait for a lock, visiting each only once however long the chains are.
fn measure_chains(all: &mut HashMap<i32, ObjectWait>) {
    let for_locks = all.iter_mut().filter(|(_, found)| !found.wait.in_queue);
    let mut waits: HashMap<_, _> = for_locks.map(|(session, found)| (*session, &mut found.wait)).collect();
    let mut sessions: Vec<_> = waits.keys().copied().collect();
    sessions.sort_unstable();
    for start in sessions {
        // Follow the blockers to one that does not wait, has its depth, or is on the path already.
        let mut path = Vec::new();
        let mut positions = HashMap::default();
        let mut end = start;
        while let Some(wait) = waits.get(&end)
            && wait.depth == 0
            && !positions.contains_key(&end)
        {
            positions.insert(end, path.len());
            path.push(end);
            end = wait.blocker;
        }
        // Every member of a deadlock gets the length of its cycle.
        let cycle = path.split_off(positions.get(&end).copied().unwrap_or(path.len()));
        let cycle_length = cycle.len().try_into().unwrap_or(u32::MAX);
        let mut depth = waits.get(&end).map_or(0, |wait| wait.depth).max(cycle_length);
        for session in cycle {
            waits.entry(session).and_modify(|wait| wait.depth = depth);
        }
        for session in path.into_iter().rev() {
            depth = depth.saturating_add(1);
            waits.entry(session).and_modify(|wait| wait.depth = depth);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each lock is an object, a session, a mode, and when it began to wait or 0 if it is held.
    fn waits_of(locks: &[(&str, i32, &str, i64)]) -> HashMap<i32, ObjectWait> {
        let lock = |&(object, session, mode, since): &(&str, i32, &str, i64)| Lock {
            object: object.into(),
            owner: Arc::new(Blocker { session, mode: format!("{mode}Lock"), ..Blocker::default() }),
            wait: (since != 0)
                .then(|| LockWait { wanted_mode: format!("{mode}Lock"), ..LockWait::default() }),
            waiting_since: (since != 0).then_some(Timestamp(since)),
        };
        waits(locks.iter().map(lock).collect())
    }

    fn blockers(locks: &[(&str, i32, &str, i64)]) -> Vec<(i32, i32, String, u32)> {
        let waits = waits_of(locks).into_iter().map(|(id, found)| (id, found.wait));
        let mut found: Vec<_> =
            waits.map(|(id, wait)| (id, wait.blocker, wait.blocker_mode, wait.depth)).collect();
        found.sort();
        found
    }

    #[test]
    fn every_other_holder_is_listed_once_with_its_strongest_lock() {
        let waits = waits_of(&[
            ("t", 1, "AccessShare", 0),
            ("t", 1, "RowExclusive", 0),
            ("t", 2, "AccessShare", 0),
            ("t", 3, "AccessShare", 0),
            ("t", 3, "AccessExclusive", 10),
        ]);
        let holders: Vec<_> =
            waits[&3].wait.holders.iter().map(|holder| (holder.session, &*holder.mode)).collect();
        assert_eq!(holders, [(1, "RowExclusiveLock"), (2, "AccessShareLock")]);
    }

    #[test]
    fn conflicts_go_both_ways() {
        for (a, b) in (0..8).flat_map(|a| (0..8).map(move |b| (a, b))) {
            assert_eq!(MODES[a].1[b], MODES[b].1[a], "{} and {}", MODES[a].0, MODES[b].0);
        }
    }

    #[test]
    fn a_harmless_holder_is_passed_over_for_the_waiter_ahead() {
        let found = blockers(&[
            ("t", 3, "AccessShare", 20),
            ("t", 1, "AccessShare", 0),
            ("t", 2, "AccessShare", 0),
            ("t", 2, "AccessExclusive", 10),
        ]);
        assert_eq!(found, [(2, 1, "AccessShareLock".into(), 1), (3, 2, "AccessExclusiveLock".into(), 2)]);
    }

    #[test]
    fn a_deadlock_ends_the_chain() {
        let found = blockers(&[
            ("a", 2, "Exclusive", 0),
            ("b", 3, "Exclusive", 0),
            ("a", 3, "Share", 1),
            ("b", 2, "Share", 2),
            ("a", 1, "Share", 3),
        ]);
        assert_eq!(
            found.iter().map(|wait| (wait.0, wait.1, wait.3)).collect::<Vec<_>>(),
            [(1, 2, 3), (2, 3, 2), (3, 2, 2)]
        );
    }
}
