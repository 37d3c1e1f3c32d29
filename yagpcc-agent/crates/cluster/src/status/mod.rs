//! The parts of `yagpcc cluster`'s picture that a master and a segment agent both draw.

mod hosts;
pub mod problems;

pub use hosts::{HostState, HostTable, describe_members, is_reporting};
