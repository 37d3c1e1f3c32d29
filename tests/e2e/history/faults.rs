//! Kills, full disks and a warehouse that goes away.

use std::{
    fs,
    time::{Duration, Instant},
};

use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
    sys::signal::Signal,
};
use yagpcc_proto::ext::v1::HistoryStatus;
use yagpcc_tests::{Agent, Client, Launch, Postgres, eventually};

use super::{calls, history_tests, start, wait_for};
use crate::{
    rig::{Rig, printed},
    turns::together,
};

history_tests! { alone [a_kill_loses_two_seconds_at_most_and_a_stop_nothing] }

/// One statement that succeeds and one that fails. Each goes into a bucket, apart from the first errors.
fn run_pair(client: &mut Client) {
    client.run("select 1 as short");
    client.start("select 1 / 0 as failed");
    client.receive();
}

fn stored(agent: &Agent) -> [u64; 2] {
    ["as short", "as failed"].map(|text| calls(agent, text))
}

pub fn a_kill_loses_two_seconds_at_most_and_a_stop_nothing(warehouse: Option<&Postgres>) {
    let Rig { mut agent, server } = start(warehouse, "");
    let mut client = server.connect();
    client.run("select 1 as first");
    wait_for(&agent, "as first", 1);
    let (started, mut ends) = (Instant::now(), Vec::new());
    while started.elapsed() < Duration::from_millis(3400) {
        run_pair(&mut client);
        ends.push(Instant::now());
        std::thread::sleep(Duration::from_millis(1));
    }
    let safe = ends.iter().filter(|end| end.elapsed() > Duration::from_secs(2)).count() as u64;
    agent = agent.stop(Signal::SIGKILL).start();
    // Once this is in, so is any transaction that the kill left to commit.
    client.run("select 1 as second");
    wait_for(&agent, "as second", 1);
    let survived = stored(&agent);
    assert!(
        survived.iter().all(|count| (safe..=ends.len() as u64).contains(count)),
        "{survived:?} of {}, with {safe} safe",
        ends.len()
    );

    (0..500).for_each(|_| run_pair(&mut client));
    agent = agent.stop(Signal::SIGTERM).start();
    assert_eq!(stored(&agent), survived.map(|count| count + 500));
}

/// Runs 300 pairs while history is failing for this reason.
fn run_while_failing(rig: &Rig, cause: &str) -> HistoryStatus {
    let (mut client, before) = (rig.server.connect(), rig.agent.status().statements);
    (0..300).for_each(|_| run_pair(&mut client));
    eventually("collection to go on", || (rig.agent.status().statements >= before + 600).then_some(()));
    let status = eventually(cause, || {
        Some(rig.agent.history_status()).filter(|it| it.error.contains(cause) && it.waiting > 0)
    });
    assert!(
        status.failed_writes > 0 && printed(&rig.agent.cli(&["history", "status"])).unwrap().contains(cause)
    );
    status
}

/// Exactly that many pairs must be stored in the end.
#[track_caller]
fn wait_for_recovery(agent: &Agent, pairs: u64) -> HistoryStatus {
    wait_for(agent, "as short", pairs);
    wait_for(agent, "as failed", pairs);
    eventually("writing to resume", || {
        Some(agent.history_status()).filter(|it| it.error.is_empty() && it.waiting == 0)
    })
}

#[test]
fn a_full_disk_is_shown_and_writing_resumes() {
    let (_turn, disk) = (together(), tempfile::tempdir().unwrap());
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
    mount(Some("tmpfs"), disk.path(), Some("tmpfs"), MsFlags::empty(), Some("size=16m")).unwrap();
    for (name, arguments, cause) in
        [("a", "", "--history-min-free is"), ("b", "--history-min-free 0", "disk is full")]
    {
        let rig = start(None, &format!("--history {}/{name} {arguments}", disk.path().display()));
        run_pair(&mut rig.server.connect());
        wait_for(&rig.agent, "as failed", 1);
        fs::write(disk.path().join("filler"), vec![0; 16 << 20]).unwrap_err();
        run_while_failing(&rig, cause);
        assert!(printed(&rig.agent.cli(&["history"])).unwrap().contains("this may be incomplete"));
        fs::remove_file(disk.path().join("filler")).unwrap();
        let status = wait_for_recovery(&rig.agent, 301);
        assert_eq!([status.dropped, status.rejected], [0, 0]);
    }
    umount2(disk.path(), MntFlags::MNT_DETACH).unwrap();
}

