//! The tasks that run servers and agents. `cargo xtask` builds this program, and starts it as root with its own
//! arguments.

mod bench;
mod demo;
mod frames;
mod matrix;
mod traces;

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Parser;
use xtask::{shell, task::Task};

fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo { seconds } => demo::run(seconds),
        Task::Bench(benchmark) => bench::run(&benchmark),
        Task::Matrix { rows } => matrix::run(&rows),
        Task::RecordTraces => traces::run(),
        Task::RecordFrames => frames::run(),
        _ => bail!("that task runs no server; use `cargo xtask`"),
    }
}

fn main() -> ExitCode {
    shell::exit_code(run(Task::parse()))
}
