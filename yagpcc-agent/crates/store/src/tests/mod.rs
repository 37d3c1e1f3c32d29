//! Reports in, and what the store then holds and publishes.

mod inherited;
mod parallel;
mod sums;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use yagpcc_model::{
    Bucket, CommandRange, Distribution, Executor, FinishedQuery, HostReport, HostSlices, LockSnapshot,
    LockWait, Login, Metric, Metrics, Owner, PackedSlices, Quality, QueryRecord, QuerySerial, Report,
    SegmentConfig, SegmentKey, ServerInfo, SessionKey, SessionRef, SessionUsage, SliceReport, StackEnd,
    Statement, StatementStatus, StepKind, StoreSubscriber, Timestamp, Usage, WatchedSegment,
};

use crate::Store;

/// What the store has published.
#[derive(Default)]
struct Published {
    /// How many top-level statements have ended.
    statements: u64,
    /// The CPU time of all usage.
    cpu: u64,
    /// The last revision of each statement.
    revisions: BTreeMap<i32, Arc<Statement>>,
    /// The calls of all estimates.
    estimated: u64,
    /// The last state of each bucket, by the `ccnt` of its first statement.
    buckets: BTreeMap<i32, Bucket>,
}

struct Recorder(Arc<Mutex<Published>>);

impl StoreSubscriber for Recorder {
    fn on_finished(&mut self, query: FinishedQuery, _: QuerySerial) {
        self.0.lock().statements += u64::from(query.statement.depth == 0);
    }

    fn on_revised(&mut self, query: FinishedQuery) {
        self.0.lock().revisions.insert(query.statement.key.ccnt, Arc::clone(query.statement));
    }

    fn on_estimate(&mut self, estimate: &Bucket) {
        self.0.lock().estimated += estimate.timing.calls;
    }

    fn on_bucket(&mut self, bucket: &Bucket) {
        self.0.lock().buckets.insert(bucket.first_key.ccnt, bucket.clone());
    }

    fn on_usage(&mut self, _: &Owner, usage: &Usage) {
        self.0.lock().cpu += usage.cpu();
    }
}

fn subscribe(store: &mut Store) -> Arc<Mutex<Published>> {
    let published = Arc::default();
    store.subscribe(Recorder(Arc::clone(&published)));
    published
}

const SESSION: SessionKey = SessionKey { id: 7, epoch: 1000 };
const MILLISECOND: u64 = 1_000_000;

fn store() -> Store {
    let mut store = Store::new(Duration::from_millis(100));
    let login = Login { started: Some(Timestamp::at_minute(100)), ..Login::default() };
    store.apply(Report::SessionOpened(SESSION, Box::new(login)));
    store
}

fn finish(store: &mut Store, ccnt: i32, text: &str, minute: i64, nanos: u64) {
    let statement = Statement::example(SESSION.query(ccnt), text, Timestamp::at_minute(minute), nanos);
    store.apply(Report::Statement(Arc::new(statement)));
}

fn bucket(store: &Store, ccnt: i32) -> Option<Box<Bucket>> {
    match store.query(SESSION.query(ccnt))? {
        QueryRecord::Aggregated(_, bucket) => Some(bucket),
        QueryRecord::Precise(_) => panic!("{ccnt} is precise"),
    }
}

#[test]
fn the_newest_hundred_thousand_short_statements_find_their_minutes_bucket() {
    let mut store = store();
    for ccnt in 1..=130_000 {
        finish(
            &mut store,
            ccnt,
            ["select 1", "commit"][usize::from(ccnt % 2 == 0)],
            100 + i64::from(ccnt / 20_000),
            5,
        );
    }
    assert!(matches!(store.query(SESSION.query(130_000)), Some(QueryRecord::Precise(_))));
    assert!(bucket(&store, 30_000).is_none());
    for (ccnt, minute, text, calls) in [
        (30_001, 101, "select $1", 10_000),
        (39_999, 101, "select $1", 10_000),
        (40_000, 102, "commit", 10_000),
        (129_999, 106, "select $1", 5_000),
    ] {
        let found = bucket(&store, ccnt).unwrap();
        assert_eq!(
            (found.start.minute(), &*found.sql.text, found.timing.calls),
            (minute, text, calls),
            "{ccnt}"
        );
        assert_eq!(found.metrics[Metric::Elapsed], 5 * calls);
    }
}

