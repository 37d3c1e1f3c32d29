//! What a flood of errors leaves in the store and among the pending writes.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use yagpcc_model::{
    Annotation, AuditMarks, Bucket, CollectorStatus, CommandRange, Distribution, Executor, Failure,
    LiveState, Metric, MetricSet, QueryRecord, Report, SegmentKey, ServerInfo, SessionKey, SessionRef,
    SliceReport, Statement, StatementStatus, Timestamp,
};
use yagpcc_store::SharedStore;

use crate::pending::{BatchLimit, HistorySubscriber, PendingWrites};

const SESSION: SessionKey = SessionKey { id: 7, epoch: 1000 };
const MILLISECOND: u64 = 1_000_000;
const EVERYTHING: BatchLimit = BatchLimit { records: usize::MAX, bytes: usize::MAX };

/// A store that history subscribes to.
struct Subscribed {
    store: SharedStore,
    pending: Arc<Mutex<PendingWrites>>,
}

impl Subscribed {
    fn new() -> Self {
        let store = SharedStore::new(Duration::from_millis(100));
        let pending = Arc::default();
        store.subscribe(HistorySubscriber(Arc::clone(&pending)));
        Self { store, pending }
    }

    fn report(&self, statement: Statement) {
        self.store.apply(Report::Statement(Arc::new(statement)));
    }

    fn take(&self, limit: BatchLimit) -> Vec<QueryRecord> {
        self.store.publish_buckets();
        let taken = self.pending.lock().take(self.store.read().coverage(), "", limit);
        taken.into_iter().map(|(record, _)| record).collect()
    }
}

fn success(ccnt: i32, text: &str, nanos: u64) -> Statement {
    Statement::example(SESSION.query(ccnt), text, Timestamp::at_minute(100), nanos)
}

fn error(ccnt: i32, text: &str, sqlstate: &str, message: &str, nanos: u64) -> Statement {
    let failure = Failure { sqlstate: sqlstate.into(), message: message.into() };
    Statement { status: failure.status(), failure: Some(Box::new(failure)), ..success(ccnt, text, nanos) }
}

fn buckets(records: &[QueryRecord]) -> Vec<&Bucket> {
    let buckets = records.iter().filter_map(|record| match record {
        QueryRecord::Aggregated(_, bucket) => Some(&**bucket),
        QueryRecord::Precise(_) => None,
    });
    buckets.collect()
}

#[test]
fn errors_that_differ_only_in_values_are_ten_examples_and_an_exact_count() {
    let agent = Subscribed::new();
    for ccnt in 1..=25_000 {
        let message = format!("invalid input \"x{ccnt}\" in line {ccnt}");
        agent.report(error(ccnt, &format!("select f({ccnt})"), "22P02", &message, 7));
    }
    agent.report(error(25_001, "select f(0)", "22P02", "worded otherwise", 7));
    agent.report(error(25_002, "select f(0)", "23505", "another code", 7));
    for ccnt in 30_000..30_015 {
        agent.report(error(ccnt, "select f(0)", "57014", "cancelled", 3));
    }
    let records = agent.take(EVERYTHING);

    let examples = records.iter().filter(|record| matches!(record, QueryRecord::Precise(_)));
    let examples: BTreeSet<_> = examples.map(|record| record.key().ccnt).collect();
    assert_eq!(examples, (1..=10).chain([25_001, 25_002]).chain(30_000..30_010).collect());
    let describe = |bucket: &Bucket| {
        let sqlstate = bucket.failure.as_ref().unwrap().sqlstate.clone();
        (bucket.status, sqlstate, bucket.timing.calls, bucket.metrics[Metric::Elapsed])
    };
    assert_eq!(
        buckets(&records).into_iter().map(describe).collect::<Vec<_>>(),
        [
            (StatementStatus::Failed, "22P02".into(), 24_990, 7 * 24_990),
            (StatementStatus::Canceled, "57014".into(), 5, 15)
        ]
    );

    // An old repeat is answered by its bucket, and a recent one by itself.
    let old = agent.store.read().query(SESSION.query(100));
    assert!(
        matches!(old, Some(QueryRecord::Aggregated(_, bucket)) if bucket.status == StatementStatus::Failed)
    );
    assert!(matches!(agent.store.read().query(SESSION.query(25_000)), Some(QueryRecord::Precise(_))));
    assert!(
        agent.store.read().costliest_buckets(10, u32::MAX).is_empty(),
        "the recent ones would be listed twice"
    );
}

#[test]
fn errors_that_are_all_unlike_take_a_bounded_number_of_records() {
    let agent = Subscribed::new();
    for ccnt in 1..=8000 {
        agent.report(error(ccnt, &format!("select c{ccnt}"), &format!("{ccnt:05}"), "no", 7));
    }
    let records = agent.take(EVERYTHING);
    let buckets = buckets(&records);
    assert_eq!((records.len(), buckets.len()), (6001, 5001));
    assert_eq!(buckets.iter().map(|bucket| bucket.timing.calls).sum::<u64>(), 7000);
    assert!(buckets.iter().all(|bucket| bucket.status == StatementStatus::Failed));
}

