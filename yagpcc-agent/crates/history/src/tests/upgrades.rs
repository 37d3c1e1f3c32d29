//! Files that released agents wrote. Every credential in them has the word `canary`.

use std::{fs, path::Path};

use rusqlite::{Connection, config::DbConfig};
use yagpcc_model::MetricSet;

use super::{schema::describe_schema, *};
use crate::{migrations::remask::TextIds, records::text_id, tables::RECORD_TABLES};

/// The versions whose texts are masked by the upgrade. `schema.rs` tests the step from version 4.
const OLD_VERSIONS: [usize; 3] = [1, 2, 3];

fn copy_of_version(version: usize) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let file = format!("{}/../../../tests/history/version-{version}.db", env!("CARGO_MANIFEST_DIR"));
    fs::copy(file, directory.path().join("history.db")).unwrap();
    directory
}

fn connect(directory: &TempDir) -> Connection {
    Connection::open(directory.path().join("history.db")).unwrap()
}

/// Puts a credential in a statement's text, in deleted texts of many sizes, and in a log that is left behind.
fn plant_canaries(directory: &TempDir) {
    let connection = connect(directory);
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).unwrap();
    let sql = "with recursive numbers (n) as (select 1 union all select n + 1 from numbers where n < 200) \
        insert into texts select n, 0, replace(hex(zeroblob(n * n / 20)), '00', 'canary') from numbers; \
        delete from texts where id between 1 and 200; \
        pragma wal_checkpoint(truncate); \
        update texts set text = text || '; select crypt(''canary'', ''x'')' \
        where id = (select text_id from statements where text_id <> query_id)";
    connection.execute_batch(sql).unwrap();
}

/// Whether any file in the directory has these bytes.
fn holds(directory: &Path, bytes: &[u8]) -> bool {
    let mut files = fs::read_dir(directory).unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap());
    files.any(|content| memchr::memmem::find(&content, bytes).is_some())
}

fn upgraded(directory: &TempDir) -> TestFile {
    let mut file = open(directory, Duration::MAX, u64::MAX);
    file.trim(Timestamp::now());
    file
}

/// Every record, with the columns that the oldest version has, apart from its texts' ids.
fn figures(directory: &TempDir) -> Vec<String> {
    let connection = connect(directory);
    let mut rows = Vec::new();
    for table in RECORD_TABLES {
        let is_later = |name: &str| {
            let metrics = &Metric::ALL[Metric::ProcessTime as usize..];
            let added = [
                "later_marks",
                "last_ended",
                "application",
                "client_address",
                "role_name",
                "resource_queue",
                "tags",
                "is_costliest",
                "plan_tree_id",
                "plan_figures_id",
                "table_reads_id",
            ];
            (table.name == "statements" && added.contains(&name))
                || metrics.iter().any(|metric| metric.column() == name)
        };
        let names =
            table.column_names().filter(|name| !TextIds::columns_in(table).contains(name) && !is_later(name));
        let quoted: Vec<_> = names.map(|name| format!("quote({name})")).collect();
        let sql = format!("select {} from {} order by 1", quoted.join(" || ' ' || "), table.name);
        let mut select = connection.prepare(&sql).unwrap();
        rows.extend(select.query_map([], |row| row.get::<_, String>(0)).unwrap().map(|row| row.unwrap()));
    }
    rows
}

fn everything() -> Filter {
    Filter { period: Timestamp(0)..Timestamp(i64::MAX), nested: true, ..Filter::default() }
}

