//! Putting the agent together from its flags and its file: for good by `serve`, and for a trial by `doctor`.

pub mod config;
pub mod doctor;
pub mod logging;
mod self_test;
pub mod serve;
pub mod signals;
