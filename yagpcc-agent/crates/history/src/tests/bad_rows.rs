//! Writes that fail for a row's sake, and for other reasons.

use super::*;
use crate::{
    tables::RowTexts,
    writer::{BatchQueue, WriteStep, delete_rejected_before},
};

/// A real file that fails as it is told to.
struct Faulty {
    file: HistoryFile,
    fault: fn(&Batch) -> Option<HistoryError>,
}

impl Backend for Faulty {
    fn begin_question(&mut self) -> Result<()> {
        self.file.begin_question()
    }

    fn is_long_statement(&self) -> &'static str {
        self.file.is_long_statement()
    }

    fn query(&mut self, sql: &Sql, on_row: &mut dyn FnMut(Row)) -> Result<()> {
        self.file.query(sql, on_row)
    }
}

impl WritableBackend for Faulty {
    fn write(&mut self, batch: &Batch, changes: &[Sql]) -> Result<()> {
        (self.fault)(batch).map_or_else(|| self.file.write(batch, changes), Err)
    }

    fn apply(&mut self, changes: &[Sql]) -> Result<()> {
        self.file.apply(changes)
    }

    fn trim(&mut self, now: Timestamp, limits: backend::TrimLimits) -> Result<Extent> {
        self.file.trim(now, limits)
    }
}

fn snapshot(id: i32) -> Snapshot {
    // A row starts with its time, `tmid` and `ssid`.
    Snapshot::from_row(Row(&mut [5, 1, id].into_iter().map(Value::from)).read(), RowTexts::default(), 0)
}

fn pending(statements: i32, snapshots: i32) -> BatchQueue {
    let mut batch = batch_of((0..statements).map(|ccnt| statement(ccnt, &format!("select {ccnt}"), 1, 9)));
    batch.snapshots.extend((0..snapshots).map(snapshot));
    let mut pending = BatchQueue::default();
    pending.push(batch);
    pending
}

/// Writes all that waits, and returns the counts of the statements that were set aside.
fn drain(pending: &mut BatchQueue, file: &mut TestFile) -> Result<Vec<i32>> {
    let mut rejected = Vec::new();
    while let Some(step) = pending.write_next(&mut file.writer)? {
        if let WriteStep::Rejected(record) = step {
            rejected.push(record.key.ccnt);
        }
    }
    Ok(rejected)
}

#[test]
fn bad_rows_are_set_aside_and_all_others_are_stored() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let refuse = "begin select raise(abort, 'not this one'); end";
    file.execute(&format!("create trigger a before insert on statements when new.ccnt in (7, 64) {refuse}"));
    file.execute(&format!("create trigger b before insert on sessions when new.ssid = 3 {refuse}"));

    assert_eq!(drain(&mut pending(100, 20), &mut file).unwrap(), [7, 64, 0]);
    assert_eq!(["statements", "sessions", "rejected"].map(|table| file.count(table)), [98, 19, 3]);
    let described = "rejected where (table_name, ccnt, reason) = ('statements', 64, 'not this one') \
        and content ->> 'text' = 'select 64' and content ->> 'cpu_ns' = 9";
    assert_eq!(file.count(described), 1);
}

#[test]
fn only_the_newest_rejected_records_are_kept_and_not_past_the_retention() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    file.execute("create trigger a before insert on statements begin select raise(abort, 'no'); end");
    assert_eq!(drain(&mut pending(130, 0), &mut file).unwrap().len(), 130);
    assert_eq!([file.count("rejected"), file.count("rejected where ccnt >= 30")], [100, 100]);
    delete_rejected_before(&mut *file.writer.backend, Timestamp::now().plus_nanos(1000)).unwrap();
    assert_eq!(file.count("rejected"), 0);
}

#[test]
fn a_file_that_cannot_grow_is_not_taken_for_a_bad_row() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let mut pending = pending(500, 0);
    file.execute("pragma max_page_count = 1");
    let error = drain(&mut pending, &mut file).unwrap_err();
    assert!(matches!(&error, HistoryError::Unavailable(why) if why.contains("full")), "{error:?}");
    assert_eq!(pending.records(), 500);

    file.execute("pragma max_page_count = 100000");
    assert_eq!(drain(&mut pending, &mut file).unwrap(), [0; 0]);
    assert_eq!(file.count("statements"), 500);
}

#[test]
fn a_batch_that_takes_too_long_goes_through_in_parts() {
    let directory = tempfile::tempdir().unwrap();
    let fault = |batch: &Batch| (batch.len() > 100).then_some(HistoryError::NoAnswer);
    let faulty = Faulty { file: open_file(&directory, Duration::MAX, u64::MAX), fault };
    let mut file = TestFile {
        writer: Database::new(Box::new(faulty), &settings(Duration::MAX, u64::MAX)),
        path: path_in(&directory),
    };
    let mut pending = pending(700, 100);
    let full_size = pending.limit().records;
    let rejected = (0..8).find_map(|_| drain(&mut pending, &mut file).ok());
    assert_eq!(rejected, Some(Vec::new()));
    assert_eq!(["statements", "sessions"].map(|table| file.count(table)), [700, 100]);
    assert!(pending.limit().records <= full_size / 8, "the next batch is smaller too");
}
