//! Nodes' progress, time and findings over segments, with each optimizer.

use nix::sys::signal::Signal;
use yagpcc_proto::ext::v1::FindingKind;
use yagpcc_tests::{Postgres, greenplum::by_version};

use super::{cluster_tests, hosts::spread, watch};
use crate::{
    history::wait_for,
    investigating::{
        damaged_plans::{check_process, start_sleepers},
        findings::{self, CASES, Case, GROWTH, SPILLS, check_cases, check_spills, suggested_settings},
        node_times::{PLACES, check_places},
        plan_history::run_until,
        progress::{self, STOPS, Stop, after, at, check_copy, check_stops, node},
    },
    rig::{Described, Level, Rig, assert_near},
};

cluster_tests! {
    together [
        gporcas_nodes_show_how_far_they_are,
        the_planners_nodes_show_how_far_they_are,
        gporcas_faults_are_found,
        the_planners_faults_are_found,
        time_goes_to_the_node_that_takes_it,
        damaged_executors_give_bounded_plans_or_none,
        hosts_send_their_nodes_and_history_keeps_them,
    ]
    at_lean: Lean,
}

const STORAGES: &str = "
    create table rows with (appendonly = true) as select * from long distributed by (n);
    create table columns with (appendonly = true, orientation = column) as select * from long distributed by (n);
    create table parts (like long) distributed by (n) partition by range (n) (start (1) end (50001) every (12500));
    insert into parts select * from long;
    create table two_files (like long) with (appendonly = true, orientation = column) distributed by (n);
    analyze";

const GREENPLUM_STOPS: [Stop; 7] = [
    at("select max(s) from rows where n < 15000 or NAP", "Scan on rows", 0.3),
    at("select max(s) from columns where n < 40000 or NAP", "Scan on columns", 0.8),
    at(
        "select max(s) from two_files where n % 25000 <> 12500 and n % 25000 <> 12501 and n % 25000 <> 12502 and n % 25000 <> 12503 or NAP",
        "Scan on two_files",
        0.25,
    ),
    at("select max(s) from parts where n % 12500 < 6250 or NAP", "Gather Motion", 0.125),
    after(
        "select max(s) from long join short on short.n = long.m where long.n < 45000 or NAP",
        "Broadcast Motion",
        2000,
    )
    .saying("moved"),
    after(
        "select max(s) from long join short on short.n = long.m where long.n < 45000 or NAP",
        "Seq Scan on short",
        1000,
    ),
    at("set statement_mem = '1000kB'; select * from long where n < 40000 or NAP order by m", "Sort", 0.4)
        .saying("spilled"),
];

fn start(level: Level, optimizer: &str, tables: &str) -> Rig {
    let server =
        Postgres::start_greenplum(&[&format!("optimizer = {optimizer}"), "gp_autostats_mode = none"]);
    server.connect().run(&format!("set optimizer = off; {tables}"));
    watch(level, server, "--plan-after 0s")
}

/// The server counts a hash table's rows anew for each batch. A few rows of every batch sleep a little.
fn check_later_batches(rig: &Rig) {
    let sql = "set statement_mem = '1000kB'; select count(case when x.n < 120 then pg_sleep(0.15) is null end), \
        max(x.s || y.s) from long x join long y on y.n + 0 = x.n + 0";
    let (_, plan) = run_until(rig, sql, |plan| {
        let segments = &node(plan, "Hash Join").segments;
        segments.len() == 2 && segments.iter().all(|segment| segment.progress.is_some())
    });
    assert_eq!(node(&plan, "Redistribute Motion").total_rows, Some(50_000));
    assert!(plan.findings.iter().all(|finding| finding.kind() == FindingKind::Spill), "{:?}", plan.findings);
}

fn check_progress(level: Level, optimizer: &str) {
    let rig = start(level, optimizer, &format!("{} {STORAGES}", progress::TABLES));
    // Transactions that write at the same time write to different files. ANALYZE of those crashes Greenplum 7.0.
    let mut writers = [(); 2].map(|()| rig.server.connect());
    for (writer, half) in writers.iter_mut().zip(["n <= 25000", "n > 25000"]) {
        writer.run(&format!("begin; insert into two_files select * from long where {half}"));
    }
    for writer in &mut writers {
        writer.run("commit");
    }
    check_later_batches(&rig);
    let stopped = check_stops(&rig, STOPS.iter().chain(&GREENPLUM_STOPS));
    check_copy(&rig);

    // Both are of one segment.
    let plan = rig.agent.plan(stopped[1].1);
    assert_eq!(node(&plan, "Seq Scan").actual_rows, Some(10_000.0));
    let uneven =
        [at("select count(*) from long where n < 10000 + 20000 * gp_segment_id or NAP", "Seq Scan", 0.4)];
    let (_client, key) = check_stops(&rig, &uneven).remove(0);
    let plan = rig.agent.plan(key);
    for (segment, truth) in node(&plan, "Seq Scan").segments.iter().zip([0.2, 0.6]) {
        assert_near("a segment's progress", segment.progress(), truth, 0.0, 0.03);
    }
    assert_eq!(node(&plan, "Seq Scan").segments.len(), 2);
}

fn gporcas_nodes_show_how_far_they_are(level: Level) {
    check_progress(level, "on");
}

fn the_planners_nodes_show_how_far_they_are(level: Level) {
    check_progress(level, "off");
}

