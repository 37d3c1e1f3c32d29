//! What is done on one connection: adding and dropping days' partitions, and copying rows in.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    time::SystemTime,
};

use jiff::{civil::Date, tz::TimeZone};
use tokio_postgres::{Client, binary_copy::BinaryCopyInWriter, error::SqlState, types::Type};
use tokio_stream::StreamExt;
use yagpcc_model::Timestamp;
use yagpcc_store::QueryRecord;

use super::encoding::type_of;
use crate::{
    Batch,
    records::Texts,
    schema,
    schema::{Dialect, SESSIONS, SLICES, STATEMENTS, TABLES},
    tier::Usage,
    value::{Row, Sql, Value},
};

const MINUTES_PER_DAY: i64 = 1440;

pub(super) fn day_of(time: Timestamp) -> Date {
    jiff::Timestamp::from_second(time.seconds()).unwrap_or_default().to_zoned_datetime(TimeZone::UTC).date()
}

/// As Greenplum names it, with `TABLE_1_prt_` before it.
pub(super) fn partition(day: Date) -> String {
    day.strftime("d%Y%m%d").to_string()
}

pub(super) type Attempt<T> = Result<T, tokio_postgres::Error>;

pub(super) struct Connection {
    pub client: Client,
    pub dialect: Dialect,
    /// Its pid and its start.
    pub backend: (i32, Timestamp),
    /// Those that have partitions.
    pub days: BTreeSet<Date>,
    /// The days that have been measured, and not written since.
    pub usage: BTreeMap<Date, Usage>,
}

impl Connection {
    pub(super) async fn read(&self, sql: &Sql, each: &mut dyn FnMut(Row)) -> Attempt<()> {
        let mut rows = pin!(
            self.client.query_typed_raw(&sql.text, sql.parameters.iter().map(|it| (it, type_of(it)))).await?
        );
        while let Some(row) = rows.try_next().await? {
            each(Row(&mut (0..row.len()).map(|column| row.try_get(column).unwrap_or_default())));
        }
        Ok(())
    }

    /// `None` for a schema with none of our tables.
    pub(super) async fn version(&self) -> Attempt<Option<i64>> {
        match self.client.query_opt("select version from yagpcc_schema", &[]).await {
            Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => Ok(None),
            row => row?.map(|row| row.try_get(0)).transpose(),
        }
    }

    /// The statements that rewrite a table with only the rows that meet a condition. Unlike `delete`, they
    /// give the room back at once and leave no dead tuples; unlike a new table, they keep its grants and views.
    pub(super) fn keep_only(&self, table: &str, condition: &str) -> String {
        format!(
            "create table kept_rows as select * from {table} where {condition} {}; \
             truncate {table}; insert into {table} select * from kept_rows; drop table kept_rows;",
            self.dialect.any_distribution()
        )
    }

    pub(super) async fn list_days(&mut self) -> Attempt<()> {
        let sql = "select relname::text from pg_inherits join pg_class on pg_class.oid = inhrelid where inhparent = 'statements'::regclass";
        let day = |row: &tokio_postgres::Row| {
            Date::strptime("statements_1_prt_d%Y%m%d", row.try_get::<_, &str>(0).ok()?).ok()
        };
        self.days = self.client.query(sql, &[]).await?.iter().filter_map(day).collect();
        Ok(())
    }

    pub(super) async fn add_day(&mut self, day: Date) -> Attempt<()> {
        if self.days.contains(&day) {
            return Ok(());
        }
        let (name, from, to) = (
            partition(day),
            format!("'{day} 00:00+00'"),
            format!("'{} 00:00+00'", day.tomorrow().unwrap_or(day)),
        );
        let add = |table: &schema::Table| match self.dialect {
            Dialect::Greenplum => {
                format!("alter table {} add partition {name} start ({from}) end ({to});", table.name)
            }
            _ => format!(
                "create table {0}_1_prt_{name} partition of {0} for values from ({from}) to ({to});",
                table.name
            ),
        };
        self.client.batch_execute(&TABLES.map(add).concat()).await?;
        self.days.insert(day);
        Ok(())
    }

    pub(super) async fn drop_day(&mut self, day: Date) -> Attempt<()> {
        let drop = |table: &schema::Table| match self.dialect {
            Dialect::Greenplum => format!("alter table {} drop partition {};", table.name, partition(day)),
            _ => format!("drop table {}_1_prt_{};", table.name, partition(day)),
        };
        let texts =
            format!("delete from texts where needed_until <= '{} 00:00+00'", day.tomorrow().unwrap_or(day));
        self.client.batch_execute(&(TABLES.map(drop).concat() + &texts)).await?;
        self.days.remove(&day);
        self.usage.remove(&day);
        Ok(())
    }

