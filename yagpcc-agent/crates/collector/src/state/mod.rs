//! The files in the state directory by which statements keep their keys over a restart of the agent.

mod ccnts;
mod checkpoints;
mod reporter;

pub use reporter::{open_reporter, transient_reporter};
