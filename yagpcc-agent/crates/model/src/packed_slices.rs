//! Slices' statistics, packed into bytes. A query on a large cluster has thousands, which are replaced every
//! second and seldom read, so they stay in the form that they travel in.
//!
//! An entry is its length and then varints: segment index + 1, dbid, pid, slice, status, the start in microseconds
//! since 1970, the microseconds from there to the reading, and the metrics as [`pack_metrics`] writes them.

use std::{collections::BTreeMap, sync::Arc};

use prost::encoding::encode_varint;
use smallvec::SmallVec;

use crate::{
    ExecutorId, Metric, Metrics, NodeReadings, Quality, SegmentKey, SliceReport, SliceStats, StatementStatus,
    Timestamp,
    metric::varints::{pack_metrics, read_metrics, take_varint},
};

/// A status is packed as its place here.
const STATUSES: [StatementStatus; 4] =
    [StatementStatus::Started, StatementStatus::Done, StatementStatus::Failed, StatementStatus::Canceled];

/// Below this size, the entries of one process and slice are not worth merging.
const MIN_BYTES_TO_COMPACT: usize = 4096;

/// The statistics of any number of processes and slices, with their sum.
#[derive(Clone, Debug, Default)]
pub struct PackedSlices {
    pub total: Metrics,
    /// The numbers of the slices that have entries, in order.
    pub slices: SmallVec<[i32; 4]>,
    /// `None` while there are no entries.
    pub quality: Option<Quality>,
    pub waits_for_lock: bool,
    /// The entries.
    pub packed: Vec<u8>,
    /// What the processes have done at their plans' nodes, if they have run long enough to be read.
    pub nodes: NodeReadings,
    /// Nanoseconds to add to the times in `packed`, which are by their host's clock.
    pub clock_offset: i64,
    /// The size of `packed` when it was last compacted.
    pub compacted: usize,
}

/// One entry of [`PackedSlices`]. Its metrics are still packed, so it is a tenth the size of a [`SliceStats`].
#[derive(Clone, Copy, Debug)]
pub struct PackedStats<'a> {
    pub executor: ExecutorId,
    pub slice: i32,
    pub status: StatementStatus,
    began: Timestamp,
    pub(crate) observed: Timestamp,
    metrics: &'a [u8],
}

impl<'a> PackedStats<'a> {
    #[inline]
    fn read(mut bytes: &'a [u8], clock_offset: i64) -> Option<Self> {
        let mut next = || take_varint(&mut bytes);
        let mut next_i32 = || i32::try_from(next()?).ok();
        let segment = SegmentKey { index: next_i32()? - 1, dbid: next_i32()? };
        let executor = ExecutorId { segment, pid: next_i32()? };
        let slice = next_i32()?;
        let status = *STATUSES.get(usize::try_from(next()?).ok()?)?;
        let began = Timestamp(clock_offset).plus_nanos(next()?.saturating_mul(1000));
        let observed = began.plus_nanos(next()?.saturating_mul(1000));
        Some(Self { executor, slice, status, began, observed, metrics: bytes })
    }

    pub fn cpu(&self) -> u64 {
        let mut cpu = 0;
        read_metrics(self.metrics, Metric::Cpu, |_, value| cpu = value);
        cpu
    }

    /// Unpacks the entry, or returns `None` if it is malformed. The metrics after `last` stay zero, which is quicker.
    #[inline]
    pub fn unpack(&self, last: Metric) -> Option<SliceStats> {
        let Self { slice, status, began, observed, .. } = *self;
        let mut stats = SliceStats { slice, status, began, observed, metrics: Metrics::default() };
        read_metrics(self.metrics, last, |metric, value| stats.metrics[metric] = value)?;
        Some(stats)
    }
}

impl PackedSlices {
    pub fn of(report: &SliceReport) -> Self {
        let mut slices = Self::default();
        slices.add(report);
        slices
    }

    pub fn add(&mut self, report: &SliceReport) {
        self.push(report.executor, &report.stats);
        self.quality.get_or_insert(report.quality).merge(&report.quality);
        self.waits_for_lock |= report.waits_for_lock;
        self.nodes.add(&report.nodes);
    }

    /// Appends an entry, and leaves the quality as it is.
    pub fn push(&mut self, executor: ExecutorId, stats: &SliceStats) {
        let mut entry = Vec::with_capacity(128);
        let ExecutorId { segment, pid } = executor;
        for number in [segment.index.saturating_add(1), segment.dbid, pid, stats.slice] {
            encode_varint(number.try_into().unwrap_or(0), &mut entry);
        }
        let status = STATUSES.iter().position(|&status| status == stats.status).unwrap_or(0);
        let began = stats.began.nanos_since(Timestamp(self.clock_offset));
        let lasted = stats.observed.nanos_since(stats.began);
        for number in [status as u64, began / 1000, lasted / 1000] {
            encode_varint(number, &mut entry);
        }
        pack_metrics(&stats.metrics, &mut entry);

        encode_varint(entry.len() as u64, &mut self.packed);
        self.packed.append(&mut entry);
        self.total.merge(&stats.metrics);
        self.note_slice(stats.slice);
    }

