use std::path::PathBuf;

use super::Level;

/// A running postmaster, as far as others need to know it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerInfo {
    pub pid: i32,
    /// `None` until it is known: without access to the server's memory, only SQL tells.
    pub epoch: Option<i32>,
    pub version: String,
    pub data_directory: PathBuf,
    pub uid: u32,
    /// Whether eBPF follows its statements.
    pub probed: bool,
    pub gaps: Vec<Gap>,
}

/// Something that is not measured.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gap {
    pub what: String,
    pub why: String,
    pub remedy: String,
}

impl Gap {
    pub fn new(what: impl Into<String>, why: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { what: what.into(), why: why.into(), remedy: remedy.into() }
    }
}

#[derive(Clone, Debug)]
pub struct ProbeStatus {
    pub name: &'static str,
    pub attached: bool,
    pub hits: u64,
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
    pub untracked: u64,
    pub probes: Vec<ProbeStatus>,
}
