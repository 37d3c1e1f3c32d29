//! Writes a batch to a file.

use rusqlite::{Connection, params, params_from_iter};
use yagpcc_model::Timestamp;

use super::connection::query;
use crate::{
    batch::Batch,
    records::TextSet,
    sql::{Sql, Value},
    tables::{Columns, SESSIONS, SLICES, STATEMENTS, TEXTS, Table},
};

/// Writes a batch and makes some changes, in one transaction.
pub fn write_batch(connection: &Connection, batch: &Batch, changes: &[Sql]) -> rusqlite::Result<()> {
    let transaction = connection.unchecked_transaction()?;
    delete_replaced(connection, batch)?;
    let mut texts = TextSet::default();
    // Slices go first, since their statement's trigger counts them.
    insert(connection, &SLICES, batch.slice_rows())?;
    insert(connection, &STATEMENTS, batch.statement_rows(&mut texts))?;
    insert(connection, &SESSIONS, batch.session_rows(&mut texts))?;
    store_texts(connection, texts, batch.texts_needed_until(1))?;
    for change in changes {
        query(connection, change, &mut |_| {})?;
    }
    transaction.commit()
}

/// Deletes the rows that have the keys of the batch's. Triggers delete their slices.
fn delete_replaced(connection: &Connection, batch: &Batch) -> rusqlite::Result<()> {
    let mut delete =
        connection.prepare_cached("delete from statements where (tmid, ssid, ccnt) = (?, ?, ?)")?;
    for (record, _) in &batch.finished {
        let key = record.key();
        delete.execute([key.session.epoch, key.session.id, key.ccnt])?;
    }
    let mut delete =
        connection.prepare_cached("delete from sessions where (taken, tmid, ssid) = (?, ?, ?)")?;
    for snapshot in &batch.snapshots {
        let session = snapshot.key.session;
        delete.execute(params![Value::from(snapshot.taken), session.epoch, session.id])?;
    }
    Ok(())
}

fn insert<'a>(
    connection: &Connection,
    table: &Table,
    rows: impl Iterator<Item = impl Columns<'a>>,
) -> rusqlite::Result<()> {
    let mut rows = rows.peekable();
    if rows.peek().is_none() {
        return Ok(());
    }
    let mut insert = connection.prepare_cached(&table.insert())?;
    for row in rows {
        insert.execute(params_from_iter(table.values(row)))?;
    }
    Ok(())
}

/// Inserts the texts that are new, and raises the time and the tier of those that are stored already.
pub fn store_texts(connection: &Connection, texts: TextSet, needed_until: Timestamp) -> rusqlite::Result<()> {
    let mut upsert = connection.prepare_cached(&format!(
        "{} on conflict do update \
         set needed_until = max(needed_until, excluded.needed_until), tier = max(tier, excluded.tier) \
         where needed_until < excluded.needed_until or tier < excluded.tier",
        TEXTS.insert()
    ))?;
    let mut values = Vec::new();
    for row in texts.into_rows(needed_until) {
        row.write(&mut values);
        upsert.execute(params_from_iter(values.drain(..)))?;
    }
    Ok(())
}
