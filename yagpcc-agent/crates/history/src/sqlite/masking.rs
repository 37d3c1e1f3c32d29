//! The part of the upgrade to version 4 that needs Rust: masking the credentials in a file's old texts.
//!
//! Changing the texts is not enough, since `SQLite` leaves old bytes in free pages and in the unused
//! parts of any page. `VACUUM` would need room for two more copies of the file. So `4_set_aside.sql` renames
//! the old tables, and their rows are moved to new ones in small transactions while `secure_delete` fills each
//! page that is freed with zeros. That takes little room, and goes on after a kill.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use rusqlite::{Connection, OptionalExtension, params_from_iter};
use yagpcc_model::Timestamp;

use super::{
    connection::{pragma, query, release_free_pages, stored_columns},
    schema::ROW_BYTES,
    write::store_texts,
};
use crate::{
    migrations::remask::{TextIds, remask},
    records::TextSet,
    sql::{Sql, Value, comma_list, time_from_micros},
    tables::{SESSIONS, SLICES, STATEMENTS, Table, columns},
    tier::Tier,
};

/// The empty table that `4_set_aside.sql` makes, and that exists until the upgrade is complete.
const MARKER_TABLE: &str = "unfinished_upgrade";

/// How long one call of [`advance`] works. The agent writes its new records between two calls.
const MAX_WORK_TIME: Duration = Duration::from_millis(800);
const MAX_ROWS_PER_TRANSACTION: usize = 2048;
/// The room on the disk that one row can need, since it may change a page of its own in each index.
const LOG_BYTES_PER_ROW: u64 = 32 << 10;
const PAGES_PER_RELEASE: u32 = 32;

pub fn is_unfinished(connection: &Connection) -> rusqlite::Result<bool> {
    has_table(connection, MARKER_TABLE)
}

/// Gets an unfinished upgrade ready to go on, whichever agent began it. Call it before any row is written.
pub fn resume(connection: &Connection) -> rusqlite::Result<()> {
    connection.execute_batch("pragma secure_delete = on")?;
    // The free pages have old bytes, and must not be used again as they are.
    let free_pages: u32 = pragma(connection, "freelist_count")?;
    for _ in 0..free_pages.div_ceil(PAGES_PER_RELEASE) {
        empty_log(connection)?;
        release_free_pages(connection, PAGES_PER_RELEASE)?;
    }
    Ok(())
}

