//! The store behind its lock.

use std::{sync::Arc, time::Duration};

use parking_lot::{RwLock, RwLockReadGuard};
use yagpcc_model::{
    BusySessions, LiveState, ReadHosts, Report, ServerInfo, Sink, StackEnd, StoreSubscriber, Timestamp,
    WhenBusy,
};

use crate::store::Store;

/// A handle to the store that any thread can hold. Every write goes through one of its methods.
///
/// Whoever reads copies what it needs and lets go, since the collector's reports wait meanwhile.
#[derive(Clone)]
pub struct SharedStore(Arc<RwLock<Store>>);

impl SharedStore {
    /// Makes an empty store. A statement that succeeds faster than `min_precise` is folded into a bucket.
    pub fn new(min_precise: Duration) -> Self {
        Self(Arc::new(RwLock::new(Store::new(min_precise))))
    }

    pub fn subscribe(&self, subscriber: impl StoreSubscriber + 'static) {
        self.0.write().subscribe(subscriber);
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Store> {
        self.0.read()
    }

    /// Like [`Self::read`], but gives up after `patience`.
    pub fn try_read_for(&self, patience: Duration) -> Option<RwLockReadGuard<'_, Store>> {
        self.0.try_read_for(patience)
    }

    pub fn apply(&self, report: Report) {
        self.0.write().apply(report);
    }

    /// Returns a sink that applies reports in batches.
    pub fn sink(&self) -> Sink {
        let lock = Arc::clone(&self.0);
        Box::new(move |reports, when_busy| {
            let guard = match when_busy {
                WhenBusy::Wait => Some(lock.write()),
                WhenBusy::Defer => lock.try_write(),
            };
            if let Some(mut store) = guard {
                store.apply_all(reports.drain(..));
            }
        })
    }

    /// Changes the elapsed time from which statements are kept one by one.
    pub fn set_min_precise(&self, min_precise: Duration) {
        self.0.write().set_min_precise(min_precise);
    }
}

impl LiveState for SharedStore {
    fn publish_buckets(&self) {
        self.0.write().publish_buckets();
    }

    fn with_hosts(&self, read: &mut ReadHosts) {
        let store = self.read();
        read(store.coverage(), &mut store.servers().iter().flat_map(|server| server.segments.iter()));
    }

    fn busy_sessions(&self, since: Timestamp, limit: usize) -> BusySessions {
        let store = self.read();
        let now = Timestamp::now();
        let mut busy = BusySessions::default();
        for session in store.sessions().filter(|session| session.summary.is_client && !session.is_own()) {
            if session.observed <= since && session.state().name == "idle" {
                continue;
            }
            if busy.sessions.len() < limit {
                // A snapshot names no hosts, and so needs no name for this one.
                busy.sessions.push(store.session_details(session, StackEnd::Outermost, "", now));
            } else {
                busy.left_out += 1;
            }
        }
        busy
    }

    fn claim_backend(&self, pid: i32, started: Timestamp) {
        self.0.write().claim_backend(pid, started);
    }

    fn is_shutting_down(&self, pid: i32, started: Timestamp) -> Option<bool> {
        let store = self.read();
        let session = store.sessions().find(|session| session.is_backend(pid, started))?;
        let server = store.server_of(session)?;
        Some(server.connection_error.as_deref() == Some(ServerInfo::SHUTTING_DOWN))
    }
}
