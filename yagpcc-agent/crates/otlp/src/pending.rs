//! Finished statements on their way to becoming spans. A span cannot be corrected, so each statement waits
//! for its segments' work first.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use yagpcc_model::{
    FinishedQuery, HostProgress, QueryKey, QuerySerial, Retention, SegmentWork, SessionKey, Statement,
    StoreSubscriber, Timestamp,
};
use yagpcc_store::Store;

use crate::ancestors::{Ancestors, Lineage};

/// The memory that waiting statements may take. Past it, new ones are dropped.
pub const MAX_WAITING_BYTES: usize = 32 << 20;
/// A nested statement waits this long, by when its top-level one has ended or been reported as running.
const NESTED_WAIT: Duration = Duration::from_secs(1);
/// Every host must have reported this far past the end of a statement on Greenplum. The store holds back work that
/// began after that end for 3 s, in case it is the next command's.
const SEGMENTS_MARGIN: Duration = Duration::from_secs(5);
/// No statement waits longer than this for a silent host, or for the segments that work on for its cursor.
const MAX_WAIT: Duration = Duration::from_mins(1);

/// Which of the waiting statements to take.
#[derive(Clone, Copy)]
pub enum Due {
    /// The statements that have waited long enough by this time.
    By(Instant),
    Everything,
}

/// A statement with all that its span needs of the store.
pub struct DueStatement {
    pub statement: Arc<Statement>,
    pub lineage: Lineage,
    /// The hosts whose work its figures lack.
    pub missing_hosts: Vec<String>,
    /// The port of the server that ran the statement, if that is known.
    pub port: Option<u16>,
}

struct Waiting {
    /// It is `None` only while the store revises the statement.
    statement: Option<Arc<Statement>>,
    since: Instant,
    bytes: usize,
}

impl Waiting {
    /// `settled` is the time up to which every host has reported.
    fn is_due(&self, due: Due, settled: Timestamp) -> bool {
        let (Due::By(now), Some(statement)) = (due, &self.statement) else { return true };
        let waited = now.saturating_duration_since(self.since);
        let is_placed = statement.depth == 0 || waited >= NESTED_WAIT;
        let is_whole =
            |work: &SegmentWork| !work.is_running() && settled.since(statement.observed) >= SEGMENTS_MARGIN;
        waited >= MAX_WAIT || (is_placed && statement.segment_work().is_none_or(is_whole))
    }
}

#[derive(Default)]
pub struct PendingStatements {
    waiting: HashMap<QueryKey, Waiting>,
    bytes: usize,
    ancestors: Ancestors,
    dropped: u64,
}

impl PendingStatements {
    /// Has a statement wait, in place of any earlier copy of it. It is dropped if there is no room.
    fn hold(&mut self, statement: &Arc<Statement>) {
        let earlier = self.waiting.remove(&statement.key);
        self.bytes -= earlier.as_ref().map_or(0, |earlier| earlier.bytes);
        let bytes = size_of::<Statement>() + statement.text_bytes() + statement.slice_bytes();
        if self.bytes + bytes > MAX_WAITING_BYTES {
            self.dropped += 1;
            return;
        }
        self.bytes += bytes;
        self.ancestors.watch_parent(statement);
        let since = earlier.map_or_else(Instant::now, |earlier| earlier.since);
        self.waiting.insert(statement.key, Waiting { statement: Some(Arc::clone(statement)), since, bytes });
    }

    /// Takes the statements that are due. While `store` is borrowed, it is not in the middle of a revision.
    pub fn take_due(&mut self, due: Due, store: &Store, hostname: &str) -> Vec<DueStatement> {
        let now = Timestamp::now();
        let settled = store.coverage().settled(now);
        let mut taken = Vec::new();
        for (key, waiting) in self.waiting.extract_if(|_, waiting| waiting.is_due(due, settled)) {
            self.bytes -= waiting.bytes;
            let Some(statement) = waiting.statement else {
                self.dropped += 1;
                continue;
            };
            let running = store.session(key.session).and_then(|session| session.stack.first());
            taken.push(DueStatement {
                lineage: self.ancestors.lineage(&statement, running.map(Arc::as_ref)),
                missing_hosts: store.coverage_of(statement.work_span(), hostname, now).missing,
                port: port_of(key.session, store),
                statement,
            });
        }
        self.ancestors
            .keep_those_of(self.waiting.values().filter_map(|waiting| waiting.statement.as_deref()));
        taken
    }

    /// Returns how many statements have been dropped since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        std::mem::take(&mut self.dropped)
    }

    #[cfg(test)]
    pub fn holds_nothing(&self) -> bool {
        self.waiting.is_empty() && self.bytes == 0 && self.ancestors.is_empty()
    }
}

/// The port of a session's server, even after the session has ended. Two servers can have the same epoch.
fn port_of(session: SessionKey, store: &Store) -> Option<u16> {
    if let Some(server) = store.session(session).and_then(|session| store.server_of(session)) {
        return Some(server.info.port);
    }
    let servers = store.servers().iter().map(|server| &server.info);
    let mut candidates = servers.filter(|info| info.takes_clients() && info.epoch == Some(session.epoch));
    match (candidates.next(), candidates.next()) {
        (Some(only), None) => Some(only.port),
        _ => None,
    }
}

/// Puts the statements that the store keeps one by one among the pending ones.
pub struct SpanSubscriber(pub Arc<Mutex<PendingStatements>>);

impl StoreSubscriber for SpanSubscriber {
    fn on_finished(&mut self, query: FinishedQuery, _: QuerySerial) {
        let mut pending = self.0.lock();
        pending.ancestors.on_finished(query);
        if query.retention == Retention::Precise {
            pending.hold(query.statement);
        }
    }

    fn before_revision(&mut self, key: QueryKey, _: Retention) {
        if let Some(waiting) = self.0.lock().waiting.get_mut(&key) {
            waiting.statement = None;
        }
    }

    fn on_revised(&mut self, query: FinishedQuery) {
        let mut pending = self.0.lock();
        if pending.waiting.contains_key(&query.statement.key) {
            pending.hold(query.statement);
        }
    }
}
