//! The reports by which every source feeds the store.

use std::sync::Arc;

use crate::{
    ActivitySnapshot, Annotation, Bucket, CollectorProgress, CollectorStatus, Executor, ExecutorId,
    HostReport, LockSnapshot, Login, Metrics, Quality, QueryKey, SegmentConfig, ServerInfo, SessionKey,
    SliceReport, Statement, Timestamp,
};

/// All that a session has used since it began, its running statement included.
#[derive(Clone, Debug)]
pub struct SessionUsage {
    pub session: SessionKey,
    pub observed: Timestamp,
    /// The session's figures. Its memory is the most seen since the report before.
    pub metrics: Metrics,
    pub quality: Quality,
    /// How many of the backend's records the probes have had to drop.
    pub lost_records: u64,
    /// Whether the session was last seen idle inside a transaction.
    pub in_transaction: bool,
}

/// What every source tells the store.
#[derive(Clone, Debug)]
pub enum Report {
    /// The servers running now.
    Servers(Vec<ServerInfo>),
    Collector(Box<CollectorStatus>),
    /// Until `HandoverEnded`, a source ends the statements that it can no longer follow, though they go on.
    HandoverBegun,
    HandoverEnded,
    SessionOpened(SessionKey, Box<Login>),
    /// The login of a session that only an extension's messages had told of.
    SessionIdentified(SessionKey, Box<Login>),
    /// What an extension has told of a statement, under the extension's own key.
    Annotation(QueryKey, Box<Annotation>),
    Usage(Box<SessionUsage>),
    Statement(Arc<Statement>),
    /// An estimate of the short top-level statements of one shape and owner that have just ended. It is added to
    /// their bucket of `first_end`'s minute, and no other report has its `first_key`.
    ///
    /// Every metric that it has is marked as sampled. If `Elapsed` is, then its calls and timings are estimates too.
    /// It may have work and no calls.
    Estimate(Box<Bucket>),
    /// A finished top-level statement that an estimate already covers. It only becomes its session's latest.
    Sample(Arc<Statement>),
    SessionClosed(SessionKey),
    /// Greenplum has given the session this new id, as it does when a gang is lost.
    SessionRenamed(SessionKey, i32),
    ExecutorJoined(Arc<Executor>),
    Slice(Box<SliceReport>),
    ExecutorLeft(ExecutorId),
    /// How far this host's collector has got. It comes after each tick.
    Progress(CollectorProgress),
    /// A report from the agent of another host.
    Host(Box<HostReport>),
    /// That host's agent has stopped or failed, so its executors are no longer known.
    HostGone(Arc<str>),
    /// The `gp_segment_configuration` of the coordinator whose postmaster has this pid.
    Topology(i32, Vec<SegmentConfig>),
    /// A session has begun a transaction block, or has left one. Its next [`Self::Usage`] would say so too late.
    InTransaction(SessionKey, bool),
    /// The agent has signalled this statement to stop.
    CancelSent(QueryKey),
    Activity(Arc<ActivitySnapshot>),
    Locks(LockSnapshot),
    /// Why the agent cannot run SQL on the server whose postmaster has this pid.
    ConnectionLost(i32, String),
}

/// What a [`Sink`] does while readers hold the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenBusy {
    /// It waits for them.
    Wait,
    /// It leaves the reports in the vector, to be offered again.
    Defer,
}

/// Where reports go. It drains the vector, unless it defers.
pub type Sink = Box<dyn FnMut(&mut Vec<Report>, WhenBusy) + Send>;
