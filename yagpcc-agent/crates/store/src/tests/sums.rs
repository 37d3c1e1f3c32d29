//! Batches, estimates and samples, and the sums that they end up in.

use super::*;

fn short(ccnt: i32, text: &str, minute: i64) -> Statement {
    Statement::example(SESSION.query(ccnt), text, Timestamp::at_minute(minute), 1000)
}

fn estimate(store: &mut Store, ccnt: i32, text: &str, minute: i64, calls: u64) {
    store.apply(Report::Estimate(Box::new(Bucket::example_estimate(&short(ccnt, text, minute), calls, 7))));
}

/// The minute, the calls and the CPU time of each bucket that has been published.
fn published_sums(store: &mut Store, published: &Mutex<Published>) -> Vec<(i64, u64, u64)> {
    store.publish_buckets();
    let sum = |bucket: &Bucket| (bucket.first_end.minute(), bucket.timing.calls, bucket.metrics[Metric::Cpu]);
    published.lock().buckets.values().map(sum).collect()
}

#[test]
fn a_batch_counts_as_its_calls_and_is_folded_by_their_mean() {
    let mut store = store();
    for (ccnt, calls) in [(1, 5000), (2, 10)] {
        let mut batch = Statement { calls, ..short(ccnt, "insert", 100) };
        batch.metrics[Metric::Elapsed] = 5000 * MILLISECOND;
        store.apply(Report::Statement(Arc::new(batch)));
    }
    finish(&mut store, 3, "commit", 100, 5);

    let folded = bucket(&store, 1).unwrap();
    assert_eq!((folded.timing.calls, folded.timing.max), (5000, MILLISECOND));
    assert!(folded.histogram.percentile(50).abs_diff(MILLISECOND) < MILLISECOND / 10);
    assert!(matches!(store.query(SESSION.query(2)), Some(QueryRecord::Precise(slow)) if slow.calls == 10));
    assert_eq!(store.session(SESSION).unwrap().timing.calls, 5011);
}

#[test]
fn a_statement_that_was_not_timed_is_a_call_with_no_part_in_the_extremes_or_percentiles() {
    let mut store = store();
    for ccnt in 1..=5 {
        let mut begin = short(ccnt, "begin", 100);
        if ccnt != 3 {
            begin.quality.missing |= Metric::Elapsed;
            begin.quality.settle(&mut begin.metrics);
        }
        store.apply(Report::Statement(Arc::new(begin)));
    }
    let folded = bucket(&store, 1).unwrap();
    assert_eq!((folded.timing.calls, folded.timing.min), (5, 1000));
    assert!(folded.histogram.percentile(1) > 900 && folded.quality.partial.contains(Metric::Elapsed));
    assert_eq!(store.session(SESSION).unwrap().timing.min, 1000);
}

#[test]
fn an_estimate_joins_the_bucket_of_its_own_minute_even_if_that_has_closed() {
    let mut store = store();
    let published = subscribe(&mut store);
    finish(&mut store, 1, "select a", 100, 1000);
    estimate(&mut store, 2, "select a", 100, 200_000);
    estimate(&mut store, 3, "select a", 101, 30);
    estimate(&mut store, 4, "select a", 100, 500);
    estimate(&mut store, 5, "select b", 100, 0);
    estimate(&mut store, 6, "select b", 101, 9);
    // No bucket has been made in minute 104.
    estimate(&mut store, 7, "select a", 105, 1);
    estimate(&mut store, 8, "select a", 104, 2);

    assert_eq!(
        published_sums(&mut store, &published),
        [(100, 200_501, 14), (101, 30, 7), (100, 0, 7), (101, 9, 7), (105, 1, 7), (104, 2, 7)]
    );
    assert_eq!(published.lock().estimated, 200_542);
    let mixed = bucket(&store, 4).unwrap();
    assert!(mixed.timing.calls == 200_501 && mixed.quality.sampled.contains(Metric::Elapsed));
}

#[test]
fn estimates_of_endless_shapes_share_a_bucket() {
    let mut store = store();
    for ccnt in 1..=5010 {
        estimate(&mut store, ccnt, &format!("select c{ccnt}"), 100, 3);
    }
    let overflow = bucket(&store, 5010).unwrap();
    assert_eq!((&*overflow.sql.text, overflow.timing.calls), ("Other queries", 30));
}

#[test]
fn estimates_push_old_minutes_out_as_statements_do() {
    let mut store = store();
    finish(&mut store, 1, "select a", 100, 1000);
    for minute in 101..200 {
        estimate(&mut store, minute, "select b", minute.into(), 60_000);
    }
    assert_eq!(store.costliest_buckets(1000, 0).len(), 3);
    // Its key must not lead to the bucket that is now the oldest.
    finish(&mut store, 300, "commit", 199, 5);
    assert!(bucket(&store, 1).is_none());
}

#[test]
fn the_agents_own_estimates_are_dropped_also_after_their_session_has_closed() {
    let mut store = store();
    let published = subscribe(&mut store);
    store.claim_backend(0, Timestamp::at_minute(100));
    estimate(&mut store, 1, "select a", 100, 5);
    store.apply(Report::SessionClosed(SESSION));
    estimate(&mut store, 2, "select a", 100, 50);
    store.apply(Report::SessionOpened(SESSION, Box::default()));
    estimate(&mut store, 3, "select a", 100, 500);

    assert_eq!(published_sums(&mut store, &published), [(100, 500, 7)]);
    assert_eq!(published.lock().estimated, 500);
}

#[test]
fn a_sample_is_shown_and_not_counted() {
    let mut store = store();
    let published = subscribe(&mut store);
    let sample = short(1, "select a", 100);
    let running = Statement { status: StatementStatus::Started, ..sample.clone() };
    store.apply(Report::Statement(Arc::new(running)));
    store.apply(Report::Sample(Arc::new(sample)));

    let session = store.session(SESSION).unwrap();
    assert_eq!(session.shown(StackEnd::Outermost).unwrap().status, StatementStatus::Done);
    assert_eq!((session.timing.calls, published.lock().statements), (0, 0));
    assert_eq!(published_sums(&mut store, &published), []);
}
