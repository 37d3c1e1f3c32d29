//! Adds up what all of a statement's processes have at each node.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::{
    figures::{Figure, NodeFigures, NodeMark, NodeReadings, OUTSIDE_NODES, whole},
    tables::{GREENPLUM_BLOCK_BYTES, bytes_read},
    tree::PlanTree,
};
use crate::{Metric, SegmentWork, StatementStatus, Wait};

/// What one segment's processes have at one node. On PostgreSQL, the backend and its workers are one segment.
#[derive(Clone, Copy, Debug, Default)]
pub struct SegmentPart {
    pub segment: i32,
    done: u64,
    total: u64,
    /// Whether none of them has more to do there.
    pub is_over: bool,
    pub rows: Option<u64>,
    /// The bytes that a scan has to read.
    pub size: Option<u64>,
    pub cpu: u64,
}

impl SegmentPart {
    fn add(&mut self, figures: &NodeFigures) {
        let add = |sum: Option<u64>, figure| match figures.get(figure) {
            Some(value) => Some(sum.unwrap_or(0).saturating_add(value)),
            None => sum,
        };
        let is_over = figures.has(NodeMark::Finished) || figures.has(NodeMark::Ended);
        let total = figures[Figure::Total];
        let done = if is_over && total != 0 { total } else { figures[Figure::Done] };
        self.done = self.done.saturating_add(done);
        self.total = self.total.saturating_add(total);
        self.is_over &= is_over;
        self.rows = add(self.rows, Figure::Rows);
        self.size = add(self.size, Figure::Size);
        self.cpu = self.cpu.saturating_add(figures[Figure::Cpu]);
    }

    /// How far the node has got there, if it has a position of its own.
    pub fn position(&self) -> Option<f64> {
        if self.is_over {
            return Some(1.0);
        }
        (self.total != 0).then(|| (self.done as f64 / self.total as f64).min(1.0))
    }
}

/// One node's figures over the processes that have begun it.
#[derive(Clone, Debug, Default)]
pub struct NodeSum {
    pub sum: NodeFigures,
    pub max: NodeFigures,
    /// The segments that have begun it. A motion has those that receive its rows.
    pub segments: Vec<SegmentPart>,
    /// How many processes have begun it.
    pub processes: u32,
    /// How many of those have its rows.
    pub counting: u32,
    /// How many of those a reading has found to have no more.
    pub finished: u32,
    /// Whether the latest sample of some running process was in it.
    pub is_current: bool,
}

impl NodeSum {
    fn add(&mut self, segment: i32, figures: &NodeFigures) {
        self.sum.combine(figures, u64::saturating_add);
        self.max.combine(figures, u64::max);
        self.is_current |= figures.has(NodeMark::Current) && !figures.has(NodeMark::Ended);
        if figures.get(Figure::Rows).is_some() {
            self.counting += 1;
            self.finished += u32::from(figures.has(NodeMark::Finished));
        }
        if figures.has(NodeMark::Sends) {
            return;
        }
        self.processes += 1;
        match self.segments.last_mut() {
            Some(part) if part.segment == segment => part.add(figures),
            _ => {
                let mut part = SegmentPart { segment, is_over: true, ..SegmentPart::default() };
                part.add(figures);
                self.segments.push(part);
            }
        }
    }

    /// The rows of one loop in one process, which is what the planner estimates.
    pub fn rows_per_loop(&self) -> Option<f64> {
        Some(self.sum.get(Figure::Rows)? as f64 / self.sum[Figure::Loops].max(1) as f64)
    }

    pub fn waits(&self) -> u64 {
        Wait::ALL.into_iter().map(|wait| self.sum[Figure::of_wait(wait)]).fold(0, u64::saturating_add)
    }
}

