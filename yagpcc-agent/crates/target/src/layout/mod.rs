//! Struct offsets and enum values of a server. They are data: `cargo xtask layout` generates the
//! files in `layouts/` from a server's headers.

mod buffers;
mod facts;

pub use buffers::BufferLayout;
pub use facts::{Lacking, Layout, LayoutError, Layouts};
