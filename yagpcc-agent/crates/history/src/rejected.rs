//! The table `rejected`, which keeps the newest of the records that the database would not take.

use serde_json::{Map, Value as Json};
use yagpcc_model::{QueryKey, Timestamp};

use crate::{
    Batch, Database, Result,
    records::Texts,
    schema::{SESSIONS, STATEMENTS},
    value::{Sql, Value},
};

/// These two keep the table to some hundreds of kilobytes.
const MAX_ROWS: usize = 100;
const MAX_TEXT_BYTES: usize = 1024;

fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned()
}

/// A record that the database would not take, even by itself.
pub struct Rejected {
    table: &'static str,
    pub key: QueryKey,
    pub reason: String,
    /// A JSON object of its columns that are not null or 0, with texts beside their ids.
    content: String,
}

impl Rejected {
    /// Describes the first record of a batch.
    pub fn first_of(batch: &Batch, reason: &str) -> Option<Self> {
        let mut texts = Texts::default();
        let (table, key, row) = match batch.finished.first() {
            Some((found, _)) => (&STATEMENTS, found.key(), batch.statement_rows(&mut texts).next()?),
            None => (&SESSIONS, batch.snapshots.first()?.key, batch.session_rows(&mut texts).next()?),
        };
        let mut content = Map::new();
        for (column, value) in table.names().zip(row) {
            if let Some(name) = column.strip_suffix("_id")
                && let Value::Integer(id) = &value
                && let Some(stored) = texts.by_id.get(id)
            {
                content.insert(name.into(), shortened(&stored.text).into());
            }
            let value: Json = match value {
                Value::Null | Value::Integer(0) => continue,
                Value::Integer(number) | Value::Time(number) => number.into(),
                Value::Real(number) => number.into(),
                Value::Text(text) => shortened(&text).into(),
            };
            content.insert(column.into(), value);
        }
        Some(Self {
            table: table.name,
            key,
            reason: shortened(reason),
            content: Json::Object(content).to_string(),
        })
    }

    /// Adds it to the table, and deletes the oldest rows there.
    pub fn store(&self, database: &mut dyn Database) -> Result<()> {
        let mut insert = Sql::default();
        let values = [
            insert.bind(Timestamp::now()),
            insert.bind(self.table),
            insert.bind(self.key.session.epoch),
            insert.bind(self.key.session.id),
            insert.bind(self.key.ccnt),
            insert.bind(self.reason.clone()),
            insert.bind(self.content.clone()),
        ];
        database.execute(&insert.with(format!("insert into rejected values ({})", values.join(", "))))?;
        database.execute(&Sql::default().with(format!(
            "delete from rejected where rejected_at <= \
             (select rejected_at from rejected order by rejected_at desc limit 1 offset {MAX_ROWS})"
        )))
    }
}

/// Applies the retention time to the table.
pub fn delete_before(database: &mut dyn Database, cutoff: Timestamp) -> Result<()> {
    let mut sql = Sql::default();
    let cutoff = sql.bind(cutoff);
    database.execute(&sql.with(format!("delete from rejected where rejected_at < {cutoff}")))
}
