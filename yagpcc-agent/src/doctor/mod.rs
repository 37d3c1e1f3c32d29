//! `yagpcc doctor`: what works on this host, what does not, and what to do about it.
//!
//! `self_test` attaches the probes and runs statements, `capture` says what came of that, and
//! `running_agent` asks an agent that is already running. They all write to one `checklist`.

mod capture;
mod checklist;
mod command;
mod running_agent;
mod self_test;

pub use command::run;
