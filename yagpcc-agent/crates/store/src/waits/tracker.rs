//! All the waits that are going on, and the last that have ended.

use std::{collections::VecDeque, time::Duration};

use foldhash::{HashMap, HashSet};
use yagpcc_model::{LockSnapshot, RecordedWait, SessionKey, Statement, Timestamp};

use super::open::OpenWait;
use crate::{sessions::SessionTable, subscribers::Subscribers};

const MAX_ENDED: usize = 1024;
/// A blocker that no poll has found for this long is in nobody's way.
const FORGET_BLOCKER_AFTER: Duration = Duration::from_secs(10);

/// A session that was in someone's way.
struct WatchedBlocker {
    /// The last poll that found it so.
    seen: Timestamp,
    /// When it was first out of its transaction after that.
    released: Option<Timestamp>,
}

#[derive(Default)]
pub struct WaitTracker {
    /// Each session's waits, the newest last. All the others have ended, and wait to be told exactly when.
    open: HashMap<SessionKey, Vec<OpenWait>>,
    blockers: HashMap<SessionKey, WatchedBlocker>,
    /// The oldest first.
    ended: VecDeque<RecordedWait>,
}

fn release_time(
    blockers: &HashMap<SessionKey, WatchedBlocker>,
    waiter: SessionKey,
    id: i32,
) -> Option<Timestamp> {
    blockers.get(&SessionKey { id, ..waiter })?.released
}

impl WaitTracker {
    /// Applies a poll whose waits have been explained.
    pub fn on_poll(&mut self, snapshot: &LockSnapshot, sessions: &mut SessionTable) {
        let taken = snapshot.taken;
        let found: HashSet<_> = snapshot.waits.iter().map(|(key, wait)| (*key, wait.began)).collect();
        for (key, waits) in &mut self.open {
            for wait in waits.iter_mut().filter(|wait| wait.postmaster == snapshot.postmaster) {
                let is_unknown = snapshot.lacks_segments && wait.record.segment.is_some();
                if !is_unknown && !found.contains(&(*key, wait.record.began)) {
                    wait.gone_at.get_or_insert(taken);
                }
            }
        }
        for (key, wait) in snapshot.waits.iter().filter(|(key, _)| !sessions.is_own(*key)) {
            let waits = self.open.entry(*key).or_default();
            if waits.last().is_none_or(|last| last.record.began != wait.began) {
                waits.push(OpenWait::new(*key, snapshot.postmaster, wait));
            }
            if let Some(open) = waits.last_mut().filter(|open| !open.has_ended()) {
                open.update(wait, sessions.get(*key), taken, &|id| release_time(&self.blockers, *key, id));
            }
        }
        for (key, wait) in &snapshot.waits {
            for blocker in wait.holders.iter().filter(|holder| holder.prepared.is_none()) {
                let key = SessionKey { id: blocker.session, ..*key };
                let watched =
                    self.blockers.entry(key).or_insert(WatchedBlocker { seen: taken, released: None });
                watched.seen = taken;
                watched.released.take_if(|released| *released < taken);
                if taken.since(wait.began) >= RecordedWait::MIN_LENGTH
                    && let Some(session) = sessions.get_mut(key)
                {
                    session.trail.note_blocking(blocker.transaction_start);
                }
            }
        }
    }

    /// Applies the end of a top-level statement, which has or has not left its session in a transaction.
    #[inline]
    pub fn on_statement_end(&mut self, statement: &Statement, is_in_transaction: bool) {
        if self.open.is_empty() {
            return;
        }
        let session = statement.key.session;
        for wait in self.open.get_mut(&session).into_iter().flatten() {
            wait.on_statement_end(statement);
        }
        // Where statements go unseen, a session that is in no known transaction may be in one all the same.
        let is_followed = statement.quality.level >= yagpcc_model::Level::Lean;
        if is_followed
            && !is_in_transaction
            && let Some(blocker) = self.blockers.get_mut(&session).filter(|it| statement.observed >= it.seen)
        {
            blocker.released.get_or_insert(statement.observed);
        }
    }

    pub fn on_session_closed(&mut self, key: SessionKey, now: Timestamp) {
        for wait in self.open.get_mut(&key).into_iter().flatten() {
            wait.gone_at.get_or_insert(now);
        }
    }

    /// Ends the waits on servers that have stopped, which no poll will.
    pub fn on_servers_changed(&mut self, is_running: impl Fn(i32) -> bool) {
        for wait in self.open.values_mut().flatten().filter(|wait| !is_running(wait.postmaster)) {
            wait.gone_at.get_or_insert(wait.record.ended);
        }
    }

    /// Publishes the waits that have ended, and those that go on if they are due. If `is_urgent`, nothing is put off.
    pub fn publish(
        &mut self,
        sessions: &SessionTable,
        subscribers: &mut Subscribers,
        now: Timestamp,
        is_urgent: bool,
    ) {
        for (key, waits) in &mut self.open {
            for wait in waits.extract_if(.., |wait| wait.is_settled(now) || (is_urgent && wait.has_ended())) {
                let record = wait.finish(&|id| release_time(&self.blockers, *key, id));
                if record.length() >= RecordedWait::MIN_LENGTH {
                    subscribers.notify(|subscriber| subscriber.on_wait(&record));
                    if self.ended.len() == MAX_ENDED {
                        self.ended.pop_front();
                    }
                    self.ended.push_back(record);
                }
            }
            if let Some(wait) = waits.last_mut().filter(|wait| !wait.has_ended())
                && let Some(waiter) = sessions.get(*key)
                && wait.take_turn_to_publish(is_urgent)
            {
                wait.note_waiter(waiter);
                subscribers.notify(|subscriber| subscriber.on_wait(&wait.record));
            }
        }
        self.open.retain(|_, waits| !waits.is_empty());
        self.blockers.retain(|_, blocker| now.since(blocker.seen) < FORGET_BLOCKER_AFTER);
    }

    /// A session's waits of a second or more, ended or not.
    pub fn waits_of(&self, session: SessionKey) -> impl Iterator<Item = &RecordedWait> {
        let open = self.open.get(&session).into_iter().flatten().map(|wait| &wait.record);
        let ended = self.ended.iter().filter(move |wait| wait.key.session == session);
        ended.chain(open.filter(|wait| wait.length() >= RecordedWait::MIN_LENGTH))
    }
}
