//! The main job after the agent, the coordinator and the segments have started, stopped and crashed in any order.

use ::procfs::process::Process;
use nix::sys::signal::Signal;
use yagpcc_proto::QueryKey;
use yagpcc_tests::{
    Agent, Client, Launch, Postgres, cpu_seconds, eventually, greenplum::by_version, message, signal,
};

use super::{cluster_tests, hosts::spread, start, with_tables};
use crate::{
    cluster::{JOINED, join},
    resuming::{assert_running, stored_once},
    rig::{Described, Figures, Level, Rig, Setup, assert_near},
};

cluster_tests! {
    together [a_statement_outlives_the_agents_of_all_hosts]
    at_detail: Detail,
}

cluster_tests! {
    together [figures_are_right_whatever_starts_first, figures_are_right_after_each_stop_and_crash, a_statement_outlives_the_agent]
    detail: Detail, lean: Lean, procfs: Procfs,
}

cluster_tests! {
    together [a_segment_is_measured_from_the_moment_that_it_is_listed]
    at_procfs: Procfs,
}

/// It works on both segments, and lasts long enough for a poll to see that.
const SCAN: &str = "\
    select count(*) from big where case when n > 20 then md5(md5(s) || n) like '%aa%' else pg_sleep(0.12) is null end";

#[derive(Clone, Copy, Debug)]
enum Part {
    Agent,
    Coordinator,
    Segments,
}

#[derive(Clone, Copy, Debug)]
enum Ending {
    Smart,
    Fast,
    Immediate,
    /// The postmaster is killed, and its children leave when they notice.
    Killed,
    /// One of its processes is killed, and the postmaster recovers.
    Recovery,
}

fn end(server: &mut Postgres, ending: Ending) {
    let mut children = server.children();
    children.retain(|(_, title)| !title.contains("logger"));
    match ending {
        Ending::Smart => server.stop(Signal::SIGTERM),
        Ending::Fast => server.stop(Signal::SIGINT),
        Ending::Immediate => server.stop(Signal::SIGQUIT),
        Ending::Killed => server.stop(Signal::SIGKILL),
        Ending::Recovery => {
            let (checkpointer, _) =
                children.iter().find(|(_, title)| title.contains("checkpointer")).unwrap();
            signal(*checkpointer, Signal::SIGKILL);
        }
    }
    let is_alive = |pid: i32| Process::new(pid).and_then(|it| it.stat()).is_ok_and(|it| it.state != 'Z');
    eventually("its processes to go", || {
        children.retain(|(pid, _)| is_alive(*pid));
        children.is_empty().then_some(())
    });
}

fn start_again(server: &mut Postgres) {
    if !server.is_running() {
        server.launch();
    }
}

/// The CPU seconds of a session's processes, as the kernel counts them.
pub fn cpu_of(cluster: &Postgres, session: i32) -> f64 {
    let children = cluster.cluster().flat_map(Postgres::children);
    let its_own = children.filter(|(_, title)| title.contains(&format!(" con{session} ")));
    its_own.map(|(pid, _)| cpu_seconds(pid)).sum()
}

/// Runs a scan in a new session, and holds the agent's figures to the kernel's.
fn check(agent: &Agent, cluster: &Postgres, level: Level, after: &str) {
    let mut client = eventually("the cluster to work", || {
        let mut client = cluster.try_connect("postgres", "postgres").ok()?;
        client.exchange(&[message::query("select count(*) from big")]).error.is_none().then_some(client)
    });
    // A gang that could not be started at once costs a session its id.
    let session = client.value("show gp_session_id");
    // Polling sees nothing without its connection, and nothing of a segment until it has found it.
    // Greenplum 7 can take clients before a busy agent has inspected it, and then the figures are marked.
    if level == Level::Procfs || by_version(false, true) {
        eventually("a poll to find the session and the cluster", || {
            let servers = agent.status().servers;
            let is_watched = |node: &Postgres| {
                servers.iter().any(|it| {
                    it.pid == i64::from(node.pid())
                        && (it.collector_level == "procfs") == (level == Level::Procfs)
                })
            };
            agent.session(session).filter(|_| cluster.cluster().all(is_watched))
        });
    }
    let before = cpu_of(cluster, session);
    client.run(SCAN);
    let used = cpu_of(cluster, session) - before;

    let ended = eventually(&format!("the scan {after}"), || {
        let shown = agent.session(session)?;
        let info = shown.running_query_info.as_ref()?;
        (info.query_text == SCAN && info.end_time.is_some()).then_some(shown)
    });
    let found = eventually(&format!("both segments {after}"), || {
        let found = agent.query(ended.key()).unwrap();
        let stat = found.query_stat.as_ref()?;
        (found.segment_query_metrics.len() == 3 && stat.quality().missing_hosts.is_empty()).then_some(found)
    });
    let stat = found.query_stat.unwrap();
    let share = if level == Level::Procfs { 0.5 } else { 0.05 };
    assert_near(&format!("CPU {after}"), stat.cpu(), used, share, 0.003);
    assert!(!stat.quality().partial.contains(&"runningTimeSeconds".into()), "{after}: {stat:?}");
}

