//! A warehouse as a backend, which keeps one connection and replaces it when needed.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::civil::Date;
use yagpcc_model::Timestamp;

use super::{
    connection::WarehouseConnection,
    errors::{PgResult, classify, is_bad_row},
    partitions::day_of,
    schema::IS_LONG,
    server::{WaitLimit, WarehouseServer},
};
use crate::{
    backend::{Backend, Extent, OpenMode, TrimLimits, TrimOutcome, WritableBackend},
    batch::Batch,
    error::{HistoryError, Result},
    sql::{Row, Sql},
    tier::TierSizes,
};

const TRIM_EVERY: Duration = Duration::from_mins(1);
/// The time between vacuums. Greenplum vacuums no table by itself, and a bucket leaves a dead row each second.
const VACUUM_EVERY: Duration = Duration::from_mins(10);
/// How long a connection to an unwatched server lasts. Only a new one can tell that the server is shutting down.
const RECONNECT_EVERY: Duration = Duration::from_secs(20);

pub struct Warehouse {
    server: Arc<WarehouseServer>,
    mode: OpenMode,
    /// The open connection. Any failure but a bad row closes it, and so ends its transaction.
    connection: Option<WarehouseConnection>,
    connected_at: Instant,
    /// The sizes that the last connection had measured, if it was closed while all was well.
    saved_day_sizes: BTreeMap<Date, TierSizes>,
    next_trim: Instant,
    next_vacuum: Instant,
    /// Whether today's costliest statements alone pass the size limit, so that nothing is written.
    is_full: bool,
}

impl Warehouse {
    pub fn open(server: &Arc<WarehouseServer>, mode: OpenMode) -> Result<Self> {
        let next_vacuum = Instant::now() + VACUUM_EVERY;
        let connection = server.open(mode)?;
        Ok(Self {
            server: Arc::clone(server),
            mode,
            connection: Some(connection),
            connected_at: Instant::now(),
            saved_day_sizes: BTreeMap::new(),
            next_trim: Instant::now(),
            next_vacuum,
            is_full: false,
        })
    }

    /// Removes and returns the connection that is open, or else makes a new one.
    fn take_connection(&mut self) -> Result<WarehouseConnection> {
        if let Some(connection) = self.connection.take()
            && !connection.client.is_closed()
        {
            return Ok(connection);
        }
        let day_sizes = std::mem::take(&mut self.saved_day_sizes);
        let mut connection = self.server.open(self.mode)?;
        connection.day_sizes = day_sizes;
        self.connected_at = Instant::now();
        Ok(connection)
    }

    /// Does some work on the connection, which is kept only if the work succeeds.
    fn run<T>(
        &mut self,
        limit: WaitLimit,
        work: impl AsyncFnOnce(&mut WarehouseConnection) -> PgResult<T>,
    ) -> Result<T> {
        let mut connection = self.take_connection()?;
        let outcome = self.server.wait_for(&mut connection, limit, work)?;
        self.connection = Some(connection);
        Ok(outcome)
    }

    fn transact(&mut self, batch: &Batch, changes: &[Sql]) -> Result<()> {
        let write = async |connection: &mut WarehouseConnection| match connection.write(batch, changes).await
        {
            Ok(()) => Ok(None),
            // Finding the row takes many more writes, which should not each need a new connection.
            Err(error) if is_bad_row(&error) => {
                connection.execute("rollback").await?;
                Ok(Some(error))
            }
            Err(error) => Err(error),
        };
        match self.run(WaitLimit::Fixed, write)? {
            Some(error) => Err(classify(&error)),
            None => Ok(()),
        }
    }
}

impl Backend for Warehouse {
    fn begin_question(&mut self) -> Result<()> {
        let begin = "begin isolation level repeatable read read only";
        self.run(WaitLimit::Fixed, async |connection| connection.execute(begin).await)
    }

    fn is_long_statement(&self) -> &'static str {
        IS_LONG
    }

    fn query(&mut self, sql: &Sql, on_row: &mut dyn FnMut(Row)) -> Result<()> {
        self.run(WaitLimit::Fixed, async |connection| connection.query(sql, on_row).await)
    }
}

impl WritableBackend for Warehouse {
    fn write(&mut self, batch: &Batch, changes: &[Sql]) -> Result<()> {
        if self.is_full {
            return Err(HistoryError::Unavailable("today's history alone passes --history-max-size".into()));
        }
        self.transact(batch, changes)
    }

    fn apply(&mut self, changes: &[Sql]) -> Result<()> {
        self.transact(&Batch::default(), changes)
    }

    fn is_trim_due(&self) -> bool {
        Instant::now() >= self.next_trim
    }

    fn trim(&mut self, now: Timestamp, limits: TrimLimits) -> Result<Extent> {
        let began = Instant::now();
        self.next_trim = began + TRIM_EVERY;
        let is_vacuum_due = began >= self.next_vacuum;
        if is_vacuum_due {
            self.next_vacuum = began + VACUUM_EVERY;
        }
        let server = Arc::clone(&self.server);
        let extent = self.run(WaitLimit::WhileActive, async |connection| {
            // The store remembers only so many of the agent's connections, and readers' may have pushed this one out.
            server.live.claim_backend(connection.process.pid, connection.process.started);
            if is_vacuum_due {
                connection.vacuum(day_of(now)).await?;
            }
            connection.trim(now, &server.settings, limits).await
        })?;
        let is_done = extent.outcome == TrimOutcome::Done;
        if !is_done {
            self.next_trim = began;
        }
        self.is_full = is_done && extent.bytes > server.settings.max_bytes;
        Ok(extent)
    }

    fn make_way_for_shutdown(&mut self) {
        let Some(WarehouseConnection { process, .. }) = self.connection else { return };
        let must_close = match self.server.live.is_shutting_down(process.pid, process.started) {
            Some(is_shutting_down) => is_shutting_down,
            None => self.connected_at.elapsed() >= RECONNECT_EVERY,
        };
        if must_close && let Some(connection) = self.connection.take() {
            self.saved_day_sizes = connection.day_sizes;
        }
    }
}
