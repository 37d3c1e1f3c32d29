//! Samples of what the active sessions are doing, from which history makes its record of the load.

use std::sync::Arc;

use crate::{Owner, QueryKey, Tags, Timestamp, sql::Shape};

/// What stands in place of a wait for a process that is running.
pub const ON_CPU: &str = "CPU";
/// The wait of a process that could run, and has no CPU to run on.
pub const WAITING_FOR_CPU: &str = "CPU wait";
/// The type of the waits for a file. A wait's name is its type, or its type, a colon and its event.
pub const IO_WAIT_TYPE: &str = "IO";

/// The type of a wait, which is its name without the event.
pub fn wait_type(wait: &str) -> &str {
    wait.split_once(':').map_or(wait, |(wait_type, _)| wait_type)
}

/// What the sessions were doing at one time.
#[derive(Clone, Debug, Default)]
pub struct Moment {
    pub taken: Timestamp,
    /// The time that it stands for, which is about a second.
    pub millis: u32,
    /// Whether it may lack sessions, because a server's poll or a host's report was stale.
    pub is_partial: bool,
    pub samples: Vec<SessionSample>,
    pub outsiders: Vec<Outsider>,
}

/// A part of one session's time in a [`Moment`]. A session has one for each host and wait.
#[derive(Clone, Debug)]
pub struct SessionSample {
    /// The key of its top-level statement. The count is 0 for one that is too short to be followed.
    pub key: QueryKey,
    pub started: Option<Timestamp>,
    pub shape: Arc<Shape>,
    pub tags: Tags,
    pub owner: Arc<Owner>,
    pub host: Arc<str>,
    pub wait: Arc<str>,
    /// The time of its processes, which passes the moment's own if several worked side by side.
    pub millis: u32,
    /// What it has read from the host's disks, and written to them.
    pub disk_bytes: u64,
    pub blocker: Option<SampledBlocker>,
}

/// The session that was in a waiting one's way.
#[derive(Clone, Debug)]
pub struct SampledBlocker {
    pub session: i32,
    pub application: String,
}

/// The processes of one name that are no client's backend, and what they have used of a busy host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outsider {
    pub host: Arc<str>,
    pub name: String,
    /// The one that has used the most.
    pub pid: i32,
    pub cpu_millis: u32,
    pub disk_bytes: u64,
}

/// Takes a [`Moment`] each time that it is asked.
pub trait LoadSource: Send {
    /// Returns `None` while no server is watched. The moment stands for the `millis` before `now`.
    fn sample(&mut self, now: Timestamp, millis: u32) -> Option<Moment>;
}
