//! Keeps a warehouse within its retention time and its size, a day at a time.

use std::time::{Duration, Instant, SystemTime};

use jiff::civil::Date;
use yagpcc_model::Timestamp;

use super::{
    connection::WarehouseConnection,
    errors::PgResult,
    partitions::{day_of, end_of, partition_table, start_time},
};
use crate::{
    backend::{Extent, TrimLimits, TrimOutcome},
    events::EVENT_TABLES,
    horizons::Horizons,
    settings::HistorySettings,
    sql::Dialect,
    tables::{RECORD_TABLES, SESSIONS, SLICES, STATEMENTS, TEXT_ID_COLUMNS},
    tier::{Tier, TierSizes},
};

/// How long one trim deletes. After that, the records that wait are written first.
const MAX_TRIM_TIME: Duration = Duration::from_secs(2);
/// The expression for the room that live texts take. Deleted ones leave room that new ones take, and that
/// deleting more would not give back.
const LIVE_TEXT_BYTES: &str = "coalesce(sum(pg_column_size(text) + 100), 0)::int8";
/// Today's rows are deleted as far as they have been rolled up, once that is this near to the present.
const MAX_ROLLUP_LAG: Duration = Duration::from_mins(1);

fn literal(time: Timestamp) -> String {
    format!("timestamptz '{}'", jiff::Timestamp::from_microsecond(time.0 / 1000).unwrap_or_default())
}

impl WarehouseConnection {
    async fn select_number(&self, sql: &str) -> PgResult<u64> {
        Ok(self.client.query_one(sql, &[]).await?.try_get::<_, i64>(0)?.unsigned_abs())
    }

    /// The size of all tables. Past the limit, only the live part of `texts` counts, which takes a scan to measure.
    ///
    /// The roll-ups and the events count as `side_bytes`, the size of their live rows, since deleting gives no room back.
    async fn bytes(&self, max_bytes: u64, side_bytes: u64) -> PgResult<u64> {
        let select = "select coalesce(sum(pg_total_relation_size(inhrelid)), 0)::int8 from pg_inherits \
            where inhparent in ('statements'::regclass, 'slices'::regclass, 'sessions'::regclass)";
        let partitions = side_bytes + self.select_number(select).await?;
        let all = partitions + self.select_number("select pg_total_relation_size('texts')").await?;
        if all <= max_bytes {
            return Ok(all);
        }
        Ok(partitions + self.select_number(&format!("select {LIVE_TEXT_BYTES} from texts")).await?)
    }

    /// The size of one table. Greenplum gives the whole of it only in a query that reads no table.
    async fn table_bytes(&self, table: &str) -> PgResult<u64> {
        self.select_number(&format!("select pg_total_relation_size('{table}')")).await
    }

    /// Adds up a query's rows, each a tier and its bytes.
    async fn select_sizes(&self, sql: &str) -> PgResult<TierSizes> {
        let mut sizes = TierSizes::default();
        for row in self.client.query(sql, &[]).await? {
            sizes.add(Tier::from_number(row.try_get(0)?), row.try_get::<_, i64>(1)?.unsigned_abs());
        }
        Ok(sizes)
    }

    /// Shares out the size of a day's partitions among the tiers of their rows, and remembers the result.
    async fn measure(&mut self, day: Date) -> PgResult<()> {
        let statements_table = partition_table(&STATEMENTS, day);
        let sessions_table = partition_table(&SESSIONS, day);
        let statements = self.table_bytes(&statements_table).await?;
        let slices = self.table_bytes(&partition_table(&SLICES, day)).await?;
        let sessions = self.table_bytes(&sessions_table).await?;
        let sql = format!(
            "select tier::int8, ceil({statements} * (calls / sum(calls) over ()) \
               + {slices} * (slices / greatest(sum(slices) over (), 1)))::int8 \
             from (select {} as tier, count(*)::float8 as calls, coalesce(sum(is_distributed * slices), 0)::float8 as slices \
               from {statements_table} group by 1) tiers \
             union all (select 0::int8, {sessions}::int8 from {sessions_table} limit 1)",
            Tier::expression()
        );
        let sizes = self.select_sizes(&sql).await?;
        self.day_sizes.insert(day, sizes);
        Ok(())
    }

    /// Whether a day has rows of this tier or a lower one before a time.
    async fn has_rows(&self, day: Date, tier: Tier, before: Timestamp) -> PgResult<bool> {
        let select = format!(
            "select count(*) from {} where {} <= {} and ended < {}",
            partition_table(&STATEMENTS, day),
            Tier::expression(),
            tier.number(),
            literal(before),
        );
        Ok(self.select_number(&select).await? > 0)
    }

    /// Deletes a day's rows of this tier and the lower ones, as far as they are before a time. No earlier day may have any.
    async fn thin(&mut self, day: Date, tier: Tier, before: Timestamp) -> PgResult<()> {
        let statements = partition_table(&STATEMENTS, day);
        let slices = partition_table(&SLICES, day);
        let sessions = partition_table(&SESSIONS, day);
        let number = tier.number();
        let time = literal(before);
        let keep_statements =
            self.keep_only(&statements, &format!("{} > {number} or ended >= {time}", Tier::expression()));
        let key = "tmid, ssid, ccnt";
        let keep_slices = self.keep_only(&slices, &format!("({key}) in (select {key} from {statements})"));
        let kept_ids = format!(
            "select id from (select unnest(array[{}]) as id from {statements}) ids where id is not null",
            TEXT_ID_COLUMNS.join(", ")
        );
        let sql = format!(
            "begin; lock table yagpcc_schema in exclusive mode; {keep_statements} {keep_slices} truncate {sessions}; \
             delete from texts where tier <= {number} and needed_until <= {} and id not in ({kept_ids})",
            end_of(day)
        );
        self.day_sizes.remove(&day);
        self.execute(&sql).await?;
        for change in Horizons::note_thinning(tier, before) {
            self.query(&change, &mut |_| {}).await?;
        }
        self.execute("commit").await
    }

