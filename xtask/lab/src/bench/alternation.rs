//! Works out what a load loses to a monitor, from short windows with and without it.
//!
//! A machine's speed drifts by more than a monitor costs, so each monitored window is compared with the
//! unmonitored ones on its two sides. A monitor's cost may come in lumps, which a median of windows would leave
//! out. So windows are added up in blocks that are long enough to hold the lumps, and only whole blocks are
//! dropped as outliers.

use std::{
    hash::{BuildHasher, RandomState},
    ops::Range,
    thread::sleep,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use super::statistics::Estimate;

/// The monitored time in one block, in microseconds.
const BLOCK_MICROS: u64 = 1_000_000;
/// A short run has shorter blocks, so that there are this many.
const MIN_BLOCKS: usize = 4;

/// A span of time in microseconds since 1970, as pgbench logs them.
pub type Span = Range<u64>;

pub fn now() -> u64 {
    let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_secs() * 1_000_000 + u64::from(since.subsec_micros())
}

/// Lets that much time pass, and returns its span.
pub fn window(length: Duration) -> Span {
    let start = now();
    sleep(length);
    start..now()
}

pub fn seconds(span: &Span) -> f64 {
    (span.end - span.start) as f64 / 1e6
}

/// The items in a random order, so that no monitor always follows the same one or keeps step with a timer.
pub fn shuffled<T: Copy>(items: &[T]) -> Vec<T> {
    let random = RandomState::new();
    let mut order: Vec<_> = (0..items.len()).collect();
    order.sort_by_key(|&index| random.hash_one(index));
    order.into_iter().map(|index| items[index]).collect()
}

/// A monitored window, and the unmonitored ones on its two sides.
pub struct Turn {
    pub before: Span,
    pub during: Span,
    pub after: Span,
}

/// When each of a load's transactions ended.
pub struct Timeline(Vec<u64>);

impl Timeline {
    pub fn new(mut ends: Vec<u64>) -> Self {
        ends.sort_unstable();
        Self(ends)
    }

    pub const fn total(&self) -> u64 {
        self.0.len() as u64
    }

    /// The transactions that ended in the span.
    pub fn count(&self, span: &Span) -> u64 {
        let ended_before = |time| self.0.partition_point(|&end| end < time);
        (ended_before(span.end) - ended_before(span.start)) as u64
    }

    /// Transactions per second on the two sides of a turn.
    pub fn unmonitored_rate(&self, turn: &Turn) -> f64 {
        let rate = |span| self.count(span) as f64 / seconds(span);
        rate(&turn.before).midpoint(rate(&turn.after))
    }

    /// The share of the throughput that is lost in these turns, which are one monitor's and in order.
    pub fn loss(&self, turns: &[Turn]) -> Estimate {
        let micros: u64 = turns.iter().map(|turn| turn.during.end - turn.during.start).sum();
        let blocks =
            usize::try_from(micros / BLOCK_MICROS).unwrap_or(usize::MAX).max(MIN_BLOCKS).min(turns.len());
        let loss_in = |block: usize| {
            let turns = &turns[block * turns.len() / blocks..(block + 1) * turns.len() / blocks];
            let done: u64 = turns.iter().map(|turn| self.count(&turn.during)).sum();
            let expected: f64 =
                turns.iter().map(|turn| self.unmonitored_rate(turn) * seconds(&turn.during)).sum();
            1.0 - done as f64 / expected
        };
        Estimate::trimmed_mean(&(0..blocks).map(loss_in).collect::<Vec<_>>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: u64 = 100_000;

    /// The loss in 200 turns, where `count` gives the transactions in each window. The odd ones are monitored.
    fn loss(count: impl Fn(u64) -> u64) -> f64 {
        let span = |index: u64| index * WINDOW..(index + 1) * WINDOW;
        let ends = (0..=400).flat_map(|index| (0..count(index)).map(move |offset| index * WINDOW + offset));
        let turns = (1..400).step_by(2).map(|at| Turn {
            before: span(at - 1),
            during: span(at),
            after: span(at + 1),
        });
        Timeline::new(ends.collect()).loss(&turns.collect::<Vec<_>>()).mean
    }

    #[test]
    fn drift_is_no_loss() {
        assert!(loss(|index| 1000 - index).abs() < 1e-9);
    }

    #[test]
    fn a_cost_in_one_window_of_twenty_is_counted_whole() {
        let found = loss(|index| if index % 40 == 1 { 800 } else { 1000 });
        assert!((found - 0.01).abs() < 1e-9, "{found}");
    }

    #[test]
    fn a_stall_of_the_machine_is_left_out() {
        let found = loss(|index| if index == 51 { 0 } else { 1000 - index % 2 * 20 });
        assert!((found - 0.02).abs() < 1e-9, "{found}");
    }
}
