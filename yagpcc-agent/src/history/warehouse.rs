//! History in PostgreSQL or Greenplum, with a partition for each day in UTC.

use std::{
    collections::BTreeSet,
    error::Error,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use jiff::{civil::Date, tz::TimeZone};
use prost::bytes::BytesMut;
use tokio_postgres::{
    Client,
    binary_copy::BinaryCopyInWriter,
    error::SqlState,
    types::{FromSql, IsNull, ToSql, Type, to_sql_checked},
};
use tokio_stream::StreamExt;

use super::{
    Batch, Database, Extent, HistoryError, READ_WITHIN, Result, Shared,
    records::Texts,
    schema::{self, Dialect, SESSIONS, SLICES, STATEMENTS, TABLES},
    value::{Row, Sql, Value},
};
use crate::{
    catalog::{self, Dsn},
    model::Timestamp,
    store::Found,
};

/// A server or a network that says nothing for this long is given up.
const SILENT_FOR: Duration = Duration::from_mins(1);
const TRIM_EVERY: Duration = Duration::from_mins(1);
/// Greenplum vacuums no table by itself, and a bucket leaves a dead row each second.
const VACUUM_EVERY: Duration = Duration::from_mins(10);
const MINUTES_PER_DAY: i64 = 1440;
const MICROS_TO_2000: i64 = 946_684_800_000_000;

type Failure = Box<dyn Error + Send + Sync>;

impl ToSql for Value<'_> {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> std::result::Result<IsNull, Failure> {
        match self {
            Self::Null => Ok(IsNull::Yes),
            Self::Integer(number) => number.to_sql(kind, out),
            Self::Real(number) => number.to_sql(kind, out),
            Self::Text(text) => text.replace('\0', "").to_sql(kind, out),
            Self::Time(micros) => micros.saturating_sub(MICROS_TO_2000).to_sql(kind, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl<'a> FromSql<'a> for Value<'a> {
    fn from_sql(kind: &Type, raw: &'a [u8]) -> std::result::Result<Self, Failure> {
        Ok(match *kind {
            Type::INT8 => i64::from_sql(kind, raw)?.into(),
            Type::INT4 => i32::from_sql(kind, raw)?.into(),
            Type::FLOAT8 => f64::from_sql(kind, raw)?.into(),
            Type::TIMESTAMPTZ => Self::Time(i64::from_sql(kind, raw)?.saturating_add(MICROS_TO_2000)),
            _ => Self::Text(String::from_utf8_lossy(raw)),
        })
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

const fn type_of(value: &Value) -> Type {
    match value {
        Value::Integer(_) => Type::INT8,
        Value::Real(_) => Type::FLOAT8,
        Value::Time(_) => Type::TIMESTAMPTZ,
        Value::Text(_) | Value::Null => Type::TEXT,
    }
}

fn day_of(time: Timestamp) -> Date {
    jiff::Timestamp::from_second(time.seconds()).unwrap_or_default().to_zoned_datetime(TimeZone::UTC).date()
}

/// As Greenplum names it, with `TABLE_1_prt_` before it.
fn partition(day: Date) -> String {
    day.strftime("d%Y%m%d").to_string()
}

type Attempt<T> = std::result::Result<T, tokio_postgres::Error>;

struct Connection {
    client: Client,
    dialect: Dialect,
    /// Its pid and its start.
    backend: (i32, Timestamp),
    /// Those that have partitions.
    days: BTreeSet<Date>,
}

impl Connection {
    async fn read(&self, sql: &Sql, each: &mut dyn FnMut(Row)) -> Attempt<()> {
        let mut rows = pin!(
            self.client.query_typed_raw(&sql.text, sql.parameters.iter().map(|it| (it, type_of(it)))).await?
        );
        while let Some(row) = rows.try_next().await? {
            each(Row(&mut (0..row.len()).map(|column| row.try_get(column).unwrap_or_default())));
        }
        Ok(())
    }

    /// `None` for a schema with none of our tables.
    async fn version(&self) -> Attempt<Option<i64>> {
        match self.client.query_opt("select version from yagpcc_schema", &[]).await {
            Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => Ok(None),
            row => row?.map(|row| row.try_get(0)).transpose(),
        }
    }

    async fn migrate(&self, schema: &str, from: usize) -> Attempt<()> {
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
        let (steps, version) = (schema::migration(from, self.dialect), schema::VERSION);
        self.client
            .batch_execute(&format!(
                "begin; {first} {steps} update yagpcc_schema set version = {version}; commit"
            ))
            .await
    }

    async fn list_days(&mut self) -> Attempt<()> {
        let sql = "select relname::text from pg_inherits join pg_class on pg_class.oid = inhrelid where inhparent = 'statements'::regclass";
        let day = |row: &tokio_postgres::Row| {
            Date::strptime("statements_1_prt_d%Y%m%d", row.try_get::<_, &str>(0).ok()?).ok()
        };
        self.days = self.client.query(sql, &[]).await?.iter().filter_map(day).collect();
        Ok(())
    }

    async fn add_day(&mut self, day: Date) -> Attempt<()> {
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

    async fn drop_day(&mut self, day: Date) -> Attempt<()> {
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

    async fn copy(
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
    async fn delete_replaced(&self, batch: &Batch) -> Attempt<()> {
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

    async fn keep_texts(&self, mut texts: Texts<'_>, until: Value<'_>) -> Attempt<()> {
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

    async fn write(&mut self, batch: &Batch) -> Attempt<()> {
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

    async fn bytes(&self, max_bytes: u64) -> Attempt<u64> {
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

    async fn trim(&mut self, too_old: Date, today: Date, max_bytes: u64, vacuum: bool) -> Attempt<Extent> {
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

pub struct Warehouse {
    shared: Arc<Shared>,
    dsn: Dsn,
    schema: String,
    for_writing: bool,
    /// Any failure ends it, and with it the transaction.
    connection: Option<Connection>,
    trimmed: Option<Instant>,
    vacuumed: Instant,
    is_full: bool,
}

fn failed(error: &tokio_postgres::Error) -> HistoryError {
    match error.code() {
        Some(&SqlState::QUERY_CANCELED) => HistoryError::TooSlow,
        _ => HistoryError::Unavailable(format!("the history database fails: {}", catalog::describe(error))),
    }
}

impl Warehouse {
    pub(super) fn open(shared: &Arc<Shared>, dsn: &Dsn, schema: &str, for_writing: bool) -> Result<Self> {
        let (shared, dsn, schema) = (Arc::clone(shared), dsn.clone(), schema.into());
        let mut warehouse = Self {
            shared,
            dsn,
            schema,
            for_writing,
            connection: None,
            trimmed: None,
            vacuumed: Instant::now(),
            is_full: false,
        };
        warehouse.run(async |_| Ok(()))?;
        Ok(warehouse)
    }

    async fn connect(&self) -> Result<Connection> {
        let limit = if self.for_writing { 0 } else { READ_WITHIN.as_millis() };
        // Greenplum prefers a scan of everything to an index, unless told otherwise.
        let options = format!(
            "-c search_path={} -c lock_timeout=5s -c statement_timeout={limit} -c enable_nestloop=on -c random_page_cost=4",
            self.schema
        );
        let client = catalog::connect_anywhere(&self.dsn, &options).await.map_err(|why| {
            HistoryError::Unavailable(format!("cannot connect to the history database: {why}"))
        })?;
        let facts = "select pid, backend_start, exists (select 1 from pg_settings where name = 'gp_session_id'), current_setting('server_encoding') \
                     from pg_stat_get_activity(pg_backend_pid())";
        let row = client.query_typed(facts, &[]).await.map_err(|error| failed(&error))?.pop();
        let facts = row.and_then(|row| {
            Some((
                row.try_get(0).ok()?,
                row.try_get::<_, SystemTime>(1).ok()?,
                row.try_get(2).ok()?,
                row.try_get::<_, String>(3).ok()?,
            ))
        });
        let (pid, started, is_greenplum, encoding) = facts.ok_or_else(|| {
            HistoryError::Unavailable("the history database does not describe itself".into())
        })?;
        self.shared.store.write().claim_backend(pid, started.into());
        if encoding != "UTF8" {
            return Err(HistoryError::Refused(format!(
                "the history database's encoding, {encoding}, cannot hold every statement; use one in UTF8"
            )));
        }
        let dialect = if is_greenplum { Dialect::Greenplum } else { Dialect::Postgres };
        let mut connection =
            Connection { client, dialect, backend: (pid, started.into()), days: BTreeSet::new() };
        let found = connection.version().await.map_err(|error| failed(&error))?.unwrap_or(0);
        let version = usize::try_from(found).ok().filter(|&version| version <= schema::VERSION);
        match version.ok_or_else(|| schema::too_new(&self.shared.settings.location, found))? {
            schema::VERSION => {}
            older if self.for_writing => {
                connection.migrate(&self.schema, older).await.map_err(|error| failed(&error))?;
            }
            0 => return Err(HistoryError::Empty),
            _ => return Err(HistoryError::Unavailable("the history database is being upgraded".into())),
        }
        if self.for_writing {
            connection.list_days().await.map_err(|error| failed(&error))?;
        }
        Ok(connection)
    }

    fn run<T>(&mut self, work: impl AsyncFnOnce(&mut Connection) -> Attempt<T>) -> Result<T> {
        let (known, runtime) = (self.connection.take(), self.shared.runtime.clone());
        let attempt = async {
            let mut connection = match known {
                Some(connection) if !connection.client.is_closed() => connection,
                _ => self.connect().await?,
            };
            let outcome = work(&mut connection).await.map_err(|error| failed(&error))?;
            Ok((connection, outcome))
        };
        let timed = runtime.block_on(async { tokio::time::timeout(SILENT_FOR, attempt).await });
        let (connection, outcome) =
            timed.map_err(|_| HistoryError::Unavailable("the history database does not answer".into()))??;
        self.connection = Some(connection);
        Ok(outcome)
    }
}

impl Database for Warehouse {
    fn has_summaries(&self) -> bool {
        false
    }

    fn read(&mut self, sql: &Sql, each: &mut dyn FnMut(Row)) -> Result<()> {
        self.run(async |connection| connection.read(sql, each).await)
    }

    fn write(&mut self, batch: &Batch) -> Result<()> {
        if self.is_full {
            return Err(HistoryError::Unavailable("today's history alone passes --history-max-size".into()));
        }
        self.run(async |connection| connection.write(batch).await)
    }

    fn trim(&mut self, now: Timestamp) -> Result<Option<Extent>> {
        if self.trimmed.is_some_and(|at| at.elapsed() < TRIM_EVERY) {
            return Ok(None);
        }
        self.trimmed = Some(Instant::now());
        let vacuum = self.vacuumed.elapsed() >= VACUUM_EVERY;
        if vacuum {
            self.vacuumed = Instant::now();
        }
        let shared = Arc::clone(&self.shared);
        let extent = self.run(async |connection| {
            // Readers' connections may have pushed the claim out.
            shared.store.write().claim_backend(connection.backend.0, connection.backend.1);
            let vacuum = vacuum && connection.dialect == Dialect::Greenplum;
            connection
                .trim(day_of(shared.settings.cutoff(now)), day_of(now), shared.settings.max_bytes, vacuum)
                .await
        })?;
        self.is_full = extent.bytes > shared.settings.max_bytes;
        Ok(Some(extent))
    }
}
