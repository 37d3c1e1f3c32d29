//! The programs that a server process has started and not yet waited for, as for `COPY ... PROGRAM`
//! or an external table's `EXECUTE`. Once it has waited for one, its own counters include it.

use nix::time::ClockId;
use procfs::process::Process;
use yagpcc_model::{Metric, MetricSet};
use yagpcc_tracker::{ChildProgram, ProcessCounters};

use super::{
    counters::{self, TICK_NANOS},
    files::CounterFiles,
};
use crate::clock::{monotonic, nanos};

/// One reading covers at most this many processes, the newest programs first.
const MAX_PROCESSES: usize = 256;

/// What the programs that a process has not waited for yet have used.
#[derive(Clone, Debug, Default)]
pub struct ChildPrograms {
    pub all: ProcessCounters,
    /// The one of them that was started last.
    pub newest: Option<Box<ChildProgram>>,
}

impl ChildPrograms {
    /// Adds up programs that are given newest first.
    fn of(programs: &[ChildProgram]) -> Self {
        let mut all = ProcessCounters::default();
        for program in programs {
            all.merge(&program.used);
        }
        Self { all, newest: programs.first().cloned().map(Box::new) }
    }
}

/// Reads a polled process's programs again and again.
///
/// Only root may read the I/O of a program that has exited, so each program keeps the most that it was seen with.
#[derive(Debug, Default)]
pub struct PolledPrograms {
    last: Vec<ChildProgram>,
}

impl PolledPrograms {
    /// Like [`started_since`], for all of the process's programs.
    pub fn read(&mut self, pid: i32) -> ChildPrograms {
        let mut programs = each_started_since(pid, 0);
        for program in &mut programs {
            let Some(before) = self.last.iter().find(|before| before.pid == program.pid) else { continue };
            for metric in MetricSet::IO.iter() {
                program.used[metric] = program.used[metric].max(before.used[metric]);
            }
        }
        self.last = programs;
        ChildPrograms::of(&self.last)
    }

    /// Whether the last reading found any.
    pub const fn has_any(&self) -> bool {
        !self.last.is_empty()
    }
}

/// The programs that the process has started since the monotonic time `since`, with their descendants.
///
/// Read the process's own counters first. A program that ends between the two readings is then left
/// out once, and never counted twice.
pub fn started_since(pid: i32, since: u64) -> ChildPrograms {
    ChildPrograms::of(&each_started_since(pid, since))
}

fn each_started_since(pid: i32, since: u64) -> Vec<ChildProgram> {
    let mut programs = Vec::new();
    let children = children_of(pid, pid);
    if children.is_empty() {
        return programs;
    }
    let first_tick = since.saturating_add(time_suspended()) / *TICK_NANOS;
    let mut room = MAX_PROCESSES;
    for &child in children.iter().rev() {
        let Ok(stat) = Process::new(child).and_then(|process| process.stat()) else { continue };
        if room == 0 || stat.starttime < first_tick {
            break;
        }
        programs.push(ChildProgram { pid: child, used: read_tree(child, &mut room) });
    }
    programs
}

/// How long the host has been suspended. The kernel dates a process by a clock that counts that time too.
fn time_suspended() -> u64 {
    nanos(ClockId::CLOCK_BOOTTIME).saturating_sub(monotonic())
}

/// The monotonic time at which a process was forked, to a hundredth of a second.
pub fn start_time(pid: i32) -> Option<u64> {
    let ticks = Process::new(pid).ok()?.stat().ok()?.starttime;
    ticks.checked_mul(*TICK_NANOS)?.checked_sub(time_suspended())
}

/// The children of one thread, oldest first.
fn children_of(pid: i32, thread: i32) -> Vec<i32> {
    let listed = std::fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).unwrap_or_default();
    listed.split_ascii_whitespace().filter_map(|child| child.parse().ok()).collect()
}

/// Reads each process before its children, so that none is counted both alive and as waited for.
fn read_tree(root: i32, room: &mut usize) -> ProcessCounters {
    let mut sum = ProcessCounters::default();
    let mut unread = vec![root];
    while *room > 0
        && let Some(pid) = unread.pop()
    {
        *room -= 1;
        let Ok(process) = Process::new(pid) else { continue };
        let Ok(stat) = process.stat() else { continue };
        let user = stat.utime.saturating_add_signed(stat.cutime);
        let kernel = stat.stime.saturating_add_signed(stat.cstime);
        let mut used = ProcessCounters::default();
        used.add_program_cpu(user.saturating_mul(*TICK_NANOS), kernel.saturating_mul(*TICK_NANOS));
        used[Metric::MinorFaults] = stat.minflt + stat.cminflt;
        used[Metric::MajorFaults] = stat.majflt + stat.cmajflt;
        // The I/O of a program that has changed its user cannot always be read.
        used.set_from(Metric::Rchar, &counters::read_io(&mut CounterFiles::of(pid)).unwrap_or_default());
        sum.merge(&used);
        for thread in process.tasks().into_iter().flatten().flatten() {
            unread.extend(children_of(pid, thread.tid));
        }
    }
    sum
}
