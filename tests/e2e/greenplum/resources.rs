//! Hosts, processes, databases and plans in JSON: with one agent, with one for each host, and with older ones.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use yagpcc_proto::{
    GetGpPidProcInfoReq, GetGpQueryRunningMatricsReq, GpPidProcInfoResponse, QueryKey, RunningHostInfo,
};
use yagpcc_tests::{Agent, Client, Launch, Postgres, eventually, signal, tools::released_agent};

use super::{cluster_tests, hosts::spread, start, watch};
use crate::{
    databases::compare_with_catalog,
    hosts::{host_queries, hosts, status_sum},
    investigating::{
        plan_json::{STATEMENTS, compare_with_explain},
        plans::TABLES,
    },
    rig::{Described, Level, Rig, assert_near, printed},
};

cluster_tests! {
    together [one_agent_has_every_segments_processes]
    detail: Detail, procfs: Procfs,
}

cluster_tests! {
    together [
        each_host_tells_its_own_and_a_silent_one_is_marked,
        a_released_agents_host_is_marked,
        json_plans_and_extensions_are_the_servers,
    ]
    at_detail: Detail,
}

/// Sorts on each segment until that spills, and then sleeps there.
const SPILL_AND_SLEEP: &str = "\
    select count(*) from (select rank() over (partition by n order by s) r from big) x \
    where pg_sleep(600 + r) is not null";

/// A session whose statement sleeps on both segments, and a connection that starts nothing on them.
struct Sleeper {
    client: Client,
    key: QueryKey,
    _quiet: Client,
}

fn start_sleeper(rig: &Rig) -> Sleeper {
    let mut client = rig.server.connect();
    client.run("set optimizer = off; set statement_mem = '1MB'");
    client.start(SPILL_AND_SLEEP);
    let key = rig
        .session_when(&client, "its slices", |it| {
            it.text() == SPILL_AND_SLEEP && it.running_query_slices == 2
        })
        .key();
    for segment in &rig.server.segments {
        let [pid] = executors(segment, &client)[..] else { panic!("one executor on each segment") };
        let call = || std::fs::read_to_string(format!("/proc/{pid}/wchan")).unwrap();
        eventually("its sleep", || (spill_on(segment) > 0 && call().contains("poll")).then_some(()));
    }
    Sleeper { client, key, _quiet: rig.server.connect_quietly() }
}

/// The pids of a session's processes on one segment, by their titles.
fn executors(segment: &Postgres, client: &Client) -> Vec<i32> {
    let token = format!(" con{} ", client.session);
    segment.children().into_iter().filter(|(_, title)| title.contains(&token)).map(|(pid, _)| pid).collect()
}

/// The size of a segment's temporary files.
fn spill_on(segment: &Postgres) -> i64 {
    let files = std::fs::read_dir(segment.data().join("base/pgsql_tmp")).into_iter().flatten();
    files.map(|file| file.unwrap().metadata().unwrap().len().cast_signed()).sum()
}

fn processes(agent: &Agent, request: GetGpPidProcInfoReq) -> GpPidProcInfoResponse {
    agent.call(agent.info().get_gp_pid_proc_info(request)).unwrap()
}

fn on_segment(key: QueryKey, index: i32) -> GetGpPidProcInfoReq {
    GetGpPidProcInfoReq { query_key: Some(key), segindex: Some(index), ..GetGpPidProcInfoReq::default() }
}

/// Checks the statement's one process on a segment against its title, its status and its files.
fn check_segment(rig: &Rig, sleeper: &Sleeper, index: u8) {
    let segment = &rig.server.segments[usize::from(index)];
    let pids = executors(segment, &sleeper.client);
    let reply = processes(&rig.agent, on_segment(sleeper.key, index.into()));
    let [process] = &reply.pid_proc_data[..] else { panic!("{reply:?}") };
    assert_eq!((process.pid, process.slice_id, &*process.state), (pids[0].into(), 1, "MPPEXEC SELECT"));
    assert!(process.cmdline.contains(&format!(" seg{index} cmd{} ", process.ccnt)), "{process:?}");
    assert_eq!(process.proc_spill.unwrap().size, spill_on(segment));
    assert_eq!(process.proc_status.as_ref().unwrap().vm_peak, status_sum(pids, "VmPeak"));
    assert!(!reply.data_quality.unwrap().is_partial);
    let other_slice = GetGpPidProcInfoReq { slice_id: Some(2), ..on_segment(sleeper.key, index.into()) };
    assert_eq!(processes(&rig.agent, other_slice).pid_proc_data, []);
}

