//! Samples some processes' stacks, on CPU and off, and traces their system calls. None of it is
//! loaded or open except during a capture, and none of it stops a process.

mod capture;
mod findings;
mod frames;
mod kernel;
mod module;
mod off_cpu;
mod on_cpu;
mod pprof;
mod stacks;
mod subject;
mod syscalls;
mod unwind;

pub use capture::{Capture, Locate};
pub use findings::Calls;
pub use frames::{OFF_CPU, ON_CPU};
pub use stacks::Stacks;
pub use subject::{Located, Subject, Tag};
