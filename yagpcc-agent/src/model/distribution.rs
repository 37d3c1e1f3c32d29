//! What a statement on Greenplum has beyond one on PostgreSQL.

use std::collections::BTreeMap;

use super::{ExecutorId, Metric, Metrics, Quality, SegmentKey, Share, Work};

/// The values that `gp_command_count` took while a statement ran. The server counts a simple query
/// twice and each nested statement once more, and segments get whichever value is current.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    pub first: i32,
    /// Below `first` if the server never counted it.
    pub last: i32,
}

impl Counts {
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
    pub counts: Counts,
    /// `None` if it has no plan, or none was seen.
    pub generator: Option<Generator>,
    /// Its segments may work on after it has ended, as a cursor's do.
    pub lingers: bool,
    /// Empty until the store joins the executors' reports to it.
    pub shares: Shares,
}

impl Distribution {
    pub fn new(coordinator: SegmentKey, counts: Counts) -> Box<Self> {
        Box::new(Self { coordinator, counts, generator: None, lingers: false, shares: Shares::default() })
    }
}

/// How unevenly one slice's CPU time is spread over the segments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Skew {
    /// One minus the mean over the maximum: 0 if even, and near 1 if one of many does it all.
    pub ratio: f64,
    pub slice: i32,
    pub busiest: SegmentKey,
}

/// Executors' work, by segment and slice.
#[derive(Clone, Debug, Default)]
pub struct Shares {
    finished: BTreeMap<(SegmentKey, i32), Share>,
    finished_total: Metrics,
    running: BTreeMap<ExecutorId, Share>,
    /// By process, since one can run several slices in turn.
    private_bytes: BTreeMap<ExecutorId, u64>,
    pub quality: Option<Quality>,
}

impl Shares {
    pub fn absorb(&mut self, work: &Work) {
        self.note_memory(work.executor, work.share.metrics[Metric::PrivateBytes]);
        self.quality.get_or_insert(work.quality).merge(&work.quality);
        if work.share.status.is_final() {
            self.running.remove(&work.executor);
            self.add_finished(work.executor.segment, &work.share);
        } else {
            self.running.insert(work.executor, work.share.clone());
        }
    }

    fn note_memory(&mut self, executor: ExecutorId, bytes: u64) {
        let most = self.private_bytes.entry(executor).or_default();
        *most = bytes.max(*most);
    }

    fn add_finished(&mut self, segment: SegmentKey, share: &Share) {
        self.finished_total.merge(&share.metrics);
        let cell = self.finished.entry((segment, share.slice));
        cell.and_modify(|sum| sum.merge(share)).or_insert_with(|| share.clone());
    }

    pub fn merge(&mut self, other: &Self) {
        other.finished.iter().for_each(|(&(segment, _), share)| self.add_finished(segment, share));
        self.running.extend(other.running.iter().map(|(&executor, share)| (executor, share.clone())));
        other.private_bytes.iter().for_each(|(&executor, &bytes)| self.note_memory(executor, bytes));
        if let Some(quality) = &other.quality {
            self.quality.get_or_insert(*quality).merge(quality);
        }
    }

    pub fn is_running(&self) -> bool {
        !self.running.is_empty()
    }

    /// A slice and segment can come twice: what it has finished, and what it is running.
    pub fn iter(&self) -> impl Iterator<Item = (SegmentKey, &Share)> {
        let finished = self.finished.iter().map(|(&(segment, _), share)| (segment, share));
        finished.chain(self.running.iter().map(|(executor, share)| (executor.segment, share)))
    }

    pub fn add_to(&self, total: &mut Metrics) {
        total.merge(&self.finished_total);
        self.running.values().for_each(|share| total.merge(&share.metrics));
    }

    /// The most private memory that each process had.
    pub fn private_bytes(&self) -> impl Iterator<Item = (SegmentKey, u64)> {
        self.private_bytes.iter().map(|(executor, &bytes)| (executor.segment, bytes))
    }

    /// Roughly what it takes in memory.
    pub fn bytes(&self) -> usize {
        // A tree's nodes are allocated whole, with room for eleven.
        (self.finished.len().next_multiple_of(11) + self.running.len().next_multiple_of(11))
            * size_of::<Share>()
    }

    /// That of the slice in which the busiest segment is the most CPU time above the mean. By the
    /// ratio alone, a slice that does next to nothing would often win.
    pub fn skew(&self) -> Option<Skew> {
        let mut slices = BTreeMap::<_, BTreeMap<_, u64>>::new();
        for (segment, share) in self.iter() {
            let cpu = slices.entry(share.slice).or_default().entry(segment).or_default();
            *cpu = cpu.saturating_add(share.metrics[Metric::Cpu]);
        }
        let skews = slices.into_iter().filter(|(_, times)| times.len() > 1).filter_map(|(slice, times)| {
            let (&busiest, &most) = times.iter().max_by_key(|(_, cpu)| **cpu).filter(|(_, cpu)| **cpu > 0)?;
            let excess =
                most as f64 - times.values().map(|&cpu| cpu as f64).sum::<f64>() / times.len() as f64;
            Some((excess, Skew { ratio: excess / most as f64, slice, busiest }))
        });
        skews.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, skew)| skew)
    }
}

#[cfg(test)]
impl Work {
    /// By the one process of that segment that runs that slice.
    pub fn example(index: i32, slice: i32, ccnt: i32, status: super::Status, cpu: u64) -> Self {
        let mut metrics = Metrics::default();
        (metrics[Metric::Cpu], metrics[Metric::Rss]) = (cpu, cpu);
        let at = super::Timestamp(0);
        Self {
            executor: ExecutorId { segment: SegmentKey { index, dbid: index + 2 }, pid: slice },
            ccnt,
            share: Share { slice, status, began: at, observed: at, metrics },
            quality: Quality::default(),
            waits_for_lock: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Status;

    #[test]
    fn skew_is_that_of_the_slice_where_it_costs_most() {
        let mut shares = Shares::default();
        assert_eq!(shares.skew(), None);
        for (index, slice, cpu) in [(0, 1, 9), (1, 1, 0), (0, 2, 200), (1, 2, 600), (0, 3, 5000)] {
            shares.absorb(&Work::example(index, slice, 1, Status::Done, cpu));
        }
        let skew = shares.skew().unwrap();
        assert_eq!((skew.slice, skew.busiest.index), (2, 1));
        assert!((skew.ratio - 1.0 / 3.0).abs() < 1e-9);
    }
}
