//! Plans that were read from a backend's memory, against EXPLAIN's.

use yagpcc_proto::{QueryStat, QueryStatus};
use yagpcc_tests::{Client, eventually, greenplum};

use crate::rig::{Described, Figures, Rig, Setup, printed, tests_for};

tests_for! {
    together [plans_are_explains, nested_statements_have_plans, instrumented_nodes_show_their_rows]
    detail: 15 Detail, lean: 15 Lean, detail_12: 12 Detail, lean_18: 18 Lean,
}

tests_for! {
    together [only_slow_statements_are_read, a_backend_that_churns_shows_no_false_plan]
    at_lean: 15 Lean,
}

pub const AT_ONCE: &str = "--min-precise-duration 0s --plan-after 0s";

/// As a condition it keeps a statement in its executor.
pub const NAP: &str = "pg_sleep(600) is not null";

pub const TABLES: &str = "\
    create table a as select n, n % 100 as m, md5(n::text) as s from generate_series(1, 20000) n; \
    create table b as select n, n % 7 as m from generate_series(1, 500) n; \
    create table \"Odd name\" as select 1 as n; \
    create table changed as select * from b; create table emptied as select * from b; create table filled (n int); \
    create schema shop; create function shop.twice(int8) returns int8 language plpgsql as 'begin return 2 * $1; end'; \
    create table shop.kinds (big int8, name text, code varchar(8), day date, at timestamp, price numeric(9, 2), ratio float8, ok bool); \
    insert into shop.kinds select n, null, 'a', '2026-01-02', '2026-01-02', 0, 9, false from b; \
    create index a_n on a (n); create index a_m on a (m);";

const PARTITIONS: &str = "\
    create table p (n int, m int) partition by range (m); \
    create table low partition of p for values from (0) to (50); \
    create table high partition of p for values from (50) to (100);";

/// Each may have settings before it.
const STATEMENTS: [&str; 33] = [
    "select * from a where NAP",
    "select * from \"Odd name\" where NAP",
    "set enable_seqscan = off; select * from a where n = 7 and NAP",
    "set enable_sort = off; select n from a where NAP order by n desc limit 3",
    "set enable_seqscan = off; select * from a where (n < 30 or m = 5) and NAP",
    "select m, count(*) from a where NAP group by m order by 2",
    "set enable_hashagg = off; select distinct s from a where NAP",
    "select count(*) from a join b using (m) where a.n > 0 and NAP",
    "set enable_hashjoin = off; set enable_mergejoin = on; select * from a full join b using (n) where NAP",
    "select * from b left join a on a.n < b.m where NAP",
    "select * from b where not exists (select from a where a.n = b.n + 30000) and NAP",
    "select * from a where m in (select n from b) and NAP",
    "select * from a where n + 1000 not in (select n from b) and NAP",
    "select * from a where n > (select max(n) from b) and NAP",
    "select n, (select max(a.n) from a where a.m = b.m) from b where NAP",
    "with c as (select * from b where NAP) select * from c x join c y on x.n = y.m",
    "with recursive r (n) as (select 1 union all select n + 1 from r where n < 9 and NAP) select * from r",
    "select n, rank() over (partition by m order by n) from b where NAP",
    "select n from a where NAP except select n from b",
    "select n from a where NAP union all select g from generate_series(1, 9) g union all values (1), (2)",
    "select m, s, count(*) from a where NAP group by rollup (m, s)",
    "select count(*) from p where NAP",
    "select * from p join b using (n) where p.m < 50 and NAP",
    "insert into filled select n from b where NAP",
    "update changed set m = a.m from a where a.n = changed.m and NAP",
    "delete from emptied where NAP",
    "select * from shop.kinds where (day between '2026-01-01' and '2026-02-28' or price > -12.50 or big <> 5000000000) and NAP",
    "select * from shop.kinds k where (name like 'it''s%' or code in ('a', 'b c') or big = any ('{1,2}') or name is null) and NAP",
    "select * from shop.kinds where (at < '2026-03-01 10:20:30.5' or at + interval '1 day 2 hours' > '2027-01-01' or not ok) and NAP",
    "select * from shop.kinds where case when ok then coalesce(price, 0) else greatest(big, 2)::numeric end >= ratio * 0.25 or NAP",
    "select * from shop.kinds where (shop.twice(big) is distinct from nullif(length(name), 3) or ok is not true) and NAP",
    "select lower(name), sum(price) from shop.kinds where NAP group by 1 having count(distinct code) > 1 order by 2 desc, 1 nulls first",
    "select * from shop.kinds x left join shop.kinds y on x.code = y.name and x.day::text < substr(y.name, 2) where NAP",
];

pub const PARALLEL: &str =
    "set parallel_setup_cost = 0; set parallel_tuple_cost = 0; set min_parallel_table_scan_size = 0;";

const POSTGRES_STATEMENTS: [&str; 6] = [
    "PARALLEL select m, count(*) from a where NAP group by m",
    "PARALLEL select count(*) from a x join a y using (s) where x.n > 0 and pg_sleep(600 + x.n) is not null",
    "PARALLEL select * from p where NAP order by n",
    "select generate_series(1, n) from b where NAP",
    "select * from a where NAP for update",
    "create table made as select * from b where NAP",
];

