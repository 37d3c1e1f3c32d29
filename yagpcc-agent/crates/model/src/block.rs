//! Executors' shares, packed. A query on a large cluster has thousands, which are replaced every
//! second and seldom read, so they stay in the form that they travel in.
//!
//! A share is its length and then varints: segment index + 1, dbid, pid, slice, status, the start
//! in microseconds since 1970, the microseconds from there to the reading, a bit for each metric that
//! is not zero, and those metrics in the order of their table.

use std::collections::BTreeMap;

use prost::encoding::encode_varint;
use smallvec::SmallVec;

use crate::{
    ExecutorId, Metric, Metrics, NodeCounts, Quality, SegmentKey, Slice, SliceStats, StatementStatus,
    Timestamp,
};

const STATUSES: [StatementStatus; 4] =
    [StatementStatus::Started, StatementStatus::Done, StatementStatus::Failed, StatementStatus::Canceled];

/// Below this size, shares of one process and slice are not worth merging.
const SMALL_BYTES: usize = 4096;

#[derive(Clone, Debug, Default)]
pub struct PackedSlices {
    pub total: Metrics,
    pub slices: SmallVec<[i32; 4]>,
    /// `None` while it is empty.
    pub quality: Option<Quality>,
    pub waits_for_lock: bool,
    pub packed: Vec<u8>,
    /// What the plans' nodes have counted, where the server instruments them.
    pub nodes: NodeCounts,
    /// Nanoseconds to add to the times in `packed`, which are by their host's clock.
    pub clock_offset: i64,
    /// Its size when it was last compacted.
    pub compacted: usize,
}

/// A word has bits for this many metrics. Its highest says that another word and its metrics follow.
const PER_WORD: usize = 63;

/// Appends a bit for each metric that is not zero, and then those.
pub fn pack_metrics(metrics: &Metrics, into: &mut Vec<u8>) {
    let count = Metric::ALL.iter().rposition(|&metric| metrics[metric] != 0).map_or(1, |last| last + 1);
    let mut chunks = Metric::ALL[..count].chunks(PER_WORD).peekable();
    while let Some(chunk) = chunks.next() {
        let present = || chunk.iter().enumerate().filter(|(_, metric)| metrics[**metric] != 0);
        let more = u64::from(chunks.peek().is_some()) << PER_WORD;
        encode_varint(present().fold(more, |bits, (place, _)| bits | 1 << place), into);
        present().for_each(|(_, &metric)| encode_varint(metrics[metric], into));
    }
}

/// Prost's is a call for each number that takes several bytes, and a reply can need 200,000.
#[inline]
fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for (place, &byte) in bytes.iter().take(10).enumerate() {
        number |= u64::from(byte & 0x7f) << (7 * place);
        if byte < 0x80 {
            *bytes = &bytes[place + 1..];
            return Some(number);
        }
    }
    None
}

/// Gives `each` those up to and including `last` that are not zero. `None` if they are malformed.
/// Metrics that a newer agent has added come after ours, and are left.
#[inline]
fn read_metrics(mut bytes: &[u8], last: Metric, mut each: impl FnMut(Metric, u64)) -> Option<()> {
    for chunk in Metric::ALL[..=last as usize].chunks(PER_WORD) {
        let word = take_varint(&mut bytes)?;
        let mut present = word & ((1 << chunk.len()) - 1);
        while let Some(&metric) = chunk.get(present.trailing_zeros() as usize) {
            each(metric, take_varint(&mut bytes)?);
            present &= present - 1;
        }
        if word >> PER_WORD == 0 {
            break;
        }
    }
    Some(())
}

/// Up to and including `last`.
pub fn unpack_metrics(bytes: &[u8], last: Metric) -> Option<Metrics> {
    let mut metrics = Metrics::default();
    read_metrics(bytes, last, |metric, value| metrics[metric] = value).map(|()| metrics)
}

impl Metric {
    pub const LAST: Self = Self::ALL[Self::COUNT - 1];
}

/// A share whose figures are still packed, and so a tenth of the size.
#[derive(Clone, Copy, Debug)]
pub struct PackedStats<'a> {
    pub executor: ExecutorId,
    pub slice: i32,
    status: StatementStatus,
    pub(super) began: Timestamp,
    pub(super) observed: Timestamp,
    metrics: &'a [u8],
}

impl<'a> PackedStats<'a> {
    #[inline]
    fn read(mut bytes: &'a [u8], clock_offset: i64) -> Option<Self> {
        let mut next = || take_varint(&mut bytes);
        let mut small = || i32::try_from(next()?).ok();
        let (segment, pid, slice) = (SegmentKey { index: small()? - 1, dbid: small()? }, small()?, small()?);
        let status = *STATUSES.get(usize::try_from(next()?).ok()?)?;
        let began = Timestamp(clock_offset).plus_nanos(next()?.saturating_mul(1000));
        let observed = began.plus_nanos(next()?.saturating_mul(1000));
        Some(Self { executor: ExecutorId { segment, pid }, slice, status, began, observed, metrics: bytes })
    }

    pub fn cpu(&self) -> u64 {
        let mut cpu = 0;
        read_metrics(self.metrics, Metric::Cpu, |_, value| cpu = value);
        cpu
    }

    /// With the metrics after `last` left at zero, which is quicker. `None` if it is malformed.
    #[inline]
    pub fn unpack(&self, last: Metric) -> Option<SliceStats> {
        let Self { slice, status, began, observed, .. } = *self;
        let mut share = SliceStats { slice, status, began, observed, metrics: Metrics::default() };
        read_metrics(self.metrics, last, |metric, value| share.metrics[metric] = value).map(|()| share)
    }
}

