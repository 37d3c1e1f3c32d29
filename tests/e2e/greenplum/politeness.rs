//! What the agent must not do to a cluster: hold up its shutdown, fill its log, or accuse its workers.

use nix::sys::signal::Signal;
use yagpcc_proto::GetGpSessionsReq;
use yagpcc_tests::{
    Launch, Postgres, eventually,
    greenplum::{Version, version},
    greenplum_log::Logs,
};

use super::{cluster_tests, start, watch};
use crate::{
    politeness::{await_polls, estimated_megabytes, logged_megabytes},
    rig::{Level, assert_near, printed},
};

cluster_tests! {
    together [a_smart_shutdown_does_not_wait_for_the_agent, no_poll_is_logged]
    detail: Detail, lean: Lean, procfs: Procfs,
}

cluster_tests! {
    together [the_deadlock_detector_is_no_orphan]
    at_detail: Detail, at_procfs: Procfs,
}

cluster_tests! {
    together [
        a_role_that_may_not_turn_logging_off_connects_and_doctor_says_the_cost,
        a_coordinator_in_utility_mode_is_polled_and_can_stop,
        a_standbys_stream_is_no_query,
    ]
    once: Detail,
}

fn a_smart_shutdown_does_not_wait_for_the_agent(level: Level) {
    let mut rig = start(level, &["gp_enable_global_deadlock_detector = on"]);
    // A wait on a segment makes the agent open its fourth connection.
    let (mut holder, mut waiter) = (rig.server.connect(), rig.server.connect());
    holder.run("begin; update small set m = 0");
    waiter.start("update small set m = 1");
    rig.session_when(&waiter, "its blocker", |session| {
        session.session_info.as_ref().unwrap().blocked_by_sess_id == i64::from(holder.session)
    });
    yagpcc_tests::signal(rig.server.pid(), Signal::SIGTERM);
    eventually("the agent to leave", || {
        let children = rig.server.children();
        let backends = children.iter().filter(|(_, title)| title.contains("[local]"));
        (backends.count() == 2).then_some(())
    });
    holder.run("rollback");
    assert_eq!(waiter.receive().error, None);
    drop((holder, waiter));
    rig.server.stop(Signal::SIGTERM);
    assert!(rig.server.log().contains("database system is shut down"));
}

fn no_poll_is_logged(level: Level) {
    let settings = ["log_duration = on", "log_min_duration_statement = 0"];
    let rig = watch(level, Postgres::start_greenplum(&settings), "");
    await_polls(&rig.server, 2);
    let mut logs = Logs::default();
    logs.new_lines(&rig.server);
    // That is longer than the interval at which the segments are listed.
    await_polls(&rig.server, if level == Level::Procfs { 12 } else { 6 });
    let mut lines: Vec<_> = logs.new_lines(&rig.server).into_iter().map(|line| line.message).collect();
    // Greenplum 7 itself looks for forgotten transactions.
    lines.retain(|line| !line.contains("select gid from pg_prepared_xacts"));
    assert_eq!(lines, [""; 0]);

    // An action is no poll, and the log keeps it.
    let mut client = rig.server.connect();
    client.start("select pg_sleep(600)");
    crate::actions::cancel(&rig.agent, rig.running(&client).query_key.unwrap()).unwrap();
    client.receive();
    assert!(logs.new_lines(&rig.server).iter().any(|line| line.message.contains("pg_cancel_backend")));
}

fn a_role_that_may_not_turn_logging_off_connects_and_doctor_says_the_cost(level: Level) {
    let server = Postgres::start_greenplum(&[]);
    server.connect().run("create role watcher login");
    let dsn = format!("--dsn postgres://watcher@127.0.0.1:{}/postgres", server.port);
    let rig = watch(level, server, &dsn);
    assert!(rig.agent.status().servers.iter().all(|server| server.connection_error.is_empty()));
    let measured = logged_megabytes(&rig.server, 5);

    let doctor = Launch::new(&rig.server, &dsn).subcommand("doctor").output().unwrap();
    let said = printed(&doctor).unwrap_or_else(|said| said);
    assert_near("MB of log a day", estimated_megabytes(&said), measured, 0.3, 0.0);
    assert!(said.contains("set log_statement = 'none'"), "{said}");
}

/// `gpstart` goes through this mode each time, and `gpstart -m` stays in it.
fn a_coordinator_in_utility_mode_is_polled_and_can_stop(level: Level) {
    let mut server = Postgres::create_greenplum(&[]);
    server.launch_in_utility_mode();
    let mut rig = watch(level, server, "");
    await_polls(&rig.server, 2);
    assert!(!rig.server.log().contains("only utility mode connections"));

    // Nothing is dispatched in this mode, whether or not the segments run. Greenplum 7 may tear down all the same.
    rig.server.segments.iter_mut().for_each(Postgres::launch);
    let doctor = printed(&Launch::new(&rig.server, "").subcommand("doctor").output().unwrap()).unwrap();
    let teardown = doctor.lines().find(|line| line.contains("TeardownInterconnect")).unwrap();
    assert!(
        teardown.contains("not tested") || (version() == Version::Seven && teardown.contains(": fired")),
        "{doctor}"
    );
    rig.server.stop(Signal::SIGTERM);
}

fn the_deadlock_detector_is_no_orphan(level: Level) {
    let settings = ["gp_enable_global_deadlock_detector = on", "gp_global_deadlock_detector_period = 5"];
    let rig = watch(level, Postgres::start_greenplum(&settings), "");
    eventually("the detector's gang", || (rig.executors(0).len() == 2).then_some(()));
    // That is through one of its rounds, and longer than an orphan takes to be listed.
    for _ in 0..7 {
        await_polls(&rig.server, if level == Level::Procfs { 2 } else { 1 });
        let listed = rig.agent.list(GetGpSessionsReq { show_system: true, ..GetGpSessionsReq::default() });
        let states: Vec<_> =
            listed.unwrap().sessions_state.into_iter().map(|it| it.session_info.unwrap().state).collect();
        assert!(!states.contains(&"orphaned".into()), "{states:?}");
        assert!(rig.executors(0).iter().all(|executor| !executor.orphan));
    }
}

fn a_standbys_stream_is_no_query(level: Level) {
    let server = Postgres::start_greenplum(&[]);
    let _standby = server.add_standby();
    let rig = watch(level, server, "");
    await_polls(&rig.server, 4);
    eventually("no client to be listed", || {
        rig.agent.list(GetGpSessionsReq::default()).unwrap().sessions_state.is_empty().then_some(())
    });
    let queries = printed(&rig.agent.cli(&["queries", "--costliest"])).unwrap();
    assert!(!queries.contains("START_REPLICATION"), "{queries}");
}