const MORE_TABLES: &str = "
    create table days (like long) distributed by (n)
        partition by range (day) (start (date '2026-01-01') end (date '2026-05-01') every (interval '1 month'));
    insert into days select * from long;
    create table lopsided as select n, (n % 20 = 0)::int * n as k, s from long distributed by (k);
    create table nullable as select n, nullif((n % 20 = 0)::int * n, 0) as k, s from long distributed by (n);
    create table taken_for_small (n int, m int, s text) distributed by (m);
    insert into taken_for_small values (0, 0, 'x');";

const GREENPLUM_CASES: [Case; 6] = [
    Case("select END(n) from lopsided", Some((FindingKind::Skew, "distributed by (k)"))),
    Case("select END(n) from long", None),
    Case(
        "select max(digest), END(n) from (select n, max(md5(repeat(s, 60))) over (partition by k order by n) as digest from nullable) windowed",
        Some((FindingKind::Skew, "redistributed by")),
    ),
    Case(
        "select max(digest), END(n) from (select n, max(md5(s)) over (partition by s order by n) as digest from nullable) windowed",
        None,
    ),
    Case(
        "select max(t.s), END(long.n) from long join taken_for_small t on t.n = long.m",
        Some((FindingKind::LargeBroadcast, "ANALYZE taken_for_small")),
    ),
    Case("select max(short.m), END(long.n) from long join short on short.n = long.m", None),
];

fn check_faults(level: Level, optimizer: &str) -> Rig {
    let growth = "insert into taken_for_small select n, n, repeat(s, 6) from long";
    let rig =
        start(level, optimizer, &format!("{} {MORE_TABLES} analyze; {GROWTH}; {growth}", findings::TABLES));
    check_cases(&rig, CASES.iter().chain(&GREENPLUM_CASES));
    check_spills(&rig, by_version("set statement_mem = '2MB'", "set statement_mem = '2000kB'"), &SPILLS);
    rig
}

/// A sort of several GiB needs more than the server grants while `max_statement_mem` has its default.
fn check_large_spill(rig: &Rig) {
    let sql = "set statement_mem = '8MB'; select repeat(s, 2000) from long where n < 4000 or NAP order by 1";
    let (_, plan) = run_until(rig, sql, |plan| node(plan, "Seq Scan").progress() > 0.03);
    let spill = plan.findings.iter().find(|finding| finding.kind() == FindingKind::Spill).unwrap();
    let mut client = rig.server.connect();
    client.run(suggested_settings(spill));
    let granted: f64 =
        client.value("select setting::int * 1024.0 from pg_settings where name = 'statement_mem'");
    let of_segment = 60_000.0 * 64_000.0;
    assert!((of_segment..5.0 * of_segment).contains(&granted), "{spill:?}");
}

fn gporcas_faults_are_found(level: Level) {
    let fallback = Some((FindingKind::OptimizerFallback, "optimizer_trace_fallback"));
    check_cases(
        &check_faults(level, "on"),
        &[Case("select END(n) from long, pg_am where amname = 'btree'", fallback)],
    );
}

fn the_planners_faults_are_found(level: Level) {
    let rig = check_faults(level, "off");
    check_cases(&rig, &[Case("select END(n) from long, pg_am where amname = 'btree'", None)]);
    check_large_spill(&rig);
}

fn time_goes_to_the_node_that_takes_it(level: Level) {
    for optimizer in ["on", "off"] {
        check_places(&start(level, optimizer, &format!("{} analyze", progress::TABLES)), &PLACES);
    }
}

fn damaged_executors_give_bounded_plans_or_none(level: Level) {
    let rig = start(level, "on", "");
    let mut sleepers = start_sleepers(&rig.server);
    rig.server.connect().run(STORAGES);
    sleepers.extend(GREENPLUM_STOPS[..2].iter().map(|stop| progress::begin(&rig, stop.sql)));
    for client in &sleepers {
        rig.plan_when(rig.running(client).key(), "its sleep", |plan| {
            plan.nodes.iter().any(|node| node.waits.is_some_and(|waits| waits.other_seconds > 0.0))
        });
        check_process(&rig.server, client.pid);
    }
    let segment = &rig.server.segments[0];
    for client in [&sleepers[1], &sleepers[5], &sleepers[6]] {
        let is_at_work = |(_, title): &(i32, String)| {
            title.contains(&format!(" con{} ", client.session)) && !title.contains("idle")
        };
        check_process(segment, segment.children().iter().find(|child| is_at_work(child)).unwrap().0);
    }
}

fn hosts_send_their_nodes_and_history_keeps_them(level: Level) {
    let mut cluster = spread(level, |launch, _| launch);
    let sql = "select max(s) from big join small on small.m = big.m where big.n < 100000 or NAP";
    let (key, last) =
        run_until(&cluster.rig, sql, |plan| (node(plan, "on big").progress() - 0.5).abs() < 0.03);
    assert_near("the progress when it was cancelled", node(&last, "on big").progress(), 0.5, 0.0, 0.03);
    // The small table's slice is over long before --plan-after.
    assert_eq!(last.tables.iter().map(|read| &*read.table).collect::<Vec<_>>(), ["big", "small"]);
    assert_eq!((last.tables[1].rows, node(&last, "on big").segments.len()), (100, 2));

    wait_for(&cluster.rig.agent, "from big join small", 1);
    cluster.rig.agent = cluster.rig.agent.stop(Signal::SIGTERM).start();
    let stored = cluster.rig.agent.plan(key);
    assert_eq!(
        (&node(&stored, "on big").segments, &stored.tables),
        (&node(&last, "on big").segments, &last.tables)
    );
}
