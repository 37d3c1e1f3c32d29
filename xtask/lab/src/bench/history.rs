//! How fast history is written, and read when there is much of it.
//!
//! The rows are those of a real pgbench. SQL then copies them under new keys, with a thousand shapes,
//! a million to each day.

use std::{
    path::Path,
    sync::atomic::AtomicBool,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use yagpcc_proto::{
    QueryKey,
    ext::v1::{GroupQueriesRequest, HistoryFilter, ListQueriesRequest},
};
use yagpcc_tests::{Agent, Launch, Postgres, cpu_seconds};

use super::{ensure_not_interrupted, statistics::percentile};

const RATE: u32 = 5000;
const SECONDS: u32 = 20;
const SEEDS: i64 = 50_000;
const PER_DAY: i64 = 1_000_000;
const DAY_MICROS: i64 = 86_400_000_000;

fn write(server: &Postgres, what: &str, history: &str) -> Result<()> {
    let agent =
        Launch::new(server, "--collector lean --min-precise-duration 0s").with("--history", history).start();
    sleep(Duration::from_secs(1));
    let cpu = cpu_seconds(agent.pid());
    let started = Instant::now();
    server.pgbench(&format!("-n -S -c 4 -R {RATE} -T {SECONDS}"));
    let seconds = started.elapsed().as_secs_f64();
    let behind = agent.history_status().waiting;
    let cpu = (cpu_seconds(agent.pid()) - cpu) / seconds;
    sleep(Duration::from_secs(3));
    let status = agent.history_status();
    let seen = agent.status().statements;
    ensure!(
        history == "off" || (status.written >= seen && status.dropped == 0),
        "{seen} were seen: {status:?}"
    );
    let peak = procfs::process::Process::new(agent.pid())?.status()?.vmrss.unwrap_or(0) >> 10;
    println!(
        "| {what} | {:.0}/s | {behind} | {:.1}% of a core | {peak} MiB |",
        seen as f64 / seconds,
        cpu * 100.0
    );
    agent.stop(Signal::SIGTERM);
    Ok(())
}

/// Row `n` of all has the key `1-(n % 100)-(n / 100 + 1)`. Day 0 ends now.
fn add_days(path: &Path, days: std::ops::Range<i64>, now: i64, stop: &AtomicBool) -> Result<()> {
    let file = rusqlite::Connection::open(path)?;
    file.execute_batch("pragma synchronous = off; pragma cache_size = -400000")?;
    if days.start == 0 {
        file.execute_batch(&format!(
            "create table seeds as select * from statements limit {SEEDS}; delete from statements"
        ))?;
    }
    let mut columns = file.prepare("select name from pragma_table_info('statements')")?;
    let columns = columns.query_map([], |row| row.get(0))?.collect::<Result<Vec<String>, _>>()?;
    let value = |column: &String| match &**column {
        "ended" => {
            format!("{now} - (n / {PER_DAY} + 1) * {DAY_MICROS} + n % {PER_DAY} * {}", DAY_MICROS / PER_DAY)
        }
        "tmid" => "1".into(),
        "ssid" => "n % 100".into(),
        "ccnt" => "n / 100 + 1".into(),
        "query_id" => "query_id + n * 7919 % 1000".into(),
        "cpu_ns" | "rchar_bytes" => format!("{column} + abs(random() % 1000000)"),
        other => other.into(),
    };
    let values = columns.iter().map(value).collect::<Vec<_>>().join(", ");
    for first in (days.start * PER_DAY..days.end * PER_DAY).step_by(SEEDS.try_into()?) {
        file.execute_batch(&format!(
            "insert into statements select {values} from (select *, rowid - 1 + {first} as n from seeds)"
        ))?;
        ensure_not_interrupted(stop)?;
    }
    Ok(())
}

fn time(rounds: i64, mut call: impl FnMut(i64) -> Result<()>) -> Result<String> {
    let timed = |round| {
        let started = Instant::now();
        call(round).map(|()| started.elapsed().as_secs_f64() * 1000.0)
    };
    let times = (0..rounds).map(timed).collect::<Result<Vec<_>>>()?;
    Ok(format!("{:.1} ms, {:.1} ms", percentile(&times, 50), percentile(&times, 99)))
}

fn read(agent: &Agent, days: i64, now: SystemTime) -> Result<()> {
    let started = Instant::now();
    while agent.history_status().bytes == 0 {
        ensure!(agent.history_status().error.is_empty(), "{}", agent.history_status().error);
        sleep(Duration::from_millis(50));
    }
    let checked = started.elapsed().as_secs_f64();
    let look_up = time(2000, |round| {
        let n = round * 2_654_435_761 % (days * PER_DAY);
        Ok(agent
            .query(QueryKey { tmid: 1, ssid: (n % 100).try_into()?, ccnt: (n / 100 + 1).try_into()? })
            .map(drop)?)
    })?;
    let filter = Some(HistoryFilter {
        since: Some((now - Duration::from_hours(24)).into()),
        ..HistoryFilter::default()
    });
    let statements = time(20, |_| {
        let request = ListQueriesRequest {
            filter: filter.clone(),
            order_by: "read".into(),
            ..ListQueriesRequest::default()
        };
        ensure!(
            agent.call(agent.history().list_queries(request))?.queries.len() == 20,
            "the page is not full"
        );
        Ok(())
    })?;
    let shapes = |order_by: &str, rounds| {
        time(rounds, |_| {
            let request = GroupQueriesRequest {
                filter: filter.clone(),
                order_by: order_by.into(),
                ..GroupQueriesRequest::default()
            };
            ensure!(
                agent.call(agent.history().group_queries(request))?.groups.len() == 20,
                "the page is not full"
            );
            Ok(())
        })
    };
    let size = agent.history_status().bytes >> 20;
    println!(
        "| {days} million, {size} MiB | {checked:.1} s | {look_up} | {statements} | {} | {} |",
        shapes("read", 20)?,
        shapes("shared_blks_hit", 3)?
    );
    Ok(())
}

pub fn run(stop: &AtomicBool) -> Result<()> {
    let server = Postgres::start(15, &[]);
    let warehouse = Postgres::start(15, &[]);
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("history.db");
    server.pgbench("-i -q -s 10");
    println!(
        "\n| History | Statements | Waiting at the end | Agent's CPU | Its memory |\n|---|---|---|---|---|"
    );
    for (what, history) in
        [("Off", "off"), ("SQLite", &*path.to_string_lossy()), ("PostgreSQL", &warehouse.url())]
    {
        write(&server, what, history)?;
        ensure_not_interrupted(stop)?;
    }
    drop((server, warehouse));

    println!("\nMedian, and 99th percentile:\n");
    println!(
        "| Stored | Check at start | `GetGPQuery` | A day's top 20 statements | Its top 20 shapes | The same by a metric that `hours` lacks |\n|---|---|---|---|---|---|"
    );
    let now = SystemTime::now();
    for days in [0..1, 1..10] {
        add_days(
            &path,
            days.clone(),
            now.duration_since(SystemTime::UNIX_EPOCH)?.as_micros().try_into()?,
            stop,
        )?;
        let agent = Launch::watching([], "--collector procfs --history-max-size 100GiB")
            .with("--history", &path)
            .start();
        read(&agent, days.end, now)?;
        agent.stop(Signal::SIGTERM);
    }
    Ok(())
}
