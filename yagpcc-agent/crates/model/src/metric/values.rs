//! A value for every metric.

use std::ops::{Index, IndexMut};

use super::{Metric, MetricSet, table::merge_all};

/// A value for every metric, in its own unit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metrics([u64; Metric::COUNT]);

impl Default for Metrics {
    fn default() -> Self {
        Self([0; Metric::COUNT])
    }
}

impl Metrics {
    /// Merges `other` into these values, by each metric's rule.
    #[inline]
    pub fn merge(&mut self, other: &Self) {
        merge_all(&mut self.0, &other.0);
    }

    #[inline]
    pub fn add(&mut self, metric: Metric, amount: u64) {
        self[metric] = self[metric].wrapping_add(amount);
    }

    pub fn clear(&mut self, metrics: MetricSet) {
        for metric in metrics.iter() {
            self[metric] = 0;
        }
    }

    pub fn pack(&self) -> PackedMetrics {
        let present: MetricSet = MetricSet::ALL.iter().filter(|&metric| self[metric] != 0).collect();
        PackedMetrics { present, values: present.iter().map(|metric| self[metric]).collect() }
    }
}

impl Index<Metric> for Metrics {
    type Output = u64;

    #[inline]
    fn index(&self, metric: Metric) -> &u64 {
        &self.0[metric as usize]
    }
}

impl IndexMut<Metric> for Metrics {
    #[inline]
    fn index_mut(&mut self, metric: Metric) -> &mut u64 {
        &mut self.0[metric as usize]
    }
}

/// [`Metrics`] in less memory, for values that are kept long. Most are zero, and those take no room here.
#[derive(Clone, Debug, Default)]
pub struct PackedMetrics {
    present: MetricSet,
    values: Box<[u64]>,
}

impl PackedMetrics {
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn get(&self, metric: Metric) -> u64 {
        self.present
            .iter()
            .zip(&self.values)
            .find(|(present, _)| *present == metric)
            .map_or(0, |(_, value)| *value)
    }

    pub fn unpack(&self) -> Metrics {
        let mut metrics = Metrics::default();
        for (metric, value) in self.present.iter().zip(&self.values) {
            metrics[metric] = *value;
        }
        metrics
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(value: u64) -> Metrics {
        Metrics([value; Metric::COUNT])
    }

    #[test]
    fn merging_follows_the_api_reference() {
        let mut merged = filled(3);
        merged.merge(&filled(5));
        merged.merge(&filled(0));
        let maxima = [
            "vsize",
            "rss",
            "VmSizeKb",
            "VmPeakKb",
            "private_bytes",
            "interconnect.total_recv_queue_size",
            "interconnect.total_capacity",
            "interconnect.active_connections_num",
        ];
        for &metric in Metric::ALL {
            let expected = match metric.name() {
                "interconnect.total_buffers" => 3,
                name if maxima.contains(&name) => 5,
                _ => 8,
            };
            assert_eq!(merged[metric], expected, "{}", metric.name());
        }
    }

    #[test]
    fn packing_keeps_every_value() {
        let mut sparse = Metrics::default();
        sparse[Metric::Cpu] = 1;
        sparse[Metric::StatusQueryMsg] = u64::MAX;
        for metrics in [Metrics::default(), sparse, filled(9)] {
            assert_eq!(metrics.pack().unpack(), metrics);
        }
    }
}
