//! `cargo xtask bench`. Each benchmark prints a Markdown table for docs/performance.md.

mod api;
mod cluster;
mod extension;
mod footprint;
mod greenplum;
mod history;
mod long_queries;
mod made_up;
mod profile;
mod short_queries;
mod simulated;
mod soak;
mod statistics;

use anyhow::Result;
use xtask::{
    shell::interrupted,
    task::{Benchmark, Part},
};
use yagpcc_tests::{Agent, Client, eventually};

pub fn run(benchmark: &Benchmark) -> Result<()> {
    let stop = interrupted()?;
    let (rounds, only, agent) = match benchmark {
        Benchmark::Overhead { rounds, only, agent } => (rounds, only, agent),
        Benchmark::Extension { rate } => return extension::run(*rate, &stop),
        Benchmark::Soak { minutes } => return soak::run(*minutes, &stop),
        Benchmark::Api => return api::run(&stop),
        Benchmark::History => return history::run(&stop),
        Benchmark::Cluster => return cluster::run(&stop),
    };
    let wanted = |part| only.is_empty() || only.contains(&part);
    short_queries::run(&wanted, *rounds, agent, &stop)?;
    if wanted(Part::Long) {
        long_queries::run(*rounds, agent, &stop)?;
    }
    if wanted(Part::Profile) {
        profile::run(*rounds, agent, &stop)?;
    }
    if wanted(Part::Footprint) {
        footprint::run(agent, &stop)?;
    }
    match yagpcc_tests::greenplum::home() {
        Some(_) if wanted(Part::Greenplum) => greenplum::run(*rounds, agent, &stop)?,
        None if only.is_empty() => eprintln!("SKIPPED: Greenplum, since GPHOME is not set"),
        home => anyhow::ensure!(
            home.is_some() || !wanted(Part::Greenplum),
            "set GPHOME to a Greenplum 6 installation"
        ),
    }
    Ok(())
}

/// Fails after a Ctrl-C, which unwinds the benchmark and so stops its servers.
fn ensure_not_interrupted(stop: &std::sync::atomic::AtomicBool) -> Result<()> {
    anyhow::ensure!(!stop.load(std::sync::atomic::Ordering::Relaxed), "interrupted");
    Ok(())
}

/// Resumes the agent, and waits until it has connected again and polled once. An agent that is left to run
/// connects only once, so that cost must stay out of the windows.
fn resume_and_reconnect(agent: &Agent, observer: &mut Client) {
    let polled =
        "select count(*) from pg_stat_activity where query like 'select encoding,%' and state = 'idle'";
    agent.resume();
    eventually("the agent's first poll", || (observer.value::<u32>(polled) > 0).then_some(()));
}

/// A child process that is killed when it goes out of scope.
struct Background(std::process::Child);

impl Background {
    fn spawn(command: &mut std::process::Command) -> Result<Self> {
        Ok(Self(command.stdout(std::process::Stdio::null()).spawn()?))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // Both fail if it has ended already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
