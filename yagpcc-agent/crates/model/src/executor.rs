//! The processes that run a Greenplum session's slices, and what they report.

use std::sync::Arc;

use crate::{Metrics, NodeCounts, Owner, PackedSlices, Quality, SegmentKey, StatementStatus, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ExecutorId {
    pub segment: SegmentKey,
    /// On its host.
    pub pid: i32,
}

/// How an executor knows its session. Only the coordinator's agent can tell the key from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SessionRef {
    pub id: i32,
    /// When its coordinator's postmaster started, which tells clusters apart.
    pub cluster_start: Option<Timestamp>,
    /// Known only for a process that was found running.
    pub epoch: Option<i32>,
    /// When the process was first seen, which otherwise tells the epoch.
    pub seen: Timestamp,
}

/// A process on a segment, or an entry-db one on the coordinator.
#[derive(Clone, Debug)]
pub struct Executor {
    pub id: ExecutorId,
    pub session: SessionRef,
    pub owner: Arc<Owner>,
}

/// Whose running figures replace each other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SliceSource {
    /// One on this host.
    Executor(ExecutorId),
    /// All those on another.
    Host(Arc<str>),
}

/// News of one count of one session.
#[derive(Clone, Debug)]
pub enum SliceUpdate {
    /// To be added, once.
    Finished(Arc<PackedSlices>),
    /// All that the source is running now.
    Running(SliceSource, Option<Arc<PackedSlices>>),
}

impl SliceUpdate {
    pub fn quality(&self) -> Option<Quality> {
        match self {
            Self::Finished(block) | Self::Running(_, Some(block)) => block.quality,
            Self::Running(_, None) => None,
        }
    }
}

impl From<&Slice> for SliceUpdate {
    fn from(work: &Slice) -> Self {
        let block = Arc::new(PackedSlices::of(work));
        if work.stats.status.is_final() {
            Self::Finished(block)
        } else {
            Self::Running(SliceSource::Executor(work.executor), Some(block))
        }
    }
}

/// What one slice of a statement cost on one segment.
#[derive(Clone, Debug)]
pub struct SliceStats {
    /// -1 for the coordinator's own backend, and 0 for a command without a plan.
    pub slice: i32,
    pub status: StatementStatus,
    pub began: Timestamp,
    /// When the figures were read; once it has finished, its end.
    pub observed: Timestamp,
    pub metrics: Metrics,
}

impl SliceStats {
    /// The sum runs while any part does, and has failed if any has.
    pub fn merge(&mut self, other: &Self) {
        let weight = |status| match status {
            StatementStatus::Done => 0,
            StatementStatus::Canceled => 1,
            StatementStatus::Failed => 2,
            StatementStatus::Submitted | StatementStatus::Started | StatementStatus::Cancelling => 3,
        };
        self.status = std::cmp::max_by_key(other.status, self.status, |&status| weight(status));
        (self.began, self.observed) = (self.began.min(other.began), self.observed.max(other.observed));
        self.metrics.merge(&other.metrics);
    }
}

/// What an executor has done for one message from its coordinator. Until the message is finished,
/// each report replaces the one before.
#[derive(Clone, Debug)]
pub struct Slice {
    pub executor: ExecutorId,
    /// `gp_command_count` as it was sent; 0 for work that only the session can be charged with.
    pub ccnt: i32,
    pub stats: SliceStats,
    pub quality: Quality,
    pub waits_for_lock: bool,
    pub nodes: NodeCounts,
}
