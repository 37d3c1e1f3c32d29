//! Follows one client's backend: which statement it is in, and what it has used so far.
//!
//! `phase` has the states and their transition table, and `tracker` the type with what all its parts share.
//! Each other file adds the methods for one kind of input.

mod batched;
mod detail;
mod events;
mod greenplum;
mod handover;
mod labels;
mod lean;
mod losses;
mod outside;
mod phase;
mod resume;
mod sampled;
mod scanned;
mod singles;
mod ticks;
mod tracker;
mod usual_pipeline;
mod windowed;

pub use outside::SlowStatement;
pub use scanned::Sighting;
pub use singles::SINGLE_AFTER_NANOS;
pub use tracker::{BackendTracker, FirstSeen, NewBackend};
