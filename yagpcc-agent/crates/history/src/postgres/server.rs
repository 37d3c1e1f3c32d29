//! Reaches a warehouse's server: connects, upgrades its tables, and tells long work from a dead connection.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_postgres::{
    Client,
    types::{ToSql, Type},
};
use yagpcc_model::LiveState;
use yagpcc_pgconn::{Dsn, connect_anywhere};

use super::{
    connection::{WarehouseConnection, WarehouseProcess},
    errors::{PgResult, classify},
};
use crate::{
    backend::OpenMode,
    error::{HistoryError, MAX_READ_TIME, Result},
    migrations::{FIRST_MASKED_WAREHOUSE_VERSION, WAREHOUSE_VERSION},
    settings::HistorySettings,
    sql::{Dialect, Value},
};

/// How long a server or a network may say nothing before it is given up.
const MAX_SILENCE: Duration = Duration::from_mins(1);
/// How many checks on long work may fail in a row before the work is given up.
const MAX_FAILED_CHECKS: u32 = 3;
/// An upgrade that failed waits this many times as long as it took, so that it cannot keep the server busy.
const UPGRADE_BACK_OFF: u32 = 4;

/// Keeps a connection out of Greenplum's logs, as far as its role may.
///
/// By default Greenplum logs every statement, and version 7 adds lines on every segment. GPORCA gives up on the
/// warehouse's queries, and logs that too. Errors are in the agent's log.
const QUIETEN_GREENPLUM: &str = "\
    select set_config(name, value, false) \
    from (values ('log_min_messages', 'fatal', false), ('optimizer', 'off', current_setting('optimizer_control')::bool)) \
        wanted (name, value, is_for_anyone) \
    where is_for_anyone or current_setting('is_superuser')::bool";

/// How long some work is waited for.
#[derive(Clone, Copy)]
pub enum WaitLimit {
    /// For [`MAX_SILENCE`].
    Fixed,
    /// For as long as the server is seen to be at it, since the work grows with the tables.
    WhileActive,
}

#[derive(Clone)]
struct FailedUpgrade {
    error: HistoryError,
    retry_at: Instant,
}

/// What a server says of itself and of the connection.
struct ServerFacts {
    process: WarehouseProcess,
    dialect: Dialect,
    encoding: String,
}

impl ServerFacts {
    const SELECT: &str = "select pid, backend_start, exists (select 1 from pg_settings where name = 'gp_session_id'), \
        current_setting('server_encoding') from pg_stat_get_activity(pg_backend_pid())";

    fn from_row(row: &tokio_postgres::Row) -> Option<Self> {
        let started: SystemTime = row.try_get(1).ok()?;
        let is_greenplum: bool = row.try_get(2).ok()?;
        Some(Self {
            process: WarehouseProcess { pid: row.try_get(0).ok()?, started: started.into() },
            dialect: if is_greenplum { Dialect::Greenplum } else { Dialect::Postgres },
            encoding: row.try_get(3).ok()?,
        })
    }
}

/// A warehouse's address, and the state that outlives its connections.
pub struct WarehouseServer {
    dsn: Dsn,
    schema: String,
    pub(super) settings: HistorySettings,
    /// The store, which must know the agent's own connections in case it watches this server too.
    pub(super) live: Arc<dyn LiveState>,
    runtime: Handle,
    failed_upgrade: Mutex<Option<FailedUpgrade>>,
}

impl WarehouseServer {
    /// Must be called inside a runtime, on which the connections then run.
    pub fn new(dsn: &Dsn, schema: &str, settings: &HistorySettings, live: Arc<dyn LiveState>) -> Self {
        Self {
            dsn: dsn.clone(),
            schema: schema.into(),
            settings: settings.clone(),
            live,
            runtime: Handle::current(),
            failed_upgrade: Mutex::default(),
        }
    }

    /// Returns a new connection to tables of the newest version. The writer's makes or upgrades them.
    pub(super) fn open(&self, mode: OpenMode) -> Result<WarehouseConnection> {
        let connected =
            self.runtime.block_on(async { tokio::time::timeout(MAX_SILENCE, self.connect(mode)).await });
        let (mut connection, version) = connected.map_err(|_| HistoryError::NoAnswer)??;
        match (mode, version) {
            (OpenMode::Read, WAREHOUSE_VERSION) => Ok(connection),
            (OpenMode::Read, 0) => Err(HistoryError::Empty),
            (OpenMode::Read, _) => {
                Err(HistoryError::Unavailable("the history database is being upgraded".into()))
            }
            (OpenMode::Write, _) => {
                self.prepare_tables(&mut connection, version)?;
                self.wait_for(&mut connection, WaitLimit::Fixed, WarehouseConnection::load_days)?;
                Ok(connection)
            }
        }
    }

