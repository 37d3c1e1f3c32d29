//! Time added to long statements.
//!
//! Two like servers run each statement in turn, one watched and one not, and change places half
//! way. Each has its own copy of the executable, so that uprobes reach only the watched one. One
//! backend leaves a CPU free, where the agent's work would go unnoticed, so the agent's CPU time is
//! added to the statement's time.

use std::{
    sync::atomic::AtomicBool,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use yagpcc_tests::{Client, Launch, Postgres, cpu_seconds};

use super::{
    ensure_not_interrupted,
    statistics::{median, percent_with_interval},
};

const WORKLOADS: [(&str, &str); 4] = [
    ("Scan", "select count(*) from big where filler like '%abc%'"),
    ("Hash join", "select count(*) from big join small on small.id = big.id % 50000"),
    ("Spilling sort", "select id from big where id <= 200000 order by filler offset 199999"),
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

pub fn run(rounds: usize, arguments: &str, stop: &AtomicBool) -> Result<()> {
    let mut servers = [server(), server()];
    println!(
        "\n| Workload | Unmonitored | yagpcc adds | Of that, the agent's CPU | Probe hits in a first run |\n|---|---|---|---|---|"
    );
    for (name, sql) in WORKLOADS {
        let mut plain = Vec::new();
        let mut added = Vec::new();
        let mut own = Vec::new();
        let mut hits = 0;
        // The loop takes ten times as long as the others.
        let rounds = if sql.starts_with("do") { rounds / 10 } else { rounds / 2 };
        let mut halves = [Vec::new(), Vec::new()];
        for half in &mut halves {
            servers.reverse();
            let [(server, watched), (_, unwatched)] = &mut servers;
            timed(unwatched, sql);
            let agent = Launch::new(server, arguments).start();
            let all_hits = || {
                // The counts are published once a second.
                sleep(Duration::from_millis(1100));
                agent.status().probes.iter().map(|probe| probe.hits).sum::<u64>()
            };
            let before = all_hits();
            timed(watched, sql);
            hits = all_hits() - before;

            let mut cpu = 0.0;
            let mut last = timed(unwatched, sql);
            let mut monitored_time = 0.0;
            for _ in 0..rounds.max(1) {
                ensure_not_interrupted(stop)?;
                let before = cpu_seconds(agent.pid());
                let monitored = timed(watched, sql);
                cpu += cpu_seconds(agent.pid()) - before;
                let next = timed(unwatched, sql);
                half.push(monitored / std::mem::replace(&mut last, next).midpoint(next) - 1.0);
                monitored_time += monitored;
                plain.push(next);
            }
            let share = cpu / monitored_time;
            for ratio in half.iter_mut() {
                *ratio += share;
            }
            own.push(share);
            agent.stop(nix::sys::signal::Signal::SIGTERM);
        }
        // Averaging one run from each half cancels any difference between the servers themselves.
        added.extend(halves[0].iter().zip(&halves[1]).map(|(first, second)| first.midpoint(*second)));
        let plain = median(&plain) * 1000.0;
        let own = own[0].midpoint(own[1]) * 100.0;
        println!("| {name} | {plain:.0} ms | {} | {own:.2}% | {hits} |", percent_with_interval(&added));
    }
    Ok(())
}
