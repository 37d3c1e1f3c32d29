//! Time added to long statements.
//!
//! Each run with the agent lies between two without. One backend leaves a CPU free, where the
//! agent's work would go unnoticed, so its CPU time is added to the statement's time.

use std::{
    sync::atomic::AtomicBool,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::sys::signal::Signal;
use yagpcc_tests::{Client, Launch, Postgres, cpu_seconds};

use super::{
    go_on,
    statistics::{median, percent_with_interval},
};

const WORKLOADS: [(&str, &str); 4] = [
    ("Scan", "select count(*) from big where filler like '%abc%'"),
    ("Hash join", "select count(*) from big join small on small.id = big.id % 50000"),
    ("Spilling sort", "select id from big where id <= 600000 order by filler offset 599999"),
    (
        "PL/pgSQL loop of a million statements",
        "do $$ begin for i in 1..1000000 loop perform i; end loop; end $$",
    ),
];

fn timed(client: &mut Client, sql: &str) -> f64 {
    let started = Instant::now();
    client.run(sql);
    started.elapsed().as_secs_f64()
}

pub fn run(rounds: usize, arguments: &str, stop: &AtomicBool) -> Result<()> {
    let server = Postgres::start(15, &["shared_buffers = 1GB", "max_parallel_workers_per_gather = 0"]);
    let mut client = server.connect();
    client.run("create table big as select id, md5(id::text) as filler from generate_series(1, 2000000) id");
    client.run("create table small as select generate_series(0, 49999) as id");
    client.run("vacuum analyze");
    let launch = Launch::new(&server, arguments);

    println!(
        "\n| Workload | Unmonitored | yagpcc adds | Of that, the agent's CPU | Probe hits, the agent's own SQL included |\n|---|---|---|---|---|"
    );
    for (name, sql) in WORKLOADS {
        timed(&mut client, sql);
        let (mut plain, mut added, mut own, mut hits) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for _ in 0..rounds {
            go_on(stop)?;
            // Every run follows the same pause, so that all find the caches equally cold.
            let pause = || sleep(Duration::from_millis(200));
            pause();
            let before = timed(&mut client, sql);
            // A new agent has every probe attached, and must find out about a loop each time.
            let agent = launch.clone().start();
            pause();
            let cpu = cpu_seconds(agent.pid());
            let monitored = timed(&mut client, sql);
            let cpu = cpu_seconds(agent.pid()) - cpu;
            if hits.is_empty() {
                // The counts are published once a second.
                sleep(Duration::from_millis(1100));
                hits.push(agent.status().probes.iter().map(|probe| probe.hits).sum::<u64>());
            }
            agent.stop(Signal::SIGTERM);
            pause();
            let reference = before.midpoint(timed(&mut client, sql));
            plain.push(reference);
            added.push((monitored + cpu) / reference - 1.0);
            own.push(cpu / reference);
        }
        let (plain, own) = (median(&plain) * 1000.0, median(&own) * 100.0);
        println!("| {name} | {plain:.0} ms | {} | {own:.2}% | {} |", percent_with_interval(&added), hits[0]);
    }
    Ok(())
}
