//! History in PostgreSQL or Greenplum, with a partition for each day in UTC.

mod connection;
mod encoding;
mod trim;
mod upgrade;
mod watchdog;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use connection::{Attempt, Connection, day_of};
use jiff::civil::Date;
use tokio_postgres::{Client, error::SqlState};
use yagpcc_model::{ServerInfo, Timestamp};
use yagpcc_pgconn as libpq;
use yagpcc_pgconn::Dsn;

use crate::{
    Batch, Database, Extent, HistoryError, READ_WITHIN, Result, Shared, schema,
    schema::Dialect,
    tier::Usage,
    value::{Row, Sql},
};

/// A server or a network that says nothing for this long is given up.
const SILENT_FOR: Duration = Duration::from_mins(1);
const TRIM_EVERY: Duration = Duration::from_mins(1);
/// Greenplum vacuums no table by itself, and a bucket leaves a dead row each second.
const VACUUM_EVERY: Duration = Duration::from_mins(10);

/// Only a new connection can tell that a server elsewhere is shutting down, so one there lasts this long.
const RECONNECT_EVERY: Duration = Duration::from_secs(20);

/// An upgrade that failed waits this many times as long as it took, so that it cannot keep the server busy.
const UPGRADE_BACK_OFF: u32 = 4;

#[derive(Clone)]
pub struct FailedUpgrade {
    error: HistoryError,
    retry_at: Instant,
}

pub struct Warehouse {
    shared: Arc<Shared>,
    dsn: Dsn,
    schema: String,
    for_writing: bool,
    /// Any failure but a bad row ends it, and with it the transaction.
    connection: Option<Connection>,
    connected: Instant,
    /// The sizes that the last connection had measured, if it was closed while all was well.
    usage: BTreeMap<Date, Usage>,
    trimmed: Option<Instant>,
    vacuumed: Instant,
    is_full: bool,
}

/// How long some work is waited for.
#[derive(Clone, Copy)]
enum Patience {
    /// For [`SILENT_FOR`].
    Limited,
    /// For as long as the server is seen to be at it, since the work grows with the tables.
    WhileAtWork,
}

/// Whether the server refuses the values in a row. A full disk, a lock, a shutdown and a missing right,
/// table or partition are no fault of any row.
fn is_bad_row(error: &tokio_postgres::Error) -> bool {
    let Some(error) = error.as_db_error() else { return false };
    let code = error.code().code();
    let lacks_partition = code == "22M01" || error.routine() == Some("ExecFindPartition");
    // These classes are data exceptions, constraints, limits on size, and errors that a trigger raises.
    ["22", "23", "54", "P0"].iter().any(|class| code.starts_with(class)) && !lacks_partition
}

