//! The speed of listings, and what polling costs.
//!
//! 5,000 sessions are real backends. 50,000 would not fit in a small machine's memory, so for the
//! comparison both sizes are also made up and served by the agent's own store and API code.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tonic::transport::Endpoint;
use yagpcc_proto::{
    GetGpSessionsReq, SessionField, SessionFieldWrapper, SessionFilter, SessionFilterEnum, SortOrder,
};
use yagpcc_tests::{Agent, Client, Launch, Postgres, cpu_seconds, eventually};

use super::{
    Background, ensure_not_interrupted,
    footprint::{CpuUse, measure_cpu},
    made_up,
    statistics::percentile,
};

const CALLS: usize = 2000;
const STORM: Duration = Duration::from_secs(10);
const LISTERS: usize = 8;

/// A reply with its rows left encoded: decoding is the client's work, and ours is a debug build.
#[derive(prost::Message)]
struct Page {
    #[prost(bytes = "vec", repeated, tag = 1)]
    rows: Vec<Vec<u8>>,
}

fn request() -> GetGpSessionsReq {
    let filter =
        |kind: SessionFilterEnum, value: &str| SessionFilter { field_name: kind.into(), value: value.into() };
    GetGpSessionsReq {
        field: vec![SessionFieldWrapper {
            field_name: SessionField::TotalRunningtimeseconds.into(),
            order: SortOrder::SortDesc.into(),
        }],
        filter: vec![
            filter(SessionFilterEnum::SessionFilterUser, "postgres"),
            filter(SessionFilterEnum::SessionFilterState, "idle"),
        ],
        ..GetGpSessionsReq::default()
    }
}

/// Lists over TCP while `more` says so, and returns each call's milliseconds.
fn list(address: &str, more: impl Fn(usize) -> bool) -> Result<Vec<f64>> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut client =
            tonic::client::Grpc::new(Endpoint::from_shared(format!("http://{address}"))?.connect().await?);
        let mut times = Vec::new();
        while more(times.len()) {
            let started = Instant::now();
            client.ready().await?;
            let path = "/yagpcc.GetGPInfo/GetGPSessions".parse()?;
            let page: Page = client
                .unary(tonic::Request::new(request()), path, tonic_prost::ProstCodec::default())
                .await?
                .into_inner();
            times.push(started.elapsed().as_secs_f64() * 1000.0);
            ensure!(page.rows.len() == 100, "the page is not full");
        }
        Ok(times)
    })
}

fn report_latency(what: &str, times: &[f64]) {
    println!(
        "| A sorted, filtered page of 100, {what} | median {:.2} ms, 99th percentile {:.2} ms |",
        percentile(times, 50),
        percentile(times, 99)
    );
}

fn connect(server: &Postgres, count: usize) -> Vec<Client> {
    let connect = |n| {
        let mut client = server.connect();
        client.run(&format!("select count(*) from generate_series(1, {n})"));
        client
    };
    (0..count).map(connect).collect()
}

fn console(agent: &Agent) -> Result<()> {
    let mut slowest = Vec::new();
    for path in ["/", "/sessions", "/queries", "/blocking", "/history", "/hosts", "/metrics"] {
        let timed = |_| {
            let started = Instant::now();
            ensure!(agent.http(&format!("GET {path}"), &[], "").code == 200, "{path} fails");
            Ok(started.elapsed().as_secs_f64() * 1000.0)
        };
        slowest.push(format!(
            "`{path}` {:.0} ms",
            percentile(&(0..100).map(timed).collect::<Result<Vec<_>>>()?, 99)
        ));
    }
    println!("| Pages beside them, 99th percentile | {} |", slowest.join(", "));

    let pty =
        nix::pty::openpty(&nix::pty::Winsize { ws_row: 50, ws_col: 160, ws_xpixel: 0, ws_ypixel: 0 }, None)?;
    let mut top = Background(
        agent.launch.command().arg("top").stdin(pty.slave.try_clone()?).stdout(pty.slave).spawn()?,
    );
    thread::spawn(move || std::io::copy(&mut std::fs::File::from(pty.master), &mut std::io::sink()));
    let used = || [top.0.id().cast_signed(), agent.pid()].map(cpu_seconds);
    sleep(Duration::from_secs(1));
    let before = used();
    sleep(STORM);
    let [own, agents] = [0, 1].map(|place| (used()[place] - before[place]) / STORM.as_secs_f64() * 100.0);
    ensure!(top.0.try_wait()?.is_none(), "top has ended");
    println!("| `top` beside them | {own:.2}% of a core, and the agent {agents:.1}% in all |");
    Ok(())
}