fn one_agent_has_every_segments_processes(level: Level) {
    let rig = start(level, &[]);
    let sleeper = start_sleeper(&rig);
    let host = eventually("its slices on the host", || {
        hosts(&rig.agent).pop().filter(|it| (it.active_slices, it.total_sessions) == (3, 2))
    });
    assert_eq!((&*host.segindex, host.active_queries), (&[-1, 0, 1][..], 1));
    assert_eq!(host.spill_bytes, rig.server.segments.iter().map(spill_on).sum::<i64>());
    assert!(host.skew.is_some() && host.costliest_queries[0].query_text == SPILL_AND_SLEEP, "{host:?}");
    check_segment(&rig, &sleeper, 0);
    check_segment(&rig, &sleeper, 1);

    // The database's own name for the host will do too.
    assert_eq!(host_queries(&rig.agent, "localhost")[0].query_key, Some(sleeper.key));
    let whole_host =
        GetGpPidProcInfoReq { hostname: "localhost".into(), segindex: None, ..on_segment(sleeper.key, 0) };
    let all = processes(&rig.agent, whole_host).pid_proc_data;
    assert_eq!(all.iter().map(|it| it.gp_segment_id).collect::<BTreeSet<_>>(), [-1, 0, 1].into());

    let request = GetGpQueryRunningMatricsReq { query_key: Some(sleeper.key) };
    let matrix = rig.agent.call(rig.agent.info().get_gp_query_running_matrics(request)).unwrap();
    assert_eq!((&*matrix.slice_id, &*matrix.segindex), (&[-1, 1, 1][..], &[-1, 0, 1][..]));
    let segments = rig.agent.query(sleeper.key).unwrap().segment_query_metrics;
    let skews: Vec<_> =
        segments.iter().filter_map(|it| Some((it.skew?.segindex, it.segment_key?.segindex))).collect();
    assert!(matches!(skews[..], [(busiest, own)] if busiest == own) && matrix.skew.is_some(), "{skews:?}");
}

fn marks(host: &RunningHostInfo) -> (bool, Vec<&str>) {
    let quality = host.data_quality.as_ref().unwrap();
    (quality.is_partial, quality.missing.iter().map(String::as_str).collect())
}

/// Waits until every host runs the statement, and the last has its first rates.
fn busy_hosts(agent: &Agent) -> Vec<RunningHostInfo> {
    eventually("the statement on three hosts", || {
        let all = hosts(agent);
        let is_ready = all.len() == 3 && all.iter().all(|it| it.active_slices == 1) && all[2].cpu_usage > 0.0;
        is_ready.then_some(all)
    })
}

