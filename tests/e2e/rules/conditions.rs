//! Each condition and each action, with a near miss beside it. The cases of one test run at the same time.

use std::{
    thread::{self, sleep},
    time::{Duration, Instant},
};

use yagpcc_proto::QueryStatus;
use yagpcc_tests::{Client, eventually, message};

use super::{CANCELED, NAP, TERMINATED, connect, ending, hit_of, hits_on, near_miss, start};
use crate::rig::{Described, Level, Rig, Setup, tests_for};

tests_for! {
    together [statements_are_stopped_by_their_own_figures]
    detail: 15 Detail, lean: 15 Lean, sampled: 15 Sampled, procfs: 15 Procfs,
}

tests_for! {
    together [waits_blockers_and_transactions_are_found]
    locks_detail_18: 18 Detail, locks_procfs_12: 12 Procfs,
}

const THRESHOLD: Duration = Duration::from_secs(2);

const STATEMENT_RULES: &str = "\
max_actions_per_minute: 100
rules:
  - name: long
    match: {application: [timed, 'report*'], database: postgres}
    except: {user: [Boss], tag: [job=backup], application: [report-отчёт, report-spared]}
    when: {time: 2s}
    action: cancel
  - {name: spilling, match: {application: sorter}, when: {spill: 6MiB, time: 500ms}, action: terminate}
  - {name: hot, match: {tag: route=/hot}, when: {cpu: 300ms}, action: notify}
  - {name: greedy, match: {application: pooled}, when: {memory: 30MiB}, action: cancel}
  - {name: rehearsed, match: {application: rehearsal}, when: {time: 500ms}, action: cancel, dry_run: true}
";

/// Sleeps with a tuple store of about that many megabytes on disk. Polling first finds it before it has written any.
fn spill_and_sleep(megabytes: u32, seconds: u32) -> String {
    format!(
        "with waited as materialized (select pg_sleep(1.2)), \
         kept as materialized (select repeat('x', 1000) || n from waited, generate_series(1, {megabytes} * 1000) n) \
         select pg_sleep({seconds}), (select count(*) from kept) from (select count(*) from kept) first"
    )
}

fn time_cancels_one_statement(rig: &Rig) {
    let mut client = connect(&rig.server, "timed");
    near_miss(&mut client, "select pg_sleep(1.5)", THRESHOLD);
    let began = Instant::now();
    client.start(NAP);
    assert_eq!(ending(&mut client), CANCELED);
    let took = began.elapsed().as_secs_f64();
    near_miss(&mut client, "select pg_sleep(1), 'next'", THRESHOLD);

    let hit = eventually("its hit", || hits_on(&rig.agent, &client).into_iter().find(|hit| text(hit) == NAP));
    let figure = &hit.figures[0];
    assert_eq!(
        (&*hit.outcome, &*hit.user, &*figure.name, figure.threshold),
        ("done", "postgres", "time", 2.0)
    );
    assert!((2.0..=took).contains(&figure.value), "{figure:?} of {took} s");
    let stat = rig.stat_when(hit.statement.unwrap().query_key.unwrap(), "its end", |stat| stat.completed);
    assert_eq!((stat.text(), stat.query_status()), (NAP, QueryStatus::Canceled));
}

fn text(hit: &yagpcc_proto::ext::v1::RuleHit) -> &str {
    yagpcc_present::rules::text(hit)
}

fn left_alone(rig: &Rig, mut client: Client, sql: &str) {
    client.run(sql);
    assert_eq!(hits_on(&rig.agent, &client), []);
}

fn spill_ends_a_session(rig: &Rig) {
    let mut client = rig.server.connect_with("-c application_name=sorter -c work_mem=64kB").unwrap();
    client.run(&spill_and_sleep(4, 1));
    // What the session has spilled in all is now past the limit, and this statement's own is not.
    client.run(&spill_and_sleep(4, 1));
    assert_eq!(hits_on(&rig.agent, &client), []);
    client.start(&spill_and_sleep(12, 60));
    assert_eq!(ending(&mut client), TERMINATED);
    let spilled = hit_of(&rig.agent, &client, "spilling").figures[0].value;
    assert!((6.0 * 1_048_576.0..13e6).contains(&spilled), "{spilled}");
}