impl PackedSlices {
    pub fn of(work: &Slice) -> Self {
        let mut block = Self::default();
        block.add(work);
        block
    }

    pub fn add(&mut self, work: &Slice) {
        self.push(work.executor, &work.stats);
        self.quality.get_or_insert(work.quality).merge(&work.quality);
        self.waits_for_lock |= work.waits_for_lock;
        self.nodes.add(&work.nodes);
    }

    pub fn push(&mut self, executor: ExecutorId, share: &SliceStats) {
        let mut bytes = Vec::with_capacity(128);
        let ExecutorId { segment, pid } = executor;
        for number in [segment.index.saturating_add(1), segment.dbid, pid, share.slice] {
            encode_varint(number.try_into().unwrap_or(0), &mut bytes);
        }
        let status = STATUSES.iter().position(|&status| status == share.status).unwrap_or(0);
        let began = share.began.nanos_since(Timestamp(self.clock_offset));
        for number in [status as u64, began / 1000, share.observed.nanos_since(share.began) / 1000] {
            encode_varint(number, &mut bytes);
        }
        pack_metrics(&share.metrics, &mut bytes);
        encode_varint(bytes.len() as u64, &mut self.packed);
        self.packed.append(&mut bytes);
        self.total.merge(&share.metrics);
        self.note_slice(share.slice);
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
            other.slices.iter().for_each(|&slice| self.note_slice(slice));
        } else {
            other.iter().for_each(|(executor, share)| self.push(executor, &share));
        }
        if let Some(quality) = &other.quality {
            self.quality.get_or_insert(*quality).merge(quality);
        }
        self.waits_for_lock |= other.waits_for_lock;
        self.nodes.add(&other.nodes);
        if self.packed.len() > SMALL_BYTES.max(2 * self.compacted) {
            self.compact();
        }
    }

    /// Merges the shares of one process and slice, of which a loop makes one in each round.
    fn compact(&mut self) {
        let mut merged = BTreeMap::<_, Box<SliceStats>>::new();
        for (executor, share) in self.iter() {
            let entry = merged.entry((executor, share.slice));
            entry.and_modify(|sum| sum.merge(&share)).or_insert_with(|| Box::new(share));
        }
        let total = std::mem::take(&mut self.total);
        self.packed.clear();
        for ((executor, _), share) in &merged {
            self.push(*executor, share);
        }
        (self.total, self.compacted) = (total, self.packed.len());
    }

    pub fn iter(&self) -> impl Iterator<Item = (ExecutorId, SliceStats)> {
        self.iter_up_to(Metric::LAST)
    }

    /// With the metrics after `last` left at zero, which is quicker. It ends at a malformed share.
    pub fn iter_up_to(&self, last: Metric) -> impl Iterator<Item = (ExecutorId, SliceStats)> {
        self.packed_stats().map_while(move |packed| Some((packed.executor, packed.unpack(last)?)))
    }

    pub fn packed_stats(&self) -> impl Iterator<Item = PackedStats<'_>> {
        let mut rest = &self.packed[..];
        std::iter::from_fn(move || {
            let len = take_varint(&mut rest)?;
            PackedStats::read(rest.split_off(..usize::try_from(len).ok()?)?, self.clock_offset)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn metrics_keep_their_places_between_releases() {
        let names: Vec<_> = Metric::ALL[..61].iter().map(|metric| metric.name()).collect();
        assert_eq!(
            xxhash_rust::xxh3::xxh3_64(names.join(" ").as_bytes()),
            5_783_232_977_749_286_776,
            "add new metrics at the end"
        );
    }

    #[test]
    fn every_metric_is_packed_alone_and_with_all_before_it() {
        let mut all = Metrics::default();
        for &metric in Metric::ALL {
            let mut alone = Metrics::default();
            (alone[metric], all[metric]) = (u64::MAX, 1 + metric as u64);
            for metrics in [&alone, &all] {
                let mut bytes = Vec::new();
                pack_metrics(metrics, &mut bytes);
                assert_eq!(unpack_metrics(&bytes, Metric::LAST).as_ref(), Some(metrics));
            }
        }
    }

    #[test]
    fn a_loop_takes_no_more_room_than_its_processes_and_loses_nothing() {
        let mut sum = PackedSlices::default();
        for round in 0..10_000 {
            let clock_offset = i64::from(round % 2) * 5000;
            sum.merge(&PackedSlices {
                clock_offset,
                ..PackedSlices::of(&Slice::example(round % 3 - 1, 1, 1, StatementStatus::Done, 7))
            });
        }
        let cpu = sum.iter().map(|(_, share)| share.metrics[Metric::Cpu]).sum::<u64>();
        assert!(sum.packed.len() <= SMALL_BYTES && cpu == 70_000 && sum.total[Metric::Cpu] == cpu);
        assert_eq!(sum.iter().map(|(executor, _)| executor.segment.index).min(), Some(-1));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_bytes_can_be_read(packed in vec(prop_oneof![0..40_u8, any::<u8>()], 0..300), clock_offset: i64) {
            let (block, mut copy) = (PackedSlices { packed, clock_offset, ..PackedSlices::default() }, PackedSlices::default());
            block.iter().for_each(|(executor, share)| copy.push(executor, &share));
            prop_assert!(block.iter().map(|(_, share)| share.metrics).eq(copy.iter().map(|(_, share)| share.metrics)));
        }
    }
}
