//! A process's cumulative counters, and the arithmetic on them.
//!
//! A metric in `MetricSet::COUNTERS` or `MetricSet::MEMORY` has a place here by that alone. A source fills it
//! in with one line, such as `counters[Metric::Rss] = pages`.

use std::ops::{Add, AddAssign, Index, IndexMut};

use yagpcc_model::{Metric, MetricSet, Metrics};

/// `MetricSet::MEMORY` as an array, which a loop on the hot path unrolls.
pub const MEMORY: [Metric; 5] =
    [Metric::Vsize, Metric::Rss, Metric::VmSize, Metric::VmPeak, Metric::PrivateBytes];

/// For each metric, how many of those before it a process counts for itself. The last entry is their number.
const SLOTS: [usize; Metric::ALL.len() + 1] = {
    let mut slots = [0; Metric::ALL.len() + 1];
    let mut index = 0;
    while index < Metric::ALL.len() {
        slots[index + 1] = slots[index] + is_counted(Metric::ALL[index]) as usize;
        index += 1;
    }
    slots
};

/// The metrics that a process counts for itself, each at its slot.
const COUNTED: [Metric; SLOTS[Metric::ALL.len()]] = {
    let mut counted = [Metric::Cpu; SLOTS[Metric::ALL.len()]];
    let mut index = 0;
    while index < Metric::ALL.len() {
        if is_counted(Metric::ALL[index]) {
            counted[SLOTS[index]] = Metric::ALL[index];
        }
        index += 1;
    }
    counted
};

const fn is_counted(metric: Metric) -> bool {
    MetricSet::COUNTERS.contains(metric) || MetricSet::MEMORY.contains(metric)
}

#[inline]
fn slot(metric: Metric) -> usize {
    debug_assert!(is_counted(metric), "no process counts {metric:?} for itself");
    SLOTS[metric as usize]
}

// The names under which checkpoints store the figures that are no metrics.
const QUEUED: &str = "queued";
const WORKERS_LIVED: &str = "workersLived";
const PROGRAMS_CPU: &str = "programsCpu";

/// What a process has used since it began, and its memory now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessCounters {
    counted: [u64; COUNTED.len()],
    /// Nanoseconds spent on a run queue.
    pub queued: u64,
    /// The summed lifetimes of the parallel workers that are included in the other figures.
    pub workers_lived: u64,
    /// The part of the CPU time that was used by programs which the process started.
    pub programs_cpu: u64,
}

impl Default for ProcessCounters {
    fn default() -> Self {
        Self { counted: [0; COUNTED.len()], queued: 0, workers_lived: 0, programs_cpu: 0 }
    }
}

/// A program that a process has started and not yet waited for.
#[derive(Clone, Debug)]
pub struct ChildProgram {
    pub pid: i32,
    /// What the program and its descendants have used.
    pub used: ProcessCounters,
}

/// A number of temporary files, and their size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SpillTotals {
    pub files: u64,
    pub bytes: u64,
}

impl Add for SpillTotals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { files: self.files + other.files, bytes: self.bytes + other.bytes }
    }
}

impl AddAssign for SpillTotals {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Index<Metric> for ProcessCounters {
    type Output = u64;

    #[inline]
    fn index(&self, metric: Metric) -> &u64 {
        &self.counted[slot(metric)]
    }
}

impl IndexMut<Metric> for ProcessCounters {
    #[inline]
    fn index_mut(&mut self, metric: Metric) -> &mut u64 {
        &mut self.counted[slot(metric)]
    }
}

impl ProcessCounters {
    /// Sets `first` and the metrics that follow it in the metric table.
    #[inline]
    pub fn set_from(&mut self, first: Metric, values: &[u64]) {
        self.counted[slot(first)..][..values.len()].copy_from_slice(values);
    }

    pub fn clear(&mut self, metrics: MetricSet) {
        for metric in metrics.iter() {
            self[metric] = 0;
        }
    }

    pub fn spill(&self) -> SpillTotals {
        SpillTotals { files: self[Metric::SpillFiles], bytes: self[Metric::SpillBytes] }
    }

    #[inline]
    pub fn set_spill(&mut self, spill: SpillTotals) {
        self[Metric::SpillFiles] = spill.files;
        self[Metric::SpillBytes] = spill.bytes;
    }

    /// Adds another process's counters. Memory becomes the larger of the two.
    pub fn merge(&mut self, other: &Self) {
        for (slot, metric) in COUNTED.iter().enumerate() {
            self.counted[slot] = metric.merge().apply(self.counted[slot], other.counted[slot]);
        }
        self.queued = self.queued.wrapping_add(other.queued);
        self.workers_lived = self.workers_lived.wrapping_add(other.workers_lived);
        self.programs_cpu = self.programs_cpu.wrapping_add(other.programs_cpu);
    }

    /// Adds the user and the kernel nanoseconds of programs that the process started.
    pub fn add_program_cpu(&mut self, user: u64, kernel: u64) {
        let mut programs = Self { programs_cpu: user.wrapping_add(kernel), ..Self::default() };
        programs[Metric::Cpu] = programs.programs_cpu;
        programs[Metric::UserCpu] = user;
        programs[Metric::KernelCpu] = kernel;
        self.merge(&programs);
    }

