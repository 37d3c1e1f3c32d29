//! Time added to long statements.
//!
//! Two like servers run each statement at the same time on the same CPU, one watched and one not. The kernel
//! switches between them every few milliseconds, so whatever slows the machine slows both, and their CPU times can
//! be compared closely. A probe's cost is part of the CPU time of the backend that hits it.
//!
//! The servers change places half way, which cancels any difference between them. Each has its own copy of the
//! executable, so that uprobes reach only the watched one. The agent works on another CPU, where it would go
//! unnoticed, so its share of a core is added to the result.

use std::{
    sync::atomic::AtomicBool,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use yagpcc_tests::{Client, Launch, Postgres, cpu_seconds};

use super::{
    allowed_cpus,
    contender::{CpuMeter, hits, polling_backend},
    ensure_not_interrupted, pin,
    statistics::{Estimate, mean, median},
};

/// The agent publishes its counts once a second.
const PUBLISHED_AFTER: Duration = Duration::from_millis(1100);

/// The workload that lasts well past `--plan-after`, and is sampled at the quick pace for most of its time.
const FOLLOWED: &str = "Join whose plan is followed";

const WORKLOADS: [(&str, &str); 5] = [
    ("Scan", "select count(*) from big where filler like '%abc%'"),
    ("Hash join", "select count(*) from big join small on small.id = big.id % 50000"),
    ("Spilling sort", "select id from big where id <= 200000 order by filler offset 199999"),
    (FOLLOWED, "select max(md5(repeat(filler, 100))) from big join small on small.id = big.id % 50000"),
    (
        "PL/pgSQL loop of a million statements",
        "do $$ begin for i in 1..1000000 loop perform i; end loop; end $$",
    ),
];

pub fn timed(client: &mut Client, sql: &str) -> f64 {
    let started = Instant::now();
    client.run(sql);
    started.elapsed().as_secs_f64()
}

fn server() -> (Postgres, Client) {
    let mut server = Postgres::create(15, &["shared_buffers = 512MB", "max_parallel_workers_per_gather = 0"]);
    server.copy_executable();
    server.launch();
    let mut client = server.connect();
    client.run("create table big as select id, md5(id::text) as filler from generate_series(1, 1000000) id");
    client.run("create table small as select generate_series(0, 49999) as id");
    client.run("vacuum analyze");
    (server, client)
}

/// The runs of one statement while the servers keep their places.
#[derive(Default)]
struct Runs {
    /// The CPU seconds that the second server took.
    plain: Vec<f64>,
    /// The logarithm of the first server's CPU time over the second's.
    excess: Vec<f64>,
}

fn run_side_by_side(
    servers: &mut [(Postgres, Client); 2],
    sql: &str,
    count: usize,
    stop: &AtomicBool,
) -> Result<Runs> {
    let mut runs = Runs::default();
    for run in 0..count {
        ensure_not_interrupted(stop)?;
        let before = servers.each_ref().map(|(_, client)| cpu_seconds(client.pid));
        // They take turns to start first.
        for index in [run % 2, 1 - run % 2] {
            servers[index].1.start(sql);
        }
        for (_, client) in servers.iter_mut() {
            let error = client.receive().error;
            ensure!(error.is_none(), "{sql} failed: {error:?}");
        }
        let [first, second] = [0, 1].map(|index| cpu_seconds(servers[index].1.pid) - before[index]);
        runs.plain.push(second);
        runs.excess.push((first / second).ln());
    }
    Ok(runs)
}

/// What the first place adds, from runs before and after the servers have changed places.
///
/// No run is left out, since the dearest may be those in which the governor tries its probes again.
fn added(halves: &[Runs]) -> Estimate {
    let pairs = halves[0].excess.iter().zip(&halves[1].excess);
    Estimate::mean(&pairs.map(|(before, after)| before.midpoint(*after).exp_m1()).collect::<Vec<_>>())
}

/// One statement's figures, with an entry for each half of the benchmark.
#[derive(Default)]
struct Figures {
    /// The first run under a new agent, in which the governor has yet to learn what its probes cost.
    first: Vec<Runs>,
    watched: Vec<Runs>,
    /// The runs in which neither server is watched.
    null: Vec<Runs>,
    /// The CPU time of the agent and its connection, as a share of one core.
    agent_cpu: Vec<f64>,
    hits_per_run: Vec<f64>,
}

pub fn run(rounds: usize, arguments: &str, stop: &AtomicBool) -> Result<()> {
    let mut servers = [server(), server()];
    let cpu = allowed_cpus()?[0];
    for (_, client) in &mut servers {
        pin(client.pid, cpu)?;
        for (_, sql) in WORKLOADS {
            client.run(sql);
        }
    }
    // The last two take several times as long as the others.
    let count = |sql: &str| {
        if WORKLOADS[3..].iter().any(|(_, long)| *long == sql) { rounds / 12 } else { rounds / 4 }.max(2)
    };

    let mut all = WORKLOADS.map(|_| Figures::default());
    for _ in 0..2 {
        servers.reverse();
        for ((_, sql), figures) in WORKLOADS.iter().zip(&mut all) {
            figures.null.push(run_side_by_side(&mut servers, sql, (count(sql) / 2).max(2), stop)?);
        }
        let agent = Launch::new(&servers[0].0, arguments).start();
        let backend = polling_backend(&mut servers[0].0.connect());
        for ((name, sql), figures) in WORKLOADS.iter().zip(&mut all) {
            figures.first.push(run_side_by_side(&mut servers, sql, 1, stop)?);
            sleep(PUBLISHED_AFTER);
            let before = agent.status();
            let meter = CpuMeter::start(&agent, backend);
            let started = Instant::now();
            figures.watched.push(run_side_by_side(&mut servers, sql, count(sql), stop)?);
            let elapsed = started.elapsed();
            let during = meter.seconds();
            // What the agent has put off is what the next idle second takes more than the one after it.
            let [next, idle] = [(); 2].map(|()| {
                let meter = CpuMeter::start(&agent, backend);
                sleep(PUBLISHED_AFTER);
                meter.seconds()
            });
            figures.agent_cpu.push((during + (next - idle).max(0.0)) / elapsed.as_secs_f64());
            let after = agent.status();
            ensure!(
                after.statements - before.statements >= count(sql) as u64,
                "{name}: the agent missed some runs"
            );
            figures.hits_per_run.push((hits(&after) - hits(&before)) as f64 / count(sql) as f64);
        }
        agent.stop(Signal::SIGTERM);
    }

    println!(
        "\n| Workload | Unmonitored | yagpcc adds | Of that, the agent's CPU | With no agent | Probe hits in a run | Added to the first run |\n|---|---|---|---|---|---|---|"
    );
    for ((name, _), figures) in WORKLOADS.iter().zip(&all) {
        let plain: Vec<_> = figures.watched.iter().flat_map(|runs| &runs.plain).copied().collect();
        let agent_cpu = mean(&figures.agent_cpu);
        println!(
            "| {name} | {:.0} ms | {} | {:.2}% | {} | {:.0} | {:.1}% |",
            median(&plain) * 1000.0,
            added(&figures.watched).plus(agent_cpu),
            agent_cpu * 100.0,
            added(&figures.null),
            mean(&figures.hits_per_run),
            (added(&figures.first).mean + agent_cpu) * 100.0
        );
    }
    Ok(())
}
