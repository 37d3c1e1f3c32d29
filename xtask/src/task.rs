//! The command line of `cargo xtask`.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

pub const FUZZ_TARGETS: [&str; 7] = ["sql", "titles", "tokens", "frames", "records", "slices", "plans"];

/// The servers and kernels that `cargo xtask matrix` tests on.
pub const MATRIX_ROWS: [&str; 14] = [
    "12",
    "13",
    "14",
    "15",
    "16",
    "17",
    "18",
    "non-pie",
    "lto",
    "shifted-tags",
    "crowds",
    "linux-5.10",
    "linux-6.1",
    "linux-6.12",
];

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
pub enum Task {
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
    Bench(Benchmark),
    /// Build a .deb, an .rpm and a tarball
    Package,
    /// Test the packaged agent on PostgreSQL 12 to 18, and on Debian's kernels in virtual machines
    Matrix {
        /// Only these
        #[arg(value_parser = MATRIX_ROWS)]
        rows: Vec<String>,
    },
    /// Run libFuzzer on the agent's parsers
    Fuzz {
        /// For each parser
        #[arg(long, default_value_t = 60)]
        seconds: u64,
        /// Only these
        #[arg(value_parser = FUZZ_TARGETS)]
        parsers: Vec<String>,
    },
    /// Rebuild the eBPF objects that are committed inside the agent
    BuildEbpf,
    /// Record afresh the traces of a real Greenplum that the tests replay; needs GPHOME
    RecordTraces,
    /// Record afresh the frames of upstream's extension that the tests replay; needs that extension in GPHOME
    RecordFrames,
    /// Print the layout file of the server that this pg_config belongs to
    Layout { pg_config: PathBuf },
    /// Make the layouts that are built into the agent again; Greenplum's need GPHOME
    Layouts,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Part {
    Simple,
    Prepared,
    TpcB,
    /// A new shape for every statement
    Shapes,
    Long,
    Profile,
    Footprint,
    /// Single rows; needs GPHOME
    Greenplum,
    /// Long statements; needs GPHOME
    GreenplumLong,
}

#[derive(Args)]
pub struct OverheadOptions {
    /// Interleaved rounds per workload
    #[arg(long, default_value_t = 72, value_parser = clap::value_parser!(u16).range(4..))]
    pub rounds: u16,
    /// Only these parts
    #[arg(long, value_delimiter = ',')]
    pub only: Vec<Part>,
    /// The agents to compare on short statements, each as arguments for `yagpcc serve` or as "default"; the first
    /// is measured twice in each round
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "default,--collector lean",
        allow_hyphen_values = true
    )]
    pub configs: Vec<String>,
    /// More arguments for every `yagpcc serve`, such as "--portable-probes"
    #[arg(long, default_value = "", allow_hyphen_values = true)]
    pub agent: String,
    /// The length of a window of short statements, in milliseconds; only a longer one holds the agent's polls
    #[arg(long, default_value_t = 160, value_parser = clap::value_parser!(u64).range(20..=5000))]
    pub window: u64,
    /// Let the kernel move pgbench and its backends between CPUs, which is noisier
    #[arg(long)]
    pub unpinned: bool,
    /// Measure this `yagpcc`, and build none
    #[arg(long)]
    pub binary: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Benchmark {
    /// What monitoring costs the database, beside no monitoring and beside the peer extensions
    Overhead(OverheadOptions),
    /// How fast listings are, and what polling and rules cost
    Api,
    /// What 25, 100 and 250 simulated hosts cost a real master; needs GPHOME
    Cluster,
    /// How fast history is written and read; needs 5 GB of disk
    History,
    /// How near running plans come to EXPLAIN ANALYZE: on PostgreSQL, or with GPHOME on Greenplum
    Plans,
    /// What following the plans of a hundred running statements costs
    PlanCrowd,
    /// Whether memory stays flat and totals match, through mixed load and faults
    Soak {
        #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(2..=1440))]
        minutes: u64,
    },
    /// Whether every message of a simulated extension arrives, and what that costs
    Extension {
        /// Messages per second
        #[arg(long, default_value_t = 20_000, value_parser = clap::value_parser!(u32).range(100..=1_000_000))]
        rate: u32,
    },
}
