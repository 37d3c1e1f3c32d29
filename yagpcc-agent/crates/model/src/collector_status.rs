//! What the collector is doing, and what that has cost and lost.

use crate::{AuditMarks, CpuSpent, Level, Problem, SegmentKey, ServerName};

#[derive(Clone, Debug)]
pub struct ProbeStatus {
    pub name: &'static str,
    /// What goes unmeasured without it.
    pub yields: &'static str,
    /// Whether the probe may stay silent until a Greenplum coordinator has dispatched a statement.
    pub is_for_clusters: bool,
    pub attached: bool,
    pub hits: u64,
}

/// What has become of the messages from a server's extension.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExtensionCounts {
    pub messages: u64,
    /// How many of the messages were dropped for want of room.
    pub dropped: u64,
    pub skipped: u64,
    pub refused: u64,
}

/// How one server is being followed.
#[derive(Clone, Copy, Debug)]
pub struct ServerStatus {
    pub pid: i32,
    /// The server's level. It is below the collector's if the server is polled, or some of its probes cannot fire.
    pub level: Level,
    /// All of the server's CPU time that the audit has checked.
    pub audited: CpuSpent,
}

/// The collector's report on itself.
#[derive(Clone, Debug, Default)]
pub struct CollectorStatus {
    pub level: Level,
    /// Whether nested statements are followed.
    pub nested: bool,
    /// Why the collector is at this level.
    pub reason: String,
    pub level_changes: u64,
    /// The fraction of the host's CPU that the probes may take.
    pub budget: f64,
    /// The fraction of the host's CPU that the probes take.
    pub overhead: f64,
    /// How many records have been lost.
    pub dropped: u64,
    /// How many of the lost records are hits for which the kernel did not run the program.
    pub skipped_hits: u64,
    /// How many processes have found no room in the probes' table.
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