/// How the lines of EXPLAIN begin that are not read from a running plan.
const NOT_READ: [&str; 8] = [
    "Optimizer:",
    "Disabled:",
    "Cache Mode:",
    "Window:",
    "Number of partitions to scan:",
    "Partition Selectors:",
    "Partitions selected:",
    "Update on parts_",
];

/// What Greenplum 6's EXPLAIN writes in another way: it has no order of a sort, and more schemas and quotes.
const ON_GREENPLUM_6: [(&str, &str); 6] = [
    (" DESC", ""),
    (" NULLS FIRST", ""),
    ("pg_catalog.", ""),
    ("\"rollup\"", "rollup"),
    ("\"group_id\"", "group_id"),
    ("PartSelected", "..."),
];

/// A plan without the lines that only EXPLAIN has.
pub fn tree<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    let mut text = String::new();
    let mut is_selector = false;
    for line in lines.filter(|line| !NOT_READ.iter().any(|start| line.trim().starts_with(start))) {
        if !(is_selector && line.contains("Filter: ")) {
            // It indents the grouping sets that follow a sort.
            text.extend([if line.contains("Group Key: ") { line.trim() } else { line }, "\n"]);
        }
        is_selector = line.contains("Partition Selector");
    }
    let is_greenplum_6 = text.contains(" Motion ") && greenplum::version() == greenplum::Version::Six;
    let changes = ON_GREENPLUM_6.iter().filter(|_| is_greenplum_6);
    changes.fold(text, |text, (theirs, ours)| text.replace(theirs, ours))
}

pub fn explained(client: &mut Client, sql: &str) -> String {
    // Only with VERBOSE does it name schemas.
    tree(client.run(&format!("explain {sql}")).rows.iter().map(|row| &*row[0]))
        .replace(" on kinds", " on shop.kinds")
        .replace("(RowIdExpr)", "(...)")
}

#[track_caller]
pub fn with_plan(rig: &Rig, client: &Client, wanted: &str) -> QueryStat {
    eventually(&format!("a plan with `{wanted}`"), || {
        Some(rig.running(client)).filter(|it| it.info().plan_text.contains(wanted))
    })
}

