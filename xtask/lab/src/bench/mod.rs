//! `cargo xtask bench`. Each benchmark prints a Markdown table for docs/performance.md.

mod alternation;
mod api;
mod cluster;
mod comparison;
mod contender;
mod extension;
mod footprint;
mod greenplum;
mod history;
mod history_loads;
mod history_questions;
mod long_queries;
mod made_up;
mod pgbench;
mod plan_accuracy;
mod plan_crowd;
mod profile;
mod rules;
mod short_queries;
mod simulated;
mod single_rows;
mod soak;
mod statistics;
mod upstream_extension;

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use xtask::{
    shell::interrupted,
    task::{Benchmark, OverheadOptions, Part},
};

pub fn run(benchmark: &Benchmark) -> Result<()> {
    let stop = interrupted()?;
    match benchmark {
        Benchmark::Overhead(options) => overhead(options, &stop),
        Benchmark::Extension { rate } => extension::run(*rate, &stop),
        Benchmark::Soak { minutes } => soak::run(*minutes, &stop),
        Benchmark::Api => api::run(&stop),
        Benchmark::History => history::run(&stop),
        Benchmark::Plans => plan_accuracy::run(&stop),
        Benchmark::PlanCrowd => plan_crowd::run(&stop),
        Benchmark::Cluster => cluster::run(&stop),
    }
}

fn overhead(options: &OverheadOptions, stop: &AtomicBool) -> Result<()> {
    let OverheadOptions { only, agent, .. } = options;
    let rounds = usize::from(options.rounds);
    let wanted = |part| only.is_empty() || only.contains(&part);
    let has_greenplum = yagpcc_tests::greenplum::home().is_some();
    ensure!(
        has_greenplum || !(only.contains(&Part::Greenplum) || only.contains(&Part::GreenplumLong)),
        "set GPHOME to a Greenplum installation"
    );

    // A failed check is reported at the end, so that it does not cost the figures of the other parts.
    let mut failures = short_queries::run(&wanted, options, stop)?;
    if wanted(Part::Long) {
        long_queries::run(rounds, agent, stop)?;
    }
    if wanted(Part::Profile) {
        profile::run(rounds, agent, stop)?;
    }
    if wanted(Part::Footprint) {
        footprint::run(agent, stop)?;
    }
    if has_greenplum && wanted(Part::GreenplumLong) {
        greenplum::run(rounds, agent, stop)?;
    }
    if has_greenplum && wanted(Part::Greenplum) {
        failures.extend(single_rows::run(options, stop)?);
    }
    if !has_greenplum && only.is_empty() {
        eprintln!("SKIPPED: Greenplum, since GPHOME is not set");
    }
    ensure!(failures.is_empty(), "some checks failed:\n{}", failures.join("\n"));
    Ok(())
}

/// Fails after a Ctrl-C, which unwinds the benchmark and so stops its servers.
fn ensure_not_interrupted(stop: &AtomicBool) -> Result<()> {
    ensure!(!stop.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

/// The numbers of the CPUs that this process may run on.
fn allowed_cpus() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(Pid::this())?;
    Ok((0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect())
}

/// Keeps a process on one CPU.
fn pin(pid: i32, cpu: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu)?;
    Ok(sched_setaffinity(Pid::from_raw(pid), &only)?)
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
