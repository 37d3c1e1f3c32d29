//! What the agent on another host has reported. Every time here is by our own clock.

use std::{ops::Range, sync::Arc};

use crate::{ExecutorId, Owner, PackedSlices, SegmentKey, SessionRef, Timestamp};

/// How far a collector has got.
#[derive(Clone, Debug, Default)]
pub struct CollectorProgress {
    /// Whatever finished before this has been reported, or is in `missed`.
    pub through: Timestamp,
    /// When work went unseen or was lost.
    pub missed: Option<Range<Timestamp>>,
}

/// A segment that an agent follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WatchedSegment {
    pub segment: SegmentKey,
    pub port: u16,
    pub since: Timestamp,
}

/// One session's executors on one host.
#[derive(Clone, Debug)]
pub struct SessionExecutors {
    pub owner: Arc<Owner>,
    pub executors: Vec<ExecutorId>,
}

#[derive(Clone, Debug)]
pub struct HostSlices {
    pub session: SessionRef,
    pub ccnt: i32,
    pub slices: Arc<PackedSlices>,
}

/// A part that is `None` stands as it was.
#[derive(Clone, Debug, Default)]
pub struct HostReport {
    pub host: Arc<str>,
    /// These two are as in [`Progress`].
    pub through: Timestamp,
    pub missed: Vec<Range<Timestamp>>,
    pub segments: Option<Vec<WatchedSegment>>,
    /// Each of these comes exactly once.
    pub finished: Vec<HostSlices>,
    pub running: Option<Vec<HostSlices>>,
    pub executors: Option<Vec<(SessionRef, SessionExecutors)>>,
}
