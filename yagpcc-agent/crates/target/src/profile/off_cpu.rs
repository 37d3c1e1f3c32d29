//! Samples a process's main thread while it does not run. A sleeper's stack stands still, so it is read from
//! outside, at no cost to the process, and also if the sleep began before the capture.

use std::{fs, io::IoSliceMut, time::Duration};

use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};

use super::{
    OFF_CPU, STACK_BYTES,
    unwind::{Libraries, Registers, Space},
};
use crate::{Asleep, Schedule};

pub struct OffCpu {
    pid: i32,
    /// Its time on a run queue that samples have been counted for.
    queued: Option<u64>,
    /// The stack of its last sleep, which holds until it is next scheduled.
    known: Option<(Schedule, String)>,
}

impl OffCpu {
    pub const fn new(pid: i32) -> Self {
        Self { pid, queued: None, known: None }
    }

    /// The samples that its waiting for a CPU has come to since the last call. The kernel times that exactly.
    pub fn queued(&mut self, period: Duration) -> Option<(String, u64)> {
        let (now, period) = (Schedule::of(self.pid)?.queued, u64::try_from(period.as_nanos()).ok()?);
        let counted = self.queued.get_or_insert(now);
        let samples = now.saturating_sub(*counted) / period;
        *counted += samples * period;
        (samples != 0).then(|| (format!("{OFF_CPU};[waiting for a CPU]"), samples))
    }

    /// `None` unless it sleeps.
    pub fn sample(&mut self, space: &mut Space, libraries: &mut Libraries) -> Option<&str> {
        let (schedule, asleep) = (Schedule::of(self.pid), Asleep::of(self.pid)?);
        if self.known.as_ref().is_none_or(|known| Some(known.0) != schedule) {
            let (mut stack, base) = (vec![0; STACK_BYTES as usize], asleep.stack_pointer.try_into().ok()?);
            let wanted = [RemoteIoVec { base, len: stack.len() }];
            let len = process_vm_readv(Pid::from_raw(self.pid), &mut [IoSliceMut::new(&mut stack)], &wanted)
                .ok()?;
            // Not every kernel shows it.
            let kernel = fs::read_to_string(format!("/proc/{}/stack", self.pid)).unwrap_or_default();
            let stack = if Schedule::of(self.pid) == schedule {
                let kernel = kernel.lines().rev().filter_map(|line| line.split([' ', '+']).nth(1));
                let at = Registers {
                    instruction: asleep.instruction,
                    stack: asleep.stack_pointer,
                    ..Registers::default()
                };
                space.fold(OFF_CPU, (at, &stack[..len]), kernel, libraries)
            } else {
                format!("{OFF_CPU};[too brief to read]")
            };
            self.known = Some((schedule.unwrap_or_default(), stack));
        }
        self.known.as_ref().map(|known| &*known.1)
    }
}
