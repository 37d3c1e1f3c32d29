//! Finding servers, their symbols and their struct layouts.

mod binary;
mod buffers;
mod inspect;
mod layout;
mod memory;
mod postmaster;
mod statics;
mod status;

pub use binary::{Binary, BinaryId};
pub use buffers::BufferLayout;
pub use inspect::{InspectError, Inspector, Target};
pub use layout::{LayoutError, Layouts};
pub use memory::{ProcessMemory, c_string};
pub use postmaster::{Postmaster, Search, works_in};
pub use status::StatusEntry;
