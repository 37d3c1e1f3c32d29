//! The table `rejected`, which keeps the newest of the records that the database would not take.

use serde_json::{Map, Value as Json};
use yagpcc_model::{QueryKey, Timestamp};

use crate::{
    backend::WritableBackend,
    batch::Batch,
    error::Result,
    records::TextSet,
    sql::{Sql, Value},
    tables::{REJECTED, RejectedRow, SESSIONS, STATEMENTS, Table},
};

/// How many rows the table keeps. With [`MAX_TEXT_BYTES`], that holds it to some hundreds of kilobytes.
const MAX_ROWS: usize = 100;
const MAX_TEXT_BYTES: usize = 1024;

fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned()
}

/// A record that the database would not take, even by itself.
pub struct RejectedRecord {
    table: &'static str,
    pub key: QueryKey,
    pub reason: String,
    /// Its columns and texts, as JSON.
    content: String,
}

impl RejectedRecord {
    /// Describes the first record of a batch.
    pub fn first_of(batch: &Batch, reason: &str) -> Option<Self> {
        let mut texts = TextSet::default();
        let first_statement = batch.statement_rows(&mut texts).next();
        let (table, key, values) = if let Some(row) = first_statement {
            (&STATEMENTS, row.key, STATEMENTS.values(row))
        } else {
            let row = batch.session_rows(&mut texts).next()?;
            (&SESSIONS, row.key, SESSIONS.values(row))
        };
        Some(Self {
            table: table.name,
            key,
            reason: shortened(reason),
            content: to_json(table, values, &texts),
        })
    }

    /// Adds it to the table, and deletes the oldest rows there.
    pub fn store(&self, backend: &mut dyn WritableBackend) -> Result<()> {
        let row = RejectedRow {
            rejected_at: Timestamp::now(),
            table_name: self.table.into(),
            key: self.key,
            reason: self.reason.clone(),
            content: self.content.clone(),
        };
        backend.execute(&Sql { text: REJECTED.insert(), parameters: REJECTED.values(row) })?;
        backend.execute(&Sql::plain(format!(
            "delete from rejected where rejected_at <= \
             (select rejected_at from rejected order by rejected_at desc limit 1 offset {MAX_ROWS})"
        )))
    }
}

/// A JSON object of a row's columns that are not null or 0, with texts beside their ids.
fn to_json(table: &Table, values: Vec<Value>, texts: &TextSet) -> String {
    let mut object = Map::new();
    for (column, value) in table.column_names().zip(values) {
        if let Some(name) = column.strip_suffix("_id")
            && let Value::Integer(id) = &value
            && let Some(stored) = texts.by_id.get(id)
        {
            object.insert(name.into(), shortened(&stored.text).into());
        }
        let value: Json = match value {
            Value::Null | Value::Integer(0) | Value::Blob(_) => continue,
            Value::Integer(number) | Value::Time(number) => number.into(),
            Value::Real(number) => number.into(),
            Value::Text(text) => shortened(&text).into(),
        };
        object.insert(column.into(), value);
    }
    Json::Object(object).to_string()
}

/// Applies the retention time to the table.
pub fn delete_rejected_before(backend: &mut dyn WritableBackend, cutoff: Timestamp) -> Result<()> {
    let mut sql = Sql::default();
    let cutoff = sql.bind(cutoff);
    backend.execute(&sql.with_text(format!("delete from rejected where rejected_at < {cutoff}")))
}