    /// Takes one step towards freeing room. Returns why not, if it cannot.
    async fn free_some(&mut self, now: Timestamp, limits: TrimLimits) -> PgResult<Option<TrimOutcome>> {
        let today = day_of(now);
        let unmeasured: Vec<_> =
            self.days.iter().copied().filter(|day| !self.day_sizes.contains_key(day)).collect();
        for day in unmeasured {
            self.measure(day).await?;
            if day < today {
                // Measuring a day is a scan, so each is a step of its own. Today's size is used at once,
                // since the next write outdates it.
                return Ok(None);
            }
        }
        let mut total =
            self.select_sizes(&format!("select tier, {LIVE_TEXT_BYTES} from texts group by tier")).await?;
        for sizes in self.day_sizes.values() {
            for tier in Tier::ALL {
                total.add(tier, sizes.bytes(tier));
            }
        }

        let tier = total.next_to_trim();
        if total.pressure(tier) < limits.side_pressure {
            return Ok(Some(TrimOutcome::AwaitsSideTables));
        }
        let has_tier = |(_, sizes): &(&Date, &TierSizes)| tier.and_lower().any(|tier| sizes.bytes(tier) != 0);
        // If no day has such rows then only their texts are left, and those go with the last day.
        let oldest_with_tier = self.day_sizes.iter().find(has_tier).map(|(day, _)| day).or(self.days.last());
        let day = if tier == Tier::Costliest { self.days.first() } else { oldest_with_tier };
        let Some(&day) = day.filter(|&&day| tier != Tier::Costliest || day < today) else {
            return Ok(Some(TrimOutcome::Done));
        };
        let mut end = day.tomorrow().map_or(now, start_time).min(now);
        let deletable_before = limits.deletable_before;
        if deletable_before.0 / 1000 < end.0 / 1000 {
            // On a slow warehouse, the roll-up never quite reaches the present.
            let is_nearly_there = day == today && now.since(deletable_before) <= MAX_ROLLUP_LAG;
            if !(is_nearly_there && self.has_rows(day, tier, deletable_before).await?) {
                return Ok(Some(TrimOutcome::AwaitsRollup(end)));
            }
            end = deletable_before;
        }
        if tier == Tier::Costliest {
            for change in Horizons::note_thinning(tier, end) {
                self.query(&change, &mut |_| {}).await?;
            }
            self.drop_day(day).await?;
        } else {
            self.thin(day, tier, end).await?;
        }
        Ok(None)
    }

    /// Deletes for a short while. If it is done and the tables are still too large, nothing more can go today.
    async fn make_room(
        &mut self,
        now: Timestamp,
        max_bytes: u64,
        limits: TrimLimits,
    ) -> PgResult<TrimOutcome> {
        let began = Instant::now();
        while self.bytes(max_bytes, limits.side_bytes).await? > max_bytes {
            if began.elapsed() > MAX_TRIM_TIME {
                return Ok(TrimOutcome::Unfinished);
            }
            if let Some(outcome) = self.free_some(now, limits).await? {
                return Ok(outcome);
            }
        }
        Ok(TrimOutcome::Done)
    }

    async fn select_time(&self, sql: &str) -> PgResult<Option<Timestamp>> {
        Ok(self.client.query_one(sql, &[]).await?.try_get::<_, Option<SystemTime>>(0)?.map(Timestamp::from))
    }

    async fn oldest(&self) -> PgResult<Option<Timestamp>> {
        for day in &self.days {
            let oldest = self
                .select_time(&format!("select min(ended) from {}", partition_table(&STATEMENTS, *day)))
                .await?;
            if oldest.is_some() {
                return Ok(oldest);
            }
        }
        Ok(None)
    }

    /// Vacuums the tables that are being written, where the server does not.
    pub async fn vacuum(&self, today: Date) -> PgResult<()> {
        if self.dialect != Dialect::Greenplum || !self.days.contains(&today) {
            return Ok(());
        }
        let partitions = RECORD_TABLES.map(|table| partition_table(table, today));
        let others = ["texts", "rejected", "rollups", "shapes", "horizons"];
        let events = EVENT_TABLES.iter().map(|events| events.table.name);
        for table in partitions.iter().map(String::as_str).chain(others).chain(events) {
            self.execute(&format!("vacuum analyze {table}")).await?;
        }
        Ok(())
    }

    /// Drops the days that are past the retention, and deletes for a short while if the tables are too large.
    pub async fn trim(
        &mut self,
        now: Timestamp,
        settings: &HistorySettings,
        limits: TrimLimits,
    ) -> PgResult<Extent> {
        let today = day_of(now);
        let first_kept_day = day_of(settings.cutoff(now));
        while let Some(&oldest) = self.days.first().filter(|&&oldest| oldest < first_kept_day) {
            self.drop_day(oldest).await?;
        }
        // Tomorrow's partitions are added early: that waits for everyone who reads the table, which
        // midnight's writes must not.
        if self.days.contains(&today)
            && let Ok(tomorrow) = today.tomorrow()
        {
            self.add_day(tomorrow).await?;
        }
        let outcome = self.make_room(now, settings.max_bytes, limits).await?;
        Ok(Extent {
            bytes: self.bytes(settings.max_bytes, limits.side_bytes).await?,
            oldest: self.oldest().await?,
            cutoff: start_time(first_kept_day),
            outcome,
        })
    }
}