#[test]
fn endless_new_shapes_share_a_bucket_and_old_minutes_shed_their_text() {
    let mut store = store();
    for ccnt in 1..=6000 {
        finish(&mut store, ccnt, &format!("select c{ccnt}"), 100, 5);
    }
    let overflow = bucket(&store, 5500).unwrap();
    assert_eq!((&*overflow.sql.text, overflow.timing.calls), ("Other queries", 1000));

    let id = bucket(&store, 1).unwrap().sql.shape.id;
    for ccnt in 7000..7010 {
        finish(&mut store, ccnt, &"x".repeat(1 << 20), i64::from(ccnt), 5);
    }
    let old = bucket(&store, 1).unwrap();
    assert_eq!((old.sql.is_missing(), old.sql.shape.id, old.timing.calls), (true, id, 1));
    assert!(!bucket(&store, 7008).unwrap().sql.is_missing());
}

#[test]
fn a_storm_of_errors_evicts_neither_a_running_statement_nor_a_slow_one() {
    let mut store = store();
    finish(&mut store, 1, "slow", 100, 100 * MILLISECOND);
    let running = Statement::example(SESSION.query(2), "running", Timestamp(0), 0);
    store.apply(Report::Statement(Arc::new(Statement { status: StatementStatus::Started, ..running })));
    let other = SessionKey { id: 8, ..SESSION };
    for ccnt in 0..20_000 {
        let failed = Statement::example(other.query(ccnt), "bad", Timestamp(0), 5);
        store.apply(Report::Statement(Arc::new(Statement { status: StatementStatus::Failed, ..failed })));
    }
    // The first ten errors stay too, as examples.
    assert_eq!(store.precise().count(), 5_012);
    assert!(
        [1, 2].iter().all(|&ccnt| matches!(store.query(SESSION.query(ccnt)), Some(QueryRecord::Precise(_))))
    );
    assert!(matches!(store.query(other.query(10)), Some(QueryRecord::Aggregated(..))));
}

fn report_usage(store: &mut Store, minute: i64, cpu: u64, rss: u64) {
    let mut metrics = Metrics::default();
    metrics[Metric::Cpu] = cpu;
    metrics[Metric::Rss] = rss;
    let observed = Timestamp::at_minute(minute);
    let quality = Quality::default();
    let usage =
        SessionUsage { session: SESSION, observed, metrics, quality, lost_records: 0, in_transaction: false };
    store.apply(Report::Usage(Box::new(usage)));
}

#[test]
fn the_last_hour_slides_even_while_the_session_is_idle() {
    let mut store = store();
    report_usage(&mut store, 100, 10, 900);
    report_usage(&mut store, 130, 25, 300);
    report_usage(&mut store, 130, 30, 200);
    for (minute, expected) in [(160, [30, 900]), (161, [20, 300]), (190, [20, 300]), (191, [0, 0])] {
        store.tick(Timestamp::at_minute(minute));
        let session = store.session(SESSION).unwrap();
        assert_eq!(
            [Metric::Cpu, Metric::Rss].map(|metric| session.last_hour()[metric]),
            expected,
            "{minute}"
        );
        assert_eq!([Metric::Cpu, Metric::Rss].map(|metric| session.total[metric]), [30, 900]);
    }
}

#[test]
fn work_from_before_the_agent_started_is_not_taken_for_the_last_hours() {
    let mut store = store();
    report_usage(&mut store, 500, 1000, 0);
    report_usage(&mut store, 501, 1007, 0);
    let session = store.session(SESSION).unwrap();
    assert_eq!((session.total[Metric::Cpu], session.last_hour()[Metric::Cpu]), (1007, 7));
    let details_at =
        |minute| store.session_details(session, StackEnd::Outermost, "", Timestamp::at_minute(minute));
    assert!(details_at(559).is_last_hour_partial && !details_at(560).is_last_hour_partial);
}

