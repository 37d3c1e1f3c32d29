//! The procfs source: which servers it polls, and when.

use std::sync::Arc;

use foldhash::HashSet;
use yagpcc_model::{ActivitySnapshot, SegmentKey};
use yagpcc_target::{Layouts, Postmaster};
use yagpcc_tracker::{Reporter, UnfinishedWork};

use super::{
    executors::PolledExecutors, inspection::LazyInspection, pace::PollPacer, sessions::PolledSessions,
};
use crate::{
    clock::{MILLISECOND, monotonic, thread_cpu},
    settings::RequestedLevel,
    source::{Source, SourceContext},
};

/// A server whose snapshot is overdue by this long is polled through `/proc` alone.
const SILENT_AFTER_NANOS: u64 = 2500 * MILLISECOND;
/// Housekeeping polls the executors that no coordinator's snapshot has led to for this long.
const EXECUTORS_STALE_AFTER_NANOS: u64 = 500 * MILLISECOND;

/// How much of a server is polled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollScope {
    /// It is starting, and the probes may be about to follow it.
    Nothing,
    /// The sessions that the probes do not follow.
    Unprobed,
    Everything,
}

struct ProcfsServer {
    postmaster: Postmaster,
    scope: PollScope,
    /// The backends that the probes follow, by the pids that the server knows.
    probed_backends: HashSet<i32>,
    sessions: PolledSessions,
    executors: PolledExecutors,
    inspection: LazyInspection,
    sessions_polled_at: u64,
    /// Until when the pacer holds back the next snapshot.
    snapshot_held_until: u64,
    executors_polled_at: u64,
}

impl ProcfsServer {
    /// Gets ready to read the backends' memory. That takes some tenths of a second, so it is done at the first poll.
    /// At a later one the counters would be ahead of the rows, and a statement's work would go to the one before it.
    fn prepare_memory(&mut self, now: u64) {
        if self.scope == PollScope::Everything && self.inspection.get().is_none() {
            self.inspection.prepare(&self.postmaster, now);
        }
    }

    /// Gets ready to read the executors' wait events, which no view on the coordinator has.
    fn prepare_wait_events(&mut self, now: u64) {
        let product = self.postmaster.product;
        if product.is_greenplum() && product.has_wait_events {
            self.inspection.prepare_in_background(&self.postmaster, now);
        }
    }

    /// Whether the database has stopped answering. A snapshot that the pacer holds back is not overdue.
    fn is_silent(&mut self, now: u64, pacer: &PollPacer) -> bool {
        if now.saturating_sub(self.sessions_polled_at) <= SILENT_AFTER_NANOS {
            self.snapshot_held_until = if self.scope == PollScope::Everything { pacer.ready_at() } else { 0 };
            return false;
        }
        now.saturating_sub(self.snapshot_held_until) > SILENT_AFTER_NANOS
    }

    fn poll_executors(&mut self, now: u64, out: &mut Reporter) {
        if self.scope == PollScope::Everything {
            self.prepare_wait_events(now);
            let wait_events = self.inspection.get().and_then(|inspected| inspected.wait_events);
            self.executors.poll(&self.postmaster, wait_events, out);
        }
        self.executors_polled_at = now;
    }
}

/// Polls the sessions and the executors that no probe follows.
#[derive(Default)]
pub struct ProcfsSource {
    servers: Vec<ProcfsServer>,
    /// The executors that have outlived their postmasters.
    orphans: Vec<(Postmaster, PolledExecutors)>,
    /// A server has been added or has changed its scope since the last tick.
    has_new_scope: bool,
    /// It paces the servers that no probe follows. The catalog's polls of their sessions go by it too.
    pub pacer: Arc<PollPacer>,
    /// Until when housekeeping's next polls wait for the pacer. It is fixed when they fall due, so that other
    /// polls cannot put them off for ever.
    held_until: Option<u64>,
    /// The store has yet to apply the reports of a poll that is paced.
    has_unpaid_reports: bool,
}

impl ProcfsSource {
    /// Forgets every server, and keeps the pacer.
    pub fn reset(&mut self) {
        *self = Self { pacer: Arc::clone(&self.pacer), ..Self::default() };
    }

    /// Charges the pacer with what this thread has used since its CPU time was `cpu_before`.
    fn charge_since(&self, cpu_before: u64) {
        self.pacer.charge_at(monotonic(), thread_cpu().saturating_sub(cpu_before));
    }

    /// Whether the pacer lets housekeeping poll now.
    fn take_turn(&mut self, now: u64) -> bool {
        let is_due = now >= *self.held_until.get_or_insert(self.pacer.ready_at());
        if is_due {
            self.held_until = None;
        }
        is_due
    }

    pub fn add_server(&mut self, postmaster: Postmaster, scope: PollScope, layouts: &Layouts, now: u64) {
        self.has_new_scope = true;
        self.servers.push(ProcfsServer {
            postmaster,
            scope,
            probed_backends: HashSet::default(),
            sessions: PolledSessions::default(),
            executors: PolledExecutors::default(),
            inspection: LazyInspection::new(layouts.clone()),
            sessions_polled_at: now,
            snapshot_held_until: 0,
            executors_polled_at: 0,
        });
    }

    fn index_of(&self, postmaster: i32) -> Option<usize> {
        self.servers.iter().position(|server| server.postmaster.pid == postmaster)
    }

