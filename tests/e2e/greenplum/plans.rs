//! Plans against EXPLAIN's, with both optimizers and over every kind of table.

use std::sync::LazyLock;

use regex::Regex;
use yagpcc_proto::{PlanGenerator, QueryStat};
use yagpcc_tests::{
    Client, Postgres,
    greenplum::{UTILITY_MODE, Version, by_version, version},
};

use super::{cluster_tests, watch};
use crate::{
    investigating::{
        partitions::check_folded,
        plans::{explained, tree, with_plan},
    },
    rig::{Described, Level, Rig},
};

cluster_tests! {
    together [
        gporcas_plans_are_explains,
        the_planners_plans_are_explains,
        gporcas_tpc_h_plans_are_explains,
        the_planners_tpc_h_plans_are_explains,
        many_partitions_are_folded,
    ]
    at_lean: Lean,
}

const TABLES: &str = "
    create table heap as select n, n % 100 as m, md5(n::text) as s from generate_series(1, 20000) n distributed by (n);
    create table few as select n, n % 7 as m from generate_series(1, 20) n distributed randomly;
    create table rows with (appendonly = true) as select * from heap distributed by (n);
    create table columns with (appendonly = true, orientation = column) as select * from heap distributed by (m);
    create table everywhere as select * from few distributed replicated;
    create table parts (n int, m int, s text) distributed by (n)
        partition by range (m) (start (0) end (100) every (25), default partition others);
    create table \"Column parts\" (n int, m int, s text) with (appendonly = true, orientation = column) distributed by (n)
        partition by range (m) (start (0) end (100) every (50));
    create table checked (n int not null, m int check (m >= 0)) distributed by (n);
    insert into parts select * from heap;
    insert into \"Column parts\" select * from heap;
    create index parts_n on parts (n);
    create index parts_s on parts using bitmap (s);
    create index column_parts_n on \"Column parts\" (n);
    create index rows_m on rows (m);
    create index heap_n on heap (n);
    create external web table outside (n int) execute 'echo 1' format 'text';
    create writable external web table sink (n int) execute 'cat > /dev/null' format 'text';
    analyze";

/// Each may have settings before it.
const STATEMENTS: [&str; 32] = [
    "select * from rows where s like 'a%'",
    "select m, count(*) from columns group by m order by 2 limit 5",
    "set enable_seqscan = off; select * from rows where m = 5",
    "select * from rows join columns using (n)",
    "select * from heap where n = 7",
    "select * from heap join everywhere using (m) order by heap.n",
    "select * from everywhere",
    "select count(distinct n), count(distinct m) from columns",
    "select m, s, count(*) from rows group by cube (m, s)",
    "select n, rank() over (partition by m order by n) from heap",
    "select * from parts",
    "select * from parts p where m < 30",
    "select count(*) from parts join few using (m)",
    "select * from \"Column parts\" c join few f on c.m = f.n where f.m = 1",
    "set enable_seqscan = off; select * from parts p where n = 7",
    "set enable_seqscan = off; select n from parts where n < 7",
    "set enable_seqscan = off; select * from parts where s = 'x'",
    "set enable_seqscan = off; select * from \"Column parts\" where n = 7",
    "set gp_cte_sharing = on; with c as (select * from heap) select count(*) from c x join c y on x.n = y.m",
    "select * from heap where m > (select avg(m) from few)",
    "select n, (select max(m) from few where few.n = heap.m) from heap",
    "select * from heap where n not in (select n from few)",
    "select n from heap except select m from rows union all select n from few",
    "select * from outside join heap using (n)",
    "insert into sink select n from heap",
    "insert into checked select m, n from heap",
    "insert into parts select * from heap",
    "update heap set n = n + 1 where m = 5",
    "update parts set s = few.m from few where few.n = parts.n",
    "update columns set m = n where n < (select count(*) from few)",
    "delete from rows using few where few.n = rows.m",
    "create table made as select * from heap distributed by (m)",
];

