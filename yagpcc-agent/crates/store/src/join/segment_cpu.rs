//! Counts the CPU time that sessions have used on each segment, as their statements run.

use foldhash::HashMap;
use yagpcc_model::{PackedSlices, SegmentWork};

/// Nanoseconds of CPU time by the segment's index.
type CpuBySegment = HashMap<i32, u64>;

/// The CPU time of each server's segments, by the pid of the server that takes the clients. It only rises.
#[derive(Debug, Default)]
pub struct SegmentCpuTotals(HashMap<i32, CpuBySegment>);

/// What the totals already have of one gang's running slices. A slice brings all of its time again when it finishes.
#[derive(Debug, Default)]
pub struct CountedCpu(CpuBySegment);

impl CountedCpu {
    /// Leaves out what running slices have used so far, because that was before the agent watched.
    pub fn skip(&mut self, slices: &PackedSlices) {
        for stats in slices.packed_stats() {
            add(&mut self.0, stats.executor.segment.index, stats.cpu());
        }
    }
}

fn add(cpu: &mut CpuBySegment, index: i32, nanos: u64) {
    let sum = cpu.entry(index).or_default();
    *sum = sum.saturating_add(nanos);
}

impl SegmentCpuTotals {
    pub fn of(&self, postmaster: i32, index: i32) -> u64 {
        self.0.get(&postmaster).and_then(|segments| segments.get(&index)).copied().unwrap_or(0)
    }

    pub fn add(&mut self, postmaster: i32, index: i32, nanos: u64) {
        add(self.0.entry(postmaster).or_default(), index, nanos);
    }

    /// Adds finished slices, less what has been counted while they ran.
    pub fn add_finished(&mut self, postmaster: i32, slices: &PackedSlices, counted: &mut CountedCpu) {
        let totals = self.0.entry(postmaster).or_default();
        for stats in slices.packed_stats() {
            let index = stats.executor.segment.index;
            let mut nanos = stats.cpu();
            if let Some(ahead) = counted.0.get_mut(&index) {
                let repeated = nanos.min(*ahead);
                *ahead -= repeated;
                nanos -= repeated;
            }
            add(totals, index, nanos);
        }
    }

    /// Adds what a gang's running slices have used since the last call.
    pub fn add_running(&mut self, postmaster: i32, running: &SegmentWork, counted: &mut CountedCpu) {
        let mut used = CpuBySegment::default();
        for stats in running.running().flat_map(|(_, slices)| slices.packed_stats()) {
            add(&mut used, stats.executor.segment.index, stats.cpu());
        }
        for (index, nanos) in used {
            let ahead = counted.0.entry(index).or_default();
            self.add(postmaster, index, nanos.saturating_sub(*ahead));
            *ahead = nanos.max(*ahead);
        }
    }

    /// Forgets the servers that have stopped.
    pub fn retain(&mut self, is_running: impl Fn(i32) -> bool) {
        self.0.retain(|&postmaster, _| is_running(postmaster));
    }
}
