//! The thread that writes.

use std::{
    collections::VecDeque,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use tokio::sync::oneshot;
use yagpcc_model::Timestamp;
use yagpcc_store::Journal;

use crate::{
    Batch, Database, HistoryError, Location, Result, Shared, Snapshot,
    loss_log::LossLog,
    pending::{PendingWrites, Step},
    rejected,
};

/// With the half second that a statement's record can wait in the ring, a kill loses under 2 s.
const WRITE_EVERY: Duration = Duration::from_secs(1);
/// While nothing is written, only age makes rows go.
const TRIM_EVERY: Duration = Duration::from_mins(1);
const MAX_WAITING_SNAPSHOTS: usize = 20_000;

pub enum Request {
    Stop,
    /// The writer drops `paused` once it has no connection, and goes on when the sender of `until` is dropped.
    Pause {
        paused: oneshot::Sender<()>,
        until: oneshot::Receiver<()>,
    },
}

pub struct Writer {
    shared: Arc<Shared>,
    database: Option<Box<dyn Database>>,
    /// These are tried until they go in, and meanwhile the journal fills.
    pending: PendingWrites,
    snapshots: VecDeque<Snapshot>,
    losses: LossLog,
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
            pending: PendingWrites::default(),
            snapshots: VecDeque::new(),
            losses: LossLog::default(),
            trimmed: None,
            is_trimming: false,
            snapshot_at,
        }
    }

    pub fn run(mut self, requests: &mpsc::Receiver<Request>) {
        let mut is_last = false;
        loop {
            let began = Instant::now();
            let outcome = self.turn();
            self.note(outcome.as_ref().err());
            let is_refused = matches!(outcome, Err(HistoryError::Refused(_)));
            if is_last || is_refused {
                self.losses.log(&self.shared.progress());
                if is_refused {
                    self.shared.store.write().journal = None;
                }
                return;
            }
            self.losses.log_if_due(&self.shared.progress());
            let pause = WRITE_EVERY.saturating_sub(began.elapsed());
            match requests.recv_timeout(pause) {
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Ok(Request::Stop) | Err(mpsc::RecvTimeoutError::Disconnected) => is_last = true,
                Ok(Request::Pause { paused, until }) => {
                    if matches!(self.shared.settings.location, Location::Warehouse(..)) {
                        self.database = None;
                    }
                    drop(paused);
                    let _ = until.blocking_recv();
                }
            }
        }
    }

    /// How many records wait here, apart from those in the journal.
    fn waiting(&self) -> usize {
        self.pending.records() + self.snapshots.len()
    }

    fn note(&self, error: Option<&HistoryError>) {
        let mut progress = self.shared.progress.lock();
        progress.failed_writes += u64::from(error.is_some());
        progress.waiting =
            if matches!(error, Some(HistoryError::Refused(_))) { 0 } else { self.waiting() as u64 };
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
        let room = MAX_WAITING_SNAPSHOTS.saturating_sub(self.snapshots.len());
        self.snapshots.extend(busy.by_ref().take(room).map(|session| Snapshot::of(session, now)));
        self.shared.progress.lock().dropped += busy.count() as u64;
    }

    fn turn(&mut self) -> Result<()> {
        self.take_snapshot();
        // It would keep a deleted file's room.
        self.shared.spare.lock().take_if(|spare| spare.is_gone());
        let mut database =
            self.database.take().filter(|it| !it.is_gone()).map_or_else(|| self.shared.open(true), Ok)?;
        database.make_way_for_shutdown();
        let written = self.write_waiting(&mut *database);
        // Also after a failure, which it may be the cure for.
        let is_due = match &written {
            Ok(0) => self.is_trimming || self.trimmed.is_none_or(|at| at.elapsed() >= TRIM_EVERY),
            Err(HistoryError::Refused(_)) => false,
            _ => true,
        };
        let trimmed = if is_due { self.trim(&mut *database) } else { Ok(()) };
        self.database = Some(database);
        written.and(trimmed)
    }

    /// Writes as many records as wait now, a batch at a time, and returns how many that was.
    fn write_waiting(&mut self, database: &mut dyn Database) -> Result<usize> {
        let mut taken = self.pending.records();
        self.write_pending(database)?;

        let mut store = self.shared.store.write();
        store.journal_buckets();
        let due = taken + self.snapshots.len() + store.journal.as_ref().map_or(0, Journal::waiting);
        drop(store);
        while taken < due {
            let limit = self.pending.limit();
            let mut batch = Batch::take_from(&self.shared.store, &self.shared.settings.hostname, limit);
            let room = limit.records.saturating_sub(batch.len());
            batch.snapshots.extend(self.snapshots.drain(..room.min(self.snapshots.len())));
            if batch.len() == 0 {
                break;
            }
            taken += batch.len();
            self.pending.push(batch);
            self.write_pending(database)?;
        }
        Ok(taken)
    }

    fn write_pending(&mut self, database: &mut dyn Database) -> Result<()> {
        self.shared.progress.lock().waiting = self.waiting() as u64;
        while let Some(step) = self.pending.write_next(database)? {
            let mut progress = self.shared.progress.lock();
            progress.waiting = self.waiting() as u64;
            match step {
                Step::Written(records) => progress.written += records as u64,
                Step::Split => {}
                Step::Rejected(rejected) => {
                    progress.rejected += 1;
                    self.losses.last_rejected = Some(rejected);
                }
            }
        }
        Ok(())
    }

    fn trim(&mut self, database: &mut dyn Database) -> Result<()> {
        let now = Timestamp::now();
        let Some(extent) = database.trim(now)? else { return Ok(()) };
        self.is_trimming = extent.is_unfinished;
        self.trimmed = Some(Instant::now());
        let mut progress = self.shared.progress.lock();
        progress.bytes = extent.bytes;
        progress.oldest = extent.oldest;
        progress.complete_since = extent.complete_since();
        drop(progress);
        rejected::delete_before(database, self.shared.settings.cutoff(now))
    }
}
