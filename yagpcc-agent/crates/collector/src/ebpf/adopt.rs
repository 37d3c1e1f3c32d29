//! Takes in processes that the fork hook did not see: those older than the agent, and those for
//! which the table had no room.

use procfs::process::StatFlags;
use yagpcc_common::{Memory, ProbeGeneration, Process, limit, role};
use yagpcc_model::Timestamp;
use yagpcc_target::{ProcessMemory, StatusEntry};
use yagpcc_tracker::{
    RawText,
    output::{Output, monotonic},
};

use super::{
    Probed,
    sample::{read_mark, status_text},
    table::ProcessTable,
    tracked::{Arrival, Tracked, Worker, read_identity},
};
use crate::procfs::{leader_in_title, programs::start_time};

/// Whether the exit hook has yet to run for this child.
fn is_live_child(pid: i32, parent: i32) -> bool {
    let stat = procfs::process::Process::new(pid).and_then(|process| process.stat());
    stat.is_ok_and(|stat| stat.ppid == parent && stat.flags & StatFlags::PF_EXITING.bits() == 0)
}

pub fn adopt_children(
    slot: u8,
    probed: &Probed,
    mode: ProbeGeneration,
    table: &mut ProcessTable,
    tracked: &mut Tracked,
    out: &mut Output,
) {
    let server = &probed.target.server;
    // Leaders come first, so that their workers find them.
    let mut children: Vec<_> = probed
        .postmaster
        .children()
        .into_iter()
        .filter(|&pid| !table.contains(pid))
        .map(|pid| (leader_in_title(pid), pid))
        .collect();
    children.sort_unstable();
    for (leader, pid) in children {
        // Opening its session and closing it again would end the one that its poller has.
        if !table.has_room() {
            break;
        }
        let memory = ProcessMemory(pid);
        let mut entry = Process { born: monotonic(), server: slot, ..Process::default() };
        // A client can choose a name that looks like a worker's title.
        if memory.pointer(server.my_port) == 0
            && let Some(leader) = leader.and_then(|leader| tracked.host_pid(slot, leader))
        {
            entry.role = role::PARALLEL_WORKER;
            entry.born = start_time(pid).unwrap_or(entry.born);
            tracked.workers.insert(pid, Worker { leader, seen: monotonic(), born: entry.born });
        }
        let address = memory.pointer(server.my_status_entry);
        let role = server.role_of(&memory);
        // Anything else stays unknown, and its own hooks find out what it is.
        let logged_in = StatusEntry::read(memory, address, &server.status).filter(|status| {
            role::takes_requests(role)
                && status.pid != 0
                && (server.status.is_idle(status.state) || status.state >= server.status.running_state)
        });
        if let Some(status) = logged_in {
            entry.role = role;
            entry.status_entry = address;
            entry.send_buffer = memory.pointer(server.send_buffer);
            entry.activity_start =
                if server.status.is_idle(status.state) { status.activity_start } else { 0 };
            // Nobody saw how much of a reply has already left.
            entry.flushed = u8::from(entry.activity_start == 0);
            if role == role::EXECUTOR && status.state == server.status.running_state {
                entry.received_at = entry.born;
                entry.ccnt = memory.value(server.greenplum.command_count).unwrap_or(0);
                entry.slice = memory.value::<i32>(server.greenplum.slice).unwrap_or(0).max(0);
            }
            // Its baseline is read first, so that no record can be older.
            if !admit_running(pid, &entry, probed, mode, tracked, out) {
                continue;
            }
            if let Some(client) = tracked.clients.get_mut(&pid).filter(|client| client.backend.is_running())
                && let Some(source) = memory.follow(server.debug_query_string, 0)
                && let Some((bytes, cut)) = memory.string(source, limit::TEXT)
            {
                let mode = mode.capped_at(probed.dialect.top_tier);
                entry.traced = client.backend.trace_resumed(RawText { bytes: &bytes, cut }, mode, out).into();
            }
        }
        if !table.add(pid, entry) {
            tracked.close(pid, out);
        } else if !is_live_child(pid, probed.postmaster.pid) {
            table.remove(pid);
        } else if logged_in.is_some_and(|before| has_moved_on(memory, address, &before, probed)) {
            // No hook saw that, so the next statement would be charged with it.
            tracked.note_gap(pid, out);
        }
    }
}

/// Whether a statement has begun or ended since `before` was read.
fn has_moved_on(memory: ProcessMemory, address: u64, before: &StatusEntry, probed: &Probed) -> bool {
    StatusEntry::read(memory, address, &probed.target.server.status)
        .is_none_or(|now| (now.state, now.activity_start) != (before.state, before.activity_start))
}

/// Starts tracking a backend whose login was not seen. False if it is gone.
pub fn admit_running(
    pid: i32,
    entry: &Process,
    probed: &Probed,
    mode: ProbeGeneration,
    tracked: &mut Tracked,
    out: &mut Output,
) -> bool {
    let (memory, layout) = (ProcessMemory(pid), &probed.target.server.status);
    let before = StatusEntry::read(memory, entry.status_entry, layout);
    // A mode that no record has, since no hook saw this moment.
    let Some((now, _)) = read_mark(pid, entry, probed, ProbeGeneration(mode.probe_set() as u32)) else {
        return false;
    };
    let Some(identity) = read_identity(pid, probed) else { return false };
    // The counters are an idle process's only if it was idle on both sides of their reading.
    let idle =
        before.filter(|it| layout.is_idle(it.state) && !has_moved_on(memory, entry.status_entry, it, probed));
    let arrival = Arrival {
        pid,
        born: entry.born,
        server: entry.server,
        identity: &identity,
        now: &now,
        earlier: None,
    };
    if entry.role == role::EXECUTOR {
        let epoch = memory.value(probed.target.dispatched_epoch).unwrap_or(0);
        tracked.admit_executor(arrival, idle.is_none().then_some(epoch), &probed.dialect, out);
        if let Some(dispatched) = tracked.executors.get_mut(&pid)
            && idle.is_none()
        {
            dispatched.executor.resume(now.ccnt, out);
        }
        return true;
    }
    let (bytes, cut) = idle.and_then(|status| status_text(memory, &status, probed)).unwrap_or_default();
    tracked.admit(Arrival { earlier: Some(RawText { bytes: &bytes, cut }), ..arrival }, &probed.dialect, out);
    let Some(client) = tracked.clients.get_mut(&pid) else { return true };
    if idle.is_some() {
        client.backend.note_idle_after(entry.lost);
    } else if let Some(status) = before.filter(|status| status.state == layout.running_state)
        && let Some(query_start) = Timestamp::from_server(status.activity_start)
    {
        let (bytes, cut) = status_text(memory, &status, probed).unwrap_or_default();
        client.backend.resume(query_start, RawText { bytes: &bytes, cut }, out);
    }
    true
}
