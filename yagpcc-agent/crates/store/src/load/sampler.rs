//! Makes a moment of the active sessions.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;
use yagpcc_model::{
    Activity, ExecutorId, IO_WAIT_TYPE, Login, Moment, ON_CPU, Owner, QueryKey, SegmentWork, SessionKey,
    SessionSample, Statement, Timestamp, UNKNOWN_LABEL, WAITING_FOR_CPU,
    sql::{Analyzer, SqlText, TextEnding},
    wait_type,
};

use super::{
    find::{ActiveSession, Found},
    shares::{Readings, Shares, TimeCounters},
};
use crate::shared::SharedStore;

/// The wait of a Greenplum process for its statement's other processes, as Greenplum 7 names it.
const INTERCONNECT_WAIT: &str = "IPC:Interconnect";
const OTHER_WAIT: &str = "Other";
/// A statement's own counters say more than its session's once they cover this long.
const MIN_STATEMENT_NANOS: u64 = 100_000_000;
/// A text this near to `track_activity_query_size` may have been cut before a whole character.
const MAX_CHARACTER_BYTES: usize = 4;
/// The names of waits are shared between samples, until there are this many.
const MAX_WAIT_NAMES: usize = 1000;

/// How many of a session's processes were in one wait on one host.
struct Part {
    host: Arc<str>,
    wait: Arc<str>,
    processes: f64,
}

/// What one session's processes were doing.
#[derive(Default)]
struct Parts {
    all: SmallVec<[Part; 2]>,
    /// The bytes a second that it read and wrote on each host.
    disk_rates: SmallVec<[(Arc<str>, f64); 1]>,
}

#[derive(Default)]
struct WaitNames(HashSet<Arc<str>>);

impl WaitNames {
    fn get(&mut self, name: &str) -> Arc<str> {
        if let Some(known) = self.0.get(name) {
            return Arc::clone(known);
        }
        if self.0.len() >= MAX_WAIT_NAMES {
            self.0.clear();
        }
        let name = Arc::<str>::from(name);
        self.0.insert(Arc::clone(&name));
        name
    }
}

impl Parts {
    fn add(&mut self, host: &Arc<str>, wait: Arc<str>, processes: f64) {
        match self.all.iter_mut().find(|part| part.wait == wait && part.host == *host) {
            Some(part) => part.processes += processes,
            None if processes > 0.0 => self.all.push(Part { host: Arc::clone(host), wait, processes }),
            None => {}
        }
    }

    fn add_disk_rate(&mut self, host: &Arc<str>, rate: f64) {
        match self.disk_rates.iter_mut().find(|(known, _)| known == host) {
            Some((_, sum)) => *sum += rate,
            None => self.disk_rates.push((Arc::clone(host), rate)),
        }
    }
}

/// Takes samples of the store's sessions, and remembers what it needs from one to the next.
pub struct LoadSampler {
    store: SharedStore,
    own_host: Arc<str>,
    analyzer: Analyzer,
    names: WaitNames,
    sessions: Readings<SessionKey>,
    statements: Readings<QueryKey>,
    /// By session, command count, and the first of the executors that report together.
    executors: Readings<(SessionKey, i32, ExecutorId)>,
    /// The sessions that have been seen to set a role, each with when it was last active.
    role_setters: HashMap<SessionKey, Timestamp>,
}

impl LoadSampler {
    /// `analyzer` makes the shapes of the statements that only a poll has seen.
    pub fn new(store: SharedStore, own_host: &str, analyzer: Analyzer) -> Self {
        Self {
            store,
            own_host: own_host.into(),
            analyzer,
            names: WaitNames::default(),
            sessions: Readings::default(),
            statements: Readings::default(),
            executors: Readings::default(),
            role_setters: HashMap::default(),
        }
    }

