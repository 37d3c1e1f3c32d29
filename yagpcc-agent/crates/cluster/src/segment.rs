//! What an agent on a segment's host puts behind its link, and how it winds down.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytesize::ByteSize;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use yagpcc_model::Sink;
use yagpcc_proto::{
    cluster::v1 as proto,
    ext::v1::{HostHealth, ShutdownStatus},
};

use crate::{
    CaptureWorker, Link, Local, Outbox, Overrides, Shutdown, Tuner, millis, overview::collector_health,
};

const LOOK_EVERY: Duration = Duration::from_millis(20);

pub struct SegmentHost {
    pub outbox: Arc<Mutex<Outbox>>,
    pub tuner: Tuner,
    pub shutdown: Shutdown,
    pub station: CaptureWorker,
    /// The executors that were still running when it stopped collecting.
    pub abandoned: OnceLock<usize>,
}

/// Executors' work goes to the master, and the `rest` stays on this host.
pub fn into_outbox(outbox: &Arc<Mutex<Outbox>>, mut rest: Sink) -> Sink {
    let outbox = Arc::clone(outbox);
    Box::new(move |reports, _| {
        let mut outbox = outbox.lock();
        let mut own: Vec<_> = reports.drain(..).filter_map(|report| outbox.take(report)).collect();
        drop(outbox);
        if !own.is_empty() {
            rest(&mut own, true);
        }
    })
}

impl Local for SegmentHost {
    fn start_over(&self) {
        self.outbox.lock().start_over();
    }

    fn report(&self) -> proto::Report {
        self.outbox.lock().report()
    }

    fn acknowledge(&self, receipt: &proto::Receipt) {
        self.outbox.lock().acknowledge(receipt);
    }

    fn health(&self) -> HostHealth {
        let collector = collector_health(&self.tuner.store.read());
        let (outbox, left) = (self.outbox.lock(), |until: Instant| millis(until - Instant::now()));
        let shutdown = self.shutdown.schedule().map(|schedule| ShutdownStatus {
            grace_remaining_ms: left(schedule.grace),
            deadline_remaining_ms: left(schedule.deadline),
            running_executors: self.abandoned.get().copied().unwrap_or_else(|| outbox.running_executors())
                as u64,
        });
        HostHealth {
            buffered_bytes: outbox.buffered_bytes as u64,
            overflowed: outbox.overflowed,
            shutdown,
            ..collector
        }
    }

    fn shutdown(&self) -> &Shutdown {
        &self.shutdown
    }

    fn settings(&self) -> Overrides {
        self.tuner.in_force.lock().clone()
    }

    fn station(&self) -> Option<&CaptureWorker> {
        Some(&self.station)
    }

    fn adopt(&self, settings: Overrides) -> bool {
        let adopted = self.tuner.change(|_| settings.check().map(|()| settings));
        adopted
            .inspect_err(|error| tracing::warn!("the cluster's settings are not in force here: {error}"))
            .is_ok()
    }
}

impl Link<SegmentHost> {
    /// Waits for what is running, calls `stop_collecting`, and waits for the master to have the rest.
    /// The link must be running meanwhile.
    pub async fn wind_down(&self, stop_collecting: impl AsyncFnOnce()) {
        let SegmentHost { outbox, shutdown, .. } = &self.local;
        let running = outbox.lock().running_executors();
        tracing::info!("quiescing, with {running} executors running");
        while outbox.lock().running_executors() != 0
            && shutdown.schedule().is_some_and(|it| Instant::now() < it.grace)
        {
            sleep(LOOK_EVERY).await;
        }
        let running = *self.local.abandoned.get_or_init(|| outbox.lock().running_executors());
        stop_collecting().await;
        self.hurry();
        // With no work left, an absent master is not worth waiting for.
        let is_done = || {
            let (has_master, outbox) = (self.state.lock().master().is_some(), outbox.lock());
            outbox.is_acknowledged() || (!has_master && !outbox.has_undelivered_work())
        };
        while !is_done() && shutdown.schedule().is_some_and(|it| Instant::now() < it.deadline) {
            sleep(LOOK_EVERY).await;
        }
        let undelivered = outbox.lock().undelivered_bytes();
        if running != 0 || undelivered != 0 {
            tracing::warn!(
                "stopping with {running} executors still running and {} undelivered; their queries are marked incomplete",
                ByteSize(undelivered as u64)
            );
        }
    }
}