fn launch(cluster: &Postgres, level: Level) -> Launch {
    Setup { major: 0, level }.launch(cluster, "--min-precise-duration 0s")
}

fn figures_are_right_whatever_starts_first(level: Level) {
    use Part::{Agent, Coordinator, Segments};
    let mut cluster = with_tables(Postgres::start_greenplum(&[]));
    let launch = launch(&cluster, level);
    for order in [
        [Agent, Segments, Coordinator],
        [Segments, Agent, Coordinator],
        [Segments, Coordinator, Agent],
        [Agent, Coordinator, Segments],
        [Coordinator, Agent, Segments],
        [Coordinator, Segments, Agent],
    ] {
        end(&mut cluster, Ending::Fast);
        cluster.segments.iter_mut().for_each(|segment| end(segment, Ending::Fast));
        let mut agent = None;
        for part in order {
            match part {
                Agent => agent = Some(launch.clone().start()),
                // It takes no client until its segments are there.
                Coordinator => cluster.spawn(),
                Segments => cluster.segments.iter_mut().for_each(Postgres::launch),
            }
        }
        let agent = agent.unwrap();
        check(&agent, &cluster, level, &format!("after a start in the order {order:?}"));
        agent.stop(Signal::SIGTERM);
    }
}

fn figures_are_right_after_each_stop_and_crash(level: Level) {
    let mut cluster = with_tables(Postgres::start_greenplum(&[]));
    let mut agent = launch(&cluster, level).start();
    for ending in [Ending::Fast, Ending::Smart, Ending::Immediate, Ending::Killed, Ending::Recovery] {
        end(&mut cluster, ending);
        start_again(&mut cluster);
        check(&agent, &cluster, level, &format!("after {ending:?} of the coordinator"));

        end(&mut cluster.segments[0], ending);
        start_again(&mut cluster.segments[0]);
        check(&agent, &cluster, level, &format!("after {ending:?} of a segment"));

        end(&mut cluster, ending);
        cluster.segments.iter_mut().for_each(|segment| end(segment, ending));
        cluster.segments.iter_mut().for_each(start_again);
        start_again(&mut cluster);
        check(&agent, &cluster, level, &format!("after {ending:?} of the cluster"));
    }
    for how in [Signal::SIGTERM, Signal::SIGKILL] {
        agent = agent.stop(how).start();
        check(&agent, &cluster, level, &format!("after {how} of the agent"));

        let launch = agent.stop(how);
        end(&mut cluster, Ending::Immediate);
        agent = launch.start();
        start_again(&mut cluster);
        check(
            &agent,
            &cluster,
            level,
            &format!("after {how} of the agent, and then a crash of the coordinator"),
        );
    }
}

fn a_segment_is_measured_from_the_moment_that_it_is_listed(level: Level) {
    // On a host of its own, no poll of the coordinator leads the agent to it any sooner.
    let mut cluster = spread(level, |launch, _| launch);
    let rig = &mut cluster.rig;
    let mut client = rig.server.connect();
    eventually("a poll to find the session", || rig.agent.session(client.session));
    end(&mut rig.server.segments[0], Ending::Fast);
    start_again(&mut rig.server.segments[0]);
    let pid = i64::from(rig.server.segments[0].pid());
    eventually("the segment", || cluster.segments[0].status().servers.into_iter().find(|it| it.pid == pid));

    client.run(SCAN);
    let ended = rig.session_when(&client, "the scan to end", |it| {
        it.running_query_info.as_ref().is_some_and(|it| it.query_text == SCAN && it.end_time.is_some())
    });
    let stat = rig.stat_when(ended.key(), "every host's part", |stat| {
        stat.quality().missing_hosts.is_empty() && stat.quality().freshness_ms == 0
    });
    assert_eq!(rig.agent.query(ended.key()).unwrap().segment_query_metrics.len(), 3);
    assert_eq!(stat.quality().partial, [""; 0]);
}