/// With a coordinator, and the executor of [`SliceReport::example`] on segment 0.
fn cluster() -> Store {
    let mut store = store();
    let coordinator = ServerInfo {
        epoch: Some(SESSION.epoch),
        segment: Some(SegmentKey::COORDINATOR),
        probed: true,
        ..ServerInfo::default()
    };
    let id = SliceReport::example(0, 1, 0, StatementStatus::Done, 0).executor;
    let executor = Executor {
        id,
        session: SessionRef { id: SESSION.id, cluster_start: None, epoch: None, seen: Timestamp(0) },
        owner: Arc::default(),
    };
    store.apply(Report::ExecutorJoined(Arc::new(executor)));
    store.apply(Report::Servers(vec![coordinator]));
    store
}

fn work(store: &mut Store, ccnt: i32, status: StatementStatus, cpu: u64) {
    store.apply(Report::Slice(Box::new(SliceReport::example(0, 1, ccnt, status, cpu))));
}

/// Returns its CPU time as the store then has it.
fn report(
    store: &mut Store,
    depth: u32,
    [first, last]: [i32; 2],
    status: StatementStatus,
    nanos: u64,
) -> u64 {
    let mut statement =
        Statement::example(SESSION.query(first), "select 1", Timestamp::at_minute(100), nanos);
    statement.depth = depth;
    statement.status = status;
    statement.distribution = Some(Distribution::new(SegmentKey::COORDINATOR, CommandRange { first, last }));
    store.apply(Report::Statement(Arc::new(statement)));
    cpu(store, first)
}

fn cpu(store: &Store, ccnt: i32) -> u64 {
    match store.query(SESSION.query(ccnt)).unwrap() {
        QueryRecord::Precise(statement) => statement.total()[Metric::Cpu],
        QueryRecord::Aggregated(_, bucket) => bucket.metrics[Metric::Cpu],
    }
}

#[test]
fn late_work_reaches_a_bucket_and_a_kept_statement_once() {
    let mut store = cluster();
    report(&mut store, 0, [1, 2], StatementStatus::Done, 1);
    work(&mut store, 2, StatementStatus::Done, 10);
    assert_eq!(cpu(&store, 1), 10, "while it is its session's latest");

    work(&mut store, 4, StatementStatus::Started, 100);
    assert_eq!(report(&mut store, 0, [3, 4], StatementStatus::Done, 1), 100);
    report(&mut store, 0, [5, 5], StatementStatus::Done, 200 * MILLISECOND);
    work(&mut store, 4, StatementStatus::Done, 300);
    work(&mut store, 2, StatementStatus::Done, 1);
    assert_eq!([1, 2, 3, 4, 5].map(|ccnt| cpu(&store, ccnt)), [11, 11, 300, 300, 0]);
    store.apply(Report::Collector(Box::default()));
    assert_eq!(store.session(SESSION).unwrap().total[Metric::Cpu], 311);
}

#[test]
fn either_count_of_a_simple_query_finds_it_after_its_session_is_forgotten() {
    let mut store = cluster();
    // The first was seen while it was being planned, and so has its first count for a key.
    // The last is nested, and only its key finds it.
    for (key, first, last, depth) in [(2, 2, 3, 0), (6, 5, 6, 0), (8, 7, 8, 1)] {
        let mut statement = Statement::example(SESSION.query(key), "select 1", at(0), 200 * MILLISECOND);
        statement.depth = depth;
        statement.distribution =
            Some(Distribution::new(SegmentKey::COORDINATOR, CommandRange { first, last }));
        store.apply(Report::Statement(Arc::new(statement)));
    }
    store.apply(Report::SessionClosed(SESSION));
    store.apply(Report::ExecutorLeft(SliceReport::example(0, 1, 0, StatementStatus::Done, 0).executor));
    store.tick(at(0));
    store.tick(at(60_000));
    let found =
        [1, 2, 3, 4, 5, 6, 7, 8].map(|ccnt| store.query(SESSION.query(ccnt)).map(|record| record.key().ccnt));
    assert_eq!(found, [None, Some(2), Some(2), None, Some(6), Some(6), None, Some(8)]);
}

