//! Every use of the store's lock in this crate.
//!
//! Each function holds the lock only until it returns. None is called with the master's state locked,
//! because heartbeats need that state and must never wait for the store.

use std::{sync::Arc, time::Duration};

use yagpcc_model::{HostProgress, HostReport, Report, Timestamp};
use yagpcc_store::{SharedStore, Store};

/// How long the master's tick, which also counts missed heartbeats, waits for the lock.
const TICK_LOCK_TIMEOUT: Duration = Duration::from_millis(10);

/// Runs `view` on one consistent state of the store.
pub fn read<T>(store: &SharedStore, view: impl FnOnce(&Store) -> T) -> T {
    view(&store.read())
}

pub fn has_coordinator(store: &SharedStore) -> bool {
    store.read().servers().has_coordinator()
}

/// Tells whether this host has a standby coordinator, and no running one.
pub fn is_standby(store: &SharedStore) -> bool {
    let store = store.read();
    store.servers().collector().has_standby() && !store.servers().has_coordinator()
}

/// What the master needs from the store on each tick.
pub struct TickView {
    pub has_coordinator: bool,
    /// Whether segments have reported work for which the coordinator has no session.
    pub has_unplaced_work: bool,
}

/// Reads what a tick needs, or returns `None` if the store is busy.
pub fn try_tick_view(store: &SharedStore) -> Option<TickView> {
    let store = store.try_read_for(TICK_LOCK_TIMEOUT)?;
    Some(TickView {
        has_coordinator: store.servers().has_coordinator(),
        has_unplaced_work: store.unplaced_work().is_some(),
    })
}

/// Lists the hosts that have segments and are not reporting.
pub fn absent_hosts(store: &SharedStore) -> Vec<String> {
    store.read().coverage().absent_hosts(Timestamp::now())
}

/// Tells whether there are no more reports to wait for about the time up to `time`.
pub fn is_settled(store: &SharedStore, time: Timestamp) -> bool {
    store.read().coverage().settled(time) >= time
}

pub fn apply_host_report(store: &SharedStore, report: HostReport) {
    store.apply(Report::Host(Box::new(report)));
}

/// Tells the store that a host's agent has failed, with unknown work unreported.
pub fn mark_host_gone(store: &SharedStore, host: Arc<str>) {
    store.apply(Report::HostGone(host));
}
