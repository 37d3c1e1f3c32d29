//! The two tasks of the export. One turns due statements into queued spans, and the other sends those.
//!
//! Only the second ever waits for the receiver, and it holds no lock meanwhile.

use std::{
    io,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    task::{JoinHandle, coop::consume_budget},
    time::{sleep, timeout},
};
use yagpcc_model::SpanCounts;
use yagpcc_net::Throttle;
use yagpcc_store::SharedStore;

use crate::{
    endpoint::Endpoint,
    exporter::Exporter,
    pending::{Due, PendingStatements, SpanSubscriber},
    queue::{Batch, QueueReader, QueueWriter, queue},
    span::make_span,
};

/// How often the statements that are due become spans.
const MAKE_EVERY: Duration = Duration::from_millis(500);
/// A batch that has taken this long is worth a warning.
const STALLED_AFTER: Duration = Duration::from_secs(5);
/// How long a stopping agent waits for the receiver to take the last spans.
const CLOSE_WITHIN: Duration = Duration::from_secs(5);

/// The export of a store's statements, which runs in the background until it is closed.
pub struct SpanExport {
    counts: Arc<SpanCounts>,
    /// Dropping it has the maker queue what is left, and end.
    stop: oneshot::Sender<()>,
    /// It returns how many statements it was given in all.
    maker: JoinHandle<u64>,
    sender: JoinHandle<()>,
}

impl SpanExport {
    /// Subscribes to the store, and starts the tasks on the current runtime. Call it before anything is collected.
    pub fn start(endpoint: &Endpoint, store: &SharedStore, hostname: &str) -> io::Result<Self> {
        let counts = Arc::new(SpanCounts::default());
        let (writer, reader) = queue();
        let sender = SpanSender {
            exporter: Exporter::new(endpoint, hostname)?,
            receiver: endpoint.to_string(),
            counts: Arc::clone(&counts),
            stalls: Throttle::default(),
            failures: Throttle::default(),
        };
        let maker = SpanMaker {
            store: store.clone(),
            pending: Arc::default(),
            hostname: hostname.into(),
            queue: writer,
            counts: Arc::clone(&counts),
            overflows: Throttle::default(),
        };
        store.subscribe(SpanSubscriber(Arc::clone(&maker.pending)));
        let (stop, stopped) = oneshot::channel();
        Ok(Self {
            counts,
            stop,
            maker: tokio::spawn(maker.run(stopped)),
            sender: tokio::spawn(sender.run(reader)),
        })
    }

    pub fn counts(&self) -> Arc<SpanCounts> {
        Arc::clone(&self.counts)
    }

    /// Sends what is left, and drops what the receiver has not taken within a few seconds.
    pub async fn close(self) {
        self.close_within(CLOSE_WITHIN).await;
    }

    pub(crate) async fn close_within(mut self, patience: Duration) {
        drop(self.stop);
        let statements = self.maker.await.unwrap_or_default();
        if timeout(patience, &mut self.sender).await.is_err() {
            self.sender.abort();
            // The counts are final only once the task has ended, and it is no error that it was aborted.
            let _ = self.sender.await;
        }
        let unsent = statements.saturating_sub(self.counts.exported() + self.counts.dropped());
        if unsent > 0 {
            self.counts.add_dropped(unsent);
            tracing::warn!("dropped the last {unsent} spans, which the receiver did not take in time");
        }
    }
}

struct SpanMaker {
    store: SharedStore,
    pending: Arc<Mutex<PendingStatements>>,
    hostname: String,
    queue: QueueWriter,
    counts: Arc<SpanCounts>,
    overflows: Throttle,
}

impl SpanMaker {
    /// Returns how many statements it has queued or dropped in all.
    async fn run(mut self, mut stopped: oneshot::Receiver<()>) -> u64 {
        let mut statements = 0;
        while timeout(MAKE_EVERY, &mut stopped).await.is_err() {
            statements += self.queue_spans(Due::By(Instant::now())).await;
        }
        statements + self.queue_spans(Due::Everything).await
    }

    /// Returns how many statements it has queued or dropped.
    async fn queue_spans(&mut self, due: Due) -> u64 {
        let (mut statements, mut dropped) = {
            // The store's lock comes first, as it does when the store calls its subscribers.
            let store = self.store.read();
            let mut pending = self.pending.lock();
            (pending.take_due(due, &store, &self.hostname), pending.take_dropped())
        };
        let handled = statements.len() as u64 + dropped;
        statements.sort_unstable_by_key(|due| due.statement.observed);
        for statement in statements {
            if !self.queue.push(make_span(&statement, &self.hostname)) {
                dropped += 1;
            }
            // A flood must not keep a thread of the runtime from the API.
            consume_budget().await;
        }
        self.counts.add_dropped(dropped);
        if dropped > 0 && self.overflows.count(Instant::now()).is_some() {
            let total = self.counts.dropped();
            tracing::warn!("dropped {dropped} spans that had no room to wait, and {total} in all");
        }
        handled
    }
}

struct SpanSender {
    exporter: Exporter,
    /// The endpoint as the log shows it.
    receiver: String,
    counts: Arc<SpanCounts>,
    stalls: Throttle,
    failures: Throttle,
}

impl SpanSender {
    async fn run(mut self, mut queue: QueueReader) {
        while let Some(batch) = queue.next_batch().await {
            self.send(batch).await;
        }
    }

    async fn send(&mut self, batch: Batch) {
        let Self { exporter, receiver, counts, stalls, failures } = self;
        let spans = batch.spans.len() as u64;
        let mut export = pin!(exporter.export(batch.spans));
        let stall = async {
            sleep(STALLED_AFTER).await;
            exporter.why_stalled().await
        };
        let outcome = tokio::select! {
            outcome = &mut export => outcome,
            why = stall => {
                if stalls.count(Instant::now()).is_some() {
                    tracing::warn!("{receiver} is taking no spans, so they wait: {why}");
                }
                export.await
            }
        };
        drop(batch.room);
        match outcome {
            Ok(()) => counts.add_exported(spans),
            Err(why) => {
                counts.add_dropped(spans);
                if failures.count(Instant::now()).is_some() {
                    let total = counts.dropped();
                    tracing::warn!(
                        "dropped {spans} spans that {receiver} did not take, and {total} in all: {why}"
                    );
                }
            }
        }
    }
}
