//! Totals of a metric that some rows lack.

use super::*;

const METRIC: Metric = Metric::WalBytes;

/// A statement that ends in this minute. With `None` for `wal_bytes`, that was not measured.
fn with_wal(ccnt: i32, text: &str, minute: i64, wal_bytes: Option<u64>) -> Statement {
    let mut statement = statement(ccnt, text, minute, 5);
    statement.metrics[METRIC] = wal_bytes.unwrap_or(0);
    if wal_bytes.is_none() {
        statement.quality.missing |= METRIC;
    }
    statement
}

#[test]
fn a_group_in_which_it_was_never_measured_has_no_figure_and_comes_last() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    file.put([with_wal(1, "select a", 0, None), with_wal(2, "select b", 0, Some(0))]);
    file.put([with_wal(3, "select c", 0, None), with_wal(4, "select c", 0, Some(7))]);

    let groups = file.reader().groups(&during(0..9), BY_SHAPE, Ranking::Metric(METRIC), 9).unwrap();
    let figure =
        |group: &Group| group.totals.figures.iter().find(|(metric, _)| *metric == METRIC).map(|it| it.1);
    let figures: Vec<_> = groups.iter().map(|group| (&*group.name.values[0], figure(group))).collect();
    assert_eq!(figures, [("select c", Some(7.0)), ("select b", Some(0.0)), ("select a", None)]);
}

#[test]
fn beginning_to_measure_it_is_no_regression() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    file.put([with_wal(1, "select never", 0, None), with_wal(2, "select never", 10, Some(100))]);
    file.put([with_wal(3, "select same", 0, None), with_wal(4, "select same", 0, Some(100))]);
    file.put([with_wal(5, "select same", 10, Some(100))]);
    file.put([with_wal(6, "select worse", 0, Some(100)), with_wal(7, "select worse", 10, Some(130))]);

    let worse = file.reader().compare(&during(9..19), during(0..9).period, BY_SHAPE, METRIC, 9).unwrap();
    let found: Vec<_> = worse.regressions.iter().map(|group| (&*group.name.values[0], group.extra)).collect();
    assert_eq!(found, [("select worse", 30.0)]);
}
