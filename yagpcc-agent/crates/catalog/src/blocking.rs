//! Works out who blocks whom from the rows of `pg_locks`.
//!
//! `pg_blocking_pids` would do, but each call of it holds up the whole lock manager, and it is
//! needed once per waiter just when the server is in trouble.

use foldhash::HashMap;
use yagpcc_model::{LockWait, Timestamp};

/// The lock modes, weakest first, each with the modes that it conflicts with.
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

#[derive(Clone, Debug, Default)]
pub struct Lock {
    /// Equal for locks on one object.
    pub object: String,
    /// What to call that object.
    pub item: String,
    /// A parallel worker's is its leader's; a prepared transaction's is 0.
    pub session: i32,
    pub mode: String,
    pub granted: bool,
    /// Orders the queue.
    pub waiting_since: Option<Timestamp>,
}

/// The waits, by session.
pub fn waits(mut locks: Vec<Lock>) -> HashMap<i32, LockWait> {
    // Holders come first, since they are in the way of the whole queue.
    locks.sort_by(|a, b| {
        let order = |lock: &Lock| {
            (!lock.granted, lock.waiting_since.is_none(), lock.waiting_since, lock.session == 0, lock.session)
        };
        a.object.cmp(&b.object).then(order(a).cmp(&order(b)))
    });
    let mut waits = HashMap::default();
    for queue in locks.chunk_by(|a, b| a.object == b.object) {
        // The first two in each mode: one of them is not the waiter itself.
        let mut ahead: [Vec<(usize, &Lock)>; MODES.len()] = Default::default();
        for (place, lock) in queue.iter().enumerate() {
            let Some(mode) = MODES.iter().position(|(name, _)| *name == lock.mode) else { continue };
            if !lock.granted {
                let conflicting = ahead.iter().zip(MODES[mode].1).filter(|(_, conflict)| **conflict == b'X');
                let rivals = conflicting
                    .flat_map(|(locks, _)| locks)
                    .filter(|(_, rival)| rival.session != lock.session);
                let blocker = rivals.min_by_key(|(place, _)| place).map(|(_, blocker)| blocker);
                let wait = LockWait {
                    blocker: blocker.map_or(0, |blocker| blocker.session),
                    wanted_mode: lock.mode.clone(),
                    item: lock.item.clone(),
                    blocker_mode: blocker.map(|blocker| blocker.mode.clone()).unwrap_or_default(),
                    ..LockWait::default()
                };
                waits.insert(lock.session, wait);
            }
            if ahead[mode].len() < 2 && ahead[mode].iter().all(|(_, earlier)| earlier.session != lock.session)
            {
                ahead[mode].push((place, lock));
            }
        }
    }
    measure_chains(&mut waits);
    waits
}

/// Sets each wait's depth, visiting each only once however long the chains are.
fn measure_chains(waits: &mut HashMap<i32, LockWait>) {
    let mut sessions: Vec<_> = waits.keys().copied().collect();
    sessions.sort_unstable();
    for start in sessions {
        let (mut path, mut places, mut at) = (Vec::new(), HashMap::default(), start);
        while let Some(wait) = waits.get(&at).filter(|wait| wait.depth == 0 && !places.contains_key(&at)) {
            places.insert(at, path.len());
            path.push(at);
            at = wait.blocker;
        }
        // Every member of a deadlock gets the length of its cycle.
        let cycle = path.split_off(places.get(&at).copied().unwrap_or(path.len()));
        let mut depth =
            waits.get(&at).map_or(0, |wait| wait.depth).max(cycle.len().try_into().unwrap_or(u32::MAX));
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
    fn blockers(locks: &[(&str, i32, &str, i64)]) -> Vec<(i32, i32, String, u32)> {
        let lock = |&(object, session, mode, since): &(&str, i32, &str, i64)| Lock {
            object: object.into(),
            session,
            mode: format!("{mode}Lock"),
            granted: since == 0,
            waiting_since: (since != 0).then_some(Timestamp(since)),
            ..Lock::default()
        };
        let waits = waits(locks.iter().map(lock).collect());
        let mut found: Vec<_> =
            waits.into_iter().map(|(id, wait)| (id, wait.blocker, wait.blocker_mode, wait.depth)).collect();
        found.sort();
        found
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
