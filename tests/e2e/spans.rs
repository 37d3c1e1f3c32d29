//! `--otlp-endpoint`, against a receiver that is built on OpenTelemetry's own Python packages.

use std::{
    collections::BTreeSet,
    time::{SystemTime, UNIX_EPOCH},
};

use nix::sys::signal::Signal;
use serde_json::json;
use yagpcc_model::Metric;
use yagpcc_tests::{
    Agent, Certificates, Client, Launch, Postgres, cpu_seconds, eventually, message,
    otlp::{OtlpReceiver, ReceivedSpan},
};

use crate::{
    rig::{assert_near, printed},
    turns::together,
};

pub const TRACE: &str = "5e0c63257de34c92bf9efcd03927272e";
/// It is in every constant and every credential, and so must be in no span and in no line of the log.
const CANARY: &str = "canary";

/// The id of the application's span with that number.
pub fn parent(number: u64) -> String {
    format!("{number:016x}")
}

/// The statement as sqlcommenter tags it within that span.
pub fn traced(sql: &str, number: u64) -> String {
    format!("{sql} /*traceparent='00-{TRACE}-{}-01',tracestate='shop%3D7',buyer='{CANARY}'*/", parent(number))
}

fn now_nanos() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos().try_into().unwrap()
}

/// The count of spans with that outcome in `/metrics`.
fn counted(agent: &Agent, outcome: &str) -> usize {
    let metrics = agent.http("GET /metrics", &[], "").body;
    let name = format!("yagpcc_otlp_spans_total{{outcome=\"{outcome}\"}} ");
    metrics.lines().find_map(|line| line.strip_prefix(&name)).unwrap().parse().unwrap()
}

/// Checks that a span has each metric of its statement's row in history, and none that the row lacks.
fn assert_costs_are_historys(span: &ReceivedSpan, agent: &Agent) {
    let flags = rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY;
    let file = rusqlite::Connection::open_with_flags(agent.history_status().location, flags).unwrap();
    let key = span.attributes["yagpcc.query_key"].as_str().unwrap();
    let stored = |column: &str| {
        let select = format!("select {column} from statements where tmid || '-' || ssid || '-' || ccnt = ?");
        file.query_row(&select, [key], |row| row.get::<_, Option<i64>>(0)).ok()
    };
    let query_id = eventually("its row in history", || stored("query_id")?);
    assert_eq!(span.attributes["yagpcc.query_id"], query_id.cast_unsigned().to_string());
    for column in Metric::ALL.iter().map(|metric| metric.column()) {
        let stored = stored(column).unwrap().unwrap_or(0).cast_unsigned();
        assert_eq!(span.cost(column).unwrap_or(0), stored, "{column}");
    }
}

fn check_costs_and_conventions(
    server: &Postgres,
    agent: &Agent,
    receiver: &OtlpReceiver,
    client: &mut Client,
) {
    let sql = format!("insert into orders select n from generate_series(1, 100000) n where '{CANARY}' <> ''");
    let cpu_before = cpu_seconds(client.pid);
    let sent = now_nanos();
    client.run(&traced(&sql, 1));
    let cpu = cpu_seconds(client.pid) - cpu_before;
    let span = receiver.span("INSERT orders SELECT generate_series");

    assert_eq!([&span.kind, &span.status], ["SPAN_KIND_CLIENT", "STATUS_CODE_UNSET"]);
    assert_eq!([&span.trace_id, &span.parent_id, &span.trace_state], [TRACE, &parent(1), "shop=7"]);
    for (key, value) in [
        ("db.system.name", json!("postgresql")),
        ("db.namespace", json!("postgres")),
        ("db.query.text", json!("insert into orders select n from generate_series($1, $2) n where $3 <> $4")),
        ("db.query.summary", json!(span.name)),
        ("db.operation.batch.size", json!(null)),
        ("error.type", json!(null)),
        ("server.address", json!("db1")),
        ("server.port", json!(server.port)),
        ("yagpcc.user", json!("postgres")),
        ("yagpcc.level", json!("detail")),
        ("yagpcc.cost.rows_count", json!(100_000)),
        ("yagpcc.cost.sent_total_bytes", json!(null)),
    ] {
        assert_eq!(span.attributes[key], value, "{key}");
    }
    assert_eq!([&span.resource["service.name"], &span.resource["host.name"]], ["yagpcc", "db1"]);
    assert_near("CPU", span.cost("cpu_ns").unwrap() as f64 / 1e9, cpu, 0.05, 0.005);
    assert_costs_are_historys(&span, agent);
    // The agent turns the kernel's monotonic clock into the time of day, which is right to a few milliseconds.
    assert!(sent - 50_000_000 < span.start && span.end < now_nanos(), "{span:?}");
    let elapsed = span.cost("elapsed_ns").unwrap() as f64;
    assert_near("the span's length", (span.end - span.start) as f64, elapsed, 0.05, 5e6);
}

