//! Measures how far this host's clock is from the master's.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use yagpcc_model::Timestamp;

/// How many readings are kept: few enough that the two clocks do not drift apart within them.
const MAX_READINGS: usize = 8;

/// If two readings disagree by this much more than their round trips, the master's clock was stepped.
const STEP_NANOS: u64 = 20_000_000;

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// The master's time, as one of its answers gave it.
#[derive(Clone, Copy, Debug)]
struct ClockReading {
    /// The moment halfway through the round trip, when the master is taken to have read its clock.
    at: Instant,
    master_time: Timestamp,
    round_trip_nanos: u64,
}

impl ClockReading {
    /// Returns what the master's clock shows at a later moment, going by this reading.
    fn project(&self, later: Instant) -> Timestamp {
        self.master_time.plus_nanos(nanos(later.saturating_duration_since(self.at)))
    }

    fn agrees_with(&self, newer: &Self) -> bool {
        let difference = self.project(newer.at).0.abs_diff(newer.master_time.0);
        difference <= self.round_trip_nanos + newer.round_trip_nanos + STEP_NANOS
    }
}

/// An estimate of the master's clock. It is tied to the monotonic clock, so a step of this host's
/// wall clock is made up for at once.
#[derive(Debug, Default)]
pub struct MasterClock(VecDeque<ClockReading>);

impl MasterClock {
    /// Adds a reading, and drops those from before a step of the master's clock.
    pub fn observe(&mut self, asked: Instant, answered: Instant, master_time: Timestamp) {
        let round_trip = answered - asked;
        let reading =
            ClockReading { at: asked + round_trip / 2, master_time, round_trip_nanos: nanos(round_trip) };
        self.0.retain(|older| older.agrees_with(&reading));
        if self.0.len() == MAX_READINGS {
            self.0.pop_front();
        }
        self.0.push_back(reading);
    }

    /// Returns the nanoseconds to add to `wall_time`, this host's time at `now`, to get the master's.
    pub fn offset(&self, now: Instant, wall_time: Timestamp) -> i64 {
        // The quickest round trip leaves the least room for error.
        let best = self.0.iter().min_by_key(|reading| reading.round_trip_nanos);
        best.map_or(0, |reading| reading.project(now).0.saturating_sub(wall_time.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_answer_does_not_move_the_offset_and_a_step_of_the_master_does() {
        let mut clock = MasterClock::default();
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let wall = |millis: i64| Timestamp(millis * 1_000_000);
        clock.observe(at(0), at(2), wall(300_001));
        clock.observe(at(1000), at(1800), wall(301_001));
        assert_eq!(clock.offset(at(2000), wall(2000)), wall(300_000).0);
        clock.observe(at(3000), at(3004), wall(63_002));
        assert_eq!(clock.offset(at(4000), wall(4000)), wall(60_000).0);
    }
}
