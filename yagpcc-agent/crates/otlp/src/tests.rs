//! Reports go into a real store, and spans come out.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use opentelemetry::trace::{SpanId, Status};
use opentelemetry_sdk::trace::SpanData;
use parking_lot::Mutex;
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
    time::timeout,
};
use yagpcc_model::{
    CommandRange, Distribution, Executor, Failure, HostReport, Metric, MetricSet, Report, SegmentConfig,
    SegmentKey, ServerInfo, SessionKey, SessionRef, SliceReport, Statement, StatementStatus, Timestamp,
    WatchedSegment,
};
use yagpcc_store::SharedStore;

use crate::{
    Endpoint, Protocol, SpanExport,
    pending::{Due, MAX_WAITING_BYTES, PendingStatements, SpanSubscriber},
    queue::{MAX_BATCH_BYTES, MAX_QUEUED_BYTES, queue},
    span::make_span,
};

const SESSION: SessionKey = SessionKey { id: 7, epoch: 1000 };
const SEGMENT: WatchedSegment =
    WatchedSegment { segment: SegmentKey { index: 0, dbid: 2 }, port: 6000, since: Timestamp(0) };
const TRACE: &str = "5e0c63257de34c92bf9efcd03927272e";
const PARENT: &str = "7a2d1f09c4b8e365";
const SLOW: u64 = 200_000_000;
const QUICK: u64 = 1000;

/// A store that folds what takes under 100 ms, with the subscriber on it.
struct Rig {
    store: SharedStore,
    pending: Arc<Mutex<PendingStatements>>,
    /// No statement has come before this. Waits count from it, so that a slow machine changes no result.
    began: Instant,
}

impl Rig {
    fn new() -> Self {
        let store = SharedStore::new(Duration::from_millis(100));
        let pending = Arc::default();
        store.subscribe(SpanSubscriber(Arc::clone(&pending)));
        store.apply(Report::SessionOpened(SESSION, Box::default()));
        Self { store, pending, began: Instant::now() }
    }

    /// A cluster of one segment, whose host is 30 s behind with its reports.
    fn greenplum() -> Self {
        let rig = Self::new();
        let session = SessionRef { id: SESSION.id, cluster_start: None, epoch: None, seen: Timestamp(0) };
        let id = SliceReport::example(0, 1, 0, StatementStatus::Done, 0).executor;
        rig.store.apply(Report::ExecutorJoined(Arc::new(Executor { id, session, owner: Arc::default() })));
        rig.store.apply(Report::Servers(vec![ServerInfo {
            epoch: Some(SESSION.epoch),
            segment: Some(SegmentKey::COORDINATOR),
            probed: true,
            ..ServerInfo::default()
        }]));
        let segment = SegmentConfig {
            key: SEGMENT.segment,
            is_primary: true,
            is_up: true,
            host: "sdw1".into(),
            port: SEGMENT.port,
            data_directory: "/data/0".into(),
            is_stopped_here: false,
        };
        rig.store.apply(Report::Topology(0, vec![segment]));
        rig.report_progress(seconds_ago(30));
        rig
    }

    /// Has the segment's host say that it has reported everything up to that time.
    fn report_progress(&self, through: Timestamp) {
        let segments = Some(vec![SEGMENT]);
        let report = HostReport { host: "sdw1".into(), segments, through, ..HostReport::default() };
        self.store.apply(Report::Host(Box::new(report)));
    }

    fn report(&self, statement: Statement) {
        self.store.apply(Report::Statement(Arc::new(statement)));
    }

    fn report_work(&self, ccnt: i32, status: StatementStatus, cpu: u64) {
        self.store.apply(Report::Slice(Box::new(SliceReport::example(0, 1, ccnt, status, cpu))));
    }

    /// The spans of the statements that are due, in the order of their keys.
    fn spans(&self, due: Due) -> Vec<SpanData> {
        let store = self.store.read();
        let mut statements = self.pending.lock().take_due(due, &store, "db1");
        statements.sort_by_key(|due| due.statement.key);
        statements.iter().map(|due| make_span(due, "db1")).collect()
    }

