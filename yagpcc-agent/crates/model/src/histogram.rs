//! How many elapsed times fell in each of eight bins per doubling.

const SPLIT_BITS: u32 = 3;

/// Each bin's lowest value in nanoseconds, and its count, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram(Vec<(u64, u64)>);

fn width(nanos: u64) -> u64 {
    1 << (nanos | 1).ilog2().saturating_sub(SPLIT_BITS)
}

impl Histogram {
    #[inline]
    pub fn add(&mut self, nanos: u64, count: u64) {
        let lowest = nanos & !(width(nanos) - 1);
        match self.0.binary_search_by_key(&lowest, |bin| bin.0) {
            Ok(place) => self.0[place].1 = self.0[place].1.saturating_add(count),
            Err(place) => self.0.insert(place, (lowest, count)),
        }
    }

    pub fn bins(&self) -> &[(u64, u64)] {
        &self.0
    }

    /// The middle of the bin that holds the nearest rank; 0 if it is empty.
    pub fn percentile(&self, percent: u8) -> u64 {
        let total: u128 = self.0.iter().map(|bin| u128::from(bin.1)).sum();
        let (rank, mut seen) = ((total * u128::from(percent)).div_ceil(100), 0);
        let reaches = |bin: &&(u64, u64)| {
            seen += u128::from(bin.1);
            seen >= rank
        };
        self.0.iter().find(reaches).map_or(0, |&(lowest, _)| lowest + width(lowest) / 2)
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
            let (mut times, mut histogram) = (times.into_iter().map(|(bits, shift)| bits >> shift).collect::<Vec<_>>(), Histogram::default());
            times.sort_unstable();
            for &nanos in &times {
                histogram.add(nanos, 1);
            }
            let right = times[(times.len() * usize::from(percent)).div_ceil(100) - 1];
            prop_assert!(histogram.percentile(percent).abs_diff(right) <= right / 16);
        }
    }
}
