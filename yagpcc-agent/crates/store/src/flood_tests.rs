//! What a flood of errors leaves in the live lists and in the journal.

use yagpcc_model::{Annotation, CommandRange, Failure, SegmentKey, SessionRef, Slice};

use crate::*;

const SESSION: SessionKey = SessionKey { id: 7, epoch: 1000 };
const MILLISECOND: u64 = 1_000_000;
const EVERYTHING: BatchLimit = BatchLimit { records: usize::MAX, bytes: usize::MAX };

fn store() -> Store {
    let mut store = Store::new(Duration::from_millis(100));
    store.journal = Some(Journal::default());
    store
}

fn success(ccnt: i32, text: &str, nanos: u64) -> Statement {
    Statement::example(SESSION.query(ccnt), text, Timestamp::at_minute(100), nanos)
}

fn error(ccnt: i32, text: &str, sqlstate: &str, message: &str, nanos: u64) -> Statement {
    let failure = Failure { sqlstate: sqlstate.into(), message: message.into() };
    Statement { status: failure.status(), failure: Some(Box::new(failure)), ..success(ccnt, text, nanos) }
}

fn report(store: &mut Store, statement: Statement) {
    store.apply(Report::Statement(Arc::new(statement)));
}

fn take(store: &mut Store, limit: BatchLimit) -> Vec<QueryRecord> {
    store.journal_buckets();
    store.take_journal("", limit).into_iter().map(|(found, _)| found).collect()
}

fn buckets(records: &[QueryRecord]) -> Vec<&Bucket> {
    let buckets = records.iter().filter_map(|found| match found {
        QueryRecord::Aggregated(_, bucket) => Some(&**bucket),
        QueryRecord::Precise(_) => None,
    });
    buckets.collect()
}

#[test]
fn errors_that_differ_only_in_values_are_ten_examples_and_an_exact_count() {
    let mut store = store();
    for ccnt in 1..=25_000 {
        let message = format!("invalid input \"x{ccnt}\" in line {ccnt}");
        report(&mut store, error(ccnt, &format!("select f({ccnt})"), "22P02", &message, 7));
    }
    report(&mut store, error(25_001, "select f(0)", "22P02", "worded otherwise", 7));
    report(&mut store, error(25_002, "select f(0)", "23505", "another code", 7));
    for ccnt in 30_000..30_015 {
        report(&mut store, error(ccnt, "select f(0)", "57014", "cancelled", 3));
    }
    let records = take(&mut store, EVERYTHING);

    let examples = records.iter().filter(|found| matches!(found, QueryRecord::Precise(_)));
    let examples: BTreeSet<_> = examples.map(|found| found.key().ccnt).collect();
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
    let old = store.query(SESSION.query(100));
    assert!(
        matches!(old, Some(QueryRecord::Aggregated(_, bucket)) if bucket.status == StatementStatus::Failed)
    );
    assert!(matches!(store.query(SESSION.query(25_000)), Some(QueryRecord::Precise(_))));
    assert!(store.costliest_buckets(10, true).is_empty(), "the recent ones would be listed twice");
}

#[test]
fn errors_that_are_all_unlike_take_a_bounded_number_of_records() {
    let mut store = store();
    for ccnt in 1..=8000 {
        report(&mut store, error(ccnt, &format!("select c{ccnt}"), &format!("{ccnt:05}"), "no", 7));
    }
    let records = take(&mut store, EVERYTHING);
    let buckets = buckets(&records);
    assert_eq!((records.len(), buckets.len()), (6001, 5001));
    assert_eq!(buckets.iter().map(|bucket| bucket.timing.calls).sum::<u64>(), 7000);
    assert!(buckets.iter().all(|bucket| bucket.status == StatementStatus::Failed));
}

#[test]
fn news_of_a_folded_error_does_not_store_it_a_second_time() {
    let mut store = store();
    for ccnt in 1..=11 {
        report(&mut store, error(ccnt, "select 1 / 0", "22012", "division by zero", 7));
    }
    take(&mut store, EVERYTHING);
    for ccnt in [10, 11] {
        store.apply(Report::Annotation(SESSION.query(ccnt), Box::<Annotation>::default()));
    }
    let stored_again: Vec<_> = take(&mut store, EVERYTHING).iter().map(|found| found.key().ccnt).collect();
    assert_eq!(stored_again, [10]);
}

#[test]
fn a_segments_late_work_reaches_the_bucket_of_a_folded_error_once() {
    let mut store = store();
    let session = SessionRef { id: SESSION.id, cluster_start: None, epoch: None, seen: Timestamp(0) };
    let id = Slice::example(0, 1, 0, StatementStatus::Done, 0).executor;
    let segment = Some(SegmentKey::COORDINATOR);
    let coordinator = ServerInfo { epoch: Some(SESSION.epoch), segment, ..ServerInfo::default() };
    store.apply(Report::SessionOpened(SESSION, Box::default()));
    store.apply(Report::ExecutorJoined(Arc::new(Executor { id, session, owner: Arc::default() })));
    store.apply(Report::Servers(vec![coordinator]));
    for ccnt in 1..=13 {
        let distribution =
            Some(Distribution::new(SegmentKey::COORDINATOR, CommandRange { first: ccnt, last: ccnt }));
        report(&mut store, Statement { distribution, ..error(ccnt, "select 1 / n", "22012", "no", 7) });
        store.apply(Report::Work(Box::new(Slice::example(0, 1, ccnt, StatementStatus::Failed, 100))));
    }
    let records = take(&mut store, EVERYTHING);
    assert_eq!(records.len(), 10 + 1);
    assert_eq!(buckets(&records)[0].metrics[Metric::Cpu], 300);
}

#[test]
fn a_flood_of_slow_errors_evicts_no_other_slow_statement_and_each_is_stored() {
    let mut store = store();
    report(&mut store, success(1, "report", 100 * MILLISECOND));
    report(&mut store, error(2, "update t", "40P01", "deadlock detected", 100 * MILLISECOND));
    for ccnt in 3..=12_000 {
        report(&mut store, error(ccnt, "select 1", "57014", "statement timeout", 200 * MILLISECOND));
    }
    for ccnt in [1, 2] {
        assert!(matches!(store.query(SESSION.query(ccnt)), Some(QueryRecord::Precise(_))), "{ccnt}");
    }
    assert_eq!(take(&mut store, EVERYTHING).len(), 12_000);
}

#[test]
fn a_full_journal_drops_the_least_valuable_and_hands_out_the_most_valuable_first() {
    let mut store = store();
    report(&mut store, success(1, "early report", 100 * MILLISECOND));
    for ccnt in 10..40_010 {
        // Ten in each minute, so that none is folded.
        let observed = Timestamp::at_minute(i64::from(ccnt / 10));
        report(&mut store, Statement { observed, ..error(ccnt, "select 1 / 0", "22012", "no", 7) });
    }
    report(&mut store, success(2, "late report", 5000 * MILLISECOND));
    let journal = store.journal.as_ref().unwrap();
    assert_eq!((journal.waiting(), journal.dropped), (30_000, 10_002));

    let first = take(&mut store, BatchLimit { records: 3, ..EVERYTHING });
    assert_eq!(first.iter().map(|found| found.key().ccnt).collect::<Vec<_>>(), [2, 1, 40_009]);
    assert_eq!(take(&mut store, BatchLimit { bytes: 1, ..EVERYTHING }).len(), 1);
    assert_eq!(take(&mut store, EVERYTHING).len(), 30_000 - 4);
}
