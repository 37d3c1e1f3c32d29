//! A process's counters, from its CPU clocks and from `/proc`. All of its threads count, and so do
//! the programs that it has waited for.

use std::{fs::File, io::Read, sync::LazyLock};

use nix::time::ClockId;
use procfs::{FromRead, process::StatM};
use yagpcc_model::Metric;
use yagpcc_tracker::ProcessCounters;

use super::files::{CounterFile, CounterFiles};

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

/// The figures of `/proc/PID/status` that are needed.
struct StatusFigures {
    /// In KiB. It is 0 for a process that is exiting.
    peak_size: u64,
    /// A bit for each signal that has been sent to the process and not yet handled.
    pending_signals: u64,
}

/// Reads all that there is. `None` if the process is gone.
pub fn read(pid: i32) -> Option<ProcReading> {
    read_all(&mut CounterFiles::of(pid))
}

/// Like [`read`], without the signals, and with the present size for the peak.
pub fn read_briefly(pid: i32) -> Option<ProcReading> {
    read_without_status(&mut CounterFiles::of(pid))
}

/// Like [`read`], through files that may be open already.
pub(super) fn read_all(files: &mut CounterFiles) -> Option<ProcReading> {
    let mut reading = read_without_status(files)?;
    let status = read_status(files.pid)?;
    reading.counters[Metric::VmPeak] = status.peak_size;
    reading.interrupt_pending = status.pending_signals >> (libc::SIGINT - 1) & 1 != 0;
    Some(reading)
}

fn read_without_status(files: &mut CounterFiles) -> Option<ProcReading> {
    let pid = files.pid;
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
    counters.queued = time_queued(files);
    let stat = files.parse(CounterFile::Stat, parse_stat)?;
    counters.add_program_cpu(stat.reaped_user, stat.reaped_kernel);
    counters.set_from(Metric::MinorFaults, &stat.faults);
    Some(with_io(files, counters))
}

/// Reads a process that has done little since `known`, and whose CPU time is `cpu`. Its memory and its split
/// of CPU time stay as they were.
pub(super) fn read_again(files: &mut CounterFiles, known: &ProcessCounters, cpu: u64) -> ProcReading {
    let mut counters = *known;
    if let Some(stat) = files.parse(CounterFile::Stat, parse_stat) {
        counters.programs_cpu = stat.reaped_user + stat.reaped_kernel;
        counters.set_from(Metric::MinorFaults, &stat.faults);
    }
    counters[Metric::Cpu] = cpu + counters.programs_cpu;
    counters.queued = time_queued(files);
    with_io(files, counters)
}

/// The nanoseconds that the main thread has spent on a run queue.
fn time_queued(files: &mut CounterFiles) -> u64 {
    let second_number =
        |text: &[u8]| str::from_utf8(text).ok()?.split_ascii_whitespace().nth(1)?.parse().ok();
    files.parse(CounterFile::Schedstat, second_number).unwrap_or(0)
}

fn with_io(files: &mut CounterFiles, mut counters: ProcessCounters) -> ProcReading {
    let io = read_io(files);
    if let Some(io) = io {
        counters.set_from(Metric::Rchar, &io);
    }
    ProcReading { counters, interrupt_pending: false, has_io: io.is_some() }
}

/// Reads two lines of `/proc/PID/status`. The `procfs` crate's parser costs more than the file does.
fn read_status(pid: i32) -> Option<StatusFigures> {
    let mut text = Vec::with_capacity(4096);
    File::open(format!("/proc/{pid}/status")).ok()?.read_to_end(&mut text).ok()?;
    // The kernel escapes a line break in the process's name, so no name can pass for a line.
    let value_after = |label: &str| {
        let rest = &text[memchr::memmem::find(&text, label.as_bytes())? + label.len()..];
        str::from_utf8(rest.trim_ascii_start().split(u8::is_ascii_whitespace).next()?).ok()
    };
    Some(StatusFigures {
        peak_size: value_after("\nVmPeak:").and_then(|size| size.parse().ok()).unwrap_or(0),
        pending_signals: u64::from_str_radix(value_after("\nShdPnd:")?, 16).ok()?,
    })
}

fn parse_stat(text: &[u8]) -> Option<StatFigures> {
    /// The place of `minflt` among the fields that follow the process's name.
    const MINFLT: usize = 7;
    // The name can hold anything, a parenthesis too.
    let name_end = memchr::memrchr(b')', text)?;
    let fields = str::from_utf8(&text[name_end + 1..]).ok()?.split_ascii_whitespace();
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
pub(super) fn read_io(files: &mut CounterFiles) -> Option<[u64; 7]> {
    files.parse(CounterFile::Io, |text| {
        let mut numbers = str::from_utf8(text).ok()?.split_ascii_whitespace().skip(1).step_by(2);
        let mut all = [0; 7];
        for number in &mut all {
            *number = numbers.next()?.parse().ok()?;
        }
        Some(all)
    })
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use nix::{
        sys::{
            signal::{Signal, kill},
            wait::{WaitPidFlag, waitpid},
        },
        unistd::Pid,
    };
    use procfs::process::Process;

    use super::*;

    #[test]
    fn a_stopped_process_has_its_peak_size_and_its_pending_interrupt() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let pid = Pid::from_raw(child.id().cast_signed());
        kill(pid, Signal::SIGSTOP).unwrap();
        waitpid(pid, Some(WaitPidFlag::WUNTRACED)).unwrap();
        let before = read(pid.as_raw()).unwrap();
        kill(pid, Signal::SIGINT).unwrap();
        let after = read(pid.as_raw()).unwrap();
        let peak_size = Process::new(pid.as_raw()).unwrap().status().unwrap().vmpeak;
        child.kill().unwrap();
        child.wait().unwrap();

        assert_eq!((before.interrupt_pending, after.interrupt_pending), (false, true));
        assert_eq!(Some(after.counters[Metric::VmPeak]), peak_size);
    }
}
