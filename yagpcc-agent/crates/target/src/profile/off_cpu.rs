//! Samples a process's main thread while it does not run. A sleeper's stack stands still, so it is read from
//! outside, at no cost to the process, and also if the sleep began before the capture.

use std::{fs, io::IoSliceMut, time::Duration};

use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};

use super::{
    frames::OFF_CPU,
    unwind::{AddressSpace, MAX_STACK_BYTES, Registers, StackCopy, UnwindCache},
};
use crate::process::{Asleep, Schedule};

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
    pub fn sample(&mut self, space: &mut AddressSpace, cache: &mut UnwindCache) -> Option<&str> {
        let schedule = Schedule::of(self.pid);
        let asleep = Asleep::of(self.pid)?;
        if self.last_sleep.as_ref().is_none_or(|sleep| Some(sleep.schedule) != schedule) {
            let bytes = self.copy_stack(asleep.stack_pointer)?;
            // Not every kernel shows it.
            let kernel_stack = fs::read_to_string(format!("/proc/{}/stack", self.pid)).unwrap_or_default();
            // If it has run meanwhile, what was copied may be of no one moment.
            let stack = if Schedule::of(self.pid) == schedule {
                let kernel_frames =
                    kernel_stack.lines().rev().filter_map(|line| line.split([' ', '+']).nth(1));
                let registers = Registers {
                    instruction: asleep.instruction,
                    stack: asleep.stack_pointer,
                    ..Registers::default()
                };
                space.fold(OFF_CPU, StackCopy { registers, bytes: &bytes }, kernel_frames, cache)
            } else {
                format!("{OFF_CPU};[too brief to read]")
            };
            self.last_sleep = Some(KnownSleep { schedule: schedule.unwrap_or_default(), stack });
        }
        self.last_sleep.as_ref().map(|sleep| &*sleep.stack)
    }

    /// Copies the stack upwards from its pointer. A partial read is the usual case, since most stacks are short.
    fn copy_stack(&self, stack_pointer: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; MAX_STACK_BYTES as usize];
        let remote = [RemoteIoVec { base: stack_pointer.try_into().ok()?, len: bytes.len() }];
        let len =
            process_vm_readv(Pid::from_raw(self.pid), &mut [IoSliceMut::new(&mut bytes)], &remote).ok()?;
        bytes.truncate(len);
        Some(bytes)
    }
}