#[test]
fn a_long_loop_of_dispatches_loses_none_and_keeps_its_open_frames_apart() {
    let mut store = cluster();
    let long = 200 * MILLISECOND;
    for ccnt in 2..=20_000 {
        work(&mut store, ccnt, StatementStatus::Done, 1);
        if ccnt % 500 == 0 {
            report(&mut store, 0, [1, ccnt], StatementStatus::Started, long);
            if ccnt > 10_100 {
                report(&mut store, 1, [10_101, ccnt], StatementStatus::Started, long);
            }
        }
    }
    assert_eq!(report(&mut store, 1, [10_101, 20_000], StatementStatus::Done, long), 9_900);
    assert_eq!(report(&mut store, 0, [1, 20_000], StatementStatus::Done, long), 19_999);
}

#[test]
fn a_plan_that_is_sent_under_a_nested_statements_count_is_not_that_statements() {
    let mut store = cluster();
    let long = 200 * MILLISECOND;
    report(&mut store, 1, [3, 3], StatementStatus::Done, long);
    report(&mut store, 0, [1, 3], StatementStatus::Started, long);
    let mut later = SliceReport::example(0, 1, 3, StatementStatus::Started, 50);
    later.stats.began = Timestamp::at_minute(101);
    later.stats.observed = Timestamp::at_minute(101);
    store.apply(Report::Slice(Box::new(later)));
    assert_eq!([1, 3].map(|ccnt| cpu(&store, ccnt)), [50, 0]);
    assert!(store.is_running(SESSION.query(3)) && !store.is_running(SESSION.query(4)));
}

/// This many milliseconds into the statements of these tests.
fn at(millis: u64) -> Timestamp {
    Timestamp::at_minute(100).plus_nanos(millis * MILLISECOND)
}

/// Reports a step that ran from one millisecond to another under count 3.
fn report_step(store: &mut Store, key: i32, kind: StepKind, millis: std::ops::Range<u64>) {
    let nanos = (millis.end - millis.start) * MILLISECOND;
    let mut statement = Statement::example(SESSION.query(key), "step", at(millis.start), nanos);
    statement.depth = 1;
    let mut distribution = Distribution::new(SegmentKey::COORDINATOR, CommandRange { first: 3, last: 3 });
    distribution.step_kind = kind;
    statement.distribution = Some(distribution);
    store.apply(Report::Statement(Arc::new(statement)));
}

/// Reports slices from another host, with an entry under count 3 for each slice, span and CPU time.
fn report_remote(store: &mut Store, entries: &[(i32, std::ops::Range<u64>, u64)]) {
    let mut packed = PackedSlices { clock_offset: 1000, ..PackedSlices::default() };
    for (slice, millis, cpu) in entries {
        let mut work = SliceReport::example(0, *slice, 3, StatementStatus::Done, *cpu);
        work.stats.began = at(millis.start);
        work.stats.observed = at(millis.end);
        packed.add(&work);
    }
    let session = SessionRef { id: SESSION.id, cluster_start: None, epoch: None, seen: Timestamp(0) };
    let finished = vec![HostSlices { session, ccnt: 3, slices: Arc::new(packed) }];
    store.apply(Report::Host(Box::new(HostReport { host: "sdw".into(), finished, ..HostReport::default() })));
}

#[test]
fn steps_that_share_a_count_each_have_their_own_work_whenever_it_is_reported() {
    for reported_after in 0..=4 {
        let mut store = cluster();
        for turn in 0..=4 {
            if turn == reported_after {
                // The host's clock is 2 ms early, and the last share is the commit's.
                let entries = [(1, 0..598, 1), (0, 198..398, 20), (0, 398..598, 300), (0, 898..899, 4000)];
                report_remote(&mut store, &entries);
            }
            match turn {
                0 => report_step(&mut store, 101, StepKind::Utility, 200..400),
                1 => report_step(&mut store, 102, StepKind::Utility, 400..600),
                2 => report_step(&mut store, 103, StepKind::Cursor { interrupted: Some(at(200)) }, 0..800),
                3 => _ = report(&mut store, 0, [1, 3], StatementStatus::Done, 900 * MILLISECOND),
                _ => {}
            }
        }
        assert_eq!([103, 101, 102, 1].map(|key| cpu(&store, key)), [1, 20, 300, 4321], "{reported_after}");
    }
}

