//! The `detail` and `lean` levels: statements from the eBPF programs' records.
//!
//! A record goes from the ring (`source`) through `processes`, which finds its process's tracker, and
//! `decode`, which makes an event of it. Between records, `sampling` has running statements read from outside
//! (`round`). `control` and `governor` choose the probes that fit the overhead budget, and `probes` attaches
//! them.

mod adopt;
mod control;
mod decode;
mod error;
mod firings;
mod format;
mod governor;
mod hooks;
mod kernel;
mod load;
mod locate;
mod outside;
mod plans;
#[cfg(test)]
mod portability;
mod probed;
mod probes;
mod processes;
mod round;
mod sampling;
mod source;
mod table;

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
