//! A server that crashes or is confined, and an agent that dies.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    process::Stdio,
};

use nix::sys::signal::Signal;
use procfs::process::{MMPermissions, MMapPath, Process};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use yagpcc_proto::QueryStatus;
use yagpcc_tests::{Postgres, apart, eventually, signal};

use super::check_main_job;
use crate::rig::{Described, Rig, Setup, tests_for};

tests_for! {
    together [
        a_server_under_seccomp_is_followed_through_a_crash,
        an_agent_that_is_frozen_or_killed_fails_no_statement_and_leaves_nothing,
    ]
    detail: 15 Detail, lean: 15 Lean,
}

/// No program makes the system calls with these numbers. The kernel's trampolines for probes do.
fn forbid_trampolines() {
    let rules = (335..424).map(|number| (number, Vec::new())).collect();
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::KillProcess, architecture).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

fn a_server_under_seccomp_is_followed_through_a_crash(setup: Setup) {
    let mut server = Postgres::create(setup.major, &[]);
    apart(|| {
        forbid_trampolines();
        server.launch();
    });
    assert_eq!(Process::new(server.pid()).unwrap().status().unwrap().seccomp, Some(2));
    let rig = Rig { agent: setup.launch(&server, "--min-precise-duration 0s").start(), server };
    let before = check_main_job(&rig, &rig.server);
    assert!(!rig.server.log().contains("terminated by signal"), "{}", rig.server.log());

    let [mut killed, mut bystander] = [(); 2].map(|()| rig.server.connect());
    let keys = [&mut killed, &mut bystander].map(|client| {
        client.start("select pg_sleep(600)");
        rig.running(client).key()
    });
    signal(killed.pid, Signal::SIGKILL);
    for (key, client) in keys.into_iter().zip([&mut killed, &mut bystander]) {
        assert!(client.receive().error.is_some());
        assert_eq!(rig.stat_when(key, "its end", |stat| stat.completed).query_status(), QueryStatus::Error);
        eventually("its session to go", || rig.agent.session(client.pid).is_none().then_some(()));
    }
    eventually("the recovery", || rig.server.log().contains("automatic recovery").then_some(()));
    assert_eq!(check_main_job(&rig, &rig.server).key().tmid, before.key().tmid);
    assert_eq!(rig.stat(before.key()).text(), before.text());
}

/// How many bytes of the process's code differ from its executable's. Each uprobe changes one.
fn breakpoints(pid: i32, server: &Postgres) -> usize {
    let (process, file) = (Process::new(pid).unwrap(), File::open(&server.executable).unwrap());
    let own = MMapPath::Path(server.executable.clone());
    let code = process
        .maps()
        .unwrap()
        .into_iter()
        .find(|it| it.pathname == own && it.perms.contains(MMPermissions::EXECUTE))
        .unwrap();
    let [mut live, mut stored] =
        [(); 2].map(|()| vec![0; (code.address.1 - code.address.0).try_into().unwrap()]);
    process.mem().unwrap().read_exact_at(&mut live, code.address.0).unwrap();
    file.read_exact_at(&mut stored, code.offset).unwrap();
    live.iter().zip(stored).filter(|(live, stored)| *live != stored).count()
}

fn programs_of(pid: i32) -> Vec<u32> {
    let described = fs::read_dir(format!("/proc/{pid}/fdinfo"))
        .unwrap()
        .flatten()
        .filter_map(|it| fs::read_to_string(it.path()).ok());
    described
        .filter_map(|text| text.lines().find_map(|line| line.strip_prefix("prog_id:")?.trim().parse().ok()))
        .collect()
}

fn an_agent_that_is_frozen_or_killed_fails_no_statement_and_leaves_nothing(setup: Setup) {
    let mut server = Postgres::create(setup.major, &[]);
    server.copy_executable();
    server.launch();
    server.pgbench("-i -q");
    let (agent, mut watcher) = (setup.launch(&server, "").start(), server.connect());
    let (programs, pid) = (programs_of(agent.pid()), watcher.pid);
    assert!(programs.len() > 10 && breakpoints(pid, &server) >= 3);

    let mut load = server.tool("pgbench").args(["-n", "-c2", "-T600"]).stdout(Stdio::null()).spawn().unwrap();
    let mut wait_for_more = |transactions: u32| {
        let mut done = || watcher.value::<u32>("select count(*) from pgbench_history");
        let wanted = done() + transactions;
        eventually("more transactions", || (done() >= wanted).then_some(()));
    };
    wait_for_more(100);
    signal(agent.pid(), Signal::SIGSTOP);
    wait_for_more(500);
    signal(agent.pid(), Signal::SIGCONT);
    wait_for_more(100);
    agent.stop(Signal::SIGKILL);
    wait_for_more(100);

    assert!(load.try_wait().unwrap().is_none() && !server.log().contains("ERROR"), "{}", server.log());
    load.kill().unwrap();
    load.wait().unwrap();
    eventually("its programs to go", || {
        aya::programs::loaded_programs().flatten().all(|it| !programs.contains(&it.id())).then_some(())
    });
    eventually("its breakpoints to go", || (breakpoints(pid, &server) == 0).then_some(()));
}
