//! Waits for locks, and who caused them, live and in history.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use yagpcc_proto::{
    QueryKey,
    ext::v1::{
        Blocker, HistoryFilter, ListBlockersRequest, ListWaitsRequest, RootBlocker, Wait, WaitPrecision,
    },
};
use yagpcc_tests::{Agent, Client, Postgres, eventually, tools::in_place_of};

use crate::{
    history::storing_in,
    rig::{Level, Setup, assert_near, printed, seconds},
    turns::together,
};

const SETTINGS: [&str; 3] =
    ["log_lock_waits = on", "deadlock_timeout = 100ms", "max_prepared_transactions = 2"];
const TABLES: &str = "create table t (id int primary key, n int); create table u (like t including all); \
    create table shared (like t); create table parked (like t); insert into t values (1, 0), (2, 0)";
const UPDATE: &str = "update t set n = 1 where id = 1";

#[track_caller]
pub fn waits(agent: &Agent) -> Vec<Wait> {
    let request = ListWaitsRequest { limit: 100, ..ListWaitsRequest::default() };
    agent.call(agent.history().list_waits(request)).unwrap().waits
}

#[track_caller]
pub fn blockers(agent: &Agent, filter: Option<HistoryFilter>) -> Vec<RootBlocker> {
    let request = ListBlockersRequest { filter, ..ListBlockersRequest::default() };
    agent.call(agent.history().list_blockers(request)).unwrap().blockers
}

pub fn waiter_key(wait: &Wait) -> QueryKey {
    wait.statement.as_ref().unwrap().query_key.unwrap()
}

#[track_caller]
pub fn wait_of<'a>(waits: &'a [Wait], client: &Client) -> &'a Wait {
    let found = waits.iter().find(|wait| waiter_key(wait).ssid == client.session);
    found.unwrap_or_else(|| panic!("no wait of {} in {waits:#?}", client.session))
}

pub fn took(blocker: &Blocker) -> &str {
    blocker.statement.as_ref().map_or("", |statement| &statement.query_text)
}

/// Runs a command, which must succeed and print all of `expected`.
#[track_caller]
pub fn assert_prints(agent: &Agent, arguments: &[&str], expected: &[&str]) {
    let output = printed(&agent.cli(arguments)).unwrap();
    println!("$ yagpcc {}\n{output}", arguments.join(" "));
    for part in expected {
        assert!(output.contains(part), "`{part}` is not in:\n{output}");
    }
}

pub fn key_text(key: QueryKey) -> String {
    format!("{}-{}-{}", key.tmid, key.ssid, key.ccnt)
}

fn connect(server: &Postgres, application: &str) -> Client {
    server.connect_with(&format!("-c application_name={application}")).unwrap()
}

/// Starts a statement that must wait, and returns whom the server says that it waits for.
fn start_waiting(client: &mut Client, sql: &str, observer: &mut Client) -> Vec<i64> {
    client.start(sql);
    let select = format!("select unnest(pg_blocking_pids({})) order by 1", client.pid);
    let rows = eventually("it to wait", || Some(observer.run(&select).rows).filter(|rows| !rows.is_empty()));
    rows.iter().map(|row| row[0].parse().unwrap()).collect()
}

/// The length of a process's first wait, by the server's log.
fn logged_seconds(server: &Postgres, client: &Client) -> f64 {
    let log = server.log();
    let line = log.lines().find(|line| line.contains(&format!("process {} acquired ", client.pid))).unwrap();
    line.split_once(" after ").unwrap().1.split(' ').next().unwrap().parse::<f64>().unwrap() / 1000.0
}

