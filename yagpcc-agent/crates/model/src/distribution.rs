//! What a statement on Greenplum has beyond one on PostgreSQL.

use std::{collections::BTreeMap, sync::Arc};

use smallvec::SmallVec;

use crate::{
    ExecutorId, Metric, Metrics, NodeCounts, PackedSlices, PackedStats, Quality, SegmentKey, SliceSource,
    SliceStats, SliceUpdate, StepKind,
};

/// The values that `gp_command_count` took while a statement ran. The server counts a simple query
/// twice and each nested statement once more, and segments get whichever value is current.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommandRange {
    pub first: i32,
    /// Below `first` if the server never counted it.
    pub last: i32,
}

impl CommandRange {
    pub const NONE: Self = Self { first: 1, last: 0 };
    /// For `last`, while only the segments can tell.
    pub const OPEN: i32 = i32::MAX;

    pub const fn contains(self, ccnt: i32) -> bool {
        self.first <= ccnt && ccnt <= self.last
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generator {
    Planner,
    Optimizer,
}

#[derive(Clone, Debug)]
pub struct Distribution {
    pub coordinator: SegmentKey,
    pub commands: CommandRange,
    /// `None` if it has no plan, or none was seen.
    pub generator: Option<Generator>,
    /// Its segments may work on after it has ended, as a cursor's do.
    pub lingers: bool,
    /// This matters only for a nested statement.
    pub step_kind: StepKind,
    /// Empty until the store joins the executors' reports to it.
    pub work: SegmentWork,
}

impl Distribution {
    pub fn new(coordinator: SegmentKey, counts: CommandRange) -> Box<Self> {
        Box::new(Self {
            coordinator,
            commands: counts,
            generator: None,
            lingers: false,
            step_kind: StepKind::Plan,
            work: SegmentWork::default(),
        })
    }
}

/// How unevenly one slice's CPU time is spread over the segments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Skew {
    /// One minus the mean over the maximum: 0 if even, and near 1 if one of many does it all.
    pub ratio: f64,
    pub slice: i32,
    /// That segment's index.
    pub busiest: i32,
}

/// Executors' work. A clone shares the blocks.
#[derive(Clone, Debug, Default)]
pub struct SegmentWork {
    finished: Option<Arc<PackedSlices>>,
    /// By count, since one host can run several of a statement's.
    running: BTreeMap<(i32, SliceSource), Arc<PackedSlices>>,
    pub quality: Option<Quality>,
}

impl SegmentWork {
    /// Returns the block that the change replaces.
    pub fn apply(&mut self, ccnt: i32, change: &SliceUpdate) -> Option<Arc<PackedSlices>> {
        if let Some(quality) = change.quality() {
            self.quality.get_or_insert(quality).merge(&quality);
        }
        match change {
            SliceUpdate::Finished(block) => {
                self.add_finished(block);
                None
            }
            SliceUpdate::Running(source, Some(block)) => {
                self.running.insert((ccnt, source.clone()), Arc::clone(block))
            }
            SliceUpdate::Running(source, None) => self.running.remove(&(ccnt, source.clone())),
        }
    }

    fn add_finished(&mut self, block: &Arc<PackedSlices>) {
        match &mut self.finished {
            Some(sum) => Arc::make_mut(sum).merge(block),
            none => *none = Some(Arc::clone(block)),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.finished.iter().for_each(|block| self.add_finished(block));
        self.running.extend(other.running.iter().map(|(key, block)| (key.clone(), Arc::clone(block))));
        if let Some(quality) = &other.quality {
            self.quality.get_or_insert(*quality).merge(quality);
        }
    }

    pub fn is_running(&self) -> bool {
        !self.running.is_empty()
    }

    /// Each with its count.
    pub fn running(&self) -> impl Iterator<Item = (i32, &PackedSlices)> {
        self.running.iter().map(|((ccnt, _), block)| (*ccnt, &**block))
    }

    /// What is running under these counts, as the changes that reported it.
    pub fn running_changes(&self, counts: CommandRange) -> impl Iterator<Item = (i32, SliceUpdate)> {
        let within = self.running.iter().filter(move |((ccnt, _), _)| counts.contains(*ccnt));
        within.map(|((ccnt, source), block)| {
            (*ccnt, SliceUpdate::Running(source.clone(), Some(Arc::clone(block))))
        })
    }

    fn blocks(&self) -> impl Iterator<Item = &PackedSlices> {
        self.finished.iter().chain(self.running.values()).map(|block| &**block)
    }

    /// A process can come several times: with each slice that it has run, and with what it is running.
    pub fn iter_up_to(&self, last: Metric) -> impl Iterator<Item = (ExecutorId, SliceStats)> {
        self.blocks().flat_map(move |block| block.iter_up_to(last))
    }

    /// In the order of their processes and slices.
    pub fn sorted(&self) -> Vec<PackedStats<'_>> {
        let (mut blocks, mut all) = (self.blocks().collect::<Vec<_>>(), Vec::new());
        // A host's segments mostly lie side by side, which leaves the last sort little to do.
        blocks.sort_by_cached_key(|block| block.packed_stats().next().map(|first| first.executor));
        for block in blocks {
            let start = all.len();
            all.extend(block.packed_stats());
            all[start..].sort_by_key(|share| (share.executor, share.slice));
        }
        all.sort_by_key(|share| (share.executor, share.slice));
        all
    }

