//! A real segment host behind its link: what it reports, how it sees the cluster, and how it winds down.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytesize::ByteSize;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use yagpcc_host::LocalHost;
use yagpcc_model::{Sink, WhenBusy};
use yagpcc_proto::{
    cluster::v1 as proto,
    ext::v1::{ClusterStatus, HostHealth, Problem, ShutdownStatus},
};

use super::{
    link::{Link, LinkedHost},
    outbox::Outbox,
    shutdown::Shutdown,
};
use crate::{
    profiles::CaptureWorker,
    protocol::millis,
    settings::{Overrides, Tuner},
    status::{HostState, describe_members, problems::collector_health},
    store_access,
};

const WIND_DOWN_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The parts of a segment agent that its link serves.
pub struct SegmentHost {
    pub outbox: Arc<Mutex<Outbox>>,
    pub tuner: Tuner,
    pub shutdown: Shutdown,
    pub local_host: Arc<LocalHost>,
    /// Runs this host's part of each profile.
    pub capture_worker: CaptureWorker,
    /// How many executors were still running when the agent stopped collecting.
    pub abandoned: OnceLock<usize>,
}

/// Makes a sink that puts executors' work in the outbox, and passes the other reports to `local`.
pub fn into_outbox(outbox: &Arc<Mutex<Outbox>>, mut local: Sink) -> Sink {
    let outbox = Arc::clone(outbox);
    Box::new(move |reports, _| {
        let mut outbox = outbox.lock();
        let mut local_reports: Vec<_> = reports.drain(..).filter_map(|report| outbox.apply(report)).collect();
        drop(outbox);
        if !local_reports.is_empty() {
            local(&mut local_reports, WhenBusy::Wait);
        }
    })
}

impl LinkedHost for SegmentHost {
    fn on_registration(&self) {
        self.outbox.lock().on_registration();
    }

    fn report(&self) -> proto::Report {
        self.outbox.lock().report()
    }

    fn on_receipt(&self, receipt: &proto::Receipt) {
        self.outbox.lock().on_receipt(receipt);
    }

    fn health(&self) -> HostHealth {
        let collector = store_access::read(&self.tuner.store, collector_health);
        let outbox = self.outbox.lock();
        let shutdown = self.shutdown.schedule().map(|schedule| {
            let now = Instant::now();
            let running = self.abandoned.get().copied().unwrap_or_else(|| outbox.running_executors());
            ShutdownStatus {
                grace_remaining_ms: millis(schedule.grace - now),
                deadline_remaining_ms: millis(schedule.deadline - now),
                running_executors: running as u64,
            }
        });
        HostHealth {
            buffered_bytes: outbox.buffered_bytes as u64,
            overflowed: outbox.overflowed,
            shutdown,
            resources: self.local_host.resources(),
            ..collector
        }
    }

    fn shutdown(&self) -> &Shutdown {
        &self.shutdown
    }

    fn settings(&self) -> Overrides {
        self.tuner.overrides()
    }

    fn adopt_settings(&self, settings: Overrides) -> bool {
        let adopted = self.tuner.change(|_| settings.validated());
        if let Err(error) = &adopted {
            tracing::warn!("the cluster's settings are not in force here: {error}");
        }
        adopted.is_ok()
    }

    fn capture_worker(&self) -> Option<&CaptureWorker> {
        Some(&self.capture_worker)
    }

    fn local_host(&self) -> Option<&LocalHost> {
        Some(&self.local_host)
    }
}

impl Link<SegmentHost> {
    pub(crate) fn status(&self) -> ClusterStatus {
        let own_name = &self.identity.host;
        let health = self.health();
        let settings = self.local.settings();
        let mut state = self.state.lock();
        let (mut status, mut hosts) = describe_members(&mut state.membership);
        status.role = "segment".into();
        status.master = state.master_name().unwrap_or_default().into();
        status.master_error.clone_from(&state.error);
        status.settings = settings.shown().collect();
        for problem in &health.problems {
            status.problems.push(Problem { host: own_name.clone(), ..problem.clone() });
        }
        hosts.get_or_add(own_name, HostState::Awaited).health = Some(health);
        ClusterStatus { hosts: hosts.into_rows(), ..status }
    }

    /// Waits for running statements, calls `stop_collecting`, and waits for the master to have the rest.
    ///
    /// The link must be running meanwhile.
    pub async fn wind_down(&self, stop_collecting: impl AsyncFnOnce()) {
        let SegmentHost { outbox, shutdown, abandoned, .. } = &self.local;
        // The schedule is read each time, because another request to stop can shorten it.
        let is_within_grace = || shutdown.schedule().is_some_and(|schedule| Instant::now() < schedule.grace);
        let is_within_deadline =
            || shutdown.schedule().is_some_and(|schedule| Instant::now() < schedule.deadline);

        let running = outbox.lock().running_executors();
        tracing::info!("quiescing, with {running} executors running");
        while outbox.lock().running_executors() != 0 && is_within_grace() {
            sleep(WIND_DOWN_POLL_INTERVAL).await;
        }
        let running = *abandoned.get_or_init(|| outbox.lock().running_executors());
        stop_collecting().await;

        self.report_now.notify_one();
        while !self.has_finished_delivering() && is_within_deadline() {
            sleep(WIND_DOWN_POLL_INTERVAL).await;
        }
        let undelivered = outbox.lock().undelivered_bytes();
        if running != 0 || undelivered != 0 {
            tracing::warn!(
                "stopping with {running} executors still running and {} undelivered; their queries are marked incomplete",
                ByteSize(undelivered as u64)
            );
        }
    }

    fn has_finished_delivering(&self) -> bool {
        let has_master = self.state.lock().master_name().is_some();
        let outbox = self.local.outbox.lock();
        // With no work left, an absent master is not worth waiting for.
        outbox.is_acknowledged() || (!has_master && !outbox.has_undelivered_work())
    }
}