/// Four incidents at once: a row behind an idle transaction, two holders, a prepared transaction, and a key.
fn incidents_are_explained_after_a_restart(major: u32, level: Level, warehouse: Option<&Postgres>) {
    let server = Postgres::start(in_place_of(major), &SETTINGS);
    let mut observer = server.connect();
    observer.run(TABLES);
    let agent = storing_in(Setup { major, level }.launch(&server, ""), warehouse).start();
    agent.wait_for_first_poll();
    let sees_all = matches!(level, Level::Detail | Level::Lean);

    let [mut holder, mut reader, mut other_reader, mut preparer, mut inserter] =
        ["billing", "report", "export", "coordinator", "import"].map(|name| connect(&server, name));
    let [mut first, mut second, mut third, mut alter, mut indexer, mut duplicate] =
        [(); 6].map(|()| connect(&server, "web"));
    if sees_all {
        _ = ["begin", UPDATE, "select 42"].map(|sql| holder.run(sql));
    } else {
        holder.run(&format!("begin; {UPDATE}; select 42;"));
    }
    reader.run("begin; select * from shared");
    other_reader.run("begin; insert into shared values (1)");
    preparer.run("begin; insert into parked values (1); prepare transaction 'order 17'");
    inserter.run("begin; insert into u values (1)");
    let behind_holder = start_waiting(&mut first, "update t set n = 2 where id = 1", &mut observer);
    let behind_first = start_waiting(&mut second, "update t set n = 3 where id = 1", &mut observer);
    start_waiting(&mut third, "delete from t where id = 1", &mut observer);
    let behind_readers = start_waiting(&mut alter, "alter table shared add m int", &mut observer);
    start_waiting(&mut indexer, "create index on parked (n)", &mut observer);
    start_waiting(&mut duplicate, "insert into u values (1)", &mut observer);
    let began = Instant::now();

    eventually("the waits to be stored while they last", || (waits(&agent).len() == 6).then_some(()));
    assert_prints(&agent, &["sessions", "--state", "blocked"], &["blocked by prepared 'order 17'"]);
    let live = agent.session(second.session).unwrap();
    assert_prints(
        &agent,
        &["query", &key_text(live.running_query.unwrap())],
        &["Has waited", "a row of t", "billing", UPDATE],
    );
    sleep(Duration::from_secs(5).saturating_sub(began.elapsed()));
    _ = [&mut holder, &mut reader, &mut other_reader].map(|client| client.run("commit"));
    inserter.run("rollback");
    observer.run("commit prepared 'order 17'");
    eventually("their ends", || {
        (waits(&agent).iter().filter(|wait| wait.is_over).count() >= 6).then_some(())
    });
    let agent = agent.stop(Signal::SIGTERM).start();

    let stored = eventually("history to open", || {
        agent.call(agent.history().list_waits(ListWaitsRequest::default())).ok()
    })
    .waits;
    let holders =
        |client| wait_of(&stored, client).holders.iter().map(|holder| holder.pid).collect::<Vec<_>>();
    assert_eq!(
        [holders(&first), holders(&second), holders(&alter)],
        [behind_holder, behind_first, behind_readers]
    );
    for client in [&first, &second, &third, &alter, &indexer, &duplicate] {
        let wait = wait_of(&stored, client);
        let slack = if wait.precision() == WaitPrecision::Exact { 0.1 } else { 1.0 };
        assert_near("a wait's length", wait.seconds, logged_seconds(&server, client), 0.0, slack);
    }
    if level == Level::Detail {
        assert_eq!(wait_of(&stored, &first).precision(), WaitPrecision::Exact);
    }
    for victim in [&first, &second, &third] {
        let wait = wait_of(&stored, victim);
        let root = wait.root.as_ref().unwrap();
        assert_eq!((&*wait.relation, root.pid, &*root.application_name), ("t", holder.pid.into(), "billing"));
        assert_eq!((took(root), &*root.state), (UPDATE, "idle in transaction"));
        assert!(
            !(sees_all && root.is_statement_guessed) && seconds(root.xact_start) < seconds(wait.start_time)
        );
    }
    let both: Vec<_> =
        wait_of(&stored, &alter).holders.iter().map(|holder| (&*holder.mode, took(holder))).collect();
    if sees_all {
        assert_eq!(
            both,
            [
                ("AccessShareLock", "select * from shared"),
                ("RowExclusiveLock", "insert into shared values (1)")
            ]
        );
    }
    assert_eq!(wait_of(&stored, &duplicate).relation, "u");
    let parked = wait_of(&stored, &indexer).root.as_ref().unwrap();
    assert_eq!((&*parked.prepared.as_ref().unwrap().gid, &*parked.user), ("order 17", "postgres"));
    if sees_all {
        assert_eq!(
            (took(parked), &*parked.application_name),
            ("insert into parked values (1)", "coordinator")
        );
    }

    the_pile_up_is_ranked_and_printed(
        &agent,
        &stored,
        [&holder, &first, &second, &alter, &duplicate],
        sees_all,
    );
}

