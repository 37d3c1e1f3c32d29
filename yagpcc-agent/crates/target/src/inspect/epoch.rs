//! A server's epoch, which is `tmid` in a statement's key.
//!
//! A Greenplum coordinator starts its session ids over in each crash recovery, so its epoch must change then.

use std::sync::{
    Arc,
    atomic::{AtomicI32, Ordering},
};

use yagpcc_common::Memory;

use crate::{discovery::Postmaster, process::ProcessMemory};

/// Tells the epoch of one server's sessions.
#[derive(Clone, Debug)]
pub enum EpochReader {
    /// It never changes.
    Fixed(i32),
    /// Greenplum 6 keeps it in shared memory, and each backend tells it at its login.
    Kept {
        postmaster: ProcessMemory,
        /// The address of `shmDistribTimeStamp`, which points to it.
        pointer: u64,
        /// The postmaster's start, which stands in for it while there is no shared memory.
        started: i32,
    },
    /// It is the postmaster's start, or after a crash recovery the time at which that made new shared memory.
    SharedMemoryTime {
        postmaster: Arc<Postmaster>,
        /// The latest epoch that has been found.
        latest: Arc<AtomicI32>,
    },
}

impl EpochReader {
    /// The epoch that the server has now.
    pub fn current(&self) -> i32 {
        match self {
            Self::Fixed(epoch) => *epoch,
            Self::Kept { postmaster, pointer, started } => {
                let kept = postmaster.follow(*pointer, 0).and_then(|address| postmaster.value(address));
                kept.filter(|&epoch| epoch != 0).unwrap_or(*started)
            }
            Self::SharedMemoryTime { .. } => self.of_login(0),
        }
    }

    /// The epoch of a session, given the [`Identity::epoch`](yagpcc_common::Identity::epoch) of its login.
    ///
    /// That is 0 if it could not be read. A probe cannot read a page of shared memory that its process has yet to
    /// touch, and a process in utility mode has no use for that page.
    pub fn of_login(&self, told: i32) -> i32 {
        match self {
            Self::Kept { .. } if told != 0 => told,
            Self::Fixed(_) | Self::Kept { .. } => self.current(),
            Self::SharedMemoryTime { postmaster, latest } => {
                // A session may have crashed its server by the time that its login is read. Memory that was made
                // after its server began to take connections is not the session's.
                if let Some(made) = postmaster.shared_memory_time().filter(|&made| told == 0 || made <= told)
                {
                    latest.fetch_max(made, Ordering::Relaxed);
                }
                latest.load(Ordering::Relaxed)
            }
        }
    }
}
