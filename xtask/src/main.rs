//! The project's chores: `cargo xtask --help` lists them.

mod bench;
mod check;
mod demo;
mod ebpf;
mod layout;
mod shell;
mod tools;
mod traces;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show the agent at work on a throwaway PostgreSQL, or with GPHOME set, Greenplum
    Demo {
        /// How long the workload runs
        #[arg(long, default_value_t = 20)]
        seconds: u64,
    },
    /// Lint everything, rebuild the eBPF objects, and run every test; those of a live Greenplum need GPHOME
    Test {
        /// Run only the tests whose names contain one of these, and no lints
        filters: Vec<String>,
    },
    /// Measure speed against the targets in docs/performance.md
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Rebuild the eBPF objects that are committed inside the agent
    BuildEbpf,
    /// Record afresh the traces of a real Greenplum that the tests replay; needs GPHOME
    RecordTraces,
    /// Print the layout file of the server that this pg_config belongs to
    Layout { pg_config: PathBuf },
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo { seconds } => demo::run(seconds),
        Task::Test { filters } => check::run(&filters),
        Task::Bench(benchmark) => bench::run(&benchmark),
        Task::BuildEbpf => ebpf::build(),
        Task::RecordTraces => traces::run(),
        Task::Layout { pg_config } => layout::generate(&pg_config).map(|file| print!("{file}")),
    }
}

fn main() -> ExitCode {
    run(Task::parse()).map_or_else(
        |error| {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
