//! A profile as a job on many hosts.
//!
//! The service hands it to a [driver](driver), which owns its handle and its result. For each attempt the
//! driver makes an [instance](instance), whose coordinator starts, follows and ends the capture on each
//! host, through the master's [board](board) and the host's [station](station).

mod board;
mod driver;
mod instance;
mod job;
mod scope;
mod station;

pub use board::Board;
pub use job::{Job, Jobs};
pub use scope::Target;
pub use station::CaptureWorker;