/// What is known of one slice of a plan, apart from its nodes.
#[derive(Clone, Debug, Default)]
pub struct SliceSum {
    /// The segments whose process has had its nodes read.
    pub read: BTreeSet<i32>,
    /// The CPU time of its process on each segment, as the kernel has counted it.
    pub cpu: BTreeMap<i32, u64>,
    /// What those of them have read whose nodes have not been, in bytes.
    pub unseen_bytes: u64,
    /// Whether any of those processes is still running.
    pub is_running: bool,
    /// Whether any has failed or been cancelled.
    pub has_failed: bool,
}

impl SliceSum {
    /// Whether it ran on segments, and has come to its end on all of them.
    pub fn is_done(&self) -> bool {
        !self.cpu.is_empty() && !self.is_running && !self.has_failed
    }
}

/// A plan's nodes with all their figures.
#[derive(Clone, Debug)]
pub struct PlanSums<'a> {
    pub tree: &'a PlanTree,
    pub children: Vec<Vec<usize>>,
    /// One for each of the tree's nodes.
    pub nodes: Vec<NodeSum>,
    /// What was sampled in none of the nodes.
    pub outside: NodeSum,
    pub slices: BTreeMap<i32, SliceSum>,
}

impl<'a> PlanSums<'a> {
    pub fn new(tree: &'a PlanTree, readings: &NodeReadings, work: &SegmentWork) -> Self {
        let mut sums = Self {
            tree,
            children: tree.children(),
            nodes: vec![NodeSum::default(); tree.nodes.len()],
            outside: NodeSum::default(),
            slices: BTreeMap::new(),
        };
        let indexes: HashMap<_, _> =
            tree.nodes.iter().enumerate().map(|(index, node)| (node.id, index)).collect();
        for chunk in readings.chunks() {
            for (id, figures) in chunk.nodes() {
                if id == OUTSIDE_NODES {
                    sums.outside.add(chunk.segment, &figures);
                } else if let Some(&index) = indexes.get(&id) {
                    sums.add(index, chunk.segment, &figures);
                }
            }
        }
        for stats in work.sorted().into_iter().filter(|stats| stats.executor.segment.index >= 0) {
            let slice = sums.slices.entry(stats.slice).or_default();
            let cpu = slice.cpu.entry(stats.executor.segment.index).or_default();
            *cpu = cpu.saturating_add(stats.cpu());
            slice.is_running |= !stats.status.is_final();
            slice.has_failed |= stats.status.is_final() && stats.status != StatementStatus::Done;
            if stats.status.is_final() && !slice.read.contains(&stats.executor.segment.index) {
                let metrics = stats.unpack(Metric::LAST).map(|stats| stats.metrics).unwrap_or_default();
                slice.unseen_bytes =
                    slice.unseen_bytes.saturating_add(bytes_read(&metrics, GREENPLUM_BLOCK_BYTES));
            }
        }
        for index in 0..tree.nodes.len() {
            sums.nodes[index].segments.sort_by_key(|part| part.segment);
            sums.count_senders_by_receivers(index);
        }
        sums.share_out_unseen_work();
        sums
    }

    fn add(&mut self, index: usize, segment: i32, figures: &NodeFigures) {
        self.nodes[index].add(segment, figures);
        let sender = self.input(index).filter(|_| figures.has(NodeMark::Sends));
        let slice = self.tree.nodes[sender.unwrap_or(index)].slice;
        self.slices.entry(slice).or_default().read.insert(segment);
    }

    /// Gives a motion's child the rows that the motion has received, if its own are less complete. A slice that was
    /// over before its first reading has none.
    fn count_senders_by_receivers(&mut self, motion: usize) {
        let node = &self.tree.nodes[motion];
        let Some(child) = self.input(motion).filter(|_| node.kind == "Motion") else { return };
        let received = &self.nodes[motion];
        let Some(rows) = (if node.is_broadcast() { received.max } else { received.sum }).get(Figure::Rows)
        else {
            return;
        };
        // A receiver that was over before its first reading has had an unknown part of the rows.
        if !node.is_broadcast() && received.counting < node.segments {
            return;
        }
        let has_all = received.finished >= node.segments.max(1);
        let senders = self.tree.nodes[child].segments.max(1);
        let sent = &mut self.nodes[child];
        if sent.counting < senders || sent.sum[Figure::Rows] < rows {
            sent.sum.set(Figure::Rows, rows.max(sent.sum[Figure::Rows]));
            sent.sum.set(Figure::Loops, senders.into());
            sent.counting = senders;
        }
        if has_all {
            sent.finished = sent.counting;
        }
    }

