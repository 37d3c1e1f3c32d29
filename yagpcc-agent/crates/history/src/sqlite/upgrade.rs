//! Upgrades a file from before version 4, whose texts may hold credentials.
//!
//! Changing the texts is not enough, since `SQLite` leaves old bytes in free pages and in the unused
//! parts of any page. `VACUUM` would need room for two more copies of the file. So the old tables are
//! renamed, and their rows are moved to new ones in small transactions while `secure_delete` fills each
//! page that is freed with zeros. That takes little room, and goes on after a kill.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use rusqlite::{Connection, OptionalExtension, params_from_iter};
use yagpcc_model::Timestamp;

use super::{keep_texts, pragma, release_free_pages};
use crate::{
    records::Texts,
    remask,
    remask::{ID_COLUMNS, TextIds},
    schema,
    schema::{Dialect, ROW_BYTES, SESSIONS, SLICES, STATEMENTS, Table},
    tier::Tier,
};

/// This table has no rows, and exists until the upgrade is complete.
const MARKER: &str = "unfinished_upgrade";

/// The agent writes its new records between two such stretches.
const WORK_FOR: Duration = Duration::from_millis(800);
const MAX_ROWS_PER_TRANSACTION: usize = 2048;
/// The room on the disk that one row can need, since it may change a page of its own in each index.
const LOG_BYTES_PER_ROW: u64 = 32 << 10;
const PAGES_PER_RELEASE: u32 = 32;

/// The statements that put the old tables of this version aside, and make new ones.
pub fn preparation(version: usize) -> String {
    let add_columns = schema::steps(version.min(2)..2, Dialect::Sqlite);
    let rename = |name| format!("alter table {name} rename to old_{name};");
    let rename = ["statements", "slices", "sessions", "texts"].map(rename).concat();
    let new_tables = schema::migration(0, Dialect::Sqlite);
    // What is dropped here is not zeroed, which would take as much room in the log. Its pages are released.
    format!(
        "{add_columns} drop trigger statement_added; drop trigger statement_removed; \
         drop trigger if exists statement_peaked; drop table hours; drop table if exists peaks; \
         drop index statements_by_key; drop index statements_by_shape; drop index texts_by_need; {rename} \
         pragma secure_delete = on; create index old_texts_by_need on old_texts (needed_until); \
         {new_tables} create table {MARKER} (unused);"
    )
}

/// Copies the log into the file and empties it. Returns false if a reader prevents that.
fn empty_log(connection: &Connection) -> rusqlite::Result<bool> {
    Ok(!pragma::<bool>(connection, "wal_checkpoint(truncate)")?)
}

fn has_table(connection: &Connection, name: &str) -> rusqlite::Result<bool> {
    connection
        .query_row("select exists (select 1 from sqlite_schema where name = ?)", [name], |row| row.get(0))
}

pub fn is_unfinished(connection: &Connection) -> rusqlite::Result<bool> {
    has_table(connection, MARKER)
}

/// A row's time, `tmid`, `ssid` and `ccnt`, which are the order of its table.
type Position = [i64; 4];

/// A row of `old_statements` or `old_sessions`, without its figures.
struct Unmoved {
    position: Position,
    tier: Tier,
    ids: TextIds,
}

/// One transaction's work.
struct Move<'a> {
    connection: &'a Connection,
    /// The texts that have been read, by their old ids.
    old_texts: BTreeMap<i64, String>,
    new_texts: Texts<'static>,
    /// What the ids of earlier rows became, since most rows have the same few texts.
    new_ids: BTreeMap<(TextIds, Tier), TextIds>,
    /// The rows written so far, in which a text counts as the rows that would take its room.
    cost: usize,
}

