//! History in PostgreSQL or Greenplum, with a partition for each day in UTC.

mod connection;
mod encoding;

use connection::{Attempt, Connection, day_of};
use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use tokio_postgres::error::SqlState;

use super::{
    Batch, Database, Extent, HistoryError, READ_WITHIN, Result, Shared,
    schema::{self, Dialect},
    value::{Row, Sql},
};
use crate::{
    libpq::{self, Dsn},
    model::Timestamp,
};

/// A server or a network that says nothing for this long is given up.
const SILENT_FOR: Duration = Duration::from_mins(1);
const TRIM_EVERY: Duration = Duration::from_mins(1);
/// Greenplum vacuums no table by itself, and a bucket leaves a dead row each second.
const VACUUM_EVERY: Duration = Duration::from_mins(10);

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
        _ => HistoryError::Unavailable(format!("the history database fails: {}", libpq::describe(error))),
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
        let client = libpq::connect_anywhere(&self.dsn, &options).await.map_err(|why| {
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
        let version = usize::try_from(found).ok().filter(|&version| version <= schema::WAREHOUSE_VERSION);
        match version.ok_or_else(|| {
            schema::too_new(&self.shared.settings.location, found, schema::WAREHOUSE_VERSION)
        })? {
            schema::WAREHOUSE_VERSION => {}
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
