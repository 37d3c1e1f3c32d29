//! Summary statistics of elapsed times.

use std::ops::RangeInclusive;

/// Count, extremes, mean and spread of elapsed times, in nanoseconds.
///
/// A time of 0 is one that was not measured. It counts as a call, and has no part in the extremes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    pub calls: u64,
    pub min: u64,
    pub max: u64,
    pub total: u64,
    /// Welford's running sum of squared distances from the mean. A plain sum of squares would
    /// cancel catastrophically for times that are long and alike.
    spread: f64,
}

impl Timing {
    /// Rebuilds the statistics from what history stores of them.
    pub fn restore(calls: u64, total: u64, extremes: RangeInclusive<u64>, standard_deviation: f64) -> Self {
        let (min, max) = extremes.into_inner();
        Self { calls, min, max, total, spread: standard_deviation.powi(2) * calls as f64 }
    }

    pub fn add(&mut self, nanos: u64) {
        let mean_before = self.mean();
        self.widen(nanos, nanos);
        self.total = self.total.saturating_add(nanos);
        self.calls += 1;
        self.spread += (nanos as f64 - mean_before) * (nanos as f64 - self.mean());
    }

    /// Adds calls that took `total` together. Each counts as having taken their mean.
    #[inline]
    pub fn add_calls(&mut self, calls: u64, total: u64) {
        if calls == 1 {
            return self.add(total);
        }
        let mean = total / calls.max(1);
        self.merge(&Self::restore(calls, total, mean..=mean, 0.0));
    }

    /// Adds the calls that `other` describes.
    pub fn merge(&mut self, other: &Self) {
        if other.calls > 0 {
            self.widen(other.min, other.max);
            let (own, more) = (self.calls as f64, other.calls as f64);
            self.spread += other.spread + (other.mean() - self.mean()).powi(2) * own * more / (own + more);
        }
        self.total = self.total.saturating_add(other.total);
        self.calls = self.calls.saturating_add(other.calls);
    }

    fn widen(&mut self, min: u64, max: u64) {
        if max > 0 {
            self.min = if self.max == 0 { min } else { self.min.min(min) };
            self.max = self.max.max(max);
        }
    }

    pub fn mean(&self) -> f64 {
        self.total as f64 / self.calls.max(1) as f64
    }

    /// The standard deviation of the whole population, as in `pg_stat_statements`.
    pub fn standard_deviation(&self) -> f64 {
        (self.spread.max(0.0) / self.calls.max(1) as f64).sqrt()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spread_survives_a_large_offset() {
        let offset = 1_000_000_000_000;
        let mut timing = Timing::default();
        for nanos in [2, 4, 4, 4, 5, 5, 7, 9] {
            timing.add(offset + nanos);
        }
        assert_eq!((timing.calls, timing.min, timing.max), (8, offset + 2, offset + 9));
        assert!((timing.mean() - (offset + 5) as f64).abs() < 1e-3);
        assert!((timing.standard_deviation() - 2.0).abs() < 1e-3);
    }

    #[test]
    fn batches_add_up_as_their_calls_would_one_by_one() {
        let mut timing = Timing::default();
        for (calls, total) in [(3, 12), (1, 2), (0, 0), (2, 10), (1, 7), (1, 9)] {
            timing.add_calls(calls, total);
        }
        assert_eq!((timing.calls, timing.min, timing.max, timing.total), (8, 2, 9, 40));
        assert!((timing.standard_deviation() - 2.0).abs() < 1e-9);
    }
}
