//! What real drivers send is charged to the right shapes.
//!
//! The agent's figures are history's totals by shape, as `yagpcc history top` shows them. The references are
//! the same server's `pg_stat_statements`, and the kernel's count of the backend's CPU time.

use procfs::process::Process;
use yagpcc_model::{
    Metric,
    sql::{Analyzer, TextEnding},
};
use yagpcc_proto::ext::v1::{Group, GroupQueriesRequest, HistoryFilter};
use yagpcc_tests::{
    Agent, Certificates, Client, Postgres,
    drivers::{Commits, Protocol, Sending, USER, Workload},
    eventually, give_away,
};

use crate::{
    history::wait_for,
    rig::{Level, Rig, Setup, assert_near, tests_for},
};

tests_for! {
    together [
        a_delete_is_not_charged_for_the_scan_in_its_pipeline,
        a_commit_is_not_charged_for_the_scan_in_its_pipeline,
        a_jdbc_batch_has_its_calls_and_rows_with_autocommit,
        a_jdbc_batch_has_its_calls_and_rows_in_a_transaction,
        executemany_has_its_calls_and_rows_with_autocommit,
        executemany_has_its_calls_and_rows_in_a_transaction,
        long_simple_queries_keep_their_shapes,
        long_unnamed_statements_keep_their_shapes,
        long_named_statements_keep_their_shapes,
    ]
    detail: 15 Detail,
    lean: 15 Lean,
}

tests_for! {
    alone [
        a_delete_is_not_charged_for_the_scan_in_its_pipeline,
        a_jdbc_batch_has_its_calls_and_rows_in_a_transaction,
        executemany_has_its_calls_and_rows_in_a_transaction,
        long_named_statements_keep_their_shapes,
    ]
    sampled: 15 Sampled,
}

// A long batch makes the governor leave `detail` in the middle of it.
tests_for! {
    alone [a_jdbc_batch_has_its_calls_and_rows_in_a_transaction, executemany_has_its_calls_and_rows_in_a_transaction]
    auto: 15 Auto,
}

tests_for! {
    together [tls_hides_no_statement_of_a_pipeline, tls_hides_no_call_of_a_batch]
    encrypted_lean: 15 Lean,
}

/// How often a statement runs. Estimates need some seconds of load.
fn repeats(setup: Setup, exactly: u32, for_estimates: u32) -> u32 {
    if setup.level == Level::Sampled { for_estimates } else { exactly }
}

/// What some statements have done and cost together.
#[derive(Clone, Copy, Debug, Default)]
struct Totals {
    calls: u64,
    rows: u64,
    /// The agent's CPU time, or the time of execution in `pg_stat_statements`.
    seconds: f64,
}

/// The totals of one shape.
#[derive(Debug)]
struct ShapeTotals {
    query_id: u64,
    template: String,
    totals: Totals,
}

fn sum<'a>(shapes: impl IntoIterator<Item = &'a ShapeTotals>) -> Totals {
    shapes.into_iter().fold(Totals::default(), |sum, shape| Totals {
        calls: sum.calls + shape.totals.calls,
        rows: sum.rows + shape.totals.rows,
        seconds: sum.seconds + shape.totals.seconds,
    })
}

/// The totals of the shape that the whole of `sql` has.
fn totals_of(shapes: &[ShapeTotals], sql: &str) -> Totals {
    let query_id = Analyzer::default().analyze(sql, TextEnding::Whole).shape.id;
    sum(shapes.iter().filter(|shape| shape.query_id == query_id))
}

fn read_history(agent: &Agent) -> Vec<ShapeTotals> {
    let filter = HistoryFilter { users: vec![USER.into()], ..HistoryFilter::default() };
    let request = GroupQueriesRequest { filter: Some(filter), limit: 1000, ..GroupQueriesRequest::default() };
    let shape_of = |group: Group| {
        let totals = group.totals.unwrap();
        let figure = |metric: Metric| totals.figures.get(metric.name()).copied().unwrap_or(0.0);
        ShapeTotals {
            query_id: group.query_id,
            template: group.name,
            totals: Totals {
                calls: totals.calls,
                rows: format!("{:.0}", figure(Metric::Rows)).parse().unwrap(),
                seconds: figure(Metric::Cpu),
            },
        }
    };
    agent.call(agent.history().group_queries(request)).unwrap().groups.into_iter().map(shape_of).collect()
}

