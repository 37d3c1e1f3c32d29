//! What a polled backend has used in all, with its programs, its parallel workers and its temporary files.

use foldhash::HashMap;
use yagpcc_model::{Metric, MetricSet};
use yagpcc_tracker::ProcessCounters;

use super::{
    counters,
    files::CounterFiles,
    programs::PolledPrograms,
    spill::{SpillFiles, SpillHistory, SpillOwner},
};

/// Between statements, memory is read again only after this much work.
const MEMORY_EVERY_CPU_NANOS: u64 = 5_000_000;

/// The two pids of a process, which differ if its server runs in a container.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PidPair {
    pub host: i32,
    /// The pid that its server knows.
    pub own: i32,
}

/// What a backend is doing when it is measured. An idle one is read more cheaply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BackendLoad {
    Idle,
    InStatement,
}

/// What measuring a backend has found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measurement {
    Gone,
    Unchanged,
    Changed,
}

/// The counters of one polled backend and of all that works for it.
pub struct BackendUsage {
    pub pids: PidPair,
    /// The process's own counters.
    pub own: ProcessCounters,
    /// The process's counters with those of its programs and workers, and with its spill.
    pub total: ProcessCounters,
    /// A cancel request is on its way to the process.
    pub interrupt_pending: bool,
    /// Its I/O counters may be read.
    pub has_io: bool,
    counter_files: CounterFiles,
    /// Its CPU time when its memory was last read.
    memory_read_at: u64,
    programs: PolledPrograms,
    /// What the programs that it has not waited for have used, as last read.
    programs_used: ProcessCounters,
    /// What it was doing when it was last measured.
    last_load: BackendLoad,
    workers: HashMap<PidPair, ProcessCounters>,
    /// The sum over the workers that are gone, as last seen.
    departed_workers: ProcessCounters,
    files: SpillHistory,
}

impl BackendUsage {
    /// Reads a backend for the first time. `None` if it is gone.
    pub fn read(pids: PidPair) -> Option<Self> {
        let reading = counters::read(pids.host)?;
        let mut programs = PolledPrograms::default();
        let programs_used = programs.read(pids.host).all;
        let mut total = reading.counters;
        total.merge(&programs_used);
        Some(Self {
            pids,
            own: ProcessCounters::default(),
            total,
            interrupt_pending: false,
            has_io: reading.has_io,
            counter_files: CounterFiles::of(pids.host),
            memory_read_at: 0,
            programs,
            programs_used,
            last_load: BackendLoad::Idle,
            workers: HashMap::default(),
            departed_workers: ProcessCounters::default(),
            files: SpillHistory::default(),
        })
    }

    /// Notes a parallel worker that has lived for this many nanoseconds.
    pub fn add_worker(&mut self, pids: PidPair, lived: u64) {
        self.workers.entry(pids).or_default().workers_lived = lived;
    }

    pub fn has_workers(&self) -> bool {
        !self.workers.is_empty()
    }

    pub fn has_files(&self) -> bool {
        self.files.has_files()
    }

    /// The total without the live workers, programs and files, which another source would find for itself.
    pub fn settled(&self) -> ProcessCounters {
        let mut settled = self.own;
        settled.merge(&self.departed_workers);
        settled.set_spill(self.files.deleted());
        settled
    }

    /// Reads the counters again.
    pub fn measure(&mut self, load: BackendLoad, spill: &SpillFiles) -> Measurement {
        let Some(cpu) = counters::cpu_time(self.pids.host) else { return Measurement::Gone };
        // Most have not run at all.
        let has_run = cpu != self.own.own_cpu();
        if has_run && self.read_own(cpu, load).is_none() {
            return Measurement::Gone;
        }
        let programs_before = self.programs_used;
        // A backend that has not run since its programs were last looked for has started none.
        let may_have_changed = match load {
            BackendLoad::InStatement => {
                has_run || self.programs.has_any() || self.last_load == BackendLoad::Idle
            }
            BackendLoad::Idle => has_run && self.programs.has_any(),
        };
        self.last_load = load;
        if may_have_changed {
            self.programs_used = self.programs.read(self.pids.host).all;
        }
        if !has_run && self.programs_used == programs_before && !self.has_workers() && !self.has_files() {
            return Measurement::Unchanged;
        }
        self.read_workers();
        self.total = self.own;
        self.total.merge(&self.programs_used);
        for worker in self.workers.values() {
            self.total.merge(worker);
        }
        let owners = self.workers.keys().chain([&self.pids]).map(|pids| SpillOwner::Process(pids.own));
        self.total.set_spill(self.files.update(owners.flat_map(|owner| spill.of(owner))));
        self.total.merge(&self.departed_workers);
        Measurement::Changed
    }

    /// Reads the process's own counters, given its CPU time. `None` if it is gone.
    fn read_own(&mut self, cpu: u64, load: BackendLoad) -> Option<()> {
        let needs_memory = load == BackendLoad::InStatement
            || self.memory_read_at == 0
            || cpu.saturating_sub(self.memory_read_at) > MEMORY_EVERY_CPU_NANOS;
        let reading = if needs_memory {
            let reading = counters::read_all(&mut self.counter_files)?;
            self.memory_read_at = cpu;
            reading
        } else {
            counters::read_again(&mut self.counter_files, &self.own, cpu)
        };
        self.own = reading.counters;
        self.interrupt_pending = reading.interrupt_pending;
        // The first reading keeps no file open, so a backend that stays idle takes no room from a busy one.
        self.counter_files.keep_open();
        Some(())
    }

    fn read_workers(&mut self) {
        self.workers.retain(|pids, last| match counters::read(pids.host) {
            // With less CPU time than before, it would be another process with the same pid.
            Some(now) if now.counters[Metric::Cpu] >= last[Metric::Cpu] => {
                let lived = last.workers_lived;
                *last = now.counters;
                last.workers_lived = lived;
                true
            }
            _ => {
                last.clear(MetricSet::MEMORY);
                self.departed_workers.merge(last);
                false
            }
        });
    }
}
