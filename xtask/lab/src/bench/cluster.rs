//! Measures what many hosts cost their master.
//!
//! The master is the real one, beside a real coordinator whose sessions sleep. Simulated hosts report,
//! through TLS, that each of those statements is running on all of their segments.

use std::{
    process::Command,
    sync::atomic::AtomicBool,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tokio::runtime::Runtime;
use xtask::shell;
use yagpcc_cluster::{Link, MasterAddress, MemberIdentity};
use yagpcc_model::{Metrics, QueryKey, SessionKey};
use yagpcc_net::{Bearer, TlsFiles};
use yagpcc_proto::{GetGpQueryReq, QueryStat, ext::v1::GetQuerySlicesRequest};
use yagpcc_tests::{Agent, Client, Launch, Postgres, Rollout, cpu_seconds, eventually, free_port};
use yagpcc_wire::from_wire;

use super::{
    ensure_not_interrupted,
    simulated::{SEGMENTS, SLICES, SimulatedHost},
    statistics::percentile,
};

const HOSTS: [i32; 3] = [25, 100, 250];
const QUERIES: usize = 100;
const WINDOW: Duration = Duration::from_secs(15);
const CALLS: usize = 1000;
const SHORT_STATEMENTS: u64 = 5000;

/// A reply with its segments left encoded: decoding is the client's work, and ours is a debug build.
#[derive(prost::Message)]
struct QueryReply {
    #[prost(message, optional, tag = 1)]
    data: Option<QueryData>,
}

#[derive(prost::Message)]
struct QueryData {
    #[prost(message, optional, tag = 1)]
    stat: Option<QueryStat>,
    #[prost(bytes = "bytes", repeated, tag = 2)]
    segments: Vec<prost::bytes::Bytes>,
}

fn get_query(master: &Agent, key: QueryKey) -> Result<QueryData> {
    let query_key = yagpcc_proto::QueryKey { tmid: key.session.epoch, ssid: key.session.id, ccnt: key.ccnt };
    master.runtime.block_on(async {
        let mut client = tonic::client::Grpc::new(master.channel.clone());
        client.ready().await?;
        let request = tonic::Request::new(GetGpQueryReq { query_key: Some(query_key) });
        let path = "/yagpcc.GetGPInfo/GetGPQuery".parse()?;
        let reply: QueryReply =
            client.unary(request, path, tonic_prost::ProstCodec::default()).await?.into_inner();
        reply.data.context("the reply is empty")
    })
}

/// Waits until the master shows `sql` in the client's session, and returns that statement's key.
fn key_of(master: &Agent, client: &Client, sql: &str) -> yagpcc_proto::QueryKey {
    eventually("the statement", || {
        master
            .session(client.session)
            .filter(|session| session.running_query_info.as_ref().is_some_and(|info| info.query_text == sql))?
            .running_query
    })
}

/// Returns what a slice of a real join used, so that simulated ones take as much room.
fn real_figures(master: &Agent, client: &mut Client) -> Metrics {
    let join = "select count(*) from big a join big b on a.s = b.s";
    client.run("create table big as select n, md5(n::text) as s from generate_series(1, 400000) n distributed by (n)");
    client.run(join);
    let request = GetQuerySlicesRequest { query_key: Some(key_of(master, client, join)), slice_ids: vec![3] };
    sleep(Duration::from_secs(2));
    eventually("its slices", || {
        Some(from_wire(
            master.call(master.ext().get_query_slices(request.clone())).ok()?.slices.pop()?.metrics.as_ref(),
        ))
    })
}

fn sent_bytes(master: &Agent) -> u64 {
    master.cluster().hosts.iter().filter_map(|host| Some(host.health.as_ref()?.sent_bytes)).sum()
}

fn measure_short_statements(master: &Agent, client: &mut Client) {
    client.run("create table small as select n from generate_series(1, 100) n distributed by (n)");
    sleep(Duration::from_secs(2));
    let before = sent_bytes(master);
    for n in 0..SHORT_STATEMENTS {
        client.run(&format!("select n from small where n = {}", n % 100));
    }
    sleep(Duration::from_secs(2));
    println!(
        "\nA single-row statement costs a real segment's agent {} bytes of reports.",
        (sent_bytes(master) - before) / SHORT_STATEMENTS
    );
}

/// Waits for all hosts to report, and prints the table's row for that number of hosts.
fn measure(master: &Agent, hosts: i32, keys: &[QueryKey]) -> Result<()> {
    let expected = usize::try_from(hosts * SEGMENTS)? + 1;
    eventually("every host", || {
        (get_query(master, keys[QUERIES - 1]).ok()?.segments.len() == expected).then_some(())
    });
    sleep(Duration::from_secs(3));
    let bytes_before = sent_bytes(master);
    let cpu_before = cpu_seconds(master.pid());
    let started = Instant::now();
    sleep(WINDOW);
    let seconds = started.elapsed().as_secs_f64();
    let cpu = (cpu_seconds(master.pid()) - cpu_before) / seconds;
    let rate = (sent_bytes(master) - bytes_before) as f64 / seconds;

    let mut times = Vec::new();
    let mut age = 0;
    for &key in keys.iter().cycle().take(CALLS) {
        let started = Instant::now();
        let data = get_query(master, key)?;
        times.push(started.elapsed().as_secs_f64() * 1000.0);
        let quality = data.stat.and_then(|stat| stat.data_quality).unwrap_or_default();
        ensure!(
            data.segments.len() == expected && quality.missing_hosts.is_empty(),
            "{:?} are missing",
            quality.missing_hosts
        );
        age = age.max(quality.freshness_ms);
        sleep(Duration::from_millis(10));
    }
    let peak = procfs::process::Process::new(master.pid())?.status()?.vmhwm.unwrap_or(0);
    println!(
        "| {hosts} | {:.1}% of a core | {} MiB | {:.1} MB/s | {:.2} s | {:.1} ms | {:.1} ms |",
        cpu * 100.0,
        peak >> 10,
        rate / 1e6,
        age as f64 / 1000.0,
        percentile(&times, 50),
        percentile(&times, 99)
    );
    Ok(())
}

/// Starts the threads for the simulated hosts. They stand for other machines, and so give way to the master.
fn other_machines() -> std::io::Result<Runtime> {
    let give_way = || {
        let thread = nix::unistd::gettid().to_string();
        shell::run(Command::new("chrt").args(["--idle", "--pid", "0", &thread])).expect("chrt is installed");
    };
    tokio::runtime::Builder::new_multi_thread().on_thread_start(give_way).enable_all().build()
}

pub fn run(stop: &AtomicBool) -> Result<()> {
    ensure!(yagpcc_tests::greenplum::home().is_some(), "set GPHOME to a Greenplum installation");
    let cluster = Postgres::start_greenplum(&[]);
    let port = free_port();
    let rollout = Rollout::new("127.0.0.1", port);
    let name = format!("127.0.0.1:{port}");
    let master =
        rollout.master(Launch::watching([&cluster], ""), "master").with("--cluster-listen", &name).start();
    let _real = rollout.segment(Launch::watching(&cluster.segments, ""), "real").start();
    master.host_when("real", &["alive"]);
    let metrics = real_figures(&master, &mut cluster.connect());
    measure_short_statements(&master, &mut cluster.connect());

    let sql = "select pg_sleep(86400)";
    let mut clients: Vec<_> = (0..QUERIES).map(|_| cluster.connect()).collect();
    for client in &mut clients {
        client.start(sql);
    }
    let keys = clients.iter().map(|client| key_of(&master, client, sql));
    let keys: Vec<_> = keys.map(|key| SessionKey { id: key.ssid, epoch: key.tmid }.query(key.ccnt)).collect();

    let files = rollout.directory("segment");
    let runtime = other_machines()?;
    let endpoint = TlsFiles { identity: None, authority: Some(files.join("ca.crt")) }
        .endpoint(&name)?
        .context("a bad address")?;
    let address = MasterAddress { name, endpoint, bearer: Bearer::read(Some(&files.join("cluster.token")))? };
    println!("\nEach host has {SEGMENTS} segments, running {QUERIES} queries of {SLICES} slices.\n");
    println!(
        "| Hosts | CPU | Peak memory | Reports | Oldest figures | `GetGPQuery`, median | 99th percentile |\n|---|---|---|---|---|---|---|"
    );
    let mut joined = 0;
    for hosts in HOSTS {
        for number in joined..hosts {
            let identity = MemberIdentity { host: format!("sdw{number}"), group: "simulated".into() };
            let link =
                Link::new(identity, vec![address.clone()], SimulatedHost::new(number, &keys, &metrics));
            runtime.spawn(async move { link.run().await });
        }
        joined = hosts;
        measure(&master, hosts, &keys)?;
        ensure_not_interrupted(stop)?;
    }
    Ok(())
}