#[test]
fn news_of_a_folded_error_does_not_store_it_a_second_time() {
    let agent = Subscribed::new();
    for ccnt in 1..=11 {
        agent.report(error(ccnt, "select 1 / 0", "22012", "division by zero", 7));
    }
    agent.take(EVERYTHING);
    for ccnt in [10, 11] {
        agent.store.apply(Report::Annotation(SESSION.query(ccnt), Box::<Annotation>::default()));
    }
    let stored_again: Vec<_> = agent.take(EVERYTHING).iter().map(|record| record.key().ccnt).collect();
    assert_eq!(stored_again, [10]);
}

#[test]
fn a_mark_of_the_audit_does_not_store_a_folded_error_a_second_time() {
    let agent = Subscribed::new();
    for ccnt in 1..=12 {
        agent.report(error(ccnt, "select 1 / 0", "22012", "division by zero", 7));
    }
    agent.take(EVERYTHING);
    let marks = AuditMarks { epoch: SESSION.epoch, partial: MetricSet::PER_PROCESS, ..AuditMarks::default() };
    let status = CollectorStatus { audit_marks: vec![marks], ..CollectorStatus::default() };
    agent.store.apply(Report::Collector(Box::new(status)));
    let stored_again: BTreeSet<_> = agent.take(EVERYTHING).iter().map(|record| record.key().ccnt).collect();
    assert_eq!(stored_again, (1..=10).collect());
}

#[test]
fn a_segments_late_work_reaches_the_bucket_of_a_folded_error_once() {
    let agent = Subscribed::new();
    let session = SessionRef { id: SESSION.id, cluster_start: None, epoch: None, seen: Timestamp(0) };
    let id = SliceReport::example(0, 1, 0, StatementStatus::Done, 0).executor;
    let segment = Some(SegmentKey::COORDINATOR);
    let coordinator = ServerInfo { epoch: Some(SESSION.epoch), segment, ..ServerInfo::default() };
    agent.store.apply(Report::SessionOpened(SESSION, Box::default()));
    agent.store.apply(Report::ExecutorJoined(Arc::new(Executor { id, session, owner: Arc::default() })));
    agent.store.apply(Report::Servers(vec![coordinator]));
    for ccnt in 1..=13 {
        let distribution =
            Some(Distribution::new(SegmentKey::COORDINATOR, CommandRange { first: ccnt, last: ccnt }));
        agent.report(Statement { distribution, ..error(ccnt, "select 1 / n", "22012", "no", 7) });
        agent.store.apply(Report::Slice(Box::new(SliceReport::example(
            0,
            1,
            ccnt,
            StatementStatus::Failed,
            100,
        ))));
    }
    let records = agent.take(EVERYTHING);
    assert_eq!(records.len(), 10 + 1);
    assert_eq!(buckets(&records)[0].metrics[Metric::Cpu], 300);
}

#[test]
fn a_flood_of_slow_errors_evicts_no_other_slow_statement_and_each_is_stored() {
    let agent = Subscribed::new();
    agent.report(success(1, "report", 100 * MILLISECOND));
    agent.report(error(2, "update t", "40P01", "deadlock detected", 100 * MILLISECOND));
    for ccnt in 3..=12_000 {
        agent.report(error(ccnt, "select 1", "57014", "statement timeout", 200 * MILLISECOND));
    }
    for ccnt in [1, 2] {
        assert!(
            matches!(agent.store.read().query(SESSION.query(ccnt)), Some(QueryRecord::Precise(_))),
            "{ccnt}"
        );
    }
    assert_eq!(agent.take(EVERYTHING).len(), 12_000);
}

#[test]
fn a_full_queue_drops_the_least_valuable_and_hands_out_the_most_valuable_first() {
    let agent = Subscribed::new();
    agent.report(success(1, "early report", 100 * MILLISECOND));
    for ccnt in 10..40_010 {
        // Ten in each minute, so that none is folded.
        let observed = Timestamp::at_minute(i64::from(ccnt / 10));
        agent.report(Statement { observed, ..error(ccnt, "select 1 / 0", "22012", "no", 7) });
    }
    agent.report(success(2, "late report", 5000 * MILLISECOND));
    assert_eq!(agent.pending.lock().waiting(), 30_000);
    assert_eq!(agent.pending.lock().dropped(), 10_002);

    let first = agent.take(BatchLimit { records: 3, ..EVERYTHING });
    assert_eq!(first.iter().map(|record| record.key().ccnt).collect::<Vec<_>>(), [2, 1, 40_009]);
    assert_eq!(agent.take(BatchLimit { bytes: 1, ..EVERYTHING }).len(), 1);
    assert_eq!(agent.take(EVERYTHING).len(), 30_000 - 4);
}
