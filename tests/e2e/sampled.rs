//! The level `sampled`: exact totals, slow and failed statements one by one, and estimates of the rest.
//!
//! The references are the clients' own counts, and the kernel's counters of their backends.

use std::{
    thread,
    time::{Duration, Instant},
};

use procfs::process::Process;
use yagpcc_model::{
    Metric,
    sql::{Analyzer, TextEnding},
};
use yagpcc_proto::{
    QueryStat, QueryStatus,
    ext::v1::{Group, GroupQueriesRequest, HistoryFilter, Totals},
};
use yagpcc_tests::{
    Agent, Client, cpu_seconds, eventually,
    message::{bind, execute, extended, parse, query, sync},
    signal,
};

use crate::{
    history::wait_for,
    rig::{Described, Figures, Level, Rig, Setup, assert_near, burn, tests_for},
};

tests_for! {
    alone [
        slow_and_failed_statements_are_recorded_one_by_one,
        a_sessions_totals_are_exact,
    ]
    on_12: 12 Sampled, on_15: 15 Sampled, on_18: 18 Sampled,
}

const SAMPLED: Setup = Setup { major: 15, level: Level::Sampled };

fn busy_work(client: &mut Client) {
    (0..3000).for_each(|_| _ = client.run("select 1"));
}

#[track_caller]
fn recorded(rig: &Rig, client: &Client, text: &str) -> QueryStat {
    let is_it = |stat: &QueryStat| stat.completed && stat.text() == text && !stat.lacks("status");
    eventually(text, || rig.agent.statements(client.session).into_iter().find(is_it))
}

fn slow_and_failed_statements_are_recorded_one_by_one(setup: Setup) {
    let rig = setup.start_with(&[], "");
    let mut client = rig.server.connect();
    let slow = format!("select pg_sleep(1), ({}) /* {} */", burn(2_000_000), "x".repeat(3000));
    busy_work(&mut client);
    let (cpu_before, began) = (cpu_seconds(client.pid), Instant::now());
    client.exchange(&[extended(&slow), sync()]);
    let (cpu, elapsed) = (cpu_seconds(client.pid) - cpu_before, began.elapsed().as_secs_f64());
    busy_work(&mut client);
    let stat = recorded(&rig, &client, &slow);
    assert_near("its CPU", stat.cpu(), cpu, 0.02, 0.02);
    assert_near("its time", stat.executor().total, elapsed, 0.02, 0.03);
    assert_eq!((stat.rows(), stat.lacks("ntuples"), &*stat.quality().collector_level), (1, false, "sampled"));

    let in_pipeline = "select pg_sleep(0.25) from generate_series(1, 4)";
    client.exchange(&[extended("select 1"), extended(in_pipeline), extended("select 2"), sync()]);
    let stat = recorded(&rig, &client, in_pipeline);
    assert_eq!((stat.rows(), stat.lacks("ntuples")), (4, false));

    for number in 0..10 {
        // A session that is this short may meet no window and no tick.
        let mut brief = rig.server.connect();
        let text = format!("select 1 / 0 as column_{number}");
        brief.exchange(&[query(&text)]);
        client.exchange(&[query(&text)]);
        drop(brief);
        assert_eq!(recorded(&rig, &client, &text).query_status(), QueryStatus::Error);
    }
    wait_for(&rig.agent, "as column_", 20);

    client.start("select pg_sleep(600)");
    let key = rig.running(&client).key();
    signal(client.pid, nix::sys::signal::Signal::SIGINT);
    client.receive();
    assert_eq!(rig.stat_when(key, "its end", |stat| stat.completed).query_status(), QueryStatus::Canceled);
}

fn a_sessions_totals_are_exact(setup: Setup) {
    let rig = setup.start_with(&["shared_buffers = 1MB"], "");
    let mut client = rig.server.connect();
    client.run("create table numbers as select generate_series(1, 50000) n");
    for _ in 0..50 {
        client.run("select sum(n) from numbers");
        (0..100).for_each(|_| _ = client.run("select 1"));
    }
    client.run("select 'the last'");
    rig.session_when(&client, "its last statement", |session| session.text() == "select 'the last'");
    let io = Process::new(client.pid).unwrap().io().unwrap();
    let is_exact = |session: &yagpcc_proto::SessionState| {
        session.total_metrics.system().rchar == io.rchar
            && (session.total_metrics.cpu() - cpu_seconds(client.pid)).abs() < 0.001
    };
    let session = rig.session_when(&client, "exact totals", is_exact);
    let marks = session.quality();
    let is_marked = |name: &str| {
        [&marks.missing, &marks.partial, &marks.sampled].iter().any(|marked| marked.contains(&name.into()))
    };
    assert!(is_marked("total_metrics.ntuples") && !is_marked("total_metrics.wchar"), "{marks:?}");
}

fn groups(agent: &Agent, filter: HistoryFilter) -> Vec<Group> {
    let request = GroupQueriesRequest { filter: Some(filter), limit: 100, ..GroupQueriesRequest::default() };
    agent.call(agent.history().group_queries(request)).unwrap().groups
}