    /// Returns `None` if no server that takes clients is running.
    pub fn sample(&mut self, now: Timestamp, millis: u32) -> Option<Moment> {
        let found = self.store.read().find_active(&self.own_host, now)?;
        let mut samples = Vec::with_capacity(found.sessions.len());
        for session in &found.sessions {
            let parts = self.parts_of(session, &found);
            self.add_samples(session, parts, now, millis, &mut samples);
        }
        self.sessions.end_sample();
        self.statements.end_sample();
        self.executors.end_sample();
        self.role_setters.retain(|_, active| now.minute() - active.minute() < 60);
        Some(Moment { taken: now, millis, is_partial: found.is_partial, samples, outsiders: Vec::new() })
    }

    fn parts_of(&mut self, session: &ActiveSession, found: &Found) -> Parts {
        let mut parts = Parts::default();
        let statement = session.statement.as_deref();
        if let Some(statement) = statement {
            self.add_segments(session, statement, found, &mut parts);
        }
        let on_segments: f64 = parts.all.iter().map(|part| part.processes).sum();

        let mut shares = self.sessions.shares(session.key, session.totals);
        if let Some(statement) = statement
            .filter(|statement| statement.observed.nanos_since(statement.submitted) >= MIN_STATEMENT_NANOS)
        {
            shares = self.statements.shares(statement.key, TimeCounters::of(&statement.metrics));
        }
        let mut own = Parts::default();
        self.add_backend(session, shares, &mut own);
        // The backend's wait for its segments counts only as far as they are not at work themselves.
        for Part { host, wait, processes } in own.all {
            let is_for_segments = wait_type(&wait) == wait_type(INTERCONNECT_WAIT);
            parts.add(&host, wait, if is_for_segments { processes - on_segments } else { processes });
        }
        let host = Arc::clone(&self.own_host);
        for worker in &session.workers {
            self.add_polled(worker, None, shares, &mut parts);
        }
        parts.add_disk_rate(&host, shares.disk_bytes_per_second * (1 + session.workers.len()) as f64);
        parts
    }

    /// Adds the client's backend.
    fn add_backend(&mut self, session: &ActiveSession, shares: Shares, parts: &mut Parts) {
        let lock = session.lock.as_deref();
        match session.row.as_deref() {
            Some(row) if session.has_wait_events || !row.waiting_reason.is_empty() => {
                self.add_polled(row, lock, shares, parts);
            }
            _ => {
                let host = Arc::clone(&self.own_host);
                self.add_by_shares(&host, shares, 1.0, None, parts);
                parts.add(&host, self.names.get(INTERCONNECT_WAIT), shares.interconnect);
            }
        }
    }

    /// Adds a process by the wait in its row. One in no wait is on a CPU or waits for one, as `shares` have it.
    fn add_polled(&mut self, row: &Activity, lock: Option<&str>, shares: Shares, parts: &mut Parts) {
        let name = match (&*row.waiting_reason, &*row.wait_event_type, lock) {
            ("lock" | "resqueue" | "resgroup", _, Some(lock)) => self.names.get(lock),
            ("", "", _) => {
                parts.add(&self.own_host, self.names.get(ON_CPU), 1.0 - shares.runnable_wait);
                parts.add(&self.own_host, self.names.get(WAITING_FOR_CPU), shares.runnable_wait);
                return;
            }
            // Greenplum 6 has only these reasons.
            ("lock", "", _) => self.names.get("Lock"),
            ("resgroup", "", _) => self.names.get("ResourceGroup"),
            ("replication", "", _) => self.names.get("Replication"),
            (_, "", _) => self.names.get(OTHER_WAIT),
            (_, wait_type, _) => self.names.get(&format!("{wait_type}:{}", row.wait_event)),
        };
        parts.add(&self.own_host, name, 1.0);
    }

    /// Adds processes by the shares of their time, all but that in which they waited for each other.
    fn add_by_shares(
        &mut self,
        host: &Arc<str>,
        shares: Shares,
        processes: f64,
        lock: Option<&str>,
        parts: &mut Parts,
    ) {
        /// The counters of the time and of its parts are read a moment apart, which leaves this much unexplained.
        const NOISE: f64 = 0.05;
        let named = [
            (ON_CPU, shares.cpu),
            (WAITING_FOR_CPU, shares.cpu_wait),
            (IO_WAIT_TYPE, shares.disk),
            (lock.unwrap_or("Lock"), shares.lock),
            ("Client", shares.client),
            (OTHER_WAIT, if shares.other > NOISE { shares.other } else { 0.0 }),
        ];
        for (wait, share) in named.into_iter().filter(|&(_, share)| share > 0.0) {
            parts.add(host, self.names.get(wait), share * processes);
        }
    }