    fn server_mut(&mut self, postmaster: i32) -> Option<&mut ProcfsServer> {
        self.servers.iter_mut().find(|server| server.postmaster.pid == postmaster)
    }

    pub fn set_scope(&mut self, postmaster: i32, scope: PollScope) {
        self.has_new_scope = true;
        if let Some(server) = self.server_mut(postmaster) {
            server.scope = scope;
        }
    }

    /// Says which of a server's backends the next snapshot must leave to the probes.
    pub fn set_probed_backends(&mut self, postmaster: i32, own_pids: HashSet<i32>) {
        if let Some(server) = self.server_mut(postmaster) {
            server.probed_backends = own_pids;
        }
    }

    /// Lets go of a server's processes, for the probes to go on with.
    pub fn hand_over(&mut self, postmaster: i32, out: &mut Reporter) {
        let Some(server) = self.server_mut(postmaster) else { return };
        out.hand_over(UnfinishedWork::Delivered, |out| {
            std::mem::take(&mut server.executors).close(out);
            std::mem::take(&mut server.sessions).close(out);
        });
    }

    /// Ends a server's sessions. Its executors are polled for as long as they live.
    pub fn on_server_stopped(&mut self, postmaster: i32, out: &mut Reporter) {
        let Some(index) = self.index_of(postmaster) else { return };
        let mut server = self.servers.remove(index);
        server.sessions.close(out);
        self.orphans.push((server.postmaster, server.executors));
    }

    /// When the polled segment that is furthest behind was last polled.
    pub fn polled_through(&self, level: RequestedLevel) -> Option<u64> {
        if !level.allows_polling() {
            return None;
        }
        let is_polled_segment = |server: &&ProcfsServer| {
            server.postmaster.product.is_greenplum() && server.scope == PollScope::Everything
        };
        self.servers.iter().filter(is_polled_segment).map(|server| server.executors_polled_at).min()
    }
}

impl Source for ProcfsSource {
    /// Reads where a new server's executors stand, since whatever they begin before that is partial.
    fn tick(&mut self, context: &mut SourceContext) {
        if std::mem::take(&mut self.has_unpaid_reports) {
            // The store applies reports on this thread, and that is part of a poll's cost.
            let cpu_before = thread_cpu();
            context.out.flush();
            self.charge_since(cpu_before);
        }
        if !std::mem::take(&mut self.has_new_scope) || !context.level.allows_polling() {
            return;
        }
        for server in &mut self.servers {
            if server.scope == PollScope::Everything && !server.executors.has_polled() {
                server.poll_executors(context.now, context.out);
            }
        }
    }

    /// Keeps the figures moving where no snapshots come.
    fn housekeeping(&mut self, context: &mut SourceContext) {
        self.orphans.retain_mut(|(postmaster, executors)| {
            executors.poll(postmaster, None, context.out);
            !executors.is_empty()
        });
        if !context.level.allows_polling() {
            return;
        }
        let cpu_before = thread_cpu();
        let may_poll = self.take_turn(context.now);
        let stale_before = context.now.saturating_sub(EXECUTORS_STALE_AFTER_NANOS);
        let is_due = |server: &&mut ProcfsServer| may_poll && server.executors_polled_at < stale_before;
        // After a coordinator's crash its ids start over, and a new executor must not join a session that is gone.
        for server in self.servers.iter_mut().filter(is_due) {
            if server.postmaster.product.is_greenplum()
                && server.postmaster.segment.is_some_and(SegmentKey::is_coordinator)
            {
                server.sessions.close_exited(context.out);
            }
        }
        for server in self.servers.iter_mut().filter(is_due) {
            server.poll_executors(context.now, context.out);
        }
        for server in &mut self.servers {
            if server.is_silent(context.now, &self.pacer) && may_poll {
                server.sessions.poll_without_snapshot(&server.postmaster, context.out);
            }
        }
        if self.servers.iter().any(|server| server.scope == PollScope::Everything) {
            self.charge_since(cpu_before);
            self.has_unpaid_reports = true;
        }
    }

    fn on_activity(&mut self, snapshot: &ActivitySnapshot, context: &mut SourceContext) {
        let Some(index) = self.index_of(snapshot.postmaster) else { return };
        if self.servers[index].scope == PollScope::Nothing || !context.level.allows_polling() {
            return;
        }
        // This is done once, and is not charged, since paying for it would hold polling back for seconds.
        self.servers[index].prepare_memory(context.now);
        let cpu_before = thread_cpu();
        // Executors come first, so that each statement is reported with what its segments have done.
        if self.servers[index].postmaster.segment.is_some_and(SegmentKey::is_coordinator) {
            for server in &mut self.servers {
                server.poll_executors(context.now, context.out);
            }
        }
        let server = &mut self.servers[index];
        let probed = if server.scope == PollScope::Unprobed { Some(&server.probed_backends) } else { None };
        server.sessions.on_snapshot(
            &server.postmaster,
            snapshot,
            probed,
            server.inspection.get(),
            context.out,
        );
        server.sessions_polled_at = context.now;
        if server.scope == PollScope::Everything {
            self.charge_since(cpu_before);
            self.has_unpaid_reports = true;
        }
    }

    fn close(&mut self, out: &mut Reporter) {
        // Executors come first, so that each statement is reported with what its segments have done.
        for server in &mut self.servers {
            server.executors.close(out);
        }
        for (_, executors) in &mut self.orphans {
            executors.close(out);
        }
        for server in &mut self.servers {
            server.sessions.close(out);
        }
    }
}
