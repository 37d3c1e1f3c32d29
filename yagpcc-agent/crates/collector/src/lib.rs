//! Turns what the kernel and the servers know into reports for the store, on a thread of its own.
//!
//! [`Collector`] starts that thread, and a [`CollectorHandle`] reaches it from any other. On it, `event_loop`
//! drives three implementations of [`Source`]:
//!
//! - `ebpf` reads the probes' records, at the levels `detail`, `lean` and `sampled`;
//! - `procfs` polls whatever no probe follows;
//! - a [`PushSource`] from the caller receives what a server's extension sends.
//!
//! `servers` finds the host's servers and decides which source follows each. `audit` checks the reports
//! against the kernel's own counts. `state` keeps what must survive a restart.

mod audit;
mod clock;
mod collector;
mod commands;
pub mod ebpf;
mod ebpf_state;
mod event_loop;
mod handle;
mod observer;
mod outages;
mod overhead;
mod procfs;
mod servers;
mod settings;
mod source;
mod state;
mod watched;

pub use collector::Collector;
pub use event_loop::StartError;
pub use handle::CollectorHandle;
pub use observer::RecordObserver;
pub use procfs::{
    PollPacer,
    spill::{SpillFiles, SpillOwner},
};
pub use settings::{Bounds, CollectorSettings, RequestedLevel};
pub use source::{PushSource, Source, SourceContext, Waker};
pub use state::transient_reporter;