fn read_pg_stat_statements(admin: &mut Client, major: u32) -> Vec<ShapeTotals> {
    let milliseconds = if major >= 13 { "total_exec_time" } else { "total_time" };
    let reply = admin.run(&format!(
        "select query, calls, rows, {milliseconds} / 1000 from pg_stat_statements where userid = '{USER}'::regrole"
    ));
    let shape_of = |row: &Vec<String>| {
        let shape = Analyzer::default().analyze(&row[0], TextEnding::Whole).shape;
        ShapeTotals {
            query_id: shape.id,
            template: shape.template.to_string(),
            totals: Totals {
                calls: row[1].parse().unwrap(),
                rows: row[2].parse().unwrap(),
                seconds: row[3].parse().unwrap(),
            },
        }
    };
    reply.rows.iter().map(shape_of).collect()
}

/// The CPU time of the server's processes that have ended, in seconds.
fn cpu_of_ended_backends(server: &Postgres) -> f64 {
    let stat = Process::new(server.pid()).unwrap().stat().unwrap();
    (stat.cutime + stat.cstime) as f64 / procfs::ticks_per_second() as f64
}

/// What the agent and the references say of one workload.
#[derive(Debug)]
struct Outcome {
    ours: Vec<ShapeTotals>,
    reference: Vec<ShapeTotals>,
    /// The CPU time of the driver's backend in seconds, as the kernel counts it.
    backend_cpu: f64,
    is_estimated: bool,
    /// Records that did not fit in the ring.
    dropped_records: u64,
    agent_log: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transport {
    Plain,
    /// The drivers use TLS if the server offers it.
    Tls,
}

/// Runs the workload on a new server, on which `schema` has been run.
fn observe(setup: Setup, transport: Transport, schema: &str, workload: &Workload, flags: &str) -> Outcome {
    let mut server = Postgres::create(setup.major, &["shared_preload_libraries = 'pg_stat_statements'"]);
    if transport == Transport::Tls {
        Certificates::new(&server.data(), "own").unwrap().files().iter().for_each(|file| give_away(file));
        server.configure(&[
            "ssl = on",
            "ssl_cert_file = 'own.crt'",
            "ssl_key_file = 'own.key'",
            "log_connections = on",
        ]);
    }
    server.launch();
    let rig = Rig { agent: setup.launch(&server, flags).start(), server };
    let mut admin = rig.server.connect();
    admin.run(&format!("create extension pg_stat_statements; create role {USER} login superuser; {schema}"));

    let cpu_before = cpu_of_ended_backends(&rig.server);
    workload.run(&rig.server);
    assert_eq!(rig.server.log().contains("SSL enabled"), transport == Transport::Tls);
    let backend_cpu = cpu_of_ended_backends(&rig.server) - cpu_before;

    // Every level records a statement of a second, and history stores it no sooner than those before it.
    admin.run("select pg_sleep(1) as end_of_workload");
    wait_for(&rig.agent, "end_of_workload", 1);
    let reference = read_pg_stat_statements(&mut admin, setup.major);
    assert!(setup.level != Level::Auto || rig.agent.status().level_changes > 0, "the level has not changed");
    // On a slow machine the governor goes on to `sampled`.
    let is_estimated = rig.agent.log().contains("collecting at sampled");
    let has_all = |ours: &Vec<ShapeTotals>| !is_estimated || sum(ours).seconds > 0.98 * backend_cpu - 0.03;
    let mut ours = eventually("the estimates", || Some(read_history(&rig.agent)).filter(has_all));
    // What no estimate explains has no shape.
    ours.retain(|shape| !is_estimated || shape.query_id != 0);
    let dropped_records = rig.agent.status().dropped_records;
    Outcome { ours, reference, backend_cpu, is_estimated, dropped_records, agent_log: rig.agent.log() }
}

impl Outcome {
    /// Asserts that a count of the agent's is that of `pg_stat_statements`, or within 10% of it if it is an estimate
    /// from a few seconds.
    #[track_caller]
    fn assert_count(&self, what: &str, ours: u64, reference: u64) {
        let slack = if self.is_estimated { reference / 10 } else { 0 };
        assert!(
            ours.abs_diff(reference) <= slack,
            "{:?}\n{}{what}: {ours} by the agent, {reference} by pg_stat_statements, with {} records dropped",
            self.ours,
            self.agent_log,
            self.dropped_records
        );
    }

