//! The counters that the server keeps in each backend's memory.

use yagpcc_common::limit;
use yagpcc_model::{Metric, MetricSet};

use super::{buffers::BufferLayout, wal::WalLayout};

/// How to decode a server's own counters. Each is `None` if the server has none, or they cannot be read.
#[derive(Clone, Debug, Default)]
pub struct ServerCounters {
    pub buffers: Option<BufferLayout>,
    pub wal: Option<WalLayout>,
}

impl ServerCounters {
    /// The metrics that [`Self::decode`] does not give.
    pub fn missing(&self) -> MetricSet {
        let mut missing = MetricSet::NONE;
        if self.buffers.is_none() {
            missing |= MetricSet::BUFFERS;
        }
        if self.wal.is_none() {
            missing |= MetricSet::WAL;
        }
        missing
    }

    /// Decodes copies of `pgBufferUsage` and `pgWalUsage`. `set` gets each metric with its value.
    #[inline]
    pub fn decode(
        &self,
        buffer_usage: &[u8; limit::BUFFER_USAGE],
        wal_usage: &[u8; limit::WAL_USAGE],
        mut set: impl FnMut(Metric, u64),
    ) {
        if let Some(buffers) = &self.buffers {
            buffers.decode(buffer_usage, &mut set);
        }
        if let Some(wal) = &self.wal {
            wal.decode(wal_usage, set);
        }
    }
}