    fn spans_at_once(&self) -> Vec<SpanData> {
        self.spans(Due::By(self.began))
    }

    fn span_of(statement: Statement) -> SpanData {
        let rig = Self::new();
        rig.report(statement);
        rig.spans_at_once().pop().unwrap()
    }
}

fn seconds_ago(seconds: i64) -> Timestamp {
    Timestamp(Timestamp::now().0 - seconds * 1_000_000_000)
}

fn in_seconds(seconds: u64) -> Due {
    Due::By(Instant::now() + Duration::from_secs(seconds))
}

fn statement(ccnt: i32, text: &str, nanos: u64) -> Statement {
    Statement::example(SESSION.query(ccnt), text, Timestamp::at_minute(100), nanos)
}

fn nested(ccnt: i32, parent: i32, depth: u32, nanos: u64) -> Statement {
    Statement { parent: Some(parent), depth, ..statement(ccnt, "select 1", nanos) }
}

fn distributed(ccnt: i32, submitted: Timestamp) -> Statement {
    let commands = CommandRange { first: ccnt, last: ccnt };
    let distribution = Some(Distribution::new(SegmentKey::COORDINATOR, commands));
    Statement { distribution, ..Statement::example(SESSION.query(ccnt), "select 1", submitted, SLOW) }
}

fn traced(flags: &str) -> String {
    format!("call p() /*traceparent='00-{TRACE}-{PARENT}-{flags}',tracestate='a%3D1'*/")
}

fn attribute(span: &SpanData, key: &str) -> Option<String> {
    let found = span.attributes.iter().find(|attribute| attribute.key.as_str() == key);
    found.map(|attribute| attribute.value.to_string())
}

fn is_partial(span: &SpanData, key: &str) -> bool {
    attribute(span, "yagpcc.partial").is_some_and(|keys| keys.contains(&format!("\"{key}\"")))
}

#[test]
fn only_a_statement_that_is_kept_by_itself_has_a_span() {
    let rig = Rig::new();
    rig.report(statement(1, &traced("01"), QUICK));
    rig.report(statement(2, "vacuum t", SLOW));
    let names: Vec<_> = rig.spans_at_once().into_iter().map(|span| span.name).collect();
    assert_eq!(names, ["VACUUM t"]);
    assert!(rig.pending.lock().holds_nothing());
}

