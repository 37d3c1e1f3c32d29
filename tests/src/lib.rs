//! Throwaway servers and agents, for the end-to-end tests, the demo and the benchmarks.

mod agent;
mod browser;
mod certificates;
mod client;
mod container;
pub mod drivers;
pub mod extension;
pub mod greenplum;
pub mod greenplum_log;
mod hook;
mod http;
pub mod network;
pub mod otlp;
mod postgres;
pub mod prometheus;
pub mod real_extension;
mod rollout;

use std::{
    net::TcpListener,
    sync::atomic::{AtomicU32, Ordering},
    thread::sleep,
    time::{Duration, Instant},
};

pub use agent::{Agent, Launch, agent_binary};
pub use browser::Browser;
pub use certificates::Certificates;
pub use client::{Client, Reply, message};
pub use container::{Container, apart};
pub use hook::{Hook, HookAnswer, HookRequest};
pub use http::HttpReply;
pub use postgres::{Postgres, give_away, unprivileged_user};
pub use rollout::Rollout;
pub use yagpcc_paths::{self as tools, ebpf_sources_digest};

/// Far longer than anything takes, so that a slow machine fails no test.
fn patience() -> Duration {
    Duration::from_secs(
        std::env::var("YAGPCC_TEST_PATIENCE").map_or(30, |seconds| seconds.parse().expect("it is seconds")),
    )
}

/// Asks until `probe` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < patience(), "gave up waiting for {what}");
        sleep(Duration::from_millis(10));
    }
}

/// Returns a TCP port that is still free when its server starts or restarts.
///
/// It is below the ports that the kernel hands out, and never the same one twice. Nextest runs each test in a
/// process of its own, and tests that run at the same time get ports from different ranges.
pub fn free_port() -> u16 {
    const FIRST: u32 = 10_000;
    const COUNT: u32 = 20_000;
    const PER_SLOT: u32 = 500;
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let slot = std::env::var("NEXTEST_TEST_GLOBAL_SLOT").ok().and_then(|slot| slot.parse::<u32>().ok());
    let (first, count) = slot.map_or((FIRST, COUNT), |slot| (FIRST + slot * PER_SLOT % COUNT, PER_SLOT));
    let next = || first + (std::process::id() % COUNT * 997 + TAKEN.fetch_add(1, Ordering::Relaxed)) % count;
    let mut ports = std::iter::repeat_with(next).filter_map(|port| u16::try_from(port).ok());
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).expect("the search is endless")
}

pub fn signal(pid: i32, signal: nix::sys::signal::Signal) {
    // It may have exited already.
    let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), signal);
}

/// The process's CPU time in seconds, over all its threads, as the kernel counts it.
pub fn cpu_seconds(pid: i32) -> f64 {
    cpu_seconds_if_alive(pid).expect("the process is alive")
}

pub fn cpu_seconds_if_alive(pid: i32) -> Option<f64> {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid)).ok()?;
    Some(Duration::from(clock.now().ok()?).as_secs_f64())
}

/// Puts a new file at `to`. Another process writes it: if this one did, a child that another test is starting
/// could inherit the open file, and running it would fail with "Text file busy".
pub fn copy_program(from: &std::path::Path, to: &std::path::Path) {
    let options = ["--preserve=mode", "--remove-destination"];
    let status = std::process::Command::new("cp").args(options).args([from, to]).status();
    assert!(status.expect("cp runs").success(), "{} cannot be copied", from.display());
}
