//! Each finding in a statement that provokes it, and no finding in one that comes near.

use yagpcc_proto::ext::v1::{Finding, FindingKind, PlanNode, QueryPlan};

use super::{plans::AT_ONCE, progress::begin};
use crate::{
    command_line::printed,
    rig::{Described, Rig, Setup, tests_for},
};

tests_for! {
    together [each_fault_is_found_and_a_healthy_plan_has_none]
    lean: 15 Lean, lean_12: 12 Lean, lean_18: 18 Lean,
}

pub const TABLES: &str = "\
    create table long as select n, n % 1000 as m, date '2026-01-01' + n / 1000 as day, md5(n::text) as s from generate_series(0, 119999) n; \
    create table short as select n, n % 7 as m from generate_series(0, 1999) n; \
    create table grown as select * from long where n < 100; create table fresh as select * from long where n < 100; \
    insert into fresh select * from long;";

/// Makes the statistics of `grown` wrong. The planner goes by a table's size, but not for the values in it.
pub const GROWTH: &str = "insert into grown select * from long";

/// A statement that sleeps near its end, with the finding that it must get and a part of its words.
pub struct Case(pub &'static str, pub Option<(FindingKind, &'static str)>);

/// In a statement, `END(n)` is an aggregate that sleeps when `n` nears the end of `long`.
pub const CASES: [Case; 8] = [
    Case(
        "select count(*), END(n) from grown where m > 500",
        Some((FindingKind::WrongEstimate, "ANALYZE grown")),
    ),
    Case("select count(*), END(n) from fresh where m > 500", None),
    Case("select count(*), END(n) from long where m = 7", Some((FindingKind::WastefulScan, "(m = 7)"))),
    Case("select count(*), END(n) from long where m < 50", None),
    Case(
        "select END(100 * x.n) from short x join short y on x.n < y.n + 9",
        Some((FindingKind::NestedLoop, "Join on an equality")),
    ),
    Case("select END(100 * x.n) from short x join (select n from short limit 5) y on x.n > y.n", None),
    Case(
        "select END(n) from days where extract(doy from day) > 100",
        Some((FindingKind::PartitionsNotPruned, "partition key day")),
    ),
    Case("select END(n) from days where day > '2026-04-10'", None),
];

/// Greenplum's optimizers make joins of these.
const SUBPLANS: [Case; 2] = [
    Case(
        "select END(60 * n) from long x where (select max(m) from short y where y.n >= x.m) > 0",
        Some((FindingKind::NestedLoop, "SubPlan 1 has been run")),
    ),
    Case("select END(60 * n) from long x where (select max(m) from short y where y.n > 5) > 0", None),
];

/// Statements that spill with little memory. Each must spill no longer with what its finding suggests.
pub const SPILLS: [&str; 3] = [
    "select max(r), max(s), END(n) from (select *, row_number() over (partition by n order by s) as r from long) sorted",
    "select max(y.s), END(x.n) from long x join long y on x.s = y.s",
    "set enable_sort = off; select max(s), END(n) from (select s, max(n) as n from long group by s) groups",
];

fn with_end(sql: &str) -> String {
    let Some((before, rest)) = sql.split_once("END(") else { return sql.into() };
    let (value, after) = rest.split_once(')').unwrap();
    format!("{before}count(case when {value} > 118000 then NAP end){after}")
}