/// Each segment works, and then sleeps until it is cancelled.
const WORK_THEN_SLEEP: &str = "\
    select 'outlives', count(*) from big \
    where case when n < 199990 then md5(md5(md5(s)) || n) like '%aa%' else pg_sleep(600) is null end";

/// Starts [`WORK_THEN_SLEEP`], and returns its key and the session's CPU time before it.
fn start_and_await_sleep(rig: &Rig, client: &mut Client) -> (QueryKey, f64) {
    let first = "select count(*) from big";
    client.run(first);
    // If the last poll found that statement running, the next one's work up to the next poll would go to it.
    rig.session_when(client, "its end", |it| {
        it.running_query_info.as_ref().is_some_and(|it| it.query_text == first && it.end_time.is_some())
    });
    eventually("the gang", || (rig.executors(client.session).len() == 2).then_some(()));
    let before = cpu_of(&rig.server, client.session);
    client.start(WORK_THEN_SLEEP);
    let key = rig
        .session_when(client, "it to run", |it| {
            it.running_query_info.as_ref().is_some_and(|it| it.query_text == WORK_THEN_SLEEP)
        })
        .key();
    rig.stat_when(key, "both segments to sleep", |stat| {
        stat.time_breakdown.as_ref().is_some_and(|it| it.rest > 2.0)
    });
    (key, before)
}

/// Returns the CPU seconds that the statement has used.
fn cancel_and_check(rig: &Rig, client: &mut Client, key: QueryKey, cpu_before: f64) -> f64 {
    assert_running(rig, client, key);
    let used = cpu_of(&rig.server, client.session) - cpu_before;
    rig.stat_when(key, "the segments' work", |stat| stat.cpu() >= used * 0.95 - 0.02);
    rig.server.connect().run(&format!("select pg_cancel_backend({})", client.pid));
    assert!(client.receive().error.is_some());
    stored_once(&rig.agent, key);
    let ended = rig.stat_when(key, "every host's part", |stat| stat.quality().freshness_ms == 0);
    assert_near("CPU", ended.cpu(), used, 0.05, 0.03);
    assert_eq!(rig.agent.query(key).unwrap().segment_query_metrics.len(), 3);
    used
}

fn a_statement_outlives_the_agent(level: Level) {
    let mut rig = start(level, &[]);
    let mut client = rig.server.connect();
    let (key, cpu_before) = start_and_await_sleep(&rig, &mut client);
    for how in [Signal::SIGKILL, Signal::SIGTERM] {
        rig.agent = rig.agent.stop(how).start();
        assert_running(&rig, &client, key);
    }
    let used = cancel_and_check(&rig, &mut client, key, cpu_before);

    // The first agent's counters have had that work, and Prometheus would add this one's to them.
    drop(client);
    eventually("the session to go", || rig.agent.session(key.ssid).is_none().then_some(()));
    let metrics = rig.agent.http("GET /metrics", &[], "").body;
    let counters = metrics.lines().filter(|line| line.starts_with("yagpcc_cpu_seconds_total{"));
    let counted: f64 = counters.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum();
    assert!(counted < used / 2.0, "{counted} s beside {used} s");
}

fn a_statement_outlives_the_agents_of_all_hosts(level: Level) {
    let mut cluster = spread(level, |launch, _| launch.with("--shutdown-grace", "0s"));
    let mut client = cluster.rig.server.connect();
    let (key, cpu_before) = start_and_await_sleep(&cluster.rig, &mut client);
    cluster.rig.agent = cluster.rig.agent.stop(Signal::SIGKILL).start();
    for (n, how) in [Signal::SIGKILL, Signal::SIGTERM].into_iter().enumerate() {
        cluster.rig.agent.host_when(&format!("sdw{n}"), JOINED);
        let launch = cluster.segments.remove(n).stop(how);
        cluster.segments.insert(n, join(&cluster.rig.agent, &cluster.hosts[n], launch));
    }
    cancel_and_check(&cluster.rig, &mut client, key, cpu_before);
}