#[test]
fn an_unreachable_warehouse_is_shown_and_what_does_not_fit_is_counted() {
    let (_turn, mut warehouse) = (together(), Postgres::create(15, &[]));
    let server = Postgres::start(15, &[]);
    let launch = Launch::new(&server, "--collector detail --min-precise-duration 0s");
    let rig = Rig {
        agent: launch.with("--history", format!("{}?password=hunter2", warehouse.url())).start(),
        server,
    };
    run_while_failing(&rig, "cannot connect");
    warehouse.launch();
    assert_eq!(wait_for_recovery(&rig.agent, 300).dropped, 0);

    warehouse.stop(Signal::SIGQUIT);
    let mut client = rig.server.connect();
    let (long, mut sent) = (format!("select 1 / 0 as long, '{}'", "x".repeat(60_000)), 0);
    client.run("select pg_sleep(0.3) as early_report");
    run_while_failing(&rig, "history database");
    let (before, mut status) = (rig.agent.status().statements, rig.agent.history_status());
    while status.dropped == 0 {
        // As many as the ring surely holds.
        for _ in 0..40 {
            client.start(&long);
            client.receive();
        }
        sent += 40;
        eventually("the agent to catch up", || {
            (rig.agent.status().statements >= before + sent).then_some(())
        });
        status = rig.agent.history_status();
        assert!(sent < 4000, "{status:?}");
    }
    client.run("select pg_sleep(0.3) as late_report");
    eventually("the drops to be logged", || rig.agent.log().contains("history dropped").then_some(()));
    assert!(!status.location.contains("hunter2") && !rig.agent.log().contains("hunter2"));

    warehouse.launch();
    wait_for(&rig.agent, "_report", 2);
    let status = eventually("writing to resume", || {
        Some(rig.agent.history_status()).filter(|it| it.error.is_empty() && it.waiting == 0)
    });
    let stored = stored(&rig.agent).iter().sum::<u64>() + calls(&rig.agent, "as long");
    assert_eq!([stored + status.dropped, status.rejected], [1200 + sent, 0]);
    // The queue was 64 MiB, and a transaction takes a sixteenth of that.
    let largest = "select max(n) from (select count(*) as n from yagpcc.statements s join yagpcc.texts t on t.id = text_id \
        where t.text like '%as long%' group by s.xmin::text) transactions";
    assert!(warehouse.connect().value::<u32>(largest) < 100);
}

#[test]
fn a_commit_whose_answer_is_lost_makes_no_duplicates() {
    let (_turn, warehouse) = (together(), Postgres::start(15, &[]));
    let (rig, mut admin) = (start(Some(&warehouse), "--history-sessions-every 1s"), warehouse.connect());
    let mut client = rig.server.connect();
    run_pair(&mut client);
    wait_for(&rig.agent, "as failed", 1);
    // A commit that waits for a standby has taken effect, and a backend that is ended then does not say so.
    admin.run("alter system set synchronous_standby_names = 'absent'");
    admin.run("select pg_reload_conf()");
    let end_it = "select count(pg_terminate_backend(pid)) from pg_stat_activity where wait_event = 'SyncRep'";
    let mut pairs = 1;
    eventually("a commit to wait", || {
        run_pair(&mut client);
        pairs += 1;
        (admin.value::<u32>(end_it) > 0).then_some(())
    });
    admin.run("alter system reset synchronous_standby_names");
    admin.run("select pg_reload_conf()");
    assert!(wait_for_recovery(&rig.agent, pairs).failed_writes > 0);
    assert_eq!(admin.value::<u32>("select count(*) - count(distinct (taken, ssid)) from yagpcc.sessions"), 0);
}