fn cpu_notifies_once(rig: &Rig) {
    let mut client = rig.server.connect();
    let cpu_before = yagpcc_tests::cpu_seconds(client.pid);
    client.start("select count(*) from (select generate_series(1, 1e12::int8)) n /*route='%2Fhot'*/");
    let hit = hit_of(&rig.agent, &client, "hot");
    let by_kernel = yagpcc_tests::cpu_seconds(client.pid) - cpu_before;
    assert!((0.3..by_kernel + 0.02).contains(&hit.figures[0].value), "{hit:?} with {by_kernel} s");
    sleep(Duration::from_millis(1200));
    rig.server.connect().run(&format!("select pg_cancel_backend({})", client.pid));
    assert_eq!(ending(&mut client), CANCELED);
    // The CPU time of the statement before is not this one's, though polling cannot tell them apart.
    client.run("select pg_sleep(1.5) /*route='%2Fhot'*/");
    assert_eq!(hits_on(&rig.agent, &client).len(), 1);
}

fn a_dry_run_only_reports(rig: &Rig) {
    let mut client = connect(&rig.server, "rehearsal");
    client.start("select pg_advisory_lock(1)");
    assert_eq!(hit_of(&rig.agent, &client, "rehearsed").outcome, "dry_run");
    sleep(Duration::from_secs(1));
    assert_eq!(rig.running(&client).text(), "select pg_advisory_lock(1)");
    assert_eq!(hits_on(&rig.agent, &client).len(), 1);
}

/// Only `detail` tells a string's statements apart. Below it, their time together is an upper estimate of each one's.
fn a_string_is_not_charged_to_its_last_statement(rig: &Rig, level: Level) {
    let mut client = connect(&rig.server, "reports");
    let began = Instant::now();
    let error = client.exchange(&[message::query("select pg_sleep(1); ".repeat(4))]).error;
    assert!(
        error.is_none() || (level == Level::Detail && began.elapsed() >= THRESHOLD + Duration::from_secs(3)),
        "{error:?}"
    );
    if level != Level::Detail {
        let hit = hit_of(&rig.agent, &client, "long");
        assert_eq!((&*hit.outcome, &*hit.figures[0].bound), ("withheld", "at_most"));
    }
    client.start(&format!("set work_mem = '8MB'; {NAP}"));
    assert_eq!(ending(&mut client), CANCELED);
}

fn a_pipeline_is_not_charged_to_its_last_statement(rig: &Rig) {
    let mut client = connect(&rig.server, "timed");
    let mut messages = vec![message::extended("select pg_sleep(0.4)"); 10];
    messages.push(message::sync());
    let reply = client.exchange(&messages);
    assert_eq!((reply.error, reply.rows.len()), (None, 10));
}

/// The backend stays `active`, and is waiting for its client.
fn a_pause_in_a_pipeline_is_no_statement(rig: &Rig) {
    let mut client = connect(&rig.server, "timed");
    client.send(&[message::extended("select 1"), message::flush()].concat());
    sleep(Duration::from_secs(4));
    assert_eq!(client.exchange(&[message::sync()]).error, None);
    assert_eq!(hits_on(&rig.agent, &client), []);
}

fn memory_counts_from_the_statements_start(rig: &Rig) {
    let mut client = rig.server.connect_with("-c temp_buffers=100MB -c work_mem=200MB").unwrap();
    client.run("create temp table kept as select repeat('x', 1000) from generate_series(1, 45000)");
    client.run("discard all");
    client.run("set application_name = pooled");
    client.run("select pg_sleep(2)");
    assert_eq!(hits_on(&rig.agent, &client), []);
    client.start(&spill_and_sleep(60, 60));
    assert_eq!(ending(&mut client), CANCELED);
}

