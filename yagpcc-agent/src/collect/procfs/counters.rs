//! A process's counters, from its CPU clocks and from `/proc`. All of its threads count.

use std::{fs::File, io::Read, sync::LazyLock};

use nix::time::ClockId;
use procfs::{
    FromRead,
    process::{StatM, Status},
};

use crate::{collect::reading::Reading, model::Metric, target::Schedule};

static PAGE_SIZE: LazyLock<u64> = LazyLock::new(procfs::page_size);

/// The clocks that the kernel keeps for each process. Reading one costs a tenth of opening a file.
#[derive(Clone, Copy)]
enum Clock {
    /// These two move in timer ticks.
    UserAndKernel = 0,
    User = 1,
    Exact = 2,
}

fn nanos(pid: i32, clock: Clock) -> Option<u64> {
    let time = ClockId::from_raw((!pid << 3) | clock as i32).now().ok()?;
    std::time::Duration::from(time).as_nanos().try_into().ok()
}

/// Exact, except that a running process's may lag by one timer tick. `None` if it is gone.
pub fn cpu_time(pid: i32) -> Option<u64> {
    nanos(pid, Clock::Exact)
}

pub struct Counters {
    pub reading: Reading,
    /// A SIGINT has been sent and not yet handled.
    pub interrupt_pending: bool,
    /// False if only its owner or root may read its I/O counters, and we are neither.
    pub has_io: bool,
}

/// Everything but buffers and spill, which `/proc` does not know.
pub fn read(pid: i32) -> Option<Counters> {
    let mut counters = read_briefly(pid)?;
    let status = Status::from_file(format!("/proc/{pid}/status")).ok()?;
    counters.reading[Metric::VmPeak] = status.vmpeak.unwrap_or(0);
    counters.interrupt_pending = status.shdpnd >> (libc::SIGINT - 1) & 1 != 0;
    Some(counters)
}

/// At a third of the cost, without the signals, and with the present size for the peak.
pub fn read_briefly(pid: i32) -> Option<Counters> {
    let memory = StatM::from_file(format!("/proc/{pid}/statm")).ok()?;
    let (user, vsize) = (nanos(pid, Clock::User)?, memory.size * *PAGE_SIZE);

    let mut reading = Reading::default();
    *reading.run(Metric::Cpu) =
        [cpu_time(pid)?, user, nanos(pid, Clock::UserAndKernel)?.saturating_sub(user)];
    reading.queued = Schedule::of(pid).map_or(0, |schedule| schedule.queued);
    *reading.run(Metric::Vsize) = [
        vsize,
        memory.resident,
        vsize >> 10,
        vsize >> 10,
        memory.resident.saturating_sub(memory.shared) * *PAGE_SIZE,
    ];
    Some(Counters { has_io: read_io(pid, &mut reading).is_some(), reading, interrupt_pending: false })
}

/// Its seven lines are in the order of our metrics. The crate's parser costs more than the file does.
fn read_io(pid: i32, reading: &mut Reading) -> Option<()> {
    let mut buffer = [0; 512];
    let len = File::open(format!("/proc/{pid}/io")).and_then(|mut file| file.read(&mut buffer)).ok()?;
    let (mut numbers, mut all) =
        (str::from_utf8(&buffer[..len]).ok()?.split_ascii_whitespace().skip(1).step_by(2), [0; 7]);
    for number in &mut all {
        *number = numbers.next()?.parse().ok()?;
    }
    *reading.run(Metric::Rchar) = all;
    Some(())
}

/// For a process that has done little since `known`: its memory and its split of CPU time stay as they were.
pub fn read_again(pid: i32, known: &Reading, cpu: u64) -> Counters {
    let mut reading = *known;
    reading[Metric::Cpu] = cpu;
    reading.queued = Schedule::of(pid).map_or(0, |schedule| schedule.queued);
    Counters { has_io: read_io(pid, &mut reading).is_some(), reading, interrupt_pending: false }
}