fn failed(error: &tokio_postgres::Error) -> HistoryError {
    match error.code() {
        Some(&SqlState::QUERY_CANCELED) => HistoryError::TooSlow,
        _ if is_bad_row(error) => HistoryError::BadRow(libpq::describe(error)),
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
            connected: Instant::now(),
            usage: BTreeMap::new(),
            trimmed: None,
            vacuumed: Instant::now(),
            is_full: false,
        };
        warehouse.connection = Some(warehouse.ready_connection()?);
        Ok(warehouse)
    }

    /// Opens a connection whose statements are not recorded, should the agent watch that server too.
    async fn log_in(&self, options: &str) -> Result<Client> {
        let claim = |pid, started| self.shared.store.write().claim_backend(pid, started);
        libpq::connect_anywhere(&self.dsn, options, claim).await.map_err(|why| {
            HistoryError::Unavailable(format!("cannot connect to the history database: {why}"))
        })
    }

    /// Returns a new connection, and the version of the tables.
    async fn connect(&self) -> Result<(Connection, usize)> {
        let limit = if self.for_writing { 0 } else { READ_WITHIN.as_millis() };
        // Greenplum prefers a scan of everything to an index, unless told otherwise.
        let options = format!(
            "-c search_path={} -c lock_timeout=5s -c statement_timeout={limit} -c enable_nestloop=on -c random_page_cost=4",
            self.schema
        );
        let client = self.log_in(&options).await?;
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
        if encoding != "UTF8" {
            return Err(HistoryError::Refused(format!(
                "the history database's encoding, {encoding}, cannot hold every statement; use one in UTF8"
            )));
        }
        let dialect = if is_greenplum { Dialect::Greenplum } else { Dialect::Postgres };
        let backend = (pid, started.into());
        let connection =
            Connection { client, dialect, backend, days: BTreeSet::new(), usage: BTreeMap::new() };
        let found = connection.version().await.map_err(|error| failed(&error))?.unwrap_or(0);
        match usize::try_from(found) {
            Ok(version @ ..=schema::WAREHOUSE_VERSION) => Ok((connection, version)),
            _ => Err(schema::too_new(&self.shared.settings.location, found, schema::WAREHOUSE_VERSION)),
        }
    }

    /// The connection that is open, or else a new one. The writer's brings the tables to the newest version.
    fn ready_connection(&mut self) -> Result<Connection> {
        if let Some(known) = self.connection.take().filter(|known| !known.client.is_closed()) {
            return Ok(known);
        }
        let usage = std::mem::take(&mut self.usage);
        let connected =
            self.shared.runtime.block_on(async { tokio::time::timeout(SILENT_FOR, self.connect()).await });
        let (mut connection, version) = connected.map_err(|_| HistoryError::NoAnswer)??;
        if !self.for_writing {
            return match version {
                schema::WAREHOUSE_VERSION => Ok(connection),
                0 => Err(HistoryError::Empty),
                _ => Err(HistoryError::Unavailable("the history database is being upgraded".into())),
            };
        }
        if version < schema::WAREHOUSE_VERSION {
            self.migrate(&mut connection, version)?;
        }
        self.wait_for(&mut connection, Patience::Limited, Connection::list_days)?;
        connection.usage = usage;
        self.connected = Instant::now();
        Ok(connection)
    }

    fn migrate(&self, connection: &mut Connection, from: usize) -> Result<()> {
        let migrate = async |connection: &mut Connection| connection.migrate(&self.schema, from).await;
        if from == 0 {
            return self.wait_for(connection, Patience::Limited, migrate);
        }
        let earlier = self.shared.failed_upgrade.lock().clone();
        match earlier {
            Some(failed) if Instant::now() < failed.retry_at => return Err(failed.error),
            Some(_) => {}
            None => tracing::info!("history's stored texts are being masked; until then new records wait"),
        }
        let began = Instant::now();
        if let Err(error) = self.wait_for(connection, Patience::WhileAtWork, migrate) {
            let retry_at = Instant::now() + began.elapsed() * UPGRADE_BACK_OFF;
            *self.shared.failed_upgrade.lock() = Some(FailedUpgrade { error: error.clone(), retry_at });
            return Err(error);
        }
        tracing::info!("history is upgraded, and its stored texts are masked");
        Ok(())
    }

    fn wait_for<T>(
        &self,
        connection: &mut Connection,
        patience: Patience,
        work: impl AsyncFnOnce(&mut Connection) -> Attempt<T>,
    ) -> Result<T> {
        let backend = connection.backend;
        let give_up = async {
            match patience {
                Patience::Limited => tokio::time::sleep(SILENT_FOR).await,
                Patience::WhileAtWork => watchdog::until_lost(self, backend).await,
            }
        };
        self.shared.runtime.block_on(async {
            tokio::select! {
                biased;
                outcome = work(connection) => outcome.map_err(|error| failed(&error)),
                () = give_up => Err(HistoryError::NoAnswer),
            }
        })
    }

    fn run<T>(
        &mut self,
        patience: Patience,
        work: impl AsyncFnOnce(&mut Connection) -> Attempt<T>,
    ) -> Result<T> {
        let mut connection = self.ready_connection()?;
        let outcome = self.wait_for(&mut connection, patience, work)?;
        self.connection = Some(connection);
        Ok(outcome)
    }
}

impl Database for Warehouse {
    fn has_summaries(&self) -> bool {
        false
    }

    fn make_way_for_shutdown(&mut self) {
        let Some(Connection { backend: (pid, started), .. }) = self.connection else { return };
        let must_go = match self.shared.store.read().server_of_backend(pid, started) {
            Some(server) => server.connection_error.as_deref() == Some(ServerInfo::SHUTTING_DOWN),
            None => self.connected.elapsed() >= RECONNECT_EVERY,
        };
        if let Some(connection) = self.connection.take_if(|_| must_go) {
            self.usage = connection.usage;
        }
    }

    fn read(&mut self, sql: &Sql, each: &mut dyn FnMut(Row)) -> Result<()> {
        self.run(Patience::Limited, async |connection| connection.read(sql, each).await)
    }

    fn write(&mut self, batch: &Batch) -> Result<()> {
        if self.is_full {
            return Err(HistoryError::Unavailable("today's history alone passes --history-max-size".into()));
        }
        let refusal =
            self.run(Patience::Limited, async |connection| match connection.write(batch).await {
                // Finding the row takes many more writes, which should not each need a new connection.
                Err(error) if is_bad_row(&error) => {
                    connection.client.batch_execute("rollback").await.map(|()| Some(error))
                }
                outcome => outcome.map(|()| None),
            })?;
        refusal.map_or(Ok(()), |error| Err(failed(&error)))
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
        let extent = self.run(Patience::WhileAtWork, async |connection| {
            // Readers' connections may have pushed the claim out.
            shared.store.write().claim_backend(connection.backend.0, connection.backend.1);
            if vacuum {
                connection.vacuum(day_of(now)).await?;
            }
            connection.trim(now, &shared.settings).await
        })?;
        if extent.is_unfinished {
            self.trimmed = None;
        }
        self.is_full = !extent.is_unfinished && extent.bytes > shared.settings.max_bytes;
        Ok(Some(extent))
    }
}
