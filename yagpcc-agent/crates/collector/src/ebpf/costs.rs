//! What one hit of each kind of probe costs on this host.
//!
//! Traps and interrupts cost several times more in some virtual machines than on bare metal, so the agent times
//! them on its own threads. The programs time some of their own records.

use std::{io, thread};

use perf_event::{Builder, events::Software};
use procfs::process::Process;
use yagpcc_common::Stats;

use super::{
    hooks::{Hook, HookGroup},
    own_uprobe,
};
use crate::clock::{MILLISECOND, SECOND, monotonic};

/// The timing of uprobes waits this long, since removing them would hold up the attaching of the first ones.
const MEASURE_AFTER_NANOS: u64 = 3 * SECOND;

/// The period of the timer whose interrupts are timed.
const TIMER_PERIOD_NANOS: u64 = 100_000;

/// A record costs its backend this many times what the program times of it. The rest is the hooks' other work,
/// and the cache lines that the backend has to fetch again.
const RECORD_COST_FACTOR: f64 = 2.8;
/// A trap or an interrupt is timed in a loop, with everything in the cache. Under load it costs as much again, up to
/// this. A longer one is the hypervisor's work, which takes no more of the backend's cache lines.
const MAX_CACHE_NANOS: f64 = 5_000.0;
/// A hook that turns a process away costs this share of a record.
const REJECTION_SHARE: f64 = 0.04;
/// The records' mean is over about this many timings.
const TIMINGS_IN_MEAN: f64 = 256.0;

/// What a uprobe's trap costs, in nanoseconds.
#[derive(Clone, Copy, Debug)]
struct TrapCosts {
    /// On an instruction that the kernel emulates.
    emulated: f64,
    /// On one that it must single-step.
    single_stepped: f64,
}

/// These hold until the host's own are known.
const TYPICAL_TRAPS: TrapCosts = TrapCosts { emulated: 700.0, single_stepped: 4_000.0 };
const TYPICAL_INTERRUPT_NANOS: f64 = 4_000.0;
const TYPICAL_RECORD_NANOS: f64 = 900.0;

enum Measurement {
    DueAt(u64),
    Running(thread::JoinHandle<io::Result<TrapCosts>>),
    Over,
}

/// The nanoseconds that hits cost.
pub struct HitCosts {
    traps: TrapCosts,
    interrupt: f64,
    /// The mean of the programs' own timings of a round trip's record.
    record: f64,
    measurement: Measurement,
}

impl HitCosts {
    /// Times an interrupt, which takes a few milliseconds. The period of the first ticks depends on that.
    pub fn new(now: u64) -> Self {
        let interrupt = time_interrupt()
            .inspect(|nanos| tracing::debug!("an interrupt costs {nanos} ns"))
            .inspect_err(|error| tracing::debug!("an interrupt's cost is taken as typical: {error}"))
            .unwrap_or(TYPICAL_INTERRUPT_NANOS);
        let measurement = Measurement::DueAt(now + MEASURE_AFTER_NANOS);
        Self { traps: TYPICAL_TRAPS, interrupt, record: TYPICAL_RECORD_NANOS, measurement }
    }

    /// Takes in the programs' timings between two readings of their counts, and the agent's own when they are done.
    pub fn update(&mut self, before: &Stats, after: &Stats, now: u64) {
        let timed = after.timed.saturating_sub(before.timed) as f64;
        let nanos = after.timed_nanos.saturating_sub(before.timed_nanos) as f64;
        self.record = (self.record * TIMINGS_IN_MEAN + nanos) / (TIMINGS_IN_MEAN + timed);

        self.measurement = match std::mem::replace(&mut self.measurement, Measurement::Over) {
            Measurement::DueAt(due) if now >= due => {
                let thread = thread::Builder::new().name("hit-costs".into()).spawn(time_traps);
                thread.map_or(Measurement::Over, Measurement::Running)
            }
            Measurement::Running(thread) if thread.is_finished() => {
                match thread.join() {
                    Ok(Ok(traps)) => self.traps = traps,
                    Ok(Err(error)) => tracing::debug!("the uprobes' costs are taken as typical: {error}"),
                    Err(_) => {}
                }
                tracing::debug!("the uprobes cost {:?}", self.traps);
                Measurement::Over
            }
            other => other,
        };
    }

    /// What writing a record costs.
    pub fn record(&self) -> f64 {
        self.record * RECORD_COST_FACTOR
    }