/// Runs one text for several spans of the application, in both protocols, and checks that each run has its own parent.
fn check_each_execution_has_its_parent(receiver: &OtlpReceiver, client: &mut Client) {
    let sql = "select * from pg_am";
    client.run(&traced(sql, 11));
    client.run(&traced(sql, 12));
    client.exchange(&[message::extended(&traced(sql, 13)), message::sync()]);
    client.run(&traced(sql, 13));
    client.run(sql);
    let mut spans = eventually("a span for each", || {
        let spans: Vec<_> = receiver.spans().into_iter().filter(|span| span.name == "SELECT pg_am").collect();
        (spans.len() == 5).then_some(spans)
    });
    spans.sort_by_key(|span| span.start);
    let parents: Vec<_> = spans.iter().map(|span| &*span.parent_id).collect();
    assert_eq!(parents, [&parent(11), &parent(12), &parent(13), &parent(13), ""]);
    assert_ne!(spans[4].trace_id, TRACE);
}

fn check_errors_and_nesting(receiver: &OtlpReceiver, client: &mut Client) {
    client.start(&format!("select '{CANARY}'::int from pg_class"));
    assert!(client.receive().error.unwrap().1.contains(CANARY));
    client.run(&format!("create role reader password '{CANARY}'"));
    client.run(&format!("prepare p as {}", traced("select 1 from pg_type", 21)));
    client.run("execute p");
    client.run(&traced("do $$ begin perform count(*) from pg_proc; end $$", 22));

    let failed = receiver.span("SELECT pg_class");
    assert_eq!(failed.status, "STATUS_CODE_ERROR");
    assert_eq!(
        [&failed.attributes["error.type"], &failed.attributes["db.response.status_code"]],
        ["22P02"; 2]
    );
    assert_eq!(receiver.span("PREPARE").parent_id, parent(21));
    assert_eq!(receiver.span("EXECUTE p").parent_id, "");
    let [outer, nested] = ["DO", "SELECT pg_proc"].map(|name| receiver.span(name));
    assert_eq!(outer.parent_id, parent(22));
    assert_eq!(
        [&nested.trace_id, &nested.parent_id, &nested.kind],
        [TRACE, &outer.span_id, "SPAN_KIND_INTERNAL"]
    );
}

#[test]
fn each_statement_is_one_span_with_its_costs_under_the_applications_span() {
    let _turn = together();
    let receiver = OtlpReceiver::start("http", 2, None);
    let server = Postgres::start(15, &[]);
    let agent = Launch::new(&server, "--collector detail --min-precise-duration 0s --hostname db1")
        .with("--otlp-endpoint", format!("http://127.0.0.1:{}", receiver.port))
        .start();
    let mut client = server.connect();
    client.run("create table orders (n int)");
    check_costs_and_conventions(&server, &agent, &receiver, &mut client);
    check_each_execution_has_its_parent(&receiver, &mut client);
    check_errors_and_nesting(&receiver, &mut client);

    let statements = agent.statements(client.session).len();
    eventually("each statement to be counted", || (counted(&agent, "exported") == statements).then_some(()));
    assert_eq!(counted(&agent, "dropped"), 0);

    // A nested statement waits for a second, so this one is left for the stop to send.
    client.run("do $$ begin perform count(*) from pg_index; end $$");
    agent.stop(Signal::SIGTERM);
    let spans = receiver.spans();
    assert!(spans.iter().any(|span| span.name == "SELECT pg_index"));
    assert_eq!(spans.len(), statements + 2);
    assert_eq!(spans.iter().map(|span| &span.span_id).collect::<BTreeSet<_>>().len(), spans.len());
    for span in spans {
        assert_eq!([&span.path, &span.headers["content-type"]], ["/v1/traces", "application/x-protobuf"]);
        assert!(!span.whole.contains(CANARY), "{}", span.whole);
    }
}

