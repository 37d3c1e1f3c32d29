//! Waits for locks, and who is in their way.

use crate::{SessionKey, Timestamp};

/// A lock that a session waits for, and who is in its way.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LockWait {
    /// The id of the session in the way, or 0 for a prepared transaction, which has no session.
    pub blocker: i32,
    pub wanted_mode: String,
    pub item: String,
    pub blocker_mode: String,
    /// The number of steps to a session that is not waiting or, in a deadlock, until the chain meets itself.
    pub depth: u32,
    /// Whether the wait is for a place in a resource queue, which Greenplum implements as a lock.
    pub in_queue: bool,
}

/// Every lock wait on one server at one time.
#[derive(Clone, Debug)]
pub struct LockSnapshot {
    pub postmaster: i32,
    pub taken: Timestamp,
    pub waits: Vec<(SessionKey, LockWait)>,
    /// Whether some process on a segment waits, and the segments have not answered.
    pub lacks_segments: bool,
}
