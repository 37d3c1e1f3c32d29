//! A server's executable: where its functions and variables are, and where the uprobes go.
//!
//! Servers are usually stripped, so what has no symbol is found from the machine code.

mod code;
mod executable;
mod placement;
mod probe_points;
mod probed;
mod statics;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;

pub use probed::{Binary, BinaryId};
pub use statics::Statics;
