//! Time added to a Greenplum cluster's long statements.
//!
//! Windows with the agent take turns with windows in which it is suspended, and each is compared
//! with those on its two sides. The cluster keeps every CPU busy, so the agent's own CPU time is
//! part of the loss.

use std::{
    sync::atomic::AtomicBool,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use yagpcc_tests::{Agent, Client, Launch, Postgres, cpu_seconds};

use super::{
    contender::resume_and_reconnect,
    ensure_not_interrupted,
    statistics::{median, percent_with_interval},
};

const TABLES: &str = "\
    create table big as select n, md5(n::text) as s from generate_series(1, 400000) n distributed by (n); \
    create table small as select n, n as m from generate_series(1, 100) n distributed by (n); analyze";

const LONG: [(&str, &str, &str); 2] = [
    ("Redistributing join", "125MB", "select count(*) from big a join big b on a.s = b.s"),
    ("Spilling aggregate", "2MB", "select count(*) from (select s, count(*) from big group by 1) x"),
];

const SETTLE: Duration = Duration::from_millis(30);

/// The unmonitored measures, and each monitored one over the mean of its neighbours.
fn alternate_windows(
    cluster: &Postgres,
    agent: &Agent,
    rounds: usize,
    stop: &AtomicBool,
    mut measure: impl FnMut() -> f64,
) -> Result<(Vec<f64>, Vec<f64>)> {
    let mut observer = cluster.connect();
    agent.suspend();
    let mut plain = vec![measure()];
    let mut ratios = Vec::new();
    for round in 0..rounds {
        ensure_not_interrupted(stop)?;
        resume_and_reconnect(agent, &mut observer);
        let monitored = measure();
        agent.suspend();
        plain.push(measure());
        ratios.push(monitored / plain[round].midpoint(plain[round + 1]));
    }
    agent.resume();
    Ok((plain, ratios))
}

fn hits(agent: &Agent) -> u64 {
    // The counts are published once a second.
    sleep(Duration::from_millis(1600));
    agent.status().probes.iter().map(|probe| probe.hits).sum()
}

fn timed(client: &mut Client, sql: &str) -> f64 {
    // The first statement after a resume finds the agent catching up.
    client.run("select count(*) from small");
    sleep(SETTLE);
    let started = Instant::now();
    client.run(sql);
    started.elapsed().as_secs_f64()
}

fn long_statements(cluster: &Postgres, agent: &Agent, rounds: usize, stop: &AtomicBool) -> Result<()> {
    let mut client = cluster.connect();
    for (name, memory, sql) in LONG {
        client.run(&format!("set statement_mem = '{memory}'; {sql}"));
        let before = hits(agent);
        let cpu = cpu_seconds(agent.pid());
        let started = Instant::now();
        (0..10).for_each(|_| _ = client.run(sql));
        let own = (cpu_seconds(agent.pid()) - cpu) / started.elapsed().as_secs_f64();
        let hits = (hits(agent) - before) / 10;
        let level = agent.status().collector_level;
        let (plain, ratios) = alternate_windows(cluster, agent, rounds, stop, || timed(&mut client, sql))?;
        let added = percent_with_interval(&ratios.iter().map(|ratio| ratio - 1.0).collect::<Vec<_>>());
        println!(
            "| {name} | {:.0} ms | {added} | {level} | {hits} | {:.1}% of a core |",
            median(&plain) * 1000.0,
            own * 100.0
        );
    }
    Ok(())
}

pub fn run(rounds: usize, arguments: &str, stop: &AtomicBool) -> Result<()> {
    let cluster = Postgres::start_greenplum(&["shared_buffers = 256MB"]);
    cluster.connect().run(TABLES);
    let agent = Launch::new(&cluster, arguments).start();
    println!(
        "\n| Workload | Unmonitored | yagpcc costs | Level | Hits per statement | Agent's CPU |\n|---|---|---|---|---|---|"
    );
    long_statements(&cluster, &agent, rounds, stop)
}
