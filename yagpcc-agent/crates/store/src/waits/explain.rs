//! Completes the waits of a poll with what the sessions' statements tell: the table of a row, the statements that took
//! the locks, and from those the root blockers.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use yagpcc_model::{
    Blocker, BriefSql, LockSnapshot, LockWait, LockingStatement, Precision, SessionKey, TableUse, Timestamp,
};

use super::locking::LockSearch;
use crate::{
    sessions::{LiveSession, SessionTable},
    trail::{RecentLog, TransactionStatements},
};

/// A wait can begin between the time of its poll and the reading, and clocks differ a little.
pub const POLL_SLACK_NANOS: u64 = 20_000_000;

/// A blocker's session and its prepared transaction's id, of which one is 0.
type BlockerId = (i32, u32);

struct Explainer<'a> {
    sessions: &'a SessionTable,
    log: &'a RecentLog,
    taken: Timestamp,
    searches: HashMap<BlockerId, LockSearch>,
    /// By its address, each holder that is explained in the same way to all who wait for it. The holder is kept with its
    /// explanation, so that no other gets that address.
    explained: HashMap<*const Blocker, [Arc<Blocker>; 2]>,
}

/// Names the table of a row that no tuple lock names, among those that the waiter is changing.
fn choose_relation(wait: &mut LockWait, waiter_text: &str) {
    let use_of = |relation: &String| TableUse::of(waiter_text, relation).filter(|it| *it > TableUse::Reads);
    let chosen = match &wait.possible_relations[..] {
        [only] => Some(only),
        several => several.iter().filter(|relation| use_of(relation).is_some()).max_by_key(|it| use_of(it)),
    };
    if let Some(relation) = chosen {
        wait.relation = relation.clone();
    }
}

impl Explainer<'_> {
    fn explain(&mut self, key: SessionKey, wait: &mut LockWait) {
        let waiter_text =
            self.sessions.get(key).and_then(|session| session.stack.last()).map_or("", |it| &it.sql.text);
        choose_relation(wait, waiter_text);
        let depends_on_waiter = LockWait::is_for_row(&wait.lock_type) || wait.lock_type == "advisory";
        for holder in std::mem::take(&mut wait.holders) {
            let known = self.explained.get(&Arc::as_ptr(&holder)).map(|[_, explained]| Arc::clone(explained));
            let explained =
                known.unwrap_or_else(|| Arc::new(self.explain_holder(key.epoch, wait, &holder, waiter_text)));
            if !depends_on_waiter {
                self.explained.insert(Arc::as_ptr(&holder), [holder, Arc::clone(&explained)]);
            }
            wait.holders.push(explained);
        }
    }

    fn explain_holder(
        &mut self,
        epoch: i32,
        wait: &LockWait,
        holder: &Blocker,
        waiter_text: &str,
    ) -> Blocker {
        let mut explained = holder.clone();
        let session = self.sessions.get(SessionKey { id: holder.session, epoch });
        let prepared = holder.prepared.as_ref().and_then(|prepared| self.log.prepared.find(prepared));
        if let Some(trail) = prepared {
            explained.application.clone_from(&trail.owner.application);
            explained.transaction_start = Some(trail.began);
        }
        let polled_by = self.taken.plus_nanos(POLL_SLACK_NANOS);
        // A tuple lock is held only while its holder waits for the row.
        if wait.in_queue || holder.is_ahead_in_queue || wait.lock_type == "tuple" {
            let in_resource_queue = session.filter(|_| wait.lock_type == LockWait::RESOURCE_QUEUE);
            let cursor = in_resource_queue.and_then(|session| open_cursor(session, holder));
            explained.statement = cursor.or_else(|| statement_at(session?, holder, polled_by));
            return explained;
        }
        let id = (holder.session, holder.prepared.as_ref().map_or(0, |prepared| prepared.xid));
        let search =
            self.searches.entry(id).or_insert_with(|| match (prepared, session, holder.transaction_start) {
                (Some(trail), ..) => LockSearch::new(&trail.statements),
                (None, Some(session), Some(start)) => {
                    LockSearch::new(&session.trail.statements_since(start, &session.stack))
                }
                _ => LockSearch::new(&TransactionStatements::default()),
            });
        // A wait for a transaction begins after that has taken the row, whereas other locks change hands meanwhile.
        let is_dated = wait.lock_type == "transactionid" && wait.start_precision == Precision::Exact;
        let taken_by = if is_dated { wait.began } else { polled_by };
        explained.statement = search.find(wait, &holder.mode, waiter_text, taken_by);
        if wait.lock_type == "advisory"
            && explained
                .statement
                .as_ref()
                .is_none_or(|found| !found.sql.text.to_ascii_lowercase().contains("advisory"))
            && let Some(session) = session
        {
            // Such a lock can be older than the transaction.
            let latest = TransactionStatements {
                list: session.trail.latest().cloned().collect(),
                ..Default::default()
            };
            let earlier = LockSearch::new(&latest).find(wait, &holder.mode, waiter_text, taken_by);
            explained.statement =
                earlier.or(explained.statement.map(|found| LockingStatement { is_guess: true, ..found }));
        }
        explained
    }
}

