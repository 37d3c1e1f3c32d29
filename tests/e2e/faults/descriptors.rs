//! The agent's open files: none to be had for a while, as when a host runs out, and none left over.

use std::{
    fs,
    io::{self, Write},
    net::TcpStream,
    os::unix::{net::UnixStream, process::CommandExt},
    process::Command,
    thread,
    time::Duration,
};

use procfs::process::{FDTarget, LimitValue, Process};
use yagpcc_tests::{
    Agent, Launch, Postgres, cpu_seconds, eventually,
    message::{extended, sync},
};

use super::{audit::await_problem, check_main_job};
use crate::{
    rig::{Described, Figures, Level, Rig, Setup, calls, printed, tests_for},
    turns::{alone, together},
};

tests_for! {
    together [nothing_seems_to_have_ended]
    detail: 15 Detail, lean: 15 Lean, polled: 15 Procfs,
}

fn without_descriptors<T>(agent: &Agent, meanwhile: impl FnOnce() -> T) -> T {
    with_file_limit(agent, 0, meanwhile)
}

fn with_file_limit<T>(agent: &Agent, files: u64, meanwhile: impl FnOnce() -> T) -> T {
    let process = Process::new(agent.pid()).unwrap();
    // Root may lack the capability to change another user's limits.
    let owner = process.status().unwrap();
    let limit = |most: u64| {
        let arguments = [format!("--pid={}", agent.pid()), format!("--nofile={most}:")];
        printed(&Command::new("prlimit").args(arguments).uid(owner.ruid).gid(owner.rgid).output().unwrap())
            .unwrap();
    };
    let limits = process.limits().unwrap();
    let LimitValue::Value(most) = limits.max_open_files.soft_limit else {
        panic!("Linux always has a limit")
    };
    // A call over a connection that it had yet to accept would wait for good.
    agent.status();
    limit(files);
    let result = meanwhile();
    limit(most);
    result
}

fn nothing_seems_to_have_ended(setup: Setup) {
    let rig = setup.start(&[]);
    let (mut client, mut sleeper) = (rig.server.connect(), rig.server.connect());
    sleeper.start("select pg_sleep(600)");
    let long = rig.running(&sleeper).key();
    without_descriptors(&rig.agent, || {
        // Longer than the agent takes to check on its servers.
        for _ in 0..25 {
            client.run("select 1");
            thread::sleep(Duration::from_millis(100));
        }
    });
    assert!(!rig.agent.log().contains("has stopped"), "{}", rig.agent.log());
    let so_far = rig.stat(long).executor().total;
    assert!(
        !rig.stat_when(long, "fresh figures", |it| it.completed || it.executor().total > so_far).completed
    );
    assert_eq!(rig.running(&sleeper).key(), long);
    if setup.level != Level::Procfs {
        let seen = rig.since(&mut client);
        assert_eq!(seen.iter().map(|it| (it.text(), it.rows())).collect::<Vec<_>>(), [("select 1", 1); 25]);
        check_main_job(&rig, &rig.server);
    }
}

/// The limit that leaves the agent that many descriptors to open.
fn limit_sparing(agent: &Agent, spare: usize) -> u64 {
    let open: Vec<_> = Process::new(agent.pid()).unwrap().fd().unwrap().flatten().map(|it| it.fd).collect();
    (0..).filter(|fd| !open.contains(fd)).nth(spare).unwrap().cast_unsigned().into()
}