#[test]
fn a_missing_metric_is_left_out_and_an_inexact_one_is_named() {
    let mut marked = statement(1, "select 1", SLOW);
    marked.quality.missing = MetricSet::WAL;
    marked.quality.partial = Metric::Rows.into();
    marked.quality.sampled = Metric::UserCpu.into();
    let span = Rig::span_of(marked);
    assert_eq!(attribute(&span, "yagpcc.cost.wal_bytes"), None);
    assert_eq!(attribute(&span, "yagpcc.cost.spill_bytes").unwrap(), "0");
    assert_eq!(attribute(&span, "yagpcc.partial").unwrap(), r#"["yagpcc.cost.rows_count"]"#);
    assert_eq!(attribute(&span, "yagpcc.estimated").unwrap(), r#"["yagpcc.cost.user_cpu_ns"]"#);
}

#[test]
fn a_batch_and_a_statement_without_a_text_have_names_too() {
    let batch = Rig::span_of(Statement { calls: 3, ..statement(1, "insert into t values (1)", 3 * SLOW) });
    assert_eq!(batch.name, "BATCH INSERT t");
    assert_eq!(attribute(&batch, "db.operation.batch.size").unwrap(), "3");
    assert_eq!(Rig::span_of(statement(1, "select 1; commit", SLOW)).name, "BATCH");
    assert_eq!(Rig::span_of(statement(1, "", SLOW)).name, "postgresql");
}

#[test]
fn an_error_without_a_code_is_one_and_an_unseen_end_is_none() {
    let failure = Some(Box::new(Failure { sqlstate: String::new(), message: "killed".into() }));
    let failed = Statement { status: StatementStatus::Failed, ..statement(1, "select 1", SLOW) };
    let died = Rig::span_of(Statement { failure, ..failed.clone() });
    assert_eq!(died.status, Status::error(""));
    assert_eq!(attribute(&died, "error.type").unwrap(), "_OTHER");
    assert_eq!(attribute(&died, "db.response.status_code"), None);

    let mut unseen = failed;
    unseen.quality.outcome_missing = true;
    let unseen = Rig::span_of(unseen);
    assert_eq!(unseen.status, Status::Unset);
    assert_eq!(attribute(&unseen, "yagpcc.outcome_missing").unwrap(), "true");
}

#[test]
fn an_unsampled_parent_is_still_the_parent_and_an_invalid_one_is_not() {
    let unsampled = Rig::span_of(statement(1, &traced("00"), SLOW));
    assert_eq!(unsampled.parent_span_id.to_string(), PARENT);
    assert_eq!(unsampled.span_context.trace_state().header(), "");
    assert_eq!(attribute(&unsampled, "yagpcc.trace_unsampled").unwrap(), "true");

    let invalid = Rig::span_of(statement(1, &traced("xx"), SLOW));
    assert_eq!(invalid.parent_span_id, SpanId::INVALID);
    assert!(invalid.span_context.is_valid());
    assert_ne!(invalid.span_context.trace_id().to_string(), TRACE);
}

#[test]
fn a_nested_statement_is_the_child_of_its_nearest_ancestor_that_has_a_span() {
    let rig = Rig::new();
    let caught_error = |statement| Statement { status: StatementStatus::Failed, ..statement };
    rig.report(caught_error(nested(3, 2, 2, QUICK)));
    rig.report(nested(2, 1, 1, QUICK));
    rig.report(statement(1, &traced("01"), SLOW));
    rig.report(caught_error(nested(5, 4, 1, QUICK)));
    rig.report(statement(4, &traced("01"), QUICK));

    let [top_level] = &rig.spans_at_once()[..] else { panic!("only the nested ones wait") };
    let [under_slow, under_quick] = &rig.spans(in_seconds(1))[..] else { panic!("both are due") };
    assert_eq!(under_slow.parent_span_id, top_level.span_context.span_id());
    assert_eq!(under_slow.span_context.trace_id().to_string(), TRACE);
    assert_eq!(under_quick.parent_span_id.to_string(), PARENT);
    assert!(rig.pending.lock().holds_nothing());
}

#[test]
fn a_step_is_exported_into_the_trace_of_a_statement_that_still_runs() {
    for text in [&*traced("01"), "call p()"] {
        let rig = Rig::new();
        rig.report(Statement { status: StatementStatus::Started, ..statement(1, text, SLOW) });
        rig.report(nested(2, 1, 1, SLOW));
        let step = rig.spans(in_seconds(1)).pop().unwrap();
        rig.report(statement(1, text, 2 * SLOW));
        let top_level = rig.spans_at_once().pop().unwrap().span_context;
        assert_eq!(step.span_context.trace_id(), top_level.trace_id());
        assert_eq!(step.parent_span_id, top_level.span_id());
    }
}

#[test]
fn a_span_waits_for_its_segments_and_has_their_work_once() {
    let rig = Rig::greenplum();
    rig.report(distributed(1, seconds_ago(20)));
    assert!(rig.spans_at_once().is_empty(), "the host is behind");
    rig.report_work(1, StatementStatus::Started, 4);
    rig.report_progress(Timestamp::now());
    assert!(rig.spans_at_once().is_empty(), "a segment is still at work");
    rig.report_work(1, StatementStatus::Done, 9);
    let span = rig.spans_at_once().pop().unwrap();
    assert_eq!(attribute(&span, "yagpcc.cost.cpu_ns").unwrap(), "9");
    assert!(!is_partial(&span, "yagpcc.cost.cpu_ns"));

    rig.report_work(1, StatementStatus::Done, 1);
    assert!(rig.spans(Due::Everything).is_empty());
    assert!(rig.pending.lock().holds_nothing());
}

#[test]
fn a_span_that_can_wait_no_longer_says_what_it_lacks() {
    let rig = Rig::greenplum();
    rig.report(distributed(1, seconds_ago(20)));
    let lacking = rig.spans(in_seconds(60)).pop().unwrap();
    assert_eq!(attribute(&lacking, "yagpcc.missing_hosts").unwrap(), r#"["sdw1"]"#);
    assert!(is_partial(&lacking, "yagpcc.cost.cpu_ns") && !is_partial(&lacking, "yagpcc.cost.elapsed_ns"));

    rig.report_work(2, StatementStatus::Started, 4);
    rig.report(distributed(2, seconds_ago(10)));
    rig.report_progress(Timestamp::now());
    let still_running = rig.spans(in_seconds(60)).pop().unwrap();
    assert_eq!(attribute(&still_running, "yagpcc.missing_hosts"), None);
    assert!(is_partial(&still_running, "yagpcc.cost.cpu_ns"));
}

#[test]
fn waiting_statements_are_bounded_in_bytes_and_the_rest_are_counted() {
    let rig = Rig::new();
    let large = statement(0, &format!("select '{}'", "x".repeat(1 << 20)), SLOW);
    for ccnt in 1..=40 {
        rig.report(Statement { key: SESSION.query(ccnt), ..large.clone() });
    }
    assert_eq!(rig.spans_at_once().len(), (MAX_WAITING_BYTES >> 20) - 1);
    assert_eq!(rig.pending.lock().take_dropped(), 9);
}

#[tokio::test]
async fn queued_spans_are_bounded_in_bytes_until_their_batch_is_done_with() {
    let span = Rig::span_of(statement(1, &format!("select {}", "x, ".repeat(10_000)), SLOW));
    let text = attribute(&span, "db.query.text").unwrap();
    assert!(text.len() < 17_000 && text.ends_with("/* cut */"));
    let (writer, mut reader) = queue();
    let queued = (0..10_000).take_while(|_| writer.push(span.clone())).count();
    assert!((MAX_QUEUED_BYTES / 2..MAX_QUEUED_BYTES).contains(&(queued * text.len())), "{queued}");

    let batch = reader.next_batch().await.unwrap();
    assert!((MAX_BATCH_BYTES / 2..MAX_BATCH_BYTES).contains(&(batch.spans.len() * text.len())));
    assert!(!writer.push(span.clone()));
    drop(batch);
    assert!(writer.push(span));
}

/// Accepts a connection, and reads from it until a span has come.
async fn await_span(listener: &TcpListener) -> TcpStream {
    let (mut connection, _) = listener.accept().await.unwrap();
    let mut request = Vec::new();
    while !String::from_utf8_lossy(&request).contains("db.system.name") {
        assert!(connection.read_buf(&mut request).await.unwrap() > 0);
    }
    connection
}

#[tokio::test]
async fn spans_outlast_a_broken_connection_and_a_stop_gives_up_on_a_silent_one() {
    // It is far longer than any step takes, and shorter than the five minutes of the retries.
    let patience = Duration::from_mins(2);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let endpoint = Endpoint::parse(&url, Some(Protocol::Grpc)).unwrap();
    let rig = Rig::new();
    let export = SpanExport::start(&endpoint, &rig.store, "db1").unwrap();
    let counts = export.counts();
    for ccnt in 1..=3 {
        rig.report(statement(ccnt, "select 1", SLOW));
    }
    drop(timeout(patience, await_span(&listener)).await.unwrap());
    let _silent = timeout(patience, await_span(&listener)).await.expect("the spans are sent again");
    assert_eq!(counts.dropped(), 0);

    timeout(patience, export.close_within(Duration::from_millis(100))).await.unwrap();
    assert_eq!([counts.exported(), counts.dropped()], [0, 3]);
}
