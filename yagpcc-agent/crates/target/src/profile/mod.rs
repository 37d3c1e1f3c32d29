//! Samples some processes' stacks, on CPU and off, and traces their system calls. None of it is
//! loaded or open except during a capture, and none of it stops a process.

mod calls;
mod capture;
mod export;
mod findings;
mod kernel;
mod module;
mod off_cpu;
mod on_cpu;
mod pprof;
mod unwind;

pub use capture::{Capture, Locate};
pub use export::{Format, Stacks};
pub use findings::Calls;
use yagpcc_common::FileLayout;

/// The outermost frame of every stack is one of these.
pub const ON_CPU: &str = "on CPU";
pub const OFF_CPU: &str = "off CPU";
/// By custom, the ending of a kernel's frame.
const IN_KERNEL: &str = "_[k]";

/// How much of a stack is copied. The server's deepest plans need about half of it.
const STACK_BYTES: u32 = 32 << 10;

/// Whose work a process is doing, as a `Finding` has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag {
    pub session: i32,
    pub ccnt: i32,
    pub segindex: i32,
    pub slice: i32,
}

#[derive(Clone, Copy, Debug)]
pub struct Subject {
    pub pid: i32,
    /// Tells two holders of one pid apart.
    pub born: u64,
    pub tag: Tag,
    /// It is in the middle of a statement, so its sleep counts.
    pub is_busy: bool,
}

#[derive(Clone, Debug)]
pub struct Located {
    pub subjects: Vec<Subject>,
    /// `None` if this kernel's system calls cannot be traced.
    pub files: Option<FileLayout>,
}