fn each_host_tells_its_own_and_a_silent_one_is_marked(level: Level) {
    let spread = spread(level, |launch, _| launch);
    let rig = &spread.rig;
    let sleeper = start_sleeper(rig);
    let all = busy_hosts(&rig.agent);
    let places: Vec<_> = all.iter().map(|it| (&*it.host_name, &*it.segindex)).collect();
    assert_eq!(places, [("mdw", &[-1][..]), ("sdw0", &[0]), ("sdw1", &[1])]);
    assert_eq!(all[0].spill_bytes, 0);
    for index in [0, 1] {
        let host = &all[usize::from(index) + 1];
        let segment = &rig.server.segments[usize::from(index)];
        let pids = executors(segment, &sleeper.client);
        assert_eq!((host.total_sessions, host.spill_bytes), (1, spill_on(segment)), "{host:?}");
        assert_near("memory", host.memory_usage as f64, status_sum(pids.clone(), "VmRSS") as f64, 0.05, 0.0);
        assert!(host.resources.unwrap().data_total_bytes() > 0, "{host:?}");
        check_segment(rig, &sleeper, index);
        // Starting the process took some of its CPU time.
        let used = yagpcc_tests::cpu_seconds(pids[0]);
        eventually("its CPU time there", || {
            let ours = host_queries(&rig.agent, &host.host_name)[0].runtime_metrics.as_ref()?.cpu_seconds;
            (ours > 0.5 * used && ours < 1.1 * used).then_some(())
        });
    }
    let refusal = printed(&spread.segments[0].cli(&["hosts"])).unwrap_err();
    assert!(refusal.contains("ask the master"), "{refusal}");

    signal(spread.segments[1].pid(), Signal::SIGSTOP);
    // The first call finds the host still alive, and gets no answer.
    let first = hosts(&rig.agent);
    rig.agent.host_when("sdw1", &["suspect", "failed"]);
    let later = hosts(&rig.agent);
    let unanswered = processes(&rig.agent, on_segment(sleeper.key, 1));
    let metrics = rig.agent.http("GET /metrics", &[], "").body;
    signal(spread.segments[1].pid(), Signal::SIGCONT);
    assert!(marks(&first[2]).1.contains(&"memory_usage") && first[1].memory_usage > 0, "{first:?}");
    let (is_partial, missing) = marks(&later[2]);
    assert!(is_partial && missing.contains(&"cpu_usage") && missing.contains(&"active_queries"), "{later:?}");
    assert_eq!(unanswered.data_quality.unwrap().missing_hosts, ["sdw1"]);
    for name in ["load5", "running_queries"] {
        let has = |host| metrics.contains(&format!("yagpcc_host_{name}{{host=\"{host}\"}}"));
        assert!(has("sdw0") && !has("sdw1"), "{metrics}");
    }
    eventually("its answers again", || (hosts(&rig.agent)[2].memory_usage > 0).then_some(()));
}

fn a_released_agents_host_is_marked(level: Level) {
    let adapt = |mut launch: Launch, number| {
        if number == 0 {
            launch.binary = released_agent();
        }
        launch
    };
    let spread = spread(level, adapt);
    let rig = &spread.rig;
    let sleeper = start_sleeper(rig);
    let all = busy_hosts(&rig.agent);
    assert_eq!(
        marks(&all[1]),
        (true, vec!["cpu_usage", "avg5", "memory_usage", "private_bytes", "spill_bytes"])
    );
    assert!(
        all[1].resources.is_none() && all[1].active_queries == 1 && marks(&all[2]).1.is_empty(),
        "{all:?}"
    );
    assert_eq!(
        processes(&rig.agent, on_segment(sleeper.key, 0)).data_quality.unwrap().missing_hosts,
        ["sdw0"]
    );
    check_segment(rig, &sleeper, 1);
    let table = printed(&rig.agent.cli(&["hosts"])).unwrap();
    assert!(table.lines().nth(2).unwrap().matches('?').count() == 10, "{table}");
}

fn json_plans_and_extensions_are_the_servers(level: Level) {
    let server = Postgres::start_greenplum(&["optimizer = off"]);
    server.connect().run(&format!("{TABLES} analyze"));
    server.connect().run("create database other");
    let rig = watch(level, server, "--plan-after 0s");
    compare_with_catalog(&rig, &["other", "postgres"]);
    rig.server.connect().run("drop database other");

    // Greenplum's JSON differs from its own text in the rows and under `BitmapOr`. It also makes up an alias
    // for a CTE's second copy, and like any version before 14 it calls an update's child a member.
    let is_comparable = |sql: &&str| !["or m = 5", "with c", "update"].iter().any(|part| sql.contains(part));
    let statements: Vec<_> = STATEMENTS.into_iter().filter(is_comparable).collect();
    compare_with_explain(&rig, &statements, &["Parallel Aware", "Partial Mode", "Plan Rows"]);
}
