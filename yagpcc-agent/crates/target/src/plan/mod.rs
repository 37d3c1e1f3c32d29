//! Reads the plans that a process is executing out of its memory, while it runs on.
//!
//! `reader` finds and walks them, `describe` adds their conditions and keys, and `live` follows their nodes.
//!
//! The memory can be anything, and can change between two reads. So every step is bounded, every
//! node must lead back to its executor, and a plan counts only if it reads the same twice.

mod contexts;
mod describe;
mod exec_slices;
mod flows;
mod fold;
mod live;
mod motion;
mod reader;
mod relations;
mod snapshot;
#[cfg(test)]
mod tests;
mod titles;
mod walk;

pub use live::{
    CopyWatch, Instruments, NodeSampler, PlanWatch, Runner, SamplingPace, StackModules, UsedBefore,
};
pub use reader::{Executing, ExecutorAddresses, PlanReader, Reading};
