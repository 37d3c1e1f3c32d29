//! What the command line and the web console share in showing the API's messages to people.
//!
//! Nothing here prints or escapes: a client turns the [`Cell`]s and strings into a table, CSV or HTML, and
//! escapes them for that medium.

pub mod blocking_tree;
pub mod breakdown;
mod cell;
pub mod coverage;
pub mod hosts;
pub mod listings;
pub mod local_time;
mod mark;
mod marked_metrics;
mod marked_sums;
pub mod plans;
pub mod profile;
pub mod rules;
pub mod statement;
pub mod text;
mod tone;
pub mod units;
pub mod waits;

pub use cell::Cell;
pub use mark::{Mark, legend};
pub use marked_metrics::MarkedMetrics;
pub use marked_sums::{MarkedChange, MarkedSums, record_calls};
pub use tone::Tone;
