//! What is wrong with a server or with the agent's view of it, and which figures that puts in doubt.

use crate::{MetricSet, Quality, ServerName, SessionKey, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProblemKind {
    /// The server is not running.
    Down,
    /// The agent has eBPF, and cannot use it on this server.
    Polled,
    /// The kernel has charged the server's processes CPU that is in no statement.
    UnattributedCpu,
    /// A probe has not fired, although the server did what it is there to see.
    SilentProbe,
    /// Segments have reported work that belongs to no known session.
    UnplacedWork,
}

impl ProblemKind {
    pub const ALL: [Self; 5] =
        [Self::Down, Self::Polled, Self::UnattributedCpu, Self::SilentProbe, Self::UnplacedWork];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Down => "down",
            Self::Polled => "polled",
            Self::UnattributedCpu => "unattributed_cpu",
            Self::SilentProbe => "silent_probe",
            Self::UnplacedWork => "unplaced_work",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Problem {
    pub kind: ProblemKind,
    pub server: ServerName,
    /// A whole sentence that names the server, and says what to do where that is known.
    pub message: String,
    /// When the problem began, or `None` if that was before the agent could see it.
    pub since: Option<Timestamp>,
}

impl Problem {
    /// Makes a problem whose message is the server's name followed by `what`, such as "is down".
    pub fn new(kind: ProblemKind, server: ServerName, what: &str, since: Option<Timestamp>) -> Self {
        Self { kind, message: format!("{server} {what}"), server, since }
    }
}

/// The marks that the audit puts on one server's statements.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AuditMarks {
    /// The epoch in the server's keys.
    pub epoch: i32,
    /// The ids of the sessions in doubt, in order. `None` stands for all of the server's.
    pub sessions: Option<Vec<i32>>,
    /// Statements that ended before this are not in doubt.
    pub since: Timestamp,
    pub missing: MetricSet,
    pub partial: MetricSet,
    pub outcome_missing: bool,
}

impl AuditMarks {
    pub fn covers(&self, session: SessionKey) -> bool {
        session.epoch == self.epoch
            && self.sessions.as_ref().is_none_or(|ids| ids.binary_search(&session.id).is_ok())
    }

    pub fn mark(&self, quality: &mut Quality) {
        quality.missing |= self.missing;
        quality.partial = (quality.partial | self.partial).without(quality.missing);
    }
}
