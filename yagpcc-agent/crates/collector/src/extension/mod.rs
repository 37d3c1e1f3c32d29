//! Events from `yagp_hooks_collector` and `gp_stats_collector`, the extensions that upstream's agent depends on.
//!
//! At the `extension` level they are the only source. At any other they only annotate the statements
//! that it reports, so nothing is counted twice.

mod event;
mod frames;
mod inbox;
mod replay;
mod sessions;
mod slices;
mod socket;

use std::sync::Arc;

use event::Event;
use foldhash::HashSet;
pub use inbox::{Inbox, OfferError};
pub use replay::replay;
use sessions::Sessions;
use slices::Slices;
pub use socket::listen;
use yagpcc_model::{ActivitySnapshot, Annotation, Report, SegmentKey, ServerInfo, SessionKey, Timestamp};
use yagpcc_tracker::output::Output;

/// Of sessions, of running statements and of running slices. Events that would open more are dropped.
const MAX_OPEN: usize = 50_000;
/// Between one and two times this many records are remembered after their last messages.
const REMEMBERED: usize = 50_000;

/// Session, count and, unless it is the backend's own, segment and slice.
type Record = (i32, i32, Option<(i32, i32)>);

pub struct Extension {
    pub inbox: Arc<Inbox>,
    sessions: Sessions,
    slices: Slices,
    /// With the time of each one's first message, since a session's counts can start over.
    ended: [HashSet<(Record, Timestamp)>; 2],
    /// The newest that a coordinator's message has had.
    tmid: Option<i32>,
}

impl Extension {
    pub fn new(inbox: Arc<Inbox>) -> Self {
        Self {
            inbox,
            sessions: Sessions::default(),
            slices: Slices::default(),
            ended: Default::default(),
            tmid: None,
        }
    }

    /// The pid of the event's coordinator, or 0, and its epoch. A segment's own `tmid` may be any other time.
    fn origin(&mut self, event: &Event, servers: &[ServerInfo]) -> (i32, Option<i32>) {
        if event.is_from_backend() && event.tmid != 0 {
            self.tmid = self.tmid.max(Some(event.tmid));
        }
        let candidates = servers.iter().filter(|it| it.takes_clients());
        match candidates.max_by_key(|it| (it.epoch == Some(event.tmid), it.is_coordinator())) {
            // After a crash recovery, messages are the first to have the new one.
            Some(server) if server.is_coordinator() && event.is_from_backend() => {
                (server.pid, server.epoch.max(Some(event.tmid)))
            }
            Some(server) if server.is_coordinator() => (server.pid, server.epoch.max(self.tmid)),
            Some(server) => (server.pid, server.epoch.or(self.tmid)),
            None if servers.is_empty() => (0, self.tmid.or(Some(event.tmid))),
            None => (0, None),
        }
    }

    /// As the only source.
    pub fn follow(&mut self, event: Event, servers: &[ServerInfo], out: &mut Output) {
        let (postmaster, epoch) = self.origin(&event, servers);
        let (key, is_backend) =
            (SessionKey { id: event.session, epoch: epoch.unwrap_or(event.tmid) }, event.is_from_backend());
        let record = (
            (event.session, event.ccnt, (!is_backend).then_some((event.segment.index, event.slice))),
            event.submitted,
        );
        let is_open =
            if is_backend { self.sessions.knows(key, event.ccnt) } else { self.slices.knows(&event) };
        if !is_open {
            // Such an end is all that is sent of a query that the extension has not reported.
            let is_stray = event.status.is_none() || (is_backend && event.is_last() && event.info.is_none());
            if is_stray || self.ended.iter().any(|ended| ended.contains(&record)) {
                return;
            }
            if self.sessions.len().max(self.sessions.running).max(self.slices.len()) >= MAX_OPEN {
                return self.inbox.count_dropped();
            }
        }
        if event.is_last() {
            if self.ended[0].len() == REMEMBERED {
                self.ended.swap(0, 1);
                self.ended[0].clear();
            }
            self.ended[0].insert(record);
        }
        if !is_backend {
            self.slices.take(event, epoch, out);
        } else if !self.sessions.take(key, postmaster, event, out) {
            self.inbox.count_dropped();
        }
    }

    /// Beside another source.
    pub fn annotate(&mut self, event: &Event, servers: &[ServerInfo], out: &mut Output) {
        if let (true, (_, Some(epoch))) = (event.is_from_backend(), self.origin(event, servers)) {
            let text = event.info.as_ref().map(|it| &it.query_text).filter(|text| !text.is_empty());
            let shape = text.map_or(0, |text| out.analyzer.analyze(text, false).shape.id);
            let annotation = Annotation { shape, ..event.annotation(&out.analyzer) };
            out.send(Report::Annotation(
                SessionKey { id: event.session, epoch }.query(event.ccnt),
                Box::new(annotation),
            ));
        }
    }

    pub fn take_snapshot(&mut self, snapshot: &ActivitySnapshot, out: &mut Output) {
        self.sessions.take_snapshot(snapshot, out);
    }

    pub fn review(&mut self, servers: &[ServerInfo], out: &mut Output) {
        self.slices.review(|segment: SegmentKey| servers.iter().any(|it| it.segment == Some(segment)), out);
        self.sessions.review(|pid| servers.iter().any(|it| it.pid == pid), Timestamp::now(), out);
    }

    pub fn close(&mut self, out: &mut Output) {
        self.slices.close(out);
        self.sessions.close(out);
    }
}
