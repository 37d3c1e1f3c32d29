//! Decodes a copy of `pgWalUsage`, in which a backend counts the write-ahead log that it generates.

use yagpcc_common::limit;
use yagpcc_model::{Metric, MetricSet};

use super::facts::{Lacking, Layout};

/// Where the counters are in `pgWalUsage`. Each metric of [`MetricSet::WAL`] has the name of its field there.
#[derive(Clone, Debug)]
pub struct WalLayout {
    offsets: Vec<(Metric, usize)>,
}

impl WalLayout {
    pub fn new(layout: &Layout) -> Result<Self, Lacking> {
        let mut offsets = Vec::new();
        for metric in MetricSet::WAL.iter() {
            let field = format!("WalUsage.{}", metric.name());
            let offset = layout.need(&field)? as usize;
            if offset + size_of::<u64>() > limit::WAL_USAGE {
                return Err(Lacking(format!("{field} is past the first {} bytes", limit::WAL_USAGE)));
            }
            offsets.push((metric, offset));
        }
        Ok(Self { offsets })
    }

    /// Gives `set` each metric with its value.
    #[inline]
    pub fn decode(&self, usage: &[u8; limit::WAL_USAGE], mut set: impl FnMut(Metric, u64)) {
        for &(metric, offset) in &self.offsets {
            set(metric, bytemuck::pod_read_unaligned(&usage[offset..][..size_of::<u64>()]));
        }
    }
}
