//! Each node's position and rows, in statements that sleep at a known row.

use yagpcc_proto::{
    QueryKey,
    ext::v1::{PlanNode, QueryPlan},
};
use yagpcc_tests::{Client, message};

use super::plans::{AT_ONCE, NAP, PARALLEL};
use crate::{
    command_line::printed,
    rig::{Described, Rig, Setup, assert_near, tests_for},
};

tests_for! {
    together [nodes_show_how_far_they_are]
    lean: 15 Lean, detail_12: 12 Detail, lean_18: 18 Lean,
}

/// Each of the first two has its rows in the order of `n`.
pub const TABLES: &str = "\
    create table long as select n, n % 1000 as m, repeat('x', 60) as s from generate_series(1, 50000) n; \
    create table short as select n, n % 7 as m from generate_series(0, 999) n; \
    create table written (n int, m int, s text); create table doomed as select * from short;";

/// A statement that stops somewhere, and what one of its nodes must then show.
pub struct Stop {
    pub sql: &'static str,
    /// A part of the node's title. Of several, the last is meant.
    pub node: &'static str,
    pub progress: Option<f64>,
    pub rows: Option<u64>,
    /// A part of the words for its state.
    pub state: &'static str,
}

pub const fn at(sql: &'static str, node: &'static str, progress: f64) -> Stop {
    Stop { sql, node, progress: Some(progress), rows: None, state: "" }
}

pub const fn after(sql: &'static str, node: &'static str, rows: u64) -> Stop {
    Stop { sql, node, progress: None, rows: Some(rows), state: "" }
}

impl Stop {
    pub const fn saying(self, state: &'static str) -> Self {
        Self { state, ..self }
    }

    fn is_shown_by(&self, plan: &QueryPlan) -> bool {
        let node = node(plan, self.node);
        self.progress.is_none_or(|truth| node.progress.is_some_and(|ours| (ours - truth).abs() <= 0.02))
            && self.rows.is_none_or(|rows| node.total_rows == Some(rows))
            && node.state.join(", ").contains(self.state)
    }
}

/// Those that PostgreSQL and Greenplum have in common.
pub const STOPS: [Stop; 5] = [
    at("select count(*) from long where n < 20000 or NAP", "Seq Scan on long", 0.4),
    after("select count(*) from long where n <= 20000 or NAP", "Seq Scan on long", 20000),
    at(
        "select max(s) from long join short on short.n = long.m where long.n < 35000 or NAP",
        "Hash Join",
        0.7,
    ),
    at("select * from long where n < 25000 or NAP order by m", "Sort", 0.25).saying("taking in rows"),
    after("insert into written select * from long where n <= 3000 or NAP", "Insert", 3000),
];

const POSTGRES_STOPS: [Stop; 13] = [
    after("select max(s) from long join short on short.n = long.m where long.n < 9 or NAP", "Hash", 1000).saying("in memory"),
    at("set work_mem = '256kB'; select max(x.s) from long x join long y using (n) where x.m < 500 or y.m < 0 or NAP", "Hash", 1.0)
        .saying(" batches"),
    at("set work_mem = '256kB'; select * from long where n < 40000 or NAP order by m", "Sort", 0.4).saying("writing sorted runs"),
    at("set work_mem = '64MB'; select max(s) from (select * from long order by m offset 0) s where m < 500 or NAP", "Sort", 0.75)
        .saying("returning rows"),
    after("select m, count(*) from long where n <= 300 or NAP group by m", "HashAggregate", 300),
    after("select n from long where n <= 40 or NAP limit 100", "Limit", 40),
    // Its position is that of the blocks that are handed out, which PostgreSQL 17 and later read ahead.
    at("set effective_io_concurrency = 0; select set_config(name, '1', false) from pg_settings where name = 'io_combine_limit'; \
        PARALLEL select count(*) from long where n < 30000 or NAP", "Parallel Seq Scan", 0.6),
    at("select count(*) from parts where n < 31250 or NAP", "Append", 0.625).saying("2 of 4 inputs done"),
    at("select count(*) from slices where n < 37500 or NAP", "Append", 0.75).saying(" of 50 inputs done"),
    at("set enable_indexscan = off; select max(s) from keyed where n < 10000 and (n < 5000 or NAP)", "Bitmap Heap Scan", 0.5),
    after("set enable_hashjoin = off; set enable_mergejoin = off; select * from short join keyed using (n) where short.n + keyed.m < 800 or NAP", "Nested Loop", 399),
    after("delete from doomed where n < 600 or NAP", "Delete", 600),
    at("with c as (select n from long where n < 15000 or NAP) select max(n) from c", "Aggregate", 0.3),
];

