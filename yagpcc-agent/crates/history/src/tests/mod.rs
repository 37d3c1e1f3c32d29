//! A real file, with rows whose times are made up.

mod bad_rows;
mod floods;
mod marks;
mod pending;
mod schema;
mod totals;
mod upgrades;

use std::{path::PathBuf, sync::Arc, time::Duration};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use tempfile::TempDir;
use yagpcc_model::{HostCoverage, Metric, QueryRecord, SessionKey, Statement, StatementStatus, Timestamp};

use crate::{
    backend::{Backend, Extent, OpenMode, WritableBackend},
    batch::Batch,
    error::Result,
    sql::{Row, Sql, Value},
    sqlite::HistoryFile,
    *,
};

/// A file as its writer has it open.
struct TestFile {
    writer: Box<dyn WritableBackend>,
    path: PathBuf,
}

fn path_in(directory: &TempDir) -> PathBuf {
    directory.path().join("history.db")
}

fn open(directory: &TempDir, retention: Duration, max_bytes: u64) -> TestFile {
    TestFile { writer: Box::new(open_file(directory, retention, max_bytes)), path: path_in(directory) }
}

fn open_to_read(path: &std::path::Path) -> Result<HistoryFile> {
    HistoryFile::open(path, &settings(Duration::MAX, u64::MAX), OpenMode::Read)
}

fn settings(retention: Duration, max_bytes: u64) -> HistorySettings {
    HistorySettings {
        location: Location::Off,
        retention,
        max_bytes,
        min_free_bytes: Some(0),
        snapshot_every: Duration::ZERO,
        hostname: String::new(),
    }
}

fn open_file(directory: &TempDir, retention: Duration, max_bytes: u64) -> HistoryFile {
    HistoryFile::open(&path_in(directory), &settings(retention, max_bytes), OpenMode::Write).unwrap()
}

fn batch_of(statements: impl IntoIterator<Item = Statement>) -> Batch {
    let mut batch = Batch::default();
    batch.finished.extend(
        statements
            .into_iter()
            .map(|statement| (QueryRecord::Precise(Arc::new(statement)), HostCoverage::default())),
    );
    batch
}

fn statement(ccnt: i32, text: &str, minute: i64, cpu: u64) -> Statement {
    let mut statement =
        Statement::example(SessionKey { id: 1, epoch: 1 }.query(ccnt), text, Timestamp::at_minute(minute), 0);
    statement.metrics[Metric::Cpu] = cpu;
    statement.metrics[Metric::Rss] = cpu;
    statement
}

impl TestFile {
    fn put(&mut self, statements: impl IntoIterator<Item = Statement>) {
        self.writer.write(&batch_of(statements)).unwrap();
    }

    fn reader(&self) -> Reader {
        Reader { backend: Box::new(open_to_read(&self.path).unwrap()) }
    }

    fn execute(&mut self, sql: &str) {
        self.writer.execute(&Sql::plain(sql)).unwrap();
    }

