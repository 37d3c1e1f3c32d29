//! A process's counters, from its CPU clocks and from `/proc`. All of its threads count, and so do
//! the programs that it has waited for.

use std::{fs::File, io::Read, sync::LazyLock};

use nix::time::ClockId;
use procfs::{
    FromRead,
    process::{StatM, Status},
};
use yagpcc_model::Metric;
use yagpcc_target::Schedule;
use yagpcc_tracker::reading::Reading;

static PAGE_SIZE: LazyLock<u64> = LazyLock::new(procfs::page_size);

/// The unit of the times in `/proc/PID/stat`.
pub(super) static TICK_NANOS: LazyLock<u64> = LazyLock::new(|| 1_000_000_000 / procfs::ticks_per_second());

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

/// The process's own, without its programs'. Exact, except that a running process's may lag by one timer tick. `None` if it is gone.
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
    let [user, kernel] = read_reaped(pid)?;
    reading.add_programs(user, kernel);
    Some(with_io(pid, reading))
}

fn with_io(pid: i32, mut reading: Reading) -> Counters {
    let io = read_io(pid);
    if let Some(io) = io {
        *reading.run(Metric::Rchar) = io;
    }
    Counters { has_io: io.is_some(), reading, interrupt_pending: false }
}

/// The user and the kernel nanoseconds of the children that it has waited for, in whole ticks.
fn read_reaped(pid: i32) -> Option<[u64; 2]> {
    /// The place of `cutime` among the fields that follow the process's name.
    const CHILDRENS_TIMES: usize = 13;
    let mut buffer = [0; 512];
    let len = File::open(format!("/proc/{pid}/stat")).and_then(|mut file| file.read(&mut buffer)).ok()?;
    let name_end = memchr::memrchr(b')', &buffer[..len])?;
    let fields = str::from_utf8(&buffer[name_end + 1..len]).ok()?.split_ascii_whitespace();
    let mut times =
        fields.skip(CHILDRENS_TIMES).map(|ticks| ticks.parse::<u64>().ok()?.checked_mul(*TICK_NANOS));
    Some([times.next()??, times.next()??])
}

/// Its seven lines are in the order of our metrics. The crate's parser costs more than the file does.
pub(super) fn read_io(pid: i32) -> Option<[u64; 7]> {
    let mut buffer = [0; 512];
    let len = File::open(format!("/proc/{pid}/io")).and_then(|mut file| file.read(&mut buffer)).ok()?;
    let mut numbers = str::from_utf8(&buffer[..len]).ok()?.split_ascii_whitespace().skip(1).step_by(2);
    let mut all = [0; 7];
    for number in &mut all {
        *number = numbers.next()?.parse().ok()?;
    }
    Some(all)
}

/// For a process that has done little since `known`: its memory and its split of CPU time stay as they were.
pub fn read_again(pid: i32, known: &Reading, cpu: u64) -> Counters {
    let mut reading = *known;
    reading.programs_cpu = read_reaped(pid).map_or(known.programs_cpu, |[user, kernel]| user + kernel);
    reading[Metric::Cpu] = cpu + reading.programs_cpu;
    reading.queued = Schedule::of(pid).map_or(0, |schedule| schedule.queued);
    with_io(pid, reading)
}
