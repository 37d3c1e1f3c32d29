//! A process's counters at one moment. Every figure is the difference between two of these.

use std::ops::{Index, IndexMut};

use yagpcc_model::{Metric, MetricSet, Metrics};

/// The metrics that a process counts for itself come first in the table.
const COUNTED: usize = Metric::SpillBytes as usize + 1;

/// [`MetricSet::MEMORY`] as an array, which a loop on the hot path unrolls.
pub const MEMORY: [Metric; 5] =
    [Metric::Vsize, Metric::Rss, Metric::VmSize, Metric::VmPeak, Metric::PrivateBytes];

/// The names under which checkpoints store the figures that are no metrics.
const QUEUED: &str = "queued";
const WORKERS_LIVED: &str = "workersLived";
const PROGRAMS_CPU: &str = "programsCpu";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    counted: [u64; COUNTED],
    /// Nanoseconds on a run queue.
    pub queued: u64,
    /// How long the parallel workers that are in the other figures have lived.
    pub workers_lived: u64,
    /// The part of the CPU time that programs used which the process started.
    pub programs_cpu: u64,
}

/// A program that a process has not waited for yet, with all that it has started.
#[derive(Clone, Debug)]
pub struct Program {
    pub pid: i32,
    pub used: Reading,
}

/// What the programs that a process has not waited for yet have used.
#[derive(Clone, Debug, Default)]
pub struct Programs {
    pub all: Reading,
    /// The one of them that was started last.
    pub newest: Option<Box<Program>>,
}

impl Index<Metric> for Reading {
    type Output = u64;

    fn index(&self, metric: Metric) -> &u64 {
        &self.counted[metric as usize]
    }
}

impl IndexMut<Metric> for Reading {
    fn index_mut(&mut self, metric: Metric) -> &mut u64 {
        &mut self.counted[metric as usize]
    }
}

impl Reading {
    /// The `N` metrics from `first` on.
    #[inline]
    pub fn run<const N: usize>(&mut self, first: Metric) -> &mut [u64; N] {
        self.counted[first as usize..].first_chunk_mut().expect("the run lies within the counted metrics")
    }

    /// Adds a helper process's counters. Memory stays a maximum.
    pub fn absorb(&mut self, other: &Self) {
        for (index, metric) in Metric::ALL[..COUNTED].iter().enumerate() {
            self.counted[index] = metric.merge().apply(self.counted[index], other.counted[index]);
        }
        self.queued = self.queued.wrapping_add(other.queued);
        self.workers_lived = self.workers_lived.wrapping_add(other.workers_lived);
        self.programs_cpu = self.programs_cpu.wrapping_add(other.programs_cpu);
    }

    /// Adds the user and the kernel nanoseconds of programs that the process started.
    pub fn add_programs(&mut self, user: u64, kernel: u64) {
        let mut programs = Self { programs_cpu: user.wrapping_add(kernel), ..Self::default() };
        *programs.run(Metric::Cpu) = [programs.programs_cpu, user, kernel];
        self.absorb(&programs);
    }

    /// The CPU time without that of its programs, as the process's own clock has it.
    pub fn own_cpu(&self) -> u64 {
        self[Metric::Cpu].saturating_sub(self.programs_cpu)
    }

    /// Moves a baseline forward by what was used between two later readings, which so is left out.
    pub fn skip(&mut self, from: &Self, to: &Self) {
        self.absorb(&Self::between(from, to));
    }

    /// What was used between two readings, with no memory.
    pub fn between(from: &Self, to: &Self) -> Self {
        let mut used = Self {
            queued: to.queued.saturating_sub(from.queued),
            workers_lived: to.workers_lived.saturating_sub(from.workers_lived),
            programs_cpu: to.programs_cpu.saturating_sub(from.programs_cpu),
            ..Self::default()
        };
        MetricSet::COUNTERS.iter().for_each(|metric| used[metric] = to[metric].saturating_sub(from[metric]));
        used
    }

    /// These metrics and the three figures beside them, each under its name.
    pub fn by_name(&self, metrics: MetricSet) -> impl Iterator<Item = (&'static str, u64)> {
        let beside =
            [(QUEUED, self.queued), (WORKERS_LIVED, self.workers_lived), (PROGRAMS_CPU, self.programs_cpu)];
        metrics.iter().map(|metric| (metric.name(), self[metric])).chain(beside)
    }

    /// This reading, with each figure replaced that `find` has under its name.
    #[must_use]
    pub fn with_named(&self, find: impl Fn(&str) -> Option<u64>) -> Self {
        let mut reading = Self {
            queued: find(QUEUED).unwrap_or(self.queued),
            workers_lived: find(WORKERS_LIVED).unwrap_or(self.workers_lived),
            programs_cpu: find(PROGRAMS_CPU).unwrap_or(self.programs_cpu),
            ..*self
        };
        for metric in (MetricSet::COUNTERS | MetricSet::MEMORY).iter() {
            reading[metric] = find(metric.name()).unwrap_or(self[metric]);
        }
        reading
    }

    /// Raises the memory figures to those of `other`.
    pub fn keep_peaks(&mut self, other: &Self) {
        MetricSet::MEMORY.iter().for_each(|metric| self[metric] = self[metric].max(other[metric]));
    }

    /// What was used since `baseline`, with memory as it is now.
    pub fn since(&self, baseline: &Self) -> Metrics {
        let mut used = Metrics::default();
        for (used, (now, before)) in
            used.first_mut::<COUNTED>().iter_mut().zip(self.counted.iter().zip(&baseline.counted))
        {
            *used = now.saturating_sub(*before);
        }
        for metric in MEMORY {
            used[metric] = self[metric];
        }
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
        used
    }

    /// What was used since `baseline`, in `nanos` of the process's own time.
    #[inline]
    pub fn over(&self, baseline: &Self, nanos: u64) -> Metrics {
        let mut used = self.since(baseline);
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

/// The block times that are zero only because `track_io_timing` is off.
pub fn untimed(used: &Metrics) -> MetricSet {
    let blocks = [
        (Metric::BlockReadTime, Metric::SharedRead, Metric::LocalRead),
        (Metric::BlockWriteTime, Metric::SharedWritten, Metric::LocalWritten),
    ];
    let untimed = blocks
        .into_iter()
        .filter(|&(time, shared, local)| used[time] == 0 && used[shared] | used[local] != 0);
    untimed.fold(MetricSet::NONE, |set, (time, ..)| set | time)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(cpu: [u64; 3], rss: u64) -> Reading {
        let mut reading = Reading::default();
        *reading.run(Metric::Cpu) = cpu;
        reading[Metric::Rss] = rss;
        reading
    }

    #[test]
    fn the_split_adds_up_to_the_exact_time_with_or_without_ticks() {
        let split =
            |used: Metrics| [Metric::Cpu, Metric::UserCpu, Metric::KernelCpu, Metric::Rss].map(|m| used[m]);
        let before = reading([1000, 300, 100], 9);
        assert_eq!(split(reading([1100, 300, 104], 7).since(&before)), [100, 0, 100, 7]);
        assert_eq!(split(reading([1100, 300, 100], 7).since(&before)), [100, 75, 25, 7]);
        assert_eq!(split(reading([999, 0, 0], 7).since(&before)), [0, 0, 0, 7]);
    }
}