/// Starts the statements, and returns each one's plan once it has slept for a while.
pub fn settled(rig: &Rig, statements: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<QueryPlan> {
    let clients: Vec<_> = statements.into_iter().map(|sql| begin(rig, &with_end(sql.as_ref()))).collect();
    // Every segment must have been read, and have come to its sleep.
    let is_read_everywhere = |node: &PlanNode| {
        let read = node.segments.iter().filter(|part| part.segindex >= 0).count();
        read == 0 || read == rig.server.segments.len()
    };
    let has_slept = |plan: &QueryPlan| {
        let sleeper =
            plan.nodes.iter().find(|node| node.waits.is_some_and(|waits| waits.other_seconds > 0.5));
        sleeper.is_some_and(is_read_everywhere)
            && plan.nodes.iter().map(|node| node.waits.unwrap_or_default().other_seconds).sum::<f64>()
                > 0.8 * rig.server.segments.len().max(1) as f64
    };
    clients.iter().map(|client| rig.plan_when(rig.running(client).key(), "its sleep", has_slept)).collect()
}

fn shown(rig: &Rig, plan: &QueryPlan) -> String {
    printed(rig, &["plan", &yagpcc_present::units::key(plan.query_key)])
}

pub fn check_cases<'a>(rig: &Rig, cases: impl IntoIterator<Item = &'a Case> + Clone) -> Vec<QueryPlan> {
    let plans = settled(rig, cases.clone().into_iter().map(|case| case.0));
    let mut wrong = Vec::new();
    for (Case(_, expected), plan) in cases.into_iter().zip(&plans) {
        let is_right = match expected {
            None => plan.findings.is_empty(),
            Some((kind, words)) => plan.findings.iter().any(|finding| {
                finding.kind() == *kind && format!("{} {}", finding.evidence, finding.remedy).contains(words)
            }),
        };
        wrong.extend((!is_right).then(|| format!("Expected {expected:?} for {}", shown(rig, plan))));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    plans
}

/// The statements in a spill's remedy.
pub fn suggested_settings(spill: &Finding) -> &str {
    spill.remedy.trim_start_matches("As a superuser, ").split(" for ").next().unwrap()
}

/// `little` is a setting that leaves the statements too little memory.
pub fn check_spills(rig: &Rig, little: &str, statements: &[&str]) {
    let spill =
        |plan: &QueryPlan| plan.findings.iter().find(|finding| finding.kind() == FindingKind::Spill).cloned();
    let mut remedied = Vec::new();
    for (sql, plan) in
        statements.iter().zip(settled(rig, statements.iter().map(|sql| format!("{little}; {sql}"))))
    {
        let finding = spill(&plan).filter(|finding| finding.node.is_some());
        let finding = finding.unwrap_or_else(|| panic!("No spill in {}", shown(rig, &plan)));
        remedied.push(format!("{}; {sql}", suggested_settings(&finding)));
    }
    for (sql, plan) in remedied.iter().zip(settled(rig, &remedied)) {
        let spilled = crate::rig::Figures::spill(&rig.stat(plan.query_key.unwrap())).total_bytes;
        assert!(spill(&plan).is_none() && spilled == 0, "{sql} spilled {spilled}: {}", shown(rig, &plan));
    }
}

fn each_fault_is_found_and_a_healthy_plan_has_none(setup: Setup) {
    let rig = setup.start_with(&["max_parallel_workers_per_gather = 0", "work_mem = 32MB"], AT_ONCE);
    let month = |month| {
        format!(
            "create table days_{month} partition of days for values from ('2026-{month}-1') to ('2026-{}-1');",
            month + 1
        )
    };
    let months: String = (1..=4).map(month).collect();
    rig.server.connect().run(&format!(
        "{TABLES} create table days (like long) partition by range (day); {months} insert into days table long; analyze; {GROWTH}"
    ));
    let plans = check_cases(&rig, CASES.iter().chain(&SUBPLANS));
    check_spills(&rig, "set enable_mergejoin = off; set work_mem = '512kB'", &SPILLS);

    let key = yagpcc_present::units::key(plans[0].query_key);
    let page = rig.agent.http(&format!("GET /query/{key}"), &[&rig.agent.bearer("read")], "").body;
    for text in [shown(&rig, &plans[0]), printed(&rig, &["query", &key]), page] {
        assert!(text.contains("Wrong estimate") && text.contains("ANALYZE grown"), "{text}");
    }
    assert!(shown(&rig, &plans[1]).contains("No findings."));
}