    /// Estimates the nodes' parts in the work of the processes that had ended before their first reading.
    fn share_out_unseen_work(&mut self) {
        let weight = |index: usize| self.tree.weight(index, &self.children[index], &self.nodes[index].max);
        let weights: Vec<_> = (0..self.nodes.len()).map(weight).collect();
        for (&number, slice) in self.slices.iter().filter(|(_, slice)| !slice.is_running) {
            let unseen = slice.cpu.iter().filter(|(segment, _)| !slice.read.contains(segment));
            let cpu: f64 = unseen.map(|(_, &cpu)| cpu as f64).sum();
            let nodes = &self.tree.nodes;
            let own =
                (0..nodes.len()).filter(|&index| nodes[index].slice == number && nodes[index].segments != 0);
            let scans = own.clone().filter(|&index| nodes[index].table.is_some());
            let [of_all, of_scans] = [
                own.clone().map(|index| weights[index]).sum::<f64>(),
                scans.map(|index| weights[index]).sum(),
            ];
            for index in own.filter(|_| cpu > 0.0) {
                let figures = &mut self.nodes[index].sum;
                figures.add(Figure::Cpu, whole(cpu * weights[index] / of_all));
                figures.add(Figure::EarlyCpu, whole(cpu * weights[index] / of_all));
                if nodes[index].table.is_some() {
                    figures.add(
                        Figure::TableBytes,
                        whole(slice.unseen_bytes as f64 * weights[index] / of_scans),
                    );
                    figures.set(Figure::TableRows, figures[Figure::TableRows].max(figures[Figure::Rows]));
                    figures.mark(NodeMark::ReadsEstimated);
                }
            }
        }
    }

    /// A node's first child that is no subplan.
    pub fn input(&self, index: usize) -> Option<usize> {
        self.inputs(index).next()
    }

    /// A node's children that are no subplans.
    pub fn inputs(&self, index: usize) -> impl Iterator<Item = usize> {
        self.children[index].iter().copied().filter(|&child| self.tree.nodes[child].label.is_empty())
    }

    /// All the CPU time that samples have found.
    pub fn sampled_cpu(&self) -> u64 {
        self.nodes
            .iter()
            .chain([&self.outside])
            .map(|node| node.sum[Figure::Cpu])
            .fold(0, u64::saturating_add)
    }

    /// How far a node has got by its own state, over all segments. `None` if it is at work and has no position.
    pub fn position(&self, index: usize) -> Option<f64> {
        let parts = &self.nodes[index].segments;
        let slice = self.slices.get(&self.tree.nodes[index].slice)?;
        if slice.is_done() && self.tree.nodes[index].segments != 0 {
            return Some(1.0);
        }
        if slice.read.is_empty() {
            return None;
        }
        // The segments that have not begun the node count as having as much to do as the others.
        let placed = parts.iter().filter(|part| part.position().is_some());
        if placed.clone().count() < parts.len() && parts.iter().all(|part| part.total == 0) {
            return None;
        }
        let share = (placed.clone().count() as f64 / slice.read.len() as f64).min(1.0);
        let total: f64 = placed.clone().map(|part| part.total as f64).sum();
        let done: f64 = placed.map(|part| part.position().unwrap_or(0.0) * part.total as f64).sum();
        Some(if total > 0.0 { share * done / total } else { share })
    }
}