    fn note_slice(&mut self, slice: i32) {
        if let Err(place) = self.slices.binary_search(&slice) {
            self.slices.insert(place, slice);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        if self.clock_offset == other.clock_offset {
            self.packed.extend_from_slice(&other.packed);
            self.total.merge(&other.total);
            for &slice in &other.slices {
                self.note_slice(slice);
            }
        } else {
            for (executor, stats) in other.iter() {
                self.push(executor, &stats);
            }
        }
        if let Some(quality) = &other.quality {
            self.quality.get_or_insert(*quality).merge(quality);
        }
        self.waits_for_lock |= other.waits_for_lock;
        self.nodes.add(&other.nodes);
        if self.packed.len() > MIN_BYTES_TO_COMPACT.max(2 * self.compacted) {
            self.compact();
        }
    }

    /// Merges the entries of each process and slice. A loop in a function makes one in each round.
    fn compact(&mut self) {
        let mut merged = BTreeMap::<_, Box<SliceStats>>::new();
        for (executor, stats) in self.iter() {
            let entry = merged.entry((executor, stats.slice));
            entry.and_modify(|sum| sum.merge(&stats)).or_insert_with(|| Box::new(stats));
        }
        let total = std::mem::take(&mut self.total);
        self.packed.clear();
        for ((executor, _), stats) in &merged {
            self.push(*executor, stats);
        }
        self.total = total;
        self.compacted = self.packed.len();
    }

    /// Unpacks the entries, and ends at a malformed one.
    pub fn iter(&self) -> impl Iterator<Item = (ExecutorId, SliceStats)> {
        self.iter_up_to(Metric::LAST)
    }

    /// Like [`Self::iter`], but the metrics after `last` stay zero, which is quicker.
    pub fn iter_up_to(&self, last: Metric) -> impl Iterator<Item = (ExecutorId, SliceStats)> {
        self.packed_stats().map_while(move |packed| Some((packed.executor, packed.unpack(last)?)))
    }

    /// The entries, with their metrics still packed.
    pub fn packed_stats(&self) -> impl Iterator<Item = PackedStats<'_>> {
        let mut rest = &self.packed[..];
        std::iter::from_fn(move || {
            let length = usize::try_from(take_varint(&mut rest)?).ok()?;
            PackedStats::read(rest.split_off(..length)?, self.clock_offset)
        })
    }

    /// The entries that are wanted, or `None` if none is.
    pub(crate) fn select(self: &Arc<Self>, is_wanted: impl Fn(&PackedStats) -> bool) -> Option<Arc<Self>> {
        if self.packed_stats().all(|stats| is_wanted(&stats)) {
            return Some(Arc::clone(self));
        }
        if !self.packed_stats().any(|stats| is_wanted(&stats)) {
            return None;
        }
        let mut part = Self { quality: self.quality, clock_offset: self.clock_offset, ..Self::default() };
        for packed in self.packed_stats().filter(is_wanted) {
            if let Some(stats) = packed.unpack(Metric::LAST) {
                part.push(packed.executor, &stats);
            }
        }
        let has_plan = part.slices.iter().any(|&slice| slice > 0);
        if has_plan {
            part.nodes.clone_from(&self.nodes);
        }
        Some(Arc::new(part))
    }

    /// A moment, by this host's clock, at which the coordinator was waiting for that entry's process.
    ///
    /// Another host's clock is known only roughly, and the middle of the slice's run leaves the most room for that.
    pub fn moment_of(&self, stats: &PackedStats) -> Timestamp {
        if self.clock_offset == 0 {
            return stats.began;
        }
        stats.began.plus_nanos(stats.observed.nanos_since(stats.began) / 2)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_loop_takes_no_more_room_than_its_processes_and_loses_nothing() {
        let mut sum = PackedSlices::default();
        for round in 0..10_000 {
            let report = SliceReport::example(round % 3 - 1, 1, 1, StatementStatus::Done, 7);
            let clock_offset = i64::from(round % 2) * 5000;
            sum.merge(&PackedSlices { clock_offset, ..PackedSlices::of(&report) });
        }
        assert!(sum.packed.len() <= MIN_BYTES_TO_COMPACT);
        assert_eq!(sum.iter().map(|(_, stats)| stats.metrics[Metric::Cpu]).sum::<u64>(), 70_000);
        assert_eq!(sum.total[Metric::Cpu], 70_000);
        assert_eq!(sum.iter().map(|(executor, _)| executor.segment.index).min(), Some(-1));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_bytes_can_be_read(packed in vec(prop_oneof![0..40_u8, any::<u8>()], 0..300), clock_offset: i64) {
            let received = PackedSlices { packed, clock_offset, ..PackedSlices::default() };
            let mut copy = PackedSlices::default();
            for (executor, stats) in received.iter() {
                copy.push(executor, &stats);
            }
            let metrics = |slices: &PackedSlices| slices.iter().map(|(_, stats)| stats.metrics).collect::<Vec<_>>();
            prop_assert_eq!(metrics(&received), metrics(&copy));
        }
    }
}
