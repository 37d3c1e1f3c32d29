//! A process's counters, from its CPU clocks and from `/proc`. All of its threads count.

use std::sync::LazyLock;

use nix::time::ClockId;
use procfs::{
    FromRead,
    process::{Io, StatM, Status},
};

use crate::{collect::reading::Reading, model::Metric};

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
    let io = Io::from_file(format!("/proc/{pid}/io")).ok();
    let (user, vsize) = (nanos(pid, Clock::User)?, memory.size * *PAGE_SIZE);

    let mut reading = Reading::default();
    *reading.run(Metric::Cpu) =
        [cpu_time(pid)?, user, nanos(pid, Clock::UserAndKernel)?.saturating_sub(user)];
    *reading.run(Metric::Vsize) = [
        vsize,
        memory.resident,
        vsize >> 10,
        vsize >> 10,
        memory.resident.saturating_sub(memory.shared) * *PAGE_SIZE,
    ];
    if let Some(Io { rchar, wchar, syscr, syscw, read_bytes, write_bytes, cancelled_write_bytes }) = io {
        *reading.run(Metric::Rchar) =
            [rchar, wchar, syscr, syscw, read_bytes, write_bytes, cancelled_write_bytes];
    }
    Some(Counters { reading, interrupt_pending: false, has_io: io.is_some() })
}
