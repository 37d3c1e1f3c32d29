//! Finding servers, their symbols and their struct layouts.

mod admission;
mod binary;
mod buffers;
mod data_directory;
mod first_owners;
mod greenplum;
mod inspect;
mod interconnects;
mod layout;
mod memory;
pub mod plan;
mod postmaster;
pub mod profile;
mod segment;
mod statics;
mod status;
mod title;
mod waiting;

pub use admission::Admission;
pub use binary::{Binary, BinaryId};
pub use buffers::BufferLayout;
pub use data_directory::DataDirectory;
pub use inspect::{InspectError, Inspector, Target, epoch_behind};
pub use interconnects::open_interconnects;
pub use layout::{Layout, LayoutError, Layouts};
pub use memory::{ProcessMemory, c_string};
pub use postmaster::{Postmaster, Search, Stranger, owner_of, works_in};
pub use status::StatusEntry;
pub use title::Title;
pub use waiting::{Asleep, Schedule, WaitEvents, wait_of};