fn a_string_has_the_name_that_it_gives_its_application(rig: &Rig) {
    let mut client = connect(&rig.server, "timed");
    client.run("set application_name = 'report-spared'; select pg_sleep(3.5)");
    client.start(&format!("set application_name = timed; {NAP}"));
    assert_eq!(ending(&mut client), CANCELED);
}

fn a_fetch_has_the_tags_of_its_cursor(rig: &Rig, level: Level) {
    let mut client = connect(&rig.server, "timed");
    client.run("begin");
    client.run("declare spared cursor for select pg_sleep(3.5) /*job='backup'*/");
    client.run(&format!("declare runaway cursor for {NAP}"));
    client.run("fetch all from spared");
    // The other levels do not see a `DECLARE`, which may have had the tag.
    if matches!(level, Level::Detail | Level::Lean) {
        client.start("fetch all from runaway");
        assert_eq!(ending(&mut client), CANCELED);
        assert!(text(&hit_of(&rig.agent, &client, "long")).contains(NAP));
    }
}

fn statements_are_stopped_by_their_own_figures(setup: Setup) {
    let rig = &start(setup, STATEMENT_RULES);
    let mut admin = rig.server.connect();
    admin.run("create role boss login");
    admin.run("select pg_advisory_lock(1)");
    let boss = rig.server.connect_as("boss", "-c application_name=timed").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| time_cancels_one_statement(rig));
        scope.spawn(|| left_alone(rig, boss, "select pg_sleep(4)"));
        scope.spawn(|| left_alone(rig, connect(&rig.server, "timed"), "select pg_sleep(4) /*job='backup'*/"));
        scope.spawn(|| left_alone(rig, connect(&rig.server, "timed2"), "select pg_sleep(4)"));
        scope.spawn(|| left_alone(rig, connect(&rig.server, "report-отчёт"), "select pg_sleep(4)"));
        scope.spawn(|| a_pause_in_a_pipeline_is_no_statement(rig));
        scope.spawn(|| memory_counts_from_the_statements_start(rig));
        scope.spawn(|| a_string_has_the_name_that_it_gives_its_application(rig));
        scope.spawn(|| a_fetch_has_the_tags_of_its_cursor(rig, setup.level));
        scope.spawn(|| spill_ends_a_session(rig));
        scope.spawn(|| cpu_notifies_once(rig));
        scope.spawn(|| a_dry_run_only_reports(rig));
        scope.spawn(|| a_string_is_not_charged_to_its_last_statement(rig, setup.level));
        scope.spawn(|| a_pipeline_is_not_charged_to_its_last_statement(rig));
    });
}

const SESSION_RULES: &str = "\
rules:
  - {name: impatient, match: {application: waiter}, when: {waiting: 2s}, action: cancel}
  - {name: in-the-way, match: {application: 'chain*'}, when: {blocks: 3, blocking_time: 2s}, action: terminate}
  - {name: forgotten, match: {application: idler}, when: {idle_in_transaction: 2s}, action: terminate}
  - {name: futile, match: {application: holder}, when: {blocks: 1}, action: cancel}
  - {name: old, match: {application: batch}, when: {transaction_age: 2s}, action: notify}
";

fn wait_until_blocked(rig: &Rig, client: &Client) {
    let sql = format!("select count(*) from pg_locks where pid = {} and not granted", client.pid);
    let mut admin = rig.server.connect();
    eventually("a wait", || (admin.value::<u32>(&sql) > 0).then_some(()));
}

fn waiting_cancels_the_waiter(rig: &Rig) {
    let (mut holder, mut waiter) = (connect(&rig.server, "holder"), connect(&rig.server, "waiter"));
    holder.run("select pg_advisory_lock(7)");
    // A cancel of this would not free the lock.
    holder.start(NAP);
    // Its time is past the threshold when its wait begins.
    let began = Instant::now();
    waiter.start("select pg_advisory_lock(7) from pg_sleep(2.5)");
    assert_eq!(ending(&mut waiter), CANCELED);
    let waited = began.elapsed().as_secs_f64() - 2.5;
    let figure = hit_of(&rig.agent, &waiter, "impatient").figures[0].value;
    assert!((2.0..=waited + 0.02).contains(&figure), "{figure} of {waited} s");
    assert_eq!(hits_on(&rig.agent, &holder), []);
}

