//! The server in a container, and the agent in one.

use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use yagpcc_tests::{Container, Launch, Postgres, apart, eventually};

use super::{check_main_job, check_pid_reuse};
use crate::{
    actions::cancel,
    rig::{Described, Figures, Rig, Setup, tests_for},
    turns::together,
};

tests_for! {
    together [a_server_in_a_container_is_followed_and_may_reuse_pids]
    detail: 15 Detail, lean: 15 Lean,
}

/// Its executable, its data directory and its first socket are at paths that this host does not have.
fn contained(major: u32, container: &Container) -> Postgres {
    let mut server = Postgres::create(major, &[]);
    let (ours, inner) = (server.directory().display(), server.directory().join("inner"));
    container.shell(&format!(
        "mkdir {0}; mount -t tmpfs none {0}; mkdir -m 777 {0}/data {0}/run; mount --bind {ours}/data {0}/data; cp {1} {0}",
        inner.display(),
        server.binaries.join("postgres").display()
    ));
    server.configure(&[
        &format!("data_directory = '{}/data'", inner.display()),
        &format!("unix_socket_directories = '{}/run, {ours}'", inner.display()),
    ]);
    server.executable = inner.join("postgres");
    container.inside(|| server.launch());
    assert_eq!(inner.read_dir().unwrap().count(), 0);
    server
}

fn a_server_in_a_container_is_followed_and_may_reuse_pids(setup: Setup) {
    let container = Container::start();
    let server = contained(setup.major, &container);
    let rig = Rig { agent: setup.launch(&server, "--min-precise-duration 0s").start(), server };
    assert!(check_main_job(&rig, &rig.server).key().ssid < 1000);

    let mut client = rig.server.connect();
    client.run("create table t as select generate_series(1, 600000) as n");
    client.run("set parallel_setup_cost = 0; set parallel_leader_participation = off; set min_parallel_table_scan_size = 0");
    client.run("select count(*) from t where md5(n::text) < 'f'");
    let (parallel, leader) = (rig.last(&mut client), rig.agent.session(client.pid).unwrap());
    assert!(parallel.cpu() > 0.05, "its workers' time is missing: {parallel:?} of {leader:?}");

    check_pid_reuse(&rig, |last| container.shell(&format!("echo {last} > /proc/sys/kernel/ns_last_pid")));
}

#[test]
fn an_agent_with_its_own_pids_polls_and_says_why() {
    let (_turn, container) = (together(), Container::start());
    let server = contained(15, &container);
    let launch = Launch::new(&server, "");
    let mut serve = launch.subcommand("serve");
    let agent = launch.start_by(&mut serve, |command| container.inside(|| command.spawn()));
    let rig = Rig { agent, server };
    let status = rig.agent.status();
    assert!(
        status.collector_level == "procfs" && status.level_reason.contains("PID namespace"),
        "{status:?}"
    );

    let mut client = rig.server.connect();
    client.start("select count(*) from (select generate_series(1, 1e10)) numbers");
    let key = rig.running(&client).key();
    assert!(!rig.stat_when(key, "its CPU time", |stat| stat.cpu() > 0.1).quality().sampled.is_empty());
    cancel(&rig.agent, key).unwrap();
    assert_eq!(client.receive().error.unwrap().0, "57014");
}

/// As `docker run --pid=host --privileged` has it.
#[test]
fn an_agent_with_the_hosts_pids_needs_none_of_the_servers_files() {
    let (_turn, server) = (together(), Postgres::start(15, &[]));
    let mut launch =
        Launch::watching([], "--min-precise-duration 0s --collector lean").watching_through_proc(&server);
    launch.environment.push(("YAGPCC_HISTORY".into(), "off".into()));
    let agent = apart(|| {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        let hidden = [server.directory(), &server.binaries]
            .map(|path| format!("mount -t tmpfs none {}", path.display()));
        let script = format!("mount --make-rprivate /; {}", hidden.join("; "));
        assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success());
        launch.start()
    });
    eventually("the server", || agent.status().servers.pop());
    let rig = Rig { agent, server };
    check_main_job(&rig, &rig.server);
}

/// Greenplum 7's epoch is this time, and any server has it.
#[test]
fn the_age_of_shared_memory_is_told_in_a_container_and_follows_a_crash() {
    let _turn = together();
    let now = || i32::try_from(std::time::UNIX_EPOCH.elapsed().unwrap().as_secs()).unwrap();
    let before = now();
    let start_apart = || {
        unshare(CloneFlags::CLONE_NEWIPC).unwrap();
        Postgres::start(15, &[])
    };
    let server = std::thread::spawn(start_apart).join().unwrap();
    let postmaster = yagpcc_target::Postmaster::at(server.pid(), &[]).unwrap().unwrap();
    let first = postmaster.shared_memory_time().unwrap();
    assert!((before - 1..=now()).contains(&first), "{first}");

    let mut victim = server.connect();
    victim.run("select pg_sleep(1.1)");
    assert_eq!(postmaster.shared_memory_time(), Some(first));
    yagpcc_tests::signal(victim.pid, nix::sys::signal::Signal::SIGKILL);
    eventually("new shared memory", || postmaster.shared_memory_time().filter(|&time| time > first));
}
