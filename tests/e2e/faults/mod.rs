//! What goes wrong on real hosts. Other faults are in `lifecycle`, `history::faults` and `greenplum::hosts`.

pub mod audit;
mod binaries;
mod bursts;
mod containers;
mod crashes;
mod crowds;
mod descriptors;
mod idle_connections;
mod impostors;
mod in_guest;
mod libraries;
mod signals;

use yagpcc_proto::{QueryStat, QueryStatus};
use yagpcc_tests::{Client, Postgres, cpu_seconds, eventually};

use crate::{
    actions::cancel,
    rig::{Described, Figures, Rig, assert_near, burn},
};

/// The pid by which this host knows the client's backend.
fn host_pid(server: &Postgres, client: &Client) -> i32 {
    let children =
        procfs::process::Process::new(server.pid()).unwrap().task_main_thread().unwrap().children().unwrap();
    let is_it = |pid: &i32| {
        let own = procfs::process::Process::new(*pid).and_then(|it| it.status()).ok().and_then(|it| it.nspid);
        own.is_some_and(|own| own.last() == Some(&client.pid))
    };
    children.into_iter().map(u32::cast_signed).find(is_it).unwrap()
}

/// The main job, on `server`: a statement's cost, an error, a plan and a cancel. Returns the first.
#[track_caller]
pub fn check_main_job(rig: &Rig, server: &Postgres) -> QueryStat {
    let mut client = eventually("a connection", || server.try_connect("postgres", "postgres").ok());
    let (pid, sql) = (host_pid(server, &client), burn(1_000_000));
    let before = cpu_seconds(pid);
    client.run(&sql);
    let used = cpu_seconds(pid) - before;
    let burnt = rig.last(&mut client);
    assert_eq!((burnt.text(), burnt.rows(), burnt.key().ssid), (&*sql, 1, client.pid));
    assert_near("CPU", burnt.cpu(), used, 0.1, 0.005);

    client.start("select pg_sleep(600) from generate_series(1, 2)");
    let key = rig.running(&client).key();
    rig.stat_when(key, "its plan", |stat| stat.info().plan_text.contains("Function Scan"));
    // After a restart of the server, the agent's connection may not be back yet.
    eventually("the cancel to be taken", || crate::actions::try_cancel(&rig.agent, key).ok());
    assert_eq!(client.receive().error.unwrap().0, "57014");
    assert_eq!(rig.stat_when(key, "its end", |stat| stat.completed).query_status(), QueryStatus::Canceled);
    assert!(cancel(&rig.agent, key).is_err());
    burnt
}

/// Has a second backend take the pid of a first, by `give_next`, which sets the last pid handed out.
fn check_pid_reuse(rig: &Rig, give_next: impl Fn(i32)) {
    let mut first = rig.server.connect();
    first.run(&burn(500_000));
    let (old, pid) = (rig.last(&mut first), first.pid);
    drop(first);
    let mut second = eventually("its pid to be taken again", || {
        give_next(pid - 1);
        Some(rig.server.connect()).filter(|client| client.pid == pid)
    });
    second.start("select pg_sleep(600)");
    let new = rig.running(&second);
    assert!(new.text() == "select pg_sleep(600)" && new.key().ccnt > old.key().ccnt, "{new:?}");
    assert!(rig.agent.session(pid).unwrap().total_metrics.cpu() < old.cpu(), "it has inherited figures");
    assert_eq!(rig.stat(old.key()).text(), old.text());
    assert!(cancel(&rig.agent, old.key()).unwrap_err().contains("not running"));
    cancel(&rig.agent, new.key()).unwrap();
    assert_eq!(second.receive().error.unwrap().0, "57014");
}
