//! Decodes a copy of `pgBufferUsage`, a backend's buffer counts and I/O times.

use yagpcc_common::limit;
use yagpcc_model::{Metric, MetricSet, Unit};

use super::facts::{Lacking, Layout};

/// How to read `pgBufferUsage`, whose times changed both place and format between versions.
#[derive(Clone, Debug, Default)]
pub struct BufferLayout {
    /// The offset of each count. A metric of [`MetricSet::BUFFERS`] has the name of its field.
    counts: Vec<(Metric, usize)>,
    /// The offsets of the read times. Since PostgreSQL 17, shared and local buffers each have one.
    read_times: Vec<usize>,
    /// The offsets of the write times, likewise.
    write_times: Vec<usize>,
    /// If a time is seconds and a fraction, the nanoseconds in one unit of the fraction. If this is
    /// `None`, a time is one word of nanoseconds.
    fraction: Option<u64>,
}

impl BufferLayout {
    pub fn new(layout: &Layout) -> Result<Self, Lacking> {
        if layout.need("sizeof(BufferUsage)")? as usize > limit::BUFFER_USAGE {
            return Err(Lacking(format!("BufferUsage is larger than {} bytes", limit::BUFFER_USAGE)));
        }
        let mut counts = Vec::new();
        for metric in MetricSet::BUFFERS.iter().filter(|metric| metric.unit() == Unit::Count) {
            counts.push((metric, layout.need(&format!("BufferUsage.{}", metric.name()))? as usize));
        }
        let times = |metric: Metric| {
            let offset = |scope| layout.get(&format!("BufferUsage.{scope}{}", metric.name()));
            ["", "shared_", "local_"].into_iter().filter_map(offset).map(|offset| offset as usize).collect()
        };
        let fraction = if layout.get("instr_time.tv_nsec").is_some() {
            Some(1)
        } else if layout.get("instr_time.tv_usec").is_some() {
            Some(1000)
        } else {
            None
        };
        Ok(Self {
            counts,
            read_times: times(Metric::BlockReadTime),
            write_times: times(Metric::BlockWriteTime),
            fraction,
        })
    }

    /// Gives `set` each metric with its value.
    #[inline]
    pub fn decode(&self, bytes: &[u8; limit::BUFFER_USAGE], mut set: impl FnMut(Metric, u64)) {
        let word = |at: usize| {
            bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |word| u64::from_ne_bytes(*word))
        };
        let nanos = |&at: &usize| match self.fraction {
            Some(unit) => word(at).wrapping_mul(1_000_000_000).wrapping_add(word(at + 8).wrapping_mul(unit)),
            None => word(at),
        };
        for &(metric, offset) in &self.counts {
            set(metric, word(offset));
        }
        set(Metric::BlockReadTime, self.read_times.iter().map(nanos).fold(0, u64::wrapping_add));
        set(Metric::BlockWriteTime, self.write_times.iter().map(nanos).fold(0, u64::wrapping_add));
    }
}
