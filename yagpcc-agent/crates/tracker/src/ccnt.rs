//! Numbers the statements that have no command count from their server, which on PostgreSQL is all of them.
//!
//! A key must never name a second statement, even when its pid is reused or the agent is killed. So a
//! [`CcntStore`] holds, for each session, a number that no statement of that session's id has passed.
//!
//! While the store fails, numbers come from a spare range far above those, through one counter for all
//! sessions that starts at a random place.

use std::ops::Range;

use yagpcc_model::{SessionKey, UNNUMBERED};

/// Numbers are reserved in leases that grow from the first size to the second, so that writes are rare.
const MIN_LEASE: i32 = 64;
const MAX_LEASE: i32 = 1 << 16;

/// The spare numbers. They end below those that stand for a statement that Greenplum has not counted.
const SPARE: Range<i32> = UNNUMBERED / 2..UNNUMBERED;

/// Keeps each session's highest reserved number where the next agent finds it.
pub trait CcntStore: Send {
    /// The number last written for the session, or 0. `None` if the store has failed.
    fn read(&mut self, session: SessionKey) -> Option<i32>;

    /// Returns whether the number has been stored.
    fn write(&mut self, session: SessionKey, ccnt: i32) -> bool;

    /// Lets go of what the store holds open, and gives one that has failed another try.
    fn release(&mut self);

    /// Deletes the numbers of a server that has stopped.
    fn forget_epoch(&mut self, epoch: i32);
}

/// The numbers that one session may give out without asking the store.
#[derive(Debug)]
pub struct CcntLease {
    pub session: SessionKey,
    /// The number given out last, or `None` until the store has been read.
    last: Option<i32>,
    /// The highest number that is reserved in the store.
    reserved: i32,
}

/// Gives out the `ccnt` of statements' keys.
pub struct CcntAllocator {
    pub store: Box<dyn CcntStore>,
    /// The spare number that was given out last.
    spare: i32,
}

impl CcntAllocator {
    /// `random` chooses the first spare number.
    pub fn new(store: Box<dyn CcntStore>, random: u64) -> Self {
        let offset = i32::try_from(random % SPARE.len() as u64).unwrap_or(0);
        Self { store, spare: SPARE.start + offset }
    }

    /// Begins a session's lease. Nothing is reserved until its first statement.
    pub fn lease(&mut self, session: SessionKey) -> CcntLease {
        let last = self.store.read(session);
        CcntLease { session, last, reserved: last.unwrap_or(0) }
    }

    /// The session's next number. After 2^31 statements the count starts over at 1.
    #[inline]
    pub fn next(&mut self, lease: &mut CcntLease) -> i32 {
        match &mut lease.last {
            Some(last) if *last != lease.reserved => {
                *last += 1;
                *last
            }
            _ => self.renew(lease).unwrap_or_else(|| self.next_spare()),
        }
    }

    /// A number for a statement that Greenplum has not counted, far above the server's own counts.
    pub fn next_unnumbered(&mut self, lease: &mut CcntLease) -> i32 {
        UNNUMBERED | self.next(lease)
    }

    /// Reserves more numbers in the store, and returns the first of them.
    #[cold]
    fn renew(&mut self, lease: &mut CcntLease) -> Option<i32> {
        let last = lease.last.or_else(|| self.store.read(lease.session))? % i32::MAX;
        let reserved = last.saturating_add(last.clamp(MIN_LEASE, MAX_LEASE));
        if !self.store.write(lease.session, reserved) {
            return None;
        }
        lease.last = Some(last + 1);
        lease.reserved = reserved;
        lease.last
    }

    fn next_spare(&mut self) -> i32 {
        self.spare = if SPARE.contains(&(self.spare + 1)) { self.spare + 1 } else { SPARE.start };
        self.spare
    }

    /// Gives back the unused rest of a lease. If that fails, the next session with its id starts after it.
    pub fn give_back(&mut self, lease: &CcntLease) {
        if let Some(last) = lease.last
            && last != lease.reserved
        {
            self.store.write(lease.session, last);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::MemoryStore;

    #[test]
    fn the_count_wraps_to_one() {
        let mut ccnts = CcntAllocator::new(Box::new(MemoryStore::default()), 0);
        let session = SessionKey { id: 1, epoch: 7 };
        let mut lease = CcntLease { session, last: Some(i32::MAX - 1), reserved: i32::MAX - 1 };
        assert_eq!([(); 3].map(|()| ccnts.next(&mut lease)), [i32::MAX, 1, 2]);
    }
}