fn real_sessions(stop: &AtomicBool) -> Result<()> {
    let server = Postgres::start(15, &["max_connections = 5100"]);
    server.pgbench("-i -q -s 1");
    let agent = Launch::new(&server, "--insecure --overhead-budget 20%").start();
    let clients = connect(&server, 5000);
    eventually("every session", || agent.session(clients[4999].pid));
    sleep(Duration::from_secs(2));
    report_latency("5,000 real sessions", &list(&agent.address, |done| done < CALLS)?);
    let CpuUse { own, backends } = measure_cpu(&agent, &server, Duration::from_secs(10));
    println!(
        "| CPU beside 5,000 idle sessions | {own:.1}% of a core, and {backends:.1}% in its connections' backends |"
    );
    console(&agent)?;
    ensure_not_interrupted(stop)?;

    let _load = Background::spawn(
        server.tool("pgbench").args(["-n", "-S", "-M", "prepared", "-c4", "-j2", "-T86400"]),
    )?;
    let own_statements = || {
        let all = agent.list(GetGpSessionsReq {
            show_system: true,
            filter: own_filter(),
            ..GetGpSessionsReq::default()
        })?;
        anyhow::Ok(
            all.sessions_state
                .iter()
                .filter_map(|session| Some(session.aggregated_metrics?.calls))
                .sum::<i64>(),
        )
    };
    for listers in [0, LISTERS] {
        let before = agent.status();
        let polls = own_statements()?;
        let over = AtomicBool::new(false);
        let pages = thread::scope(|scope| {
            let threads: Vec<_> = (0..listers)
                .map(|_| scope.spawn(|| list(&agent.address, |_| !over.load(Ordering::Relaxed))))
                .collect();
            sleep(STORM);
            over.store(true, Ordering::Relaxed);
            threads
                .into_iter()
                .map(|thread| Ok(thread.join().expect("a lister does not panic")?.len()))
                .sum::<Result<usize>>()
        })?;
        let after = agent.status();
        let seconds = STORM.as_secs_f64();
        println!(
            "| {listers} clients listing without pause beside pgbench | {:.0} pages/s, {:.0} statements/s, {} drops ({} of them skipped hits), {:.1} SQL polls/s |",
            pages as f64 / seconds,
            (after.statements - before.statements) as f64 / seconds,
            after.dropped_records - before.dropped_records,
            after.skipped_hits - before.skipped_hits,
            (own_statements()? - polls) as f64 / seconds,
        );
    }
    Ok(())
}

fn own_filter() -> Vec<SessionFilter> {
    vec![SessionFilter {
        field_name: SessionFilterEnum::SessionFilterApplicationName.into(),
        value: "yagpcc".into(),
    }]
}

/// Times both sizes in short turns, so that both sizes meet the same noise.
fn made_up_sessions() -> Result<()> {
    let servers = [made_up::Server::start(5_000)?, made_up::Server::start(50_000)?];
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..10 {
        for (server, times) in servers.iter().zip(&mut times) {
            times.extend(list(&server.address, |done| done <= CALLS / 20)?.into_iter().skip(1));
        }
    }
    report_latency("5,000 made-up sessions", &times[0]);
    report_latency("50,000 made-up sessions", &times[1]);
    println!(
        "| The 99th percentile at 50,000 over that at 5,000 | {:.1} times |",
        percentile(&times[1], 99) / percentile(&times[0], 99)
    );
    Ok(())
}

fn polling() -> Result<()> {
    let server = Postgres::start(15, &["max_connections = 600"]);
    let agent = Launch::new(&server, "--collector procfs").unprivileged().start();
    let measure = |what: &str| {
        sleep(Duration::from_secs(3));
        let CpuUse { own, backends } = measure_cpu(&agent, &server, Duration::from_secs(10));
        println!(
            "| procfs with 500 backends, {what} | {own:.1}% of a core, and {backends:.1}% in its connections' backends |"
        );
    };
    let idle = connect(&server, 500);
    measure("idle");
    drop(idle);
    let file = server.directory().join("script.sql");
    std::fs::write(&file, "select 1;\n\\sleep 300 ms\n")?;
    let _load = Background::spawn(server.tool("pgbench").args(["-n", "-c500", "-T86400", "-f"]).arg(file))?;
    measure("each running a statement between any two polls");
    Ok(())
}

pub fn run(stop: &Arc<AtomicBool>) -> Result<()> {
    let (_, max_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, max_files, max_files)?;
    println!("\n| Case | Figure |\n|---|---|");
    super::rules::run(stop)?;
    ensure_not_interrupted(stop)?;
    real_sessions(stop)?;
    ensure_not_interrupted(stop)?;
    made_up_sessions()?;
    ensure_not_interrupted(stop)?;
    polling()
}