#[test]
fn a_server_that_starts_during_a_shortage_is_probed_after_it() {
    let (_turn, server) = (together(), Postgres::create(15, &[]));
    let agent = Launch::new(&server, "--collector detail --min-precise-duration 0s").start();
    let mut rig = Rig { agent, server };
    let level = |agent: &Agent| agent.status().servers.pop().map(|server| server.collector_level);

    rig.agent.status();
    with_file_limit(&rig.agent, limit_sparing(&rig.agent, 4), || {
        rig.server.launch();
        let problem = await_problem(&rig.agent, "polled", || ());
        assert!(
            problem.message.contains("Too many open files") && !problem.message.contains("root"),
            "{problem:?}"
        );
        assert_eq!(level(&rig.agent).unwrap(), "procfs");
        assert_eq!(rig.agent.status().collector_level, "procfs");
    });
    eventually("the probes to be tried again", || level(&rig.agent).filter(|level| level == "detail"));
    assert_eq!(check_main_job(&rig, &rig.server).quality().collector_level, "detail");
    assert_eq!(rig.agent.status().problems, []);

    // With none to spare, it cannot even see that a server has started.
    rig.server.stop(nix::sys::signal::Signal::SIGINT);
    eventually("it to be gone", || level(&rig.agent).is_none().then_some(()));
    without_descriptors(&rig.agent, || rig.server.launch());
    eventually("it to be found", || level(&rig.agent).filter(|level| level == "detail"));
    check_main_job(&rig, &rig.server);
}

#[test]
fn clients_wait_their_turn_and_keep_no_cpu_busy() {
    let _turn = together();
    let rig = Setup::AUTO.start(&[]);
    let log = rig.agent.log();
    let console = log.split_once("console is at http://").unwrap().1.split_once(';').unwrap().0;
    let (mut page, used) = without_descriptors(&rig.agent, || {
        let _others = (
            TcpStream::connect(&rig.agent.address).unwrap(),
            UnixStream::connect(rig.agent.launch.state().join("yagpcc.sock")).unwrap(),
        );
        let (page, before) = (TcpStream::connect(console).unwrap(), cpu_seconds(rig.agent.pid()));
        thread::sleep(Duration::from_secs(2));
        (page, cpu_seconds(rig.agent.pid()) - before)
    });
    assert!(used < 0.3, "it used {used} s of CPU in 2 s");
    page.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    page.write_all(b"GET /ping HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").unwrap();
    let reply = io::read_to_string(page).unwrap();
    assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
}

#[test]
fn the_governor_says_that_it_cannot_act_and_tries_again() {
    let _turn = alone();
    let rig = Setup::AUTO.start_with(&[], "--overhead-budget 3%");
    let (mut client, mut sent) = (rig.server.connect(), 1);
    // The collector's thread opens one file in its first turn, for the count of CPUs.
    client.run("select 1");
    rig.session_when(&client, "that turn", |session| calls(session) == sent);
    // A batch is cheap at `lean` and dear at `detail`, however long this machine takes for a round trip.
    let batch = [extended("select 1").repeat(300), sync()];
    let mut status_under_load = || {
        client.exchange(&batch);
        sent += 300;
        rig.agent.status()
    };
    let stuck = without_descriptors(&rig.agent, || {
        eventually("it to say so", || {
            Some(status_under_load()).filter(|it| it.level_reason.contains("not kept"))
        })
    });
    assert_eq!(stuck.collector_level, "detail");
    let status = eventually("lean", || Some(status_under_load()).filter(|it| it.collector_level == "lean"));
    assert!(!status.level_reason.contains("not kept"), "{status:?}");
    assert_eq!(rig.agent.log().matches("level stays as it is").count(), 1, "{}", rig.agent.log());
    rig.session_when(&client, "every statement", |session| calls(session) == sent);
}

#[test]
fn no_file_of_keys_stays_open() {
    let _turn = together();
    let rig = Setup::AUTO.start(&[]);
    let (mut client, keys) = (rig.server.connect(), rig.agent.launch.state().join("keys"));
    rig.since(&mut client);
    assert_eq!(fs::read_dir(&keys).unwrap().count(), 1);
    eventually("the file to be closed", || {
        let mut open = Process::new(rig.agent.pid()).unwrap().fd().unwrap().flatten();
        (!open.any(|it| matches!(it.target, FDTarget::Path(path) if path.starts_with(&keys)))).then_some(())
    });
}