pub fn compare_with_explain(rig: &Rig, more: &[&str]) {
    let all: Vec<_> = STATEMENTS
        .iter()
        .chain(more)
        .map(|sql| sql.replace("NAP", NAP).replace("PARALLEL", PARALLEL))
        .collect();
    let mut clients = Vec::new();
    for both in &all {
        let (mut client, (settings, sql)) =
            (rig.server.connect(), both.rsplit_once("; ").unwrap_or(("", both)));
        client.run(settings);
        clients.push((explained(&mut client, sql), sql, client));
    }
    for (_, sql, client) in &mut clients {
        client.start(sql);
    }
    let mut differences = Vec::new();
    for (theirs, sql, client) in &clients {
        let stat = with_plan(rig, client, "(cost=");
        let (ours, template) = (tree(stat.info().plan_text.lines()), &stat.info().template_plan_text);
        if ours != *theirs {
            differences.push(format!("{sql}\nwe say:\n{ours}EXPLAIN says:\n{theirs}"));
        }
        assert!(
            stat.info().plan_id != 0 && !template.contains("cost=") && !template.contains("pg_sleep"),
            "{template}"
        );
        assert!(stat.info().analyze_text.is_empty() && stat.lacks("nloops"));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

fn start(setup: Setup, settings: &[&str]) -> Rig {
    let rig = setup.start_with(settings, AT_ONCE);
    rig.server.connect().run(&format!("{TABLES} {PARTITIONS} insert into p select n, m from a; analyze"));
    rig
}

fn plans_are_explains(setup: Setup) {
    compare_with_explain(&start(setup, &[]), &POSTGRES_STATEMENTS);
}

pub fn check_nested(rig: &Rig, is_detail: bool) {
    let [mut caller, mut preparer, mut reader, mut copier] = [(); 4].map(|()| rig.server.connect());
    let inner = format!("select count(*) from b where {NAP}");
    let expected = explained(&mut caller, &inner);
    caller.run(&format!("create function slow() returns int8 language plpgsql as $$ declare c int8; begin {inner} into c; return c; end $$"));
    caller.start("select slow()");
    preparer.run(&format!("prepare later as {inner}"));
    preparer.start("execute later");
    // The cursor's executor stays in memory, and is not the statement's.
    reader.run("begin; declare idle cursor for select * from filled");
    reader.start(&inner);
    copier.start(&format!("copy ({inner}) to stdout"));

    let whole = with_plan(rig, &caller, "Nested: select count(*) from b");
    let (own, nested) = whole.info().plan_text.split_once("Nested:").unwrap();
    assert_eq!((own.lines().count(), &*whole.info().template_plan_text), (1, "Result\n"));
    assert_eq!(tree(nested.lines().skip(1).map(|line| &line[2..])), expected);
    for client in [&preparer, &reader] {
        assert_eq!(tree(with_plan(rig, client, "Aggregate").info().plan_text.lines()), expected);
    }
    with_plan(rig, &copier, "Seq Scan on b");
    if is_detail {
        let key = rig.agent.session(caller.session).unwrap().running_queries_stack[1].query_key.unwrap();
        let stat = rig.stat_when(key, "its own plan", |it| it.info().plan_id != 0);
        assert_eq!(
            (tree(stat.info().plan_text.lines()), stat.info().plan_id),
            (expected, rig.running(&reader).info().plan_id)
        );
    }

    rig.server.connect().run(&format!("select pg_cancel_backend({})", caller.pid));
    let ended = rig.stat_when(whole.key(), "its end", |it| it.query_status() == QueryStatus::Canceled);
    assert_eq!(ended.info().plan_text, whole.info().plan_text);
    let key = yagpcc_present::units::key(whole.query_key);
    assert!(printed(&rig.agent.cli(&["query", &key])).unwrap().contains(&whole.info().plan_text));
}

fn nested_statements_have_plans(setup: Setup) {
    check_nested(&start(setup, &[]), setup.is_detail());
}

#[track_caller]
pub fn with_counts(rig: &Rig, client: &Client, node: &str, counts: &str) -> QueryStat {
    let has_them = |line: &str| line.contains(node) && line.contains(counts);
    eventually(&format!("`{node}` to have `{counts}`"), || {
        Some(rig.running(client)).filter(|it| it.info().analyze_text.lines().any(has_them))
    })
}

fn instrumented_nodes_show_their_rows(setup: Setup) {
    let rig = start(setup, &[]);
    let [mut analyzer, mut logged, mut parallel] = [(); 3].map(|()| rig.server.connect());
    let stalls = format!("from b where n <= 123 or {NAP}");
    analyzer.start(&format!("explain analyze select count(*) {stalls}"));
    logged
        .run("load 'auto_explain'; set auto_explain.log_min_duration = 0; set auto_explain.log_analyze = on");
    logged.start(&format!("select n {stalls}"));
    parallel.run(&format!("{PARALLEL} set parallel_leader_participation = off"));
    parallel.start(&format!("explain analyze select count(*) from a where n <= 5000 or {NAP}"));

    assert!(
        with_counts(&rig, &analyzer, "Seq Scan on b", "(so far rows=123 loops=1)")
            .info()
            .analyze_text
            .lines()
            .next()
            .unwrap()
            .ends_with("(no rows yet)")
    );
    let stat = with_counts(&rig, &logged, "Seq Scan on b", "rows=123 loops=1");
    let root = stat.executor();
    assert_eq!((root.ntuples, root.tuplecount, root.nloops), (123, 123, 0));
    assert!(root.firsttuple > 0.0 && root.firsttuple < root.total && !stat.lacks("tuplecount"), "{root:?}");
    // The workers have 5,000 rows together, and the text has their mean.
    let key = with_counts(&rig, &parallel, "Parallel Seq Scan on a", "(so far rows=").key();
    rig.plan_when(key, "all its rows", |plan| plan.nodes.last().unwrap().total_rows == Some(5000));
}

fn only_slow_statements_are_read(setup: Setup) {
    let rig = setup.start_with(&[], "--min-precise-duration 0s --plan-after 2s");
    let (never, mut client) = (setup.launch(&rig.server, "--plan-after OFF").start(), rig.server.connect());
    client.run("select pg_sleep(0.7)");
    assert_eq!(rig.last(&mut client).info().plan_text, "");
    client.start("select pg_sleep(600)");
    assert!(with_plan(&rig, &client, "Result").executor().total >= 2.0);
    let seen = eventually("it to be as old there", || {
        never
            .session(client.pid)
            .filter(|it| it.query_metrics.is_some_and(|_| it.query_metrics.executor().total > 2.5))
    });
    assert_eq!((&*seen.info().plan_text, seen.info().plan_id), ("", 0));
}

/// Its executors come and go in the same memory, many times during each reading.
fn a_backend_that_churns_shows_no_false_plan(setup: Setup) {
    let rig = start(setup, &[]);
    let mut client = rig.server.connect();
    let inner = [
        "select count(*) from b",
        "select max(n) from changed group by m order by 1",
        "select sum(n) from a where m <> 3",
    ];
    let known = inner.map(|sql| (sql, explained(&mut client, sql)));
    client.start(&format!("do $$ begin loop execute '{}'; end loop; end $$", inner.join("'; execute '")));
    let stat = with_plan(&rig, &client, "Nested:");
    let stat = rig
        .stat_when(stat.key(), "a few more readings", |it| it.executor().total > stat.executor().total + 4.0);
    for found in stat.info().plan_text.split("Nested: ").skip(1) {
        let (sql, plan) = found.split_once('\n').unwrap();
        assert!(known.contains(&(sql, tree(plan.lines().map(|line| &line[2..])))), "{found}");
    }
}
