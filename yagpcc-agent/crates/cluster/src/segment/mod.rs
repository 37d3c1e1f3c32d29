//! A segment agent's end of the protocol.
//!
//! The collector's reports go into an [`Outbox`]. A [`Link`] finds the master and talks to it on behalf
//! of the [`SegmentHost`], which holds that outbox.

mod clock;
mod connection;
mod host;
mod link;
mod outbox;
mod shutdown;

pub use connection::MasterAddress;
pub use host::{SegmentHost, into_outbox};
pub use link::{Link, LinkedHost};
pub use outbox::Outbox;
pub use shutdown::Shutdown;
