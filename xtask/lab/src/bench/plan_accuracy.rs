//! Each node's share of the CPU time against EXPLAIN ANALYZE's, and the time remaining against the clock.
//!
//! A statement runs once under the default agent with no instrumentation, and then once under EXPLAIN ANALYZE. That has
//! only wall times, in which a motion or a gather mostly waits, so those nodes are left out on both sides.

use std::{
    sync::atomic::AtomicBool,
    thread::{scope, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use yagpcc_proto::ext::v1::{PlanNode, QueryPlan};
use yagpcc_tests::{Agent, Client, Launch, Postgres, eventually, greenplum};

use super::ensure_not_interrupted;

const TABLES: &str = "
    create table big as select n, n % 100000 as m, (n % 977)::numeric as price, md5(n::text) as s from generate_series(1, 3000000) n;
    create table small as select n, n % 25 as m, md5(n::text) as s from generate_series(0, 99999) n;
    create index on small (n); create table written (like big);
    create table parts (like big) partition by range (m)";
const POSTGRES_PARTITIONS: &str = "; create table low partition of parts for values from (0) to (30000);
    create table high partition of parts for values from (30000) to (100000)";
const GREENPLUM_PARTITIONS: &str = "(start (0) end (30000), start (30000) end (100000));
    create table columns with (appendonly = true, orientation = column) as table big";

/// A statement, which may have settings before it. `DEAR(x)` is an expensive expression of a text.
struct Case {
    name: &'static str,
    sql: &'static str,
    /// Whether one scan drives nearly all of it.
    is_one_scan: bool,
}

const fn scan(name: &'static str, sql: &'static str) -> Case {
    Case { name, sql, is_one_scan: true }
}

const fn staged(name: &'static str, sql: &'static str) -> Case {
    Case { name, sql, is_one_scan: false }
}

const COMMON: [Case; 10] = [
    scan("Dear filter", "select count(*) from big join small on small.n = big.m where DEAR(big.s) > 'a'"),
    scan(
        "Dear join condition",
        "select count(*) from big join small on small.n = big.m and DEAR(big.s) > small.s",
    ),
    scan("Dear aggregate", "select max(DEAR(big.s)) from big join small on small.n = big.m"),
    scan(
        "Dear in all three",
        "select max(DEAR(small.s)) from big join small on small.n = big.m and DEAR(big.s || small.m) > '8' where DEAR(big.s) > '8'",
    ),
    scan("Hash aggregate", "select m % 50, max(DEAR(s)), sum(price) from big group by 1"),
    scan("Partitions", "select count(*) from parts where DEAR(s) > 'f'"),
    staged(
        "Dear hash table",
        "select max(md5(repeat(big.s, 8))) from big join small on small.n = big.m where md5(repeat(small.s, 1400)) > '1'",
    ),
    staged(
        "Two like scans",
        "select count(*) from (select n from big where md5(repeat(s, 8)) > 'a' union all select n from big where DEAR(s) > 'a') u",
    ),
    staged(
        "Two like joins",
        "select count(*) from big join small x on x.n = big.m and md5(repeat(big.s, 6)) > x.m::text join small y on y.n = big.n % 99991 and DEAR(big.s) > y.s",
    ),
    staged(
        "Window over a sort",
        "select max(digest) from (select max(DEAR(s)) over (partition by m order by s) as digest from big) w",
    ),
];

const POSTGRES: [Case; 12] = [
    scan(
        "Parallel filter",
        "set max_parallel_workers_per_gather = 1; select count(*) from big where DEAR(s || s) > 'a'",
    ),
    scan(
        "Parallel hash join",
        "set max_parallel_workers_per_gather = 2; select max(DEAR(small.s)) from big join small on small.n = big.m and DEAR(big.s) > '4' || small.m",
    ),
    scan(
        "Compiled expressions",
        "set jit = on; set jit_above_cost = 0; select max(md5(big.s)) from big join small on small.n = big.m and DEAR(big.s) > small.s",
    ),
    scan(
        "Nested loop over an index",
        "set enable_hashjoin = off; set enable_mergejoin = off; set enable_memoize = off; select max(md5(repeat(small.s, 4))) from big join small on small.n = big.m",
    ),
    scan(
        "Nested loop over stored rows",
        "select count(*) from big, (select s from small limit 6) few where md5(big.s || few.s) > 'f'",
    ),
    scan(
        "Subplan",
        "select count(*) from big where price > (select length(md5(repeat(s, 10))) from small where small.n = big.m)",
    ),
    scan("Insert", "insert into written select n, m, price, md5(repeat(s, 20)) from big"),
    staged(
        "Sort in memory",
        "set work_mem = '1GB'; select max(s) from (select s from big order by price, md5(s) offset 0) sorted",
    ),
    staged(
        "Sort on disk",
        "set work_mem = '4MB'; select max(s) from (select s from big order by price, md5(s) offset 0) sorted",
    ),
    staged(
        "Merge join",
        "set enable_hashjoin = off; set enable_nestloop = off; select count(*) from big x join big y on x.s = y.s and md5(repeat(x.s, 10)) > y.m::text",
    ),
    staged(
        "Hash join in batches",
        "set work_mem = '4MB'; set enable_mergejoin = off; select count(*) from big x join big y on x.s = y.s and md5(repeat(x.s, 16)) > y.m::text",
    ),
    staged(
        "Distinct",
        "set work_mem = '1GB'; select count(*) from (select distinct md5(repeat(s, 20)) from big) d",
    ),
];

const GREENPLUM: [Case; 1] =
    [scan("Column-oriented table", "select max(md5(s)) from columns where DEAR(s) > '8'")];

/// What one run under the agent has shown.
struct Watched {
    plan: QueryPlan,
    seconds: f64,
    /// The time remaining that was given nearest to half way, over the true one.
    remaining_ratio: Option<f64>,
}

fn watch(agent: &Agent, client: &mut Client, sql: &str) -> Result<Watched> {
    let (session, began) = (client.session, Instant::now());
    let mut forecasts = Vec::new();
    let mut key = None;
    let ran = scope(|scope| {
        let running =
            scope.spawn(|| (client.exchange(&[yagpcc_tests::message::query(sql)]).error, began.elapsed()));
        while !running.is_finished() {
            sleep(Duration::from_millis(250));
            let Some(state) = agent.session(session).filter(|state| state.progress.is_some()) else {
                continue;
            };
            key = state.running_query;
            forecasts.push((
                began.elapsed().as_secs_f64(),
                state.progress.and_then(|progress| progress.remaining_seconds),
            ));
        }
        running.join()
    });
    let (error, elapsed) = ran.ok().context("the client has panicked")?;
    ensure!(error.is_none(), "{sql} failed: {error:?}");
    let key = key.with_context(|| format!("no plan was read of {sql}"))?;
    let seconds = elapsed.as_secs_f64();
    let half_way = forecasts
        .into_iter()
        .min_by(|a, b| (a.0 - seconds / 2.0).abs().total_cmp(&(b.0 - seconds / 2.0).abs()));
    Ok(Watched {
        plan: eventually("its end", || Some(agent.plan(key)).filter(|plan| plan.is_last_reading)),
        seconds,
        remaining_ratio: half_way.and_then(|(at, remaining)| Some(remaining? / (seconds - at))),
    })
}

/// Adds the own times of a node of EXPLAIN's and of those below it, and returns its whole time.
fn add_own_times(node: &Value, times: &mut Vec<f64>) -> f64 {
    let whole =
        node["Actual Total Time"].as_f64().unwrap_or(0.0) * node["Actual Loops"].as_f64().unwrap_or(0.0);
    let place = times.len();
    times.push(0.0);
    let below: f64 =
        node["Plans"].as_array().into_iter().flatten().map(|child| add_own_times(child, times)).sum();
    times[place] = (whole - below).max(0.0);
    whole
}

/// Each node's share of these times, without those that mostly wait.
fn shares(nodes: &[PlanNode], times: impl Iterator<Item = f64>) -> Vec<f64> {
    let is_counted = |node: &PlanNode| !node.title.contains("Motion") && !node.title.starts_with("Gather");
    let counted: Vec<_> =
        nodes.iter().zip(times).map(|(node, time)| if is_counted(node) { time } else { 0.0 }).collect();
    counted.iter().map(|time| time / counted.iter().sum::<f64>()).collect()
}

fn largest(shares: &[f64]) -> usize {
    (0..shares.len()).max_by(|&a, &b| shares[a].total_cmp(&shares[b])).unwrap_or(0)
}

fn compare(agent: &Agent, server: &Postgres, case: &Case) -> Result<String> {
    // Greenplum's two segments work side by side.
    let repeats = if server.segments.is_empty() { 30 } else { 70 };
    let mut both = case.sql.to_owned();
    while let Some((before, rest)) = both.split_once("DEAR(") {
        let (text, after) = rest.split_once(')').context("DEAR lacks its end")?;
        both = format!("{before}md5(repeat({text}, {repeats})){after}");
    }
    let (settings, sql) = both.rsplit_once("; ").unwrap_or(("", &both));
    let mut client = server.connect();
    client.run(settings);
    let Watched { plan, seconds, remaining_ratio } = watch(agent, &mut client, sql)?;
    let explained: Value = client.value(&format!("explain (analyze, format json) {sql}"));
    let mut times = Vec::new();
    add_own_times(&explained[0]["Plan"], &mut times);
    ensure!(times.len() == plan.nodes.len(), "{sql} has another plan under EXPLAIN");

    let ours = shares(&plan.nodes, plan.nodes.iter().map(PlanNode::cpu_seconds));
    let theirs = shares(&plan.nodes, times.into_iter());
    let (own_top, top) = (largest(&ours), largest(&theirs));
    let differences: Vec<_> = ours.iter().zip(&theirs).map(|(ours, theirs)| (ours - theirs).abs()).collect();
    let remaining = match remaining_ratio {
        Some(ratio) if case.is_one_scan => format!("{:+.0}%", (ratio - 1.0) * 100.0),
        Some(ratio) => format!("({:+.0}%)", (ratio - 1.0) * 100.0),
        None => "unknown".into(),
    };
    Ok(format!(
        "{seconds:.1} s | {} | {:.0}% | {:.0}% | {} | {:.1} | {remaining}",
        plan.nodes[top].title,
        theirs[top] * 100.0,
        ours[top] * 100.0,
        if own_top == top { "yes" } else { "NO" },
        differences[largest(&differences)] * 100.0,
    ))
}

fn compare_all<'a>(
    title: &str,
    server: &Postgres,
    cases: impl Iterator<Item = &'a Case>,
    stop: &AtomicBool,
) -> Result<()> {
    let agent = Launch::new(server, "").start();
    println!(
        "\n| {title} | Time | EXPLAIN ANALYZE's costliest node | Its share there | Ours | Our costliest too | Largest difference, in points | Error of the time remaining, half way |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for case in cases {
        ensure_not_interrupted(stop)?;
        println!("| {} | {} |", case.name, compare(&agent, server, case)?);
    }
    Ok(())
}

pub fn run(stop: &AtomicBool) -> Result<()> {
    if greenplum::home().is_none() {
        let server = Postgres::start(
            15,
            &["shared_buffers = 1GB", "work_mem = 64MB", "max_parallel_workers_per_gather = 0"],
        );
        server.connect().run(&format!("{TABLES}{POSTGRES_PARTITIONS}; insert into parts table big"));
        server.connect().run("vacuum analyze");
        return compare_all("PostgreSQL", &server, COMMON.iter().chain(&POSTGRES), stop);
    }
    let server = Postgres::start_greenplum(&["statement_mem = 500MB"]);
    let mut admin = server.connect();
    admin.run(&format!("set optimizer = off; {TABLES} {GREENPLUM_PARTITIONS}; insert into parts table big"));
    admin.run("vacuum analyze");
    for (title, optimizer) in [("GPORCA", "on"), ("Greenplum's planner", "off")] {
        admin.run(&format!("alter database postgres set optimizer = {optimizer}"));
        compare_all(title, &server, COMMON.iter().chain(&GREENPLUM), stop)?;
    }
    Ok(())
}
