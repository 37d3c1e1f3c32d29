//! The processes that run a Greenplum session's slices, which Greenplum calls query executors.

use std::sync::Arc;

use crate::{Owner, SegmentKey, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ExecutorId {
    pub segment: SegmentKey,
    /// The pid on the segment's host.
    pub pid: i32,
}

/// What an executor knows of its session. Only the coordinator's agent can turn it into a session's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SessionRef {
    /// `gp_session_id`.
    pub id: i32,
    /// When the coordinator's postmaster started, which tells clusters apart.
    pub cluster_start: Option<Timestamp>,
    /// The epoch of the session's key. It is known only for a process that was found running.
    pub epoch: Option<i32>,
    /// When the process was first seen, which tells the epoch if `epoch` does not.
    pub seen: Timestamp,
}

/// A session's process on a segment, or its entry-db process on the coordinator.
#[derive(Clone, Debug)]
pub struct Executor {
    pub id: ExecutorId,
    pub session: SessionRef,
    pub owner: Arc<Owner>,
}
