//! `yagpcc serve`: puts the agent's parts together, and runs them until it is asked to stop.
//!
//! [`run`] has the four steps: configure, build, run, shut down. `build` has the order in which the parts
//! start, and `agent` runs and stops them. Each other file is the wiring of one area.

mod agent;
mod api;
mod archive;
mod build;
mod catalog;
mod cluster;
mod collector;
mod command;
mod console;
mod lock;
mod otlp;
mod rules;
mod upstream;

pub use command::run;
