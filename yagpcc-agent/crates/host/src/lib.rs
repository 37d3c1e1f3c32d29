//! Reads this host's resources, and its servers' processes, from `/proc`.
//!
//! [`LocalHost`] is the way in. It reads the `resources` every few seconds on a thread of its own, and the
//! `processes` only when it is asked to. While sessions wait for a CPU or the disk, it also reads the `outsiders`.

mod local_host;
mod outsider_watch;
mod outsiders;
mod proc_files;
mod processes;
mod resources;
mod title;

pub use local_host::{LocalHost, ReadError};
pub use outsider_watch::OutsiderWatch;
pub use processes::ProcessScope;
pub use resources::host_stat;
