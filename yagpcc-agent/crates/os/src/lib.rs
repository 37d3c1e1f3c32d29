//! What the agent needs of the operating system in more than one crate.

pub mod files;
pub mod heap;
pub mod state_directory;