/// Works for a short while, in transactions that fit in `free_bytes`. Returns whether the upgrade is complete.
pub fn advance(connection: &Connection, free_bytes: u64) -> rusqlite::Result<bool> {
    let rows_that_fit = usize::try_from(free_bytes / LOG_BYTES_PER_ROW).unwrap_or(usize::MAX);
    let budget = rows_that_fit.clamp(1, MAX_ROWS_PER_TRANSACTION);
    let began = Instant::now();
    // While a reader keeps the log from being emptied, more work would only make it grow.
    while began.elapsed() < MAX_WORK_TIME && empty_log(connection)? {
        if step(connection, budget)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Does one transaction's work, of about `budget` rows. Returns whether the upgrade is complete.
pub fn step(connection: &Connection, budget: usize) -> rusqlite::Result<bool> {
    if !has_table(connection, "old_texts")? {
        // Until the log is emptied, the file itself has the pages as they were.
        if !empty_log(connection)? {
            return Ok(false);
        }
        connection.execute_batch(&format!("drop table {MARKER_TABLE}; pragma secure_delete = off"))?;
        return Ok(true);
    }
    let transaction = connection.unchecked_transaction()?;
    let mut mover = RowMover::new(connection, budget);
    // Sessions go first, so that from then on only the statements' times say which texts are needed.
    let has_worked =
        mover.move_rows(&SESSIONS)? || mover.delete_old_texts()? || mover.move_rows(&STATEMENTS)?;
    if !has_worked {
        connection.execute_batch(
            "drop table old_statements; drop table old_slices; drop table old_sessions; drop table old_texts",
        )?;
    }
    transaction.commit()?;
    Ok(false)
}

/// Copies the log into the file and empties it. Returns false if a reader prevents that.
fn empty_log(connection: &Connection) -> rusqlite::Result<bool> {
    let is_busy: bool = pragma(connection, "wal_checkpoint(truncate)")?;
    Ok(!is_busy)
}

fn has_table(connection: &Connection, name: &str) -> rusqlite::Result<bool> {
    connection
        .query_row("select exists (select 1 from sqlite_schema where name = ?)", [name], |row| row.get(0))
}

columns! {
    /// A row of `old_statements` or `old_sessions`, without its figures.
    struct OldRow {
        micros: i64,
        tmid: i64,
        ssid: i64,
        ccnt: i64,
        tier: Tier,
        ids: TextIds,
    }
}

impl OldRow {
    /// The values of the columns that order its table.
    const fn position(&self) -> [i64; 4] {
        [self.micros, self.tmid, self.ssid, self.ccnt]
    }
}

/// One transaction's work of moving rows to the new tables.
struct RowMover<'a> {
    connection: &'a Connection,
    /// The texts that have been read, by their old ids.
    old_texts: BTreeMap<i64, String>,
    new_texts: TextSet<'static>,
    /// What the ids of earlier rows became, since most rows have the same few texts.
    new_ids: BTreeMap<(TextIds, Tier), TextIds>,
    /// The rows written so far, in which a text counts as the rows that would take its room.
    cost: usize,
    /// The cost at which the transaction ends.
    budget: usize,
}

impl<'a> RowMover<'a> {
    fn new(connection: &'a Connection, budget: usize) -> Self {
        Self {
            connection,
            old_texts: BTreeMap::new(),
            new_texts: TextSet::default(),
            new_ids: BTreeMap::new(),
            cost: 0,
            budget,
        }
    }

    /// Moves the oldest rows of a table. Returns false if it has none.
    fn move_rows(&mut self, table: &Table) -> rusqlite::Result<bool> {
        let Some(last) = self.copy_rows(table)? else { return Ok(false) };
        let needed_until = Timestamp::at_minute(time_from_micros(last.micros).minute() + 1);
        store_texts(self.connection, std::mem::take(&mut self.new_texts), needed_until)?;
        if table.name == STATEMENTS.name {
            self.delete_up_to(&SLICES, &last)?;
        }
        self.delete_up_to(table, &last)?;
        Ok(true)
    }

    fn delete_up_to(&self, table: &Table, last: &OldRow) -> rusqlite::Result<()> {
        let sql = format!(
            "delete from old_{} where ({}, tmid, ssid, ccnt) <= (?, ?, ?, ?)",
            table.name,
            table.time_column()
        );
        self.connection.prepare_cached(&sql)?.execute(last.position())?;
        Ok(())
    }

    /// Copies the oldest rows of a table, and returns the last of them.
    fn copy_rows(&mut self, table: &Table) -> rusqlite::Result<Option<OldRow>> {
        let mut copy_row = self.connection.prepare_cached(&self.copy_statement(table)?)?;
        let mut copy_slices = self.connection.prepare_cached(&self.copy_statement(&SLICES)?)?;
        let mut last = None;
        for row in self.oldest_rows(table)? {
            if self.cost >= self.budget {
                break;
            }
            let row = last.insert(row);
            if table.name == STATEMENTS.name {
                if self.is_replaced(row)? {
                    continue;
                }
                self.cost += copy_slices.execute(row.position())?;
            }
            let new_ids = self.mask_texts(row)?;
            let parameters = row.position().map(Value::from).into_iter().chain(new_ids.values());
            // `sessions` has only the first of the ids.
            let parameters = parameters.take(copy_row.parameter_count());
            self.cost += copy_row.execute(params_from_iter(parameters))?;
        }
        Ok(last)
    }

    /// The statement that copies the old rows at a position. Its parameters are the position and the new [`TextIds`].
    ///
    /// It names the old table's own columns, so those that were added since get their defaults.
    fn copy_statement(&self, table: &Table) -> rusqlite::Result<String> {
        let columns = stored_columns(self.connection, &format!("old_{}", table.name))?;
        let id_columns: Vec<_> = TextIds::column_names().collect();
        let value_of = |column: &String| match id_columns.iter().position(|id_column| id_column == column) {
            Some(index) => format!("?{}", 5 + index),
            None => column.clone(),
        };
        Ok(format!(
            "insert or ignore into {name} ({}) select {} from old_{name} where ({}, tmid, ssid, ccnt) = (?1, ?2, ?3, ?4)",
            columns.join(", "),
            comma_list(columns.iter().map(value_of)),
            table.time_column(),
            name = table.name,
        ))
    }

    fn oldest_rows(&self, table: &Table) -> rusqlite::Result<Vec<OldRow>> {
        let tier = if table.name == STATEMENTS.name { Tier::of_new_row() } else { "0".into() };
        let mut sql = Sql::default();
        let select = format!(
            "select {}, tmid, ssid, ccnt, {tier}, {} from old_{} order by {} limit {}",
            table.time_column(),
            TextIds::select_list(table),
            table.name,
            table.key.join(", "),
            sql.bind(self.budget)
        );
        let mut rows = Vec::new();
        query(self.connection, &sql.with_text(select), &mut |mut row| rows.push(row.read()))?;
        Ok(rows)
    }

    /// Whether this agent has stored the statement since, as it does for one that ran through the restart.
    fn is_replaced(&self, row: &OldRow) -> rusqlite::Result<bool> {
        self.connection
            .prepare_cached("select 1 from statements where (tmid, ssid, ccnt) = (?, ?, ?)")?
            .exists([row.tmid, row.ssid, row.ccnt])
    }

    /// Adds a row's masked texts to the new ones, and returns their ids.
    fn mask_texts(&mut self, row: &OldRow) -> rusqlite::Result<TextIds> {
        if let Some(new_ids) = self.new_ids.get(&(row.ids, row.tier)) {
            return Ok(*new_ids);
        }
        for id in row.ids.present() {
            self.load_old_text(id)?;
        }
        let new_ids = remask(row.ids, row.tier, &self.old_texts, &mut self.new_texts);
        self.new_ids.insert((row.ids, row.tier), new_ids);
        Ok(new_ids)
    }

    fn load_old_text(&mut self, id: i64) -> rusqlite::Result<()> {
        if self.old_texts.contains_key(&id) {
            return Ok(());
        }
        let mut sql = Sql::default();
        let select = format!("select text from old_texts where id = {}", sql.bind(id));
        query(self.connection, &sql.with_text(select), &mut |mut row| {
            let text: String = row.read();
            self.cost += text.len() / ROW_BYTES;
            self.old_texts.insert(id, text);
        })
    }

    /// Deletes some of the old texts that no old statement needs. Returns false if there are none.
    fn delete_old_texts(&mut self) -> rusqlite::Result<bool> {
        let sql = "delete from old_texts where id = (select id from old_texts \
            where needed_until <= coalesce((select min(ended) from old_statements), ?) limit 1) \
            returning coalesce(length(text), 0)";
        let mut delete = self.connection.prepare_cached(sql)?;
        while self.cost < self.budget
            && let Some(length) = delete.query_row([i64::MAX], |row| row.get::<_, u32>(0)).optional()?
        {
            self.cost += 1 + length as usize / ROW_BYTES;
        }
        Ok(self.cost != 0)
    }
}
