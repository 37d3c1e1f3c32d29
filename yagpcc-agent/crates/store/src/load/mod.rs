//! Takes a sample of what every active session is doing, for history's record of the load.
//!
//! The server's last poll says which sessions are active and in which wait events, short statements included. The
//! statements' own counters say how much of the rest was a wait for a CPU, and what the segments were doing.
//!
//! - `find` copies what it needs of the active sessions out of the store;
//! - `shares` turns counters into shares of a process's time;
//! - `sampler` makes a moment of both, with the store unlocked.

mod find;
mod sampler;
mod shares;
#[cfg(test)]
mod tests;

pub use sampler::LoadSampler;