    /// What a hit of a hook costs, apart from any record that it writes.
    pub fn hit(&self, hook: &Hook, is_single_stepped: bool) -> f64 {
        let entry = match hook.group {
            HookGroup::Ticks => self.interrupt,
            _ if !hook.is_uprobe() => 0.0,
            _ if is_single_stepped => self.traps.single_stepped,
            _ => self.traps.emulated,
        };
        entry + entry.min(MAX_CACHE_NANOS) + self.record() * REJECTION_SHARE
    }
}

/// Functions whose first instructions are known ones.
mod targets {
    /// Opens with an instruction that the kernel emulates under a uprobe.
    #[unsafe(naked)]
    // SAFETY: it leaves the stack and every register as it found them.
    pub extern "C" fn emulated() {
        #[cfg(target_arch = "x86_64")]
        core::arch::naked_asm!("push rbp", "pop rbp", "ret");
        #[cfg(target_arch = "aarch64")]
        core::arch::naked_asm!("b 1f", "1: ret");
    }

    /// Opens with an instruction that the kernel single-steps under a uprobe.
    #[unsafe(naked)]
    // SAFETY: it changes only a register that a callee may.
    pub extern "C" fn single_stepped() {
        #[cfg(target_arch = "x86_64")]
        core::arch::naked_asm!("mov rax, rdi", "ret");
        #[cfg(target_arch = "aarch64")]
        core::arch::naked_asm!("add x9, x0, 1", "ret");
    }
}

fn time_traps() -> io::Result<TrapCosts> {
    Ok(TrapCosts {
        emulated: time_trap(targets::emulated)?,
        single_stepped: time_trap(targets::single_stepped)?,
    })
}

fn median(mut nanos: Vec<u64>) -> io::Result<f64> {
    nanos.sort_unstable();
    nanos.get(nanos.len() / 2).map(|&nanos| nanos as f64).ok_or_else(|| io::Error::other("nothing was timed"))
}

/// Puts a uprobe on one of the agent's own functions, for this thread, and times calls of it.
fn time_trap(function: extern "C" fn()) -> io::Result<f64> {
    const CALLS: usize = 101;
    let address = function as usize as u64;
    let maps = Process::myself().and_then(|own| own.maps()).map_err(io::Error::other)?;
    let map = maps.iter().find(|map| (map.address.0..map.address.1).contains(&address));
    let offset = map.map(|map| address - map.address.0 + map.offset).ok_or(io::ErrorKind::NotFound)?;
    let mut probe = own_uprobe::open("/proc/self/exe".as_ref(), offset, 0)?;
    probe.enable()?;
    let time_call = |_| {
        let began = monotonic();
        std::hint::black_box(function)();
        monotonic() - began
    };
    let nanos = (0..CALLS).map(time_call).collect();
    if probe.read()? < CALLS as u64 {
        return Err(io::Error::other("the uprobe did not fire"));
    }
    median(nanos)
}

/// Times the gaps that the interrupts of a quick timer leave in this thread's running.
fn time_interrupt() -> io::Result<f64> {
    let _timer = Builder::new(Software::CPU_CLOCK)
        .include_kernel()
        .sample_period(TIMER_PERIOD_NANOS)
        .enabled(true)
        .build()?;
    median(interrupt_gaps(monotonic))
}

/// Reads the clock over and over, and returns the gaps that interrupts have left. A gap of a whole period is another
/// task's turn on the CPU, and on a busy host those can take up most of the time.
fn interrupt_gaps(mut clock: impl FnMut() -> u64) -> Vec<u64> {
    const WANTED: usize = 31;
    const MIN_GAP_NANOS: u64 = 500;
    let mut gaps = Vec::with_capacity(WANTED);
    let mut running = 0;
    let mut last = clock();
    while gaps.len() < WANTED && running < 10 * MILLISECOND {
        let now = clock();
        let gap = now - last;
        if (MIN_GAP_NANOS..TIMER_PERIOD_NANOS).contains(&gap) {
            gaps.push(gap);
        }
        running += gap.min(TIMER_PERIOD_NANOS);
        last = now;
    }
    gaps
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A clock that advances by each of these steps in turn, over and over.
    fn clock(steps: &[u64]) -> impl FnMut() -> u64 {
        let mut steps = steps.iter().cycle();
        let mut now = 0;
        move || {
            now += steps.next().unwrap();
            now
        }
    }

    #[test]
    fn other_tasks_turns_are_not_taken_for_interrupts() {
        let gaps = interrupt_gaps(clock(&[30, 900_000, 30, 4_000_000, 30, 4_500, 30]));
        assert_eq!(median(gaps).ok(), Some(4_500.0));
    }

    #[test]
    fn the_timing_ends_if_no_interrupt_comes() {
        assert_eq!(interrupt_gaps(clock(&[30, 900_000])), [0; 0]);
    }
}
