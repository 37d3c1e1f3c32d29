//! The `procfs` level: sessions and statements from `pg_stat_activity`, figures from `/proc`.
//!
//! It follows every process that no probe does, so beside eBPF it still covers the background ones. The eBPF
//! source reads running statements with `counters`, `programs` and `spill` too.

pub mod counters;
mod executors;
mod files;
mod inspection;
mod labels;
mod pace;
pub mod programs;
mod session;
mod sessions;
mod source;
pub mod spill;
mod statement;
mod texts;
pub mod titles;
mod usage;

pub use pace::PollPacer;
pub use source::{PollScope, ProcfsSource};