#[track_caller]
pub fn node<'a>(plan: &'a QueryPlan, title: &str) -> &'a PlanNode {
    let found = plan.nodes.iter().rfind(|node| node.title.contains(title));
    found.unwrap_or_else(|| panic!("no node is a {title}"))
}

/// Starts a statement, which may have settings before it, in a session of its own.
pub fn begin(rig: &Rig, both: &str) -> Client {
    let both = both.replace("NAP", NAP).replace("PARALLEL", PARALLEL);
    let (settings, sql) = both.rsplit_once("; ").unwrap_or(("", &both));
    let mut client = rig.server.connect();
    client.run(settings);
    client.start(sql);
    client
}

/// Starts the statements, and waits for each to be shown where it has stopped.
pub fn check_stops<'a>(rig: &Rig, stops: impl IntoIterator<Item = &'a Stop>) -> Vec<(Client, QueryKey)> {
    let started: Vec<_> = stops.into_iter().map(|stop| (begin(rig, stop.sql), stop)).collect();
    let check = |(client, stop): (Client, &Stop)| {
        let key = rig.running(&client).key();
        rig.plan_when(key, &format!("the {} of `{}`", stop.node, stop.sql), |plan| stop.is_shown_by(plan));
        (client, key)
    };
    started.into_iter().map(check).collect()
}

fn partitioned(name: &str, partitions: u32) -> String {
    let rows = 50000 / partitions;
    let partition = |index| {
        format!(
            "create table {name}_{index} partition of {name} for values from ({}) to ({});",
            index * rows + 1,
            (index + 1) * rows + 1
        )
    };
    let all: String = (0..partitions).map(partition).collect();
    format!(
        "create table {name} (like long) partition by range (n); {all} insert into {name} select * from long;"
    )
}

/// A scan that joins another starts where that is, and wraps around.
fn check_synchronised_scan(rig: &Rig) {
    const SYNCHRONISED: [Stop; 2] = [
        at(
            "set synchronize_seqscans = on; select count(*) from long where n <> 35000 or NAP",
            "Seq Scan",
            0.7,
        ),
        at(
            "set synchronize_seqscans = on; select count(*) from long where n <> 10000 or NAP",
            "Seq Scan",
            0.51,
        ),
    ];
    let _first = check_stops(rig, &SYNCHRONISED[..1]);
    check_stops(rig, &SYNCHRONISED[1..]);
}

pub fn check_copy(rig: &Rig) {
    let mut client = rig.server.connect();
    client.start("copy written from stdin");
    // The data lacks its end. The server takes it in pieces, of which the last is not full.
    let mut data = message::copy_data("1\t2\tx\n".repeat(100_000).as_bytes());
    data.truncate(data.len() - 5);
    client.send(&data);
    rig.plan_when(rig.running(&client).key(), "the rows of the COPY", |plan| {
        plan.nodes[0].title == "Copy into written" && (85_000..=100_000).contains(&plan.nodes[0].total_rows())
    });
}

/// PostgreSQL 14 and later say how far a COPY is in its file.
fn check_copy_from_file(rig: &Rig) {
    let mut admin = rig.server.connect();
    admin.run(&format!("create table checked (like long, check (n < 30000 or {NAP}))"));
    let file = rig.server.data().join("long.txt").display().to_string();
    admin.run(&format!("copy long to '{file}'"));
    let client = begin(rig, &format!("copy checked from '{file}'"));
    rig.plan_when(rig.running(&client).key(), "its place in the file", |plan| {
        (0.59..0.62).contains(&plan.nodes[0].progress())
    });
}