impl Move<'_> {
    fn oldest_rows(&self, table: &Table, limit: usize) -> rusqlite::Result<Vec<Unmoved>> {
        let tier = if table.name == STATEMENTS.name { Tier::expression() } else { "0".into() };
        let sql = format!(
            "select {}, tmid, ssid, ccnt, {tier}, {} from old_{} order by {} limit ?",
            table.time(),
            remask::id_columns(table).join(", "),
            table.name,
            table.key().collect::<Vec<_>>().join(", ")
        );
        let read = |row: &rusqlite::Row| {
            let mut rest = (5..).map_while(|column| row.get_ref(column).ok().map(super::value));
            Ok(Unmoved {
                position: [row.get(0)?, row.get(1)?, row.get(2)?, row.get(3)?],
                tier: Tier::from_number(row.get(4)?),
                ids: remask::read_ids(&mut super::Row(&mut rest)),
            })
        };
        self.connection.prepare_cached(&sql)?.query_map([super::Value::from(limit)], read)?.collect()
    }

    /// Adds a row's masked texts to the new ones, and returns their ids.
    fn mask_texts(&mut self, row: &Unmoved) -> rusqlite::Result<TextIds> {
        if let Some(ids) = self.new_ids.get(&(row.ids, row.tier)) {
            return Ok(*ids);
        }
        let mut select = self.connection.prepare_cached("select text from old_texts where id = ?")?;
        for id in row.ids.into_iter().flatten() {
            if self.old_texts.contains_key(&id) {
                continue;
            }
            let read = |row: &rusqlite::Row| {
                Ok(super::Row(&mut row.get_ref(0).map(super::value).into_iter()).text())
            };
            if let Some(text) = select.query_row([id], read).optional()? {
                self.cost += text.len() / ROW_BYTES;
                self.old_texts.insert(id, text);
            }
        }
        self.new_texts.row_tier = row.tier;
        let ids = remask::remask(row.ids, &self.old_texts, &mut self.new_texts);
        self.new_ids.insert((row.ids, row.tier), ids);
        Ok(ids)
    }

    /// Whether this agent has stored the statement since, as it does for one that ran through the restart.
    fn is_replaced(&self, [_, key @ ..]: Position) -> rusqlite::Result<bool> {
        self.connection
            .prepare_cached("select 1 from statements where (tmid, ssid, ccnt) = (?, ?, ?)")?
            .exists(key)
    }

    /// Copies the oldest rows of a table, and returns the position of the last.
    fn copy_rows(&mut self, table: &Table, budget: usize) -> rusqlite::Result<Option<Position>> {
        let at_position = format!("({}, tmid, ssid, ccnt) = (?1, ?2, ?3, ?4)", table.time());
        let value_of = |name: &str| match ID_COLUMNS.iter().position(|column| *column == name) {
            Some(index) => format!("?{}", 5 + index),
            None => name.to_owned(),
        };
        let mut copy_row = self.connection.prepare_cached(&format!(
            "insert or ignore into {0} ({1}) select {2} from old_{0} where {at_position}",
            table.name,
            table.list(""),
            table.names().map(value_of).collect::<Vec<_>>().join(", ")
        ))?;
        let mut copy_slices = self.connection.prepare_cached(&format!(
            "insert or ignore into slices ({0}) select {0} from old_slices where (ended, tmid, ssid, ccnt) = (?, ?, ?, ?)",
            SLICES.list("")
        ))?;

        let mut last = None;
        for row in self.oldest_rows(table, budget)? {
            if self.cost >= budget {
                break;
            }
            last = Some(row.position);
            if table.name == STATEMENTS.name {
                if self.is_replaced(row.position)? {
                    continue;
                }
                self.cost += copy_slices.execute(row.position)?;
            }
            let ids = self.mask_texts(&row)?;
            let parameters = row.position.map(Some).into_iter().chain(ids).take(copy_row.parameter_count());
            self.cost += copy_row.execute(params_from_iter(parameters))?;
        }
        Ok(last)
    }

    /// Moves the oldest rows of a table. Returns false if it has none.
    fn move_rows(&mut self, table: &Table, budget: usize) -> rusqlite::Result<bool> {
        let Some(last) = self.copy_rows(table, budget)? else { return Ok(false) };
        let needed_until = Timestamp::at_minute(Timestamp(last[0].saturating_mul(1000)).minute() + 1);
        keep_texts(self.connection, &self.new_texts, needed_until)?;
        let slices = (table.name == STATEMENTS.name).then_some(&SLICES);
        for table in slices.into_iter().chain([table]) {
            let sql = format!(
                "delete from old_{} where ({}, tmid, ssid, ccnt) <= (?, ?, ?, ?)",
                table.name,
                table.time()
            );
            self.connection.prepare_cached(&sql)?.execute(last)?;
        }
        Ok(true)
    }

    /// Deletes some of the old texts that no old statement needs. Returns false if there are none.
    fn delete_old_texts(&mut self, budget: usize) -> rusqlite::Result<bool> {
        let sql = "delete from old_texts where id = (select id from old_texts \
            where needed_until <= coalesce((select min(ended) from old_statements), ?) limit 1) \
            returning coalesce(length(text), 0)";
        let mut delete = self.connection.prepare_cached(sql)?;
        while self.cost < budget
            && let Some(length) = delete.query_row([i64::MAX], |row| row.get::<_, u32>(0)).optional()?
        {
            self.cost += 1 + length as usize / ROW_BYTES;
        }
        Ok(self.cost != 0)
    }
}

/// Gets an unfinished upgrade ready to go on, whichever agent began it. Call it before anything else is written.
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

/// Does one transaction's work, of about `budget` rows. Returns whether the upgrade is complete.
pub fn step(connection: &Connection, budget: usize) -> rusqlite::Result<bool> {
    if !has_table(connection, "old_texts")? {
        // Until the log is emptied, the file itself has the pages as they were.
        if !empty_log(connection)? {
            return Ok(false);
        }
        connection.execute_batch(&format!("drop table {MARKER}; pragma secure_delete = off"))?;
        return Ok(true);
    }
    let transaction = connection.unchecked_transaction()?;
    let mut work = Move {
        connection,
        old_texts: BTreeMap::new(),
        new_texts: Texts::default(),
        new_ids: BTreeMap::new(),
        cost: 0,
    };
    // Sessions go first, so that from then on only the statements' times say which texts are needed.
    let has_moved = work.move_rows(&SESSIONS, budget)?
        || work.delete_old_texts(budget)?
        || work.move_rows(&STATEMENTS, budget)?;
    if !has_moved {
        connection.execute_batch(
            "drop table old_statements; drop table old_slices; drop table old_sessions; drop table old_texts",
        )?;
    }
    transaction.commit()?;
    Ok(false)
}

/// Works for a short while, in transactions that fit in `free_bytes`. Returns whether the upgrade is complete.
pub fn advance(connection: &Connection, free_bytes: u64) -> rusqlite::Result<bool> {
    let budget = usize::try_from(free_bytes / LOG_BYTES_PER_ROW).unwrap_or(usize::MAX);
    let budget = budget.clamp(1, MAX_ROWS_PER_TRANSACTION);
    let began = Instant::now();
    // While a reader keeps the log from being emptied, more work would only make it grow.
    while began.elapsed() < WORK_FOR && empty_log(connection)? {
        if step(connection, budget)? {
            return Ok(true);
        }
    }
    Ok(false)
}
