//! Works out who blocks whom from the rows of `pg_locks`.
//!
//! `pg_blocking_pids` would do, but each call of it holds up the whole lock manager, and it is
//! needed once per waiter just when the server is in trouble.

use foldhash::HashMap;
use yagpcc_model::{LockWait, Timestamp};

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

/// A lock that a session holds or waits for.
#[derive(Clone, Debug, Default)]
pub struct Lock {
    /// A key that is equal for all locks on one object.
    pub object: String,
    /// The name under which that object is shown.
    pub item: String,
    /// The owner's session id. For a parallel worker it is the leader's, and for a prepared transaction 0.
    pub session: i32,
    pub mode: String,
    pub granted: bool,
    /// When the wait began, which gives the order of the queue.
    pub waiting_since: Option<Timestamp>,
}

/// Returns what each waiting session waits for, by session id.
pub fn waits(mut locks: Vec<Lock>) -> HashMap<i32, LockWait> {
    // Holders come first, since they are in the way of the whole queue.
    let queue_order = |lock: &Lock| {
        (!lock.granted, lock.waiting_since.is_none(), lock.waiting_since, lock.session == 0, lock.session)
    };
    locks.sort_by(|a, b| a.object.cmp(&b.object).then(queue_order(a).cmp(&queue_order(b))));
    let mut waits = HashMap::default();
    for queue in locks.chunk_by(|a, b| a.object == b.object) {
        add_waits(queue, &mut waits);
    }
    measure_chains(&mut waits);
    waits
}

/// Adds the waits in one object's queue. Each is blocked by the first conflicting lock of another session.
fn add_waits(queue: &[Lock], waits: &mut HashMap<i32, LockWait>) {
    // For each mode, the positions of its first two sessions. At least one of two is not the waiter itself.
    let mut ahead: [Vec<usize>; MODES.len()] = Default::default();
    for (position, lock) in queue.iter().enumerate() {
        let Some(mode) = MODES.iter().position(|(name, _)| *name == lock.mode) else { continue };
        let is_other_session = |&earlier: &usize| queue[earlier].session != lock.session;
        if !lock.granted {
            let (_, conflicts) = MODES[mode];
            let conflicting = ahead.iter().zip(conflicts).filter(|(_, conflict)| **conflict == b'X');
            let first =
                conflicting.flat_map(|(positions, _)| positions).copied().filter(is_other_session).min();
            let blocker = first.map(|position| &queue[position]);
            let wait = LockWait {
                blocker: blocker.map_or(0, |blocker| blocker.session),
                wanted_mode: lock.mode.clone(),
                item: lock.item.clone(),
                blocker_mode: blocker.map(|blocker| blocker.mode.clone()).unwrap_or_default(),
                ..LockWait::default()
            };
            waits.insert(lock.session, wait);
        }
        if ahead[mode].len() < 2 && ahead[mode].iter().all(is_other_session) {
            ahead[mode].push(position);
        }
    }
}

/// Sets each wait's depth, visiting each only once however long the chains are.
fn measure_chains(waits: &mut HashMap<i32, LockWait>) {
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
