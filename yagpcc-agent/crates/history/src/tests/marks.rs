//! The calls and the marks of totals, whether they are read from rows or from their sums.

use yagpcc_model::{
    Bucket, MetricSet, Quality, QueryKind,
    sql::{Analyzer, CUT_ENDING, TextEnding},
};

use super::*;

const SUMMARY_METRICS: [Metric; 6] =
    [Metric::Elapsed, Metric::Cpu, Metric::Rchar, Metric::Wchar, Metric::SpillBytes, Metric::Rows];

/// The first minutes of an hour, which are read from `statements`, and all of it, which is read from its sums.
const ENDS: [i64; 2] = [3, 60];

/// Opens a file in which whatever is written is rolled up at once.
fn open(directory: &TempDir, retention: Duration, max_bytes: u64) -> TestFile {
    let mut file = super::open(directory, retention, max_bytes);
    let roll = file.horizons().roll_to(Timestamp::at_minute(600));
    file.writer.backend.apply(&[roll]).unwrap();
    file
}

fn first_point(file: &TestFile) -> Point {
    file.reader().series(&during(0..60), StepRequest::Given(3_600_000_000_000)).unwrap().points.remove(0)
}

fn marked(ccnt: i32, text: &str, minute: i64, cpu: u64, quality: Quality) -> Statement {
    let mut marked = Statement { quality, ..statement(ccnt, text, minute, cpu) };
    marked.quality.settle(&mut marked.metrics);
    marked
}

fn timed(ccnt: i32, calls: u64, nanos: u64) -> Statement {
    let mut timed = Statement { calls, ..statement(ccnt, "insert", 0, 5) };
    timed.metrics[Metric::Elapsed] = nanos;
    timed
}

fn put_bucket(file: &mut TestFile, bucket: Bucket) {
    let mut batch = Batch::default();
    batch
        .finished
        .push((QueryRecord::Aggregated(bucket.first_key, Box::new(bucket)), HostCoverage::default()));
    file.writer.write(&batch).unwrap();
}

fn top(file: &TestFile, end: i64, metric: Metric) -> Totals {
    file.reader().groups(&during(0..end), BY_USER, Ranking::Metric(metric), 9).unwrap().remove(0).totals
}

fn within(quality: Quality, metrics: MetricSet) -> Quality {
    Quality {
        missing: quality.missing.within(metrics),
        sampled: quality.sampled.within(metrics),
        partial: quality.partial.within(metrics),
        ..quality
    }
}

/// Marks for a statement, mostly none.
fn any_quality() -> impl Strategy<Value = Quality> {
    let metrics = [&SUMMARY_METRICS[..], &[Metric::Rss, Metric::WalBytes]].concat();
    let set = || proptest::sample::subsequence(metrics.clone(), 0..4).prop_map(MetricSet::from_iter);
    (set(), set(), set(), prop::bool::weighted(0.2)).prop_map(|(missing, sampled, partial, batch)| Quality {
        missing,
        sampled,
        partial,
        batch,
        ..Quality::default()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_totals_marks_are_those_of_its_rows_merged_through_rewrites(rows in vec((0..3_i32, any_quality()), 1..6)) {
        let directory = tempfile::tempdir().unwrap();
        let mut file = open(&directory, Duration::MAX, u64::MAX);
        let mut kept = std::collections::BTreeMap::new();
        for (ccnt, quality) in rows {
            let row = marked(ccnt, "select 1", 0, 5, quality);
            kept.insert(ccnt, row.quality);
            file.put([row]);
        }
        let mut right = *kept.values().next().unwrap();
        for quality in kept.values() {
            right.merge(quality);
        }
        let summary = MetricSet::of(&SUMMARY_METRICS);
        for end in ENDS {
            for metric in [Metric::Cpu, Metric::Rss, Metric::WalBytes] {
                prop_assert_eq!(top(&file, end, metric).quality, within(right, summary | metric));
            }
        }
        prop_assert_eq!(first_point(&file).totals.quality, within(right, summary));
    }
}

#[test]
fn a_host_that_has_not_reported_makes_totals_partial_until_it_has() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let segments_part = MetricSet::of(&SUMMARY_METRICS).within(MetricSet::PER_PROCESS);
    for (missing, partial) in [(vec!["sdw1".into()], segments_part), (Vec::new(), MetricSet::NONE)] {
        let mut batch = batch_of([timed(1, 1, 9)]);
        batch.finished[0].1.missing = missing;
        file.writer.write(&batch).unwrap();
        assert_eq!(ENDS.map(|end| top(&file, end, Metric::Cpu).quality.partial), [partial; 2]);
        assert_eq!(first_point(&file).totals.quality.partial, partial);
    }
}

#[test]
fn a_batch_counts_as_its_calls_and_an_untimed_call_has_no_part_in_the_percentiles() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let quality = Quality { missing: Metric::Elapsed.into(), ..Quality::default() };
    let batch = timed(1, 100, 100_000);
    let key = batch.key;
    file.put([batch, timed(2, 1, 8000), Statement { quality, ..timed(3, 500, 0) }]);

    assert_eq!(ENDS.map(|end| top(&file, end, Metric::Cpu).calls), [601; 2]);
    let point = first_point(&file);
    assert_eq!((point.percentile(1), point.percentile(95), point.max_nanos()), (1000, 1000, 8000));
    let stored = file.reader().find(key).unwrap().unwrap();
    assert!(matches!(stored.kind, QueryKind::Precise(execution) if execution.calls == 100));
}

