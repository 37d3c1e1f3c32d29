//! Keeps a file within its retention time and its size. Times here are microseconds, as they are stored.

use std::time::{Duration, Instant};

use rusqlite::Connection;
use yagpcc_model::Timestamp;

use super::{
    connection::{query, release_free_pages},
    schema::ROW_BYTES,
};
use crate::{
    backend::{Extent, TrimLimits, TrimOutcome},
    horizons::Horizons,
    settings::HistorySettings,
    sql::{Sql, time_from_micros},
    tier::{Tier, TierSizes},
};

const MAX_ROWS_PER_DELETION: i64 = 1024;
/// At the size limit, one deletion takes at most about one in this many of a tier's rows. The tiers' sizes are
/// then compared again, so a tier loses few rows after it has stopped being the largest.
const MIN_DELETIONS_PER_TIER: u64 = 32;
const MAX_PAGES_PER_RELEASE: u32 = 4096;
/// The free pages past the limit that are left for the next second's rows.
const SPARE_BYTES: u64 = 256 << 10;
/// How long one trim deletes, so that a large deletion does not hold up the writes.
const MAX_TRIM_TIME: Duration = Duration::from_millis(400);

/// The bytes that are free on a file's disk.
#[derive(Clone, Copy)]
pub struct DiskRoom {
    pub free: u64,
    /// What must stay free, since the disk may be the monitored database's own.
    pub reserve: u64,
}

struct FileSize {
    total: u64,
    /// The total without the free pages.
    used: u64,
}

/// A table, or the part of one that an index holds in the order of time.
struct TimeOrderedRows {
    /// The SQL that follows `from`. It ends with a condition, so that `and` can add another.
    source: String,
    time_column: &'static str,
}

/// Where the rows of this tier and the lower ones are.
fn rows_up_to(tier: Tier) -> Vec<TimeOrderedRows> {
    let mut all = vec![TimeOrderedRows { source: "sessions where true".into(), time_column: "taken" }];
    for number in tier.and_lower().map(Tier::number) {
        let source = format!("statements indexed by statements_by_tier where tier = {number}");
        all.push(TimeOrderedRows { source, time_column: "ended" });
    }
    all
}

/// One round of deleting from a file.
pub struct Trimmer<'a> {
    pub connection: &'a Connection,
    pub settings: &'a HistorySettings,
    pub now: Timestamp,
    pub limits: TrimLimits,
}

