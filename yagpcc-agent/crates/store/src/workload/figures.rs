//! Makes a server's figures of what has been copied out of the store.
//!
//! An age is taken at its source's last reading, and never from the clock, so it cannot grow while the source is silent.

use std::{collections::BTreeMap, time::Duration};

use yagpcc_model::{
    Activity, ActivitySnapshot, Culprit, IO_WAIT_TYPE, Largest, Login, Metric, ON_CPU, QueueLoad, Statement,
    Timestamp, UNKNOWN_LABEL, Workload,
};

use super::find::{BusySession, Doing, FoundServer};
use crate::shared::SharedStore;

/// The types of wait that are there even with no session, so that a rule can compare them.
const USUAL_WAITS: [&str; 7] = [ON_CPU, "Client", IO_WAIT_TYPE, "IPC", "LWLock", "Lock", "Timeout"];

/// One session's value of a figure.
struct Candidate<'a> {
    session: &'a BusySession,
    value: f64,
    age: Duration,
}

impl<'a> Candidate<'a> {
    const fn by_age(session: &'a BusySession, age: Duration) -> Self {
        Self { session, value: age.as_secs_f64(), age }
    }
}

impl SharedStore {
    /// Returns what the clients of each server are doing. A Greenplum segment has no clients of its own.
    pub fn workloads(&self, now: Timestamp) -> Vec<Workload> {
        let found = self.read().find_workloads(now);
        found.into_iter().map(workload).collect()
    }
}

fn workload(server: FoundServer) -> Workload {
    let poll = server.poll.as_deref();
    let sees_all_rows = poll.is_some_and(|poll| !poll.rows.iter().any(|row| is_silent(row)));
    let sees_all_statements = server.has_statements && (server.is_probed || sees_all_rows);
    let sees_all_waits = server.has_locks && sees_all_rows;
    Workload {
        longest_statement: longest_statement(&server, sees_all_statements),
        oldest_transaction: oldest_transaction(&server, sees_all_rows),
        longest_lock_wait: longest_lock_wait(&server, sees_all_waits && server.has_all_hosts),
        largest_spill: largest_spill(&server, sees_all_statements && server.has_all_hosts),
        active_sessions: poll.map(|poll| active_sessions(&server, poll, sees_all_rows)).unwrap_or_default(),
        resource_manager: poll.map(|poll| poll.roles.manager).unwrap_or_default(),
        queues: poll.map(|poll| queues(&server, poll, sees_all_waits)).unwrap_or_default(),
        server: server.name,
        segment_cpu: server.segment_cpu,
    }
}

/// Whether a client's row does not tell its state, since the role may not see it or `track_activities` is off.
fn is_silent(row: &Activity) -> bool {
    let is_hidden = row.state.is_empty() && row.login.started.is_none();
    (is_hidden || row.state == "disabled") && row.login.backend_type == Login::CLIENT && !row.own
}

/// Picks the largest. With none the value is 0, but only if `is_whole` says that none can have gone unseen.
fn largest<'a>(candidates: impl Iterator<Item = Candidate<'a>>, is_whole: bool) -> Largest {
    // The key settles a tie, so that the culprit does not change from one scrape to the next.
    let first = candidates.filter(|candidate| candidate.value > 0.0).max_by(|a, b| {
        a.value.total_cmp(&b.value).then(b.session.culprit.session.cmp(&a.session.culprit.session))
    });
    let Some(Candidate { session, value, age }) = first else {
        return Largest { value: is_whole.then_some(0.0), culprit: None };
    };
    let blocker = session.wait.as_ref().and_then(|wait| wait.blocker);
    Largest { value: Some(value), culprit: Some(Culprit { age, blocker, ..session.culprit.clone() }) }
}

fn running(server: &FoundServer) -> impl Iterator<Item = (&BusySession, &Statement)> {
    let followed = server.sessions.iter().filter(|_| server.has_statements);
    followed.filter_map(|session| Some((session, session.running.as_deref()?)))
}

fn age_of(statement: &Statement) -> Duration {
    statement.observed.since(statement.submitted)
}

fn longest_statement(server: &FoundServer, is_whole: bool) -> Largest {
    largest(
        running(server).map(|(session, statement)| Candidate::by_age(session, age_of(statement))),
        is_whole,
    )
}

fn largest_spill(server: &FoundServer, is_whole: bool) -> Largest {
    let is_measured = |statement: &Statement| !statement.quality.missing.contains(Metric::SpillBytes);
    let is_whole = is_whole && running(server).all(|(_, statement)| is_measured(statement));
    let candidates = running(server).map(|(session, statement)| Candidate {
        session,
        value: statement.total()[Metric::SpillBytes] as f64,
        age: age_of(statement),
    });
    largest(candidates, is_whole)
}

fn oldest_transaction(server: &FoundServer, is_whole: bool) -> Largest {
    let candidates = server.sessions.iter().filter_map(|session| {
        let age = server.poll.as_ref()?.taken.since(session.transaction_start?);
        Some(Candidate::by_age(session, age))
    });
    largest(candidates, is_whole)
}

fn longest_lock_wait(server: &FoundServer, is_whole: bool) -> Largest {
    let candidates = server.sessions.iter().filter_map(|session| {
        let wait = session.wait.as_ref().filter(|wait| wait.queue.is_none())?;
        Some(Candidate::by_age(session, wait.length))
    });
    largest(candidates, is_whole)
}

fn active_sessions(server: &FoundServer, poll: &ActivitySnapshot, is_whole: bool) -> BTreeMap<String, u32> {
    // Some background process always waits, so this fails only on Greenplum 6, which has no wait events.
    let has_wait_events = poll.rows.iter().any(|row| !row.wait_event_type.is_empty());
    let mut counts = BTreeMap::new();
    if is_whole {
        let usual = if has_wait_events { &USUAL_WAITS[..] } else { &["Lock", UNKNOWN_LABEL] };
        counts.extend(usual.iter().map(|&wait| (wait, 0)));
    }
    for session in &server.sessions {
        let wait = match &session.doing {
            Doing::NoStatement => continue,
            Doing::Waiting(wait) => wait,
            Doing::AsPolled(row) if !row.wait_event_type.is_empty() => &*row.wait_event_type,
            Doing::AsPolled(_) if has_wait_events => ON_CPU,
            Doing::AsPolled(row) if row.waiting_reason == "replication" => "Replication",
            Doing::AsPolled(_) => UNKNOWN_LABEL,
        };
        *counts.entry(wait).or_default() += 1;
    }
    counts.into_iter().map(|(wait, count)| (wait.to_owned(), count)).collect()
}

fn queues(server: &FoundServer, poll: &ActivitySnapshot, is_whole: bool) -> BTreeMap<String, QueueLoad> {
    let mut queues = BTreeMap::new();
    if is_whole {
        let names = poll.roles.resources.values().map(|name| String::from_utf8_lossy(name).into_owned());
        queues.extend(names.map(|name| (name, QueueLoad::default())));
    }
    for wait in server.sessions.iter().filter_map(|session| session.wait.as_ref()) {
        let Some(name) = &wait.queue else { continue };
        let queue = queues.entry(name.clone()).or_default();
        queue.sessions += 1;
        queue.longest_wait = queue.longest_wait.max(wait.length);
    }
    queues
}
