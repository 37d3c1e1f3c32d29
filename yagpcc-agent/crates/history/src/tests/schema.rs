//! The tables of a new file against those of the frozen migrations, and the columns that are added by themselves.

use std::collections::BTreeSet;

use super::*;
use crate::tables::RECORD_TABLES;

/// A line for each table, column, index and trigger. The columns' order is left out, since added ones come last.
pub fn describe_schema(file: &mut TestFile) -> BTreeSet<String> {
    let select = "select concat_ws('|', name, wr) from pragma_table_list where schema = 'main' \
        union all select concat_ws('|', object.name, field.name, field.type, field.\"notnull\", field.pk, field.hidden) \
          from sqlite_schema object, pragma_table_xinfo(object.name) field where object.type = 'table' \
        union all select coalesce(sql, name) from sqlite_schema where type <> 'table'";
    let mut lines = BTreeSet::new();
    let mut add_line = |mut row: Row| {
        lines.insert(row.read::<String>().split_whitespace().collect());
    };
    file.writer.backend.query(&Sql::plain(select), &mut add_line).unwrap();
    lines
}

#[test]
fn a_file_of_version_4_has_the_columns_indexes_and_triggers_of_a_new_one() {
    let released = tempfile::tempdir().unwrap();
    let steps = [
        "pragma application_id = 0x59414750; pragma user_version = 4;",
        include_str!("../migrations/sqlite/1.sql"),
        include_str!("../migrations/sqlite/2.sql"),
        include_str!("../migrations/sqlite/3.sql"),
        include_str!("../migrations/sqlite/4.sql"),
    ];
    rusqlite::Connection::open(path_in(&released)).unwrap().execute_batch(&steps.concat()).unwrap();
    let new = tempfile::tempdir().unwrap();

    let migrated_schema = describe_schema(&mut open(&released, Duration::MAX, u64::MAX));
    let new_schema = describe_schema(&mut open(&new, Duration::MAX, u64::MAX));
    let differences: Vec<_> = migrated_schema.symmetric_difference(&new_schema).collect();
    assert!(differences.is_empty(), "{differences:#?}");
    assert!(new_schema.contains("statements|ended|bigint|1|1|0"), "{new_schema:#?}");
}

#[test]
fn the_writer_adds_a_metric_that_a_file_lacks_without_a_new_version() {
    let directory = tempfile::tempdir().unwrap();
    let mut file = open(&directory, Duration::MAX, u64::MAX);
    let whole_schema = describe_schema(&mut file);
    let column = Metric::Rss.column();
    file.put([statement(1, "select 'before'", 0, 5)]);
    for table in RECORD_TABLES {
        file.execute(&format!("alter table {} drop column {column}", table.name));
    }
    drop(file);
    let refusal = open_to_read(&path_in(&directory)).err().unwrap();
    assert!(refusal.to_string().contains("being upgraded"), "{refusal}");

    let mut file = open(&directory, Duration::MAX, u64::MAX);
    file.put([statement(2, "select 'after'", 1, 7)]);
    assert_eq!(describe_schema(&mut file), whole_schema);
    assert_eq!(
        file.count(&format!("pragma_user_version where user_version = {}", migrations::FILE_VERSION)),
        1
    );
    assert_eq!(
        file.count(&format!("statements where (ccnt, cpu_ns, {column}) in (values (1, 5, 0), (2, 7, 7))")),
        2
    );
    let filter = Filter { period: Timestamp(0)..Timestamp::at_minute(9), ..Filter::default() };
    assert_eq!(file.reader().list(&filter, Some(Metric::Rss), None, 9).unwrap().len(), 2);
}
