//! Throughput lost under pgbench.
//!
//! One pgbench runs throughout, and logs when each transaction ends. Windows with the agent and
//! with the peer take turns, and each is compared with the unmonitored ones on its two sides. The
//! load keeps every CPU busy, so the agent's own CPU time is part of the loss.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    ops::Range,
    sync::atomic::AtomicBool,
    thread::sleep,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use yagpcc_proto::ext::v1::AgentStatus;
use yagpcc_tests::{Client, Launch, Postgres, cpu_seconds, eventually};

use super::{
    Background, Part, go_on,
    statistics::{median, percent_with_interval},
};

/// One whole cycle of the agent's chores.
const WINDOW: Duration = Duration::from_secs(1);
const SETTLE: Duration = Duration::from_millis(150);

const WORKLOADS: [(Part, &str, &str); 3] = [
    (Part::Simple, "`pgbench -S`, simple", "-S -M simple"),
    (Part::Prepared, "`pgbench -S`, prepared", "-S -M prepared"),
    (Part::TpcB, "TPC-B, simple", "-M simple"),
];

/// In microseconds since 1970, as pgbench logs them.
type Span = Range<u128>;

fn now() -> u128 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros()
}

fn window(length: Duration) -> Span {
    let start = now();
    sleep(length);
    start..now()
}

fn unmonitored() -> Span {
    sleep(SETTLE);
    window(WINDOW / 2)
}

/// The extensions stay loaded, and are switched by their own settings.
fn switch_peer(admin: &mut Client, on: bool, prepared: bool) {
    let track = if on { "top" } else { "none" };
    // A prepared statement gets its id once, and the extensions skip one that has none.
    let ids = if on || prepared { "on" } else { "off" };
    for (name, value) in
        [("pg_stat_statements.track", track), ("pg_stat_kcache.track", track), ("compute_query_id", ids)]
    {
        admin.run(&format!("alter system set {name} = '{value}'"));
    }
    admin.run("select pg_reload_conf()");
}

#[derive(Default)]
struct Rounds {
    /// Unmonitored, agent, unmonitored, peer, and so on, ending unmonitored.
    spans: Vec<Span>,
    hits_per_statement: Vec<f64>,
    agent_cpu: Vec<f64>,
    last: AgentStatus,
}

impl Rounds {
    fn with_agent(&mut self, launch: &Launch) -> Result<()> {
        let agent = launch.clone().start();
        if !launch.arguments.iter().any(|argument| argument == "--collector") {
            eventually("the governor to settle", || (agent.status().collector_level == "lean").then_some(()));
        }
        // Uprobes take a while to go.
        sleep(4 * SETTLE);
        let cpu = cpu_seconds(agent.pid());
        self.spans.push(window(WINDOW));
        self.agent_cpu.push((cpu_seconds(agent.pid()) - cpu) / WINDOW.as_secs_f64());

        let hits = |status: &AgentStatus| status.probes.iter().map(|probe| probe.hits).sum::<u64>();
        if self.hits_per_statement.is_empty() {
            let before = agent.status();
            sleep(10 * WINDOW);
            let after = agent.status();
            self.hits_per_statement
                .push((hits(&after) - hits(&before)) as f64 / (after.statements - before.statements) as f64);
        }
        self.last = agent.status();
        ensure!(
            self.last.statements > 0 && self.last.dropped_records == 0,
            "the agent did not keep up: {:?}",
            self.last
        );
        agent.stop(Signal::SIGTERM);
        Ok(())
    }

    fn with_peer(&mut self, admin: &mut Client, prepared: bool) -> Result<()> {
        admin.run("select pg_stat_statements_reset(), pg_stat_kcache_reset()");
        switch_peer(admin, true, prepared);
        sleep(SETTLE);
        self.spans.push(window(WINDOW));
        switch_peer(admin, false, prepared);
        let seen: f64 = admin.value("select coalesce(sum(exec_user_time), 0) from pg_stat_kcache_detail where query like '%pgbench_accounts%'");
        ensure!(seen > 0.0, "the peer measured nothing");
        Ok(())
    }
}

/// Transactions per second in each span.
fn rates(server: &Postgres, spans: &[Span]) -> Result<Vec<f64>> {
    let mut counts = vec![0_u32; spans.len()];
    for entry in fs::read_dir(server.directory())?
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("pgbench_log"))
    {
        for line in BufReader::new(File::open(entry.path())?).lines() {
            let line = line?;
            let mut fields = line.split(' ').skip(4).map(str::parse::<u128>);
            if let (Some(Ok(seconds)), Some(Ok(micros))) = (fields.next(), fields.next()) {
                let at = seconds * 1_000_000 + micros;
                let index = spans.partition_point(|span| span.end <= at);
                if spans.get(index).is_some_and(|span| span.contains(&at)) {
                    counts[index] += 1;
                }
            }
        }
        fs::remove_file(entry.path())?;
    }
    Ok(counts
        .into_iter()
        .zip(spans)
        .map(|(count, span)| f64::from(count) * 1e6 / (span.end - span.start) as f64)
        .collect())
}

pub fn run(wanted: &dyn Fn(Part) -> bool, rounds: usize, arguments: &str, stop: &AtomicBool) -> Result<()> {
    let workloads: Vec<_> = WORKLOADS.into_iter().filter(|workload| wanted(workload.0)).collect();
    if workloads.is_empty() {
        return Ok(());
    }
    let preload = "shared_preload_libraries = 'pg_stat_statements, pg_stat_kcache'";
    let server = Postgres::start(
        15,
        &[preload, "shared_buffers = 1GB", "max_wal_size = 20GB", "checkpoint_timeout = 1h"],
    );
    server.pgbench("-i -q -s 10");
    let mut admin = server.connect();
    admin.run("create extension pg_stat_statements; create extension pg_stat_kcache");
    let launch = Launch::new(&server, arguments);

    println!(
        "\n| Workload | Unmonitored | yagpcc loses | The peer loses | Level | Hits per statement | Agent's CPU |\n|---|---|---|---|---|---|---|"
    );
    for (part, name, options) in workloads {
        let prepared = part == Part::Prepared;
        switch_peer(&mut admin, false, prepared);
        let load = Background::spawn(
            server.tool("pgbench").args(options.split(' ')).args(["-n", "-c4", "-j2", "-l", "-T86400"]),
        )?;
        sleep(5 * WINDOW);
        let mut measured = Rounds::default();
        for _ in 0..rounds {
            go_on(stop)?;
            measured.spans.push(unmonitored());
            measured.with_agent(&launch)?;
            measured.spans.push(unmonitored());
            measured.with_peer(&mut admin, prepared)?;
        }
        measured.spans.push(unmonitored());
        // Its log is buffered.
        sleep(WINDOW);
        drop(load);

        let rates = rates(&server, &measured.spans)?;
        let loss = |first: usize| {
            let each = (first..rates.len())
                .step_by(4)
                .map(|at| 1.0 - rates[at] / rates[at - 1].midpoint(rates[at + 1]));
            percent_with_interval(&each.collect::<Vec<_>>())
        };
        println!(
            "| {name} | {:.0} TPS | {} | {} | {} | {:.1} | {:.1}% of a core |",
            median(&rates.iter().copied().step_by(2).collect::<Vec<_>>()),
            loss(1),
            loss(3),
            measured.last.collector_level,
            median(&measured.hits_per_statement),
            median(&measured.agent_cpu) * 100.0,
        );
    }
    Ok(())
}
