//! The levels `detail`, `lean` and `sampled`: statements from the eBPF programs' records.
//!
//! A record goes from the ring (`source`) through `processes`, which finds its process's tracker, and
//! `decode`, which makes an event of it. Between records, `sampling` has running statements read from outside
//! (`round`), or repeats the samples of those that have not run (`dormant`).
//!
//! `meter` adds up what capture costs, `control` and `governor` choose the probes that fit the overhead budget,
//! and `probes` attaches them. `sampled` runs the cheapest level, by the schedule in `windows`. `slow` chooses the
//! statements that `focus` gives uprobes of their own.

mod adopt;
mod control;
mod costs;
mod crowd;
mod decode;
mod dormant;
mod error;
mod firings;
mod focus;
mod format;
mod governor;
mod hooks;
mod kernel;
mod load;
mod locate;
mod meter;
mod outside;
mod own_uprobe;
mod plans;
#[cfg(test)]
mod portability;
mod probed;
mod probes;
mod processes;
mod round;
mod sampled;
mod sampling;
mod scan;
mod slow;
mod source;
mod storms;
mod table;
mod waiting;
mod windows;

pub(crate) use control::{SET_BY_HAND, level_of};
pub use error::EbpfError;
pub(crate) use firings::ProbeFirings;
pub use format::RecordFormat;
pub(crate) use hooks::{hook_of, probed_functions};
pub use kernel::Kernel;
pub use load::KernelFeatures;
pub use probes::read_stolen_time;
pub use processes::TrackedProcesses;
pub(crate) use sampling::SampleTiming;
pub(crate) use source::{EbpfSettings, EbpfSource};
