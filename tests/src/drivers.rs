//! Workloads that real drivers run: psycopg 3 and pgJDBC. Their programs are in `tests/drivers`.

use std::{path::Path, process::Command};

use crate::{
    Postgres, eventually,
    tools::{JDBC_DRIVER, PYTHON},
};

/// The role that the drivers log in as. The test creates it.
pub const USER: &str = "driver";

/// When a driver commits.
#[derive(Clone, Copy, Debug)]
pub enum Commits {
    /// The driver sends no `BEGIN`.
    Automatically,
    /// The driver sends `BEGIN`, and `COMMIT` at the end of each pipeline or batch.
    Explicitly,
}

/// How a statement is sent.
#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    /// A Query message has the text, with the parameter written into it.
    Simple,
    /// The text is parsed anew for each execution.
    Unnamed,
    /// The text is parsed once, and after that only its name is sent.
    Named,
}

/// How a driver sends a workload's statements.
#[derive(Clone, Copy, Debug)]
pub enum Sending {
    /// psycopg sends pipelines, each of which has all the statements.
    PsycopgPipelines,
    /// psycopg runs each statement in one call of `executemany`.
    PsycopgBatch,
    /// psycopg runs the statements in turns, each in a round trip of its own.
    PsycopgInTurns(Protocol),
    /// pgJDBC runs the only statement in one call of `executeBatch`.
    JdbcBatch,
}

/// What one connection of a driver does.
#[derive(Clone, Copy, Debug)]
pub struct Workload<'a> {
    pub sending: Sending,
    pub commits: Commits,
    /// How many times each statement runs.
    pub count: u32,
    /// Except in a pipeline, each has the parameter `$1`, which takes the numbers from 1 to `count`.
    pub statements: &'a [&'a str],
}

/// Runs a program to its end, and returns what it printed.
fn output(command: &mut Command) -> String {
    let program = command.get_program().display().to_string();
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {program} ({error}); `cargo xtask test` installs it"));
    assert!(output.status.success(), "{program} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn sources() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/drivers"))
}

fn psycopg(server: &Postgres, workload: &str) -> Command {
    let mut python = Command::new(PYTHON);
    // No `PG` variable of the caller's may redirect the connection.
    python.env_clear().arg(sources().join("psycopg_workloads.py"));
    python.args([&server.port.to_string(), USER, workload]);
    python
}

/// Compiles the Java program into the server's temporary directory, and returns the command that runs it.
fn jdbc(server: &Postgres) -> Command {
    let classes = server.directory().join("classes");
    output(
        Command::new("javac")
            .args(["-Xlint:all", "-Werror", "-classpath", JDBC_DRIVER, "-d"])
            .arg(&classes)
            .arg(sources().join("JdbcBatch.java")),
    );
    let mut java = Command::new("java");
    java.args(["-classpath", &format!("{}:{JDBC_DRIVER}", classes.display()), "JdbcBatch"]);
    java.args([&server.port.to_string(), USER]);
    java
}

impl Workload<'_> {
    /// Runs the workload, and returns once the postmaster has waited for the backend that served it.
    pub fn run(&self, server: &Postgres) {
        let mut driver = match self.sending {
            Sending::PsycopgPipelines => psycopg(server, "pipelines"),
            Sending::PsycopgBatch => psycopg(server, "batch"),
            Sending::PsycopgInTurns(Protocol::Simple) => psycopg(server, "simple"),
            Sending::PsycopgInTurns(Protocol::Unnamed) => psycopg(server, "unnamed"),
            Sending::PsycopgInTurns(Protocol::Named) => psycopg(server, "named"),
            Sending::JdbcBatch => jdbc(server),
        };
        let commits = match self.commits {
            Commits::Automatically => "autocommit",
            Commits::Explicitly => "transaction",
        };
        let printed = output(driver.args([commits, &self.count.to_string()]).args(self.statements));
        let backend: i32 = printed.trim().parse().expect("the driver prints its backend's pid");
        eventually("the driver's backend to end", || {
            (!Path::new(&format!("/proc/{backend}")).exists()).then_some(())
        });
    }
}
