//! One moment in a process's life.

use yagpcc_common::{ProbeGeneration, ProbeSet, Window};
use yagpcc_model::{Level, Metric, MetricSet, Metrics};

use crate::counters::{MEMORY, ProcessCounters};

/// A process's counters at one moment, as a probe or a sample read them.
#[derive(Clone, Copy, Debug, Default)]
pub struct CounterSnapshot {
    /// The monotonic time, in nanoseconds.
    pub at: u64,
    /// The probes that were attached. If two snapshots differ in this, events between them may be missing.
    pub generation: ProbeGeneration,
    pub window: Window,
    /// The change count of the process's status entry, if that was read. It rises by a few with each statement.
    pub changes: Option<u32>,
    pub counters: ProcessCounters,
    /// The server's own counters could not be read, and are those of the snapshot before.
    pub server_counters_stale: bool,
    /// How many of a backend's parallel workers have failed so far. Its tracker fills this in.
    pub failed_workers: u32,
    /// Greenplum's `gp_session_id`.
    pub session: i32,
    /// Greenplum's `gp_command_count`.
    pub ccnt: i32,
    /// The pid of the newest child that the process has not waited for. It is 0 if there is none, and in a
    /// sample.
    pub newest_child: i32,
}

/// What a process has done between two snapshots.
#[derive(Clone, Copy, Debug)]
pub struct WorkDone {
    /// How many times it has used a block, whether or not that was in a cache.
    pub blocks: u64,
    pub cpu: u64,
}

impl CounterSnapshot {
    pub fn work_since(&self, earlier: &Self) -> WorkDone {
        let since = |metric| self.counters[metric].saturating_sub(earlier.counters[metric]);
        let uses = [Metric::SharedHit, Metric::SharedRead, Metric::LocalHit, Metric::LocalRead];
        WorkDone { blocks: uses.into_iter().map(since).sum(), cpu: since(Metric::Cpu) }
    }

    /// Whether no uprobe was attached to statements.
    pub(crate) fn is_lean(&self) -> bool {
        self.generation.probe_set() <= ProbeSet::Lean
    }

    /// Whether most statements passed with no hook at all.
    pub(crate) fn is_sampled(&self) -> bool {
        self.generation.probe_set() == ProbeSet::Sampled
    }

    /// The level of a statement that no uprobe has followed.
    pub(crate) fn untraced_level(&self) -> Level {
        if self.is_sampled() { Level::Sampled } else { Level::Lean }
    }

    /// Whether the process has started a program since `begin` and has not waited for it. What that program
    /// uses is in no counter of the process.
    pub(crate) const fn has_left_program_since(&self, begin: &Self) -> bool {
        self.newest_child != 0 && self.newest_child != begin.newest_child
    }

    /// What the process has used since `begin`.
    #[inline]
    pub(crate) fn since(&self, begin: &Self) -> Metrics {
        self.counters.used_over(&begin.counters, self.at.saturating_sub(begin.at))
    }

    /// Copies from the snapshot before whatever could not be read for this one.
    #[inline]
    pub(crate) fn complete_from(&mut self, before: &Self) {
        if self.counters[Metric::Vsize] == 0 {
            for metric in MEMORY {
                self.counters[metric] = before.counters[metric];
            }
        }
        // A probe reads the programs' time exactly, and `/proc` rounds it down.
        if self.counters.programs_cpu < before.counters.programs_cpu {
            self.counters[Metric::Cpu] = self.counters.own_cpu() + before.counters.programs_cpu;
            self.counters.programs_cpu = before.counters.programs_cpu;
        }
        if self.server_counters_stale {
            for metric in MetricSet::SERVER_COUNTERS.iter() {
                self.counters[metric] = before.counters[metric];
            }
        }
    }
}
