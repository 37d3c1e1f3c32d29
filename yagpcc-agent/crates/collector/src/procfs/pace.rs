//! Keeps polling within a share of one CPU, by what the polls are measured to cost.
//!
//! A poll's cost grows with the number of busy backends, and differs severalfold between machines. So each poll
//! is paid for with a wait in proportion to its CPU time, and a slower machine polls less often.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use crate::clock::{SECOND, monotonic};

/// Each nanosecond of CPU time is paid for with this many of waiting, which makes 1.25% of a core. The rest of
/// 2% is for the work that a poll causes on other threads, such as writing history.
const WAIT_PER_CPU: u64 = 80;

/// This much waiting may be owed before a poll is held back, so that one dear poll among cheap ones delays
/// nothing.
const CREDIT_NANOS: u64 = 3 * SECOND;

/// No poll is held back for longer than this. Time that a hypervisor steals can pass for a poll's CPU time.
const MAX_DELAY_NANOS: u64 = 60 * SECOND;

/// Says when the next poll may begin. All of a host's polled servers share one.
#[derive(Debug, Default)]
pub struct PollPacer {
    /// The monotonic time at which all polls so far are paid for.
    paid_at: AtomicU64,
}

impl PollPacer {
    /// Counts CPU time that a poll has used, on any thread.
    pub fn charge(&self, cpu: Duration) {
        self.charge_at(monotonic(), cpu.as_nanos().try_into().unwrap_or(u64::MAX));
    }

    /// How long a poll that is due now has to wait.
    pub fn delay(&self) -> Duration {
        Duration::from_nanos(self.ready_at().saturating_sub(monotonic()))
    }

    pub(super) fn charge_at(&self, now: u64, cpu_nanos: u64) {
        let wait = cpu_nanos.saturating_mul(WAIT_PER_CPU);
        let latest = now + CREDIT_NANOS + MAX_DELAY_NANOS;
        let extend = |paid_at: u64| paid_at.max(now).saturating_add(wait).min(latest);
        self.paid_at.update(Ordering::Relaxed, Ordering::Relaxed, extend);
    }

    /// The monotonic time before which no poll should begin.
    pub(super) fn ready_at(&self) -> u64 {
        self.paid_at.load(Ordering::Relaxed).saturating_sub(CREDIT_NANOS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::MILLISECOND;

    const START: u64 = 100 * SECOND;

    /// Returns the times of polls that have these costs, and would like to come once a second.
    fn poll_times(costs: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let pacer = PollPacer::default();
        let mut now = START;
        let mut times = Vec::new();
        for cost in costs {
            now = pacer.ready_at().max(now + SECOND);
            pacer.charge_at(now, cost);
            times.push(now);
        }
        times
    }

    fn intervals(times: &[u64]) -> Vec<u64> {
        times.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    #[test]
    fn cheap_polls_are_not_held_back_even_by_one_dear_one() {
        let costs = [2, 2, 30, 2, 2, 2, 2].map(|millis| millis * MILLISECOND);
        assert_eq!(intervals(&poll_times(costs)), [SECOND; 6]);
    }

    #[test]
    fn dear_polls_use_the_same_share_of_a_core_however_dear_they_are() {
        for pattern in [&[17][..], &[158], &[700], &[1, 1, 300]] {
            let costs: Vec<_> = pattern.repeat(300).into_iter().map(|millis| millis * MILLISECOND).collect();
            let elapsed = poll_times(costs.iter().copied()).pop().unwrap() - START;
            let hundredths_of_a_percent = costs.iter().sum::<u64>() * 10_000 / elapsed;
            assert!((115..130).contains(&hundredths_of_a_percent), "{pattern:?}: {hundredths_of_a_percent}");
        }
    }

    #[test]
    fn the_pace_recovers_within_a_minute_from_any_cost() {
        let times = poll_times([u64::MAX, MILLISECOND, MILLISECOND, MILLISECOND]);
        assert_eq!(intervals(&times), [60 * SECOND, SECOND, SECOND]);
    }
}
