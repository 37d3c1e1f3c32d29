//! Messages from `yagp_hooks_collector` and `gp_stats_collector`, the extensions that upstream's agent
//! depends on.
//!
//! At the `extension` level they are the only source. At any other they only annotate the statements
//! that it reports, so nothing is counted twice.
//!
//! A message comes from `socket` or from gRPC into the `inbox`, and `source` takes it from there on the
//! collector's thread.

mod frames;
mod inbox;
mod json_plan;
mod message;
mod sessions;
mod slices;
mod socket;
mod source;
mod statement;

pub use inbox::{Inbox, OfferError};
pub use socket::listen;
pub use source::ExtensionSource;
