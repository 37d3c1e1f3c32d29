//! What the agent must not do to a PostgreSQL server: hold up its shutdown, fill its log, or take its replication for a query.

use std::process::Stdio;

use nix::sys::signal::Signal;
use yagpcc_proto::{GetGpSessionsReq, QueryStat, ext::v1::HistoryFilter};
use yagpcc_tests::{Launch, Postgres, eventually};

use crate::{
    history::{list, storing_in, wait_for},
    rig::{Described, Rig, Setup, assert_near, printed, tests_for},
    turns::together,
};

tests_for! {
    together [no_poll_is_logged, a_stream_of_wal_is_no_query]
    lean: 15 Lean, procfs: 12 Procfs,
}

/// Waits for that many more of the agent's polls, by the times at which the server saw them run.
pub fn await_polls(server: &Postgres, count: u32) {
    let sql = "select coalesce(max(query_start)::text, '') from pg_stat_activity \
               where query like 'select encoding,%' and state = 'idle'";
    let mut observer = server.connect_quietly();
    let mut last = observer.value::<String>(sql);
    for _ in 0..count {
        last = eventually("a poll", || Some(observer.value::<String>(sql)).filter(|start| *start > last));
    }
}

/// How much the server's log would grow in a day, at a poll a second, going by that many polls.
pub fn logged_megabytes(server: &Postgres, polls: u32) -> f64 {
    await_polls(server, 2);
    let before = server.log().len();
    await_polls(server, polls);
    (server.log().len() - before) as f64 / f64::from(polls) * 86_400.0 / 1e6
}

/// The same figure, as `doctor` has printed it.
pub fn estimated_megabytes(said: &str) -> f64 {
    let estimate = said.split_once("add about ").and_then(|(_, rest)| rest.split_once(" MB a day"));
    estimate.unwrap_or_else(|| panic!("{said}")).0.parse().unwrap()
}

fn no_poll_is_logged(setup: Setup) {
    let rig = setup.start(&["log_statement = all", "log_duration = on", "log_min_duration_statement = 0"]);
    await_polls(&rig.server, 1);
    let before = rig.server.log().len();
    await_polls(&rig.server, 2);
    assert_eq!(&rig.server.log()[before..], "");
}

#[test]
fn a_role_that_may_not_turn_logging_off_connects_and_doctor_says_the_cost() {
    let _turn = together();
    let server = Postgres::start(15, &["log_statement = all"]);
    let mut admin = server.connect_quietly();
    admin.run("create role watcher login in role pg_monitor");
    let launch =
        Launch::new(&server, &format!("--dsn postgres://watcher@127.0.0.1:{}/postgres", server.port));
    let _agent = launch.clone().start();
    let measured = logged_megabytes(&server, 4);

    let doctor = || printed(&launch.subcommand("doctor").output().unwrap()).unwrap_or_else(|said| said);
    assert_near("MB of log a day", estimated_megabytes(&doctor()), measured, 0.4, 0.0);
    admin.run("grant set on parameter log_statement to watcher");
    let said = doctor();
    assert!(said.contains("SQL connection") && !said.contains("MB a day"), "{said}");
}

fn a_stream_of_wal_is_no_query(setup: Setup) {
    let rig = setup.start(&[]);
    let mut receive = rig.server.tool("pg_receivewal");
    let mut receiver = receive.args(["--no-loop", "-D", "."]).stderr(Stdio::null()).spawn().unwrap();
    let mut observer = rig.server.connect();
    let streams = "select coalesce(max(pid), 0) from pg_stat_replication where state = 'streaming'";
    let sender = eventually("the stream", || Some(observer.value::<i64>(streams)).filter(|&pid| pid != 0));
    await_polls(&rig.server, 2);

    let everything = GetGpSessionsReq { show_system: true, ..GetGpSessionsReq::default() };
    let listed = rig.agent.list(everything).unwrap().sessions_state;
    let sender = listed.iter().find(|it| it.session_info.as_ref().unwrap().pid == sender).unwrap();
    assert_eq!(sender.running_queries_stack, []);
    receiver.kill().unwrap();
    receiver.wait().unwrap();
    await_polls(&rig.server, 2);
    let finished = printed(&rig.agent.cli(&["queries", "--costliest", "1000"])).unwrap();
    assert!(!finished.contains("START_REPLICATION"), "{finished}");
}

#[test]
fn what_the_agent_runs_as_it_connects_is_not_recorded() {
    let _turn = together();
    let server = Postgres::start(15, &[]);
    let warehouse = format!("{}?target_session_attrs=read-write", server.url());
    let agent = Launch::new(&server, "--collector detail").with("--history", warehouse).start();
    let rig = Rig { agent, server };
    let mut admin = rig.server.connect();
    admin.run("select 1 as at_first");
    wait_for(&rig.agent, "as at_first", 1);

    // The lock stops each new connection in the middle of its set-up, until the collector has seen the beginning.
    admin.run("begin");
    admin.run("lock table pg_settings");
    admin.run("select pg_terminate_backend(pid) from pg_stat_activity where application_name = 'yagpcc'");
    let stopped = "select count(*) from pg_locks where relation = 'pg_settings'::regclass and not granted";
    eventually("the agent's connections to wait", || (admin.value::<u32>(stopped) >= 4).then_some(()));
    admin.run("select 'held'");
    rig.session_when(&admin, "the collector to catch up", |it| it.text().contains("'held'"));
    admin.run("commit");

    admin.run("select pg_sleep(0.2) as at_last");
    wait_for(&rig.agent, "as at_last", 1);
    let stored = list(&rig.agent, HistoryFilter::default(), "");
    let is_admins = |row: &&QueryStat| row.key().ssid == admin.session;
    let others: Vec<_> = stored.iter().filter(|row| !is_admins(row)).map(Described::text).collect();
    assert_eq!(others, [""; 0]);
}

#[test]
fn historys_connection_holds_up_no_smart_shutdown() {
    let _turn = together();
    let (mut server, mut elsewhere) = (Postgres::start(15, &[]), Postgres::start(15, &[]));
    let agents =
        [&server, &elsewhere].map(|warehouse| storing_in(Launch::new(&server, ""), Some(warehouse)).start());
    server.connect().run("select 'stored', pg_sleep(0.2)");
    for agent in &agents {
        wait_for(agent, "'stored'", 1);
    }
    for warehouse in [&mut server, &mut elsewhere] {
        yagpcc_tests::signal(warehouse.pid(), Signal::SIGTERM);
        eventually("the shutdown", || warehouse.log().contains("database system is shut down").then_some(()));
    }
}

#[test]
fn a_suspended_agent_holds_up_no_smart_shutdown() {
    let _turn = together();
    let server = Postgres::start(15, &[]);
    let agent = storing_in(Launch::new(&server, ""), Some(&server)).start();
    for round in 1..=2 {
        await_polls(&server, 1);
        server.connect().run("select 'stored', pg_sleep(0.2)");
        wait_for(&agent, "'stored'", round);
        agent.suspend();
        if round == 1 {
            agent.resume();
        }
    }
    yagpcc_tests::signal(server.pid(), Signal::SIGTERM);
    eventually("the shutdown", || server.log().contains("database system is shut down").then_some(()));
}
