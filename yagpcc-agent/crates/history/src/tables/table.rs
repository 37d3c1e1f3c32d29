//! A table, and the SQL that follows from its columns.

use std::sync::LazyLock;

use super::columns::{Column, ColumnType, Columns};
use crate::sql::{Dialect, Value, comma_list};

pub struct Table {
    pub name: &'static str,
    /// The columns that tell its rows apart.
    pub key: &'static [&'static str],
    columns: LazyLock<Vec<Column>>,
}

impl Table {
    pub const fn new(name: &'static str, key: &'static [&'static str], columns: fn() -> Vec<Column>) -> Self {
        Self { name, key, columns: LazyLock::new(columns) }
    }

    /// The column by which a table of records is ordered, partitioned and trimmed.
    pub const fn time_column(&self) -> &'static str {
        self.key[0]
    }

    /// The columns' names, in the order that rows are written and read in.
    pub fn column_names(&self) -> impl Iterator<Item = &'static str> {
        self.columns.iter().map(|column| column.name)
    }

    pub fn has_column(&self, name: &str) -> bool {
        self.column_names().any(|column| column == name)
    }

    /// The columns' names, for an `insert`, a `copy` or a `select`.
    pub fn column_list(&self) -> String {
        comma_list(self.column_names())
    }

    /// The columns' names and types, for a `create table`.
    pub fn declarations(&self, dialect: Dialect) -> String {
        comma_list(self.columns.iter().map(|column| column.declaration(dialect)))
    }

    /// The `insert` of one row, with parameters from `$1` up.
    pub fn insert(&self) -> String {
        let placeholders = comma_list((1..=self.columns.len()).map(|number| format!("${number}")));
        format!("insert into {} ({}) values ({placeholders})", self.name, self.column_list())
    }

    /// The values of one of this table's rows, in the order of its columns.
    pub fn values<'a>(&self, row: impl Columns<'a>) -> Vec<Value<'a>> {
        let mut values = Vec::with_capacity(self.columns.len());
        row.write(&mut values);
        values
    }

    /// The statements that give a stored table with these columns the metrics that it lacks.
    pub fn add_missing_metrics(&self, stored_columns: &[String], dialect: Dialect) -> Vec<String> {
        let additions = self
            .columns
            .iter()
            .filter(|column| column.column_type == ColumnType::Metric)
            .filter(|column| !stored_columns.iter().any(|stored| stored == column.name))
            .map(|column| format!("add column {}", column.declaration(dialect)));
        let mut actions: Vec<_> = additions.collect();
        // `SQLite` takes one column at a time, and Greenplum 6 rewrites the table for each statement.
        if dialect != Dialect::Sqlite && !actions.is_empty() {
            actions = vec![actions.join(", ")];
        }
        actions.iter().map(|action| format!("alter table {} {action};", self.name)).collect()
    }
}