    /// Blocks until some work on a connection is done, or no answer can be expected.
    pub(super) fn wait_for<T>(
        &self,
        connection: &mut WarehouseConnection,
        limit: WaitLimit,
        work: impl AsyncFnOnce(&mut WarehouseConnection) -> PgResult<T>,
    ) -> Result<T> {
        let process = connection.process;
        let give_up = async {
            match limit {
                WaitLimit::Fixed => tokio::time::sleep(MAX_SILENCE).await,
                WaitLimit::WhileActive => self.until_lost(process).await,
            }
        };
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                outcome = work(connection) => outcome.map_err(|error| classify(&error)),
                () = give_up => Err(HistoryError::NoAnswer),
            }
        })
    }

    /// Opens a connection whose statements are not recorded, should the agent watch this server too.
    async fn log_in(&self, options: &str) -> Result<Client> {
        let claim = |pid, started| self.live.claim_backend(pid, started);
        connect_anywhere(&self.dsn, options, claim).await.map_err(|why| {
            HistoryError::Unavailable(format!("cannot connect to the history database: {why}"))
        })
    }

    /// Returns a new connection, and the version of the tables.
    async fn connect(&self, mode: OpenMode) -> Result<(WarehouseConnection, usize)> {
        let timeout_millis = match mode {
            OpenMode::Read => MAX_READ_TIME.as_millis(),
            OpenMode::Write => 0,
        };
        // Greenplum prefers a scan of everything to an index, unless told otherwise.
        let options = format!(
            "-c search_path={} -c lock_timeout=5s -c statement_timeout={timeout_millis} -c enable_nestloop=on -c random_page_cost=4",
            self.schema
        );
        let client = self.log_in(&options).await?;
        let rows = client.query_typed(ServerFacts::SELECT, &[]).await.map_err(|error| classify(&error))?;
        let Some(ServerFacts { process, dialect, encoding }) = rows.last().and_then(ServerFacts::from_row)
        else {
            return Err(HistoryError::Unavailable("the history database does not describe itself".into()));
        };
        if encoding != "UTF8" {
            return Err(HistoryError::Refused(format!(
                "the history database's encoding, {encoding}, cannot hold every statement; use one in UTF8"
            )));
        }
        if dialect == Dialect::Greenplum {
            client.batch_execute(QUIETEN_GREENPLUM).await.map_err(|error| classify(&error))?;
        }
        let connection = WarehouseConnection {
            client,
            dialect,
            process,
            days: BTreeSet::new(),
            day_sizes: BTreeMap::new(),
        };
        let version = connection.version().await.map_err(|error| classify(&error))?;
        match usize::try_from(version) {
            Ok(known @ ..=WAREHOUSE_VERSION) => Ok((connection, known)),
            _ => Err(HistoryError::too_new(&self.settings.location, version, WAREHOUSE_VERSION)),
        }
    }

    /// Makes the tables, or upgrades them if they are of an older version or lack a metric.
    fn prepare_tables(&self, connection: &mut WarehouseConnection, version: usize) -> Result<()> {
        if version == 0 {
            return self.wait_for(connection, WaitLimit::Fixed, async |connection| {
                connection.create_tables(&self.schema).await
            });
        }
        if version == WAREHOUSE_VERSION {
            let additions = self.wait_for(connection, WaitLimit::Fixed, async |connection| {
                connection.metric_additions().await
            })?;
            if additions.is_empty() {
                return Ok(());
            }
        }
        self.upgrade(connection, version)
    }

    /// Upgrades the tables, unless an attempt has failed too recently. Even adding a column can take long,
    /// since Greenplum 6 rewrites the table for it.
    fn upgrade(&self, connection: &mut WarehouseConnection, version: usize) -> Result<()> {
        let masks_texts = version < FIRST_MASKED_WAREHOUSE_VERSION;
        let last_failure = self.failed_upgrade.lock().clone();
        match last_failure {
            Some(failure) if Instant::now() < failure.retry_at => return Err(failure.error),
            None if masks_texts => {
                tracing::info!("history's stored texts are being masked; until then new records wait");
            }
            _ => {}
        }
        let began = Instant::now();
        let outcome = self.wait_for(connection, WaitLimit::WhileActive, async |connection| {
            connection.upgrade(version).await
        });
        if let Err(error) = outcome {
            let retry_at = Instant::now() + began.elapsed() * UPGRADE_BACK_OFF;
            *self.failed_upgrade.lock() = Some(FailedUpgrade { error: error.clone(), retry_at });
            return Err(error);
        }
        if masks_texts {
            tracing::info!("history is upgraded, and its stored texts are masked");
        }
        Ok(())
    }

    /// Returns once no answer can be expected from a process.
    async fn until_lost(&self, process: WarehouseProcess) {
        let mut failed_checks = 0;
        while failed_checks < MAX_FAILED_CHECKS {
            tokio::time::sleep(MAX_SILENCE).await;
            match tokio::time::timeout(MAX_SILENCE, self.is_active(process)).await {
                Ok(Some(true)) => failed_checks = 0,
                Ok(Some(false)) => return,
                Ok(None) | Err(_) => failed_checks += 1,
            }
        }
    }

    /// Asks on a second connection whether a process exists and has not been idle for long. `None` if that fails.
    async fn is_active(&self, process: WarehouseProcess) -> Option<bool> {
        let client = self.log_in("").await.ok()?;
        let sql = format!(
            "select 1 from pg_stat_activity where pid = $1 and backend_start = $2 \
             and (state not like 'idle%' or state_change > now() - interval '{} s')",
            MAX_SILENCE.as_secs()
        );
        let started = Value::from(process.started);
        let parameters: [(&(dyn ToSql + Sync), Type); 2] =
            [(&process.pid, Type::INT4), (&started, Type::TIMESTAMPTZ)];
        let rows = client.query_typed(&sql, &parameters).await.ok()?;
        Some(!rows.is_empty())
    }
}