impl Trimmer<'_> {
    /// Deletes some of what is too old or too much, and shrinks the file if it is too large.
    pub fn trim(&self, room: DiskRoom) -> rusqlite::Result<Extent> {
        let max_bytes = self.settings.max_bytes;
        // Close to the reserve the file stops growing. Past it, someone else has filled the disk, and
        // history may be what tells who.
        let is_close = room.free.checked_sub(room.reserve).is_some_and(|spare| spare < room.reserve / 10);
        let max_used = if is_close { max_bytes.min(self.size()?.total / 10 * 9) } else { max_bytes };
        let outcome = self.delete_excess(max_used)?;

        let size = self.size()?;
        let has_free_pages = size.total > size.used + SPARE_BYTES;
        if has_free_pages && (size.total - SPARE_BYTES > max_bytes || room.free < room.reserve) {
            release_free_pages(self.connection, MAX_PAGES_PER_RELEASE)?;
        }
        let is_shrinking =
            outcome == TrimOutcome::Done && self.size()?.total.saturating_sub(SPARE_BYTES) > max_bytes;
        self.extent(if is_shrinking { TrimOutcome::Unfinished } else { outcome })
    }

    pub fn extent(&self, outcome: TrimOutcome) -> rusqlite::Result<Extent> {
        let oldest: Option<i64> = self
            .connection
            .prepare_cached("select min(ended) from statements")?
            .query_row([], |row| row.get(0))?;
        Ok(Extent {
            bytes: self.size()?.total,
            oldest: oldest.map(time_from_micros),
            cutoff: self.settings.cutoff(self.now),
            outcome,
        })
    }

    /// Deletes for a short while, or until nothing more needs to go or may.
    fn delete_excess(&self, max_used: u64) -> rusqlite::Result<TrimOutcome> {
        let began = Instant::now();
        let cutoff = self.settings.cutoff(self.now).0 / 1000;
        let deletable_before = self.limits.deletable_before.0 / 1000;
        if self.size()?.used > max_used {
            // A row that was replaced can have left its texts behind.
            self.delete_unneeded_texts()?;
        }
        // One row can be megabytes, so deleting starts with few in each tier.
        let mut rows_by_tier = [1; Tier::ALL.len()];
        while began.elapsed() < MAX_TRIM_TIME {
            let is_too_old = self.oldest(Tier::Costliest)?.is_some_and(|oldest| oldest < cutoff);
            if !is_too_old && self.size()?.used <= max_used {
                return Ok(TrimOutcome::Done);
            }
            let sizes = self.tier_sizes()?;
            let tier = if is_too_old { Tier::Costliest } else { self.tier_to_trim(&sizes)? };
            let oldest = self.oldest(tier)?;
            let rows = &mut rows_by_tier[tier as usize];
            if !is_too_old {
                let Some(oldest) = oldest.filter(|_| sizes.pressure(tier) >= self.limits.side_pressure)
                else {
                    return Ok(TrimOutcome::AwaitsSideTables);
                };
                if oldest >= deletable_before {
                    return Ok(TrimOutcome::AwaitsRollup(time_from_micros(oldest.saturating_add(1))));
                }
                let estimated_rows = sizes.bytes(tier) / ROW_BYTES as u64;
                let max_rows = (estimated_rows / MIN_DELETIONS_PER_TIER).cast_signed();
                *rows = max_rows.clamp(1, *rows);
            }
            let before = self.time_after_rows(tier, *rows)?.map_or(i64::MAX, |time| time.saturating_add(1));
            if is_too_old {
                self.delete_before(tier, before.min(cutoff), &[])?;
            } else {
                let before = before.min(deletable_before);
                self.delete_before(tier, before, &Horizons::note_thinning(tier, time_from_micros(before)))?;
            }
            *rows = MAX_ROWS_PER_DELETION.min(2 * *rows);
        }
        Ok(TrimOutcome::Unfinished)
    }

    fn tier_sizes(&self) -> rusqlite::Result<TierSizes> {
        let mut sizes = TierSizes::default();
        let mut select = self.connection.prepare_cached("select tier, max(bytes, 0) from tiers")?;
        for row in select.query_map([], |row| <(i64, i64)>::try_from(row))? {
            let (tier, bytes) = row?;
            sizes.add(Tier::from_number(tier), bytes.unsigned_abs());
        }
        Ok(sizes)
    }

    fn tier_to_trim(&self, sizes: &TierSizes) -> rusqlite::Result<Tier> {
        let tier = sizes.next_to_trim();
        // The estimate can be wrong if someone has edited the file.
        Ok(if self.oldest(tier)?.is_some() { tier } else { Tier::Costliest })
    }

    /// Deletes the rows of this tier and the lower ones that are older than `before`, and makes some changes.
    fn delete_before(&self, tier: Tier, before: i64, changes: &[Sql]) -> rusqlite::Result<()> {
        let transaction = self.connection.unchecked_transaction()?;
        for TimeOrderedRows { source, time_column } in rows_up_to(tier) {
            self.execute(&format!("delete from {source} and {time_column} < ?"), [before])?;
        }
        for change in changes {
            query(self.connection, change, &mut |_| {})?;
        }
        self.delete_unneeded_texts()?;
        transaction.commit()
    }

    /// Deletes the texts that are older than every row that could need them.
    fn delete_unneeded_texts(&self) -> rusqlite::Result<()> {
        for tier in Tier::ALL {
            let oldest = self.oldest(tier)?.unwrap_or(i64::MAX);
            self.execute("delete from texts where tier = ? and needed_until <= ?", [tier.number(), oldest])?;
        }
        Ok(())
    }

    /// The time of the oldest row of this tier and the lower ones.
    fn oldest(&self, tier: Tier) -> rusqlite::Result<Option<i64>> {
        self.time_after_rows(tier, 0)
    }

    /// Among this tier and the lower ones, the first time at which a table has this many rows before it.
    fn time_after_rows(&self, tier: Tier, rows: i64) -> rusqlite::Result<Option<i64>> {
        let mut times = Vec::<Option<i64>>::new();
        for TimeOrderedRows { source, time_column } in rows_up_to(tier) {
            let sql = format!(
                "select (select {time_column} from {source} order by {time_column} limit 1 offset ?)"
            );
            times.push(self.connection.prepare_cached(&sql)?.query_row([rows], |row| row.get(0))?);
        }
        Ok(times.into_iter().flatten().min())
    }

    fn size(&self) -> rusqlite::Result<FileSize> {
        let sql = "select page_count * page_size, (page_count - freelist_count) * page_size \
            from pragma_page_count, pragma_freelist_count, pragma_page_size";
        let (total, used): (i64, i64) =
            self.connection.prepare_cached(sql)?.query_row([], |row| row.try_into())?;
        Ok(FileSize { total: total.unsigned_abs(), used: used.unsigned_abs() })
    }

    fn execute(&self, sql: &str, parameters: impl rusqlite::Params) -> rusqlite::Result<()> {
        self.connection.prepare_cached(sql)?.execute(parameters)?;
        Ok(())
    }
}
