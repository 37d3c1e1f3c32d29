//! Counters for the shapes that have lately used the most CPU time, for Prometheus.
//!
//! - `subscriber` turns what the store publishes into amounts by shape, each counted once;
//! - `table` sums those in bounded memory, and chooses the shapes that have series of their own.

mod subscriber;
mod table;
#[cfg(test)]
mod tests;

pub use subscriber::ShapeCounters;
pub use table::{ShapeCost, ShapeSeries};
