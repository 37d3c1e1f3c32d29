//! Mixed load with faults, for a long time.
//!
//! Each round has a fault in the middle of its load, and some another after it. The clients of one role
//! count what they send, and after each round history must have exactly that many.

use std::{
    iter::repeat_n,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use yagpcc_proto::ext::v1::{GroupQueriesRequest, HistoryFilter};
use yagpcc_tests::{Agent, Client, Launch, Postgres, cpu_seconds, eventually, message, signal};

use super::{Background, ensure_not_interrupted, footprint::resident_mebibytes, statistics::median};

const ROUND: Duration = Duration::from_secs(20);
const ROWS: u32 = 10;
const SAMPLES_PER_ROUND: u32 = 20;
/// How far resident memory may grow from the middle third of a run to the last, in mebibytes.
const MAX_GROWTH: f64 = 1.0;
/// How many descriptors may be added in that time. A median is steady, so little is allowed.
const MAX_NEW_DESCRIPTORS: f64 = 1.0;
/// The agent's lists fill in the first third of this. History's caches take longer, and use most of the allowance.
const SHORTEST_TELLING_RUN: Duration = Duration::from_mins(30);

#[derive(Clone, Copy, PartialEq, Eq)]
enum ClientKind {
    Lasting,
    /// Each statement has a connection of its own.
    Brief,
    /// Without these the store's list of slow statements would take hours to fill, and that would pass for a leak.
    Slow,
}

const CLIENTS: [(ClientKind, usize); 3] =
    [(ClientKind::Lasting, 2), (ClientKind::Brief, 1), (ClientKind::Slow, 6)];

fn statement(number: u64, kind: ClientKind) -> Vec<Vec<u8>> {
    let sql = match number % 1000 {
        _ if kind == ClientKind::Slow => format!("select pg_sleep(0.1), {number}"),
        0 => "select count(*) from (select generate_series(1, 300000) order by 1 desc) spilled".into(),
        1 => {
            "do $$ begin for n in 1..50 loop perform 1 from pgbench_branches where bid = n; end loop; end $$"
                .into()
        }
        2..30 => format!("select 1 / 0 as failure_{}", number % 7),
        // A long number in a name would make no new shape.
        30..60 => {
            format!("select 1 as shape_m{}_k{}_n{}", number / 1_000_000, number / 1000 % 1000, number % 1000)
        }
        60..400 => {
            let update = format!("update pgbench_accounts set abalance = 1 where aid = {}", number % 100_000);
            return vec![message::extended(&update), message::sync()];
        }
        _ => format!("select abalance from pgbench_accounts where aid = {}", number % 100_000),
    };
    vec![message::query(sql)]
}

fn stored_calls(agent: &Agent) -> Option<u64> {
    let filter = Some(HistoryFilter { users: vec!["counted".into()], ..HistoryFilter::default() });
    let request = GroupQueriesRequest {
        filter,
        by: yagpcc_proto::ext::v1::Grouping::User.into(),
        ..GroupQueriesRequest::default()
    };
    Some(agent.call(agent.history().group_queries(request)).ok()?.groups.pop()?.totals?.calls)
}

struct Soak {
    agent: Agent,
    server: Postgres,
    sent: AtomicU64,
    /// The most that a session's CPU time has differed from the kernel's figure, as a fraction.
    worst_cpu: f64,
    /// The agent's resident mebibytes, each second under load.
    memory: Vec<f64>,
    descriptors: Vec<f64>,
}

impl Soak {
    fn connect(&self) -> Client {
        eventually("a connection", || self.server.try_connect("counted", "postgres").ok())
    }

    fn work(&self, until: Instant, kind: ClientKind) -> Client {
        let mut client = self.connect();
        while Instant::now() < until {
            client.exchange(&statement(self.sent.fetch_add(1, Ordering::Relaxed), kind));
            sleep(Duration::from_millis(if kind == ClientKind::Brief { 50 } else { 2 }));
            if kind == ClientKind::Brief {
                client = self.connect();
            }
        }
        client
    }

    fn sample_memory_and_descriptors(&self) -> Result<(Vec<f64>, Vec<f64>)> {
        let sample = |_| {
            sleep(ROUND / SAMPLES_PER_ROUND);
            let descriptors = procfs::process::Process::new(self.agent.pid())?.fd_count()?;
            Ok((resident_mebibytes(&self.agent)?, descriptors as f64))
        };
        (0..SAMPLES_PER_ROUND).map(sample).collect()
    }

    fn inject_fault(&self, round: usize) -> Result<()> {
        let command = |arguments: &[&str]| {
            let output = self.agent.cli(arguments);
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            Ok(())
        };
        match round % 5 {
            0 => {
                signal(self.agent.pid(), Signal::SIGSTOP);
                sleep(Duration::from_millis(500));
                signal(self.agent.pid(), Signal::SIGCONT);
                Ok(())
            }
            1 => {
                let mut victim = self.server.connect();
                victim.start("select pg_sleep(60)");
                sleep(Duration::from_secs(2));
                command(&["terminate", "--yes", &victim.pid.to_string()])
            }
            other => command(&[
                "cluster",
                "set",
                ["collector=detail", "collector=lean", "collector=auto"][other - 2],
            ]),
        }
    }

    fn round(&mut self, round: usize) -> Result<()> {
        let until = Instant::now() + ROUND;
        let load = Background::spawn(self.server.tool("pgbench").args([
            "-n",
            "-S",
            "-Mprepared",
            "-c2",
            "-R1000",
            "-T86400",
        ]))?;
        let this = &*self;
        let (clients, (memory, descriptors)) = thread::scope(|scope| {
            let kinds = CLIENTS.into_iter().flat_map(|(kind, count)| repeat_n(kind, count));
            let workers: Vec<_> =
                kinds.map(|kind| scope.spawn(move || (kind, this.work(until, kind)))).collect();
            let sampler = scope.spawn(|| this.sample_memory_and_descriptors());
            sleep(ROUND / 2);
            let listed = this.agent.cli(&["sessions"]).status.success();
            this.inject_fault(round)?;
            ensure!(listed, "the sessions cannot be listed");
            let clients: Vec<_> =
                workers.into_iter().map(|worker| worker.join().expect("a client does not panic")).collect();
            Ok((clients, sampler.join().expect("sampling does not panic")?))
        })?;
        drop(load);
        self.memory.extend(memory);
        self.descriptors.extend(descriptors);

        let sent = self.sent.load(Ordering::Relaxed);
        let waited = Instant::now();
        while stored_calls(&self.agent) != Some(sent) {
            ensure!(
                waited.elapsed() < ROUND,
                "{sent} were sent, and {:?} stored: {:?}",
                stored_calls(&self.agent),
                self.agent.status()
            );
            sleep(Duration::from_millis(200));
        }
        for (_, client) in clients.iter().filter(|(kind, _)| *kind == ClientKind::Lasting) {
            let total = self.agent.session(client.pid).and_then(|it| it.total_metrics?.system_stat);
            let ours = total.context("a session is gone")?.running_time_seconds;
            self.worst_cpu = self.worst_cpu.max((ours / cpu_seconds(client.pid) - 1.0).abs());
        }

        match round % 12 {
            5 => signal(self.server.connect().pid, Signal::SIGKILL),
            11 => {
                self.server.stop(Signal::SIGINT);
                self.server.launch();
            }
            _ => return Ok(()),
        }
        sleep(Duration::from_secs(2));
        drop(self.connect());
        Ok(())
    }
}

pub fn run(minutes: u64, stop: &AtomicBool) -> Result<()> {
    let mut server = Postgres::create(15, &["work_mem = 1MB", "log_min_messages = fatal"]);
    // Other servers on this host are spared its probes for all that time.
    server.copy_executable();
    server.launch();
    server.pgbench("-i -q");
    server.connect().run("create role counted superuser login");
    // The counts must be exact, so the budget is one under which `auto` goes no lower than `lean`.
    let agent = Launch::new(&server, "--overhead-budget 20%").start();
    let mut soak =
        Soak { agent, server, sent: 0.into(), worst_cpu: 0.0, memory: Vec::new(), descriptors: Vec::new() };
    println!(
        "\n| Minute | Statements seen | Counted by their clients, and in history | Memory, median and most | Descriptors, median |\n|---|---|---|---|---|"
    );
    let began = Instant::now();
    let length = Duration::from_mins(minutes);
    let mut rounds = 0;
    let mut rows = 0;
    let mut shown = 0;
    while rows < ROWS {
        ensure_not_interrupted(stop)?;
        soak.round(rounds)?;
        rounds += 1;
        if began.elapsed() >= length / ROWS * (rows + 1) {
            let since_last_row = &soak.memory[shown..];
            let descriptors = &soak.descriptors[shown..];
            rows += 1;
            shown = soak.memory.len();
            println!(
                "| {:.0} | {} | {} | {:.1} MiB, {:.1} MiB | {} |",
                began.elapsed().as_secs_f64() / 60.0,
                soak.agent.status().statements,
                soak.sent.load(Ordering::Relaxed),
                median(since_last_row),
                since_last_row.iter().copied().fold(0.0, f64::max),
                median(descriptors)
            );
        }
    }
    let third = soak.memory.len() / 3;
    let [(middle, last), descriptors] =
        [&soak.memory, &soak.descriptors].map(|it| (median(&it[third..2 * third]), median(&it[2 * third..])));
    println!(
        "\n{rounds} rounds. Memory was {middle:.1} MiB in the middle third and {last:.1} MiB in the last. \
         Sessions' CPU was within {:.2}% of the kernel's, and {} records were dropped.",
        soak.worst_cpu * 100.0,
        soak.agent.status().dropped_records
    );
    ensure!(soak.worst_cpu < 0.02, "CPU times are off");
    ensure!(descriptors.1 - descriptors.0 <= MAX_NEW_DESCRIPTORS, "descriptors grew: {descriptors:?}");
    if length < SHORTEST_TELLING_RUN {
        eprintln!("SKIPPED: the check of memory, since the agent's caches were still filling");
    } else {
        ensure!(last - middle <= MAX_GROWTH, "memory grew by over {MAX_GROWTH} MiB");
    }
    Ok(())
}
