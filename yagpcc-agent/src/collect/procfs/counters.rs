//! A process's counters, from `/proc`.

use procfs::{
    FromRead, ProcResult,
    process::{Io, Process, Schedstat},
};

use crate::{collect::reading::Reading, model::Metric};

/// Exact, except that a running process's may lag by one timer tick.
pub fn cpu_time(pid: i32) -> ProcResult<u64> {
    Ok(Schedstat::from_file(format!("/proc/{pid}/schedstat"))?.sum_exec_runtime)
}

pub struct Counters {
    pub reading: Reading,
    /// A SIGINT has been sent and not yet handled.
    pub interrupt_pending: bool,
    /// False if only its owner or root may read its I/O counters, and we are neither.
    pub has_io: bool,
}

/// Everything but buffers and spill, which `/proc` does not know.
pub fn read(pid: i32) -> ProcResult<Counters> {
    let process = Process::new(pid)?;
    let (stat, status, io) = (process.stat()?, process.status()?, process.io().ok());
    let tick = 1_000_000_000 / procfs::ticks_per_second();

    let mut reading = Reading::default();
    *reading.run(Metric::Cpu) = [process.schedstat()?.sum_exec_runtime, stat.utime * tick, stat.stime * tick];
    *reading.run(Metric::Vsize) = [stat.vsize, stat.rss, stat.vsize >> 10, status.vmpeak.unwrap_or(0)];
    if let Some(Io { rchar, wchar, syscr, syscw, read_bytes, write_bytes, cancelled_write_bytes }) = io {
        *reading.run(Metric::Rchar) =
            [rchar, wchar, syscr, syscw, read_bytes, write_bytes, cancelled_write_bytes];
    }
    Ok(Counters {
        reading,
        interrupt_pending: status.shdpnd >> (libc::SIGINT - 1) & 1 != 0,
        has_io: io.is_some(),
    })
}
