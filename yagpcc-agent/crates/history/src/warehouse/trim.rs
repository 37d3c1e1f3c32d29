//! Keeps a warehouse within its retention time and its size, a day at a time.

use std::time::{Duration, Instant, SystemTime};

use jiff::civil::Date;
use yagpcc_model::Timestamp;

use super::connection::{Attempt, Connection, day_of, partition};
use crate::{
    Extent, HistorySettings,
    schema::{Dialect, TABLES},
    tier::{Tier, Usage},
};

/// After this, the records that wait are written before more is deleted.
const TRIM_FOR: Duration = Duration::from_secs(2);
/// Deleted texts leave room that new ones take, and that deleting more would not give back.
const LIVE_TEXT_BYTES: &str = "coalesce(sum(pg_column_size(text) + 100), 0)::int8";

/// How an attempt to get under the size limit has ended.
#[derive(PartialEq, Eq)]
enum Outcome {
    Fits,
    /// Today's slow statements alone are too large.
    Full,
    Unfinished,
}

fn end_of(day: Date) -> String {
    format!("'{} 00:00+00'", day.tomorrow().unwrap_or(day))
}

impl Connection {
    async fn number(&self, sql: &str) -> Attempt<u64> {
        Ok(self.client.query_one(sql, &[]).await?.try_get::<_, i64>(0)?.unsigned_abs())
    }

    async fn bytes(&self, max_bytes: u64) -> Attempt<u64> {
        let days = "select coalesce(sum(pg_total_relation_size(inhrelid)), 0)::int8 from pg_inherits \
            where inhparent in ('statements'::regclass, 'slices'::regclass, 'sessions'::regclass)";
        let days = self.number(days).await?;
        let all = days + self.number("select pg_total_relation_size('texts')").await?;
        if all <= max_bytes {
            return Ok(all);
        }
        Ok(days + self.number(&format!("select {LIVE_TEXT_BYTES} from texts")).await?)
    }

    /// Adds up a query's rows, each a tier and its bytes.
    async fn usage_from(&self, sql: &str) -> Attempt<Usage> {
        let mut usage = Usage::default();
        for row in self.client.query(sql, &[]).await? {
            usage.add(Tier::from_number(row.try_get(0)?), row.try_get::<_, i64>(1)?.unsigned_abs());
        }
        Ok(usage)
    }

    /// Shares out the size of a day's partitions among the tiers of their rows, and remembers the result.
    async fn measure(&mut self, day: Date) -> Attempt<()> {
        let day_name = partition(day);
        let size = |table| format!("pg_total_relation_size('{table}_1_prt_{day_name}')");
        // Greenplum gives a table's whole size only in a query that reads no table.
        let statements = self.number(&format!("select {}", size("statements"))).await?;
        let slices = self.number(&format!("select {}", size("slices"))).await?;
        let sessions = self.number(&format!("select {}", size("sessions"))).await?;
        let sql = format!(
            "select tier::int8, ceil({statements} * (calls / sum(calls) over ()) \
               + {slices} * (slices / greatest(sum(slices) over (), 1)))::int8 \
             from (select {} as tier, count(*)::float8 as calls, coalesce(sum(is_distributed * slices), 0)::float8 as slices \
               from statements_1_prt_{day_name} group by 1) tiers \
             union all (select 0::int8, {sessions}::int8 from sessions_1_prt_{day_name} limit 1)",
            Tier::expression()
        );
        let usage = self.usage_from(&sql).await?;
        self.usage.insert(day, usage);
        Ok(())
    }

    /// Deletes a day's rows of this tier and the lower ones. No earlier day may have any.
    async fn thin(&mut self, day: Date, tier: Tier, now: Timestamp) -> Attempt<()> {
        let [statements, slices, sessions] =
            TABLES.map(|table| format!("{}_1_prt_{}", table.name, partition(day)));
        let tier = tier.number();
        let keep_statements = self.keep_only(&statements, &format!("{} > {tier}", Tier::expression()));
        let key = "tmid, ssid, ccnt";
        let keep_slices = self.keep_only(&slices, &format!("({key}) in (select {key} from {statements})"));
        let end = end_of(day);
        let now = now.seconds() + 1;
        let sql = format!(
            "begin; lock table yagpcc_schema in exclusive mode; {keep_statements} {keep_slices} truncate {sessions}; \
             delete from texts where tier <= {tier} and needed_until <= {end}; \
             update thinned set complete_since = greatest(complete_since, least({end}, to_timestamp({now}))); commit"
        );
        self.usage.remove(&day);
        self.client.batch_execute(&sql).await
    }

