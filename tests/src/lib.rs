//! Throwaway servers and agents, for the end-to-end tests, the demo and the benchmarks.

mod agent;
mod certificates;
mod client;
mod digest;
pub mod greenplum;
pub mod greenplum_log;
mod postgres;
pub mod tools;

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

pub use agent::{Agent, Launch, agent_binary};
pub use certificates::Certificates;
pub use client::{Client, Reply, message};
pub use digest::ebpf_sources_digest;
pub use postgres::{Postgres, give_away, unprivileged_user};

/// Far longer than anything takes, so that a slow machine fails no test.
const PATIENCE: Duration = Duration::from_secs(30);

/// Asks until `probe` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        sleep(Duration::from_millis(10));
    }
}

pub fn signal(pid: i32, signal: nix::sys::signal::Signal) {
    // It may have exited already.
    let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), signal);
}

/// The process's CPU time in seconds, over all its threads, as the kernel counts it.
pub fn cpu_seconds(pid: i32) -> f64 {
    let clock =
        nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid)).and_then(nix::time::ClockId::now);
    Duration::from(clock.expect("the process is alive")).as_secs_f64()
}
