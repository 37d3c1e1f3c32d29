//! Prepares the tasks that `yagpcc-lab` runs.
//!
//! Installing and building are done here, as the user who owns the checkout. Only the task itself runs as root.

use std::{
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use xtask::{
    shell::{AGENT, PACKAGE, PROGRAM, as_root, step, timed},
    task::Benchmark,
    tools,
};
use yagpcc_paths::{UPSTREAM_EXTENSION, greenplum_home, has_upstream_extension};

use crate::{
    build::{self, AGENT_PROGRAM, LAB_PROGRAM, Profile},
    check, package,
};

/// Replaces this process with `lab`, which gets the same arguments, and in variables the paths of what was built.
fn hand_over(lab: &Path, built: &[(&str, PathBuf)]) -> Result<()> {
    tools::explain_sudo();
    let error = as_root(lab).args(std::env::args_os().skip(1)).envs(built.iter().cloned()).exec();
    Err(error).with_context(|| format!("cannot run {}", lab.display()))
}

pub fn demo() -> Result<()> {
    step(
        "The demo builds the agent, which takes a few minutes at first, and runs it beside a throwaway server",
    );
    if greenplum_home().is_none() {
        tools::postgres(15)?;
    }
    if let Err(error) = tools::grpcurl() {
        eprintln!("Going on without grpcurl: {error:#}");
    }
    let build = || Profile::Dev.build_together([AGENT_PROGRAM, LAB_PROGRAM]);
    let [agent, lab] = timed("Building the agent and the demo", build)?;
    hand_over(&lab, &[(AGENT, agent)])
}

pub fn bench(benchmark: &Benchmark) -> Result<()> {
    tools::postgres(15)?;
    let mut given = None;
    if let Benchmark::Overhead(options) = benchmark {
        tools::packages(&["postgresql-15-pg-stat-kcache"])?;
        given = options.binary.as_ref();
    }
    let agent = match given {
        Some(path) => path.canonicalize().with_context(|| format!("cannot find {}", path.display()))?,
        None => timed("Building the agent for release", build::release_agent)?,
    };
    let lab = timed("Building the benchmarks", || Profile::Benchmark.build(LAB_PROGRAM))?;
    hand_over(&lab, &[(AGENT, agent)])
}

pub fn matrix() -> Result<()> {
    check::install_test_tools()?;
    let built = [(PACKAGE, package::run()?), (PROGRAM, build::tests()?), (AGENT, build::release_agent()?)];
    hand_over(&Profile::EndToEnd.build(LAB_PROGRAM)?, &built)
}

pub fn record_traces() -> Result<()> {
    greenplum_home().context("set GPHOME to a Greenplum installation")?;
    hand_over(&Profile::EndToEnd.build(LAB_PROGRAM)?, &[])
}

pub fn record_frames() -> Result<()> {
    ensure!(
        has_upstream_extension(),
        "set GPHOME to a Greenplum installation that has {UPSTREAM_EXTENSION}.so"
    );
    hand_over(&Profile::EndToEnd.build(LAB_PROGRAM)?, &[])
}