    /// Frees some room. Returns false if only today's slow statements could give any.
    async fn free_some(&mut self, now: Timestamp) -> Attempt<bool> {
        let today = day_of(now);
        let unmeasured: Vec<_> =
            self.days.iter().copied().filter(|day| !self.usage.contains_key(day)).collect();
        for day in unmeasured {
            self.measure(day).await?;
            if day < today {
                // Each is a scan. Today's is not put off, since the next write outdates it.
                return Ok(true);
            }
        }
        let mut total =
            self.usage_from(&format!("select tier, {LIVE_TEXT_BYTES} from texts group by tier")).await?;
        for usage in self.usage.values() {
            for tier in Tier::ALL {
                total.add(tier, usage.bytes(tier));
            }
        }

        let tier = total.next_to_trim();
        let has_tier = |(_, usage): &(&Date, &Usage)| tier.and_lower().any(|tier| usage.bytes(tier) != 0);
        // If no day has such rows then only their texts are left, and those go with the last day.
        let oldest_with_tier = self.usage.iter().find(has_tier).map(|(day, _)| day).or(self.days.last());
        match (oldest_with_tier.copied(), self.days.first().copied()) {
            (Some(day), _) if tier != Tier::Slow => self.thin(day, tier, now).await?,
            (_, Some(oldest)) if oldest < today => self.drop_day(oldest).await?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    async fn make_room(&mut self, now: Timestamp, max_bytes: u64) -> Attempt<Outcome> {
        let began = Instant::now();
        while self.bytes(max_bytes).await? > max_bytes {
            if !self.free_some(now).await? {
                return Ok(Outcome::Full);
            }
            if began.elapsed() > TRIM_FOR {
                return Ok(Outcome::Unfinished);
            }
        }
        Ok(Outcome::Fits)
    }

    async fn time(&self, sql: &str) -> Attempt<Option<Timestamp>> {
        Ok(self.client.query_one(sql, &[]).await?.try_get::<_, Option<SystemTime>>(0)?.map(Timestamp::from))
    }

    async fn oldest(&self) -> Attempt<Option<Timestamp>> {
        for day in &self.days {
            let oldest =
                self.time(&format!("select min(ended) from statements_1_prt_{}", partition(*day))).await?;
            if oldest.is_some() {
                return Ok(oldest);
            }
        }
        Ok(None)
    }

    /// Vacuums the tables that are being written, where the server does not.
    pub(super) async fn vacuum(&self, today: Date) -> Attempt<()> {
        if self.dialect != Dialect::Greenplum || !self.days.contains(&today) {
            return Ok(());
        }
        let partitions = TABLES.map(|table| format!("{}_1_prt_{}", table.name, partition(today)));
        for table in partitions.iter().map(String::as_str).chain(["texts", "rejected"]) {
            self.client.batch_execute(&format!("vacuum analyze {table}")).await?;
        }
        Ok(())
    }

    pub(super) async fn trim(&mut self, now: Timestamp, settings: &HistorySettings) -> Attempt<Extent> {
        let today = day_of(now);
        let too_old = day_of(settings.cutoff(now));
        while let Some(&oldest) = self.days.first().filter(|&&oldest| oldest < too_old) {
            self.drop_day(oldest).await?;
        }
        // Adding one waits for everyone who reads the table, which midnight's writes must not.
        if self.days.contains(&today)
            && let Ok(tomorrow) = today.tomorrow()
        {
            self.add_day(tomorrow).await?;
        }
        let outcome = self.make_room(now, settings.max_bytes).await?;
        Ok(Extent {
            bytes: self.bytes(settings.max_bytes).await?,
            oldest: self.oldest().await?,
            thinned_before: self.time("select max(complete_since) from thinned").await?,
            is_unfinished: outcome == Outcome::Unfinished,
        })
    }
}
