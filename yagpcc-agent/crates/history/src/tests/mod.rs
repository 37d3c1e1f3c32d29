//! A real file, with rows whose times are made up.

mod bad_rows;
mod floods;
mod listings;
mod load;
mod marks;
mod pending;
mod reshape;
mod retention;
mod rollups;
mod schema;
mod totals;
mod upgrades;

use std::{path::PathBuf, sync::Arc, time::Duration};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use tempfile::TempDir;
use yagpcc_model::{HostCoverage, Metric, QueryRecord, SessionKey, Statement, StatementStatus, Timestamp};

use crate::{
    backend::{Backend, Extent, OpenMode, TrimOutcome, WritableBackend},
    batch::Batch,
    error::Result,
    sql::{Row, Sql, Value},
    sqlite::HistoryFile,
    writer::Database,
    *,
};

/// A file as its writer has it open.
struct TestFile {
    writer: Database,
    path: PathBuf,
}

fn path_in(directory: &TempDir) -> PathBuf {
    directory.path().join("history.db")
}

fn open(directory: &TempDir, retention: Duration, max_bytes: u64) -> TestFile {
    let file = Box::new(open_file(directory, retention, max_bytes));
    TestFile { writer: Database::new(file, &settings(retention, max_bytes)), path: path_in(directory) }
}

const BY_SHAPE: &[Dimension] = &[Dimension::Shape];
const BY_USER: &[Dimension] = &[Dimension::Label(Label::User)];

fn during(minutes: std::ops::Range<i64>) -> Filter {
    Filter {
        period: Timestamp::at_minute(minutes.start)..Timestamp::at_minute(minutes.end),
        ..Filter::default()
    }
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
        Reader::new(Box::new(open_to_read(&self.path).unwrap())).unwrap()
    }

    /// Rolls up everything before this minute.
    fn roll_up(&mut self, minute: i64) {
        while !self.writer.roll_up(Timestamp::at_minute(minute).plus_nanos(30_000_000_000)).unwrap() {}
    }

    /// Trims until that is done.
    fn trim(&mut self, now: Timestamp) -> Extent {
        let mut extents = (0..200).map(|_| self.writer.trim(now).unwrap());
        extents.find(|extent| extent.outcome == TrimOutcome::Done).expect("the trim never ends")
    }

    fn horizons(&mut self) -> horizons::Horizons {
        horizons::Horizons::read(&mut *self.writer.backend).unwrap()
    }

    fn execute(&mut self, sql: &str) {
        self.writer.backend.execute(&Sql::plain(sql)).unwrap();
    }

    fn count(&mut self, rows: &str) -> u64 {
        let mut count = None;
        let select = Sql::plain(format!("select count(*) from {rows}"));
        self.writer.backend.query(&select, &mut |mut row| count = row.read()).unwrap();
        count.unwrap()
    }
}

#[test]
fn a_text_is_stored_once_and_goes_with_its_last_statement() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::from_hours(1), u64::MAX);
    file.put([statement(1, "select 1", 0, 0), statement(2, "select 2", 0, 0), statement(3, "commit", 0, 0)]);
    file.put([statement(4, "select 1", 100, 0), statement(5, "select 1", 100, 0)]);
    assert_eq!((file.count("texts where text = 'select 1'"), file.count("texts")), (1, 4));
    assert_eq!(file.trim(Timestamp::at_minute(120)).oldest, Some(Timestamp::at_minute(100)));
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
    assert!((0..100).any(|_| file.writer.trim(Timestamp::now()).unwrap().bytes < 5 << 19));
    let left = file.count("statements");
    assert!(left > 40 && file.count(&format!("statements where ccnt > 600 - {left}")) == left, "{left}");
    drop(file);
    assert!(directory.path().join("history.db").metadata().unwrap().len() < 5 << 19);
}