#[test]
fn a_session_keeps_the_late_work_of_the_gang_that_it_lost_and_none_of_its_keys() {
    let mut store = cluster();
    let renamed = SessionKey { id: 9, ..SESSION };
    report(&mut store, 0, [1, 2], StatementStatus::Done, 1);
    store.apply(Report::SessionRenamed(SESSION, renamed.id));
    work(&mut store, 2, StatementStatus::Failed, 10);
    store.apply(Report::Collector(Box::default()));
    assert_eq!(store.session(renamed).unwrap().total[Metric::Cpu], 10);
    assert!(store.query(renamed.query(1)).is_none());
}

#[test]
fn a_lost_gang_that_runs_on_is_an_orphan_with_its_statement_and_its_work_is_counted_once() {
    for is_closed in [false, true] {
        let mut store = cluster();
        let renamed = SessionKey { id: 9, ..SESSION };
        let now = Timestamp::now();
        let published = subscribe(&mut store);
        work(&mut store, 2, StatementStatus::Started, 10);
        report(&mut store, 0, [1, 2], StatementStatus::Failed, 1);
        store.apply(Report::SessionRenamed(SESSION, renamed.id));
        store.tick(now);
        if is_closed {
            store.apply(Report::SessionClosed(renamed));
        }
        for (seconds, cpu) in [(1, 20), (3, 30), (4, 40)] {
            work(&mut store, 2, StatementStatus::Started, cpu);
            store.tick(now.plus_nanos(seconds * 1000 * MILLISECOND));
        }
        let orphan = store.session(SESSION).unwrap();
        let statement =
            orphan.shown(StackEnd::Outermost).map(|shown| (shown.key.ccnt, shown.total()[Metric::Cpu]));
        assert_eq!((orphan.state().name, statement), ("orphaned", Some((1, 40))), "{is_closed}");

        store.tick(now.plus_nanos(5000 * MILLISECOND));
        assert_eq!(published.lock().cpu, 40, "{is_closed}");
    }
}

#[test]
fn a_polled_executor_that_is_found_before_its_coordinators_restart_joins_the_new_epoch() {
    let mut store = cluster();
    let restarted = SESSION.epoch + 60;
    // The first is older than the restart, and the second has a session that was still listed.
    for (segment, id, seen) in [(4, 8, restarted - 1), (5, SESSION.id, restarted), (6, 9, restarted)] {
        let seen = Timestamp(i64::from(seen) * 1_000_000_000);
        let session = SessionRef { id, cluster_start: None, epoch: None, seen };
        let id = SliceReport::example(segment, 1, 0, StatementStatus::Done, 0).executor;
        store.apply(Report::ExecutorJoined(Arc::new(Executor { id, session, owner: Arc::default() })));
    }
    let segment = Some(SegmentKey::COORDINATOR);
    let coordinator = ServerInfo { pid: 2, epoch: Some(restarted), segment, ..ServerInfo::default() };
    store.apply(Report::Servers(vec![coordinator]));
    let moved = store.executors(|key| key.epoch == restarted);
    assert_eq!(moved.iter().map(|executor| executor.id.segment.index).collect::<Vec<_>>(), [6]);
}

#[test]
fn work_that_began_before_the_agent_raises_no_finding_while_its_coordinator_is_unknown() {
    for (watched_since, is_expected) in [(Timestamp::now(), false), (Timestamp(0), true)] {
        let mut store = Store::new(Duration::ZERO);
        let segment = Some(SegmentKey { index: 0, dbid: 2 });
        store.apply(Report::Servers(vec![ServerInfo { segment, watched_since, ..ServerInfo::default() }]));
        let work = SliceReport::example(0, 1, 3, StatementStatus::Started, 5000 * MILLISECOND);
        let session = SessionRef { id: SESSION.id, cluster_start: None, epoch: None, seen: Timestamp(0) };
        store.apply(Report::ExecutorJoined(Arc::new(Executor {
            id: work.executor,
            session,
            owner: Arc::default(),
        })));
        store.apply(Report::Slice(Box::new(work)));
        for second in 0..20 {
            store.tick(at(1000 * second));
        }
        assert_eq!(store.unplaced_work().is_some(), is_expected);
    }
}

