//! Finds servers through `/proc`.
//!
//! Any local user can pose as a postmaster. So a process's owner must be admitted before any of its
//! files is opened, and nothing that is read is followed anywhere with the agent's privileges.

mod admission;
mod data_directory;
mod epochs;
mod first_owners;
mod postmaster;
mod proc;
mod search;
mod segment;
mod shared_memory;

pub use admission::Admission;
pub use data_directory::DataDirectory;
pub use epochs::Epochs;
pub use postmaster::Postmaster;
pub use proc::{owner_of, works_in};
pub use search::{Search, UntrustedProcess};
