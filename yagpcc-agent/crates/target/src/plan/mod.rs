//! Reads the plans that a process is executing out of its memory, while it runs on.
//!
//! The memory can be anything, and can change between two reads. So every step is bounded, every
//! node must lead back to its executor, and a plan counts only if it reads the same twice.

mod contexts;
mod exec_slices;
mod flows;
mod fold;
mod motion;
mod reader;
mod relations;
mod snapshot;
#[cfg(test)]
mod tests;
mod titles;
mod tree;
mod walk;

pub use reader::{Executing, PlanReader, Reading};
pub use tree::{Instruments, Tree};
