//! Copies a process's stack without stopping it, and unwinds the copy. Profiles and live plans both build on it.

mod compiled;
mod copy;
mod module;
mod on_cpu;
mod registers;
mod unwind;

pub use copy::{SleepingStack, StackCopy};
pub use on_cpu::{OnCpuSampler, SamplerOptions};
pub use registers::{Holding, UnwoundFrame};
pub use unwind::{AddressSpace, Backtrace, UnwindCache};
