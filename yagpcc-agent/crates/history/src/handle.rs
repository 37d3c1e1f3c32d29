//! The handle through which the rest of the agent starts, asks and stops history.

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use tokio::sync::{oneshot, watch};
use yagpcc_model::{LiveState, LoadSource, RuleHit, StoreSubscriber};

use crate::{
    error::Result,
    events::{
        Event, ListingSubscriber,
        rules::{StoredProfile, hit_event, profile_event},
    },
    pending::HistorySubscriber,
    reader::{Effort, Reader, ReaderPool},
    settings::{HistorySettings, Location},
    shared::{Progress, SharedHistory},
    writer::{HistoryWriter, WriterRequest, sampler},
};

const MAX_WAIT_TO_PAUSE: Duration = Duration::from_secs(2);
const MAX_WAIT_TO_CLOSE: Duration = Duration::from_secs(15);

/// The running history: its writer's thread and its readers.
pub struct History {
    shared: Arc<SharedHistory>,
    readers: ReaderPool,
    to_writer: mpsc::Sender<WriterRequest>,
    /// A channel that closes when the writer's thread ends.
    writer_running: watch::Receiver<()>,
}

impl History {
    /// Starts the writer, unless history is off. Call it inside a runtime.
    pub fn start(settings: HistorySettings, live: Arc<dyn LiveState>) -> io::Result<Self> {
        let shared = Arc::new(SharedHistory::new(settings, live));
        let (to_writer, requests) = mpsc::channel();
        let (running, writer_running) = watch::channel(());
        if !matches!(shared.settings.location, Location::Off) {
            let writer = HistoryWriter::new(Arc::clone(&shared));
            thread::Builder::new().name("history".into()).spawn(move || {
                writer.run(&requests);
                drop(running);
            })?;
        }
        Ok(Self { readers: ReaderPool::new(Arc::clone(&shared)), shared, to_writer, writer_running })
    }

    /// Makes the subscriber that feeds history, unless history is off. The store needs it before anything is collected.
    pub fn subscriber(&self) -> Option<impl StoreSubscriber + use<>> {
        match self.shared.settings.location {
            Location::Off => None,
            _ => Some(HistorySubscriber(Arc::clone(&self.shared.pending))),
        }
    }

    /// Like [`Self::subscriber`], for waits, transactions and the sessions' logs.
    pub fn listing_subscriber(&self) -> Option<impl StoreSubscriber + use<>> {
        match self.shared.settings.location {
            Location::Off => None,
            _ => Some(ListingSubscriber(Arc::clone(&self.shared.events))),
        }
    }

    /// Starts to sample the load each second, unless history is off.
    pub fn sample_load(&self, source: Box<dyn LoadSource>) -> io::Result<()> {
        match self.shared.settings.location {
            Location::Off => Ok(()),
            _ => sampler::start(source, &self.shared.moments),
        }
    }

    /// Stores a rule's hit with the next write, unless history is off.
    pub fn add_rule_hit(&self, hit: &RuleHit) {
        self.add_event(hit_event(hit));
    }

    /// Like [`Self::add_rule_hit`], for a profile that a rule has taken.
    pub fn add_rule_profile(&self, profile: StoredProfile) {
        self.add_event(profile_event(profile));
    }

    fn add_event(&self, event: Event) {
        if !matches!(self.shared.settings.location, Location::Off) {
            self.shared.events.lock().push(event);
        }
    }

    pub fn settings(&self) -> &HistorySettings {
        &self.shared.settings
    }

    pub fn progress(&self) -> Progress {
        self.shared.progress()
    }

    /// Runs a question on a blocking thread. With nothing stored yet, the answer is the default.
    pub async fn read<T>(
        &self,
        effort: Effort,
        question: impl FnOnce(&mut Reader) -> Result<T> + Send + 'static,
    ) -> Result<T>
    where
        T: Default + Send + 'static,
    {
        self.readers.read(effort, question).await
    }

    /// Has the writer disconnect from a warehouse, and do nothing until the result is dropped.
    pub async fn pause(&self) -> oneshot::Sender<()> {
        let (paused, is_paused) = oneshot::channel();
        let (resume, resumed) = oneshot::channel();
        // Both fail if there is no writer. One that is stuck in a write is not waited for.
        let _ = self.to_writer.send(WriterRequest::Pause { paused, resumed });
        let _ = tokio::time::timeout(MAX_WAIT_TO_PAUSE, is_paused).await;
        resume
    }

    /// Stores what is left and stops the writer, unless that takes too long.
    pub async fn close(&self) {
        // The writer removes the file's write-ahead log only if it is the last to close the file.
        drop(self.shared.idle_reader.lock().take());
        // Both fail if the writer has ended already, and the second otherwise when it does.
        let _ = self.to_writer.send(WriterRequest::Stop);
        let _ = tokio::time::timeout(MAX_WAIT_TO_CLOSE, self.writer_running.clone().changed()).await;
        let Progress { waiting, error, .. } = self.progress();
        if waiting != 0 {
            let why = error.map_or_else(|| "it took too long".into(), |error| error.to_string());
            tracing::warn!("history loses {waiting} records that could not be written: {why:?}");
        }
    }
}