/// Greenplum 6's EXPLAIN finds this name in the catalog, and the plan has only that of one partition's index.
static ROOT_INDEX: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(Dynamic Bitmap Index Scan) on \S+  \(cost").unwrap());

/// Every statement stays in its executor, and no condition has to be added for that: a segment cannot open its tables.
fn lock_on_a_segment(cluster: &Postgres) -> Vec<Client> {
    let tables = "select string_agg(oid::regclass::text, ', ') from pg_class where relkind in ('r', 'p') \
        and relnamespace = (select oid from pg_namespace where nspname = 'public') and relname not in ('outside', 'sink')";
    let lock = |segment: &Postgres| {
        let mut holder = segment.connect_with(UTILITY_MODE).unwrap();
        let tables: String = holder.value(tables);
        holder.run(&format!("begin; lock {tables}"));
        holder
    };
    cluster.segments.iter().map(lock).collect()
}

/// Runs each statement until its plan has been read, and holds that to EXPLAIN's. Returns the statements as they ran.
fn compare(rig: &Rig, statements: &[&str]) -> Vec<QueryStat> {
    let mut prepared = Vec::new();
    for both in statements {
        let (settings, sql) = both.rsplit_once("; ").unwrap_or(("", both));
        let mut client = rig.server.connect();
        client.run(settings);
        let whole = client.run(&format!("explain {sql}")).rows.concat().join("\n");
        let is_gporcas = whole.contains("GPORCA");
        let mut theirs = explained(&mut client, sql);
        if version() == Version::Six {
            theirs = ROOT_INDEX.replace_all(&theirs, "$1  (cost").into_owned();
        }
        prepared.push((theirs, is_gporcas, sql, client));
    }
    let _holders = lock_on_a_segment(&rig.server);
    let mut admin = rig.server.connect();
    let mut differences = Vec::new();
    let mut ran = Vec::new();
    for (theirs, is_gporcas, sql, mut client) in prepared {
        eprintln!("Running {sql}");
        client.start(sql);
        let stat = with_plan(rig, &client, "(cost=");
        admin.run(&format!("select pg_cancel_backend({})", client.pid));
        client.receive();
        let mut ours = tree(stat.info().plan_text.lines());
        if theirs.contains("Foreign Scan on outside") && !theirs.contains("outside.n") {
            // Under GPORCA, Greenplum 7's EXPLAIN has no name for an external table.
            ours = ours.replace("outside.n", "n");
        }
        if ours != theirs {
            differences.push(format!("{sql}\nwe say:\n{ours}EXPLAIN says:\n{theirs}"));
        }
        let generator = if is_gporcas { PlanGenerator::Optimizer } else { PlanGenerator::Planner };
        assert_eq!(stat.info().generator(), generator, "{sql}");
        ran.push(stat);
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    ran
}

fn with_tables(level: Level, optimizer: &str, tables: &str) -> Rig {
    let server = Postgres::start_greenplum(&[&format!("optimizer = {optimizer}")]);
    server.connect().run(tables);
    watch(level, server, "--plan-after 0s")
}

/// Makes sure that the statements have led to the nodes that they are there for.
#[track_caller]
fn assert_covers(ran: &[QueryStat], titles: &[&str]) {
    let is_absent = |title: &&&str| !ran.iter().any(|stat| stat.info().plan_text.contains(**title));
    assert_eq!(titles.iter().filter(is_absent).collect::<Vec<_>>(), [&""; 0]);
}

fn gporcas_plans_are_explains(level: Level) {
    let ran = compare(&with_tables(level, "on", TABLES), &STATEMENTS);
    assert_covers(&ran, &["Dynamic Seq Scan on parts", "Dynamic Bitmap Index Scan", "Shared Scan", "Split"]);
    let on_six = ["Insert  (", "Update  (", "Delete  (", "Partition Selector for parts (dynamic scan id: 1)"];
    let on_seven =
        ["Insert on parts", "Update on heap", "Dynamic Index", "Partition Selector (selector id: $0)"];
    assert_covers(&ran, &by_version(on_six, on_seven));
}

fn the_planners_plans_are_explains(level: Level) {
    let ran = compare(&with_tables(level, "off", TABLES), &STATEMENTS);
    let external = by_version("External Scan on outside", "Foreign Scan on outside");
    assert_covers(
        &ran,
        &["Append", "Partition Selector", "Shared Scan", "Split", "InitPlan", "SubPlan", external],
    );
}

fn compare_tpc_h(level: Level, optimizer: &str) {
    let queries: Vec<_> = include_str!("plans/trade_queries.sql").trim().split_terminator(';').collect();
    let ran = compare(&with_tables(level, optimizer, include_str!("plans/trade.sql")), &queries);
    assert_eq!(ran.len(), 22);
}

fn gporcas_tpc_h_plans_are_explains(level: Level) {
    compare_tpc_h(level, "on");
}

fn the_planners_tpc_h_plans_are_explains(level: Level) {
    compare_tpc_h(level, "off");
}

fn many_partitions_are_folded(level: Level) {
    // Making a partition takes longer for each that there is. The same test on PostgreSQL has 10,000.
    const PARTITIONS: usize = 1500;
    let settings = ["optimizer = off", "max_locks_per_transaction = 1024", "statement_mem = 1000MB"];
    let server = Postgres::start_greenplum(&settings);
    server.connect().run(&format!(
        "set client_min_messages = warning; \
         create table wide (n int, m int) distributed by (n) partition by range (m) (start (0) end ({PARTITIONS}) every (1)); \
         insert into wide values (1, 0)"
    ));
    check_folded(&watch(level, server, "--plan-after 0s"), PARTITIONS);
}
