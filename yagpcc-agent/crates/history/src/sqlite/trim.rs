//! Keeps a file within its retention time and its size.

use std::time::{Duration, Instant};

use yagpcc_model::Timestamp;

use super::File;
use crate::{
    Extent,
    schema::SECOND_MICROS,
    tier::{Tier, Usage},
};

const MAX_ROWS_PER_DELETION: i64 = 1024;
/// Free pages past the limit that are left for the next second's rows.
const SPARE_BYTES: u64 = 256 << 10;
/// So that a large deletion does not hold up the writes.
const TRIM_FOR: Duration = Duration::from_millis(400);

/// A table, or the part of one that an index holds in the order of time.
struct Rows {
    /// What follows `from`, up to and with a condition.
    source: String,
    time: &'static str,
}

/// Where the rows of this tier and the lower ones are.
fn rows_up_to(tier: Tier) -> Vec<Rows> {
    let mut all = vec![Rows { source: "sessions where true".into(), time: "taken" }];
    if tier == Tier::Slow {
        all.push(Rows { source: "statements where true".into(), time: "ended" });
        return all;
    }
    for number in tier.and_lower().map(Tier::number) {
        // A partial index is used only if its own condition is repeated.
        let source = format!("statements indexed by statements_by_tier where tier < 2 and tier = {number}");
        all.push(Rows { source, time: "ended" });
    }
    all
}

const fn from_micros(micros: i64) -> Timestamp {
    Timestamp(micros.saturating_mul(1000))
}

impl File {
    /// The bytes that the file has, and those of them that are in use.
    fn sizes(&self) -> rusqlite::Result<(u64, u64)> {
        let sql = "select page_count * page_size, (page_count - freelist_count) * page_size from pragma_page_count, pragma_freelist_count, pragma_page_size";
        let (all, used): (i64, i64) =
            self.connection.prepare_cached(sql)?.query_row([], |row| row.try_into())?;
        Ok((all.unsigned_abs(), used.unsigned_abs()))
    }

    fn usage(&self) -> rusqlite::Result<Usage> {
        let mut usage = Usage::default();
        let mut select = self.connection.prepare_cached("select tier, max(bytes, 0) from tiers")?;
        for row in select.query_map([], |row| <(i64, i64)>::try_from(row))? {
            let (tier, bytes) = row?;
            usage.add(Tier::from_number(tier), bytes.unsigned_abs());
        }
        Ok(usage)
    }

    /// Among this tier and the lower ones, the first time at which a table has `skipped` rows before it.
    fn earliest(&self, tier: Tier, skipped: i64) -> rusqlite::Result<Option<i64>> {
        let mut times = Vec::<Option<i64>>::new();
        for Rows { source, time } in rows_up_to(tier) {
            let sql = format!("select (select {time} from {source} order by {time} limit 1 offset ?)");
            times.push(self.connection.prepare_cached(&sql)?.query_row([skipped], |row| row.get(0))?);
        }
        Ok(times.into_iter().flatten().min())
    }

    /// Deletes the texts and the peaks that are older than every row that could need them.
    fn delete_unneeded(&self) -> rusqlite::Result<()> {
        let mut oldest = i64::MAX;
        for tier in Tier::ALL {
            oldest = self.earliest(tier, 0)?.unwrap_or(i64::MAX);
            self.connection
                .prepare_cached("delete from texts where tier = ? and needed_until <= ?")?
                .execute([tier.number(), oldest])?;
        }
        self.connection
            .prepare_cached("delete from peaks where second <= ?")?
            .execute([oldest.saturating_sub(SECOND_MICROS)])?;
        Ok(())
    }

    /// Deletes the rows of this tier and the lower ones that are older than `before`.
    fn delete_before(&self, tier: Tier, before: i64, now: Timestamp) -> rusqlite::Result<()> {
        let transaction = self.connection.unchecked_transaction()?;
        let first = self.earliest(tier, 0)?;
        for Rows { source, time } in rows_up_to(tier) {
            self.connection
                .prepare_cached(&format!("delete from {source} and {time} < ?"))?
                .execute([before])?;
        }
        if let Some(first) = first
            && tier != Tier::Slow
        {
            let emptied_seconds = "delete from peaks where second > ?1 - ?3 and second < ?2 \
                and not exists (select 1 from statements where ended >= second and ended < second + ?3)";
            self.connection.prepare_cached(emptied_seconds)?.execute([first, before, SECOND_MICROS])?;
            self.connection
                .prepare_cached("update thinned set complete_since = max(complete_since, ?)")?
                .execute([before.min(now.0 / 1000)])?;
        }
        self.delete_unneeded()?;
        transaction.commit()
    }

    /// Deletes for a short while. Returns whether it is done.
    fn delete_excess(&self, now: Timestamp, most_used: u64) -> rusqlite::Result<bool> {
        let began = Instant::now();
        let too_old = self.settings.cutoff(now).0 / 1000;
        if self.sizes()?.1 > most_used {
            // A row that was replaced can have left its texts behind.
            self.delete_unneeded()?;
        }
        // One row can be megabytes, so deleting starts with few in each tier.
        let mut rows_by_tier = [1; Tier::ALL.len()];
        while began.elapsed() < TRIM_FOR {
            let Some(oldest) = self.earliest(Tier::Slow, 0)? else { return Ok(true) };
            let (tier, latest) = if oldest < too_old {
                (Tier::Slow, too_old)
            } else if self.sizes()?.1 > most_used {
                let tier = self.usage()?.next_to_trim();
                // The estimate can be wrong if someone has edited the file.
                (if self.earliest(tier, 0)?.is_some() { tier } else { Tier::Slow }, i64::MAX)
            } else {
                return Ok(true);
            };
            let rows = &mut rows_by_tier[tier as usize];
            let before = self.earliest(tier, *rows)?.map_or(i64::MAX, |time| time.saturating_add(1));
            self.delete_before(tier, before.min(latest), now)?;
            *rows = MAX_ROWS_PER_DELETION.min(2 * *rows);
        }
        Ok(false)
    }

    pub(super) fn extent(&self) -> rusqlite::Result<Extent> {
        let sql = "select (select min(ended) from statements), (select max(complete_since) from thinned)";
        let (oldest, thinned): (Option<i64>, Option<i64>) =
            self.connection.prepare_cached(sql)?.query_row([], |row| row.try_into())?;
        Ok(Extent {
            bytes: self.sizes()?.0,
            oldest: oldest.map(from_micros),
            thinned_before: thinned.map(from_micros),
            is_unfinished: false,
        })
    }

    pub(super) fn delete_oldest(
        &self,
        now: Timestamp,
        (free, reserve): (u64, u64),
    ) -> rusqlite::Result<Extent> {
        let max_bytes = self.settings.max_bytes;
        // Close to the reserve it stops growing. Past it, someone else has filled the disk, and
        // history may be what tells who.
        let is_close = free.checked_sub(reserve).is_some_and(|spare| spare < reserve / 10);
        let most_used = if is_close { max_bytes.min(self.sizes()?.0 / 10 * 9) } else { max_bytes };
        let is_done = self.delete_excess(now, most_used)?;
        let (all, used) = self.sizes()?;
        if all > used + SPARE_BYTES && (all - SPARE_BYTES > max_bytes || free < reserve) {
            super::release_free_pages(&self.connection, 4096)?;
        }
        let extent = self.extent()?;
        Ok(Extent { is_unfinished: !is_done || extent.bytes > max_bytes, ..extent })
    }
}
