//! The project's chores: `cargo xtask --help` lists them.

mod bench;
mod check;
mod demo;
mod ebpf;
mod fuzz;
mod layout;
mod matrix;
mod package;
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
    /// Build a .deb, an .rpm and a tarball
    Package,
    /// Test the packaged agent on PostgreSQL 12 to 18, and on Debian's kernels in virtual machines
    Matrix {
        /// Only these
        #[arg(value_parser = matrix::ROWS)]
        rows: Vec<String>,
    },
    /// Run libFuzzer on the agent's parsers
    Fuzz {
        /// For each parser
        #[arg(long, default_value_t = 60)]
        seconds: u64,
        /// Only these
        #[arg(value_parser = fuzz::TARGETS)]
        parsers: Vec<String>,
    },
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
        Task::Package => package::run().map(drop),
        Task::Matrix { rows } => matrix::run(&rows),
        Task::Fuzz { seconds, parsers } => fuzz::run(seconds, &parsers),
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
