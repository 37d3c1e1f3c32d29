//! Answers against the rows that they are about, whether they are read from those or from their sums.

use std::{cmp::Reverse, collections::BTreeMap};

use yagpcc_model::{Bucket, Owner, Plan, Tags};

use super::*;

const SECOND: u64 = 1_000_000_000;
const TEXTS: [&str; 3] = ["select a", "select b", "select 1"];

#[derive(Clone, Debug)]
enum Step {
    Write { ccnt: i32, shape: usize, second: u64, seconds: u64, cpu: u64, has_failed: bool },
    RollUp { minute: i64 },
}

fn any_step() -> impl Strategy<Value = Step> {
    // Rows cluster in a few spans, so that some have more than their lists of leaders hold.
    let second = prop_oneof![0..18_000_u64, 3600..3700_u64];
    let seconds = prop_oneof![Just(0), 0..4000_u64];
    let write = (0..90_i32, 0..3_usize, second, seconds, 0..9_u64, any::<bool>());
    prop_oneof![
        12 => write.prop_map(|(ccnt, shape, second, seconds, cpu, has_failed)| Step::Write { ccnt, shape, second, seconds, cpu, has_failed }),
        1 => (0..300_i64).prop_map(|minute| Step::RollUp { minute }),
    ]
}

/// Takes the steps, and returns the rows that they leave. A statement that is written again has run on since.
fn take_steps(file: &mut TestFile, steps: Vec<Step>) -> Vec<Statement> {
    let mut kept = BTreeMap::<i32, Statement>::new();
    for step in steps {
        match step {
            Step::RollUp { minute } => file.roll_up(minute),
            Step::Write { ccnt, shape, second, seconds, cpu, has_failed } => {
                let mut row = kept.remove(&ccnt).unwrap_or_else(|| {
                    let submitted = Timestamp(0).plus_nanos(second * SECOND);
                    Statement { submitted, observed: submitted, ..statement(ccnt, TEXTS[shape], 0, 0) }
                });
                row.observed = row.observed.plus_nanos(seconds * SECOND);
                row.metrics[Metric::Elapsed] = row.observed.nanos_since(row.submitted);
                row.metrics[Metric::Cpu] += cpu;
                row.status = if has_failed { StatementStatus::Failed } else { StatementStatus::Done };
                file.put([row.clone()]);
                kept.insert(ccnt, row);
            }
        }
    }
    kept.into_values().collect()
}

fn all_pages(file: &TestFile, filter: &Filter, order: Option<Metric>) -> Vec<i32> {
    let mut listed = Vec::new();
    while let page =
        file.reader().list(filter, order, listed.last().map(|last| Position::of(last, order)), 13).unwrap()
        && !page.is_empty()
    {
        listed.extend(page);
    }
    listed.iter().map(|stored| stored.key.ccnt).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn totals_and_pages_match_the_rows_through_rewrites_and_roll_ups(
        steps in vec(any_step(), 0..120),
        (since, length, last_roll) in (0..100_i64, 1..300_i64, 0..400_i64),
    ) {
        let directory = tempfile::tempdir().unwrap();
        let mut file = open(&directory, Duration::MAX, u64::MAX);
        let mut rows = take_steps(&mut file, steps);
        file.roll_up(last_roll);
        let filter = during(since..since + length);

        let mut right = BTreeMap::<_, [u64; 3]>::new();
        for row in rows.iter().filter(|row| filter.period.contains(&row.observed)) {
            let [calls, failures, cpu] = right.entry(row.sql.shape.template.to_string()).or_default();
            *calls += 1;
            *failures += u64::from(row.status == StatementStatus::Failed);
            *cpu += row.metrics[Metric::Cpu];
        }
        let groups = file.reader().groups(&filter, BY_SHAPE, Ranking::Calls, 10).unwrap();
        let found = groups.iter().map(|Group { name, totals }| (name.values[0].clone(), (totals.calls, totals.failures, totals.figures[1].1)));
        let expected = right.iter().map(|(name, &[calls, failures, cpu])| (name.clone(), (calls, failures, cpu as f64)));
        prop_assert_eq!(found.collect::<BTreeMap<_, _>>(), expected.collect());

        for point in file.reader().series(&filter, StepRequest::Given(600 * SECOND)).unwrap().points {
            let step = point.start..point.start.plus_nanos(600 * SECOND).min(filter.period.end);
            prop_assert_eq!(point.totals.calls, rows.iter().filter(|row| step.contains(&row.observed)).count() as u64);
        }

        rows.retain(|row| row.submitted < filter.period.end && row.observed >= filter.period.start);
        for order in [None, Some(Metric::Cpu), Some(Metric::SpillBytes)] {
            rows.sort_by_key(|row| Reverse((order.map(|metric| row.metrics[metric]), row.observed, row.key)));
            prop_assert_eq!(all_pages(&file, &filter, order), rows.iter().map(|row| row.key.ccnt).collect::<Vec<_>>());
        }
    }
}