/// The statement that a session was running at a poll, or else the last one of its transaction.
fn statement_at(session: &LiveSession, holder: &Blocker, polled_by: Timestamp) -> Option<LockingStatement> {
    if let Some(running) = session.stack.first().filter(|running| running.submitted <= polled_by) {
        return Some(LockingStatement { key: running.key, sql: BriefSql::of(&running.sql), is_guess: false });
    }
    let start = holder.transaction_start.filter(|_| holder.state.starts_with("idle"))?;
    let last =
        session.trail.latest().filter(|last| last.ended > start && last.started <= polled_by).last()?;
    Some(LockingStatement { key: last.key, sql: last.sql.clone(), is_guess: true })
}

/// The oldest cursor of an idle transaction, which is all that keeps a place in a resource queue between statements.
fn open_cursor(session: &LiveSession, holder: &Blocker) -> Option<LockingStatement> {
    let start = holder.transaction_start.filter(|_| holder.state.starts_with("idle"))?;
    let declaration = session.trail.open_cursors().find(|declaration| declaration.ended > start)?;
    Some(LockingStatement { key: declaration.key, sql: declaration.sql.clone(), is_guess: false })
}

/// Gives each wait its root: its first holder, or that one's root if it waits too, for a lock or in a queue.
fn add_roots(waits: &mut [(SessionKey, LockWait)]) {
    // In this order a blocker's root is mostly known before its waiters need it.
    waits.sort_by_key(|(key, wait)| (wait.in_queue, wait.depth, *key));
    let first_holders: HashMap<i32, Arc<Blocker>> =
        waits.iter().filter_map(|(key, wait)| Some((key.id, Arc::clone(wait.holders.first()?)))).collect();
    let mut roots: HashMap<i32, &Arc<Blocker>> = HashMap::default();
    for (key, wait) in waits {
        let Some(mut root) = first_holders.get(&key.id) else { continue };
        // In a deadlock, the last member before the chain meets itself stands for the root.
        let mut passed = HashSet::from_iter([key.id, root.session]);
        while let Some(further) = roots.get(&root.session).copied().or(first_holders.get(&root.session))
            && passed.insert(further.session)
        {
            root = further;
        }
        roots.insert(key.id, root);
        wait.root = Some(Arc::clone(root));
    }
}

pub fn explain(snapshot: &mut LockSnapshot, sessions: &SessionTable, log: &RecentLog) {
    let mut explainer = Explainer {
        sessions,
        log,
        taken: snapshot.taken,
        searches: HashMap::default(),
        explained: HashMap::default(),
    };
    for (key, wait) in &mut snapshot.waits {
        explainer.explain(*key, wait);
    }
    add_roots(&mut snapshot.waits);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each wait is a session, its holder, and its depth or 0 in a queue. Returns each session with its root.
    fn roots_of(waits: &[(i32, i32, u32)]) -> Vec<(i32, i32)> {
        let wait = |&(id, session, depth): &(i32, i32, u32)| {
            let holders = vec![Arc::new(Blocker { session, ..Blocker::default() })];
            (
                SessionKey { id, epoch: 1 },
                LockWait { holders, depth, in_queue: depth == 0, ..LockWait::default() },
            )
        };
        let mut waits: Vec<_> = waits.iter().map(wait).collect();
        add_roots(&mut waits);
        let mut roots: Vec<_> =
            waits.iter().map(|(key, wait)| (key.id, wait.root.as_ref().unwrap().session)).collect();
        roots.sort_unstable();
        roots
    }

    #[test]
    fn a_chain_goes_through_queues_and_locks_in_any_order() {
        assert_eq!(roots_of(&[(1, 2, 1), (2, 3, 0), (3, 4, 1), (5, 1, 0)]), [(1, 4), (2, 4), (3, 4), (5, 4)]);
    }

    #[test]
    fn no_member_of_a_deadlock_is_its_own_root() {
        assert_eq!(roots_of(&[(1, 2, 1), (2, 1, 0)]), [(1, 2), (2, 1)]);
        let roots = roots_of(&[(1, 2, 3), (2, 3, 3), (3, 1, 3), (4, 1, 4)]);
        assert!(roots.iter().all(|(id, root)| id != root && *root != 4), "{roots:?}");
    }
}
