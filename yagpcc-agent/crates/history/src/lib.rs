//! Finished statements, buckets and snapshots of sessions, in `SQLite` or in a warehouse.
//!
//! One thread takes the store's journal each second and writes it in batches. A row replaces any that has
//! its key, so a write whose outcome is unknown is simply made again. Nothing here is in collection's way.

mod batch;
mod filter;
mod groups;
mod lists;
mod loss_log;
mod pending;
mod plans;
mod records;
mod rejected;
mod remask;
mod schema;
mod series;
mod sqlite;
#[cfg(test)]
mod tests;
mod tier;
mod value;
mod warehouse;
mod writer;

use std::{
    fmt, io,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use batch::Batch;
pub use filter::Filter;
pub use groups::{Group, Grouping, Ranking, Regression, Totals};
pub use lists::Position;
use parking_lot::{Mutex, RwLock};
pub use plans::PlanUse;
pub use records::{Snapshot, Stored};
pub use series::Point;
use tokio::sync::{Semaphore, oneshot, watch};
use value::{Row, Sql};
use yagpcc_model::Timestamp;
use yagpcc_pgconn::Dsn;
use yagpcc_store::{Journal, Store};

/// A reader gives up after this, just before its caller's own limit.
const READ_WITHIN: Duration = Duration::from_secs(25);
const PAUSE_WITHIN: Duration = Duration::from_secs(2);
const CLOSE_WITHIN: Duration = Duration::from_secs(15);
/// Of each kind, so that long scans neither take the database's CPUs nor hold up a look-up.
const READERS: usize = 2;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HistoryError {
    /// It will not work without someone's help.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unavailable(String),
    /// The database works, and refuses the values in some row.
    #[error("{0}")]
    BadRow(String),
    #[error("the history database does not answer")]
    NoAnswer,
    #[error("history took over {} s to answer; ask about a shorter time", READ_WITHIN.as_secs())]
    TooSlow,
    /// Only the writer makes the tables.
    #[error("nothing is stored yet")]
    Empty,
}

type Result<T> = std::result::Result<T, HistoryError>;

#[derive(Clone, Debug)]
pub enum Location {
    Off,
    File(PathBuf),
    /// With the name of the schema.
    Warehouse(Box<Dsn>, String),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => f.write_str("off"),
            Self::File(path) => path.display().fmt(f),
            Self::Warehouse(dsn, schema) => write!(f, "schema {schema} in {dsn}"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct HistorySettings {
    pub location: Location,
    pub retention: Duration,
    pub max_bytes: u64,
    /// What is left free on a file's disk. With none, a twentieth of it, and 1 GiB at most.
    pub min_free_bytes: Option<u64>,
    /// Zero takes none.
    pub snapshot_every: Duration,
    pub hostname: String,
}

impl HistorySettings {
    fn cutoff(&self, now: Timestamp) -> Timestamp {
        Timestamp(now.0.saturating_sub(self.retention.as_nanos().try_into().unwrap_or(i64::MAX)).max(0))
    }
}

/// What differs between `SQLite` and a warehouse. Every call blocks.
trait Database: Send {
    /// Whether it has the tables `hours` and `peaks`.
    fn has_summaries(&self) -> bool;
    /// Someone has deleted it, so it must be opened afresh.
    fn is_gone(&self) -> bool {
        false
    }
    /// Closes a connection that a smart shutdown may be waiting for. It is opened again when needed.
    fn make_way_for_shutdown(&mut self) {}
    /// Starts the time that a reader has for one call.
    fn begin_call(&mut self) -> Result<()> {
        Ok(())
    }
    fn read(&mut self, sql: &Sql, each: &mut dyn FnMut(Row)) -> Result<()>;
    /// Runs a statement that gives no rows.
    fn execute(&mut self, sql: &Sql) -> Result<()> {
        self.read(sql, &mut |_| {})
    }
    /// All or nothing.
    fn write(&mut self, batch: &Batch) -> Result<()>;
    /// Deletes some of what is too old or too much, and says what is left. `None` if it is too soon to look again.
    fn trim(&mut self, now: Timestamp) -> Result<Option<Extent>>;
}

struct Extent {
    bytes: u64,
    oldest: Option<Timestamp>,
    /// Before this, the size limit has deleted the rows of some tiers.
    thinned_before: Option<Timestamp>,
    /// There is more to do, so `trim` should be called again soon.
    is_unfinished: bool,
}

impl Extent {
    /// The time before which only slow statements are left, if any are.
    fn complete_since(&self) -> Option<Timestamp> {
        let oldest = self.oldest?;
        self.thinned_before.filter(|&thinned_before| oldest < thinned_before)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub error: Option<HistoryError>,
    pub written: u64,
    pub waiting: u64,
    pub dropped: u64,
    /// The records that the database refused, and that were set aside.
    pub rejected: u64,
    pub failed_writes: u64,
    pub bytes: u64,
    pub oldest: Option<Timestamp>,
    /// Before this, the size limit has left only slow statements.
    pub complete_since: Option<Timestamp>,
}

/// What the writer and the readers share.
struct Shared {
    settings: HistorySettings,
    store: Arc<RwLock<Store>>,
    progress: Mutex<Progress>,
    runtime: tokio::runtime::Handle,
    /// A file's reader, kept since opening one takes longer than a look-up. It holds no lock.
    spare: Mutex<Option<Box<dyn Database>>>,
    /// It is kept here since a warehouse that fails to open is dropped.
    failed_upgrade: Mutex<Option<warehouse::FailedUpgrade>>,
}

impl Shared {
    /// The writer's progress, with the journal's counts added.
    fn progress(&self) -> Progress {
        let mut progress = self.progress.lock().clone();
        if let Some(journal) = &self.store.read().journal {
            progress.waiting += journal.waiting() as u64;
            progress.dropped += journal.dropped;
        }
        progress
    }

    fn ask<T>(self: &Arc<Self>, ask: impl FnOnce(&mut Reader) -> Result<T>) -> Result<T> {
        let spare = self.spare.lock().take().filter(|spare| !spare.is_gone());
        let mut reader = Reader(spare.map_or_else(|| self.open(false), Ok)?);
        reader.0.begin_call()?;
        let answer = ask(&mut reader)?;
        if matches!(self.settings.location, Location::File(_)) {
            *self.spare.lock() = Some(reader.0);
        }
        Ok(answer)
    }

    fn open(self: &Arc<Self>, for_writing: bool) -> Result<Box<dyn Database>> {
        Ok(match &self.settings.location {
            Location::Off => return Err(off()),
            Location::File(path) => Box::new(sqlite::File::open(path, &self.settings, for_writing)?),
            Location::Warehouse(dsn, schema) => {
                Box::new(warehouse::Warehouse::open(self, dsn, schema, for_writing)?)
            }
        })
    }
}

fn off() -> HistoryError {
    HistoryError::Refused(
        "this agent stores no history; ask the master, and start it without --history off".into(),
    )
}

/// A connection for one call.
pub struct Reader(Box<dyn Database>);

impl Reader {
    fn all<T>(&mut self, sql: &Sql, mut read: impl FnMut(Row) -> T) -> Result<Vec<T>> {
        let mut all = Vec::new();
        self.0.read(sql, &mut |row| all.push(read(row)))?;
        Ok(all)
    }
}

#[derive(Clone, Copy)]
pub enum Effort {
    LookUp,
    Scan,
}

pub struct History {
    shared: Arc<Shared>,
    readers: [Arc<Semaphore>; 2],
    requests: mpsc::Sender<writer::Request>,
    /// Its sender goes when the writer is done.
    writing: watch::Receiver<()>,
}

impl History {
    /// Call it inside a runtime, and before anything is collected.
    pub fn start(settings: HistorySettings, store: &Arc<RwLock<Store>>) -> io::Result<Self> {
        let is_on = !matches!(settings.location, Location::Off);
        let progress = Progress { error: (!is_on).then(off), ..Progress::default() }.into();
        let shared = Arc::new(Shared {
            settings,
            store: Arc::clone(store),
            progress,
            runtime: tokio::runtime::Handle::current(),
            spare: Mutex::default(),
            failed_upgrade: Mutex::default(),
        });
        let ((requests, requested), (done, writing)) = (mpsc::channel(), watch::channel(()));
        if is_on {
            store.write().journal = Some(Journal::default());
            let writer = writer::Writer::new(Arc::clone(&shared));
            thread::Builder::new().name("history".into()).spawn(move || {
                writer.run(&requested);
                drop(done);
            })?;
        }
        Ok(Self { shared, readers: [(); 2].map(|()| Arc::new(Semaphore::new(READERS))), requests, writing })
    }

    pub fn settings(&self) -> &HistorySettings {
        &self.shared.settings
    }

    pub fn progress(&self) -> Progress {
        self.shared.progress()
    }

    /// With nothing stored yet, the answer is the default.
    pub async fn read<T>(
        &self,
        effort: Effort,
        ask: impl FnOnce(&mut Reader) -> Result<T> + Send + 'static,
    ) -> Result<T>
    where
        T: Default + Send + 'static,
    {
        let refusal = self
            .shared
            .progress
            .lock()
            .error
            .clone()
            .filter(|error| matches!(error, HistoryError::Refused(_)));
        refusal.map_or(Ok(()), Err)?;
        let (turn, shared) =
            (Arc::clone(&self.readers[effort as usize]).acquire_owned().await, Arc::clone(&self.shared));
        // The turn lasts as long as the work does, which a caller's hanging up does not end.
        let answer = tokio::task::spawn_blocking(move || (shared.ask(ask), turn).0).await;
        match answer.map_err(|error| HistoryError::Unavailable(error.to_string()))? {
            Err(HistoryError::Empty) => Ok(T::default()),
            answer => answer,
        }
    }

    /// Has the writer leave a warehouse, and do nothing until the result is dropped.
    pub async fn pause(&self) -> oneshot::Sender<()> {
        let (paused, is_paused) = oneshot::channel();
        let (resume, until) = oneshot::channel();
        // Both fail if there is no writer. One that is stuck in a write is not waited for.
        let _ = self.requests.send(writer::Request::Pause { paused, until });
        let _ = tokio::time::timeout(PAUSE_WITHIN, is_paused).await;
        resume
    }

    /// Stores what is left, unless that takes too long.
    pub async fn close(&self) {
        // The writer takes the file's log away only if it is the last to close.
        drop(self.shared.spare.lock().take());
        // Both fail if the writer has ended already, and the second otherwise when it does.
        let _ = self.requests.send(writer::Request::Stop);
        let _ = tokio::time::timeout(CLOSE_WITHIN, self.writing.clone().changed()).await;
        let Progress { waiting, error, .. } = self.progress();
        if waiting != 0 {
            let why = error.map_or_else(|| "it took too long".into(), |error| error.to_string());
            tracing::warn!("history loses {waiting} records that could not be written: {why:?}");
        }
    }
}
