//! Samples a process's main thread while it does not run, also if the sleep began before the capture.

use std::{fs, time::Duration};

use super::{
    folder::{MAX_STACK_BYTES, StackFolder},
    frames::OFF_CPU,
};
use crate::{
    process::{Asleep, Schedule},
    stack::{AddressSpace, SleepingStack},
};

/// A sleep whose stack has been read. The stack holds until the thread is next scheduled.
struct KnownSleep {
    schedule: Schedule,
    stack: String,
}

/// Samples one process's sleeps, and its waits for a CPU.
pub struct OffCpuSampler {
    pid: i32,
    /// The nanoseconds on a run queue that samples have been counted for.
    queued: Option<u64>,
    last_sleep: Option<KnownSleep>,
}

impl OffCpuSampler {
    pub const fn new(pid: i32) -> Self {
        Self { pid, queued: None, last_sleep: None }
    }

    /// A stack for waiting for a CPU, with the samples that the wait has come to since the last call.
    /// The kernel times that exactly.
    pub fn queued(&mut self, period: Duration) -> Option<(String, u64)> {
        let now = Schedule::of(self.pid)?.queued;
        let period = u64::try_from(period.as_nanos()).ok()?;
        let counted = self.queued.get_or_insert(now);
        let samples = now.saturating_sub(*counted) / period;
        if samples == 0 {
            return None;
        }
        *counted += samples * period;
        Some((format!("{OFF_CPU};[waiting for a CPU]"), samples))
    }

    /// The folded stack that the process sleeps in; `None` unless it sleeps.
    pub fn sample(&mut self, space: &mut AddressSpace, folder: &mut StackFolder) -> Option<&str> {
        let schedule = Schedule::of(self.pid);
        let asleep = Asleep::of(self.pid)?;
        if self.last_sleep.as_ref().is_none_or(|sleep| Some(sleep.schedule) != schedule) {
            let sleeping = SleepingStack::read(self.pid, asleep, MAX_STACK_BYTES)?;
            // Not every kernel shows it.
            let kernel_stack = fs::read_to_string(format!("/proc/{}/stack", self.pid)).unwrap_or_default();
            // If it has run meanwhile, what was copied may be of no one moment.
            let stack = if Schedule::of(self.pid) == schedule {
                let kernel_frames =
                    kernel_stack.lines().rev().filter_map(|line| line.split([' ', '+']).nth(1));
                folder.fold(space, OFF_CPU, sleeping.as_copy(), kernel_frames)
            } else {
                format!("{OFF_CPU};[too brief to read]")
            };
            self.last_sleep = Some(KnownSleep { schedule: schedule.unwrap_or_default(), stack });
        }
        self.last_sleep.as_ref().map(|sleep| &*sleep.stack)
    }
}