    pub(super) async fn copy(
        &self,
        table: &str,
        columns: &str,
        rows: impl Iterator<Item = Vec<Value<'_>>>,
    ) -> Attempt<()> {
        let mut rows = rows.peekable();
        // The format does not name the types, and a value knows its own.
        let Some(types) = rows.peek().map(|row| vec![Type::UNKNOWN; row.len()]) else { return Ok(()) };
        let sink = self.client.copy_in(&format!("copy {table} ({columns}) from stdin binary")).await?;
        let mut writer = pin!(BinaryCopyInWriter::new(sink, &types));
        for row in rows {
            writer.as_mut().write_raw(&row).await?;
        }
        writer.finish().await.map(drop)
    }

    /// Greenplum 6 has no `on conflict`, and COPY has none anywhere.
    pub(super) async fn delete_replaced(&self, batch: &Batch) -> Attempt<()> {
        let submitted = |found: &QueryRecord| match found {
            QueryRecord::Precise(statement) => statement.submitted.min(statement.observed),
            QueryRecord::Aggregated(_, bucket) => bucket.earliest.1,
        };
        // An earlier row with a statement's key cannot have ended before that statement began.
        if let Some(since) = batch.finished.iter().map(|(found, _)| submitted(found)).min() {
            let keys = batch.finished.iter().map(|(found, _)| found.key());
            let column = |part: fn(yagpcc_model::QueryKey) -> i32| {
                keys.clone().map(|key| i64::from(part(key))).collect::<Vec<_>>()
            };
            let (tmids, ssids, ccnts) =
                (column(|it| it.session.epoch), column(|it| it.session.id), column(|it| it.ccnt));
            let has_key =
                "(tmid, ssid, ccnt) in (select unnest($2::int8[]), unnest($3::int8[]), unnest($4::int8[]))";
            let sql = format!("select ended from statements where ended >= $1 and {has_key}");
            let replaced = self.client.query(&sql, &[&Value::from(since), &tmids, &ssids, &ccnts]).await?;
            let ends = replaced.iter().map(|row| row.try_get(0)).collect::<Attempt<Vec<SystemTime>>>()?;
            if let Some(first) = ends.iter().min() {
                for table in [STATEMENTS.name, SLICES.name] {
                    let sql =
                        format!("delete from {table} where ended = any($1) and {has_key} and ended >= $5");
                    self.client.execute(&sql, &[&ends, &tmids, &ssids, &ccnts, first]).await?;
                }
            }
        }
        for snapshots in batch.snapshots.chunk_by(|a, b| a.taken == b.taken) {
            let tmids: Vec<_> =
                snapshots.iter().map(|snapshot| i64::from(snapshot.key.session.epoch)).collect();
            let ssids: Vec<_> = snapshots.iter().map(|snapshot| i64::from(snapshot.key.session.id)).collect();
            let sql = "delete from sessions where taken = $1 and (tmid, ssid) in (select unnest($2::int8[]), unnest($3::int8[]))";
            self.client.execute(sql, &[&Value::from(snapshots[0].taken), &tmids, &ssids]).await?;
        }
        Ok(())
    }

    pub(super) async fn keep_texts(&self, mut texts: Texts<'_>, until: Value<'_>) -> Attempt<()> {
        let ids: Vec<_> = texts.by_id.keys().copied().collect();
        let mut stale_by_tier = BTreeMap::<i64, Vec<i64>>::new();
        let stored = "select id, needed_until < $2, tier from texts where id = any($1)";
        for row in self.client.query(stored, &[&ids, &until]).await? {
            let id = row.try_get(0)?;
            let Some(tier) = texts.by_id.remove(&id).map(|text| text.tier.number()) else { continue };
            if row.try_get::<_, bool>(1)? || row.try_get::<_, i64>(2)? < tier {
                stale_by_tier.entry(tier).or_default().push(id);
            }
        }
        for (tier, stale) in stale_by_tier {
            let sql = "update texts set needed_until = greatest(needed_until, $2), tier = greatest(tier, $3) where id = any($1)";
            self.client.execute(sql, &[&stale, &until, &tier]).await?;
        }
        let rows = texts
            .by_id
            .into_iter()
            .map(|(id, new)| vec![id.into(), until.clone(), Value::Text(new.text), new.tier.number().into()]);
        self.copy("texts", "id, needed_until, text, tier", rows).await
    }

    pub(super) async fn write(&mut self, batch: &Batch) -> Attempt<()> {
        for day in batch.times().map(day_of).collect::<BTreeSet<_>>() {
            self.add_day(day).await?;
            self.usage.remove(&day);
        }
        // The lock makes a retry wait for a transaction that we gave up on, and that may yet commit.
        self.client.batch_execute("begin; lock table yagpcc_schema in exclusive mode").await?;
        self.delete_replaced(batch).await?;
        let mut texts = Texts::default();
        self.copy(STATEMENTS.name, &STATEMENTS.list(""), batch.statement_rows(&mut texts)).await?;
        self.copy(SLICES.name, &SLICES.list(""), batch.slice_rows()).await?;
        self.copy(SESSIONS.name, &SESSIONS.list(""), batch.session_rows(&mut texts)).await?;
        self.keep_texts(texts, batch.texts_needed_until(MINUTES_PER_DAY).into()).await?;
        self.client.batch_execute("commit").await
    }
}
