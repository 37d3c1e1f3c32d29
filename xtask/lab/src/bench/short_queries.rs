//! Throughput lost under pgbench.
//!
//! One pgbench runs throughout, and logs when each transaction ends. Windows with the agent and
//! with the peer take turns, and each is compared with the unmonitored ones on its two sides. The
//! agent is suspended in between, which detaches its probes, since starting it anew would put
//! seconds of a noisy machine's drift between the windows. The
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
use yagpcc_proto::ext::v1::AgentStatus;
use yagpcc_tests::{Agent, Client, Launch, Postgres, cpu_seconds};

use super::{
    Background, Part, ensure_not_interrupted, resume_and_reconnect,
    statistics::{median, percent_with_interval},
};

/// The agent reads its ring once in this time, so each window holds one whole reading.
const WINDOW: Duration = Duration::from_millis(200);
const SETTLE: Duration = Duration::from_millis(30);
const STEADY: Duration = Duration::from_secs(8);

const WORKLOADS: [(Part, &str, &str); 4] = [
    (Part::Simple, "`pgbench -S`, simple", "-S -M simple"),
    (Part::Prepared, "`pgbench -S`, prepared", "-S -M prepared"),
    (Part::TpcB, "TPC-B, simple", "-M simple"),
    (Part::Shapes, "`pgbench -S` with a new shape each", "-M simple -f shapes.sql"),
];

/// The peer ignores aliases, and so has it easier.
const SHAPES: &str = "\\set aid random(1, 1000000)\n\\set n random(1, 1000000000)\n\
    select abalance as c:n from pgbench_accounts where aid = :aid;\n";

/// A span of time in microseconds since 1970, as pgbench logs them.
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

/// Whether the extensions that the agent is compared with are measuring.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Peer {
    On,
    Off,
}

/// Switches the extensions by their own settings. They stay loaded.
fn switch_peer(admin: &mut Client, peer: Peer, workload: Part) {
    let track = if peer == Peer::On { "top" } else { "none" };
    // A prepared statement gets its id once, and the extensions skip one that has none.
    let ids = if peer == Peer::On || workload == Part::Prepared { "on" } else { "off" };
    for (name, value) in
        [("pg_stat_statements.track", track), ("pg_stat_kcache.track", track), ("compute_query_id", ids)]
    {
        admin.run(&format!("alter system set {name} = '{value}'"));
    }
    admin.run("select pg_reload_conf()");
}

/// What an agent does when it is left to run.
struct SteadyState {
    level: String,
    hits_per_statement: f64,
    /// The agent's CPU time, as a share of one core.
    cpu: f64,
}

fn steady_state(agent: &Agent) -> SteadyState {
    let hits = |status: &AgentStatus| status.probes.iter().map(|probe| probe.hits).sum::<u64>();
    sleep(STEADY / 2);
    let before = agent.status();
    let cpu = cpu_seconds(agent.pid());
    sleep(STEADY);
    let after = agent.status();
    let cpu = cpu_seconds(agent.pid()) - cpu;
    let hits_per_statement =
        (hits(&after) - hits(&before)) as f64 / (after.statements - before.statements) as f64;
    SteadyState { level: after.collector_level, hits_per_statement, cpu: cpu / STEADY.as_secs_f64() }
}

/// Windows in the order unmonitored, agent, unmonitored, peer, and so on, ending unmonitored.
fn alternate_windows(
    agent: &Agent,
    admin: &mut Client,
    part: Part,
    rounds: usize,
    stop: &AtomicBool,
) -> Result<Vec<Span>> {
    let mut spans = Vec::new();
    admin.run("select pg_stat_statements_reset(), pg_stat_kcache_reset()");
    agent.suspend();
    for _ in 0..rounds {
        ensure_not_interrupted(stop)?;
        spans.push(unmonitored());
        resume_and_reconnect(agent, admin);
        sleep(SETTLE);
        spans.push(window(WINDOW));
        agent.suspend();
        spans.push(unmonitored());
        switch_peer(admin, Peer::On, part);
        sleep(SETTLE);
        spans.push(window(WINDOW));
        switch_peer(admin, Peer::Off, part);
    }
    spans.push(unmonitored());
    agent.resume();
    Ok(spans)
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
    fs::write(server.directory().join("shapes.sql"), SHAPES)?;
    let mut admin = server.connect();
    admin.run("create extension pg_stat_statements; create extension pg_stat_kcache");
    let launch = Launch::new(&server, arguments);

    println!(
        "\n| Workload | Unmonitored | yagpcc loses | The peer loses | Level | Hits per statement | Agent's CPU |\n|---|---|---|---|---|---|---|"
    );
    for (part, name, options) in workloads {
        switch_peer(&mut admin, Peer::Off, part);
        let load = Background::spawn(
            server.tool("pgbench").args(options.split(' ')).args(["-n", "-c4", "-j2", "-l", "-T86400"]),
        )?;
        let agent = launch.clone().start();
        let SteadyState { level, hits_per_statement, cpu } = steady_state(&agent);
        let before = agent.status();
        let spans = alternate_windows(&agent, &mut admin, part, rounds, stop)?;
        let after = agent.status();
        // Its log is buffered.
        sleep(5 * WINDOW);
        drop(load);
        agent.stop(nix::sys::signal::Signal::SIGTERM);

        // Neither may have had it easy by missing statements.
        let rates = rates(&server, &spans)?;
        let in_windows =
            |first: usize| rates.iter().skip(first).step_by(4).sum::<f64>() * WINDOW.as_secs_f64();
        let by_peer: f64 =
            admin.value("select sum(calls) from pg_stat_statements join pg_stat_kcache() using (queryid)");
        ensure!(by_peer >= in_windows(3), "the peer saw only {by_peer} statements");
        let by_agent = (after.statements - before.statements) as f64;
        ensure!(
            by_agent >= in_windows(1) && after.dropped_records == 0,
            "the agent did not keep up: {after:?}"
        );
        let loss = |first: usize| {
            let each = (first..rates.len())
                .step_by(4)
                .map(|at| 1.0 - rates[at] / rates[at - 1].midpoint(rates[at + 1]));
            percent_with_interval(&each.collect::<Vec<_>>())
        };
        println!(
            "| {name} | {:.0} TPS | {} | {} | {level} | {hits_per_statement:.1} | {:.1}% of a core |",
            median(&rates.iter().copied().step_by(2).collect::<Vec<_>>()),
            loss(1),
            loss(3),
            cpu * 100.0,
        );
    }
    Ok(())
}
