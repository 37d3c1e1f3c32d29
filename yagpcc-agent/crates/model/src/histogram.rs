//! A histogram of elapsed times, for percentiles.

/// Each doubling of the time is split into eight bins.
const SPLIT_BITS: u32 = 3;

/// The bins that are not empty, in order, each as its lowest value in nanoseconds and its count.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram(Vec<(u64, u64)>);

/// The width of the bin that holds `nanos`.
fn width(nanos: u64) -> u64 {
    1 << (nanos | 1).ilog2().saturating_sub(SPLIT_BITS)
}

impl Histogram {
    #[inline]
    pub fn add(&mut self, nanos: u64, count: u64) {
        let lowest = nanos & !(width(nanos) - 1);
        match self.0.binary_search_by_key(&lowest, |&(lowest, _)| lowest) {
            Ok(place) => self.0[place].1 = self.0[place].1.saturating_add(count),
            Err(place) => self.0.insert(place, (lowest, count)),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for &(lowest, count) in &other.0 {
            self.add(lowest, count);
        }
    }

    /// Takes out counts that have been merged before.
    pub fn remove(&mut self, other: &Self) {
        for &(lowest, count) in &other.0 {
            if let Ok(place) = self.0.binary_search_by_key(&lowest, |&(lowest, _)| lowest) {
                self.0[place].1 = self.0[place].1.saturating_sub(count);
            }
        }
        self.0.retain(|&(_, count)| count != 0);
    }

    /// Each bin's place among all that there can be, which is stored in less room than its value, and its count.
    pub fn numbered_bins(&self) -> impl Iterator<Item = (u32, u64)> {
        self.0.iter().map(|&(lowest, count)| {
            let shift = width(lowest).ilog2();
            ((shift << SPLIT_BITS) + u32::try_from(lowest >> shift).unwrap_or(0), count)
        })
    }

    /// The reverse of [`Self::numbered_bins`].
    pub fn from_numbered_bins(bins: impl Iterator<Item = (u32, u64)>) -> Self {
        let mut histogram = Self::default();
        for (number, count) in bins {
            let shift = (number >> SPLIT_BITS).saturating_sub(1);
            let lowest = u64::from(number - (shift << SPLIT_BITS)).unbounded_shl(shift);
            histogram.add(lowest, count);
        }
        histogram
    }

    pub fn bins(&self) -> &[(u64, u64)] {
        &self.0
    }

    /// The middle of the bin that holds the nearest rank, or 0 if the histogram is empty.
    pub fn percentile(&self, percent: u8) -> u64 {
        let total: u128 = self.0.iter().map(|&(_, count)| u128::from(count)).sum();
        let rank = (total * u128::from(percent)).div_ceil(100);
        let mut seen = 0;
        for &(lowest, count) in &self.0 {
            seen += u128::from(count);
            if seen >= rank {
                return lowest + width(lowest) / 2;
            }
        }
        0
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_percentile_is_within_a_sixteenth(times in vec((any::<u64>(), 0..64_u32), 1..200), percent in 1..=100_u8) {
            let mut times: Vec<_> = times.into_iter().map(|(bits, shift)| bits >> shift).collect();
            let mut histogram = Histogram::default();
            times.sort_unstable();
            for &nanos in &times {
                histogram.add(nanos, 1);
            }
            prop_assert_eq!(&Histogram::from_numbered_bins(histogram.numbered_bins()), &histogram);
            let right = times[(times.len() * usize::from(percent)).div_ceil(100) - 1];
            prop_assert!(histogram.percentile(percent).abs_diff(right) <= right / 16);
        }
    }
}
