//! `cargo xtask matrix`: the packaged agent on every supported server, and on older kernels.

mod guest;

use std::{
    env, fmt,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use xtask::{
    shell::{PACKAGE, PROGRAM, output, step},
    task::MATRIX_ROWS,
    tools,
};
use yagpcc_tests::tools::postgres_prefix;

/// A module of tests that are written for any version has a name that ends in their level.
const LEVELS: [&str; 4] = ["detail::", "lean::", "portable::", "procfs::"];

/// What a run of the test program said.
pub struct Outcome {
    name: String,
    passed: u32,
    failed: Vec<String>,
}

impl Outcome {
    fn of(name: String, command: &mut Command) -> Result<Self> {
        let mut child = command.stdout(Stdio::piped()).spawn()?;
        let mut passed = None;
        let mut failed = Vec::new();
        let mut is_listing = false;
        for line in BufReader::new(child.stdout.take().context("it is piped")?).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
            eprintln!("{line}");
            if let Some((_, counts)) = line.split_once("test result: ") {
                passed = counts.split(' ').nth(1).and_then(|count| count.parse().ok());
            }
            // The list of failures comes last, after each one's output.
            is_listing = line == "failures:" || (is_listing && line.starts_with("    "));
            if is_listing && let Some(test) = line.strip_prefix("    ") {
                failed.push(test.to_owned());
            }
        }
        child.wait()?;
        let passed = passed.with_context(|| format!("the tests on {name} did not finish"))?;
        Ok(Self { name, passed, failed })
    }

    pub fn check(&self) -> Result<()> {
        ensure!(self.passed != 0 && self.failed.is_empty(), "not all is well: {self}");
        Ok(())
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let failed = if self.failed.is_empty() { "none".into() } else { self.failed.join(", ") };
        write!(f, "| {} | {} | {failed} |", self.name, self.passed)
    }
}

fn on_server(prefix: &Path, note: &str, tests: &Path) -> Result<Outcome> {
    let version = output(Command::new(prefix.join("bin/postgres")).arg("--version"))?;
    let name =
        format!("PostgreSQL {}{note}", version.split_whitespace().nth(2).context("it has no version")?);
    Outcome::of(
        name,
        Command::new(tests)
            .arg("--test-threads=6")
            .args(LEVELS)
            .args(["--skip", "greenplum::"])
            .env("YAGPCC_TEST_POSTGRES", prefix),
    )
}

fn row(name: &str, package: &Path, tests: &Path) -> Result<Outcome> {
    step(&format!("Testing {name}"));
    if let Some(series) = name.strip_prefix("linux-") {
        return guest::run(series, package, tests);
    }
    match name {
        "non-pie" => on_server(&tools::postgres_without_pie()?, ", not position-independent", tests),
        "lto" => on_server(&tools::postgres_with_lto()?, ", with link-time optimization", tests),
        "shifted-tags" => Outcome::of(
            "PostgreSQL 15, with one more node tag".into(),
            Command::new(tests)
                .args(["--ignored", "in_matrix_"])
                .env("YAGPCC_TEST_POSTGRES", tools::postgres_with_shifted_tags()?),
        ),
        "crowds" => Outcome::of(
            "100,000 short connections and 5,000 idle ones".into(),
            Command::new(tests).args(["--ignored", "in_full::"]),
        ),
        major => {
            tools::postgres(major.parse()?)?;
            on_server(&postgres_prefix(major.parse()?), "", tests)
        }
    }
}

pub fn run(only: &[String]) -> Result<()> {
    let package = PathBuf::from(env::var_os(PACKAGE).context(PACKAGE)?);
    let tests = PathBuf::from(env::var_os(PROGRAM).context(PROGRAM)?);
    let wanted = MATRIX_ROWS.into_iter().filter(|row| only.is_empty() || only.iter().any(|name| name == row));
    let outcomes = wanted.map(|name| row(name, &package, &tests)).collect::<Result<Vec<_>>>()?;
    println!("\n| Run on | Tests passed | Failed |\n|---|---|---|");
    for outcome in &outcomes {
        println!("{outcome}");
    }
    outcomes.iter().try_for_each(Outcome::check)
}
