//! The server in a container, and the agent in one.

use std::{process::Command, thread};

use nix::{
    sched::{CloneFlags, unshare},
    sys::signal::Signal,
};
use yagpcc_proto::{GetGpSessionsReq, QueryKey};
use yagpcc_tests::{Agent, Container, Launch, Postgres, apart, eventually};

use super::{check_main_job, check_pid_reuse};
use crate::{
    actions::{cancel, try_cancel},
    rig::{Described, Figures, Rig, Setup, printed, tests_for},
    turns::together,
};

tests_for! {
    together [a_server_in_a_container_is_followed_and_may_reuse_pids]
    detail: 15 Detail, lean: 15 Lean,
}

tests_for! {
    together [servers_that_start_in_one_second_have_keys_of_their_own]
    probed: 15 Lean, polled: 15 Procfs,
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

/// Starts a server in each container. They are started again if a second has ended between them.
fn start_in_one_second(major: u32, containers: &[Container; 2]) -> [Postgres; 2] {
    let mut servers = [(); 2].map(|()| Postgres::create(major, &[]));
    eventually("two starts in one second", || {
        thread::scope(|scope| {
            for (server, container) in servers.iter_mut().zip(containers) {
                scope.spawn(|| container.inside(|| server.launch()));
            }
        });
        let [first, second]: [String; 2] = servers
            .each_ref()
            .map(|server| server.connect().value("select date_trunc('second', pg_postmaster_start_time())"));
        if first != second {
            for server in &mut servers {
                server.stop(Signal::SIGINT);
            }
        }
        (first == second).then_some(())
    });
    servers
}

fn servers_that_start_in_one_second_have_keys_of_their_own(setup: Setup) {
    const PID: i32 = 5000;
    const TEXTS: [&str; 2] = ["select pg_sleep(600) as first", "select pg_sleep(600) as second"];
    let containers = [Container::start(), Container::start()];
    let servers = start_in_one_second(setup.major, &containers);
    let mut clients = [0, 1].map(|index| {
        let mut client = eventually("the same pid in both", || {
            containers[index].shell(&format!("echo {} > /proc/sys/kernel/ns_last_pid", PID - 1));
            Some(servers[index].connect()).filter(|client| client.pid == PID)
        });
        client.start(TEXTS[index]);
        client
    });
    let key_of = |agent: &Agent, text: &str| {
        eventually(text, || {
            let sessions = agent.list(GetGpSessionsReq::default()).unwrap().sessions_state;
            sessions.into_iter().find(|session| session.text() == text)?.running_query
        })
    };
    let agent = setup.launch(&servers[0], "").also_watching(&servers[1]).start();
    let keys = TEXTS.map(|text| key_of(&agent, text));
    assert!(keys[0].ssid == keys[1].ssid && keys[0].tmid.abs_diff(keys[1].tmid) == 1, "{keys:?}");

    // The server that was moved keeps its epoch, though the next agent never sees the other.
    let moved = usize::from(keys[1].tmid > keys[0].tmid);
    let agent = agent.stop(Signal::SIGTERM).not_watching(&servers[1 - moved]).start();
    assert_eq!(key_of(&agent, TEXTS[moved]), keys[moved]);

    let agent = agent.stop(Signal::SIGTERM).also_watching(&servers[1 - moved]).start();
    assert_eq!(TEXTS.map(|text| key_of(&agent, text)), keys);
    let (of_any_server, session) = (format!("0-{PID}-{}", keys[0].ccnt), PID.to_string());
    for command in
        [&["query", &of_any_server][..], &["cancel", &of_any_server, "-y"], &["terminate", &session, "-y"]]
    {
        let refusal = printed(&agent.cli(command)).unwrap_err();
        assert!(keys.iter().all(|key| refusal.contains(&format!("{}-{PID}", key.tmid))), "{refusal}");
    }
    assert!(try_cancel(&agent, QueryKey { tmid: 0, ..keys[0] }).is_err());

    for index in [moved, 1 - moved] {
        let sleepers = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
        assert_eq!(servers[index].connect().value::<u32>(sleepers), 1);
        cancel(&agent, keys[index]).unwrap();
        assert_eq!(clients[index].receive().error.unwrap().0, "57014");
    }
    printed(&agent.cli(&["terminate", &format!("{}-{PID}", keys[moved].tmid), "-y"])).unwrap();
    let is_there = format!("select count(*) from pg_stat_activity where pid = {PID}");
    eventually("its end", || (servers[moved].connect().value::<u32>(&is_there) == 0).then_some(()));
    clients[1 - moved].run("select 1");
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
    let server = thread::spawn(start_apart).join().unwrap();
    let postmaster = yagpcc_target::Postmaster::at(server.pid(), &[]).unwrap().unwrap();
    let first = postmaster.shared_memory_time().unwrap();
    assert!((before - 1..=now()).contains(&first), "{first}");

    let mut victim = server.connect();
    victim.run("select pg_sleep(1.1)");
    assert_eq!(postmaster.shared_memory_time(), Some(first));
    yagpcc_tests::signal(victim.pid, Signal::SIGKILL);
    eventually("new shared memory", || postmaster.shared_memory_time().filter(|&time| time > first));
}