fn only_the_root_of_a_chain_is_ended(rig: &Rig) {
    let [mut root, mut middle, mut first, mut second] =
        ["chain0", "chain1", "chain2", "chain3"].map(|it| connect(&rig.server, it));
    root.run("create table orders (n int)");
    root.run("begin");
    root.run("select * from orders");
    middle.start("alter table orders add column m int");
    wait_until_blocked(rig, &middle);
    first.start("select * from orders");
    wait_until_blocked(rig, &first);
    // Two sessions are one too few, for however long.
    sleep(Duration::from_secs(4));
    assert_eq!(hits_on(&rig.agent, &root), []);

    second.start("select * from orders");
    assert_eq!([&mut middle, &mut first, &mut second].map(ending), ["", "", ""]);
    assert_eq!(ending(&mut root), TERMINATED);
    let hit = hit_of(&rig.agent, &root, "in-the-way");
    assert_eq!((hit.figures[0].value, text(&hit)), (3.0, "select * from orders"));
    assert!(hit.figures[1].value >= 2.0, "{hit:?}");
    assert_eq!(hits_on(&rig.agent, &middle), []);
}

/// Runs a statement every 300 ms for that long. Returns false if its session is ended, which only a long pause excuses.
fn keep_busy(client: &mut Client, length: Duration) -> bool {
    let began = Instant::now();
    let mut last_two = [began; 2];
    while began.elapsed() < length {
        sleep(Duration::from_millis(300));
        let sent = Instant::now();
        if let Some(error) = client.exchange(&[message::query("select 1")]).error {
            assert!(last_two[0].elapsed() >= THRESHOLD, "{error:?}");
            return false;
        }
        last_two = [last_two[1], sent];
    }
    true
}

fn idling_ends_a_transaction(rig: &Rig, opening: &str) {
    let (mut client, mut outside) = (connect(&rig.server, "idler"), connect(&rig.server, "idler"));
    outside.run("select 1");
    client.run("begin");
    if !keep_busy(&mut client, Duration::from_secs(3)) {
        return;
    }
    let began = Instant::now();
    client.exchange(&[message::query(opening)]);
    assert_eq!(ending(&mut client), TERMINATED);
    let idle = hit_of(&rig.agent, &client, "forgotten").figures[0].value;
    assert!((2.0..=began.elapsed().as_secs_f64()).contains(&idle), "{idle}");
    outside.run("select 1");
}

fn an_old_transaction_is_told_of_once(rig: &Rig) {
    let mut client = connect(&rig.server, "batch");
    // The session's age is not its transactions'.
    assert!(keep_busy(&mut client, Duration::from_secs(3)));
    assert_eq!(hits_on(&rig.agent, &client), []);
    let began = Instant::now();
    client.run("begin");
    let hit = eventually("its hit", || {
        client.run("select pg_sleep(0.1)");
        hits_on(&rig.agent, &client).pop()
    });
    assert!((2.0..=began.elapsed().as_secs_f64()).contains(&hit.figures[0].value), "{hit:?}");
    client.run("select pg_sleep(1.5)");
    assert_eq!(hits_on(&rig.agent, &client).len(), 1);
}

fn waits_blockers_and_transactions_are_found(setup: Setup) {
    let rig = &start(setup, SESSION_RULES);
    thread::scope(|scope| {
        scope.spawn(|| waiting_cancels_the_waiter(rig));
        scope.spawn(|| only_the_root_of_a_chain_is_ended(rig));
        scope.spawn(|| idling_ends_a_transaction(rig, "select 2"));
        scope.spawn(|| idling_ends_a_transaction(rig, "select 1 / 0"));
        scope.spawn(|| an_old_transaction_is_told_of_once(rig));
    });
}
