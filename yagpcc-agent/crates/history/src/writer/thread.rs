//! The writer's loop.

use std::{
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use tokio::sync::oneshot;
use yagpcc_model::Timestamp;

use super::{
    batches::{BatchQueue, WriteStep},
    database::Database,
    loss_log::LossLog,
    snapshots::SnapshotQueue,
};
use crate::{
    backend::TrimOutcome,
    batch::Batch,
    error::{HistoryError, Result},
    events,
    horizons::Horizons,
    settings::Location,
    shared::SharedHistory,
};

/// The time between writes. With the half second that a statement can wait in the ring, a kill loses under 2 s.
const WRITE_EVERY: Duration = Duration::from_secs(1);
const MAX_EVENTS_PER_WRITE: usize = 1000;
/// The time between trims while nothing is written, when only age makes rows go.
const IDLE_TRIM_EVERY: Duration = Duration::from_mins(1);

pub enum WriterRequest {
    /// Write what is left, and end.
    Stop,
    /// Disconnect from a warehouse, drop `paused`, and wait until the sender of `resumed` is dropped.
    Pause { paused: oneshot::Sender<()>, resumed: oneshot::Receiver<()> },
}

pub struct HistoryWriter {
    shared: Arc<SharedHistory>,
    database: Option<Database>,
    /// The batches that are tried until they go in. Meanwhile the pending records pile up.
    batches: BatchQueue,
    snapshots: SnapshotQueue,
    losses: LossLog,
    /// When to trim even if nothing has been written.
    next_trim: Instant,
}

impl HistoryWriter {
    pub fn new(shared: Arc<SharedHistory>) -> Self {
        Self {
            snapshots: SnapshotQueue::new(shared.settings.snapshot_every),
            shared,
            database: None,
            batches: BatchQueue::default(),
            losses: LossLog::default(),
            next_trim: Instant::now(),
        }
    }

    /// Writes each second, until it is told to stop or the database turns out to be unusable.
    pub fn run(mut self, requests: &mpsc::Receiver<WriterRequest>) {
        let mut is_stopping = false;
        loop {
            let began = Instant::now();
            let error = self.tick(is_stopping).err();
            self.report(error.as_ref());
            let is_refused = error.is_some_and(|error| error.is_refusal());
            if is_stopping || is_refused {
                self.losses.log(&self.shared.progress());
                if is_refused {
                    self.shared.pending.lock().close();
                }
                return;
            }
            self.losses.log_if_due(&self.shared.progress());
            match requests.recv_timeout(WRITE_EVERY.saturating_sub(began.elapsed())) {
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Ok(WriterRequest::Stop) | Err(mpsc::RecvTimeoutError::Disconnected) => is_stopping = true,
                Ok(WriterRequest::Pause { paused, resumed }) => {
                    if matches!(self.shared.settings.location, Location::Warehouse(..)) {
                        self.database = None;
                    }
                    drop(paused);
                    let _ = resumed.blocking_recv();
                }
            }
        }
    }

    /// Does one second's work.
    fn tick(&mut self, is_last: bool) -> Result<()> {
        let dropped = self.snapshots.capture_if_due(&*self.shared.live);
        self.shared.writer_progress.lock().dropped += dropped;
        // An open connection would keep a deleted file's room from being freed.
        self.shared.idle_reader.lock().take_if(|reader| reader.is_gone());

        let mut database = match self.database.take().filter(|database| !database.backend.is_gone()) {
            Some(database) => database,
            None => Database::new(self.shared.open_to_write()?, &self.shared.settings),
        };
        database.backend.make_way_for_shutdown();
        let written = self.write_all(&mut database, is_last);
        let is_trim_due = match &written {
            Ok(0) => Instant::now() >= self.next_trim,
            Ok(_) => true,
            // Trimming may be the cure for the failure.
            Err(error) => !error.is_refusal(),
        };
        let trimmed =
            if is_trim_due && database.backend.is_trim_due() { self.trim(&mut database) } else { Ok(()) };
        let outcome = written.and(trimmed);
        let rolled =
            if outcome.is_ok() && !is_last { database.roll_up(Timestamp::now()).map(drop) } else { Ok(()) };
        self.database = Some(database);
        outcome.and(rolled)
    }

    /// Writes the records, the events and the moments that wait, and returns how many records and events that was.
    fn write_all(&mut self, database: &mut Database, is_last: bool) -> Result<usize> {
        let written = self.write_waiting(database)? + self.write_events(database)?;
        if is_last || self.shared.moments.lock().is_worth_a_write() {
            self.write_moments(database)?;
        }
        Ok(written)
    }

    fn write_events(&self, database: &mut Database) -> Result<usize> {
        events::make_events(&self.shared.events, &mut *database.backend)?;
        let due = self.shared.events.lock().waiting();
        for _ in 0..due.div_ceil(MAX_EVENTS_PER_WRITE) {
            let events = self.shared.events.lock().take(MAX_EVENTS_PER_WRITE);
            match database.write_events(&events) {
                Ok(()) => {}
                Err(HistoryError::BadRow(reason)) => {
                    tracing::warn!("history's database refuses some of {} events: {reason:?}", events.len());
                    self.shared.writer_progress.lock().rejected += events.len() as u64;
                }
                Err(error) => {
                    self.shared.events.lock().put_back(events);
                    return Err(error);
                }
            }
        }
        Ok(due)
    }

    fn write_moments(&self, database: &mut Database) -> Result<()> {
        loop {
            let moments = self.shared.moments.lock().take();
            if moments.is_empty() {
                return Ok(());
            }
            match database.write_moments(&moments) {
                Ok(()) => {}
                Err(HistoryError::BadRow(reason)) => {
                    tracing::warn!("history's database refuses samples: {reason:?}");
                }
                Err(error) => {
                    self.shared.moments.lock().put_back(moments);
                    return Err(error);
                }
            }
            // What has come meanwhile waits for the next tick, unless it is a backlog.
            if moments.last().is_some_and(|last| Timestamp::now().since(last.taken) < 2 * WRITE_EVERY) {
                return Ok(());
            }
        }
    }

    /// Publishes how a tick has ended, and logs it if writing has stopped or started again.
    fn report(&self, error: Option<&HistoryError>) {
        let mut progress = self.shared.writer_progress.lock();
        let was_failing = progress.error.is_some();
        progress.error = error.cloned();
        progress.failed_writes += u64::from(error.is_some());
        progress.waiting = self.waiting();
        match error {
            Some(error @ HistoryError::Refused(_)) => {
                progress.waiting = 0;
                tracing::error!("history is off, and live monitoring goes on: {error}");
            }
            Some(error) if !was_failing => tracing::warn!(
                "history cannot be written, and will be tried each second: {:?}",
                error.to_string()
            ),
            None if was_failing => tracing::info!("history is being written again"),
            _ => {}
        }
    }

    /// How many records wait here, apart from those that are in no batch yet.
    fn waiting(&self) -> u64 {
        (self.batches.records() + self.snapshots.len()) as u64
    }

    /// Writes as many records as wait now, a batch at a time, and returns how many that was.
    fn write_waiting(&mut self, database: &mut Database) -> Result<usize> {
        let mut taken = self.batches.records();
        self.write_batches(database)?;

        self.shared.live.publish_buckets();
        let due = taken + self.snapshots.len() + self.shared.pending.lock().waiting();
        while taken < due {
            let limit = self.batches.limit();
            let mut batch = Batch::take_from(
                &self.shared.pending,
                &*self.shared.live,
                &self.shared.settings.hostname,
                limit,
            );
            let room = limit.records.saturating_sub(batch.len());
            batch.snapshots.extend(self.snapshots.take(room));
            if batch.len() == 0 {
                break;
            }
            taken += batch.len();
            self.batches.push(batch);
            self.write_batches(database)?;
        }
        Ok(taken)
    }

    fn write_batches(&mut self, database: &mut Database) -> Result<()> {
        self.shared.writer_progress.lock().waiting = self.waiting();
        while let Some(step) = self.batches.write_next(database)? {
            let mut progress = self.shared.writer_progress.lock();
            progress.waiting = self.waiting();
            match step {
                WriteStep::Written(records) => progress.written += records as u64,
                WriteStep::Split => {}
                WriteStep::Rejected(record) => {
                    progress.rejected += 1;
                    self.losses.last_rejected = Some(record);
                }
            }
        }
        Ok(())
    }

    fn trim(&mut self, database: &mut Database) -> Result<()> {
        let extent = database.trim(Timestamp::now())?;
        let pause = if extent.outcome == TrimOutcome::Done { IDLE_TRIM_EVERY } else { Duration::ZERO };
        self.next_trim = Instant::now() + pause;
        let horizons = Horizons::read(&mut *database.backend)?;

        let mut progress = self.shared.writer_progress.lock();
        progress.bytes = extent.bytes;
        progress.oldest = extent.oldest;
        progress.horizons = horizons;
        Ok(())
    }
}