    fn add_segments(
        &mut self,
        session: &ActiveSession,
        statement: &Statement,
        found: &Found,
        parts: &mut Parts,
    ) {
        for (ccnt, slices) in statement.segment_work().into_iter().flat_map(SegmentWork::running) {
            let mut entries = slices.packed_stats();
            let Some(first) = entries.next().map(|first| first.executor) else { continue };
            let processes = (1 + entries.count()) as f64;
            let host = Arc::clone(found.agents.get(&first.segment).unwrap_or(&self.own_host));
            let shares = self.executors.shares((session.key, ccnt, first), TimeCounters::of(&slices.total));
            let lock = session.lock.as_deref().filter(|_| slices.waits_for_lock);
            self.add_by_shares(&host, shares, processes, lock, parts);
            parts.add_disk_rate(&host, shares.disk_bytes_per_second * processes);
        }
    }

    /// The text and the owner of a statement that only a poll has seen.
    fn describe_polled(&mut self, session: &ActiveSession, row: &Activity) -> (SqlText, Arc<Owner>) {
        let text = row.active_text.as_deref().unwrap_or_default();
        let ending = TextEnding::from_cut(text.len() + MAX_CHARACTER_BYTES >= session.text_limit);
        let login = &row.login;
        let owner = Owner {
            // A poll does not show the role in effect.
            role: if self.role_setters.contains_key(&session.key) {
                UNKNOWN_LABEL.into()
            } else {
                String::new()
            },
            application: login.application.clone(),
            client_address: login.client_address.clone(),
            ..Owner::clone(row.charged_to.as_ref().unwrap_or(&login.owner))
        };
        (self.analyzer.analyze_bytes(text, row.encoding, ending), Arc::new(owner))
    }

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the casts saturate")]
    fn add_samples(
        &mut self,
        session: &ActiveSession,
        mut parts: Parts,
        now: Timestamp,
        millis: u32,
        samples: &mut Vec<SessionSample>,
    ) {
        if session.had_role || self.role_setters.contains_key(&session.key) {
            self.role_setters.insert(session.key, now);
        }
        let (key, started, shape, tags, mut owner) = match (&session.statement, &session.row) {
            (Some(statement), _) => {
                let SqlText { shape, tags, .. } = &statement.sql;
                (
                    statement.key,
                    Some(statement.submitted),
                    Arc::clone(shape),
                    tags.clone(),
                    Arc::clone(&statement.owner),
                )
            }
            (None, Some(row)) => {
                let (sql, owner) = self.describe_polled(session, row);
                (session.key.query(0), row.query_start, sql.shape, sql.tags, owner)
            }
            (None, None) => return,
        };
        if let Some(row) = &session.row
            && row.login.backend_type != Login::CLIENT
            && owner.application.is_empty()
        {
            Arc::make_mut(&mut owner).application.clone_from(&row.login.backend_type);
        }
        for part in parts.all {
            let part_millis = (part.processes * f64::from(millis)).round() as u32;
            if part_millis == 0 {
                continue;
            }
            // A host's bytes go with its first part.
            let rate = parts
                .disk_rates
                .iter_mut()
                .find(|(host, _)| *host == part.host)
                .map(|(_, rate)| std::mem::take(rate));
            samples.push(SessionSample {
                key,
                started,
                shape: Arc::clone(&shape),
                tags: tags.clone(),
                owner: Arc::clone(&owner),
                blocker: session.blocker.clone().filter(|_| wait_type(&part.wait) == "Lock"),
                host: part.host,
                wait: part.wait,
                millis: part_millis,
                disk_bytes: (rate.unwrap_or(0.0) * f64::from(millis) / 1000.0) as u64,
            });
        }
    }
}