    fn count(&mut self, rows: &str) -> u64 {
        let mut count = None;
        let select = Sql::plain(format!("select count(*) from {rows}"));
        self.writer.query(&select, &mut |mut row| count = row.read()).unwrap();
        count.unwrap()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn totals_and_pages_match_the_rows_through_rewrites_and_deletions(
        rows in vec((0..40_i32, 0..3_usize, 0..300_i64, 0..9_u64, any::<bool>()), 0..60),
        (since, length, deleted) in (0..200_i64, 1..300_i64, 0..100_i64),
    ) {
        let directory = tempfile::tempdir().unwrap();
        let mut kept = std::collections::BTreeMap::new();
        let mut file = open(&directory, Duration::ZERO, u64::MAX);
        for (ccnt, shape, minute, cpu, failed) in rows {
            let status = if failed { StatementStatus::Failed } else { StatementStatus::Done };
            kept.insert(ccnt, Statement { status, ..statement(ccnt, ["select a", "select b", "select 1"][shape], minute, cpu) });
            file.put([kept[&ccnt].clone()]);
        }
        file.writer.trim(Timestamp::at_minute(deleted)).unwrap();
        let filter = Filter { period: Timestamp::at_minute(since)..Timestamp::at_minute(since + length), ..Filter::default() };
        kept.retain(|_, row| row.observed.minute() >= deleted && filter.period.contains(&row.observed));

        for metric in [Metric::Cpu, Metric::Rss] {
            let groups = file.reader().groups(&filter, Grouping::Shape, Ranking::Metric(metric), 10).unwrap();
            prop_assert_eq!(groups.iter().map(|group| group.totals.calls).sum::<u64>(), kept.len() as u64);
            for Group { name, totals, .. } in groups {
                let of_shape = || kept.values().filter(|row| *row.sql.shape.template == name);
                let right = of_shape().fold(0, |sum, row| metric.merge().apply(sum, row.metrics[metric]));
                prop_assert!(totals.figures.contains(&(metric, right as f64)));
                prop_assert_eq!(totals.failures, of_shape().filter(|row| row.status == StatementStatus::Failed).count() as u64);
            }
        }
        let mut listed = Vec::new();
        let mut right: Vec<_> = kept.values().collect();
        while let page = file.reader().list(&filter, Some(Metric::Cpu), listed.last().map(|stored| Position::of(stored, Some(Metric::Cpu))), 3).unwrap() && !page.is_empty() {
            listed.extend(page);
        }
        right.sort_by_key(|row| std::cmp::Reverse((row.metrics[Metric::Cpu], row.observed, row.key)));
        prop_assert!(listed.iter().map(|stored| stored.key).eq(right.iter().map(|row| row.key)));
    }
}

#[test]
fn a_ranking_reads_few_of_the_rows() {
    let directory = tempfile::tempdir().unwrap();
    let row = |ccnt: i32| {
        statement(ccnt, "select 1", (ccnt / 20).into(), u64::from(ccnt.cast_unsigned()) * 7919 % 8000)
    };
    let mut file = open_file(&directory, Duration::MAX, u64::MAX);
    file.write(&batch_of((0..8000).map(row))).unwrap();
    let steps = file.count_steps();
    let mut reader = Reader { backend: Box::new(file) };
    let filter = Filter { period: Timestamp(0)..Timestamp::at_minute(1000), ..Filter::default() };
    // These two have the same figures, and only the first has peaks.
    let [(by_peaks, few), (by_scan, all)] = [Metric::Cpu, Metric::Rss].map(|metric| {
        let top = reader.list(&filter, Some(metric), None, 5).unwrap();
        (
            top.iter().map(|stored| stored.key).collect::<Vec<_>>(),
            steps.swap(0, std::sync::atomic::Ordering::Relaxed),
        )
    });
    assert!(by_peaks == by_scan && few < all / 3, "{few} steps against {all}");
}

#[test]
fn a_text_is_stored_once_and_goes_with_its_last_statement() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::from_hours(1), u64::MAX);
    file.put([statement(1, "select 1", 0, 0), statement(2, "select 2", 0, 0), statement(3, "commit", 0, 0)]);
    file.put([statement(4, "select 1", 100, 0), statement(5, "select 1", 100, 0)]);
    assert_eq!((file.count("texts where text = 'select 1'"), file.count("texts")), (1, 4));
    assert_eq!(
        file.writer.trim(Timestamp::at_minute(120)).unwrap().unwrap().oldest,
        Some(Timestamp::at_minute(100))
    );
    assert_eq!(["statements", "texts", "hours", "peaks"].map(|table| file.count(table)), [2, 2, 1, 1]);
}

#[test]
fn a_lower_limit_shrinks_the_file_and_keeps_the_newest() {
    let directory = tempfile::tempdir().unwrap();
    let long = |ccnt: i32| statement(ccnt, &format!("select '{ccnt:010000}'"), (10 * ccnt).into(), 0);
    let mut roomy = open(&directory, Duration::MAX, u64::MAX);
    for ccnt in 1..=600 {
        roomy.put([long(ccnt)]);
    }
    drop(roomy);
    let mut file = open(&directory, Duration::MAX, 2 << 20);
    assert!((0..100).any(|_| file.writer.trim(Timestamp::now()).unwrap().unwrap().bytes < 5 << 19));
    let left = file.count("statements");
    assert!(left > 40 && file.count(&format!("statements where ccnt > 600 - {left}")) == left, "{left}");
    drop(file);
    assert!(directory.path().join("history.db").metadata().unwrap().len() < 5 << 19);
}
