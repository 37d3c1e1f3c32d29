use std::sync::Arc;

use crate::{
    ActivitySnapshot, Annotation, CollectorProgress, CollectorStatus, Executor, ExecutorId, HostReport,
    LockSnapshot, Login, Metrics, Quality, QueryKey, SegmentConfig, ServerInfo, SessionKey, Slice, Statement,
    Timestamp,
};

/// All that a session has used since it began, its running statement included.
#[derive(Clone, Debug)]
pub struct SessionUsage {
    pub session: SessionKey,
    pub observed: Timestamp,
    /// Memory is the most seen since the report before.
    pub metrics: Metrics,
    pub quality: Quality,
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
    /// Between these two, a source ends the statements that it can no longer follow, though they go on.
    HandoverBegun,
    HandoverEnded,
    SessionOpened(SessionKey, Box<Login>),
    /// The login of a session that only an extension's messages had told of.
    SessionIdentified(SessionKey, Box<Login>),
    /// Under the extension's own key.
    Annotation(QueryKey, Box<Annotation>),
    Usage(Box<SessionUsage>),
    Statement(Arc<Statement>),
    SessionClosed(SessionKey),
    /// Greenplum has given the session this new id, as it does when a gang is lost.
    SessionRenamed(SessionKey, i32),
    ExecutorJoined(Arc<Executor>),
    Work(Box<Slice>),
    ExecutorLeft(ExecutorId),
    /// This host's collector's, after each of its turns.
    Progress(CollectorProgress),
    Host(Box<HostReport>),
    /// That host's agent has stopped or failed, so its executors are no longer known.
    HostGone(Arc<str>),
    /// That coordinator's `gp_segment_configuration`.
    Topology(i32, Vec<SegmentConfig>),
    /// The agent has signalled this statement to stop.
    CancelSent(QueryKey),
    Activity(Arc<ActivitySnapshot>),
    Locks(LockSnapshot),
    /// Why SQL to this postmaster fails.
    ConnectionLost(i32, String),
}

/// Takes every report out of the vector. Unless told to insist, it may leave them if it is busy.
pub type Sink = Box<dyn FnMut(&mut Vec<Report>, bool) + Send>;
