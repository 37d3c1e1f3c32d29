//! All that the segments have done for one Greenplum statement, and the updates that it is built from.

use std::{collections::BTreeMap, sync::Arc};

use smallvec::SmallVec;

use crate::{
    CommandRange, ExecutorId, Level, Metric, Metrics, PackedSlices, PackedStats, Quality, SegmentKey,
    SliceReport, SliceStats, Timestamp, plan::Chunk,
};

/// Who reports running slices. Each report replaces the one before from the same source.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SliceSource {
    /// One executor on this host.
    Executor(ExecutorId),
    /// All the executors on another host.
    Host(Arc<str>),
}

/// News of the slices that one session has dispatched under one command count.
#[derive(Clone, Debug)]
pub enum SliceUpdate {
    /// These slices have finished, and are to be added exactly once.
    Finished(Arc<PackedSlices>),
    /// This is all that the source is running now.
    Running(SliceSource, Option<Arc<PackedSlices>>),
}

/// An update that has been divided at some time. A part of running work is never `None`, since even an empty one
/// replaces the source's last report.
#[derive(Debug)]
pub struct SplitUpdate {
    /// The work without a plan that was dispatched at that time or later.
    pub later: Option<SliceUpdate>,
    pub rest: Option<SliceUpdate>,
}

/// One of the two parts of a [`SplitUpdate`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Later,
    Rest,
}

impl PackedSlices {
    fn part_at(self: &Arc<Self>, time: Timestamp, side: Side) -> Option<Arc<Self>> {
        // An extension reports only plans, each of which has taken a count.
        let is_from_extension = self.quality.is_some_and(|quality| quality.level == Level::Extension);
        let is_later =
            |stats: &PackedStats| !is_from_extension && stats.slice == 0 && self.moment_of(stats) >= time;
        self.select(|stats| is_later(stats) == (side == Side::Later))
    }
}

impl SliceUpdate {
    /// Separates what a utility command that began at `time` may have dispatched.
    pub fn split_at(&self, time: Timestamp) -> SplitUpdate {
        let part = |side| match self {
            Self::Finished(slices) => slices.part_at(time, side).map(Self::Finished),
            Self::Running(source, slices) => {
                let selected = slices.as_ref().and_then(|slices| slices.part_at(time, side));
                Some(Self::Running(source.clone(), selected))
            }
        };
        SplitUpdate { later: part(Side::Later), rest: part(Side::Rest) }
    }

    pub fn quality(&self) -> Option<Quality> {
        match self {
            Self::Finished(slices) | Self::Running(_, Some(slices)) => slices.quality,
            Self::Running(_, None) => None,
        }
    }
}

impl From<&SliceReport> for SliceUpdate {
    fn from(report: &SliceReport) -> Self {
        let slices = Arc::new(PackedSlices::of(report));
        if report.stats.status.is_final() {
            Self::Finished(slices)
        } else {
            Self::Running(SliceSource::Executor(report.executor), Some(slices))
        }
    }
}

/// How unevenly one slice's CPU time is spread over the segments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Skew {
    /// One minus the mean over the maximum: 0 if even, and near 1 if one of many segments does it all.
    pub ratio: f64,
    pub slice: i32,
    /// The index of the segment with the most CPU time.
    pub busiest: i32,
}

/// The finished and the running slices of a statement. A clone shares their memory.
#[derive(Clone, Debug, Default)]
pub struct SegmentWork {
    finished: Option<Arc<PackedSlices>>,
    /// The key has the command count too, since one host can run slices of several of a statement's counts.
    running: BTreeMap<(i32, SliceSource), Arc<PackedSlices>>,
    /// `None` until a slice has been reported.
    pub quality: Option<Quality>,
}

impl SegmentWork {
    /// Applies an update, and returns the running slices that it replaces.
    pub fn apply(&mut self, ccnt: i32, update: &SliceUpdate) -> Option<Arc<PackedSlices>> {
        if let Some(quality) = update.quality() {
            self.quality.get_or_insert(quality).merge(&quality);
        }
        match update {
            SliceUpdate::Finished(slices) => {
                self.add_finished(slices);
                None
            }
            SliceUpdate::Running(source, Some(slices)) => {
                self.running.insert((ccnt, source.clone()), Arc::clone(slices))
            }
            SliceUpdate::Running(source, None) => self.running.remove(&(ccnt, source.clone())),
        }
    }