    pub fn add_to(&self, total: &mut Metrics) {
        self.blocks().for_each(|block| total.merge(&block.total));
    }

    pub fn nodes(&self) -> NodeCounts {
        let mut sum = NodeCounts::default();
        self.blocks().for_each(|block| sum.add(&block.nodes));
        sum
    }

    pub fn slice_count(&self) -> usize {
        let mut slices = SmallVec::<[i32; 8]>::new();
        for slice in self.blocks().flat_map(|block| &block.slices) {
            if let Err(place) = slices.binary_search(slice) {
                slices.insert(place, *slice);
            }
        }
        slices.len()
    }

    /// The most private memory that each process had.
    pub fn private_bytes(&self) -> BTreeMap<ExecutorId, u64> {
        let mut peaks = BTreeMap::new();
        for (executor, share) in self.iter_up_to(Metric::PrivateBytes) {
            let most = peaks.entry(executor).or_default();
            *most = share.metrics[Metric::PrivateBytes].max(*most);
        }
        peaks
    }

    /// Roughly what it takes in memory.
    pub fn bytes(&self) -> usize {
        self.blocks()
            .map(|block| size_of::<PackedSlices>() + block.packed.capacity() + block.nodes.bytes())
            .sum()
    }

    /// That of the slice in which the busiest segment is the most CPU time above the mean. By the
    /// ratio alone, a slice that does next to nothing would often win.
    pub fn skew(&self) -> Option<Skew> {
        let mut slices = BTreeMap::<_, foldhash::HashMap<_, u64>>::new();
        for share in self.blocks().flat_map(PackedSlices::packed_stats) {
            let cpu = slices.entry(share.slice).or_default().entry(share.executor.segment).or_default();
            *cpu = cpu.saturating_add(share.cpu());
        }
        let skews = slices.into_iter().filter(|(_, times)| times.len() > 1).filter_map(|(slice, times)| {
            let (&busiest, &most) =
                times.iter().max_by_key(|(segment, cpu)| (**cpu, **segment)).filter(|(_, cpu)| **cpu > 0)?;
            let sum: u128 = times.values().map(|&cpu| u128::from(cpu)).sum();
            let excess = most as f64 - sum as f64 / times.len() as f64;
            Some((excess, Skew { ratio: excess / most as f64, slice, busiest: busiest.index }))
        });
        skews.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, skew)| skew)
    }
}

impl super::Slice {
    /// By the one process of that segment that runs that slice.
    pub fn example(index: i32, slice: i32, ccnt: i32, status: super::StatementStatus, cpu: u64) -> Self {
        let mut metrics = Metrics::default();
        (metrics[Metric::Cpu], metrics[Metric::Rss]) = (cpu, cpu);
        let at = super::Timestamp(0);
        Self {
            executor: ExecutorId { segment: SegmentKey { index, dbid: index + 2 }, pid: slice },
            ccnt,
            stats: SliceStats { slice, status, began: at, observed: at, metrics },
            quality: Quality::default(),
            waits_for_lock: false,
            nodes: NodeCounts::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Slice, StatementStatus};

    #[test]
    fn skew_is_that_of_the_slice_where_it_costs_most() {
        let mut shares = SegmentWork::default();
        assert_eq!(shares.skew(), None);
        for (index, slice, cpu) in [(0, 1, 9), (1, 1, 0), (0, 2, 200), (1, 2, 600), (0, 3, 5000)] {
            shares.apply(1, &SliceUpdate::from(&Slice::example(index, slice, 1, StatementStatus::Done, cpu)));
        }
        let skew = shares.skew().unwrap();
        assert_eq!((skew.slice, skew.busiest), (2, 1));
        assert!((skew.ratio - 1.0 / 3.0).abs() < 1e-9);
    }
}
