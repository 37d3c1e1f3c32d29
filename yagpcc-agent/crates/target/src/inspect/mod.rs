//! Works out where a running server keeps everything, and checks that against its live memory.
//!
//! An optional feature that fails its check is turned off and reported as a `Limitation`; the rest
//! goes on working.

mod choice;
mod epoch;
mod greenplum;
mod inspector;
mod labels;
mod loaded;
mod target;

pub use epoch::EpochReader;
pub use inspector::{InspectError, Inspector};
pub use target::Target;
