//! Struct offsets and enum values of a server. They are data: `cargo xtask layout` generates the
//! files in `layouts/` from a server's headers.

mod buffers;
mod counters;
mod facts;
mod wal;

pub use buffers::BufferLayout;
pub use counters::ServerCounters;
pub use facts::{Lacking, Layout, LayoutError, Layouts};
pub use wal::WalLayout;
