//! The processes that a capture samples, as the collector describes them.

use yagpcc_common::FileLayout;

/// The statement, segment and slice that a process's samples are charged to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag {
    pub session: i32,
    pub ccnt: i32,
    pub segindex: i32,
    pub slice: i32,
}

/// A process to sample.
#[derive(Clone, Copy, Debug)]
pub struct Subject {
    pub pid: i32,
    /// When it started, which tells it from another process with the same pid.
    pub born: u64,
    pub tag: Tag,
    /// Whether it is in the middle of a statement, so that its sleep counts.
    pub is_busy: bool,
}

/// The collector's answer to which processes some sessions have on this host.
#[derive(Clone, Debug)]
pub struct Located {
    pub subjects: Vec<Subject>,
    /// How the kernel leads from a descriptor to its file; `None` if its system calls cannot be traced.
    pub files: Option<FileLayout>,
}
