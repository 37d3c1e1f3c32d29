//! Connects a collector to a store, for `serve` and for the self-test of `doctor`.

use std::sync::Arc;

use parking_lot::RwLock;
use yagpcc_model::Sink;
use yagpcc_store::Store;

/// A sink that applies reports to the store.
///
/// While a reader holds the lock, the reports stay with the collector, unless it says that it must wait.
pub fn into_store(store: &Arc<RwLock<Store>>) -> Sink {
    let store = Arc::clone(store);
    Box::new(move |reports, must_wait| {
        let locked = if must_wait { Some(store.write()) } else { store.try_write() };
        let Some(mut store) = locked else { return };
        for report in reports.drain(..) {
            store.apply(report);
        }
    })
}
