//! Reads one probed process from outside: `/proc` for the kernel's counters, and its memory for the server's.
//! The probes do nothing for this.

use bytemuck::Zeroable;
use yagpcc_common::{Identity, Labels, Memory, Process, limit, role};
use yagpcc_model::{ProcessRole, Timestamp, Wait};
use yagpcc_target::{PreparedStatements, ProcessMemory, StatusEntry, open_interconnects, wait_of};
use yagpcc_tracker::{
    BackendTracker, CounterSnapshot, NetworkSample, OwnedText, PreparedSource, PreparedTextReader,
    SpillTotals, StatementSample,
};

use super::{probed::ProbedServer, probes::ProbeState};
use crate::{clock::monotonic, procfs::counters};

/// A process as read from outside.
pub struct OutsideReading {
    pub snapshot: CounterSnapshot,
    /// A cancel request is on its way to the process.
    pub interrupt_pending: bool,
}

/// The statements that one backend has prepared, as its memory has them now.
#[derive(Debug)]
pub struct PreparedInBackend {
    pub pid: i32,
    pub statements: PreparedStatements,
}

impl PreparedTextReader for PreparedInBackend {
    fn named(&self, name: &[u8]) -> Option<PreparedSource> {
        let read_at = monotonic();
        let named = self.statements.named(ProcessMemory(self.pid), name, limit::TEXT)?;
        let text = OwnedText { bytes: named.text, cut: named.is_cut };
        Some(PreparedSource { text, prepared_at: named.prepared_at, read_at })
    }
}

/// The temporary files that the probes have seen a process delete.
pub const fn spill_of(entry: &Process) -> SpillTotals {
    SpillTotals { files: entry.spill_files, bytes: entry.spill_bytes }
}

/// Reads a process's counters. `None` if it is gone.
pub fn read_counters(
    pid: i32,
    entry: &Process,
    server: &ProbedServer,
    probes: ProbeState,
) -> Option<OutsideReading> {
    let memory = ProcessMemory(pid);
    let layout = &server.target.server;
    // Cancel requests are the coordinator's to show.
    let reading =
        if entry.role == role::EXECUTOR { counters::read_briefly(pid)? } else { counters::read(pid)? };
    let mut snapshot = CounterSnapshot {
        at: monotonic(),
        generation: probes.generation.capped_at(server.format.max_probe_set),
        window: probes.window,
        counters: reading.counters,
        ..CounterSnapshot::default()
    };
    if server.target.product.is_greenplum() {
        snapshot.session = memory.value(layout.greenplum.session_id)?;
        snapshot.ccnt = memory.value(layout.greenplum.command_count)?;
    }
    snapshot.counters.set_spill(spill_of(entry));
    read_usage(pid, server, &mut snapshot)?;
    Some(OutsideReading { snapshot, interrupt_pending: reading.interrupt_pending })
}

/// Brings the server's own counts of blocks and WAL in `snapshot` up to date. `None` if the process is gone.
pub fn read_usage(pid: i32, server: &ProbedServer, snapshot: &mut CounterSnapshot) -> Option<()> {
    let memory = ProcessMemory(pid);
    let layout = &server.target.server;
    let mut buffer_usage = [0; limit::BUFFER_USAGE];
    if layout.buffer_usage != 0 {
        memory.read(layout.buffer_usage, buffer_usage.get_mut(..layout.buffer_usage_size as usize)?).ok()?;
    }
    let mut wal_usage = [0; limit::WAL_USAGE];
    if layout.wal_usage != 0 {
        memory.read(layout.wal_usage, &mut wal_usage).ok()?;
    }
    server
        .target
        .counters
        .decode(&buffer_usage, &wal_usage, |metric, value| snapshot.counters[metric] = value);
    Some(())
}

/// Reads whom a process serves. `None` if it is gone.
pub fn read_identity(pid: i32, server: &ProbedServer) -> Option<Identity> {
    let mut identity = Identity::zeroed();
    identity.read(&ProcessMemory(pid), &server.target.server);
    if identity.pid == 0 { None } else { Some(identity) }
}

/// Reads the labels of the backend whose status entry is at `status_entry`.
pub fn read_labels(pid: i32, status_entry: u64, server: &ProbedServer) -> Labels {
    Labels::read(&ProcessMemory(pid), &server.target.server, status_entry)
}

/// The slice that an executor is running.
pub fn read_slice(pid: i32, server: &ProbedServer) -> Option<i32> {
    Some(ProcessMemory(pid).value::<i32>(server.target.server.greenplum.slice)?.max(0))
}

