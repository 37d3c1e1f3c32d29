//! `yagpcc plan` in each format, through a restart, and what history knows of tables.

use nix::sys::signal::Signal;
use serde_json::Value;
use yagpcc_present::units;
use yagpcc_proto::{QueryKey, ext::v1::QueryPlan};
use yagpcc_tests::{Postgres, eventually};

use super::{
    plans::{AT_ONCE, with_plan},
    progress::{TABLES, begin, node},
};
use crate::{
    command_line::printed,
    history::{storing_in, wait_for},
    rig::{self, Described, Level, Rig, Setup},
    turns::together,
};

const LEAN: Setup = Setup { major: 15, level: Level::Lean };

fn json(rig: &Rig, arguments: &[&str]) -> Value {
    printed(rig, arguments).parse().unwrap()
}

/// Cancels a statement once its plan is as wanted, and returns that as it is afterwards.
pub fn run_until(rig: &Rig, sql: &str, wanted: impl Fn(&QueryPlan) -> bool) -> (QueryKey, QueryPlan) {
    let client = begin(rig, sql);
    let key = rig.running(&client).key();
    rig.plan_when(key, sql, wanted);
    rig.server.connect().run(&format!("select pg_cancel_backend({})", client.pid));
    (key, rig.plan_when(key, "its end", |plan| plan.is_last_reading))
}

fn check_formats(rig: &Rig, key: &str) {
    let nodes = json(rig, &["plan", key, "--format", "json"])["nodes"].clone();
    let titles: Vec<_> =
        nodes.as_array().unwrap().iter().map(|node| node["title"].as_str().unwrap()).collect();
    assert_eq!(titles, ["Aggregate", "Hash Join", "Seq Scan on long", "Hash", "Seq Scan on short"]);
    assert!(
        nodes
            .as_array()
            .unwrap()
            .iter()
            .all(|node| node["progress"].is_number() && node["cpuSeconds"].is_number())
    );

    let explained = json(rig, &["plan", key, "--format", "explain-json"]);
    let join = &explained[0]["Plan"]["Plans"][0];
    let (scan, hash) = (&join["Plans"][0], &join["Plans"][1]);
    assert_eq!(
        [&join["Hash Cond"], &scan["Relation Name"], &scan["Schema"]],
        ["(long.m = short.n)", "long", "public"]
    );
    assert_eq!([&hash["Actual Rows"], &hash["Plan Rows"], &hash["Actual Loops"]], [1000, 1000, 1]);
    assert!(join["Actual Total Time"].as_f64().unwrap() >= scan["Actual Total Time"].as_f64().unwrap());

    assert_eq!(printed(rig, &["plan", key, "--format", "csv"]).matches("Seq Scan on").count(), 2);
    assert!(printed(rig, &["plan", key]).contains("The figures are not final"));
}

fn check_tables(rig: &Rig, long_bytes: u64) {
    let output = rig.agent.cli(&["history", "tables", "--format", "csv"]);
    let text = rig::printed(&output).unwrap();
    let rows: Vec<Vec<_>> = text.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(rows[0][..7], ["read", "rows", "calls", "database", "table", "index", "read_by"]);
    assert_eq!(rows[1][2..6], ["2", "postgres", "public.long", ""], "{text}");
    rig::assert_near("the bytes of long", rows[1][0].parse().unwrap(), 1.2 * long_bytes as f64, 0.02, 0.0);
    rig::assert_near("the rows of long", rows[1][1].parse().unwrap(), 60_000.0, 0.01, 0.0);
    assert!(
        text.contains(",public.keyed,keyed_n,") && text.contains("only statements whose plans were read"),
        "{text}"
    );

    let by_application =
        json(rig, &["history", "tables", "PUBLIC.Long", "--by", "application", "--format", "json"]);
    let [table] = &by_application["tables"].as_array().unwrap()[..] else { panic!("{by_application}") };
    let readers: Vec<_> =
        table["readers"].as_array().unwrap().iter().map(|reader| &reader["values"][0]).collect();
    assert_eq!(readers, ["reports", ""]);
}