#[test]
fn nothing_is_recorded_of_a_backend_that_is_claimed_after_its_first_statement() {
    let mut store = store();
    let published = subscribe(&mut store);
    finish(&mut store, 1, Login::IDENTIFYING_STATEMENT, 100, 5);
    store.claim_backend(0, Timestamp::at_minute(100));
    finish(&mut store, 2, "set search_path = pg_catalog", 100, 5);
    assert_eq!(published.lock().statements, 0);

    // The pid is the same, and the start is not.
    let other = SessionKey { id: 8, ..SESSION };
    let login = Login { started: Some(Timestamp::at_minute(101)), ..Login::default() };
    store.apply(Report::SessionOpened(other, Box::new(login)));
    let statement = Statement::example(other.query(1), "select 1", Timestamp::at_minute(101), 5);
    store.apply(Report::Statement(Arc::new(statement)));
    assert_eq!(published.lock().statements, 1);
}

#[test]
fn a_connection_with_the_agents_name_is_listed_only_once_it_does_something_else() {
    let mut store = store();
    let key = SessionKey { id: 8, ..SESSION };
    let login = Login {
        application: Login::AGENT_APPLICATION.into(),
        backend_type: Login::CLIENT.into(),
        ..Login::default()
    };
    store.apply(Report::SessionOpened(key, Box::new(login)));
    let is_listed = |store: &Store| store.sessions().any(|it| it.key == key && !it.is_system(&[]));
    assert!(!is_listed(&store));
    for (ccnt, text, is_expected) in [
        (1, Login::IDENTIFYING_STATEMENT, false),
        (2, "select 1", true),
        (3, Login::IDENTIFYING_STATEMENT, true),
    ] {
        store.apply(Report::Statement(Arc::new(Statement::example(key.query(ccnt), text, at(0), 5))));
        assert_eq!(is_listed(&store), is_expected, "after statement {ccnt}");
    }
}

#[test]
fn a_users_batch_that_ends_with_the_identifying_statement_is_recorded() {
    let mut store = store();
    let published = subscribe(&mut store);
    let mut batch = Statement::example(SESSION.query(1), Login::IDENTIFYING_STATEMENT, at(0), 5);
    batch.quality.batch = true;
    store.apply(Report::Statement(Arc::new(batch)));
    assert_eq!(published.lock().statements, 1);
}

/// Has the host "sdw" follow segment 0, and report that it has got as far as `through`.
fn report_progress(store: &mut Store, through: Timestamp) {
    let segment = WatchedSegment { segment: SegmentKey { index: 0, dbid: 2 }, port: 1, since: Timestamp(0) };
    let report =
        HostReport { host: "sdw".into(), segments: Some(vec![segment]), through, ..HostReport::default() };
    store.apply(Report::Host(Box::new(report)));
}

#[test]
fn a_statement_outlasts_the_limit_until_a_late_host_has_reported() {
    let mut store = cluster();
    let published = subscribe(&mut store);
    report_progress(&mut store, Timestamp(1));
    store.tick(at(0));
    for ccnt in 3..=10_100 {
        report(&mut store, 0, [ccnt, ccnt], StatementStatus::Done, 200 * MILLISECOND);
    }
    report_remote(&mut store, &[(1, 0..100, 77)]);
    assert_eq!(published.lock().revisions[&3].total()[Metric::Cpu], 77);

    report_progress(&mut store, at(1000));
    store.tick(at(1000));
    assert_eq!(store.precise().count(), 10_000);
}

#[test]
fn what_the_catalog_has_read_waits_for_the_collectors_report() {
    let mut store = Store::new(Duration::ZERO);
    let segment = SegmentConfig {
        key: SegmentKey::COORDINATOR,
        is_primary: true,
        is_up: true,
        host: "cdw".into(),
        port: 1,
        data_directory: "".into(),
        is_stopped_here: false,
    };
    store.apply(Report::Topology(0, vec![segment.clone()]));
    let waits = vec![(SESSION, LockWait { blocker: 9, ..LockWait::default() })];
    store.apply(Report::Locks(LockSnapshot { postmaster: 0, taken: at(0), waits, lacks_segments: false }));

    store.apply(Report::Servers(vec![ServerInfo::default()]));
    store.apply(Report::SessionOpened(SESSION, Box::default()));
    assert_eq!(*store.servers().iter().next().unwrap().segments, [segment]);
    assert_eq!(store.session(SESSION).unwrap().state().lock.map(|lock| lock.blocker), Some(9));
}
