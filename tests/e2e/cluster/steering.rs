//! `cluster set` and `cluster stop-agent`.

use nix::sys::signal::Signal;
use yagpcc_tests::{Agent, Launch, Postgres, eventually, network::OtherHost};

use super::{JOINED, idle, join, printed, rollout};
use crate::{
    rig::{Described, Rig},
    turns::together,
};

#[track_caller]
fn wait_for_level(agent: &Agent, level: &str) {
    eventually(level, || (agent.status().collector_level == level).then_some(()));
}

#[test]
fn settings_reach_every_host_and_survive_restarts() {
    let (_turn, [host], rollout) = (together(), OtherHost::connect(), rollout());
    let server = Postgres::start(15, &[]);
    let agent = rollout.master(Launch::new(&server, "--collector detail"), "mdw").start();
    let (rig, launch) = (Rig { agent, server }, rollout.segment(idle(), "sdw").with("--host-group", "old"));
    let (segment, mut client) = (join(&rig.agent, &host, launch), rig.server.connect());
    let set = |settings: &[&str]| printed(&rig.agent.cli(&[&["cluster", "set"], settings].concat()));

    set(&["collector=Lean", "overhead-budget=2%", "min-precise-duration=0s"]).unwrap();
    for agent in &[&rig.agent, &segment] {
        wait_for_level(agent, "lean");
    }
    client.run("select 1");
    assert_eq!(rig.last(&mut client).quality().collector_level, "lean");
    assert!(
        set(&["collector=procfs", "overhead-budget=lots"])
            .unwrap_err()
            .contains("overhead-budget cannot be \"lots\"")
    );
    assert!(set(&["colour=red"]).unwrap_err().contains("there is no setting \"colour\""));
    assert!(
        printed(&segment.cli(&["cluster", "set", "collector=auto"])).unwrap_err().contains("ask the master")
    );

    set(&["collector=procfs"]).unwrap();
    wait_for_level(&rig.agent, "procfs");
    rig.agent.wait_for_first_poll();
    client.start("select pg_sleep(60)");
    assert_eq!(rig.running(&client).quality().collector_level, "procfs");
    assert!(set(&["collector="]).unwrap().contains("overhead-budget"));
    wait_for_level(&rig.agent, "detail");
    assert_eq!(
        (rig.running(&client).text(), rig.running(&client).quality().collector_level.as_str() == "procfs"),
        ("select pg_sleep(60)", false)
    );
    set(&["--group", "old", "collector=lean"]).unwrap();
    eventually("the master to hear of it", || {
        rig.agent.host_when("sdw", JOINED).health.filter(|it| {
            it.collector_level == "lean" && segment.cluster().settings.contains_key("old/collector")
        })
    });
    assert!(rig.agent.log().contains("by uid 0"));

    let (segment, master) = (segment.stop(Signal::SIGTERM), rig.agent.stop(Signal::SIGKILL));
    let statuses = [host.inside(|| segment.start()).status(), master.start().status()];
    assert_eq!(
        statuses.map(|it| (it.collector_level, it.overhead_budget)),
        [("lean".into(), 0.02), ("detail".into(), 0.02)]
    );
}

#[test]
fn a_stopped_agent_is_not_taken_for_a_failed_one() {
    let (_turn, hosts, rollout) = (together(), OtherHost::connect::<3>(), rollout());
    let master = rollout.master(idle(), "mdw").start();
    let [asked, signalled, alone] =
        [0, 1, 2].map(|n| join(&master, &hosts[n], rollout.segment(idle(), &format!("sdw{n}"))));
    let stop = |host| printed(&master.cli(&["cluster", "stop-agent", host]));
    assert!(stop("sdw0").unwrap().ends_with("sdw0 has stopped, and has delivered everything\n"));
    asked.ended();
    assert!(
        stop("sdw0").unwrap_err().contains("gone already")
            && stop("sdw9").unwrap_err().contains("no agent has that name")
    );

    let again = signalled.stop(Signal::SIGTERM);
    assert_eq!(
        master.cluster().hosts.iter().map(|host| host.state == "stopped").collect::<Vec<_>>(),
        [false, true, true, false]
    );
    let _back = join(&master, &hosts[1], again);
    master.host_when("sdw1", JOINED);

    let csv = printed(&master.cli(&["cluster", "--format", "csv"])).unwrap();
    assert!(csv.starts_with("host,state,") && csv.lines().count() == 5, "{csv}");
    drop(master);
    alone.stop(Signal::SIGTERM);
}
