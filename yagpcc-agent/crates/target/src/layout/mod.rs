//! Struct offsets and enum values of a server. They are data, which the crate `yagpcc-headers` makes from a
//! server's headers.

mod buffers;
mod build;
mod catalogue;
mod counters;
mod facts;
mod wal;

pub use buffers::BufferLayout;
pub use build::Build;
pub use catalogue::Layouts;
pub use counters::ServerCounters;
pub use facts::{Lacking, Layout, LayoutError};
pub use wal::WalLayout;