/// One shape of the load. It runs `burst` times in a row, once in each `period`.
struct Shape {
    sql: &'static str,
    burst: u64,
    period: Duration,
}

/// Calls, CPU seconds, bytes read and rows.
type Figured = [f64; 4];

fn counters(pid: i32) -> [f64; 2] {
    [cpu_seconds(pid), Process::new(pid).unwrap().io().unwrap().rchar as f64]
}

/// Runs a shape on a session of its own for that long, and returns what it has done and used.
fn run_shape(client: &mut Client, shape: &Shape, length: Duration) -> Figured {
    client.exchange(&[parse("shape", shape.sql), sync()]);
    let request = [[bind("shape"), execute(0), sync()].concat()];
    let before = counters(client.pid);
    let began = Instant::now();
    let (mut calls, mut rows) = (0, 0);
    let mut next = began;
    while began.elapsed() < length {
        for _ in 0..shape.burst {
            rows += client.exchange(&request).rows.len();
        }
        calls += shape.burst;
        next += shape.period;
        thread::sleep(next.saturating_duration_since(Instant::now()));
    }
    let after = counters(client.pid);
    [calls as f64, after[0] - before[0], after[1] - before[1], rows as f64]
}

/// The shapes share a user, so only the estimates tell them apart. Each has a session of its own, which makes the quick
/// ones' counts all but exact. The estimator's simulations have shapes that share a session.
#[test]
fn short_statements_are_estimated_under_steady_periodic_and_bursty_load() {
    const MAX_ERROR: f64 = 0.05;
    const LENGTH: Duration = Duration::from_secs(30);
    const SHAPES: [Shape; 4] = [
        Shape { sql: "select n from small where n < 3", burst: 100, period: Duration::from_millis(10) },
        Shape { sql: "select 1 as periodic", burst: 500, period: Duration::from_millis(250) },
        Shape { sql: "select max(n) from middle", burst: 600, period: Duration::from_secs(5) },
        Shape { sql: "select n from large where n < 8", burst: 1, period: Duration::from_millis(50) },
    ];
    let _turn = crate::turns::alone();
    // The agent under test is not optimized, and needs this budget for the windows that a release build has at 1%.
    let rig = SAMPLED.start_with(&["shared_buffers = 256kB"], "--overhead-budget 2%");
    let mut admin = rig.server.connect();
    admin.run("create role app login superuser");
    for (table, rows) in [("small", 10), ("middle", 12_000), ("large", 100_000)] {
        admin.run(&format!("create table {table} as select generate_series(1, {rows}) n"));
        admin.run(&format!("vacuum analyze {table}"));
    }
    let connect = |()| rig.server.try_connect("app", "postgres").unwrap();
    let mut clients = [(); SHAPES.len()].map(connect);
    let truth: Vec<Figured> = thread::scope(|scope| {
        let runs = clients.iter_mut().zip(&SHAPES);
        let runs: Vec<_> =
            runs.map(|(client, shape)| scope.spawn(|| run_shape(client, shape, LENGTH))).collect();
        runs.into_iter().map(|run| run.join().unwrap()).collect()
    });

    let figured = |group: &Group| {
        let totals = group.totals.as_ref().unwrap();
        let [cpu, read, rows] = [Metric::Cpu, Metric::Rchar, Metric::Rows]
            .map(|metric| totals.figures.get(metric.name()).copied());
        [totals.calls as f64, cpu.unwrap(), read.unwrap(), rows.unwrap_or(0.0)]
    };
    let sum =
        |all: &mut dyn Iterator<Item = Figured>, figure: usize| all.map(|each| each[figure]).sum::<f64>();
    let [cpu, read] = [1, 2].map(|figure| sum(&mut truth.iter().copied(), figure));
    let filter = HistoryFilter { users: vec!["app".into()], ..HistoryFilter::default() };
    let groups = eventually("the estimates to add up to the kernel's counts", || {
        let groups = groups(&rig.agent, filter.clone());
        let [our_cpu, our_read] = [1, 2].map(|figure| sum(&mut groups.iter().map(figured), figure));
        // The sessions' Parse messages come on top.
        ((0.0..0.05).contains(&(our_cpu - cpu)) && (0.0..4e6).contains(&(our_read - read))).then_some(groups)
    });
    for (shape, right) in SHAPES.iter().zip(truth) {
        let is_it = |group: &&Group| {
            group.query_id == Analyzer::default().analyze(shape.sql, TextEnding::Whole).shape.id
        };
        let group = groups.iter().find(is_it).unwrap();
        let slack = [0.0, 0.0, read / 200.0, 0.0];
        for (((what, ours), right), slack) in
            ["calls", "CPU", "bytes read", "rows"].iter().zip(figured(group)).zip(right).zip(slack)
        {
            eprintln!("{}: {what} {:+.1}%", shape.sql, (ours / right - 1.0) * 100.0);
            assert_near(&format!("the {what} of `{}`", shape.sql), ours, right, MAX_ERROR, slack);
        }
        let marks = group.totals.as_ref().unwrap().data_quality.as_ref().unwrap();
        assert!(marks.sampled.contains(&Metric::Cpu.name().into()), "{marks:?}");
    }
}

