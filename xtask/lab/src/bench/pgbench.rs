//! pgbench as a load that keeps every CPU busy.
//!
//! Each CPU has one pgbench with two clients. Where the kernel puts a client and its backend changes the throughput
//! by more than any monitor does, so they are pinned to their CPU. The agent is not, and takes its time from them.
//!
//! Only pgbench's log has counts for less than a second. It is kept in memory, where writing it wakes no disk.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use nix::sys::{signal::Signal, statvfs::statvfs};
use tempfile::TempDir;
use yagpcc_tests::{Postgres, eventually, give_away, signal};

use super::{Background, alternation::Timeline, comparison::Load, pin};

const CLIENTS_PER_CPU: usize = 2;
const IN_MEMORY: &str = "/dev/shm";
const LOG_ROOM_BYTES: u64 = 1 << 30;

/// What pgbench is to run.
#[derive(Clone, Copy)]
pub struct Script {
    options: &'static str,
    statements_per_transaction: u64,
    /// The statements that each pgbench sends before its first transaction.
    opening_statements: u64,
}

impl Script {
    /// One of pgbench's own scripts, for which it first asks for the scale and the partitions.
    pub const fn built_in(options: &'static str, statements_per_transaction: u64) -> Self {
        Self { options, statements_per_transaction, opening_statements: 2 }
    }

    pub const fn custom(options: &'static str, statements_per_transaction: u64) -> Self {
        Self { options, statements_per_transaction, opening_statements: 0 }
    }
}

pub struct Pgbench<'a> {
    pub server: &'a Postgres,
    pub script: Script,
    pub cpus: Vec<usize>,
    pub is_pinned: bool,
}

/// A directory for the logs, which is in memory if there is room.
fn log_directory() -> Result<TempDir> {
    let room = statvfs(IN_MEMORY).map_or(0, |space| space.blocks_available() * space.fragment_size());
    let parent = if room >= LOG_ROOM_BYTES { IN_MEMORY.into() } else { std::env::temp_dir() };
    let directory = tempfile::Builder::new().prefix("yagpcc-").tempdir_in(parent)?;
    give_away(directory.path());
    Ok(directory)
}

/// When the transaction on a line of the log ended, in microseconds since 1970.
fn end_of(line: &str) -> Option<u64> {
    let mut fields = line.split(' ').skip(4).map(str::parse::<u64>);
    Some(fields.next()?.ok()? * 1_000_000 + fields.next()?.ok()?)
}

fn read_logs(directory: &Path) -> Result<Timeline> {
    let mut ends = Vec::new();
    for entry in fs::read_dir(directory)? {
        for line in BufReader::new(File::open(entry?.path())?).lines() {
            let line = line?;
            ends.push(end_of(&line).with_context(|| format!("pgbench logged {line:?}"))?);
        }
    }
    Ok(Timeline::new(ends))
}

impl Pgbench<'_> {
    /// Starts the pgbench of one CPU, and returns once its clients have connected.
    fn start(&self, user: &str, cpu: usize, logs: &Path) -> Result<Background> {
        let mut command = self.server.tool("pgbench");
        command
            .args(self.script.options.split(' '))
            .args(["-n", "-T86400", &format!("-c{CLIENTS_PER_CPU}"), "-l", "--log-prefix"])
            .arg(logs.join("log"))
            .envs([("PGUSER", user), ("PGDATABASE", "postgres"), ("PGAPPNAME", &format!("load {cpu}"))])
            .process_group(0);
        let process = Background::spawn(&mut command)?;

        let mut observer = self.server.connect();
        // The connection for the opening statements may still be listed, but it is in none of the script's.
        let listing = format!(
            "select pid from pg_stat_activity where application_name = 'load {cpu}' \
             and query ~* '^(begin|select abalance|update|insert|end)'"
        );
        let backends = eventually("pgbench's clients to begin", || {
            Some(observer.run(&listing).rows).filter(|rows| rows.len() == CLIENTS_PER_CPU)
        });
        if self.is_pinned {
            pin(process.0.id().cast_signed(), cpu)?;
            backends.iter().try_for_each(|row| pin(row[0].parse()?, cpu))?;
        }
        Ok(process)
    }
}

impl Load for Pgbench<'_> {
    fn run(&self, user: &str, meanwhile: &mut dyn FnMut() -> Result<()>) -> Result<Timeline> {
        let logs = log_directory()?;
        let mut processes =
            self.cpus.iter().map(|&cpu| self.start(user, cpu, logs.path())).collect::<Result<Vec<_>>>()?;
        meanwhile()?;
        // This signal tells pgbench that its time is up, so it finishes its transactions and its log.
        for process in &processes {
            signal(process.0.id().cast_signed(), Signal::SIGALRM);
        }
        for process in &mut processes {
            let status = process.0.wait()?;
            ensure!(status.success(), "pgbench ended with {status}");
        }
        let mut observer = self.server.connect();
        let left = "select count(*) from pg_stat_activity where application_name like 'load %'";
        eventually("pgbench's backends to end", || (observer.value::<u32>(left) == 0).then_some(()));
        read_logs(logs.path())
    }

    fn statements(&self, transactions: u64) -> u64 {
        transactions * self.script.statements_per_transaction
            + self.cpus.len() as u64 * self.script.opening_statements
    }
}
