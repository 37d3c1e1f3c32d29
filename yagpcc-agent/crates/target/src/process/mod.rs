//! Reads one of a server's processes while it runs: its memory, its title and what it waits for.

mod dynahash;
mod interconnects;
mod memory;
mod prepared;
mod scheduling;
mod status;
mod title;
mod waiting;

pub use interconnects::open_interconnects;
pub use memory::{ProcessMemory, c_string};
pub use prepared::PreparedStatements;
pub use scheduling::{Asleep, Schedule};
pub use status::StatusEntry;
pub use title::Title;
pub use waiting::{WaitEvents, wait_of};
