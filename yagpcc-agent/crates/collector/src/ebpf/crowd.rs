//! How often each running process is read when there are many.

use crate::clock::MILLISECOND;

/// With more running processes than this, not all are read in each round.
const MANY_RUNNING: usize = 32;
const MIN_INTERVAL_NANOS: u64 = 600 * MILLISECOND;
/// However dear the readings are, figures must not go stale.
const MAX_INTERVAL_NANOS: u64 = 2400 * MILLISECOND;
/// The rounds may take this share of the budget. Plans have a share of their own.
const SHARE_OF_BUDGET: f64 = 0.3;
/// The weight that is left to earlier rounds after each new one.
const DECAY: f64 = 0.95;
/// A statement's figures are no older than its age over this, unless that is under the least interval.
const AGE_PER_INTERVAL: u64 = 4;

/// What the recent rounds have cost.
#[derive(Clone, Copy, Debug, Default)]
pub struct CrowdPace {
    nanos: f64,
    readings: f64,
}

impl CrowdPace {
    /// Notes a round that took `nanos` of CPU time, and read that many processes.
    pub fn on_round(&mut self, nanos: u64, readings: usize) {
        self.nanos = self.nanos * DECAY + nanos as f64;
        self.readings = self.readings * DECAY + readings as f64;
    }

    /// The nanoseconds between two readings of each of the `running` processes, or 0 if each round reads all.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
    pub fn interval(&self, running: usize, budget_cpus: f64) -> u64 {
        if running <= MANY_RUNNING {
            return 0;
        }
        let for_all = self.nanos / self.readings.max(1.0) * running as f64;
        ((for_all / (SHARE_OF_BUDGET * budget_cpus)) as u64).clamp(MIN_INTERVAL_NANOS, MAX_INTERVAL_NANOS)
    }
}

/// Shortens an interval for a statement that has run for only `age` nanoseconds.
pub fn interval_at_age(interval: u64, age: u64) -> u64 {
    interval.min((age / AGE_PER_INTERVAL).max(MIN_INTERVAL_NANOS))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::SECOND;

    #[test]
    fn a_crowd_is_read_as_often_as_the_budget_allows_and_a_young_statement_sooner() {
        let mut pace = CrowdPace::default();
        for _ in 0..50 {
            pace.on_round(3 * MILLISECOND, 25);
        }
        let milliseconds =
            |running, budget_cpus| (pace.interval(running, budget_cpus) + MILLISECOND / 2) / MILLISECOND;
        assert_eq!([32, 100, 1000].map(|running| milliseconds(running, 0.02)), [0, 2000, 2400]);
        assert_eq!(milliseconds(100, 0.32), 600);
        let at_ages = [1, 4, 60].map(|age| interval_at_age(2 * SECOND, age * SECOND) / MILLISECOND);
        assert_eq!(at_ages, [600, 1000, 2000]);
    }
}
