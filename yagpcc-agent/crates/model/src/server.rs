use std::path::PathBuf;

use crate::{AuditMarks, CpuSpent, Level, Problem, SegmentKey, ServerName, Timestamp, WatchedSegment};

/// A running postmaster, as far as others need to know it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServerInfo {
    pub pid: i32,
    /// `None` until it is known: without access to the server's memory, only SQL tells.
    pub epoch: Option<i32>,
    pub version: String,
    pub data_directory: PathBuf,
    pub uid: u32,
    /// Whether eBPF follows its statements.
    pub probed: bool,
    pub limitations: Vec<Limitation>,
    pub port: u16,
    /// `None` for PostgreSQL.
    pub segment: Option<SegmentKey>,
    /// When the postmaster started, if its memory can be read.
    pub started: Option<Timestamp>,
    pub watched_since: Timestamp,
}

impl ServerInfo {
    /// Why the agent has no connection to a server that it has left so that it can stop.
    pub const SHUTTING_DOWN: &str = "the server is shutting down or recovering";

    pub fn watched(&self) -> Option<WatchedSegment> {
        Some(WatchedSegment { segment: self.segment?, port: self.port, since: self.watched_since })
    }

    pub fn name(&self) -> ServerName {
        ServerName {
            title: describe_server(&self.version, self.segment),
            data_directory: self.data_directory.clone(),
            segment: self.segment,
        }
    }

    pub fn is_coordinator(&self) -> bool {
        self.segment.is_some_and(SegmentKey::is_coordinator)
    }

    /// False for a segment, which clients reach only through its coordinator.
    pub fn takes_clients(&self) -> bool {
        self.segment.is_none_or(SegmentKey::is_coordinator)
    }
}

/// A server's product and role, in words. `version` is that of PostgreSQL.
pub fn describe_server(version: &str, segment: Option<SegmentKey>) -> String {
    match segment {
        None => format!("PostgreSQL {version}"),
        Some(key) if key.is_coordinator() => "Greenplum coordinator".into(),
        Some(key) => format!("Greenplum segment {}", key.index),
    }
}

/// The role of a Greenplum server that follows another, in words.
pub fn describe_mirror(key: SegmentKey) -> String {
    if key.is_coordinator() {
        "Greenplum standby coordinator".into()
    } else {
        format!("Greenplum segment {}'s mirror", key.index)
    }
}

/// A row of `gp_segment_configuration`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SegmentConfig {
    pub key: SegmentKey,
    pub is_primary: bool,
    pub is_up: bool,
    pub host: String,
    pub port: u16,
    pub data_directory: PathBuf,
    /// Its data directory is on the coordinator's host, and no postmaster runs in it.
    pub is_stopped_here: bool,
}

/// Something that is not measured.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limitation {
    pub what: String,
    pub why: String,
    pub remedy: String,
}

impl Limitation {
    pub fn new(what: impl Into<String>, why: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { what: what.into(), why: why.into(), remedy: remedy.into() }
    }
}

#[derive(Clone, Debug)]
pub struct ProbeStatus {
    pub name: &'static str,
    /// What goes unmeasured without it.
    pub yields: &'static str,
    /// It may stay silent until a Greenplum coordinator has dispatched a statement.
    pub is_for_clusters: bool,
    pub attached: bool,
    pub hits: u64,
}

/// What has become of the messages from a server's extension.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExtensionCounts {
    pub messages: u64,
    /// Of those.
    pub dropped: u64,
    pub skipped: u64,
    pub refused: u64,
}

/// How one server is being followed.
#[derive(Clone, Copy, Debug)]
pub struct ServerStatus {
    pub pid: i32,
    /// It is below the collector's level if the server is polled, or some of its probes cannot fire.
    pub level: Level,
    /// All that the audit has checked.
    pub audited: CpuSpent,
}

/// What the collector is doing, and what that has cost and lost.
#[derive(Clone, Debug, Default)]
pub struct CollectorStatus {
    pub level: Level,
    pub nested: bool,
    pub reason: String,
    pub level_changes: u64,
    /// This and `overhead` are fractions of the host's CPU.
    pub budget: f64,
    pub overhead: f64,
    pub dropped: u64,
    /// Of those.
    pub skipped_hits: u64,
    pub untracked: u64,
    pub probes: Vec<ProbeStatus>,
    /// The Greenplum mirrors and standby coordinators that run on this host.
    pub mirrors: Vec<ServerName>,
    pub servers: Vec<ServerStatus>,
    pub problems: Vec<Problem>,
    pub audit_marks: Vec<AuditMarks>,
}

impl CollectorStatus {
    /// Whether a Greenplum standby coordinator runs on this host.
    pub fn has_standby(&self) -> bool {
        self.mirrors.iter().any(|mirror| mirror.segment.is_some_and(SegmentKey::is_coordinator))
    }
}
