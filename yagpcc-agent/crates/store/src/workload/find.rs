//! Copies out of the store what the figures of the workload need. It clones only pointers and numbers for a session.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use yagpcc_model::{
    Activity, ActivitySnapshot, Culprit, Login, SegmentCpu, SegmentKey, ServerName, StackEnd, Statement,
    Timestamp,
};

use crate::{servers::KnownServer, sessions::LiveSession, store::Store};

/// A source that has been silent for this long gives no figures. It is several times the longest pause between
/// two polls, since each gap in a series restarts the alerts on it.
const MAX_SOURCE_AGE: Duration = Duration::from_secs(30);

/// A client's session that is in a statement, in a transaction or in a wait.
pub struct BusySession {
    /// It has no age yet.
    pub culprit: Culprit,
    /// Its top-level statement, if that is running.
    pub running: Option<Arc<Statement>>,
    pub transaction_start: Option<Timestamp>,
    pub wait: Option<Wait>,
    pub doing: Doing,
}

/// A wait that a poll of locks has found, with its length at that poll.
pub struct Wait {
    pub length: Duration,
    /// The name of the resource queue or group, unless the wait is for a lock.
    pub queue: Option<String>,
    pub blocker: Option<i32>,
}

/// What a session was doing at the last poll.
pub enum Doing {
    NoStatement,
    /// It was in a statement and in a wait of this type. On Greenplum the store knows of more than the row does.
    Waiting(&'static str),
    /// It was in a statement, and its row has any wait.
    AsPolled(Arc<Activity>),
}

/// What is known of one server that takes clients.
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct FoundServer {
    pub name: ServerName,
    /// The last poll, unless it is stale.
    pub poll: Option<Arc<ActivitySnapshot>>,
    /// Whether eBPF follows its statements, which then need no poll.
    pub is_probed: bool,
    /// Whether the running statements are being followed.
    pub has_statements: bool,
    /// Whether every wait that the poll has shown has been looked up in `pg_locks`.
    pub has_locks: bool,
    /// Whether every host of its cluster is reporting.
    pub has_all_hosts: bool,
    pub sessions: Vec<BusySession>,
    pub segment_cpu: Vec<SegmentCpu>,
}

/// Whether a session is a client's. Greenplum 6 has no `backend_type`, and its own processes have no client's port.
fn is_clients(session: &LiveSession) -> bool {
    let is_servers_own = session.activity.as_ref().is_some_and(|row| {
        let is_visible = !row.state.is_empty();
        row.login.backend_type != Login::CLIENT || (is_visible && row.login.client_port == 0)
    });
    !is_servers_own && !session.is_system(&[])
}

fn polled_wait(session: &LiveSession, now: Timestamp) -> Option<Wait> {
    let lock = session.state().lock?;
    let taken = session.lock_wait_taken().filter(|&taken| now.since(taken) <= MAX_SOURCE_AGE)?;
    let blocker = lock.root.as_ref().map_or(lock.blocker, |root| root.session);
    Some(Wait {
        length: taken.since(lock.began),
        queue: lock.in_queue.then(|| lock.item.clone()),
        blocker: (blocker != 0).then_some(blocker),
    })
}

/// Copies a session, unless it is idle. `polled_at` is the time of its server's last poll, unless that is stale.
fn busy_session(session: &LiveSession, polled_at: Option<Timestamp>, now: Timestamp) -> Option<BusySession> {
    let row = polled_at.and_then(|taken| session.row_polled_at(taken));
    let transaction_start = row.and_then(|row| row.transaction_start);
    let active_row = row.filter(|row| matches!(&*row.state, "active" | "fastpath function call"));
    let is_idle = session.stack.is_empty() && transaction_start.is_none() && active_row.is_none();
    if is_idle || !is_clients(session) {
        return None;
    }
    let doing = match (active_row, session.state().reason) {
        (None, _) => Doing::NoStatement,
        (_, "lock") => Doing::Waiting("Lock"),
        (_, "resqueue") => Doing::Waiting("ResourceQueue"),
        (_, "resgroup") => Doing::Waiting("ResourceGroup"),
        (Some(row), _) => Doing::AsPolled(Arc::clone(row)),
    };
    let shown = session.shown(StackEnd::Outermost);
    Some(BusySession {
        culprit: Culprit {
            session: session.key,
            statement: shown.map(|statement| statement.key),
            shape: shown.map_or(0, |statement| statement.sql.shape.id),
            owner: Arc::clone(&session.login.owner),
            age: Duration::ZERO,
            blocker: None,
        },
        running: session.stack.first().cloned(),
        transaction_start,
        wait: polled_at.and_then(|_| polled_wait(session, now)),
        doing,
    })
}

impl Store {
    /// Returns what is known of each server that takes clients.
    pub(super) fn find_workloads(&self, now: Timestamp) -> Vec<FoundServer> {
        let servers = self.servers.iter().filter(|server| server.info.takes_clients());
        let mut found: HashMap<_, _> =
            servers.map(|server| (server.info.pid, self.find_server(server, now))).collect();
        for session in self.sessions.iter() {
            let Some(server) = found.get_mut(&session.login.postmaster) else { continue };
            let polled_at = server.poll.as_ref().map(|poll| poll.taken);
            server.sessions.extend(busy_session(session, polled_at, now));
        }
        found.into_values().collect()
    }

    fn find_server(&self, server: &KnownServer, now: Timestamp) -> FoundServer {
        let stale = server.sources_older_than(MAX_SOURCE_AGE, now);
        let is_collecting = self.servers.collector_heard().elapsed() <= MAX_SOURCE_AGE;
        let has_statements = is_collecting && (server.info.probed || !stale.activity);
        FoundServer {
            name: server.info.name(),
            poll: server.last_poll.clone().filter(|_| !stale.activity),
            is_probed: server.info.probed,
            has_statements,
            has_locks: !stale.locks,
            has_all_hosts: !server.info.is_greenplum() || self.coverage.absent_hosts(now).is_empty(),
            sessions: Vec::new(),
            segment_cpu: if has_statements { self.segment_cpu(server, now) } else { Vec::new() },
        }
    }

    /// The CPU time of the server itself, and of each of its primaries whose agent is reporting.
    fn segment_cpu(&self, server: &KnownServer, now: Timestamp) -> Vec<SegmentCpu> {
        let used =
            |index, host| SegmentCpu { index, host, nanos: self.join.gangs.cpu.of(server.info.pid, index) };
        let mut all = vec![used(SegmentKey::COORDINATOR.index, None)];
        for segment in server.segments.iter().filter(|it| it.is_primary && !it.key.is_coordinator()) {
            let Some(host) = self.coverage.follower(segment) else { continue };
            let through = self.coverage.through(host).unwrap_or_default();
            if host.is_none() || now.since(through) <= MAX_SOURCE_AGE {
                all.push(used(segment.key.index, host.clone()));
            }
        }
        all
    }
}