fn check_history(warehouse: Option<&Postgres>) {
    let server = Postgres::start(15, &["max_parallel_workers_per_gather = 0"]);
    let mut admin = server.connect();
    // These read tables too, so the agent starts after them.
    admin.run(&format!(
        "{TABLES} create table keyed as table long; create index keyed_n on keyed (n); analyze"
    ));
    let mut rig = Rig { agent: storing_in(LEAN.launch(&server, AT_ONCE), warehouse).start(), server };
    let is_at = |share: f64| move |plan: &QueryPlan| node(plan, "on long").progress() > share - 0.01;
    let join = "select max(s) from long join short on short.n = long.m where long.n < 20000 or NAP";
    let (key, last) = run_until(&rig, join, is_at(0.4));
    run_until(
        &rig,
        "set application_name = reports; select min(s) from long where n < 40000 or NAP",
        is_at(0.8),
    );
    let by_index =
        "set enable_bitmapscan = off; select min(s) from keyed where n <= 700 and (n < 500 or NAP)";
    let (_, indexed) = run_until(&rig, by_index, |plan| {
        // The planner has looked at a few entries too.
        plan.tables.len() == 2 && plan.tables.iter().all(|read| (500..510).contains(&read.rows))
    });
    assert!(indexed.tables.iter().any(|read| read.table == "keyed" && read.index == "keyed_n"));
    wait_for(&rig.agent, "select min(s) from", 2);

    rig.agent = rig.agent.stop(Signal::SIGTERM).start();
    let stored = rig.agent.plan(key);
    assert_eq!(
        (&stored.nodes, &stored.tables, stored.read_time),
        (&last.nodes, &last.tables, last.read_time)
    );
    assert!(stored.is_last_reading && stored.progress.is_none());
    check_formats(&rig, &units::key(Some(key)));
    check_tables(&rig, admin.value("select pg_relation_size('long')"));
}

/// Statements wait for a lock early in their scan, and then end before they can be read again.
fn check_last_reads(rig: &Rig) {
    let mut holder = rig.server.connect();
    holder.run(
        "create function pass() returns bool language plpgsql as \
         'begin perform pg_advisory_xact_lock_shared(1); return true; end'",
    );
    for (limit, rows) in [("all", 50_000.0), ("30000", 30_000.0)] {
        let mut client = rig.server.connect();
        // The blocks of the catalog that it takes to load a function cannot be told from the table's.
        client.run("select pass() from long limit 1");
        holder.run("select pg_advisory_lock(1)");
        client.start(&format!(
            "select count(*) from (select from long where n <> 10000 or pass() limit {limit}) s"
        ));
        let key = with_plan(rig, &client, "Aggregate").key();
        let blocked = rig.plan_when(key, "its wait", |plan| {
            plan.progress.as_ref().is_some_and(|progress| progress.stage.ends_with("waiting for a lock"))
        });
        assert_eq!(blocked.progress.unwrap().remaining_seconds, None);
        rig.plan_when(key, "its place", |plan| node(plan, "on long").progress() > 0.19);
        holder.run("select pg_advisory_unlock(1)");
        client.receive();
        let last = rig.plan_when(key, "its end", |plan| plan.is_last_reading);
        rig::assert_near("the rows that were read", last.tables[0].rows as f64, rows, 0.0, 4000.0);
    }
}

#[test]
fn what_a_scan_reads_after_its_last_reading_counts() {
    let _turn = together();
    let rig = LEAN.start_with(&["max_parallel_workers_per_gather = 0"], AT_ONCE);
    rig.server.connect().run(&format!("{TABLES} analyze"));
    check_last_reads(&rig);
}

#[test]
fn a_file_keeps_the_last_reading_and_knows_the_tables() {
    let _turn = together();
    check_history(None);
}

#[test]
fn a_warehouse_keeps_the_last_reading_and_knows_the_tables() {
    let _turn = together();
    check_history(Some(&Postgres::start(15, &[])));
}

#[test]
fn a_statement_with_no_plan_says_why() {
    let _turn = together();
    let mut rig = LEAN.start_with(&[], "--plan-after 500ms --min-precise-duration 50ms");
    let says = |rig: &Rig, key: QueryKey, words: &str| {
        eventually(words, || printed(rig, &["plan", &units::key(Some(key))]).contains(words).then_some(()));
    };
    let mut holder = rig.server.connect();
    holder.run("create table t (n int); create function nap() returns void language plpgsql as 'begin perform pg_sleep(600); end'");
    holder.run("select pg_sleep(0.1)");
    says(
        &rig,
        rig.session_when(&holder, "its end", |it| {
            it.text().ends_with("(0.1)") && it.info().end_time.is_some()
        })
        .key(),
        "(--plan-after)",
    );

    holder.run("begin; lock t");
    let [blocked, caller] = ["select * from t", "select nap()"].map(|sql| begin(&rig, sql));
    let key = rig.running(&blocked).key();
    says(&rig, key, "It waits for a lock");
    let refusal = rig.agent.cli(&["plan", &units::key(Some(key)), "--format", "explain-json"]);
    assert!(
        refusal.status.code() == Some(4)
            && rig::printed(&refusal).unwrap_err().contains("It waits for a lock")
    );
    says(&rig, rig.running(&caller).key(), "It is running the step");

    for (setup, arguments, words) in [
        (LEAN, "--plan-after off", "--plan-after is off"),
        (Setup { level: Level::Procfs, ..LEAN }, "", "only with eBPF"),
    ] {
        rig.agent = setup.launch(&rig.server, arguments).start();
        says(&rig, rig.running(&caller).key(), words);
    }
}
