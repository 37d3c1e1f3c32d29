//! `yagpcc rules test`, held to what the same rules have found while they ran.

use std::{
    collections::BTreeSet,
    fs,
    thread::{self, sleep},
    time::Duration,
};

use serde_json::Value;
use yagpcc_tests::{Agent, Client, eventually};

use super::{connect, ending, hit_of, listed, start};
use crate::{
    rig::{Level, Rig, Setup, printed},
    turns::together,
};

const RULES: &str = "\
rules:
  - {name: long, match: {application: 'job*'}, except: {tag: kind=backup}, when: {time: 1s}, action: cancel, dry_run: true}
  - {name: spilling, when: {spill: 5MiB}, action: notify}
  - {name: waiting, when: {waiting: 1s}, action: notify}
  - {name: blocking, when: {blocks: 2, blocking_time: 1s}, action: terminate, dry_run: true}
  - {name: idle, match: {application: idler}, when: {idle_in_transaction: 3s}, action: notify}
  - {name: old, match: {application: idler}, when: {transaction_age: 3s}, action: notify}
";

fn stage_statements(rig: &Rig) {
    let mut job = connect(&rig.server, "job1");
    job.start("select pg_sleep(60)");
    hit_of(&rig.agent, &job, "long");
    rig.server.connect().run(&format!("select pg_cancel_backend({})", job.pid));
    ending(&mut job);
    job.run("select pg_sleep(1.5) /*kind='backup'*/");
    job.run("select 1");
    let mut sorter = rig.server.connect_with("-c work_mem=64kB").unwrap();
    sorter.run("select pg_sleep(2) from generate_series(1, 500000) n where n = 1");
    hit_of(&rig.agent, &sorter, "spilling");
    sorter.run("select pg_sleep(1) from generate_series(1, 50000) n where n = 1");
}

fn stage_blocking(rig: &Rig) {
    let mut holder = rig.server.connect();
    holder.run("create table orders ()");
    holder.run("begin");
    holder.run("lock orders");
    let mut waiters = [(); 2].map(|()| rig.server.connect());
    for waiter in &mut waiters {
        waiter.start("select * from orders");
    }
    hit_of(&rig.agent, &holder, "blocking");
    for waiter in &waiters {
        hit_of(&rig.agent, waiter, "waiting");
    }
    sleep(Duration::from_millis(1200));
    holder.run("commit");
    for waiter in &mut waiters {
        ending(waiter);
    }
}

/// A transaction that is idle for over 3 s in all, in pauses of that many milliseconds.
fn stage_idling(rig: &Rig, pause: u64, rule: &str) -> Client {
    let mut client = connect(&rig.server, "idler");
    client.run("begin");
    for _ in 0..3500 / pause {
        sleep(Duration::from_millis(pause));
        if pause > 3000 {
            hit_of(&rig.agent, &client, rule);
        }
        client.run("select 1");
    }
    eventually(rule, || {
        client.run("select pg_sleep(0.2)");
        super::hits_on(&rig.agent, &client).into_iter().find(|hit| hit.rule == rule)
    });
    client.run("commit");
    client
}

/// Each hit of a test as its rule, its session and its outcome.
fn tested(agent: &Agent, arguments: &[&str]) -> BTreeSet<(String, i64, String)> {
    let output = agent.cli(&[&["rules", "test", "--since", "1h", "--format", "json"], arguments].concat());
    let reply: Value = serde_json::from_str(&printed(&output).unwrap()).unwrap();
    let describe = |hit: &Value| {
        let session = hit["statement"]["queryKey"]["ssid"].as_i64().unwrap();
        (hit["rule"].as_str().unwrap().to_owned(), session, hit["outcome"].as_str().unwrap().to_owned())
    };
    reply["hits"].as_array().into_iter().flatten().map(describe).collect()
}

#[test]
fn a_test_on_history_finds_what_the_rules_have_found() {
    let _turn = together();
    let rig = &start(Setup { major: 15, level: Level::Detail }, RULES);
    thread::scope(|scope| {
        scope.spawn(|| stage_statements(rig));
        scope.spawn(|| stage_blocking(rig));
        scope.spawn(|| stage_idling(rig, 3500, "idle"));
        scope.spawn(|| stage_idling(rig, 250, "old"));
    });
    let live: BTreeSet<_> =
        listed(&rig.agent).hits.into_iter().map(|hit| (hit.rule, hit.pid, "done".to_owned())).collect();
    assert_eq!(live.len(), 8, "{live:?}");
    let mut found = BTreeSet::new();
    let waited = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        eventually("history to agree", || {
            found = tested(&rig.agent, &[]);
            (found == live).then_some(())
        });
    }));
    assert!(waited.is_ok(), "the test has {found:?}, and the rules had {live:?}");

    // Rules that are not in force are tried from a file, with that file's limit.
    let draft = rig.agent.launch.home().join("draft.yaml");
    let path = draft.to_str().unwrap();
    fs::write(&draft, "max_actions_per_minute: 1\nrules: [{name: new, when: {waiting: 1s}, action: cancel}]")
        .unwrap();
    let outcomes: BTreeSet<_> =
        tested(&rig.agent, &["--file", path]).into_iter().map(|(.., outcome)| outcome).collect();
    assert_eq!(outcomes, ["done", "limited"].map(String::from).into());
    let table = printed(&rig.agent.cli(&["rules", "test", "--file", path])).unwrap();
    assert!(table.contains("1 done, 1 limited") && table.contains("select * from orders"), "{table}");
    fs::write(&draft, "rules:\n  - name: new\n    action: cancel\n").unwrap();
    let refusal = printed(&rig.agent.cli(&["rules", "test", "--file", path])).unwrap_err();
    assert!(refusal.contains("line 2: cancel needs a condition"), "{refusal}");
    assert_eq!(listed(&rig.agent).hits.len(), 8);
}
