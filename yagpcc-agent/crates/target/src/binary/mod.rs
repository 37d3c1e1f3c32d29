//! A server's executable and libraries: where its functions and variables are, and where the uprobes go.
//!
//! Servers are usually stripped, so what has no symbol is found from the machine code.

mod call_graph;
mod code;
mod functions;
mod interconnect;
mod linkage;
mod mapped;
mod node_tags;
mod object_file;
mod placement;
mod probe_points;
mod probed;
mod statics;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;

pub(crate) use code::second_arguments;
pub use mapped::MappedFiles;
pub use node_tags::constructors;
pub use object_file::{FileId, ObjectFile};
pub use probed::{Address, Binary, BinaryId};
pub use statics::Statics;