#[test]
fn work_without_calls_stays_in_its_hour_and_is_no_regression() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    put_bucket(&mut file, Bucket::example_estimate(&timed(1, 1, 9), 0, 70));
    // Writing a row again deletes it first, which leaves the hour with no calls for a moment.
    for _ in 0..2 {
        put_bucket(&mut file, Bucket::example_estimate(&timed(2, 1, 9), 0, 3));
    }
    file.put([statement(3, "insert", 60, 500)]);

    for end in ENDS {
        let totals = top(&file, end, Metric::Cpu);
        assert!(totals.calls == 0 && totals.figures.contains(&(Metric::Cpu, 73.0)), "{totals:?}");
    }
    assert_eq!(first_point(&file).percentile(50), 0);
    let worse = file.reader().compare(&during(60..120), during(0..60).period, BY_SHAPE, Metric::Cpu, 9);
    assert!(worse.unwrap().regressions.is_empty());
}

#[test]
fn a_comparison_goes_by_what_was_measured_and_has_the_marks_of_both_sides() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let exact = Quality::default();
    let missing = Quality { missing: Metric::Cpu.into(), ..exact };
    let estimated = Quality { sampled: MetricSet::from(Metric::Cpu) | Metric::Elapsed, ..exact };
    file.put([marked(1, "never", 0, 0, missing), marked(2, "never", 60, 900, exact)]);
    file.put([marked(3, "worse", 0, 0, missing), marked(4, "worse", 0, 100, exact)]);
    file.put([marked(5, "worse", 60, 130, estimated)]);

    for end in ENDS {
        let (before, after) = (during(0..end), during(60..60 + end));
        let worse = file.reader().compare(&after, before.period, BY_SHAPE, Metric::Cpu, 9).unwrap();
        let found: Vec<_> = worse
            .regressions
            .iter()
            .map(|group| (&*group.name.values[0], group.extra, group.quality))
            .collect();
        assert_eq!(found, [("worse", 30.0, [Quality { partial: Metric::Cpu.into(), ..exact }, estimated])]);
    }
}

#[test]
fn a_cut_template_that_is_too_long_to_list_still_shows_as_cut() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let text = format!("select {}", "column, ".repeat(1000));
    let sql = Analyzer::default().analyze(&text, TextEnding::Cut);
    put_bucket(&mut file, Bucket::example_estimate(&Statement { sql, ..timed(1, 1, 5) }, 3, 9));
    file.put([statement(2, &text, 0, 5)]);

    let groups = file.reader().groups(&during(0..9), BY_SHAPE, Ranking::Metric(Metric::Cpu), 9).unwrap();
    let names: Vec<_> = groups
        .iter()
        .map(|group| (group.name.values[0].len(), group.name.values[0].ends_with(CUT_ENDING)))
        .collect();
    assert_eq!(names, [(4096, true), (4096, false)]);
    let listed = file.reader().list(&during(0..9), Some(Metric::Cpu), None, 9).unwrap();
    assert!(listed.iter().map(|stored| stored.sql.text.ends_with(CUT_ENDING)).eq([true, false]));
}

#[test]
fn a_row_from_before_the_processes_times_makes_their_total_partial() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    file.put([timed(1, 1, 9)]);
    assert_eq!(top(&file, 60, Metric::LockWait).quality.missing, Metric::LockWait.into());

    let mut newer = timed(2, 1, 9);
    newer.metrics[Metric::ProcessTime] = 9;
    file.put([newer]);
    assert_eq!(top(&file, 60, Metric::LockWait).quality.partial, Metric::LockWait.into());
}

#[test]
fn long_templates_that_differ_only_at_their_ends_are_told_apart_in_a_ranking() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let text = |key: &str| format!("select {}last from t where {key}", "column, ".repeat(1000));
    file.put([statement(1, &text("id"), 0, 5), statement(2, &text("name"), 0, 5)]);

    let groups = file.reader().groups(&during(0..9), BY_SHAPE, Ranking::Metric(Metric::Cpu), 9).unwrap();
    for key in ["where id", "where name"] {
        assert!(
            groups.iter().any(
                |group| group.name.values[0].ends_with(key) && group.name.values[0].contains("/* ... */")
            ),
            "{key}"
        );
    }
}
