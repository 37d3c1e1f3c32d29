//! The figures of a server's workload that alerts are made of.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{Owner, QueryKey, ResourceManager, ServerName, SessionKey};

/// The session, and the statement, that has the largest value of some figure.
#[derive(Clone, Debug)]
pub struct Culprit {
    pub session: SessionKey,
    /// The session's running or last top-level statement, if one has been seen.
    pub statement: Option<QueryKey>,
    /// The id of that statement's shape, or 0.
    pub shape: u64,
    pub owner: Arc<Owner>,
    /// For how long the statement, the transaction or the wait has lasted.
    pub age: Duration,
    /// For a wait, the id of the session at the end of its chain of blockers. A prepared transaction has none.
    pub blocker: Option<i32>,
}

/// The largest value of a figure over a server's sessions.
#[derive(Clone, Debug, Default)]
pub struct Largest {
    /// It is `None` if nothing was found and something may have gone unseen, so that a 0 can be trusted.
    pub value: Option<f64>,
    pub culprit: Option<Culprit>,
}

/// The sessions that wait for a place in one resource queue or resource group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueLoad {
    pub sessions: u32,
    pub longest_wait: Duration,
}

/// The CPU time that sessions have used on one segment since the agent began to watch its coordinator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SegmentCpu {
    /// The segment's index, which is -1 for a coordinator and for PostgreSQL.
    pub index: i32,
    /// The agent that follows the segment, unless that is this one.
    pub host: Option<Arc<str>>,
    pub nanos: u64,
}

/// What the clients of one server are doing. A figure whose source is stale is left out.
#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub server: ServerName,
    /// In seconds.
    pub longest_statement: Largest,
    /// In seconds.
    pub oldest_transaction: Largest,
    /// In seconds. A wait in a queue is no wait for a lock.
    pub longest_lock_wait: Largest,
    /// In bytes, over all segments.
    pub largest_spill: Largest,
    /// How many sessions are in a statement, by the type of their wait.
    pub active_sessions: BTreeMap<String, u32>,
    /// Whether `queues` are resource queues or resource groups.
    pub resource_manager: ResourceManager,
    pub queues: BTreeMap<String, QueueLoad>,
    pub segment_cpu: Vec<SegmentCpu>,
}