#[test]
fn errors_are_recorded_among_a_flood_of_notices() {
    let _turn = crate::turns::alone();
    let rig = SAMPLED.start_with(&[], "");
    let mut client = rig.server.connect();
    let failures_of = |client: &mut Client, text: &str| {
        client.exchange(&[query(text)]);
        eventually(text, || {
            let statements = rig.agent.statements(client.session).into_iter();
            let messages: Vec<_> =
                statements.filter(|stat| stat.text() == text).map(|stat| stat.message).collect();
            (!messages.is_empty()).then_some(messages)
        })
    };
    assert_eq!(failures_of(&mut client, "select 1 / 0 as early"), ["division by zero"]);

    let mut talker = rig.server.connect();
    eventually("the probe on messages to be shed", || {
        talker.run("do $$ begin for n in 1..20000 loop raise notice 'n'; end loop; end $$");
        let probes = rig.agent.status().probes;
        probes.iter().any(|probe| probe.name == "EmitErrorReport" && !probe.attached).then_some(())
    });
    assert_eq!(failures_of(&mut client, "select 1 / 0 as late"), ["division by zero"]);
    assert!(!rig.agent.status().level_reason.contains("errors go unseen"));

    client.start("select pg_sleep(600)");
    let key = rig.running(&client).key();
    talker.run(&format!("select pg_terminate_backend({})", client.pid));
    let ended = rig.stat_when(key, "its end", |stat| stat.completed);
    assert!(ended.lacks("status"), "a fatal error that was not seen must not pass for a success: {ended:?}");
}

#[test]
fn a_storm_of_errors_sheds_their_probe_and_says_so() {
    let _turn = crate::turns::alone();
    let rig = SAMPLED.start_with(&["log_min_messages = fatal"], "");
    let mut client = rig.server.connect();
    let status = eventually("the probe to be shed", || {
        (0..2000).for_each(|_| _ = client.exchange(&[query("select 1 / 0")]));
        Some(rig.agent.status()).filter(|status| status.level_reason.contains("errors go unseen"))
    });
    for name in ["EmitErrorReport", "disable_all_timeouts"] {
        assert!(status.probes.iter().any(|probe| probe.name == name && !probe.attached), "{name}");
    }

    (0..50_000).for_each(|_| _ = client.exchange(&[query("select 1 / 0")]));
    let filter = HistoryFilter { text: "select".into(), ..HistoryFilter::default() };
    let storm = |group: &Group| group.name == "select $1 / $2";
    let totals = eventually("the estimates of the storm", || {
        groups(&rig.agent, filter.clone())
            .into_iter()
            .find(storm)?
            .totals
            .filter(|totals| totals.calls > 45_000)
    });
    assert_near("the failures", totals.failures as f64, totals.calls as f64, 0.05, 0.0);
    let successes = HistoryFilter { statuses: vec![QueryStatus::Done.into()], ..filter };
    let cpu = |totals: &Totals| totals.figures.get(Metric::Cpu.name()).copied().unwrap_or(0.0);
    let of_successes = groups(&rig.agent, successes).into_iter().find(storm).and_then(|group| group.totals);
    assert!(of_successes.as_ref().map_or(0.0, cpu) < cpu(&totals) / 2.0, "{of_successes:?} of {totals:?}");

    let text = "select pg_sleep(1), 1 / (random() * 0)::int";
    client.exchange(&[query(text)]);
    let is_it = |stat: &QueryStat| stat.completed && stat.text() == text;
    let stat = eventually(text, || rig.agent.statements(client.session).into_iter().find(is_it));
    assert!(stat.lacks("status"), "a failure that was not seen must not pass for a success: {stat:?}");
}

/// The ticks in a second, on all CPUs.
fn tick_rate(agent: &Agent) -> f64 {
    let ticks = || agent.status().probes.iter().find(|probe| probe.name == "cpu-clock").unwrap().hits;
    let next_count = || {
        let stale = ticks();
        eventually("a new status", || Some((ticks(), Instant::now())).filter(|&(count, _)| count != stale))
    };
    let (before, began) = next_count();
    thread::sleep(Duration::from_millis(1500));
    let (after, ended) = next_count();
    (after - before) as f64 / (ended - began).as_secs_f64()
}

#[test]
fn ticks_fit_the_budget_from_the_start_and_when_it_changes() {
    let _turn = crate::turns::together();
    let rig = SAMPLED.start_with(&[], "--overhead-budget 2%");
    let set = |setting: &str| assert!(rig.agent.cli(&["cluster", "set", setting]).status.success());
    let at_start = tick_rate(&rig.agent);

    set("overhead-budget=0.05%");
    eventually("fewer ticks", || (tick_rate(&rig.agent) < 0.6 * at_start).then_some(()));

    // By now the agent has measured all that it will of this host.
    set("overhead-budget=2%");
    let later =
        eventually("more ticks", || Some(tick_rate(&rig.agent)).filter(|&rate| rate > 0.7 * at_start));
    assert!(later < 1.5 * at_start, "{at_start} ticks a second at the start, and {later} later");
}
