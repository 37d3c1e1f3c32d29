//! Samples some processes' stacks, on CPU and off, and traces their system calls. None of it is
//! loaded or open except during a capture, and none of it stops a process.

mod capture;
mod findings;
mod folder;
mod frames;
mod kernel;
mod off_cpu;
mod pprof;
mod stacks;
mod subject;
mod syscalls;

pub use capture::{Capture, Locate};
pub use findings::Calls;
pub use frames::{OFF_CPU, ON_CPU};
pub use stacks::Stacks;
pub use subject::{Located, Subject, Tag};
