//! The extension source: which session or slice each message belongs to.

use std::{sync::Arc, time::Duration};

use foldhash::HashSet;
use yagpcc_collector::{PushSource, RequestedLevel, Source, SourceContext, Waker};
use yagpcc_model::{
    ActivitySnapshot, Annotation, Report, ServerInfo, SessionKey, Timestamp, sql::TextEnding,
};
use yagpcc_tracker::Reporter;

use super::{
    inbox::{Delivery, Inbox},
    message::ExtensionMessage,
    sessions::{ExtensionSessions, TooDeep},
    slices::ExtensionSlices,
};

/// The most sessions, running statements or running slices. Messages that would open more are dropped.
const MAX_OPEN: usize = 50_000;
/// Between one and two times this many executions are remembered after their last messages.
const REMEMBERED: usize = 50_000;
/// While messages keep coming, the inbox is emptied this often, and its senders do not wake the collector.
const RECEIVE_EVERY: Duration = Duration::from_millis(10);

/// Names one process's part in one statement.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ExecutionId {
    session: i32,
    ccnt: i32,
    /// The segment's index and the slice, or `None` for the backend's own part.
    slice: Option<(i32, i32)>,
    /// The time of its first message, since a session's counts can start over.
    submitted: Timestamp,
}

impl ExecutionId {
    const fn of(message: &ExtensionMessage) -> Self {
        let slice =
            if message.is_from_backend() { None } else { Some((message.segment.index, message.slice)) };
        Self { session: message.session, ccnt: message.ccnt, slice, submitted: message.submitted }
    }
}

/// The executions that have ended lately, so that a late message does not open one again.
#[derive(Default)]
struct RecentlyEnded {
    newer: HashSet<ExecutionId>,
    older: HashSet<ExecutionId>,
}

impl RecentlyEnded {
    fn contains(&self, id: &ExecutionId) -> bool {
        self.newer.contains(id) || self.older.contains(id)
    }

    fn insert(&mut self, id: ExecutionId) {
        if self.newer.len() == REMEMBERED {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(id);
    }
}

/// The coordinator that a message's session belongs to.
struct MessageOrigin {
    /// The pid of its postmaster, or 0 if no server here can be it.
    postmaster: i32,
    epoch: Option<i32>,
}

/// Makes statements, or annotations to another source's, out of the extension's messages.
pub struct ExtensionSource {
    inbox: Arc<Inbox>,
    /// What has been fetched from the inbox, and not yet acknowledged.
    received: Delivery,
    sessions: ExtensionSessions,
    slices: ExtensionSlices,
    ended: RecentlyEnded,
    /// The newest `tmid` that a coordinator's message has had.
    newest_tmid: Option<i32>,
}

impl ExtensionSource {
    pub fn new(inbox: Arc<Inbox>) -> Self {
        Self {
            inbox,
            received: Delivery::default(),
            sessions: ExtensionSessions::default(),
            slices: ExtensionSlices::default(),
            ended: RecentlyEnded::default(),
            newest_tmid: None,
        }
    }

    /// Works out the message's coordinator. A segment's own `tmid` does not tell: it may be any other time.
    fn origin_of(&mut self, message: &ExtensionMessage, servers: &[ServerInfo]) -> MessageOrigin {
        if message.is_from_backend() && message.tmid != 0 {
            self.newest_tmid = self.newest_tmid.max(Some(message.tmid));
        }
        let candidates = servers.iter().filter(|server| server.takes_clients());
        let server =
            candidates.max_by_key(|server| (server.epoch == Some(message.tmid), server.is_coordinator()));
        let epoch = match server {
            // After a crash recovery, messages are the first to have the new epoch.
            Some(server) if server.is_coordinator() && message.is_from_backend() => {
                server.epoch.max(Some(message.tmid))
            }
            Some(server) if server.is_coordinator() => server.epoch.max(self.newest_tmid),
            Some(server) => server.epoch.or(self.newest_tmid),
            None if servers.is_empty() => self.newest_tmid.or(Some(message.tmid)),
            None => None,
        };
        MessageOrigin { postmaster: server.map_or(0, |server| server.pid), epoch }
    }

    /// Applies a message as the only source.
    fn follow(&mut self, message: ExtensionMessage, servers: &[ServerInfo], out: &mut Reporter) {
        let origin = self.origin_of(&message, servers);
        let key = SessionKey { id: message.session, epoch: origin.epoch.unwrap_or(message.tmid) };
        let id = ExecutionId::of(&message);
        let is_backend = message.is_from_backend();
        let is_open =
            if is_backend { self.sessions.is_open(key, message.ccnt) } else { self.slices.is_open(&message) };
        if !is_open {
            // An end with no text is all that is sent of a query that the extension has not reported.
            let is_stray =
                message.status.is_none() || (is_backend && message.is_last() && message.info.is_none());
            if is_stray || self.ended.contains(&id) {
                return;
            }
            if self.sessions.len().max(self.sessions.running()).max(self.slices.len()) >= MAX_OPEN {
                self.inbox.count_dropped();
                return;
            }
        }
        if message.is_last() {
            self.ended.insert(id);
        }
        if !is_backend {
            self.slices.on_message(message, origin.epoch, out);
        } else if let Err(TooDeep) = self.sessions.on_message(key, origin.postmaster, message, out) {
            self.inbox.count_dropped();
        }
    }

    /// Applies a message beside another source.
    fn annotate(&mut self, message: &ExtensionMessage, servers: &[ServerInfo], out: &mut Reporter) {
        if !message.is_from_backend() {
            return;
        }
        let Some(epoch) = self.origin_of(message, servers).epoch else { return };
        let text = message.info.as_ref().map(|info| &info.query_text).filter(|text| !text.is_empty());
        let shape = text.map_or(0, |text| out.analyzer.analyze(text, TextEnding::Whole).shape.id);
        let annotation = Annotation { shape, ..message.annotation(&out.analyzer) };
        let key = SessionKey { id: message.session, epoch }.query(message.ccnt);
        out.send(Report::Annotation(key, Box::new(annotation)));
    }
}

impl Source for ExtensionSource {
    fn tick(&mut self, context: &mut SourceContext) {
        for message in std::mem::take(&mut self.received.messages) {
            if context.level == RequestedLevel::Extension {
                self.follow(message, context.servers, context.out);
            } else {
                self.annotate(&message, context.servers, context.out);
            }
        }
    }

    fn housekeeping(&mut self, context: &mut SourceContext) {
        self.slices.end_lost(context.servers, context.out);
        self.sessions.housekeeping(context.servers, Timestamp::now(), context.out);
    }

    fn on_activity(&mut self, snapshot: &ActivitySnapshot, context: &mut SourceContext) {
        if context.level == RequestedLevel::Extension {
            self.sessions.on_snapshot(snapshot, context.out);
        }
    }

    fn close(&mut self, out: &mut Reporter) {
        self.slices.close(out);
        self.sessions.close(out);
    }
}

impl PushSource for ExtensionSource {
    fn set_waker(&mut self, waker: Waker) {
        self.inbox.set_waker(waker);
    }

    fn receive(&mut self) -> bool {
        self.received = self.inbox.drain();
        !self.received.messages.is_empty()
    }

    fn acknowledge(&mut self) {
        self.received.receipts.clear();
    }

    fn receive_within(&self) -> Option<Duration> {
        if self.inbox.is_polled() { Some(RECEIVE_EVERY) } else { None }
    }
}
