//! What following the plans of a hundred running statements costs the agent, with its default budget.

use std::{
    sync::atomic::AtomicBool,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use yagpcc_proto::GetGpSessionsReq;
use yagpcc_tests::{Agent, Launch, Postgres};

use super::{
    contender::{CpuMeter, polling_backend},
    ensure_not_interrupted,
    statistics::{mean, median},
};

const STATEMENTS: usize = 100;
/// The allowance that the agent has saved up is spent within this long.
const SETTLING: Duration = Duration::from_secs(40);
const MEASURED_SECONDS: usize = 30;

const WORKLOADS: [(&str, &str); 2] = [
    ("Each keeps a CPU busy", "md5(repeat(s, 30000)) > ''"),
    ("Each wakes five times a second", "pg_sleep(0.2 + big.n - big.n) is not null"),
];

/// The seconds since each running statement's nodes were read, for those that have been.
fn reading_ages(agent: &Agent) -> Result<Vec<f64>> {
    let request =
        GetGpSessionsReq { hide_empty_queries: true, page_size: 1000, ..GetGpSessionsReq::default() };
    let keys = agent.list(request)?.sessions_state.into_iter().filter_map(|session| session.running_query);
    let times = keys.filter_map(|key| SystemTime::try_from(agent.plan(key).read_time?).ok());
    Ok(times.map(|time| time.elapsed().unwrap_or_default().as_secs_f64()).collect())
}

fn measure(server: &Postgres, arguments: &str, stop: &AtomicBool) -> Result<String> {
    let agent = Launch::new(server, arguments).start();
    let backend = polling_backend(&mut server.connect());
    sleep(SETTLING);
    let (meter, began) = (CpuMeter::start(&agent, backend), Instant::now());
    let mut reported = Vec::new();
    for _ in 0..MEASURED_SECONDS {
        ensure_not_interrupted(stop)?;
        sleep(Duration::from_secs(1));
        reported.push(agent.status().overhead);
    }
    let of_host =
        meter.seconds() / began.elapsed().as_secs_f64() / std::thread::available_parallelism()?.get() as f64;
    let ages = reading_ages(&agent)?;
    let age = if ages.is_empty() { String::new() } else { format!("{:.1} s", median(&ages)) };
    let level = agent.status().collector_level;
    agent.stop(Signal::SIGTERM);
    Ok(format!(
        "{:.2}% | {:.2}% | {level} | {} | {age}",
        of_host * 100.0,
        mean(&reported) * 100.0,
        ages.len()
    ))
}

pub fn run(stop: &AtomicBool) -> Result<()> {
    println!(
        "\n| {STATEMENTS} statements | Plans | The agent's share of the host | Overhead reported | Level | Plans read | Median age of a reading |"
    );
    println!("|---|---|---|---|---|---|---|");
    for (name, condition) in WORKLOADS {
        let server = Postgres::start(15, &["max_connections = 120", "max_parallel_workers_per_gather = 0"]);
        let mut admin = server.connect();
        admin.run("create table big as select n, md5(n::text) as s from generate_series(1, 100000) n");
        admin.run("create table small as select generate_series(0, 99) as m; analyze");
        let mut clients: Vec<_> = (0..STATEMENTS).map(|_| server.connect()).collect();
        for client in &mut clients {
            // The agent and this program must still get their turns.
            let niceness =
                std::process::Command::new("renice").args(["19", &client.pid.to_string()]).output();
            niceness.context("renice does not run")?;
            // Each backend leads a session, which the scheduler may treat as a group with a niceness of its own.
            let group = format!("/proc/{}/autogroup", client.pid);
            if std::path::Path::new(&group).exists() {
                std::fs::write(group, "19")?;
            }
            client.start(&format!("select m, count(*) from big join small on m = n % 100 where {condition} group by m order by 2"));
        }
        for (plans, arguments) in [("off", "--plan-after off"), ("on", "")] {
            println!("| {name} | {plans} | {} |", measure(&server, arguments, stop)?);
        }
    }
    Ok(())
}
