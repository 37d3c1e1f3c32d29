//! Preloaded into an agent, it moves that process's wall clock by `CLOCK_SHIFT` seconds. A time
//! namespace cannot move that clock, and libfaketime also moves those that count CPU time.

#![expect(unsafe_code, reason = "it stands in for a function of the C library")]

use std::sync::LazyLock;

use nix::libc::{CLOCK_REALTIME, SYS_clock_gettime, c_int, clockid_t, syscall, timespec};

static SHIFT: LazyLock<i64> =
    LazyLock::new(|| std::env::var("CLOCK_SHIFT").ok().and_then(|shift| shift.parse().ok()).unwrap_or(0));

// SAFETY: it has the signature of the function that it replaces.
#[unsafe(no_mangle)]
extern "C" fn clock_gettime(clock: clockid_t, time: &mut timespec) -> c_int {
    // SAFETY: the kernel writes one `timespec`, to a place that is borrowed for it.
    if unsafe { syscall(SYS_clock_gettime, clock, &raw mut *time) } != 0 {
        return -1;
    }
    time.tv_sec += if clock == CLOCK_REALTIME { *SHIFT } else { 0 };
    0
}
