//! The thread that puts the hosts' reports in the store, and the queue that leads to it.

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
};

use foldhash::HashMap;
use tokio::sync::oneshot;
use yagpcc_model::HostReport;
use yagpcc_proto::cluster::v1 as proto;
use yagpcc_store::SharedStore;

use super::{hosts::Departure, receiver::ReportReceiver};
use crate::store_access;

/// Something that has happened to one host. Events are queued with the master's state locked, and
/// so are applied in the order in which that state changed.
pub enum HostEvent {
    Registered {
        incarnation: u64,
    },
    Report {
        report: proto::Report,
        reply: oneshot::Sender<proto::Receipt>,
    },
    Departed(Departure),
    /// The master has dropped its record of the host, to make room.
    Forgotten,
}

/// The queue of events for the thread. It needs no bound, as each stream has at most one report in it.
pub struct ReportQueue(mpsc::Sender<(Arc<str>, HostEvent)>);

impl ReportQueue {
    /// Starts the thread, which ends when the queue is dropped.
    pub fn start(store: SharedStore) -> io::Result<Self> {
        let (sender, events) = mpsc::channel();
        thread::Builder::new().name("reports".into()).spawn(move || apply_events(&events, &store))?;
        Ok(Self(sender))
    }

    pub fn push(&self, host: &str, event: HostEvent) {
        // If the thread has panicked, reports go unanswered and stay with their hosts.
        let _ = self.0.send((host.into(), event));
    }
}

fn apply_events(events: &mpsc::Receiver<(Arc<str>, HostEvent)>, store: &SharedStore) {
    let mut inboxes = HashMap::<_, ReportReceiver>::default();
    for (host, event) in events {
        let receiver = inboxes.entry(Arc::clone(&host)).or_default();
        match event {
            HostEvent::Registered { incarnation } => receiver.on_registration(incarnation),
            HostEvent::Report { report, reply } => {
                // If the stream has ended, the host's next report gets the same receipt.
                let _ = reply.send(receiver.apply(&host, report, store));
            }
            HostEvent::Departed(Departure::Failed) => store_access::mark_host_gone(store, host),
            HostEvent::Departed(Departure::Stopped) => {
                store_access::apply_host_report(store, empty_report(host));
            }
            HostEvent::Forgotten => {
                inboxes.remove(&host);
            }
        }
    }
}

/// Makes the report of a host that no longer watches any segment or executor.
fn empty_report(host: Arc<str>) -> HostReport {
    HostReport {
        host,
        segments: Some(Vec::new()),
        running: Some(Vec::new()),
        executors: Some(Vec::new()),
        ..HostReport::default()
    }
}
