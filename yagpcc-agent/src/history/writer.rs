//! The thread that writes.

use std::{
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use super::{Batch, Database, Extent, HistoryError, Result, Shared, Snapshot};
use crate::model::Timestamp;

/// With the half second that a statement's record can wait in the ring, a kill loses under 2 s.
const WRITE_EVERY: Duration = Duration::from_secs(1);
/// While nothing is written, only age makes rows go.
const TRIM_EVERY: Duration = Duration::from_mins(1);
const MOST_WAITING_SNAPSHOTS: usize = 20_000;

pub struct Writer {
    shared: Arc<Shared>,
    database: Option<Box<dyn Database>>,
    /// It is tried until it goes in, and meanwhile the journal fills.
    batch: Batch,
    trimmed: Option<Instant>,
    is_trimming: bool,
    snapshot_at: (Instant, Timestamp),
}

impl Writer {
    pub fn new(shared: Arc<Shared>) -> Self {
        let snapshot_at = (Instant::now(), Timestamp::now());
        Self {
            shared,
            database: None,
            batch: Batch::default(),
            trimmed: None,
            is_trimming: false,
            snapshot_at,
        }
    }

    pub fn run(mut self, stop: &mpsc::Receiver<()>) {
        let mut is_last = false;
        loop {
            let (began, is_retry) = (Instant::now(), self.batch.len() != 0);
            let outcome = self.turn();
            self.note(outcome.as_ref().err());
            match outcome {
                Err(HistoryError::Refused(_)) => return self.shared.store.write().journal = None,
                // The journal has filled meanwhile.
                Ok(()) if is_retry => {}
                _ if is_last => return,
                _ => {
                    is_last = stop.recv_timeout(WRITE_EVERY.saturating_sub(began.elapsed()))
                        != Err(mpsc::RecvTimeoutError::Timeout);
                }
            }
        }
    }

    fn note(&self, error: Option<&HistoryError>) {
        let mut progress = self.shared.progress.lock();
        progress.failed_writes += u64::from(error.is_some());
        progress.waiting =
            if matches!(error, Some(HistoryError::Refused(_))) { 0 } else { self.batch.len() as u64 };
        match (std::mem::replace(&mut progress.error, error.cloned()), error) {
            (_, Some(error @ HistoryError::Refused(_))) => {
                tracing::error!("history is off, and live monitoring goes on: {error}");
            }
            (None, Some(error)) => tracing::warn!(
                "history cannot be written, and will be tried each second: {:?}",
                error.to_string()
            ),
            (Some(_), None) => tracing::info!("history is being written again"),
            _ => {}
        }
    }

    /// Of the clients that are doing something, or have since the last one.
    fn take_snapshot(&mut self) {
        let every = self.shared.settings.snapshot_every;
        if every.is_zero() || self.snapshot_at.0.elapsed() < every {
            return;
        }
        let now = Timestamp::now();
        let (_, last) = std::mem::replace(&mut self.snapshot_at, (Instant::now(), now));
        let store = self.shared.store.read();
        let clients = store.sessions().filter(|session| session.summary.is_client && !session.is_own());
        let mut busy = clients.filter(|session| session.observed > last || session.state().name != "idle");
        let room = MOST_WAITING_SNAPSHOTS.saturating_sub(self.batch.snapshots.len());
        self.batch.snapshots.extend(busy.by_ref().take(room).map(|session| Snapshot::of(session, now)));
        self.shared.progress.lock().dropped += busy.count() as u64;
    }

    fn turn(&mut self) -> Result<()> {
        self.take_snapshot();
        // It would keep a deleted file's room.
        self.shared.spare.lock().take_if(|spare| spare.is_gone());
        let mut database =
            self.database.take().filter(|it| !it.is_gone()).map_or_else(|| self.shared.open(true), Ok)?;
        if self.batch.finished.is_empty() {
            self.batch.take_from(&self.shared.store, &self.shared.settings.hostname);
        }
        let has_rows = self.batch.len() != 0;
        self.shared.progress.lock().waiting = self.batch.len() as u64;
        let written = if has_rows { database.write(&self.batch) } else { Ok(()) };
        if written.is_ok() {
            let mut progress = self.shared.progress.lock();
            (progress.written, progress.waiting) =
                (progress.written + std::mem::take(&mut self.batch).len() as u64, 0);
        }
        // Also after a failure, which it may be the cure for.
        let is_due = has_rows || self.is_trimming || self.trimmed.is_none_or(|at| at.elapsed() >= TRIM_EVERY);
        let trimmed = if is_due && !matches!(written, Err(HistoryError::Refused(_))) {
            self.trim(&mut *database)
        } else {
            Ok(())
        };
        self.database = Some(database);
        written.and(trimmed)
    }

    fn trim(&mut self, database: &mut dyn Database) -> Result<()> {
        let (now, settings) = (Timestamp::now(), &self.shared.settings);
        let Some(Extent { bytes, oldest }) = database.trim(now)? else { return Ok(()) };
        self.is_trimming =
            bytes > settings.max_bytes || oldest.is_some_and(|oldest| oldest < settings.cutoff(now));
        self.trimmed = Some(Instant::now());
        let mut progress = self.shared.progress.lock();
        (progress.bytes, progress.oldest) = (bytes, oldest);
        Ok(())
    }
}
