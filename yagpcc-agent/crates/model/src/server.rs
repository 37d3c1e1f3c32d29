//! Servers: what is known of a running one, and how people name it.

use std::path::PathBuf;

use crate::{SegmentKey, Timestamp, WatchedSegment};

/// A running postmaster, as far as others need to know it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServerInfo {
    pub pid: i32,
    /// The epoch of its sessions' keys. Without access to the server's memory, it is `None` until SQL has told it.
    pub epoch: Option<i32>,
    pub version: String,
    pub data_directory: PathBuf,
    pub uid: u32,
    /// Whether eBPF follows its statements.
    pub probed: bool,
    pub limitations: Vec<Limitation>,
    pub port: u16,
    /// Its place in a Greenplum cluster, or `None` for PostgreSQL.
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

    pub const fn is_greenplum(&self) -> bool {
        self.segment.is_some()
    }

    pub fn is_coordinator(&self) -> bool {
        self.segment.is_some_and(SegmentKey::is_coordinator)
    }

    /// Whether clients connect to it. They reach a segment only through its coordinator.
    pub fn takes_clients(&self) -> bool {
        self.segment.is_none_or(SegmentKey::is_coordinator)
    }
}

/// A server as an administrator knows it, whether or not it is running.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServerName {
    /// Its product and role, such as "Greenplum segment 3".
    pub title: String,
    /// Empty if it is not known.
    pub data_directory: PathBuf,
    pub segment: Option<SegmentKey>,
}

impl ServerName {
    pub fn unknown_coordinator() -> Self {
        let segment = Some(SegmentKey::COORDINATOR);
        Self { title: describe_server("", segment), data_directory: PathBuf::new(), segment }
    }
}

impl std::fmt::Display for ServerName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.data_directory.as_os_str().is_empty() {
            return f.write_str(&self.title);
        }
        write!(f, "{} in {}", self.title, self.data_directory.display())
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
    /// Whether its data directory is on the coordinator's host, and no postmaster runs in it.
    pub is_stopped_here: bool,
}

/// Something that the agent cannot measure, with the reason and the remedy.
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