/// Starts an agent that has a secret in its URL and one in its headers, and a receiver that it trusts.
fn start_with_secrets(
    server: &Postgres,
    protocol: &str,
    path: &str,
    arguments: &str,
) -> (Agent, OtlpReceiver) {
    let mut launch = Launch::new(server, &format!("--collector lean --min-precise-duration 0s {arguments}"));
    let certificates = Certificates::new(launch.home(), "receiver").unwrap();
    let receiver = OtlpReceiver::start(protocol, 1, Some(&certificates));
    let variables = [
        ("YAGPCC_OTLP_ENDPOINT", format!("https://ann:{CANARY}@localhost:{}{path}", receiver.port)),
        ("YAGPCC_LOG", "debug,aya=off,ureq=off".into()),
        ("SSL_CERT_FILE", certificates.authority.display().to_string()),
        ("OTEL_EXPORTER_OTLP_HEADERS", format!("x-api-key={CANARY}%2F1")),
        ("OTEL_SERVICE_NAME", "orders-db".into()),
        ("OTEL_RESOURCE_ATTRIBUTES", "service.name=weaker,team=back%20office".into()),
    ];
    launch.environment.extend(variables.map(|(name, value)| (name.into(), value)));
    (launch.start(), receiver)
}

#[test]
fn both_protocols_send_secrets_through_tls_and_keep_them_out_of_the_log() {
    let _turn = together();
    let server = Postgres::start(15, &[]);
    let exports = [
        start_with_secrets(&server, "grpc", "", "--otlp-protocol grpc --redact-constants"),
        start_with_secrets(&server, "http", &format!("/otlp?key={CANARY}"), ""),
    ];
    let mut client = server.connect();
    client.run("select 1");
    for (_, receiver) in &exports {
        let span = receiver.span("SELECT");
        assert_eq!(span.headers["authorization"], "Basic YW5uOmNhbmFyeQ==");
        assert_eq!(span.headers["x-api-key"], "canary/1");
        assert_eq!([&span.resource["service.name"], &span.resource["team"]], ["orders-db", "back office"]);
    }
    check_each_execution_has_its_parent(&exports[0].1, &mut client);
    assert_eq!(exports[1].1.span("SELECT pg_am").path, "/otlp/v1/traces?key=canary");

    client.run("create table unwelcome ()");
    for ((agent, _), status) in exports.iter().zip(["InvalidArgument", "400 Bad Request"]) {
        let log = eventually("the refusal", || Some(agent.log()).filter(|log| log.contains("did not take")));
        assert!(log.contains(status), "{log}");
        assert!(counted(agent, "dropped") > 0);
        assert!(!log.contains(CANARY) && !log.contains("YW5uOmNhbmFyeQ"), "{log}");
    }
}

#[test]
fn a_bad_endpoint_stops_the_start_and_is_not_quoted() {
    let _turn = together();
    let launch =
        Launch::watching([], "--collector procfs").with("--otlp-endpoint", format!("ann:{CANARY}@receiver"));
    let error = printed(&launch.subcommand("serve").output().unwrap()).unwrap_err();
    assert!(error.contains("--otlp-endpoint is a URL that begins with http://"), "{error}");
    assert!(!error.contains(CANARY), "{error}");
}
