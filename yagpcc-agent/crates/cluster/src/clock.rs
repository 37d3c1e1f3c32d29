//! How far this host's clock is from the master's.

use std::{collections::VecDeque, time::Instant};

use yagpcc_model::Timestamp;

/// Few enough that the two clocks do not drift apart within them.
const READINGS: usize = 8;
/// Two readings that disagree by this much more than their round trips have a step between them.
const STEP_NANOS: u64 = 20_000_000;

#[derive(Clone, Copy, Debug)]
struct Reading {
    /// Halfway through the round trip.
    at: Instant,
    master: Timestamp,
    round_trip_nanos: u64,
}

impl Reading {
    fn project(&self, to: Instant) -> Timestamp {
        self.master
            .plus_nanos(to.saturating_duration_since(self.at).as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

/// It is tied to the monotonic clock, so a step of our own is made up for at once.
#[derive(Debug, Default)]
pub struct MasterClock(VecDeque<Reading>);

impl MasterClock {
    pub fn observe(&mut self, asked: Instant, answered: Instant, master: Timestamp) {
        let round_trip = answered - asked;
        let new = Reading {
            at: asked + round_trip / 2,
            master,
            round_trip_nanos: round_trip.as_nanos().try_into().unwrap_or(u64::MAX),
        };
        self.0.retain(|old| {
            old.project(new.at).0.abs_diff(master.0)
                <= old.round_trip_nanos + new.round_trip_nanos + STEP_NANOS
        });
        if self.0.len() == READINGS {
            self.0.pop_front();
        }
        self.0.push_back(new);
    }

    /// Nanoseconds to add to `ours`, which is our wall clock at `now`. The quickest round trip leaves
    /// the least room for error.
    pub fn offset(&self, now: Instant, ours: Timestamp) -> i64 {
        self.0
            .iter()
            .min_by_key(|reading| reading.round_trip_nanos)
            .map_or(0, |best| best.project(now).0.saturating_sub(ours.0))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_slow_answer_does_not_move_the_offset_and_a_step_of_the_master_does() {
        let (mut clock, start) = (MasterClock::default(), Instant::now());
        let (at, wall) =
            (|millis| start + Duration::from_millis(millis), |millis: i64| Timestamp(millis * 1_000_000));
        clock.observe(at(0), at(2), wall(300_001));
        clock.observe(at(1000), at(1800), wall(301_001));
        assert_eq!(clock.offset(at(2000), wall(2000)), wall(300_000).0);
        clock.observe(at(3000), at(3004), wall(63_002));
        assert_eq!(clock.offset(at(4000), wall(4000)), wall(60_000).0);
    }
}
