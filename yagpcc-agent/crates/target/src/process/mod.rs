//! Reads one of a server's processes while it runs: its memory, its title and what it waits for.

mod dynahash;
mod interconnects;
mod memory;
mod prepared;
mod scheduling;
mod status;
mod title;
mod wait_event;
mod waiting;

pub use dynahash::{Bucket, CONTEXT_OFFSET, KeyKind, TableShape, lookup3};
pub use interconnects::open_interconnects;
pub use memory::{Fill, ProcessMemory, c_string};
pub use prepared::PreparedStatements;
pub use scheduling::{Asleep, Schedule};
pub use status::StatusEntry;
pub use title::Title;
pub use wait_event::{WaitEvents, wait_named};
pub use waiting::wait_of;
