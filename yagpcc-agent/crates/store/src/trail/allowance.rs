//! A limit on how often something may happen, which allows a burst.

use yagpcc_model::Timestamp;

/// A steady rate, and how far ahead of it events may get.
#[derive(Clone, Copy)]
pub struct Rate {
    pub every_millis: u64,
    pub burst: u64,
    /// How many refused events count all the same. With any, nothing is allowed for as long as the rate is passed.
    pub penalty: u64,
}

/// Holds the time at which the events so far would have been due at the steady rate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Allowance(Timestamp);

impl Allowance {
    /// Counts an event, and returns whether it is within the rate.
    #[inline]
    pub fn take(&mut self, rate: Rate, now: Timestamp) -> bool {
        let interval = rate.every_millis * 1_000_000;
        let due = self.0.max(now).plus_nanos(interval);
        let is_allowed = due <= now.plus_nanos(rate.burst * interval);
        let latest = now.plus_nanos((rate.burst + rate.penalty) * interval);
        // The limit also holds after a step back of the clock.
        self.0 = if is_allowed || rate.penalty > 0 { due } else { self.0 }.min(latest);
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_penalty_refuses_all_of_a_flood_until_it_pauses() {
        let allowed = |penalty: u64| {
            let rate = Rate { every_millis: 1000, burst: 5, penalty };
            let mut allowance = Allowance::default();
            let tenths = (0..100).chain([200]);
            tenths.filter(|tenth| allowance.take(rate, Timestamp(tenth * 100_000_000))).collect::<Vec<_>>()
        };
        assert_eq!(allowed(3), [0, 1, 2, 3, 4, 200]);
        assert_eq!(allowed(0)[5..8], [10, 20, 30]);
    }
}
