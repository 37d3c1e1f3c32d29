//! Finds the servers on this host, and reads them from outside.
//!
//! | Module | Job |
//! |---|---|
//! | `discovery` | Finds postmasters, and decides whose are watched |
//! | [`product`] | How the products and their versions behave differently |
//! | `layout` | Struct offsets and enum values for each product and version |
//! | `binary` | The symbols, `static` variables and probe sites of a server's executable and libraries |
//! | `process` | Reads one process's memory, title, waits and prepared statements |
//! | `inspect` | Combines those five into a [`Target`] that the probes can follow |
//! | `stack` | Copies and unwinds a process's stack |
//! | [`plan`] | Reads the plans that a process is executing, and follows their nodes |
//! | [`profile`] | Samples stacks and counts system calls |
//!
//! Nothing here stops a server or writes to it. Whatever is read from one is untrusted, so every
//! read is bounded and may fail.

mod binary;
mod discovery;
mod inspect;
mod layout;
pub mod plan;
mod process;
pub mod product;
pub mod profile;
mod stack;

pub use binary::{Binary, BinaryId, FileId, ObjectFile};
pub use discovery::{
    Admission, DataDirectory, Epochs, Postmaster, Search, UntrustedProcess, owner_of, works_in,
};
pub use inspect::{EpochReader, InspectError, Inspector, Target};
pub use layout::{BufferLayout, Layout, LayoutError, Layouts, ServerCounters};
pub use process::{
    PreparedStatements, ProcessMemory, Schedule, StatusEntry, Title, WaitEvents, c_string,
    open_interconnects, wait_named, wait_of,
};
