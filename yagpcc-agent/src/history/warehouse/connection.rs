//! What is done on one connection: making tables and partitions, copying rows in, and dropping days.

use std::{collections::BTreeSet, pin::pin, time::SystemTime};

use jiff::{civil::Date, tz::TimeZone};
use tokio_postgres::{Client, binary_copy::BinaryCopyInWriter, error::SqlState, types::Type};
use tokio_stream::StreamExt;

use super::encoding::type_of;
use crate::history::{
    Batch, Extent,
    records::Texts,
    schema::{self, Dialect, SESSIONS, SLICES, STATEMENTS, TABLES},
    value::{Row, Sql, Value},
};
use crate::{model::Timestamp, store::Found};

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

    pub(super) async fn migrate(&self, schema: &str, from: usize) -> Attempt<()> {
        let mut first = String::new();
        if from == 0 {
            // Even "if not exists" needs the right to create one.
            if self
                .client
                .query_opt("select 1 from pg_namespace where nspname = $1", &[&schema])
                .await?
                .is_none()
            {
                first = format!("create schema \"{schema}\";");
            }
            let placed = if self.dialect == Dialect::Greenplum { "distributed randomly" } else { "" };
            first = format!(
                "{first} create table yagpcc_schema (version bigint) {placed}; insert into yagpcc_schema values (0);"
            );
        }
        let (steps, version) = (schema::migration(from, self.dialect), schema::WAREHOUSE_VERSION);
        self.client
            .batch_execute(&format!(
                "begin; {first} {steps} update yagpcc_schema set version = {version}; commit"
            ))
            .await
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
        let submitted = |found: &Found| match found {
            Found::Precise(statement) => statement.submitted.min(statement.observed),
            Found::Aggregated(_, bucket) => bucket.earliest.1,
        };
        // An earlier row with a statement's key cannot have ended before that statement began.
        if let Some(since) = batch.finished.iter().map(|(found, _)| submitted(found)).min() {
            let keys = batch.finished.iter().map(|(found, _)| found.key());
            let column = |part: fn(crate::model::QueryKey) -> i32| {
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
        for snapshot in batch.snapshots.chunk_by(|a, b| a.taken == b.taken) {
            self.client
                .execute("delete from sessions where taken = $1", &[&Value::from(snapshot[0].taken)])
                .await?;
        }
        Ok(())
    }

    pub(super) async fn keep_texts(&self, mut texts: Texts<'_>, until: Value<'_>) -> Attempt<()> {
        let (ids, mut stale): (Vec<_>, Vec<i64>) = (texts.0.keys().copied().collect(), Vec::new());
        for row in self
            .client
            .query("select id, needed_until < $2 from texts where id = any($1)", &[&ids, &until])
            .await?
        {
            let id = row.try_get(0)?;
            texts.0.remove(&id);
            stale.extend(row.try_get::<_, bool>(1)?.then_some(id));
        }
        if !stale.is_empty() {
            self.client
                .execute("update texts set needed_until = $2 where id = any($1)", &[&stale, &until])
                .await?;
        }
        let rows = texts.0.into_iter().map(|(id, text)| vec![id.into(), until.clone(), Value::Text(text)]);
        self.copy("texts", "id, needed_until, text", rows).await
    }

    pub(super) async fn write(&mut self, batch: &Batch) -> Attempt<()> {
        for day in batch.times().map(day_of).collect::<BTreeSet<_>>() {
            self.add_day(day).await?;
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

    pub(super) async fn bytes(&self, max_bytes: u64) -> Attempt<u64> {
        let number = async |sql| {
            Attempt::Ok(self.client.query_one(sql, &[]).await?.try_get::<_, i64>(0)?.unsigned_abs())
        };
        let days = number(
            "select coalesce(sum(pg_total_relation_size(inhrelid)), 0)::int8 from pg_inherits \
             where inhparent in ('statements'::regclass, 'slices'::regclass, 'sessions'::regclass)",
        )
        .await?;
        let all = days + number("select pg_total_relation_size('texts')").await?;
        if all <= max_bytes {
            return Ok(all);
        }
        // Deleted texts leave room that new ones take, and that dropping more days would not give back.
        Ok(days + number("select coalesce(sum(pg_column_size(text) + 100), 0)::int8 from texts").await?)
    }

    pub(super) async fn trim(
        &mut self,
        too_old: Date,
        today: Date,
        max_bytes: u64,
        vacuum: bool,
    ) -> Attempt<Extent> {
        while let Some(&oldest) = self.days.first().filter(|&&oldest| oldest < today) {
            if oldest >= too_old && self.bytes(max_bytes).await? <= max_bytes {
                break;
            }
            self.drop_day(oldest).await?;
        }
        // Adding one waits for everyone who reads the table, which midnight's writes must not.
        if self.days.contains(&today)
            && let Ok(tomorrow) = today.tomorrow()
        {
            self.add_day(tomorrow).await?;
        }
        if vacuum && self.days.contains(&today) {
            for table in TABLES
                .map(|table| format!("{}_1_prt_{}", table.name, partition(today)))
                .iter()
                .map(String::as_str)
                .chain(["texts"])
            {
                self.client.batch_execute(&format!("vacuum analyze {table}")).await?;
            }
        }
        let mut oldest = None;
        if let Some(first) = self.days.first() {
            let sql = format!("select min(ended) from statements_1_prt_{}", partition(*first));
            oldest = self
                .client
                .query_one(&sql, &[])
                .await?
                .try_get::<_, Option<SystemTime>>(0)?
                .map(Timestamp::from);
        }
        Ok(Extent { bytes: self.bytes(max_bytes).await?, oldest })
    }
}
