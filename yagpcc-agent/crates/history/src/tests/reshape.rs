//! The renaming of the shapes that an earlier version stored.

use xxhash_rust::xxh3::xxh3_64;
use yagpcc_model::{
    Bucket,
    sql::{Analyzer, Shape, TextEnding},
};

use super::*;
use crate::migrations::reshape;

fn old_id(template: &str) -> u64 {
    xxh3_64(template.as_bytes())
}

fn new_id(sql: &str) -> u64 {
    Analyzer::default().analyze(sql, TextEnding::Whole).shape.id
}

/// A statement with the template that an earlier version gave it.
fn old(ccnt: i32, text: &str, template: &str, minute: i64) -> Statement {
    let mut old = statement(ccnt, text, minute, 1);
    old.sql.shape = Arc::new(Shape { id: old_id(template), template: template.into() });
    old
}

fn mark_as_upgraded(file: &mut TestFile) {
    file.execute("update horizons set reshaped_through = -9223372036854775807 - 1");
}

/// Does the work one transaction at a time, as if the agent were stopped after each. Returns how many it took.
fn reshape_in_steps(file: &mut TestFile) -> usize {
    mark_as_upgraded(file);
    let mut steps =
        (1..100).map(|step| (step, reshape::advance_while(&mut *file.writer.backend, &mut || false)));
    steps.find(|(_, is_done)| *is_done.as_ref().unwrap()).expect("the work never ends").0
}

fn with_id(query_id: u64) -> Filter {
    Filter { query_ids: vec![query_id], ..during(0..10_000) }
}

/// The text and the template of each row that an id finds, in order.
fn found(file: &TestFile, query_id: u64) -> Vec<String> {
    let rows = file.reader().list(&with_id(query_id), None, None, 100).unwrap();
    let mut found: Vec<_> =
        rows.iter().map(|row| format!("{} | {}", row.sql.text, row.sql.shape.template)).collect();
    found.sort();
    found
}

#[test]
fn a_series_continues_and_an_old_id_finds_its_rows() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::from_hours(1), u64::MAX);
    let two_rows = "insert into t values ($1), (null)";
    file.put([
        old(1, "insert into t values (1), (null)", two_rows, 100),
        old(2, "savepoint sp_1", "savepoint sp_1", 100),
        old(3, "select 1", "select $1", 100),
    ]);
    let mut batch = Batch::default();
    let mut bucket = Bucket::example_estimate(&old(4, two_rows, two_rows, 100), 5, 5);
    bucket.sql.text = two_rows.into();
    batch
        .finished
        .push((QueryRecord::Aggregated(bucket.first_key, Box::new(bucket)), HostCoverage::default()));
    file.writer.write(&batch).unwrap();
    // The new template is stored already, for a row that expires sooner.
    file.put([statement(5, "insert into t values (7)", 0, 1)]);
    let id = old_id("savepoint sp_1").cast_signed();
    file.execute(&format!(
        "insert into sessions (taken, tmid, ssid, query_id, text_id) values (6000000000, 1, 1, {id}, {id})"
    ));

    reshape_in_steps(&mut file);
    let insert = new_id("insert into t values (1)");
    assert_eq!(found(&file, insert).len(), 3);
    file.roll_up(120);
    file.trim(Timestamp::at_minute(120));
    assert_eq!(
        found(&file, old_id(two_rows)),
        [
            "insert into t values ($1) | insert into t values ($1)",
            "insert into t values (1), (null) | insert into t values ($1)"
        ]
    );
    assert_eq!(found(&file, old_id("savepoint sp_1")), ["savepoint sp_1 | savepoint sp_$n"]);
    assert_eq!(found(&file, old_id("select $1")), ["select 1 | select $1"]);
    let savepoint = new_id("savepoint sp_2").cast_signed();
    assert_eq!(
        (file.count(&format!("sessions where query_id = {savepoint}")), file.count("renamed_shapes")),
        (1, 2)
    );
    let groups = file.reader().groups(&with_id(old_id(two_rows)), BY_SHAPE, Ranking::Calls, 9).unwrap();
    assert_eq!(groups.len(), 1);
}

#[test]
fn each_block_gets_the_shape_of_its_text_and_the_old_id_finds_them_all() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    // More rows that cannot change come first than one transaction takes.
    file.put((10..2100).map(|ccnt| old(ccnt, "do '********'", "do $1", 0)));
    file.put([
        old(1, "do $$begin perform 1; end$$", "do $1", 1),
        old(2, "do $$begin perform 2; end$$", "do $1", 2),
        old(3, "do $$begin null; end$$", "do $1", 3),
        old(4, "do $1", "do $1", 4),
        old(5, "savepoint s1; do $$begin null", "savepoint s1; do $1 /* cut */", 5),
    ]);
    reshape_in_steps(&mut file);
    assert_eq!(found(&file, new_id("do $$begin perform 3; end$$")).len(), 2);
    assert_eq!(found(&file, new_id("do $$begin null; end$$")).len(), 1);
    assert_eq!(
        found(&file, old_id("savepoint s1; do $1 /* cut */")),
        ["savepoint s1; do $$begin null | savepoint s$n; do $$ begin null /* cut */"]
    );
    let groups = file.reader().groups(&with_id(old_id("do $1")), BY_SHAPE, Ranking::Calls, 9).unwrap();
    assert_eq!(groups.iter().map(|group| group.totals.calls).collect::<Vec<_>>(), [2091, 2, 1]);
}

#[test]
fn many_shapes_and_many_rows_take_many_transactions_and_doing_it_again_changes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    file.put((1..=2500).map(|ccnt| {
        let sql = format!("insert into t{ccnt} values (null)");
        old(ccnt, &sql, &sql, 0)
    }));
    file.put((3001..=7500).map(|ccnt| old(ccnt, "close c1", "close c1", (ccnt / 7).into())));
    assert!(reshape_in_steps(&mut file) >= 6);
    let closes = format!("statements where query_id = {}", new_id("close c2").cast_signed());
    let inserts = "statements join texts on id = query_id where text like 'insert into t% values ($1)'";
    for _ in 0..2 {
        assert_eq!([&closes, inserts, "renamed_shapes"].map(|rows| file.count(rows)), [4500, 2500, 2501]);
        reshape_in_steps(&mut file);
    }
}

#[test]
fn every_released_file_ends_with_the_shapes_of_its_texts() {
    for version in 1..=3 {
        let directory = tempfile::tempdir().unwrap();
        let released = format!("{}/../../../tests/history/version-{version}.db", env!("CARGO_MANIFEST_DIR"));
        std::fs::copy(released, path_in(&directory)).unwrap();
        let mut file = open(&directory, Duration::MAX, u64::MAX);
        file.trim(Timestamp::now());
        let rows = file.count("statements");
        assert!(file.horizons().reshaped_through.is_some());
        reshape_in_steps(&mut file);
        assert_eq!(file.count("statements where query_id = 0 or query_id in (select id from texts)"), rows);
        let everything = Filter { period: Timestamp(0)..Timestamp(i64::MAX), ..Filter::default() };
        for row in file.reader().list(&everything, None, None, 1000).unwrap() {
            if !row.sql.shortened && !row.sql.text.contains("********") {
                assert_eq!(row.sql.shape.id, new_id(&row.sql.text), "version {version}: {}", row.sql.text);
            }
        }
    }
}
