//! What the agent says when a server is down, or when it loses work that the kernel has counted.

use nix::sys::signal::Signal;
use yagpcc_proto::ext::v1::Problem;
use yagpcc_tests::{Agent, Launch, Postgres, eventually};

use crate::{
    rig::{Described, Level, Setup, burn, printed},
    turns::together,
};

/// Waits for a problem of that kind in `GetStatus`, calling `meanwhile` between two looks.
#[track_caller]
pub fn await_problem(agent: &Agent, kind: &str, mut meanwhile: impl FnMut()) -> Problem {
    eventually(&format!("the problem {kind}"), || {
        meanwhile();
        agent.status().problems.into_iter().find(|problem| problem.kind == kind)
    })
}

/// Checks that `/metrics`, the console, `cluster`, `doctor` and the log all tell of it.
#[track_caller]
pub fn assert_told_everywhere(agent: &Agent, problem: &Problem, words: &str) {
    let Problem { host, server, data_directory, kind, .. } = problem;
    let labels = format!("host=\"{host}\",server=\"{server}\",data_directory=\"{data_directory}\"");
    let metrics = agent.http("GET /metrics", &[], "").body;
    assert!(metrics.contains(&format!("yagpcc_server_problem{{{labels},kind=\"{kind}\"}} 1")), "{metrics}");
    assert_eq!(metrics.contains(&format!("yagpcc_server_up{{{labels}}} 0")), kind == "down", "{metrics}");

    let is_told = |line: &str| line.contains(data_directory) && line.contains(words);
    let page = agent.http("GET /sessions", &[&agent.bearer("read")], "").body;
    assert!(page.split("<p").any(|paragraph| paragraph.contains("alert") && is_told(paragraph)), "{page}");
    let cluster = printed(&agent.cli(&["cluster"])).unwrap();
    assert!(cluster.lines().any(is_told), "{cluster}");
    let mut launch = agent.launch.clone();
    launch.arguments.clear();
    let doctor = printed(&launch.subcommand("doctor").output().unwrap()).unwrap_err();
    assert!(doctor.lines().any(|line| line.contains("FAIL") && is_told(line)), "{doctor}");
    assert!(
        agent.log().lines().any(|line| line.contains("WARN") && line.contains(data_directory)),
        "{}",
        agent.log()
    );
}

#[test]
fn a_server_that_is_down_is_named_until_it_is_back() {
    let _turn = together();
    let (other, mut server) = (Postgres::start(15, &[]), Postgres::create(15, &[]));
    let agent = Launch::new(&other, "").also_watching(&server).start();
    let is_well = || agent.status().problems.is_empty().then_some(());
    let problem = await_problem(&agent, "down", || ());
    assert_eq!(problem.message, format!("PostgreSQL 15 in {} is down", server.data().display()));
    server.launch();
    eventually("it to be found", is_well);

    server.stop(Signal::SIGINT);
    let problem = await_problem(&agent, "down", || ());
    assert_eq!((&*problem.server, problem.since.is_some()), ("PostgreSQL 15", true));
    assert_told_everywhere(&agent, &problem, "is down");
}

#[test]
fn a_lost_data_directory_stays_a_problem_and_the_other_servers_stay_watched() {
    let _turn = together();
    let (other, lost) = (Postgres::start(15, &[]), Postgres::start(15, &[]));
    let mut agent = Launch::new(&other, "").also_watching(&lost).start();
    drop(lost);
    for _ in 0..2 {
        let is_lost = |problem: &Problem| problem.message.contains("does not exist");
        let problem = eventually("the loss", || agent.status().problems.into_iter().find(is_lost));
        assert_told_everywhere(&agent, &problem, "does not exist");
        assert_eq!(agent.status().servers.len(), 1);
        agent = agent.stop(Signal::SIGTERM).start();
    }
}

/// A session for which the kernel's table has no room is polled, on a server whose level is `detail`.
#[test]
fn cpu_that_is_in_no_statement_is_reported_and_marks_only_its_session() {
    let _turn = together();
    let rig = Setup { major: 15, level: Level::Detail }
        .start_with(&[], "--max-processes 16 --min-precise-duration 0s");
    crate::politeness::await_polls(&rig.server, 1);
    let mut followed = rig.server.connect();
    let _crowd: Vec<_> = (0..16).map(|_| rig.server.connect()).collect();
    let mut unseen = rig.server.connect();

    // Polling cannot tell what each of these has used.
    let problem = await_problem(&rig.agent, "unattributed_cpu", || {
        (0..5).for_each(|_| _ = unseen.run(&burn(40_000)));
        std::thread::sleep(std::time::Duration::from_millis(50));
    });
    assert_told_everywhere(&rig.agent, &problem, "in no statement");
    assert!(rig.agent.log().contains("inspecting PostgreSQL 15"), "{}", rig.agent.log());
    let server = rig.agent.status().servers.remove(0);
    assert!(
        server.unattributed_cpu_seconds > 0.25
            && server.unattributed_cpu_seconds <= server.audited_cpu_seconds
    );

    let is_partial = |name: &String| name == "runningTimeSeconds";
    unseen.start("select pg_sleep(600)");
    rig.session_when(&unseen, "its marks", |session| session.quality().partial.iter().any(is_partial));
    followed.run("select 1");
    assert!(!rig.last(&mut followed).quality().partial.iter().any(is_partial));
}

/// Each of these uses CPU outside statements, or reports it late.
#[test]
fn ordinary_work_raises_no_finding() {
    let _turn = together();
    let server = Postgres::start(15, &[]);
    let agents =
        ["detail", "lean"].map(|level| Launch::new(&server, &format!("--collector {level}")).start());
    let mut listeners: Vec<_> = (0..4).map(|_| server.connect()).collect();
    for listener in &mut listeners {
        listener.run("listen news");
    }
    let mut client = server.connect();
    let has_audited = |agent: &Agent| agent.status().servers[0].audited_cpu_seconds > 1.5;
    eventually("enough work to be audited", || {
        (0..300).for_each(|_| _ = client.run("select 1"));
        client.run("select pg_notify('news', n::text) from generate_series(1, 200) n");
        server.connect().run(&burn(300_000));
        client.run(&burn(1_000_000));
        for listener in &mut listeners {
            listener.run("");
        }
        agents.iter().all(has_audited).then_some(())
    });
    for agent in agents {
        let status = agent.status();
        let server = &status.servers[0];
        assert!(server.unattributed_cpu_seconds < server.audited_cpu_seconds / 10.0, "{server:?}");
        assert_eq!(status.problems, []);
    }
}