    /// The CPU time without that of the process's programs, as its own clock has it.
    pub fn own_cpu(&self) -> u64 {
        self[Metric::Cpu].saturating_sub(self.programs_cpu)
    }

    /// What was used between two readings. The result has no memory figures.
    pub fn between(from: &Self, to: &Self) -> Self {
        let mut used = Self {
            queued: to.queued.saturating_sub(from.queued),
            workers_lived: to.workers_lived.saturating_sub(from.workers_lived),
            programs_cpu: to.programs_cpu.saturating_sub(from.programs_cpu),
            ..Self::default()
        };
        for metric in MetricSet::COUNTERS.iter() {
            used[metric] = to[metric].saturating_sub(from[metric]);
        }
        used
    }

    /// Lists `metrics` and the three figures that are no metrics, each under its name.
    pub(crate) fn by_name(&self, metrics: MetricSet) -> impl Iterator<Item = (&'static str, u64)> {
        let others =
            [(QUEUED, self.queued), (WORKERS_LIVED, self.workers_lived), (PROGRAMS_CPU, self.programs_cpu)];
        metrics.iter().map(|metric| (metric.name(), self[metric])).chain(others)
    }

    /// A copy in which each figure that `find` has under its name is replaced.
    #[must_use]
    pub fn with_named(&self, find: impl Fn(&str) -> Option<u64>) -> Self {
        Self {
            counted: COUNTED.map(|metric| find(metric.name()).unwrap_or(self[metric])),
            queued: find(QUEUED).unwrap_or(self.queued),
            workers_lived: find(WORKERS_LIVED).unwrap_or(self.workers_lived),
            programs_cpu: find(PROGRAMS_CPU).unwrap_or(self.programs_cpu),
        }
    }

    /// Raises the memory figures to those of `other`.
    pub fn keep_peaks(&mut self, other: &Self) {
        for metric in MEMORY {
            self[metric] = self[metric].max(other[metric]);
        }
    }

    /// What was used since `baseline`, with memory as it is now.
    pub fn used_since(&self, baseline: &Self) -> Metrics {
        let mut used = Metrics::default();
        for (slot, &metric) in COUNTED.iter().enumerate() {
            used[metric] = self.counted[slot].saturating_sub(baseline.counted[slot]);
        }
        for metric in MEMORY {
            used[metric] = self[metric];
        }
        self.split_cpu(&mut used);
        used
    }

    /// Scales the user and the kernel time so that they add up to the exact CPU time.
    #[inline]
    fn split_cpu(&self, used: &mut Metrics) {
        // The kernel splits CPU time by where its timer ticks fell. If none fell in this span,
        // the process's whole life is the best guide.
        let (user, kernel) = match (used[Metric::UserCpu], used[Metric::KernelCpu]) {
            (0, 0) => (self[Metric::UserCpu], self[Metric::KernelCpu]),
            ticks => ticks,
        };
        let cpu = used[Metric::Cpu];
        let in_kernel =
            (u128::from(cpu) * u128::from(kernel)).checked_div(u128::from(user) + u128::from(kernel));
        used[Metric::KernelCpu] = in_kernel.map_or(0, |nanos| nanos.try_into().unwrap_or(cpu));
        used[Metric::UserCpu] = cpu - used[Metric::KernelCpu];
    }

    /// Like [`Self::used_since`], and with the process time and the CPU wait of a span of `nanos`.
    #[inline]
    pub fn used_over(&self, baseline: &Self, nanos: u64) -> Metrics {
        let mut used = self.used_since(baseline);
        // Workers and programs run beside the process, so their time comes on top of its own.
        let workers = self.workers_lived.saturating_sub(baseline.workers_lived);
        let programs = self.programs_cpu.saturating_sub(baseline.programs_cpu);
        used[Metric::ProcessTime] = nanos.saturating_add(workers).saturating_add(programs);
        // The wait to be woken for a statement comes before that statement is received.
        let off_cpu = used[Metric::ProcessTime].saturating_sub(used[Metric::Cpu]);
        used[Metric::CpuWait] = self.queued.saturating_sub(baseline.queued).min(off_cpu);
        used
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counters(cpu: [u64; 3], rss: u64) -> ProcessCounters {
        let mut counters = ProcessCounters::default();
        counters.set_from(Metric::Cpu, &cpu);
        counters[Metric::Rss] = rss;
        counters
    }

    #[test]
    fn the_split_adds_up_to_the_exact_time_with_or_without_ticks() {
        let before = counters([1000, 300, 100], 9);
        let split = |now: ProcessCounters| {
            let used = now.used_since(&before);
            [Metric::Cpu, Metric::UserCpu, Metric::KernelCpu, Metric::Rss].map(|metric| used[metric])
        };
        assert_eq!(split(counters([1100, 300, 104], 7)), [100, 0, 100, 7]);
        assert_eq!(split(counters([1100, 300, 100], 7)), [100, 75, 25, 7]);
        assert_eq!(split(counters([999, 0, 0], 7)), [0, 0, 0, 7]);
    }
}