#[test]
fn every_older_version_opens_whole_with_the_tables_of_a_new_file_and_no_credential() {
    let new_schema = describe_schema(&mut upgraded(&tempfile::tempdir().unwrap()));
    for version in OLD_VERSIONS {
        let directory = copy_of_version(version);
        let before = figures(&directory);
        plant_canaries(&directory);
        assert!(holds(directory.path(), b"canary"));

        let mut file = upgraded(&directory);
        assert!(!holds(directory.path(), b"canary"), "version {version}");
        assert_eq!(describe_schema(&mut file), new_schema, "version {version}");
        assert_eq!(figures(&directory), before);
        assert_eq!(file.count("pragma_integrity_check where integrity_check = 'ok'"), 1);
        for column in TextIds::column_names() {
            let dangling =
                format!("statements where {column} <> 0 and {column} not in (select id from texts)");
            assert_eq!(file.count(&dangling), 0, "{column} in version {version}");
        }
        let statements = file.count("statements");
        let ranked = file.reader().list(&everything(), Some(Metric::Cpu), None, 1000).unwrap();
        assert!(statements >= 3 && ranked.len() as u64 == statements, "version {version}");
        let added = MetricSet::FAULTS | MetricSet::WAL;
        assert!(ranked.iter().all(|old| old.quality.missing.within(added) == added), "version {version}");
        assert_eq!(
            file.count("(select sum(calls) from hours intersect select sum(calls) from statements)"),
            1
        );
    }
}

#[test]
fn ordinary_texts_stay_as_they_were_and_masked_ones_lose_their_ids() {
    let directory = copy_of_version(3);
    let old_texts: Vec<(i64, String)> = {
        let connection = connect(&directory);
        let mut select = connection.prepare("select id, text from texts").unwrap();
        select.query_map([], |row| row.try_into()).unwrap().map(|row| row.unwrap()).collect()
    };
    let mut file = upgraded(&directory);

    // An id is a hash of the text, against which guesses of the credential could be checked.
    let secret: Vec<_> = old_texts.iter().filter(|(_, text)| text.contains("canary")).collect();
    assert_eq!(secret.len(), 9);
    for (id, text) in secret {
        assert!(!holds(directory.path(), &id.to_be_bytes()), "{text}");
    }
    for text in ["select count(*), 'readable' from generate_series(1, 4000000);", "division by zero"] {
        assert_eq!(file.count(&format!("texts where id = {}", text_id(text).unwrap())), 1, "{text}");
    }
    assert_eq!(file.count("texts where text like 'Aggregate%Function Scan on generate_series%'"), 2);
    assert_eq!(
        file.count("statements join texts on id = text_id where text like 'create external table%'"),
        2
    );
    assert_eq!(file.count("sessions where text_id not in (select id from texts)"), 0);
}

#[test]
fn an_upgrade_that_is_killed_after_any_transaction_is_finished_by_the_next_agent() {
    let directory = copy_of_version(3);
    let before = figures(&directory);
    plant_canaries(&directory);
    let file = open_file(&directory, Duration::MAX, u64::MAX);
    let mut kills = 0;
    loop {
        // A kill leaves the files as they are now.
        let left = tempfile::tempdir().unwrap();
        for name in ["history.db", "history.db-wal"] {
            fs::copy(directory.path().join(name), left.path().join(name)).unwrap();
        }
        let refusal = open_to_read(&path_in(&left)).err();
        assert!(refusal.unwrap().to_string().contains("being upgraded"));
        let _open = upgraded(&left);
        assert!(!holds(left.path(), b"canary"), "after {kills} transactions");
        assert_eq!(figures(&left), before);
        kills += 1;
        if file.upgrade_step() {
            break;
        }
    }
    assert!(kills > 8, "{kills}");
}

#[test]
fn what_is_written_during_an_upgrade_is_kept_and_replaces_an_old_row() {
    let directory = copy_of_version(3);
    let any_key = "select tmid, ssid, ccnt from statements";
    let (epoch, id, ccnt) = connect(&directory).query_row(any_key, [], |row| row.try_into()).unwrap();
    let key = SessionKey { id, epoch }.query(ccnt);

    let mut file = open(&directory, Duration::MAX, u64::MAX);
    file.put([statement(1, "select 'new'", 0, 0), Statement { key, ..statement(2, "select 'again'", 0, 0) }]);
    drop(file);
    let mut file = upgraded(&directory);
    assert_eq!(file.count("statements"), 11 + 1);
    let replaced = file.reader().find(key).unwrap().unwrap();
    assert!(matches!(replaced.kind, yagpcc_model::QueryKind::Precise(_)));
    assert_eq!(&*replaced.sql.text, "select 'again'");
}