/// The address of the text of the message that a process is working on, if it is working on one.
pub fn message_address(pid: i32, server: &ProbedServer) -> Option<u64> {
    ProcessMemory(pid).follow(server.target.server.debug_query_string, 0)
}

pub fn read_text(pid: i32, address: u64) -> Option<OwnedText> {
    let (bytes, cut) = ProcessMemory(pid).string(address, limit::TEXT)?;
    Some(OwnedText { bytes, cut })
}

/// The statement in a status entry, which holds only `track_activity_query_size` of it.
pub fn status_text(pid: i32, status: &StatusEntry, server: &ProbedServer) -> Option<OwnedText> {
    let mut text = read_text(pid, status.text)?;
    text.cut |= text.bytes.len() >= server.target.server.status.cut_from as usize;
    Some(text)
}

pub fn read_status(pid: i32, address: u64, server: &ProbedServer) -> Option<StatusEntry> {
    StatusEntry::read(ProcessMemory(pid), address, &server.target.server.status)
}

/// Whether a statement has begun or ended since `before` was read from `address`, or the process has gone.
pub fn has_moved_on(pid: i32, address: u64, before: &StatusEntry, server: &ProbedServer) -> bool {
    read_status(pid, address, server)
        .is_none_or(|now| now.state != before.state || now.activity_start != before.activity_start)
}

/// The `query_start` of the statement that a backend is running, if it is running one.
pub fn running_query_start(pid: i32, entry: &Process, server: &ProbedServer) -> Option<Timestamp> {
    let status = read_status(pid, entry.status_entry, server)?;
    if status.state != server.target.server.status.running_state {
        return None;
    }
    Timestamp::from_server(status.activity_start)
}

/// What a process waits for, if it is asleep. `entry` is its own, or its leader's.
pub fn read_wait(pid: i32, entry: &Process, server: &ProbedServer) -> Option<Wait> {
    let target = &server.target;
    let role = match entry.role {
        role::EXECUTOR => ProcessRole::Executor,
        _ if target.product.is_greenplum() => ProcessRole::Coordinator,
        _ => ProcessRole::Standalone,
    };
    wait_of(pid, role, || target.wait_events?.read(ProcessMemory(pid)))
}

/// Reads a process's interconnects. `None` on PostgreSQL.
pub fn read_network(pid: i32, entry: &Process, server: &ProbedServer) -> Option<NetworkSample> {
    if !server.target.product.is_greenplum() {
        return None;
    }
    let layout = &server.target.server.greenplum;
    Some(NetworkSample { open: open_interconnects(ProcessMemory(pid), layout), packets: entry.packets })
}

/// Reads what a backend's own memory says of its running statement. `None` if its message changed meanwhile.
pub fn read_statement(
    pid: i32,
    status: &StatusEntry,
    tracker: &BackendTracker,
    server: &ProbedServer,
) -> Option<StatementSample> {
    let memory = ProcessMemory(pid);
    let target = &server.target;
    let layout = &target.server;
    let message = message_address(pid, server);
    let mut text = None;
    if !tracker.knows_text() {
        // The whole text is there only while a message is being worked on.
        let whole = message.and_then(|address| read_text(pid, address));
        text = Some(whole.or_else(|| status_text(pid, status, server))?);
    }
    let portal = memory.follow(layout.active_portal, 0);
    let portal_plan = portal.and_then(|portal| memory.follow(portal, target.portal_query_desc));
    // Either plan can be a nested statement's. The top-level one has the message's own text.
    let is_top_level =
        |&plan: &u64| message.is_some() && memory.follow(plan, layout.query_desc_source_text) == message;
    let plan = [tracker.top_level_plan(), portal_plan].into_iter().flatten().find(is_top_level);
    let estate =
        plan.filter(|_| target.knows_nodes).and_then(|plan| memory.follow(plan, layout.query_desc_estate));
    let sample = StatementSample {
        text,
        activity_start: Timestamp::from_server(status.activity_start),
        server_query_id: status.query_id,
        executing: portal.is_some(),
        cancelling: memory.value::<u8>(target.cancel_pending).is_some_and(|pending| pending != 0),
        rows: estate.and_then(|estate| memory.value(estate.checked_add(target.estate_live_rows.into())?)),
        ..StatementSample::default()
    };
    if message_address(pid, server) == message { Some(sample) } else { None }
}
