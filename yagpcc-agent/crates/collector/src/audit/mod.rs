//! The agent's check on itself. Each server's figures are held against sources that do not depend on the
//! probes, so that a fault which loses work is reported whatever its cause.
//!
//! This half covers the way from a process to a report. The store checks the rest of it.

mod cpu;
mod probes;
mod rounds;

pub use rounds::Audit;
