//! How fast history is written, what sampling the load costs, and how fast a full history is read.

use std::{
    path::Path,
    sync::atomic::AtomicBool,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use yagpcc_model::Timestamp;
use yagpcc_proto::ext::v1::{GetActiveSessionsRequest, HistoryFilter};
use yagpcc_tests::{Launch, Postgres, cpu_seconds, eventually};

use super::{
    ensure_not_interrupted,
    history_loads::{self, HeavyLoad},
    history_questions::{self, DAYS_AGO},
};

const RATE: u32 = 5000;
const SECONDS: u32 = 20;
const ACTIVE_SESSIONS: usize = 1000;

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

/// The CPU time of an agent's threads that have one of these names.
fn thread_seconds(pid: i32, names: &[&str]) -> Result<f64> {
    let mut nanos = 0;
    for task in procfs::process::Process::new(pid)?.tasks()?.flatten() {
        if task.stat().is_ok_and(|stat| names.contains(&&*stat.comm)) {
            nanos += task.schedstat()?.sum_exec_runtime;
        }
    }
    Ok(nanos as f64 / 1e9)
}

/// Measures the threads that sample and store the load, while many sessions are each in a statement of their own shape.
fn sample() -> Result<()> {
    /// Long enough to have a roll-up in it.
    const WINDOW: Duration = Duration::from_secs(90);
    let server = Postgres::start(15, &[&format!("max_connections = {}", ACTIVE_SESSIONS + 20)]);
    let agent = Launch::new(&server, "--history-sessions-every 0s").start();
    let mut clients: Vec<_> = (0..ACTIVE_SESSIONS).map(|_| server.connect()).collect();
    for (number, client) in clients.iter_mut().enumerate() {
        client.start(&format!("select pg_sleep(600) as {}", "x".repeat(1 + number % 60)));
    }
    sleep(Duration::from_secs(10));
    let threads = || thread_seconds(agent.pid(), &["load-sampler", "history", "outsiders"]);
    let since = SystemTime::now();
    let (sampling, whole) = (threads()?, cpu_seconds(agent.pid()));
    sleep(WINDOW);
    let percent = |seconds: f64| 100.0 * seconds / WINDOW.as_secs_f64();
    let (sampling, whole) = (percent(threads()? - sampling), percent(cpu_seconds(agent.pid()) - whole));
    let filter = HistoryFilter { since: Some(since.into()), ..Default::default() };
    let load = agent.call(
        agent
            .history()
            .get_active_sessions(GetActiveSessionsRequest { filter: Some(filter), ..Default::default() }),
    )?;
    println!(
        "\nSampling and storing {:.0} active sessions takes {sampling:.2}% of a core, of the agent's {whole:.2}%.",
        load.active_sessions
    );
    Ok(())
}

/// Starts an agent on a file that has a load up to `end`, and asks it.
fn read(server: &Postgres, path: &Path, load: HeavyLoad, end: Timestamp) -> Result<()> {
    let agent = Launch::new(server, "--collector lean").with("--history", path).start();
    let started = Instant::now();
    server.connect().run("select 1");
    eventually("the first write", || (agent.history_status().written > 0).then_some(()));
    let first_write = started.elapsed().as_secs_f64();
    // The check of the file would take a CPU from the questions.
    while thread_seconds(agent.pid(), &["history-check"])? > 0.0 {
        sleep(Duration::from_millis(100));
    }
    let checked = started.elapsed().as_secs_f64();

    let status = agent.history_status();
    let kept = status.coverage.unwrap_or_default();
    let days = |since: Option<i64>| {
        since.map_or("all".into(), |since| format!("{:.1} days", (end.seconds() - since) as f64 / 86_400.0))
    };
    let [totals, seconds, slow, detail] =
        [kept.kept_since, kept.seconds_since, kept.slow_since, kept.detail_since]
            .map(|since| days(since.map(|time| time.seconds)));
    println!("\n{}, in {} MiB:", load.name(), status.bytes >> 20);
    println!(
        "Totals: {totals}. Each second's load: {seconds}. Every slow statement: {slow}. Buckets: {detail}."
    );
    println!(
        "The first write came {first_write:.1} s after the start, and the check of the file took {checked:.1} s.\n"
    );
    println!(
        "| Median, longest | {} |\n|---|---|---|---|",
        DAYS_AGO.map(|days| format!("{days} days ago")).join(" | ")
    );
    history_questions::ask_all(&agent, end.into())?;
    agent.stop(Signal::SIGTERM);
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
    drop(warehouse);
    sample()?;

    let end = Timestamp::at_minute(Timestamp::now().minute());
    let loads = [HeavyLoad::Shapes, HeavyLoad::SlowStatements];
    let files = loads.map(|load| (load, directory.path().join(format!("{load:?}.db"))));
    std::thread::scope(|scope| {
        let fills = files
            .each_ref()
            .map(|(load, path)| scope.spawn(move || history_loads::fill(path, *load, end, stop)));
        fills.into_iter().try_for_each(|fill| fill.join().expect("a fill has panicked"))
    })?;
    for (load, path) in &files {
        read(&server, path, *load, end)?;
    }
    Ok(())
}
