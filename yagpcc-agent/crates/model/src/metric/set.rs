//! Sets of metrics.

use std::ops::{BitOr, BitOrAssign};

use super::{Metric, MetricGroup};

const WORDS: usize = Metric::COUNT.div_ceil(64);

/// A set of metrics, with a bit for each id. It grows with the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct MetricSet([u64; WORDS]);

impl MetricSet {
    pub const NONE: Self = Self([0; WORDS]);
    pub const ALL: Self = Self::of(Metric::ALL);
    pub const CPU: Self = Self::group(MetricGroup::Cpu);
    pub const CPU_SPLIT: Self = Self::of(&[Metric::UserCpu, Metric::KernelCpu]);
    pub const IO: Self = Self::group(MetricGroup::Io);
    pub const MEMORY: Self = Self::group(MetricGroup::Memory);
    pub const BUFFERS: Self = Self::group(MetricGroup::Buffers);
    pub const SPILL: Self = Self::group(MetricGroup::Spill);
    pub const INHERITED: Self = Self::group(MetricGroup::Inherited);
    /// What only the server's per-node instrumentation knows.
    pub const PLAN_NODE: Self = Self::group(MetricGroup::PlanNode);
    pub const MOTION: Self = Self::group(MetricGroup::Motion);
    pub const INTERCONNECT: Self = Self::group(MetricGroup::Interconnect);
    /// Motion and interconnect, which a single server does not have.
    pub const NETWORK: Self = Self::MOTION.with(Self::INTERCONNECT);
    /// What the processes slept for. The kernel knows how long they slept, and only samples tell why.
    pub const WAITS: Self = Self::group(MetricGroup::Waits);
    /// Where the processes' time went when they were not on a CPU.
    pub const TIMES: Self = Self::group(MetricGroup::Times).with(Self::WAITS);
    pub const FAULTS: Self = Self::group(MetricGroup::Faults);
    pub const WAL: Self = Self::group(MetricGroup::Wal);
    /// What the kernel counts for a process. The agent adds that of its parallel workers and its programs.
    pub const KERNEL_COUNTERS: Self = Self::CPU.with(Self::IO).with(Self::FAULTS);
    /// What the server counts in a backend's memory. It adds that of the parallel workers itself, as they end.
    pub const SERVER_COUNTERS: Self = Self::BUFFERS.with(Self::WAL);
    /// Everything that is a difference between two readings of a process's counters.
    pub const COUNTERS: Self = Self::KERNEL_COUNTERS.with(Self::SERVER_COUNTERS).with(Self::SPILL);
    /// What the processes on Greenplum's segments add to. Rows and elapsed times are the coordinator's alone.
    pub const PER_PROCESS: Self = Self::COUNTERS.with(Self::MEMORY).with(Self::NETWORK).with(Self::TIMES);

    pub const fn of(mut metrics: &[Metric]) -> Self {
        let mut set = Self::NONE;
        while let [metric, rest @ ..] = metrics {
            set.insert(*metric);
            metrics = rest;
        }
        set
    }

    const fn group(group: MetricGroup) -> Self {
        let mut set = Self::NONE;
        let mut metrics = Metric::ALL;
        while let [metric, rest @ ..] = metrics {
            if metric.group() as u8 == group as u8 {
                set.insert(*metric);
            }
            metrics = rest;
        }
        set
    }

    #[inline]
    const fn insert(&mut self, metric: Metric) {
        self.0[metric as usize / 64] |= 1 << (metric as usize % 64);
    }

    /// The set whose members are given by a bit for each id below 64.
    pub(super) const fn from_first_word(bits: u64) -> Self {
        let mut set = Self::NONE;
        set.0[0] = bits;
        set
    }

    /// A bit for each member with an id below 64.
    pub(super) const fn first_word(self) -> u64 {
        self.0[0]
    }

    #[inline]
    pub const fn contains(self, metric: Metric) -> bool {
        self.0[metric as usize / 64] & (1 << (metric as usize % 64)) != 0
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    /// The union. `|` does the same outside constants.
    #[inline]
    #[must_use]
    pub const fn with(mut self, other: Self) -> Self {
        let mut word = 0;
        while word < WORDS {
            self.0[word] |= other.0[word];
            word += 1;
        }
        self
    }

    /// The difference.
    #[inline]
    #[must_use]
    pub const fn without(mut self, other: Self) -> Self {
        let mut word = 0;
        while word < WORDS {
            self.0[word] &= !other.0[word];
            word += 1;
        }
        self
    }

    /// The intersection.
    #[inline]
    #[must_use]
    pub const fn within(self, other: Self) -> Self {
        self.without(self.without(other))
    }

    /// The metrics in the order of their ids.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = Metric> {
        let mut rest = self.0;
        let mut word = 0;
        std::iter::from_fn(move || {
            while *rest.get(word)? == 0 {
                word += 1;
            }
            let id = 64 * word + rest[word].trailing_zeros() as usize;
            rest[word] &= rest[word] - 1;
            Metric::ALL.get(id).copied()
        })
    }
}

impl From<Metric> for MetricSet {
    #[inline]
    fn from(metric: Metric) -> Self {
        Self::of(&[metric])
    }
}

impl FromIterator<Metric> for MetricSet {
    fn from_iter<T: IntoIterator<Item = Metric>>(metrics: T) -> Self {
        metrics.into_iter().fold(Self::NONE, BitOr::bitor)
    }
}

impl<T: Into<Self>> BitOr<T> for MetricSet {
    type Output = Self;

    fn bitor(self, other: T) -> Self {
        self.with(other.into())
    }
}

impl<T: Into<Self>> BitOrAssign<T> for MetricSet {
    fn bitor_assign(&mut self, other: T) {
        *self = *self | other;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_metric_has_a_place_of_its_own() {
        assert_eq!(MetricSet::ALL.iter().collect::<Vec<_>>(), Metric::ALL);
        for &metric in Metric::ALL {
            let alone = MetricSet::from(metric);
            let others = MetricSet::ALL.without(alone);
            assert_eq!(alone.iter().collect::<Vec<_>>(), [metric]);
            assert!(!others.contains(metric));
            assert!(others.within(alone).is_empty());
            assert_eq!(others | metric, MetricSet::ALL);
        }
    }
}