    fn add_finished(&mut self, slices: &Arc<PackedSlices>) {
        match &mut self.finished {
            Some(sum) => Arc::make_mut(sum).merge(slices),
            None => self.finished = Some(Arc::clone(slices)),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        if let Some(finished) = &other.finished {
            self.add_finished(finished);
        }
        for (key, slices) in &other.running {
            self.running.insert(key.clone(), Arc::clone(slices));
        }
        if let Some(quality) = &other.quality {
            self.quality.get_or_insert(*quality).merge(quality);
        }
    }

    /// Removes what a utility command that began at `time` may have dispatched, and returns the finished part of it.
    pub fn take_later(&mut self, time: Timestamp) -> Option<Arc<PackedSlices>> {
        self.running
            .retain(|_, slices| slices.part_at(time, Side::Rest).map(|rest| *slices = rest).is_some());
        let finished = self.finished.as_ref()?;
        let later = finished.part_at(time, Side::Later)?;
        self.finished = finished.part_at(time, Side::Rest);
        Some(later)
    }

    pub fn is_running(&self) -> bool {
        !self.running.is_empty()
    }

    /// The running slices of each source, with their command count.
    pub fn running(&self) -> impl Iterator<Item = (i32, &PackedSlices)> {
        self.running.iter().map(|((ccnt, _), slices)| (*ccnt, &**slices))
    }

    /// What is running under these command counts, as the updates that reported it.
    pub fn running_updates(&self, commands: CommandRange) -> impl Iterator<Item = (i32, SliceUpdate)> {
        let within = self.running.iter().filter(move |((ccnt, _), _)| commands.contains(*ccnt));
        within.map(|((ccnt, source), slices)| {
            (*ccnt, SliceUpdate::Running(source.clone(), Some(Arc::clone(slices))))
        })
    }

    fn parts(&self) -> impl Iterator<Item = &PackedSlices> {
        self.finished.iter().chain(self.running.values()).map(|slices| &**slices)
    }

    /// Unpacks every entry, with the metrics up to `last`. A process can come several times: with each slice
    /// that it has run, and with the one that it is running.
    pub fn iter_up_to(&self, last: Metric) -> impl Iterator<Item = (ExecutorId, SliceStats)> {
        self.parts().flat_map(move |part| part.iter_up_to(last))
    }

    /// Every entry, in the order of their processes and slices.
    pub fn sorted(&self) -> Vec<PackedStats<'_>> {
        // A host's segments mostly lie side by side, so sorting host by host leaves the last sort little to do.
        let mut parts: Vec<_> = self.parts().collect();
        parts.sort_by_cached_key(|part| part.packed_stats().next().map(|first| first.executor));
        let mut all = Vec::new();
        for part in parts {
            let start = all.len();
            all.extend(part.packed_stats());
            all[start..].sort_by_key(|stats| (stats.executor, stats.slice));
        }
        all.sort_by_key(|stats| (stats.executor, stats.slice));
        all
    }

    pub fn add_to(&self, total: &mut Metrics) {
        for part in self.parts() {
            total.merge(&part.total);
        }
    }

    /// What each process has done at its plan's nodes.
    pub fn node_chunks(&self) -> impl Iterator<Item = Chunk<'_>> {
        self.parts().flat_map(|part| part.nodes.chunks())
    }

    pub fn slice_count(&self) -> usize {
        let mut slices = SmallVec::<[i32; 8]>::new();
        for slice in self.parts().flat_map(|part| &part.slices) {
            if let Err(place) = slices.binary_search(slice) {
                slices.insert(place, *slice);
            }
        }
        slices.len()
    }

    /// The most private memory that each process had.
    pub fn private_bytes(&self) -> BTreeMap<ExecutorId, u64> {
        let mut peaks = BTreeMap::new();
        for (executor, stats) in self.iter_up_to(Metric::PrivateBytes) {
            let peak = peaks.entry(executor).or_default();
            *peak = stats.metrics[Metric::PrivateBytes].max(*peak);
        }
        peaks
    }

    /// Roughly what it takes in memory.
    pub fn bytes(&self) -> usize {
        self.parts().map(|part| size_of::<PackedSlices>() + part.packed.capacity() + part.nodes.bytes()).sum()
    }

    /// The skew of the slice in which it costs most.
    pub fn skew(&self) -> Option<Skew> {
        let all = self.parts().flat_map(PackedSlices::packed_stats);
        Skew::worst(all.map(|stats| (stats.slice, stats.executor.segment, stats.cpu())))
    }

    /// Like [`Self::skew`], but no more than the readings of a running statement prove.
    ///
    /// Hosts report at different moments, so a process is taken to have been on a CPU ever since its own reading. A slice
    /// counts only once some segment has spent `min_cpu_nanos` on it.
    pub fn proven_skew(&self, min_cpu_nanos: u64) -> Option<Skew> {
        let all = || self.parts().flat_map(PackedSlices::packed_stats);
        let newest = all().map(|stats| stats.observed).max()?;
        let mut read = BTreeMap::<(i32, SegmentKey), u64>::new();
        let mut unread = BTreeMap::<(i32, SegmentKey), u64>::new();
        let mut most = BTreeMap::<i32, u64>::new();
        for stats in all() {
            let place = (stats.slice, stats.executor.segment);
            let cpu = read.entry(place).or_default();
            *cpu = cpu.saturating_add(stats.cpu());
            let busiest = most.entry(stats.slice).or_default();
            *busiest = (*busiest).max(*cpu);
            if !stats.status.is_final() {
                let since = unread.entry(place).or_default();
                *since = since.saturating_add(newest.nanos_since(stats.observed));
            }
        }
        let counted = read.into_iter().filter(|((slice, _), _)| most[slice] >= min_cpu_nanos);
        Skew::worst(counted.map(|(place @ (slice, segment), cpu)| {
            let at_most = cpu.saturating_add(unread.get(&place).copied().unwrap_or(0));
            (slice, segment, at_most.min(most[&slice]))
        }))
    }
}

