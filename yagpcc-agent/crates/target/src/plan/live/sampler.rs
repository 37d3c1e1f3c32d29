//! Samples one process's stack, on CPU and asleep, and shares its time out among its plans' nodes.
//!
//! The kernel's counters say how much time there is, and the samples only where it went. So a lost sample, or a
//! change of pace, makes the shares less sure and loses no time.

use std::time::Duration;

use yagpcc_model::{Wait, plan::Figure};

use super::watch::PlanWatch;
use crate::{
    process::{Asleep, Schedule},
    stack::{AddressSpace, OnCpuSampler, SamplerOptions, SleepingStack, StackCopy, UnwindCache},
};

/// How much of a stack is copied. The innermost node's call is within a few kilobytes, and its ancestors' are not needed.
const STACK_BYTES: u32 = 12 << 10;

/// The executables and libraries that stacks have led through, which all processes share.
#[derive(Default)]
pub struct StackModules(UnwindCache);

/// How often a process is sampled while it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SamplingPace {
    /// 97 times a second, which places each node's share within a few points in a few seconds.
    Quick,
    /// 19 times a second.
    Slow,
}

impl SamplingPace {
    const fn options(self) -> SamplerOptions {
        let (period, ring_bytes) = match self {
            Self::Quick => (Duration::from_micros(10_300), 512 << 10),
            Self::Slow => (Duration::from_micros(52_600), 128 << 10),
        };
        SamplerOptions { period, stack_bytes: STACK_BYTES, ring_bytes, has_kernel_chain: false }
    }
}

/// A process's clocks, in nanoseconds.
#[derive(Clone, Copy)]
struct Clocks {
    now: u64,
    cpu: u64,
    /// Its time on a run queue.
    queued: u64,
}

/// A sleep whose stack has been read. The stack holds until the process is next scheduled.
struct KnownSleep {
    schedule: Schedule,
    stack: SleepingStack,
}

pub struct NodeSampler {
    pid: i32,
    space: AddressSpace,
    on_cpu: Option<(OnCpuSampler, SamplingPace)>,
    /// The CPU time up to which it has been shared out.
    shared_cpu: u64,
    /// The clocks up to which its sleep has been shared out.
    shared_sleep: Clocks,
    last_sleep: Option<KnownSleep>,
    /// How many samples on CPU it has had.
    pub samples: usize,
}

impl NodeSampler {
    /// Begins at the monotonic time `now`, when the process has used `cpu` nanoseconds.
    pub fn new(pid: i32, now: u64, cpu: u64) -> Self {
        let queued = Schedule::of(pid).unwrap_or_default().queued;
        Self {
            pid,
            space: AddressSpace::new(pid),
            on_cpu: None,
            shared_cpu: cpu,
            shared_sleep: Clocks { now, cpu, queued },
            last_sleep: None,
            samples: 0,
        }
    }

    pub fn pace(&self) -> Option<SamplingPace> {
        self.on_cpu.as_ref().map(|&(_, pace)| pace)
    }

    /// Starts, stops or changes the sampling on CPU. What the process has used until `cpu` without it stays unplaced.
    pub fn set_pace(&mut self, pace: Option<SamplingPace>, cpu: u64) {
        if pace == self.pace() {
            return;
        }
        if self.on_cpu.is_none() {
            self.shared_cpu = cpu;
        }
        // The old one goes last, since the kernel is slow to enable the first such event on a host.
        self.on_cpu = pace.and_then(|pace| {
            let opened = OnCpuSampler::open(self.pid, pace.options());
            Some((
                opened.inspect_err(|error| tracing::debug!("cannot sample {}: {error}", self.pid)).ok()?,
                pace,
            ))
        });
    }

    /// The line of each plan that a stack is in.
    fn locate(
        space: &mut AddressSpace,
        stack: StackCopy,
        plans: &[PlanWatch],
        modules: &mut StackModules,
    ) -> Vec<Option<usize>> {
        let backtrace = space.backtrace(stack, &mut modules.0);
        let frames = space.frames(&backtrace, stack);
        plans.iter().map(|plan| plan.finder.find(&frames, stack)).collect()
    }

    /// Shares out the CPU time up to `cpu` by the samples since the last call.
    pub fn share_cpu(&mut self, cpu: u64, plans: &mut [PlanWatch], modules: &mut StackModules) {
        let Some((sampler, _)) = &mut self.on_cpu else { return };
        let mut found = Vec::new();
        sampler.drain(|stack, _| found.push(Self::locate(&mut self.space, stack, plans, modules)));
        let Some(each) = cpu.saturating_sub(self.shared_cpu).checked_div(found.len() as u64) else { return };
        self.shared_cpu = cpu;
        self.samples += found.len();
        for lines in found {
            plans.iter_mut().zip(lines).for_each(|(plan, line)| plan.charge(line, Figure::Cpu, each));
        }
    }

    /// Charges the sleep since the last one that was found to the node that the process sleeps in now, for `wait`.
    pub fn share_sleep(
        &mut self,
        wait: Wait,
        now: u64,
        cpu: u64,
        plans: &mut [PlanWatch],
        modules: &mut StackModules,
    ) {
        let Some(schedule) = Schedule::of(self.pid) else { return };
        if self.last_sleep.as_ref().is_none_or(|sleep| sleep.schedule != schedule) {
            let stack =
                Asleep::of(self.pid).and_then(|asleep| SleepingStack::read(self.pid, asleep, STACK_BYTES));
            // If it has run meanwhile, what was copied may be of no one moment.
            let stack = stack.filter(|_| Schedule::of(self.pid) == Some(schedule));
            self.last_sleep = stack.map(|stack| KnownSleep { schedule, stack });
        }
        let Some(sleep) = &self.last_sleep else { return };
        let before = std::mem::replace(&mut self.shared_sleep, Clocks { now, cpu, queued: schedule.queued });
        let awake = cpu.saturating_sub(before.cpu) + schedule.queued.saturating_sub(before.queued);
        let slept = now.saturating_sub(before.now).saturating_sub(awake);
        let lines = Self::locate(&mut self.space, sleep.stack.as_copy(), plans, modules);
        plans.iter_mut().zip(lines).for_each(|(plan, line)| plan.charge(line, Figure::of_wait(wait), slept));
    }
}
