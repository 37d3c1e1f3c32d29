//! The CPU time that plans may take, as a share of the overhead budget.

use crate::clock::{MILLISECOND, SECOND};

/// Plans take at most this share of the budget, over any few minutes.
const SHARE_OF_BUDGET: f64 = 0.3;
/// Readings are spaced so as to use this much of that share, which leaves room for statements that are new.
const PLANNED_SHARE: f64 = 0.7;
/// However many CPUs there are, plans take no more than this share of one, so that a round has room for all that are due.
const MAX_CPUS: f64 = 0.03;
/// The same for one process's plans.
const MAX_CPUS_PER_PROCESS: f64 = 0.004;
/// The allowance that is saved up while little is read.
const MAX_SAVED_NANOS: f64 = 300.0 * MILLISECOND as f64;
/// A round starts no further reading after this much of it, and whoever is left waits for the next.
const MAX_NANOS_PER_ROUND: u64 = 25 * MILLISECOND;
/// Once half of what was saved is gone, a plan is first read only when its statement has run this long.
const MIN_AGE_WHEN_SHORT: u64 = 10 * SECOND;

pub struct Allowance {
    /// How many CPUs plans may keep busy.
    cpus: f64,
    saved_nanos: f64,
    /// The monotonic time up to which the allowance has been saved.
    saved_until: u64,
    pub spent_in_round: u64,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { cpus: MAX_CPUS_PER_PROCESS, saved_nanos: MAX_SAVED_NANOS, saved_until: 0, spent_in_round: 0 }
    }
}

impl Allowance {
    /// Begins a round at the monotonic time `now`, for an agent that may keep `budget_cpus` busy.
    pub fn begin_round(&mut self, now: u64, budget_cpus: f64) {
        self.cpus = (SHARE_OF_BUDGET * budget_cpus).clamp(f64::EPSILON, MAX_CPUS);
        let earned = self.cpus * now.saturating_sub(std::mem::replace(&mut self.saved_until, now)) as f64;
        self.saved_nanos = (self.saved_nanos + earned).min(MAX_SAVED_NANOS);
        self.spent_in_round = 0;
    }

    pub fn has_any(&self) -> bool {
        self.saved_nanos > 0.0 && self.spent_in_round < MAX_NANOS_PER_ROUND
    }

    /// Whether a statement that has run for `age` nanoseconds may have its plan read for the first time. A stream of
    /// brief statements must not keep a long one from that.
    pub fn admits(&self, age: u64) -> bool {
        self.has_any() && (age >= MIN_AGE_WHEN_SHORT || self.saved_nanos > MAX_SAVED_NANOS / 2.0)
    }

    pub fn spend(&mut self, nanos: u64) {
        self.saved_nanos -= nanos as f64;
        self.spent_in_round += nanos;
    }

    /// How long to wait before repeating a reading that took `nanos`, when that many processes are being read.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
    pub fn pause_after(&self, nanos: u64, processes: usize) -> u64 {
        let cpus = (PLANNED_SHARE * self.cpus / processes.max(1) as f64).min(MAX_CPUS_PER_PROCESS);
        (nanos as f64 / cpus) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn however_many_want_to_be_read_they_get_their_share_of_the_budget_and_long_ones_first() {
        const BUDGET_CPUS: f64 = 0.02;
        let mut allowance = Allowance::default();
        let (mut brief, mut long) = (0, 0);
        for round in 0..3000 {
            allowance.begin_round(round * 200 * MILLISECOND, BUDGET_CPUS);
            while allowance.admits(SECOND) {
                allowance.spend(MILLISECOND);
                brief += 1;
            }
            if round % 10 == 0 && allowance.admits(60 * SECOND) {
                allowance.spend(MILLISECOND);
                long += 1;
            }
        }
        let share = f64::from(brief + long) / 1000.0 / 600.0 / BUDGET_CPUS;
        assert!(long >= 298 && (0.29..0.32).contains(&share), "{long} {share}");
    }
}