#[test]
fn questions_about_rolled_up_hours_read_few_of_the_rows() {
    let directory = tempfile::tempdir().unwrap();
    let row = |ccnt: i32| {
        let observed = Timestamp(i64::from(ccnt) * SECOND.cast_signed());
        let cpu = u64::from(ccnt.cast_unsigned()) * 7919 % 8000;
        Statement { submitted: observed, observed, ..statement(ccnt, "select 1", 0, cpu) }
    };
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    file.put((0..7200).map(row));
    let ask = |file: &TestFile| {
        let mut backend = open_to_read(&file.path).unwrap();
        let steps = backend.count_steps();
        let mut reader = Reader::new(Box::new(backend)).unwrap();
        let top = reader.list(&during(0..120), Some(Metric::Rss), None, 5).unwrap();
        let groups = reader.groups(&during(0..120), BY_SHAPE, Ranking::Metric(Metric::Rss), 5).unwrap();
        let answers =
            (top.iter().map(|stored| stored.key).collect::<Vec<_>>(), groups[0].totals.figures.clone());
        (answers, steps.load(std::sync::atomic::Ordering::Relaxed))
    };
    let (from_rows, all) = ask(&file);
    file.roll_up(120);
    let (from_sums, few) = ask(&file);
    assert!(from_sums == from_rows && few < all / 20, "{few} steps against {all}");
}

fn for_whom(ccnt: i32, application: &str, route: &str, cpu: u64) -> Statement {
    let mut row = statement(ccnt, "select 1", 0, cpu);
    row.owner = Arc::new(Owner { user: "pool".into(), application: application.into(), ..Owner::default() });
    let tags = [("route", route), ("traceparent", &ccnt.to_string())];
    row.sql.tags = tags.into_iter().map(|(key, value)| (key.into(), value.into())).collect::<Tags>();
    row
}

#[test]
fn rows_and_sums_are_filtered_and_grouped_alike_by_whom_they_were_for() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let tricky = r#"/a","route":"/b"#;
    file.put([
        for_whom(1, "web", "/a", 1),
        for_whom(2, "web", "/b", 2),
        for_whom(3, "job", "/b", 4),
        for_whom(4, "web", tricky, 8),
    ]);
    let ask = |file: &TestFile, filter: &Filter, by: &str| {
        let by: Vec<Dimension> = by.split(',').map(|name| name.parse().unwrap()).collect();
        let groups = file.reader().groups(filter, &by, Ranking::Metric(Metric::Cpu), 9).unwrap();
        groups
            .iter()
            .map(|group| format!("{} {}", group.name.values.join(" "), group.totals.figures[1].1))
            .collect::<Vec<_>>()
    };
    let tagged =
        |key: &str, value: &str| Filter { tags: [(key.into(), vec![value.into()])].into(), ..during(0..60) };
    let mut of_web = during(0..60);
    of_web.labels[Label::Application as usize].push("web".into());

    for _ in 0..2 {
        assert_eq!(ask(&file, &during(0..60), "application"), ["web 11", "job 4"]);
        assert_eq!(
            ask(&file, &of_web, "role,tag:route"),
            [&format!("pool {tricky} 8"), "pool /b 2", "pool /a 1"]
        );
        assert_eq!(
            ask(&file, &tagged("route", "/b"), "application,shape"),
            ["job select $1 4", "web select $1 2"]
        );
        assert_eq!(ask(&file, &tagged("traceparent", "3"), "application"), ["job 4"]);
        assert_eq!(all_pages(&file, &tagged("route", "/b"), None), [3, 2]);
        file.roll_up(60);
    }
}

#[test]
fn a_bucket_has_its_first_and_last_times_and_is_listed_for_any_time_between() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let at = |second: u64| Timestamp::at_minute(9).plus_nanos(second * SECOND);
    let calls = [20, 42].map(|second| {
        Statement::example(SessionKey { id: 1, epoch: 1 }.query(1), "vacuum", at(second), 1000)
    });
    let mut bucket = Bucket::like(&calls[0], at(0));
    for call in &calls {
        bucket.add(call);
    }
    let mut batch = Batch::default();
    batch
        .finished
        .push((QueryRecord::Aggregated(bucket.first_key, Box::new(bucket)), HostCoverage::default()));
    file.writer.write(&batch).unwrap();

    let listed = |seconds: std::ops::Range<u64>| {
        let filter = Filter { period: at(seconds.start)..at(seconds.end), ..Filter::default() };
        file.reader().list(&filter, None, None, 9).unwrap()
    };
    assert_eq!([0..20, 30..31, 43..60].map(|seconds| listed(seconds).len()), [0, 1, 0]);
    let stored = listed(0..60).remove(0);
    assert_eq!(stored.submitted, at(20));
    assert!(
        matches!(stored.kind, yagpcc_model::QueryKind::Aggregated(calls) if calls.last_end == at(42).plus_nanos(1000))
    );
}

#[test]
fn another_plan_in_another_database_is_no_change() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let planned = |ccnt: i32, database: &str, id: u64| Statement {
        owner: Arc::new(Owner { database: database.into(), ..Owner::default() }),
        plan: Some(Arc::new(Plan {
            id,
            template: format!("Scan {id}"),
            text: "Scan".into(),
            ..Plan::default()
        })),
        ..statement(ccnt, "select * from t", ccnt.into(), 0)
    };
    let changes = |file: &TestFile| {
        let plans = file.reader().plans(&during(0..60), true, 9).unwrap();
        plans
            .into_iter()
            .map(|plan| (plan.database, plan.plan_template, plan.calls, plan.latest.ccnt))
            .collect::<Vec<_>>()
    };
    file.put([planned(1, "eu", 7), planned(2, "us", 8), planned(3, "eu", 7)]);
    assert_eq!(changes(&file), []);

    file.put([planned(4, "eu", 9)]);
    for _ in 0..2 {
        assert_eq!(
            changes(&file),
            [("eu".into(), "Scan 9".into(), 1, 4), ("eu".into(), "Scan 7".into(), 2, 3)]
        );
        file.roll_up(60);
    }
}
