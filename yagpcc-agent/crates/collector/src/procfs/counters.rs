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
use yagpcc_tracker::ProcessCounters;

static PAGE_SIZE: LazyLock<u64> = LazyLock::new(procfs::page_size);

/// The unit of the times in `/proc/PID/stat`.
pub(super) static TICK_NANOS: LazyLock<u64> = LazyLock::new(|| 1_000_000_000 / procfs::ticks_per_second());

/// The clocks that the kernel keeps for each process. Reading one costs a tenth of opening a file.
#[derive(Clone, Copy)]
enum CpuClock {
    /// It moves in timer ticks.
    UserAndKernel = 0,
    /// It moves in timer ticks.
    User = 1,
    Exact = 2,
}

fn nanos(pid: i32, clock: CpuClock) -> Option<u64> {
    // This is the kernel's encoding of another process's clock.
    let time = ClockId::from_raw((!pid << 3) | clock as i32).now().ok()?;
    std::time::Duration::from(time).as_nanos().try_into().ok()
}

/// The process's own CPU time, without its programs', or `None` if it is gone. It is exact, except that a
/// running process's may lag by one timer tick.
pub fn cpu_time(pid: i32) -> Option<u64> {
    nanos(pid, CpuClock::Exact)
}

/// What `/proc` tells of a process.
pub struct ProcReading {
    /// Everything but spill and the server's own counters, which the kernel does not know.
    pub counters: ProcessCounters,
    /// A SIGINT has been sent and not yet handled.
    pub interrupt_pending: bool,
    /// False if only its owner or root may read its I/O counters, and the agent is neither.
    pub has_io: bool,
}

/// The figures of `/proc/PID/stat` that are needed.
struct StatFigures {
    /// The user nanoseconds of the children that the process has waited for, in whole ticks.
    reaped_user: u64,
    reaped_kernel: u64,
    /// The minor and the major page faults, with those of the children that the process has waited for.
    faults: [u64; 2],
}

/// Reads all that there is. `None` if the process is gone.
pub fn read(pid: i32) -> Option<ProcReading> {
    let mut reading = read_briefly(pid)?;
    let status = Status::from_file(format!("/proc/{pid}/status")).ok()?;
    reading.counters[Metric::VmPeak] = status.vmpeak.unwrap_or(0);
    reading.interrupt_pending = status.shdpnd >> (libc::SIGINT - 1) & 1 != 0;
    Some(reading)
}

/// Like [`read`] at a third of the cost: without the signals, and with the present size for the peak.
pub fn read_briefly(pid: i32) -> Option<ProcReading> {
    let memory = StatM::from_file(format!("/proc/{pid}/statm")).ok()?;
    let vsize = memory.size * *PAGE_SIZE;
    let user = nanos(pid, CpuClock::User)?;

    let mut counters = ProcessCounters::default();
    counters[Metric::Cpu] = cpu_time(pid)?;
    counters[Metric::UserCpu] = user;
    counters[Metric::KernelCpu] = nanos(pid, CpuClock::UserAndKernel)?.saturating_sub(user);
    counters[Metric::Vsize] = vsize;
    counters[Metric::Rss] = memory.resident;
    counters[Metric::VmSize] = vsize >> 10;
    counters[Metric::VmPeak] = vsize >> 10;
    counters[Metric::PrivateBytes] = memory.resident.saturating_sub(memory.shared) * *PAGE_SIZE;
    counters.queued = time_queued(pid);
    let stat = read_stat(pid)?;
    counters.add_program_cpu(stat.reaped_user, stat.reaped_kernel);
    counters.set_from(Metric::MinorFaults, &stat.faults);
    Some(with_io(pid, counters))
}

/// Reads a process that has done little since `known`, and whose CPU time is `cpu`. Its memory and its split
/// of CPU time stay as they were.
pub fn read_again(pid: i32, known: &ProcessCounters, cpu: u64) -> ProcReading {
    let mut counters = *known;
    if let Some(stat) = read_stat(pid) {
        counters.programs_cpu = stat.reaped_user + stat.reaped_kernel;
        counters.set_from(Metric::MinorFaults, &stat.faults);
    }
    counters[Metric::Cpu] = cpu + counters.programs_cpu;
    counters.queued = time_queued(pid);
    with_io(pid, counters)
}

fn time_queued(pid: i32) -> u64 {
    Schedule::of(pid).map_or(0, |schedule| schedule.queued)
}

fn with_io(pid: i32, mut counters: ProcessCounters) -> ProcReading {
    let io = read_io(pid);
    if let Some(io) = io {
        counters.set_from(Metric::Rchar, &io);
    }
    ProcReading { counters, interrupt_pending: false, has_io: io.is_some() }
}

fn read_stat(pid: i32) -> Option<StatFigures> {
    /// The place of `minflt` among the fields that follow the process's name.
    const MINFLT: usize = 7;
    let mut buffer = [0; 512];
    let len = File::open(format!("/proc/{pid}/stat")).and_then(|mut file| file.read(&mut buffer)).ok()?;
    // The name can hold anything, a parenthesis too.
    let name_end = memchr::memrchr(b')', &buffer[..len])?;
    let fields = str::from_utf8(&buffer[name_end + 1..len]).ok()?.split_ascii_whitespace();
    let mut numbers = fields.skip(MINFLT).map(|field| field.parse::<u64>().ok());
    let [minflt, cminflt, majflt, cmajflt, _, _, cutime, cstime] = std::array::from_fn(|_| numbers.next()?);
    Some(StatFigures {
        reaped_user: cutime?.checked_mul(*TICK_NANOS)?,
        reaped_kernel: cstime?.checked_mul(*TICK_NANOS)?,
        faults: [minflt? + cminflt?, majflt? + cmajflt?],
    })
}

/// Reads `/proc/PID/io`, whose seven lines are in the order of the I/O metrics. The `procfs` crate's parser
/// costs more than the file does.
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
