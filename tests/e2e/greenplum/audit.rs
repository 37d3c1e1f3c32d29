//! What the agent says when part of a cluster is down, or when segments' work reaches no statement.

use std::{fs, os::unix::fs::FileExt};

use ::procfs::process::Process;
use nix::sys::signal::Signal;
use object::{Object, ObjectSymbol};
use yagpcc_tests::{Agent, Postgres, eventually};

use super::{JOIN, cluster_tests, hosts::spread, start};
use crate::{
    faults::audit::{assert_told_everywhere, await_problem},
    rig::{Described, Level, Setup, printed},
};

cluster_tests! {
    together [each_server_that_is_down_is_named]
    detail: Detail, procfs: Procfs,
}

cluster_tests! {
    together [a_mirror_and_a_standby_go_by_their_roles, work_that_reaches_no_statement_is_marked_reported_and_mended, the_master_names_a_segment_that_is_down_on_another_host]
    at_detail: Detail,
}

fn hosts(agent: &Agent) -> Vec<(String, usize)> {
    agent.cluster().hosts.into_iter().map(|host| (host.state, host.segments.len())).collect()
}

fn await_health(agent: &Agent) {
    eventually("all to be well", || {
        let status = agent.status();
        (status.problems.is_empty() && status.servers.iter().all(|it| it.connection_error.is_empty()))
            .then_some(())
    });
}

fn each_server_that_is_down_is_named(level: Level) {
    let mut rig = start(level, &[]);
    rig.server.stop(Signal::SIGINT);
    let problem = await_problem(&rig.agent, "down", || ());
    assert_eq!(problem.server, "Greenplum coordinator");
    assert_told_everywhere(&rig.agent, &problem, "is down");
    rig.server.launch();
    await_health(&rig.agent);

    rig.server.segments[1].stop(Signal::SIGINT);
    let problem = await_problem(&rig.agent, "down", || ());
    assert_eq!(problem.server, "Greenplum segment 1");
    assert_told_everywhere(&rig.agent, &problem, "is down");
    assert_eq!(hosts(&rig.agent), [("alive".into(), 3)]);
    let mut launch = rig.agent.launch.clone();
    launch.arguments.clear();
    let doctor = printed(&launch.subcommand("doctor").output().unwrap()).unwrap_err();
    assert!(!doctor.contains("--collector procfs") && !doctor.contains("never fired"), "{doctor}");

    // An agent that has never seen the segment knows of it from the coordinator.
    rig.agent = rig.agent.stop(Signal::SIGTERM).not_watching(&rig.server.segments[1]).start();
    let problem = await_problem(&rig.agent, "down", || ());
    assert_eq!(problem.server, "Greenplum segment 1");
    assert_eq!(hosts(&rig.agent), [("alive".into(), 3)]);

    // And one that has never seen the coordinator knows of it from the segments.
    rig.server.stop(Signal::SIGINT);
    rig.agent = rig.agent.stop(Signal::SIGTERM).not_watching(&rig.server).start();
    assert_eq!(await_problem(&rig.agent, "down", || ()).server, "Greenplum coordinator");
}

fn a_mirror_and_a_standby_go_by_their_roles(level: Level) {
    let mut server = Postgres::start_greenplum(&[]);
    server.add_mirror();
    let mut standby = server.add_standby();
    let mut agent = Setup { major: 0, level }.launch(&server, "").also_watching(&standby).start();
    let await_both = |agent: &Agent, value: &str| {
        eventually("both to be in /metrics", || {
            let metrics = agent.http("GET /metrics", &[], "").body;
            let up: Vec<_> = metrics.lines().filter(|line| line.starts_with("yagpcc_server_up{")).collect();
            let has = |title| up.iter().any(|line| line.contains(title) && line.ends_with(value));
            let titles = ["\"Greenplum segment 0's mirror\"", "\"Greenplum standby coordinator\""];
            (up.len() == 5 && titles.into_iter().all(has)).then_some(())
        });
    };
    await_both(&agent, " 1");
    standby.stop(Signal::SIGINT);
    server.segments[2].stop(Signal::SIGINT);
    await_both(&agent, " 0");

    // An agent that has never seen them run names them in the same way.
    agent = agent.stop(Signal::SIGTERM).start();
    await_both(&agent, " 0");
}

fn the_master_names_a_segment_that_is_down_on_another_host(level: Level) {
    let mut spread = spread(level, |launch, _| launch);
    let rig = &mut spread.rig;
    await_health(&rig.agent);
    rig.server.segments[1].stop(Signal::SIGINT);
    let problem = await_problem(&rig.agent, "down", || ());
    assert_eq!([problem.host, problem.server], ["sdw1", "Greenplum segment 1"]);
    assert_eq!(hosts(&rig.agent), [1, 1, 1].map(|segments| ("alive".into(), segments)));

    rig.server.segments[1].launch();
    await_health(&rig.agent);
    rig.server.stop(Signal::SIGINT);
    assert_eq!(await_problem(&rig.agent, "down", || ()).host, "mdw");
    rig.server.launch();
    await_health(&rig.agent);
    let stat = rig.finished(&mut rig.server.connect(), JOIN);
    rig.stat_when(stat.key(), "every host's part", |stat| {
        stat.slices >= 3 && stat.quality().missing_hosts.is_empty()
    });
}

/// Moves the start time that the coordinator tells its executors, as if the agent had read it too early.
fn advance_start_time(coordinator: &Postgres) {
    let process = Process::new(coordinator.pid()).unwrap();
    let bytes = fs::read(process.exe().unwrap()).unwrap();
    let elf = object::File::parse(&*bytes).unwrap();
    let linked = elf.dynamic_symbols().find(|it| it.name() == Ok("PgStartTime")).unwrap().address();
    let address = linked + process.auxv().unwrap()[&nix::libc::AT_ENTRY] - elf.entry();
    let memory =
        fs::File::options().read(true).write(true).open(format!("/proc/{}/mem", coordinator.pid())).unwrap();
    let mut micros = [0; 8];
    memory.read_exact_at(&mut micros, address).unwrap();
    memory.write_all_at(&(i64::from_ne_bytes(micros) + 1000).to_ne_bytes(), address).unwrap();
}

fn work_that_reaches_no_statement_is_marked_reported_and_mended(level: Level) {
    let rig = start(level, &[]);
    advance_start_time(&rig.server);
    let mut client = rig.server.connect();
    for _ in 0..3 {
        let lacking = rig.finished(&mut client, JOIN);
        assert!(lacking.slices == 1 && lacking.quality().partial.contains(&"segments".into()), "{lacking:?}");
        client.run("select 1");
    }
    let problem = await_problem(&rig.agent, "unplaced_work", || ());
    assert_told_everywhere(&rig.agent, &problem, "that segments have reported (0, 1)");

    eventually("the finding to end", || {
        client.run(JOIN);
        rig.agent.status().problems.is_empty().then_some(())
    });
    let whole = rig.finished(&mut rig.server.connect(), JOIN);
    assert!(whole.slices >= 3 && whole.quality().missing_hosts.is_empty(), "{whole:?}");
}