    /// Asserts that the statement has run `count` times, and that its shape has those calls and their rows.
    #[track_caller]
    fn assert_calls_and_rows(&self, sql: &str, count: u32) {
        let ours = totals_of(&self.ours, sql);
        let reference = totals_of(&self.reference, sql);
        assert!(reference.calls == u64::from(count) && reference.rows > 0, "{self:#?}");
        self.assert_count("calls", ours.calls, reference.calls);
        self.assert_count("rows", ours.rows, reference.rows);
    }
}

const PIPELINES: u32 = 40;
/// It has no constant, so it reads the same in the template of a whole pipeline.
const SCAN: &str = "select max(md5(note)) from notes";

/// Runs pipelines that have the scan and then `trivial`, which the driver may be the one to add.
///
/// The agent may split a pipeline among its statements, or give it a shape that lists them.
fn check_pipelines(setup: Setup, transport: Transport, commits: Commits, statements: &[&str], trivial: &str) {
    // The trivial statements take some 10 ms in all. A hundredth of the scans' time must be many ticks more than that.
    let (notes, flags) =
        if setup.level == Level::Sampled { (150_000, "--overhead-budget 4%") } else { (100_000, "") };
    let schema = format!(
        "create table notes as select repeat(n::text, 4) note from generate_series(1, {notes}) n; \
         create table queue as select generate_series(1, 7) n"
    );
    let workload = Workload { sending: Sending::PsycopgPipelines, commits, count: PIPELINES, statements };
    let outcome = observe(setup, transport, &schema, &workload, flags);
    let Outcome { ours, reference, backend_cpu, is_estimated, .. } = &outcome;
    let lists_both = |shape: &&ShapeTotals| shape.template.contains(SCAN) && shape.template.contains(trivial);
    let whole_pipelines = sum(ours.iter().filter(lists_both));

    assert!(totals_of(reference, SCAN).seconds > 0.9 * sum(reference).seconds, "{outcome:#?}");
    let share = totals_of(ours, trivial).seconds / sum(ours).seconds;
    assert!(share < 0.01, "`{trivial}` has {:.1}% of the CPU: {outcome:#?}", share * 100.0);
    let charged_for_scans = totals_of(ours, SCAN).seconds + whole_pipelines.seconds;
    // The kernel's count is in whole ticks, and includes the backend's start and exit.
    assert_near("the scans' CPU", charged_for_scans, *backend_cpu, 0.05, 0.05);

    if *is_estimated {
        // Ticks have counted the scans. So few pipelines are too little evidence of their other statements.
        return outcome.assert_count(SCAN, totals_of(ours, SCAN).calls, totals_of(reference, SCAN).calls);
    }
    for sql in [SCAN, trivial] {
        let calls = totals_of(reference, sql).calls;
        assert_eq!(calls, u64::from(PIPELINES), "{outcome:#?}");
        outcome.assert_count(sql, totals_of(ours, sql).calls + whole_pipelines.calls, calls);
    }
    outcome.assert_count("rows", sum(ours).rows, sum(reference).rows);
}

fn a_delete_is_not_charged_for_the_scan_in_its_pipeline(setup: Setup) {
    let delete = "delete from queue";
    check_pipelines(setup, Transport::Plain, Commits::Automatically, &[SCAN, delete], delete);
}

fn a_commit_is_not_charged_for_the_scan_in_its_pipeline(setup: Setup) {
    check_pipelines(setup, Transport::Plain, Commits::Explicitly, &[SCAN], "commit");
}

fn tls_hides_no_statement_of_a_pipeline(setup: Setup) {
    let delete = "delete from queue";
    check_pipelines(setup, Transport::Tls, Commits::Automatically, &[SCAN, delete], delete);
}

fn tls_hides_no_call_of_a_batch(setup: Setup) {
    for sending in [Sending::JdbcBatch, Sending::PsycopgBatch] {
        check_batch(setup, Transport::Tls, sending, Commits::Explicitly);
    }
}

fn check_batch(setup: Setup, transport: Transport, sending: Sending, commits: Commits) {
    let insert = "insert into events (n) values ($1)";
    let for_estimates = if matches!(sending, Sending::JdbcBatch) { 400_000 } else { 100_000 };
    let exactly = if setup.level == Level::Auto { 30_000 } else { 5000 };
    let workload =
        Workload { sending, commits, count: repeats(setup, exactly, for_estimates), statements: &[insert] };
    observe(setup, transport, "create table events (n int)", &workload, "")
        .assert_calls_and_rows(insert, workload.count);
}

fn a_jdbc_batch_has_its_calls_and_rows_with_autocommit(setup: Setup) {
    check_batch(setup, Transport::Plain, Sending::JdbcBatch, Commits::Automatically);
}

fn a_jdbc_batch_has_its_calls_and_rows_in_a_transaction(setup: Setup) {
    check_batch(setup, Transport::Plain, Sending::JdbcBatch, Commits::Explicitly);
}

fn executemany_has_its_calls_and_rows_with_autocommit(setup: Setup) {
    check_batch(setup, Transport::Plain, Sending::PsycopgBatch, Commits::Automatically);
}

fn executemany_has_its_calls_and_rows_in_a_transaction(setup: Setup) {
    check_batch(setup, Transport::Plain, Sending::PsycopgBatch, Commits::Explicitly);
}

/// Two queries of about `bytes` that differ only at their ends, as an ORM writes them.
fn orm_queries(alias: &str, bytes: usize) -> [String; 2] {
    let mut columns = Vec::new();
    while columns.join(", ").len() < bytes {
        columns.push(format!("{alias}.customer_id as {alias}_column_{}", columns.len()));
    }
    let columns = columns.join(", ");
    ["id", "customer_id"].map(|key| format!("select {columns} from orders {alias} where {alias}.{key} = $1"))
}

fn check_long_texts(setup: Setup, protocol: Protocol) {
    let schema = "create table orders as select n id, n / 3 customer_id from generate_series(1, 31000) n; \
                  create index on orders (id); create index on orders (customer_id); analyze orders";
    let queries = [orm_queries("narrow", 1300), orm_queries("wide", 7 * 1024)].concat();
    let statements: Vec<_> = queries.iter().map(String::as_str).collect();
    let sending = Sending::PsycopgInTurns(protocol);
    let workload = Workload {
        sending,
        commits: Commits::Automatically,
        count: repeats(setup, 200, 5000),
        statements: &statements,
    };
    // The default budget buys some hundred samples of each shape, and chance alone would often put a count 10% off.
    let outcome = observe(setup, Transport::Plain, schema, &workload, "--overhead-budget 8%");
    assert_eq!(outcome.ours.len(), statements.len(), "shapes: {outcome:#?}");
    for sql in &statements {
        outcome.assert_calls_and_rows(sql, workload.count);
    }
}

fn long_simple_queries_keep_their_shapes(setup: Setup) {
    check_long_texts(setup, Protocol::Simple);
}

fn long_unnamed_statements_keep_their_shapes(setup: Setup) {
    check_long_texts(setup, Protocol::Unnamed);
}

fn long_named_statements_keep_their_shapes(setup: Setup) {
    check_long_texts(setup, Protocol::Named);
}