/// The server's counts for a table also have a transaction's earlier statements. A repeated scan then says that its
/// counts begin at the first reading, and otherwise has them all.
fn check_repeated_scan(rig: &Rig) {
    let sql = "select count(*) from long x where (select max(m) from short y where y.n >= x.m) >= 0 and (n < 50 or NAP)";
    let [alone, later] = ["", "begin; select count(*) from short, generate_series(1, 2) n where (select max(m) from short y where y.n >= n.n + short.m) > 0; "]
        .map(|before| begin(rig, &format!("{before}{sql}")));
    let is_asleep =
        |plan: &QueryPlan| node(plan, "on long").waits.is_some_and(|waits| waits.other_seconds > 0.3);
    let [alone, later] =
        [&alone, &later].map(|client| rig.plan_when(rig.running(client).key(), "its sleep", is_asleep));
    let (alone, later) = (node(&alone, "on short"), node(&later, "on short"));
    assert!((49..=50).contains(&alone.loops) && !alone.are_counts_partial, "{alone:?}");
    assert!(later.loops == 0 || (later.loops <= 50 && later.are_counts_partial), "{later:?}");
}

/// A scan that sleeps a little at each thousandth row never goes back, and says how long it will take. When it then
/// stops, its time remaining grows, and it does not seem to get on.
fn check_moving_scan(rig: &Rig) {
    let sql = "select count(*) from long where m <> 0 or pg_sleep(case when n < 15000 then 0.1 else 600 end) is not null";
    let mut client = begin(rig, sql);
    let key = rig.running(&client).key();
    let furthest = std::cell::Cell::new(0.0);
    let plan = rig.plan_when(key, "it to stop", |plan| {
        let position = node(plan, "Seq Scan").progress();
        assert!(position >= furthest.replace(position), "it has gone back to {position}");
        position >= 0.29
    });
    let first = plan.progress.unwrap();
    assert!(first.remaining_seconds() > 0.0 && first.stage == "Seq Scan on long", "{first:?}");
    let later = rig.plan_when(key, "its time remaining to grow", |plan| {
        plan.progress.as_ref().unwrap().remaining_seconds() > first.remaining_seconds() + 3.0
    });
    assert_near("its progress", later.progress.unwrap().fraction(), 0.3, 0.0, 0.1);
    rig.server.connect().run(&format!("select pg_cancel_backend({})", client.pid));
    client.receive();
}

fn nodes_show_how_far_they_are(setup: Setup) {
    let settings = [
        "shared_buffers = 8MB",
        "work_mem = 16MB",
        "synchronize_seqscans = off",
        "max_parallel_workers_per_gather = 2",
    ];
    let rig = setup.start_with(&settings, AT_ONCE);
    let (parts, slices) = (partitioned("parts", 4), partitioned("slices", 50));
    rig.server.connect().run(&format!(
        "{TABLES} {parts} {slices} create table keyed as table long; create index on keyed (n); analyze"
    ));
    // It comes first, since each statement is read less often when there are many.
    check_moving_scan(&rig);
    check_repeated_scan(&rig);
    let stopped = check_stops(&rig, STOPS.iter().chain(&POSTGRES_STOPS));
    check_synchronised_scan(&rig);
    check_copy(&rig);
    if setup.major >= 14 {
        check_copy_from_file(&rig);
    }

    let (client, key) = &stopped[0];
    let listed = rig.agent.session(client.session).unwrap().progress.unwrap();
    assert_near("the statement's progress", listed.fraction(), 0.4, 0.0, 0.03);
    assert_eq!(rig.stat(*key).progress.unwrap().stage, "Seq Scan on long");
    let table = printed(&rig, &["queries"]);
    let key = yagpcc_present::units::key(Some(*key));
    let row = table.lines().find(|row| row.contains(&key)).unwrap();
    assert!(
        table.contains(" PROGRESS REMAINING QUERY") && (row.contains(" 39% ") || row.contains(" 40% ")),
        "{table}"
    );

    // A function's rows have no known end.
    let endless = begin(&rig, "select count(*) from (select generate_series(1, 9) g) s where g < 5 or NAP");
    let plan = rig.plan_when(rig.running(&endless).key(), "its stage", |plan| {
        plan.nodes.iter().any(|node| node.is_current)
    });
    assert_eq!(
        plan.progress.map(|progress| (progress.fraction, progress.remaining_seconds)),
        Some((None, None))
    );
}
