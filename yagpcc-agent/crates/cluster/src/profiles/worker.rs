//! Runs the captures that the master orders on this host, each on a thread of its own.

use std::{
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use yagpcc_collector::CollectorHandle;
use yagpcc_proto::{
    cluster::v1::{CaptureNews, CaptureOrder},
    ext::v1::{ProfileHost, ProfileState},
};
use yagpcc_target::profile::{Capture, Locate};

use crate::wire::Decoder;

/// A capture whose order is not repeated for this long has lost its master.
const ORDER_LEASE: Duration = Duration::from_secs(5);

/// The most captures at once. It is twice what a master runs, to leave room for those that are finishing.
const MAX_CAPTURES: usize = 8;

/// An order, and when the master last repeated it.
#[derive(Clone)]
struct LeasedOrder {
    order: CaptureOrder,
    renewed: Instant,
}

/// What a capture's thread shares with the worker. The thread ends when the worker drops this.
struct SharedCapture {
    lease: LeasedOrder,
    progress: ProfileHost,
    /// What the capture has found, from when it finishes until that is sent.
    result: CaptureNews,
}

impl SharedCapture {
    fn fail(&mut self, error: String) {
        self.progress.set_state(ProfileState::Failed);
        self.progress.error = error;
    }
}

/// Carries out the master's capture orders on one host.
pub struct CaptureWorker {
    locate: Locate,
    /// The captures, by the instance ids of their orders.
    captures: Mutex<HashMap<u64, Arc<Mutex<SharedCapture>>>>,
}

impl CaptureWorker {
    pub fn new(collector: CollectorHandle) -> Self {
        Self { locate: Arc::new(move |sessions| collector.locate(sessions)), captures: Mutex::default() }
    }

    /// Starts or renews a capture for each order, and cancels every other capture.
    pub(crate) fn apply_orders(&self, orders: Vec<CaptureOrder>) {
        let mut captures = self.captures.lock();
        let mut previous = std::mem::take(&mut *captures);
        for order in orders.into_iter().take(MAX_CAPTURES) {
            let instance = order.instance;
            let lease = LeasedOrder { order, renewed: Instant::now() };
            if let Some(capture) = previous.remove(&instance) {
                capture.lock().lease = lease;
                captures.insert(instance, capture);
            } else {
                captures.insert(instance, self.start(lease));
            }
        }
    }

    fn start(&self, lease: LeasedOrder) -> Arc<Mutex<SharedCapture>> {
        let capture =
            SharedCapture { lease, progress: ProfileHost::default(), result: CaptureNews::default() };
        let capture = Arc::new(Mutex::new(capture));
        let shared = Arc::downgrade(&capture);
        let locate = Arc::clone(&self.locate);
        let spawned = thread::Builder::new().name("capture".into()).spawn(move || {
            run_capture(&shared, &locate);
            yagpcc_os::heap::release_freed_memory();
        });
        if let Err(error) = spawned {
            capture.lock().fail(format!("cannot start a thread: {error}"));
        }
        capture
    }

    /// Returns the progress of each capture, and takes the findings of those that have finished.
    pub(crate) fn take_news(&self) -> Vec<CaptureNews> {
        let mut news = Vec::new();
        for (&instance, capture) in self.captures.lock().iter() {
            let mut capture = capture.lock();
            let result = std::mem::take(&mut capture.result);
            news.push(CaptureNews { instance, host: Some(capture.progress.clone()), ..result });
        }
        news
    }
}

/// Runs `access` on what the thread shares, or returns `None` if the capture has been cancelled.
fn with_shared<T>(
    shared: &Weak<Mutex<SharedCapture>>,
    access: impl FnOnce(&mut SharedCapture) -> T,
) -> Option<T> {
    shared.upgrade().map(|shared| access(&mut shared.lock()))
}

/// Samples until the capture is ordered to finish, fails, or is cancelled.
fn run_capture(shared: &Weak<Mutex<SharedCapture>>, locate: &Locate) {
    let current_lease = || with_shared(shared, |shared| shared.lease.clone());
    let Some(first) = current_lease() else { return };
    let mut capture = Capture::new(first.order.hertz, first.order.syscalls);
    loop {
        let Some(lease) = current_lease() else { return };
        if lease.order.finish {
            break;
        }
        if let Err(error) = sample(&mut capture, lease, locate) {
            with_shared(shared, |shared| shared.fail(error.to_string()));
            return;
        }
        let (processes, samples) = capture.progress();
        with_shared(shared, |SharedCapture { progress, .. }| {
            progress.set_state(ProfileState::Running);
            progress.samples = samples;
            progress.processes = progress.processes.max(processes.try_into().unwrap_or(u32::MAX));
        });
    }
    let (findings, lost) = capture.finish();
    with_shared(shared, |shared| {
        shared.result.findings = findings;
        shared.result.lost = lost;
        shared.progress.set_state(ProfileState::Done);
    });
}

/// Samples the ordered sessions for one step.
fn sample(capture: &mut Capture, lease: LeasedOrder, locate: &Locate) -> anyhow::Result<()> {
    anyhow::ensure!(lease.renewed.elapsed() <= ORDER_LEASE, "it lost its master");
    let decoder = Decoder { clock_offset: 0 };
    let sessions = lease.order.sessions.into_iter().map(|session| decoder.session(session)).collect();
    capture.step(locate, sessions)
}