fn the_pile_up_is_ranked_and_printed(agent: &Agent, stored: &[Wait], clients: [&Client; 5], sees_all: bool) {
    let [holder, first, second, alter, duplicate] = clients;
    // A second from the middle of the pile-up has a second of each of its three waits.
    let start = wait_of(stored, duplicate).start_time.unwrap();
    let [since, until] =
        [2, 3].map(|after| Some(prost_types::Timestamp { seconds: start.seconds + after, ..start }));
    let worst = blockers(agent, Some(HistoryFilter { since, until, ..HistoryFilter::default() })).remove(0);
    assert_eq!((worst.blocker.unwrap().pid, worst.waits, worst.seconds), (holder.pid.into(), 3, 3.0));
    assert_prints(agent, &["history", "locks"], &["billing", "a row of t", UPDATE, "prepared 'order 17'"]);
    assert_prints(
        agent,
        &["history", "locks", "--waits", "--text", "ALTER", "--format", "csv"],
        &["AccessExclusive on shared"],
    );
    assert_prints(
        agent,
        &["history", "locks", "--waits", "--blocker", &holder.pid.to_string()],
        &["delete from t"],
    );
    assert_prints(
        agent,
        &["history", "locks", "--application", "web", "--session", &alter.pid.to_string()],
        &["report"],
    );
    let victim = key_text(waiter_key(wait_of(stored, second)));
    assert_prints(
        agent,
        &["query", &victim],
        &["Waited", "a row of t", &format!("session {}", holder.pid), UPDATE],
    );
    if sees_all {
        let update =
            wait_of(stored, first).root.as_ref().unwrap().statement.as_ref().unwrap().query_key.unwrap();
        assert_prints(
            agent,
            &["query", &key_text(update)],
            &["Its transaction: committed", "blocked others", "select 42"],
        );
    }
}

#[test]
fn incidents_are_explained_at_detail() {
    let _turn = together();
    incidents_are_explained_after_a_restart(15, Level::Detail, None);
}

#[test]
fn incidents_are_explained_at_lean_on_12_in_a_warehouse() {
    let _turn = together();
    incidents_are_explained_after_a_restart(12, Level::Lean, Some(&Postgres::start(12, &[])));
}

#[test]
fn incidents_are_explained_at_sampled() {
    let _turn = together();
    incidents_are_explained_after_a_restart(15, Level::Sampled, None);
}

#[test]
fn incidents_are_explained_at_procfs_on_18() {
    let _turn = together();
    incidents_are_explained_after_a_restart(18, Level::Procfs, None);
}

#[test]
fn a_wait_is_one_row_across_a_kill_and_has_no_constants_if_they_are_redacted() {
    let _turn = together();
    let setup = Setup { major: in_place_of(12), level: Level::Lean };
    let crate::rig::Rig { agent, server } = setup.start_with(&SETTINGS, "--redact-constants");
    agent.wait_for_first_poll();
    let [mut holder, mut waiter] = [(); 2].map(|()| server.connect());
    holder.run(TABLES);
    _ = ["begin", "update t set n = 7654321 where id = 1", "prepare transaction 'card 7654321'"]
        .map(|sql| holder.run(sql));
    start_waiting(&mut waiter, "update t set n = 7654321 where id = 1", &mut holder);
    let before = eventually("its row", || waits(&agent).pop());

    let agent = agent.stop(Signal::SIGKILL).start();
    let rows = || {
        agent
            .call(agent.history().list_waits(ListWaitsRequest::default()))
            .map(|it| it.waits)
            .unwrap_or_default()
    };
    let restarted = std::time::SystemTime::now().into();
    eventually("the row to go on", || {
        rows().into_iter().find(|wait| seconds(wait.end_time) > seconds(Some(restarted)))
    });
    holder.run("rollback prepared 'card 7654321'");
    let whole = eventually("its end", || rows().into_iter().find(|wait| wait.is_over));

    assert_eq!((rows().len(), whole.start_time), (1, before.start_time));
    assert_near("its length", whole.seconds, logged_seconds(&server, &waiter), 0.0, 1.0);
    assert_eq!(took(whole.root.as_ref().unwrap()), "update t set n = $1 where id = $2");
    assert!(!format!("{whole:?}").contains("7654321"), "{whole:?}");
    assert_prints(&agent, &["history", "locks"], &["prepared xid "]);
}
