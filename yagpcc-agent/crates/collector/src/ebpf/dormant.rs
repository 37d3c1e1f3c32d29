//! The last sample of a backend that sleeps in a statement. While its CPU clock stands still, its memory and its counters
//! are as they were. So a pile-up behind a lock costs one system call for each session, in place of some thirty.

use yagpcc_model::Metric;
use yagpcc_tracker::{BackendSample, ProcessCounters, StatementSample};

use crate::{clock::SECOND, procfs::counters};

/// A sleeper is read in full at least this often, since the kernel can take its pages, and its plan may be due.
const MAX_AGE_NANOS: u64 = 10 * SECOND;

pub struct DormantSample {
    sample: BackendSample,
    /// The monotonic time until which it may be repeated.
    good_until: u64,
}

impl DormantSample {
    /// Keeps a sample of a statement that began at `began`, if it slept and had no other process working for it.
    pub fn of(sample: &BackendSample, began: u64) -> Option<Box<Self>> {
        let running = sample.running.as_ref()?;
        if running.sleepers.is_empty()
            || running.has_workers
            || sample.in_flight != ProcessCounters::default()
        {
            return None;
        }
        let running = StatementSample { plans: None, plan_figures: Vec::new(), ..running.clone() };
        let sample =
            BackendSample { running: Some(running), idle: None, labels: sample.labels.clone(), ..*sample };
        // A young statement is read again sooner, so that its plan is not missed.
        let read_at = sample.snapshot.at;
        let good_until = read_at + read_at.saturating_sub(began).min(MAX_AGE_NANOS);
        Some(Box::new(Self { sample, good_until }))
    }

    /// The same sample at the monotonic time `now`, if the process has not run since.
    pub fn repeat(&self, pid: i32, now: u64) -> Option<Box<BackendSample>> {
        let known = &self.sample.snapshot.counters;
        if now > self.good_until || counters::cpu_time(pid)? + known.programs_cpu != known[Metric::Cpu] {
            return None;
        }
        let mut sample = Box::new(self.sample.clone());
        sample.snapshot.at = now;
        Some(sample)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        process::{Command, Stdio},
    };

    use nix::{
        sys::{
            signal::{Signal, kill},
            wait::{WaitPidFlag, waitpid},
        },
        unistd::Pid,
    };
    use yagpcc_model::Wait;
    use yagpcc_tracker::CounterSnapshot;

    use super::*;

    /// A sample of a process that was asleep 4 s after the clock's start.
    fn asleep(pid: i32) -> BackendSample {
        let counters = counters::read(pid).unwrap().counters;
        let running = StatementSample { sleepers: [Wait::Lock].into_iter().collect(), ..Default::default() };
        BackendSample {
            snapshot: CounterSnapshot { at: 4 * SECOND, counters, ..CounterSnapshot::default() },
            in_flight: ProcessCounters::default(),
            running: Some(running),
            idle: None,
            labels: None,
            untracked: false,
        }
    }

    #[test]
    fn a_sample_is_repeated_only_while_it_is_young_and_its_process_has_not_run() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let pid = child.id().cast_signed();
        kill(Pid::from_raw(pid), Signal::SIGSTOP).unwrap();
        waitpid(Pid::from_raw(pid), Some(WaitPidFlag::WUNTRACED)).unwrap();
        // Reading this file waits until the process has left its CPU.
        std::fs::read(format!("/proc/{pid}/syscall")).unwrap();
        let dormant = DormantSample::of(&asleep(pid), SECOND).unwrap();
        let repeated_at = |now| dormant.repeat(pid, now).map(|sample| sample.snapshot.at);
        let while_stopped = [6 * SECOND, 8 * SECOND].map(repeated_at);

        kill(Pid::from_raw(pid), Signal::SIGCONT).unwrap();
        child.stdin.as_mut().unwrap().write_all(b"x").unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        kill(Pid::from_raw(pid), Signal::SIGSTOP).unwrap();
        waitpid(Pid::from_raw(pid), Some(WaitPidFlag::WUNTRACED)).unwrap();
        std::fs::read(format!("/proc/{pid}/syscall")).unwrap();
        let after_work = repeated_at(6 * SECOND);
        child.kill().unwrap();
        child.wait().unwrap();

        assert_eq!((while_stopped, after_work), ([Some(6 * SECOND), None], None));
    }

    #[test]
    fn a_sample_is_not_kept_if_the_statement_can_change_without_its_backend() {
        let changes: [fn(&mut BackendSample); 3] = [
            |sample| sample.running.as_mut().unwrap().sleepers.clear(),
            |sample| sample.running.as_mut().unwrap().has_workers = true,
            |sample| sample.in_flight[Metric::MinorFaults] = 1,
        ];
        for change in changes {
            let mut sample = asleep(std::process::id().cast_signed());
            assert!(DormantSample::of(&sample, 0).is_some());
            change(&mut sample);
            assert!(DormantSample::of(&sample, 0).is_none());
        }
    }
}
