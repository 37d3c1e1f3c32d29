//! The main job after the agent, the coordinator and the segments have started, stopped and crashed in any order.

use ::procfs::process::Process;
use nix::sys::signal::Signal;
use yagpcc_tests::{Agent, Launch, Postgres, cpu_seconds, eventually, message, signal};

use super::{cluster_tests, with_tables};
use crate::rig::{Described, Figures, Level, Setup, assert_near};

cluster_tests! {
    together [figures_are_right_whatever_starts_first, figures_are_right_after_each_stop_and_crash]
    detail: Detail, lean: Lean, procfs: Procfs,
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
    if level == Level::Procfs {
        eventually("a poll to find the session and the cluster", || {
            let servers = agent.status().servers;
            let is_watched = |node: &Postgres| servers.iter().any(|it| it.pid == i64::from(node.pid()));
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
