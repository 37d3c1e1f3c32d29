//! What the agent on another host has reported. Every time here is by our own clock.

use std::{ops::Range, sync::Arc};

use crate::{ExecutorId, Owner, PackedSlices, SegmentKey, SessionRef, Timestamp};

/// How far a collector has got.
#[derive(Clone, Debug, Default)]
pub struct CollectorProgress {
    /// Whatever finished before this has been reported, or is in `missed`.
    pub through: Timestamp,
    /// A span of time in which work went unseen or was lost.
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

/// The slices that one host has run for one session under one command count.
#[derive(Clone, Debug)]
pub struct HostSlices {
    pub session: SessionRef,
    pub ccnt: i32,
    pub slices: Arc<PackedSlices>,
}

/// One report from another host's agent. A part that is `None` is unchanged since the report before.
#[derive(Clone, Debug, Default)]
pub struct HostReport {
    pub host: Arc<str>,
    /// Whatever finished before this has been reported, or is in `missed`.
    pub through: Timestamp,
    /// The spans of time in which work went unseen or was lost.
    pub missed: Vec<Range<Timestamp>>,
    pub segments: Option<Vec<WatchedSegment>>,
    /// The slices that have finished. Each comes in exactly one report.
    pub finished: Vec<HostSlices>,
    pub running: Option<Vec<HostSlices>>,
    pub executors: Option<Vec<(SessionRef, SessionExecutors)>>,
}
