//! What no rule may touch, however it is written.

use std::{
    process::Stdio,
    thread::sleep,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use yagpcc_tests::{Hook, Postgres, eventually, signal};

use super::{NAP, TERMINATED, connect, ending, hit_of, hits_on, listed, reload, start, watch, webhook_line};
use crate::rig::{Level, Setup, tests_for};

tests_for! {
    together [replication_the_server_and_the_agent_are_left_alone]
    lean: 15 Lean, procfs_12: 12 Procfs,
}

tests_for! {
    together [an_action_that_arrives_late_finds_that_its_target_has_gone_on]
    late_detail: 15 Detail,
}

const EVERYTHING: &str = "\
max_actions_per_minute: 1000
rules:
  - {name: any-statement, when: {time: 1ms}, action: terminate}
  - {name: any-transaction, when: {transaction_age: 1ms}, action: terminate}
";

fn replication_the_server_and_the_agent_are_left_alone(setup: Setup) {
    let settings = [
        "synchronous_standby_names = absent",
        "synchronous_commit = local",
        "autovacuum = on",
        "autovacuum_naptime = 1",
    ];
    let rig = watch(setup, Postgres::start(setup.major, &settings), "", "");
    let mut admin = rig.server.connect();
    // Only the vacuum of this table is slow, so that no other keeps it waiting.
    admin.run("create table dusty (n int) with (autovacuum_vacuum_cost_limit = 1, autovacuum_vacuum_cost_delay = 100)");
    admin.run("insert into dusty select generate_series(1, 300000); delete from dusty");
    let copy = rig.server.directory().join("copy");
    let mut backup = rig.server.tool("pg_basebackup");
    backup.args(["--checkpoint=fast", "--max-rate=32k", "--no-sync", "--pgdata"]).arg(copy);
    let mut backup = backup.stderr(Stdio::null()).spawn().unwrap();
    let mut committer = rig.server.connect_with("-c synchronous_commit=on").unwrap();
    committer.start("create table replicated ()");

    let protected = "select string_agg(pid::text, ' ' order by pid) from pg_stat_activity \
        where backend_type = 'walsender' or wait_event = 'SyncRep' or application_name = 'yagpcc' \
        or (backend_type = 'autovacuum worker' and query like '%dusty%')";
    // They are two senders, the committer, the agent's three connections and the worker.
    let pids = eventually("them all", || {
        Some(admin.value::<String>(protected)).filter(|pids| pids.split(' ').count() == 7)
    });
    rig.session_when(&committer, "its wait", |it| {
        it.session_info.as_ref().unwrap().waiting_reason == "replication"
    });
    drop(admin);

    reload(&rig.agent, EVERYTHING);
    // Tools such as pgBackRest take their backups as clients.
    let start_backup =
        if setup.major < 15 { "pg_start_backup('b', true, false)" } else { "pg_backup_start('b', true)" };
    let mut backup_tool = rig.server.connect();
    backup_tool.start(&format!("select {start_backup} from pg_sleep(2)"));
    for _ in 0..2 {
        let mut victim = rig.server.connect();
        victim.start(NAP);
        assert_eq!(ending(&mut victim), TERMINATED);
    }
    assert_eq!(ending(&mut backup_tool), "");
    reload(&rig.agent, "rules: []");
    let hit_pids: Vec<_> = listed(&rig.agent).hits.iter().map(|hit| hit.pid.to_string()).collect();
    assert!(pids.split(' ').all(|pid| !hit_pids.iter().any(|hit| hit == pid)), "{hit_pids:?} of {pids}");
    assert_eq!(rig.server.connect().value::<String>(protected), pids);
    backup.kill().unwrap();
    backup.wait().unwrap();
}

fn an_action_that_arrives_late_finds_that_its_target_has_gone_on(setup: Setup) {
    let rules = "\
rules:
  - {name: seen-idle, when: {idle_in_transaction: 2s}, action: notify}
  - {name: idle, when: {idle_in_transaction: 2s}, action: terminate}
  - {name: seen-waiting, when: {waiting: 2s}, action: notify}
  - {name: waiting, when: {waiting: 2s}, action: terminate}
";
    let rig = start(setup, rules);
    let mut admin = rig.server.connect();
    admin.run("select pg_advisory_lock(1)");
    let [mut idler, mut waiter] = ["idler", "waiter"].map(|name| connect(&rig.server, name));
    idler.run("begin");
    waiter.start("select pg_advisory_lock(1)");

    // The agent's backend for actions is the one that has run nothing since it was set up.
    let find = "select pid from pg_stat_activity where application_name = 'yagpcc' and query like '%pg_postmaster_start_time%'";
    let actor: i32 = eventually("the backend for actions", || {
        let rows = admin.run(find).rows;
        (rows.len() == 1).then(|| rows[0][0].parse().unwrap())
    });
    signal(actor, Signal::SIGSTOP);
    hit_of(&rig.agent, &idler, "seen-idle");
    hit_of(&rig.agent, &waiter, "seen-waiting");
    sleep(Duration::from_millis(300));

    // Both actions are on their way, and both sessions go on to something else.
    let began_again = Instant::now();
    idler.run("commit");
    idler.run("begin");
    admin.run("select pg_advisory_unlock(1)");
    assert_eq!(ending(&mut waiter), "");
    waiter.start("select pg_sleep(1.5)");
    signal(actor, Signal::SIGCONT);

    assert_eq!(ending(&mut idler), TERMINATED);
    assert!(
        began_again.elapsed() >= Duration::from_secs(2),
        "its new transaction was ended for the old one's idling"
    );
    assert_eq!(ending(&mut waiter), "");
    assert!(
        hits_on(&rig.agent, &waiter).iter().all(|hit| hit.rule == "seen-waiting" || hit.outcome == "failed")
    );
}

#[test]
fn under_redaction_a_hit_has_no_constant_and_a_hidden_tag_still_protects() {
    let _turn = crate::turns::together();
    let rules = "\
rules:
  - {name: by-kind, except: {tag: kind=backup}, when: {time: 300ms}, action: terminate}
  - {name: by-job, except: {tag: job=backup}, when: {time: 1500ms}, action: notify}
";
    let hook = Hook::start(None);
    let setup = Setup { major: 15, level: Level::Lean };
    let rig = watch(setup, Postgres::start(15, &[]), "--redact-constants", &(webhook_line(&hook) + rules));
    let mut client = rig.server.connect();
    client.start("select pg_sleep(60), 'canary' /*kind='backup'*/");
    let body = hook.first_accepted("by-job");
    assert!(
        body["query_text"] == "select pg_sleep($1), $2" && !body.to_string().contains("canary"),
        "{body}"
    );
    assert_eq!(hits_on(&rig.agent, &client).len(), 1);
    let warnings = listed(&rig.agent).warnings;
    assert!(warnings.len() == 1 && warnings[0].contains("by-kind, a tag cannot be seen"), "{warnings:?}");
}
