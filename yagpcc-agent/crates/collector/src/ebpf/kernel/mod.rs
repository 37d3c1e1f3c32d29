//! What the programs need to know about the running kernel, from its BTF.

mod btf;
mod layout;
mod types;

pub use layout::Kernel;
