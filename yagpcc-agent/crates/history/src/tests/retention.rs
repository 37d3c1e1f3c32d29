//! What is left of a load that is many times too large for the size limit.

use yagpcc_model::{Bucket, OVERFLOW_TEXT};

use super::*;

const SECOND: u64 = 1_000_000_000;
const HOURS: i64 = 12;
const PER_HOUR: i64 = 1200;

/// Each hour has one statement that is the costliest by CPU, and another by WAL. All others have shapes of their own.
fn numbered(number: i64) -> Statement {
    let (text, cpu, wal) = match number % PER_HOUR {
        700 => ("select heavy".into(), 1_000_000, 0),
        900 => ("insert into log default values".into(), 1, 1_000_000),
        _ => (format!("select {}c{}", "padding, ".repeat(20), letters(number)), 5, 5),
    };
    let key = SessionKey { id: 1, epoch: 1 }.query(number.try_into().unwrap());
    let mut row = Statement::example(key, &text, Timestamp(number * 3 * SECOND.cast_signed()), SECOND);
    row.metrics[Metric::Cpu] = cpu;
    row.metrics[Metric::WalBytes] = wal;
    row
}

/// A name that does not look generated.
fn letters(number: i64) -> String {
    number.to_string().bytes().map(|digit| char::from(digit - b'0' + b'k')).collect()
}

#[test]
fn totals_top_shapes_and_the_costliest_statements_outlast_the_rows() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::from_hours(24), 7 << 19);
    for quarter in 0..HOURS * 4 {
        file.put((quarter * PER_HOUR / 4..(quarter + 1) * PER_HOUR / 4).map(numbered));
        file.roll_up((quarter + 1) * 15);
        assert!(file.trim(Timestamp::at_minute((quarter + 1) * 15)).bytes <= 4 << 20);
    }
    let horizons = file.horizons();
    assert!(horizons.slow_since.minute() > 8 * 60 && horizons.hours_since.minute() > 120, "{horizons:?}");

    for hour in 0..HOURS {
        let filter = during(hour * 60..hour * 60 + 60);
        let totals = file.reader().groups(&filter, BY_USER, Ranking::Calls, 9).unwrap().remove(0).totals;
        assert_eq!((totals.calls, totals.figures[1].1), (1200, 1_000_001.0 + 5.0 * 1198.0), "hour {hour}");
        assert_eq!(totals.quality.partial, yagpcc_model::MetricSet::NONE);
        for (metric, text) in
            [(Metric::Cpu, "select heavy"), (Metric::WalBytes, "insert into log default values")]
        {
            let shape =
                file.reader().groups(&filter, BY_SHAPE, Ranking::Metric(metric), 1).unwrap().remove(0);
            let single = file.reader().list(&filter, Some(metric), None, 1).unwrap().remove(0);
            assert_eq!((&*shape.name.values[0], &*single.sql.text), (text, text), "hour {hour}");
            assert!(!shape.totals.quality.partial.contains(metric));
        }
    }

    // The first hour is left whole, with a name for what it no longer tells apart.
    let mut reader = file.reader();
    let shapes = reader.groups(&during(10..20), BY_SHAPE, Ranking::Calls, 1000).unwrap();
    assert_eq!(shapes[0].name.values, [OVERFLOW_TEXT]);
    assert_eq!(shapes.iter().map(|shape| shape.totals.calls).sum::<u64>(), 1200);
    assert!(shapes.iter().all(|shape| !shape.name.values[0].is_empty()));
    let coverage = reader.take_coverage();
    assert_eq!((coverage.widened_to, coverage.is_abridged), (Some(during(0..60).period), true));

    let series = reader.series(&during(0..HOURS * 60), StepRequest::Given(60 * SECOND)).unwrap();
    assert_eq!(series.step_nanos, 3600 * SECOND);
    assert!(
        series.points.iter().map(|point| (point.totals.calls, point.percentile(50))).eq([(1200, SECOND); 12])
    );
    reader.list(&during(0..60), None, None, 1).unwrap();
    assert_eq!(reader.take_coverage().slow_since, Some(horizons.slow_since));

    // A statement that is written again behind all that is counted once.
    let mut revised = numbered(700);
    revised.metrics[Metric::Cpu] += 7;
    file.put([revised]);
    let heavy = file
        .reader()
        .groups(&during(0..60), BY_SHAPE, Ranking::Metric(Metric::Cpu), 1)
        .unwrap()
        .remove(0)
        .totals;
    assert_eq!((heavy.calls, heavy.figures[1].1), (1, 1_000_007.0));

    file.trim(Timestamp::at_minute(40 * 60));
    assert_eq!(["statements", "texts", "rollups", "shapes"].map(|table| file.count(table)), [0; 4]);
}

