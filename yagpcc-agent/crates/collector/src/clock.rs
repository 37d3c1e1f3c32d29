//! The clocks that the collector reads. Its times are monotonic nanoseconds unless they are `Timestamp`s.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nix::time::ClockId;
use yagpcc_model::Timestamp;
use yagpcc_tracker::WallClock;

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MILLISECOND;

/// A clock's time in nanoseconds, or 0 if it cannot be read.
pub fn nanos(clock: ClockId) -> u64 {
    clock.now().map_or(0, |time| Duration::from(time).as_nanos().try_into().unwrap_or(u64::MAX))
}

/// The time by the clock that the probes stamp their records with.
pub fn monotonic() -> u64 {
    nanos(ClockId::CLOCK_MONOTONIC)
}

/// The CPU time that the calling thread has used, in nanoseconds.
pub fn thread_cpu() -> u64 {
    nanos(ClockId::CLOCK_THREAD_CPUTIME_ID)
}

/// Measures the offset between the monotonic clock and the wall clock.
pub fn measure_wall_clock() -> WallClock {
    // Being preempted between two readings would shift every timestamp, so the tightest of a few tries
    // counts.
    let attempt = |_| {
        let before = monotonic();
        let wall = Timestamp::now();
        let uncertainty = monotonic() - before;
        (uncertainty, Timestamp(wall.0.saturating_sub_unsigned(before)))
    };
    let (_, origin) = (0..3).map(attempt).min().unwrap_or_default();
    WallClock { origin }
}

pub fn boot_time() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(procfs::boot_time_secs().unwrap_or(0))
}
