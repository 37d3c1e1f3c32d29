//! A local user's own server, which says whatever that user likes.

use std::{
    fs::{self, File, FileTimes},
    os::unix::{fs::MetadataExt, process::CommandExt},
    process::Command,
    time::SystemTime,
};

use nix::sys::signal::Signal;
use yagpcc_tests::{Container, Launch, Postgres, eventually};

use super::check_main_job;
use crate::{
    rig::{Rig, printed},
    turns::together,
};

/// No account has these, so an agent that watches one of them sees only this test's servers.
const OWNER: u32 = 61_001;
const IMPOSTOR: u32 = 61_002;

fn owned_by(uid: u32, settings: &[&str]) -> Postgres {
    let mut server = Postgres::create(15, &[&["log_connections = on"], settings].concat());
    server.give_to(uid);
    server
}

/// Returns a way to tell whether anything has read one of its files since.
fn watch_reads(server: &Postgres) -> impl Fn() -> bool + use<> {
    let path = server.data().join("PG_VERSION");
    File::open(&path).unwrap().set_times(FileTimes::new().set_accessed(SystemTime::UNIX_EPOCH)).unwrap();
    move || path.metadata().unwrap().atime() != 0
}

#[test]
fn a_strangers_server_is_not_read_connected_to_or_believed() {
    let _turn = together();
    let [mut real, mut early, mut late] = [OWNER, IMPOSTOR, IMPOSTOR].map(|uid| owned_by(uid, &[]));
    early.launch();
    let is_early_read = watch_reads(&early);
    let launch = Launch::watching_user(OWNER, "--min-precise-duration 0s --collector detail").reachable();
    let agent = launch.start();
    let as_user = |uid| printed(&agent.launch.command().uid(uid).arg("sessions").output().unwrap());
    assert!(agent.status().servers.is_empty() && as_user(IMPOSTOR).unwrap_err().contains("refused us"));
    assert!(agent.log().contains(&format!("pass --server-user {IMPOSTOR}")), "{}", agent.log());

    late.launch();
    real.launch();
    let (is_late_read, is_real_read) = (watch_reads(&late), watch_reads(&real));
    eventually("the real server", || agent.status().servers.pop());
    assert!(as_user(OWNER).is_ok() && as_user(IMPOSTOR).is_err());
    let said = printed(&Launch::watching_user(OWNER, "").subcommand("doctor").output().unwrap()).unwrap();
    assert!(said.contains(&format!("process {} is named like a server", late.pid())), "{said}");
    assert!(
        is_real_read() && !is_early_read() && !is_late_read(),
        "is the file system mounted with noatime?"
    );

    let mut forgers = [&early, &late].map(Postgres::connect);
    for client in &mut forgers {
        client.start("select pg_sleep(600), 'forged'");
    }
    let rig = Rig { agent, server: real };
    check_main_job(&rig, &rig.server);
    assert!(forgers.iter().all(|client| rig.agent.session(client.pid).is_none()));
    assert_eq!(rig.agent.status().servers.len(), 1);
    let has_met_us = |server: &Postgres| server.log().contains("application_name=yagpcc");
    assert_eq!([&rig.server, &early, &late].map(has_met_us), [true, false, false]);
}

/// The container keeps other tests' servers out of its sight.
#[test]
fn with_no_flags_only_the_owner_of_the_first_real_server_is_trusted() {
    // Not those above: the agent of that test would find these servers.
    let (owner, impostor) = (61_011, 61_012);
    let (_turn, container) = (together(), Container::start());
    let [mut real, mut late] = [owner, impostor].map(|uid| owned_by(uid, &[]));
    let decoy = late.directory().join("postgres");
    std::os::unix::fs::symlink("/bin/sleep", &decoy).unwrap();
    let mut decoy = container.inside(|| {
        real.launch();
        Command::new(decoy)
            .arg("600")
            .current_dir(late.directory())
            .uid(impostor)
            .gid(impostor)
            .spawn()
            .unwrap()
    });

    let start = |launch: Launch| {
        let mut serve = launch.command();
        serve.args(["serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0"]);
        let agent = launch.start_by(&mut serve, |command| container.inside(|| command.spawn()));
        let log = agent.log();
        let is_trusted = |uid| log.contains(&format!("trusting the servers of uid {uid}"));
        assert!(is_trusted(owner) && !is_trusted(impostor) && log.contains("named like a server"), "{log}");
        agent
    };
    let first = start(Launch::watching([], ""));
    assert_eq!(first.status().servers.len(), 1);
    decoy.kill().unwrap();
    decoy.wait().unwrap();

    real.stop(Signal::SIGINT);
    container.inside(|| late.launch());
    let second = start(first.stop(Signal::SIGTERM));
    assert!(second.status().servers.is_empty());
    container.inside(|| real.launch());
    let watched = eventually("the real server", || second.status().servers.pop());
    assert_eq!(watched.data_directory, real.data().display().to_string());
}

#[test]
fn a_stranger_at_the_dsns_address_gets_no_password() {
    let (_turn, real) = (together(), Postgres::start(15, &["log_connections = on"]));
    let mut squatter =
        owned_by(IMPOSTOR + 1, &["listen_addresses = '127.0.0.2'", &format!("port = {}", real.port)]);
    squatter.port = real.port;
    fs::write(
        squatter.data().join("pg_hba.conf"),
        "local all postgres trust\nlocal all all password\nhost all all all password\n",
    )
    .unwrap();
    squatter.launch();
    real.connect().run("create role monitor login superuser");

    let hosts = format!("127.0.0.2,{},127.0.0.1", squatter.directory().display());
    let dsn = format!("host={hosts} port={} user=monitor password=hunter2", real.port);
    let agent = Launch::new(&real, "--collector procfs").with("--dsn", dsn).start();
    agent.wait_for_first_poll();
    assert!(real.log().contains("user=monitor") && !squatter.log().contains("monitor"), "{}", squatter.log());
    assert!(squatter.log().contains("host=127.0.0.1") && agent.log().contains("belongs to uid 61003"));

    // With no other host to try, the agent starts all the same, and connects as the owner.
    drop(agent);
    let dsn = format!("host=127.0.0.2 port={} user=monitor password=hunter2", real.port);
    Launch::new(&real, "--collector procfs").with("--dsn", dsn).start().wait_for_first_poll();
    assert!(!squatter.log().contains("monitor"), "{}", squatter.log());
}