impl Skew {
    /// The skew of the slice whose busiest segment has the most CPU time above the mean. By the
    /// ratio alone, a slice that does next to nothing would often win.
    ///
    /// Each item of `cpu_times` is a slice, a segment, and nanoseconds that the slice has used there.
    pub fn worst(cpu_times: impl IntoIterator<Item = (i32, SegmentKey, u64)>) -> Option<Self> {
        let mut cpu_by_slice = BTreeMap::<i32, CpuBySegment>::new();
        for (slice, segment, nanos) in cpu_times {
            let cpu = cpu_by_slice.entry(slice).or_default().entry(segment).or_default();
            *cpu = cpu.saturating_add(nanos);
        }
        let skews = cpu_by_slice.iter().filter_map(|(&slice, cpu)| SliceSkew::of(slice, cpu));
        let worst = skews.max_by(|a, b| a.excess_nanos.total_cmp(&b.excess_nanos))?;
        Some(worst.skew)
    }
}

type CpuBySegment = foldhash::HashMap<SegmentKey, u64>;

struct SliceSkew {
    skew: Skew,
    /// The busiest segment's CPU time above the mean.
    excess_nanos: f64,
}

impl SliceSkew {
    /// Returns `None` for a slice that ran on one segment, or used no CPU.
    fn of(slice: i32, cpu: &CpuBySegment) -> Option<Self> {
        let (busiest, &most) = cpu.iter().max_by_key(|(segment, nanos)| (**nanos, **segment))?;
        if cpu.len() == 1 || most == 0 {
            return None;
        }
        let sum: u128 = cpu.values().map(|&nanos| u128::from(nanos)).sum();
        let excess_nanos = most as f64 - sum as f64 / cpu.len() as f64;
        let skew = Skew { ratio: excess_nanos / most as f64, slice, busiest: busiest.index };
        Some(Self { skew, excess_nanos })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::StatementStatus;

    #[test]
    fn an_older_reading_proves_no_skew() {
        const SECOND: u64 = 1_000_000_000;
        let work_with = |lighter_read_at: u64| {
            let mut work = SegmentWork::default();
            for (index, cpu, read_at) in [(0, 4 * SECOND, 4 * SECOND), (1, 2 * SECOND, lighter_read_at)] {
                let mut report = SliceReport::example(index, 1, 1, StatementStatus::Started, cpu);
                report.stats.observed = Timestamp(0).plus_nanos(read_at);
                work.apply(1, &SliceUpdate::from(&report));
            }
            work
        };
        let ratio = |skew: Option<Skew>| skew.map(|skew| skew.ratio);
        assert_eq!(ratio(work_with(2 * SECOND).skew()), Some(0.25));
        assert_eq!(ratio(work_with(2 * SECOND).proven_skew(SECOND)), Some(0.0));
        assert_eq!(ratio(work_with(4 * SECOND).proven_skew(SECOND)), Some(0.25));
        assert_eq!(ratio(work_with(4 * SECOND).proven_skew(5 * SECOND)), None);
    }

    #[test]
    fn skew_is_that_of_the_slice_where_it_costs_most() {
        let mut work = SegmentWork::default();
        assert_eq!(work.skew(), None);
        for (index, slice, cpu) in [(0, 1, 9), (1, 1, 0), (0, 2, 200), (1, 2, 600), (0, 3, 5000)] {
            work.apply(
                1,
                &SliceUpdate::from(&SliceReport::example(index, slice, 1, StatementStatus::Done, cpu)),
            );
        }
        let skew = work.skew().unwrap();
        assert_eq!((skew.slice, skew.busiest), (2, 1));
        assert!((skew.ratio - 1.0 / 3.0).abs() < 1e-9);
    }
}
