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

use crate::wire::Reader;

/// A capture whose order is not repeated for this long has lost its master.
const LEASE: Duration = Duration::from_secs(5);
/// Twice what a master orders, for those that are finishing.
const MAX_CAPTURES: usize = 8;

/// What a capture's thread shares with the station. The thread ends when the station lets go of it.
struct Slot {
    order: CaptureOrder,
    renewed: Instant,
    host: ProfileHost,
    result: CaptureNews,
}

pub struct CaptureWorker {
    locate: Locate,
    slots: Mutex<HashMap<u64, Arc<Mutex<Slot>>>>,
}

fn fail(host: &mut ProfileHost, why: String) {
    (host.state, host.error) = (ProfileState::Failed.into(), why);
}

/// `None` once there is nobody to tell.
fn work(slot: &Weak<Mutex<Slot>>, locate: &Locate) -> Option<()> {
    let read = || {
        slot.upgrade().map(|slot| {
            let slot = slot.lock();
            (slot.order.clone(), slot.renewed)
        })
    };
    let first = read()?.0;
    let mut capture = Capture::new(first.hertz, first.syscalls);
    while let (order, renewed) = read()?
        && !order.finish
    {
        let sessions = order.sessions.into_iter().map(|session| Reader(0).session(Some(session))).collect();
        let stepped = if renewed.elapsed() > LEASE {
            Err(anyhow::anyhow!("it lost its master"))
        } else {
            capture.step(locate, sessions)
        };
        let (slot, (processes, samples)) = (slot.upgrade()?, capture.progress());
        let host = &mut slot.lock().host;
        if let Err(error) = stepped {
            fail(host, error.to_string());
            return None;
        }
        (host.state, host.samples) = (ProfileState::Running.into(), samples);
        host.processes = host.processes.max(processes.try_into().unwrap_or(u32::MAX));
    }
    let ((findings, lost), slot) = (capture.finish(), slot.upgrade()?);
    let mut slot = slot.lock();
    (slot.result.findings, slot.result.lost, slot.host.state) = (findings, lost, ProfileState::Done.into());
    Some(())
}

impl CaptureWorker {
    pub fn new(collector: CollectorHandle) -> Self {
        Self { locate: Arc::new(move |sessions| collector.locate(sessions)), slots: Mutex::default() }
    }

    /// Drops the captures that are not among these.
    pub fn follow(&self, orders: Vec<CaptureOrder>) {
        let mut slots = self.slots.lock();
        let mut before = std::mem::take(&mut *slots);
        for order in orders.into_iter().take(MAX_CAPTURES) {
            let (instance, renewed) = (order.instance, Instant::now());
            let slot = match before.remove(&instance) {
                Some(slot) => {
                    let mut known = slot.lock();
                    (known.order, known.renewed) = (order, renewed);
                    drop(known);
                    slot
                }
                None => self.start(Slot {
                    order,
                    renewed,
                    host: ProfileHost::default(),
                    result: CaptureNews::default(),
                }),
            };
            slots.insert(instance, slot);
        }
    }

    fn start(&self, slot: Slot) -> Arc<Mutex<Slot>> {
        let slot = Arc::new(Mutex::new(slot));
        let (shared, locate) = (Arc::downgrade(&slot), Arc::clone(&self.locate));
        let started = thread::Builder::new().name("capture".into()).spawn(move || {
            work(&shared, &locate);
            yagpcc_os::heap::release_freed_memory();
        });
        if let Err(error) = started {
            fail(&mut slot.lock().host, format!("cannot start a thread: {error}"));
        }
        slot
    }

    pub fn news(&self) -> Vec<CaptureNews> {
        let news = |(&instance, slot): (&u64, &Arc<Mutex<Slot>>)| {
            let mut slot = slot.lock();
            CaptureNews { instance, host: Some(slot.host.clone()), ..std::mem::take(&mut slot.result) }
        };
        self.slots.lock().iter().map(news).collect()
    }
}
