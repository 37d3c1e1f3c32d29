//! Conversion between the monotonic clock, which stamps events, and the wall clock, which dates reports.

use yagpcc_model::Timestamp;

/// The offset between the two clocks, as the collector last measured it.
///
/// Durations never pass through it, so a step of the wall clock does not change them.
#[derive(Clone, Copy, Debug)]
pub struct WallClock {
    /// The wall time at which the monotonic clock read zero.
    pub origin: Timestamp,
}

impl WallClock {
    pub const fn wall(self, monotonic: u64) -> Timestamp {
        self.origin.plus_nanos(monotonic)
    }

    pub fn monotonic(self, wall: Timestamp) -> u64 {
        wall.nanos_since(self.origin)
    }
}
