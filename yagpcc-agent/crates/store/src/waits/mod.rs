//! Follows each wait for a lock or in a queue from poll to poll, and publishes those that last a second.
//!
//! `explain` completes a poll's waits with what only the store knows, for which `locking` searches the blockers'
//! statements. `tracker` keeps an `open` record of each wait until it has ended.

mod explain;
mod locking;
mod open;
mod tracker;

pub use explain::explain;
pub use tracker::WaitTracker;
