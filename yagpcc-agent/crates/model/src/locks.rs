//! Waits for locks and for places in queues, and who is in their way.

use std::sync::Arc;

use crate::{BriefSql, QueryKey, SessionKey, Timestamp};

/// A lock that a session waits for, and who is in its way.
///
/// The catalog fills in what the server's views tell. The store adds the statements that took the locks, and the root.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LockWait {
    /// The id of the session in the way. It is 0 for a prepared transaction, which has no session, and in a queue.
    pub blocker: i32,
    pub wanted_mode: String,
    /// The name of the locked relation, queue or group, or else the lock's type.
    pub item: String,
    pub blocker_mode: String,
    /// The number of steps to a session that is not waiting or, in a deadlock, until the chain meets itself.
    pub depth: u32,
    /// Whether the wait is for a place in one of Greenplum's resource queues or resource groups.
    pub in_queue: bool,
    /// The `locktype` of `pg_locks`, or [`Self::RESOURCE_GROUP`].
    pub lock_type: String,
    /// The name of the relation, the queue or the group. For a row it is the table's, and it is empty if unknown.
    pub relation: String,
    /// For a row whose table no tuple lock names, the tables that the waiter is changing.
    pub possible_relations: Vec<String>,
    /// The Greenplum segment that the wait is on, unless that is the coordinator.
    pub segment: Option<i32>,
    pub began: Timestamp,
    pub start_precision: Precision,
    /// The latest that it can have begun. That is `began` if it is exact, and otherwise the poll that first found it.
    pub begun_by: Timestamp,
    /// When the waiting statement began, by `pg_stat_activity`.
    pub statement_start: Option<Timestamp>,
    /// Those in the way, the oldest transaction first, up to [`Self::MAX_HOLDERS`].
    pub holders: Vec<Arc<Blocker>>,
    /// How many are in the way, listed or not.
    pub holder_count: u32,
    /// The one at the end of the chain of first holders, which waits for no lock itself.
    pub root: Option<Arc<Blocker>>,
}

impl LockWait {
    pub const RESOURCE_QUEUE: &str = "resource queue";
    pub const RESOURCE_GROUP: &str = "resource group";
    pub const MAX_HOLDERS: usize = 100;

    /// The `waiting_reason` of its session.
    pub fn reason(&self) -> &'static str {
        if !self.in_queue {
            "lock"
        } else if self.lock_type == Self::RESOURCE_GROUP {
            "resgroup"
        } else {
            "resqueue"
        }
    }

    /// A wait's name, as `pg_stat_activity` would give it, but with the name of a queue or a group as its event.
    pub fn wait_name(lock_type: &str, queue: &str) -> String {
        match lock_type {
            Self::RESOURCE_QUEUE => format!("ResourceQueue:{queue}"),
            Self::RESOURCE_GROUP => format!("ResourceGroup:{queue}"),
            _ => format!("Lock:{lock_type}"),
        }
    }

    /// Whether a lock of this type is waited for in order to get at a row that another transaction has.
    pub fn is_for_row(lock_type: &str) -> bool {
        matches!(lock_type, "tuple" | "transactionid" | "distributed xid" | "spectoken" | "speculative token")
    }

    /// Whether `relation` is only the likeliest of several.
    pub const fn is_relation_guessed(&self) -> bool {
        self.possible_relations.len() > 1 && !self.relation.is_empty()
    }
}

/// How well the start or the length of a wait is known, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precision {
    #[default]
    Exact,
    /// It is within the time between two polls.
    Estimated,
    /// The wait was going on while nothing watched it, and may be any amount longer.
    AtLeast,
}

/// A transaction that is in the way of a wait.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blocker {
    /// The id of its session, or 0 for a prepared transaction.
    pub session: i32,
    pub pid: i32,
    /// The session's user, or the prepared transaction's owner.
    pub user: String,
    pub application: String,
    /// The `state` of `pg_stat_activity`, or [`Self::PREPARED`].
    pub state: String,
    pub mode: String,
    /// Whether it does not hold the lock, but is further up the queue for it.
    pub is_ahead_in_queue: bool,
    pub transaction_start: Option<Timestamp>,
    pub prepared: Option<PreparedTransaction>,
    /// The statement that took the lock, if one was seen that can have.
    pub statement: Option<LockingStatement>,
}

impl Blocker {
    pub const PREPARED: &str = "prepared";

    /// Whether both are the same transaction. One that has failed no longer shows its start.
    pub fn is_same(&self, other: &Self) -> bool {
        match (&self.prepared, &other.prepared) {
            (Some(own), Some(other)) => own.xid == other.xid,
            (None, None) => {
                let starts = self.transaction_start.zip(other.transaction_start);
                self.session == other.session && starts.is_none_or(|(own, other)| own == other)
            }
            _ => false,
        }
    }
}

/// A transaction that `PREPARE TRANSACTION` has left waiting for its commit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PreparedTransaction {
    /// Its name, with any credential masked. It is empty if constants are redacted, and on a segment.
    pub gid: String,
    pub xid: u32,
    pub prepared_at: Option<Timestamp>,
}

/// The statement of a blocker's transaction that took its lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LockingStatement {
    pub key: QueryKey,
    /// Of a string of several statements, it has only the one.
    pub sql: BriefSql,
    /// Whether it is only the likeliest, since another statement may have taken the lock.
    pub is_guess: bool,
}

/// Every wait for a lock or in a queue on one server at one time.
#[derive(Clone, Debug)]
pub struct LockSnapshot {
    pub postmaster: i32,
    pub taken: Timestamp,
    pub waits: Vec<(SessionKey, LockWait)>,
    /// Whether some process on a segment waits, and the segments have not answered.
    pub lacks_segments: bool,
}
