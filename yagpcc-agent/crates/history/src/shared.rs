//! The state that the writer and the readers share, and the choice of backend.

use std::{path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use yagpcc_model::{LiveState, Timestamp};

use crate::{
    backend::{Backend, OpenMode, WritableBackend},
    error::{HistoryError, Result},
    events::PendingEvents,
    horizons::Horizons,
    pending::PendingWrites,
    postgres::{Warehouse, WarehouseServer},
    reader::Coverage,
    settings::{HistorySettings, Location},
    sqlite::HistoryFile,
    writer::sampler::PendingMoments,
};

/// How the writer is doing. The counts are of records, unless their names say otherwise.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    /// Why the last attempt to write failed, if it did.
    pub error: Option<HistoryError>,
    pub written: u64,
    pub waiting: u64,
    /// The records that were lost because too many waited.
    pub dropped: u64,
    /// The records that the database refused, and that were set aside.
    pub rejected: u64,
    pub failed_writes: u64,
    /// The size of the file, or of the warehouse's tables.
    pub bytes: u64,
    /// When the oldest stored statement ended.
    pub oldest: Option<Timestamp>,
    /// How far each kind of record reaches back.
    pub(crate) horizons: Horizons,
}

impl Progress {
    /// What is kept since when.
    pub fn coverage(&self) -> Coverage {
        let horizons = &self.horizons;
        let kept_since = horizons.oldest().or(self.oldest);
        let if_later = |time: Timestamp| {
            Some(time).filter(|&time| kept_since.is_some_and(|kept_since| kept_since < time))
        };
        Coverage {
            is_empty: kept_since.is_none(),
            kept_since,
            detail_since: if_later(horizons.detail_since),
            slow_since: if_later(horizons.slow_since),
            seconds_since: if_later(horizons.minutes_since),
            complete_since: if_later(horizons.complete_since),
            ..Coverage::default()
        }
    }
}

/// A [`Location`], with what it takes to open it.
enum Destination {
    Off,
    File(PathBuf),
    Warehouse(Arc<WarehouseServer>),
}

pub struct SharedHistory {
    pub settings: HistorySettings,
    pub live: Arc<dyn LiveState>,
    pub pending: Arc<Mutex<PendingWrites>>,
    pub events: Arc<Mutex<PendingEvents>>,
    pub moments: Arc<Mutex<PendingMoments>>,
    /// The writer's own counts, which leave out those of `pending`.
    pub writer_progress: Mutex<Progress>,
    /// A reader's connection to the file, which is kept because opening one takes longer than a look-up.
    /// It holds no lock on the file.
    pub idle_reader: Mutex<Option<Box<dyn Backend>>>,
    destination: Destination,
}

impl SharedHistory {
    /// Must be called inside a runtime, on which a warehouse's connections then run.
    pub fn new(settings: HistorySettings, live: Arc<dyn LiveState>) -> Self {
        let mut progress = Progress::default();
        let destination = match &settings.location {
            Location::Off => {
                progress.error = Some(HistoryError::off());
                Destination::Off
            }
            Location::File(path) => Destination::File(path.clone()),
            Location::Warehouse(dsn, schema) => Destination::Warehouse(Arc::new(WarehouseServer::new(
                dsn,
                schema,
                &settings,
                Arc::clone(&live),
            ))),
        };
        Self {
            settings,
            live,
            pending: Arc::default(),
            events: Arc::default(),
            moments: Arc::default(),
            writer_progress: Mutex::new(progress),
            idle_reader: Mutex::default(),
            destination,
        }
    }

    /// The writer's progress, with the counts of the pending records added.
    pub fn progress(&self) -> Progress {
        let mut progress = self.writer_progress.lock().clone();
        let pending = self.pending.lock();
        progress.waiting += pending.waiting() as u64;
        progress.dropped += pending.dropped();
        drop(pending);
        progress.dropped += self.events.lock().dropped();
        progress
    }

    pub fn open_to_read(&self) -> Result<Box<dyn Backend>> {
        Ok(self.open(OpenMode::Read)?)
    }

    pub fn open_to_write(&self) -> Result<Box<dyn WritableBackend>> {
        self.open(OpenMode::Write)
    }

    fn open(&self, mode: OpenMode) -> Result<Box<dyn WritableBackend>> {
        match &self.destination {
            Destination::Off => Err(HistoryError::off()),
            Destination::File(path) => Ok(Box::new(HistoryFile::open(path, &self.settings, mode)?)),
            Destination::Warehouse(server) => Ok(Box::new(Warehouse::open(server, mode)?)),
        }
    }
}
