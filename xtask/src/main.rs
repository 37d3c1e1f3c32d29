//! The project's tasks: `cargo xtask --help` lists them.
//!
//! This program depends on only the smallest of the agent's crates, so that it builds in seconds. For a task that runs
//! servers and agents, it installs and builds what is needed, and then hands over to `yagpcc-lab`.

mod build;
mod check;
mod ebpf;
mod fuzz;
mod lab;
mod layouts;
mod package;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xtask::{shell, task::Task};

fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo { .. } => lab::demo(),
        Task::Bench(benchmark) => lab::bench(&benchmark),
        Task::Matrix { .. } => lab::matrix(),
        Task::RecordTraces => lab::record_traces(),
        Task::RecordFrames => lab::record_frames(),
        Task::Test { filters } => check::run(&filters),
        Task::Package => package::run().map(drop),
        Task::Fuzz { seconds, parsers } => fuzz::run(seconds, &parsers),
        Task::BuildEbpf => ebpf::build(),
        Task::Layouts => layouts::rewrite(),
        Task::Layout { pg_config } => layouts::generate(&pg_config).map(|file| print!("{file}")),
    }
}

fn main() -> ExitCode {
    shell::exit_code(run(Task::parse()))
}