#[test]
fn a_bucket_that_is_deleted_while_its_minute_lasts_is_counted_once() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, 1 << 20);
    let start = Timestamp::at_minute(100);
    let first = Statement::example(SessionKey { id: 2, epoch: 1 }.query(1), "select 1", start, 1000);
    let mut bucket = Bucket::like(&first, start);
    for second in 1..=10 {
        let now = start.plus_nanos(second * SECOND);
        bucket.add(&first);
        let quick = |number: u64| {
            let key = SessionKey { id: 1, epoch: 1 }.query((second * 1000 + number).try_into().unwrap());
            Statement::example(key, "select quick", Timestamp(now.0 - 1_000_000), number * 1000)
        };
        let mut batch = batch_of((1..=900).map(quick));
        batch
            .finished
            .push((QueryRecord::Aggregated(first.key, Box::new(bucket.clone())), HostCoverage::default()));
        file.writer.write(&batch).unwrap();
        file.trim(now);
    }
    assert!(file.count("statements") < 5000 && file.horizons().detail_since > first.observed);
    let groups = file.reader().groups(&during(0..200), BY_SHAPE, Ranking::Calls, 9).unwrap();
    assert_eq!(groups.iter().map(|group| group.totals.calls).collect::<Vec<_>>(), [9000, 10]);
}

#[test]
fn endless_labels_are_folded_before_any_shape_is_and_the_total_stays() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let row = |ccnt: i32| {
        let owner = yagpcc_model::Owner {
            application: "web".into(),
            client_address: ccnt.to_string(),
            ..Default::default()
        };
        Statement {
            owner: Arc::new(owner),
            ..statement(ccnt, ["select a", "select b"][usize::from(ccnt == 5)], 0, ccnt.unsigned_abs().into())
        }
    };
    file.put((1..=10_100).map(row));
    file.roll_up(60);

    let top = |by: &str, limit| {
        file.reader()
            .groups(&during(0..60), &[by.parse().unwrap()], Ranking::Metric(Metric::Cpu), limit)
            .unwrap()
    };
    let described = |groups: &[Group]| {
        let describe = |group: &Group| {
            (
                group.name.values[0].clone(),
                group.totals.calls,
                group.totals.quality.partial.contains(Metric::Cpu),
            )
        };
        groups.iter().map(describe).collect::<Vec<_>>()
    };
    assert_eq!(
        described(&top("shape", 9)),
        [("select a".into(), 10_099, false), ("select b".into(), 1, false)]
    );
    assert_eq!(described(&top("application", 9)), [("web".into(), 10_100, false)]);
    let clients = described(&top("client", 2));
    assert_eq!((&*clients[0].0, &clients[1]), ("(other)", &("10100".into(), 1, true)));

    // While the rows are there, a filter reads them.
    let mut of_one = during(0..60);
    of_one.labels[Label::Client as usize].push("17".into());
    assert_eq!(
        described(&file.reader().groups(&of_one, BY_SHAPE, Ranking::Calls, 9).unwrap()),
        [("select a".into(), 1, false)]
    );
}

#[test]
fn a_period_before_history_began_says_so_and_leaves_nothing_to_compare_with() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    file.put([statement(1, "select 1", 70, 5)]);
    for _ in 0..2 {
        let mut reader = file.reader();
        let comparison =
            reader.compare(&during(70..120), during(0..60).period, BY_SHAPE, Metric::Cpu, 9).unwrap();
        assert_eq!((comparison.groups, comparison.compared), ([0, 1], 0));
        assert_eq!(comparison.coverage_before.kept_since, Some(Timestamp::at_minute(70)));
        assert_eq!(reader.take_coverage(), Coverage::default());
        file.roll_up(120);
    }
}
