//! Adopts processes that the fork hook did not see: those older than the agent, and those for
//! which the kernel's table had no room.

use procfs::process::StatFlags;
use yagpcc_common::{Memory, ProbeGeneration, Process, flushes, role};
use yagpcc_model::Timestamp;
use yagpcc_target::{ProcessMemory, StatusEntry};
use yagpcc_tracker::{EncodedText, ExecutorStart, FirstSeen, Reporter};

use super::{
    outside::{
        has_moved_on, message_address, read_counters, read_identity, read_labels, read_slice, read_status,
        read_text, status_text,
    },
    probed::ProbedServer,
    probes::ProbeState,
    processes::{NewProcess, ProbedWorker, TrackedProcesses},
    table::ProcessTable,
};
use crate::{
    clock::monotonic,
    procfs::{programs::start_time, titles::leader_in_title},
};

/// Whether the exit hook has yet to run for this child.
fn is_live_child(pid: i32, parent: i32) -> bool {
    let stat = procfs::process::Process::new(pid).and_then(|process| process.stat());
    stat.is_ok_and(|stat| stat.ppid == parent && stat.flags & StatFlags::PF_EXITING.bits() == 0)
}

/// The adoption of some processes of one server.
pub struct Adoption<'a> {
    pub server: &'a ProbedServer,
    /// The probes that are attached now.
    pub probes: ProbeState,
    pub processes: &'a mut TrackedProcesses,
    pub out: &'a mut Reporter,
}

impl Adoption<'_> {
    /// Adopts every child of the postmaster that is not in the kernel's table.
    pub fn adopt_children(&mut self, slot: u8, table: &mut ProcessTable) {
        let unknown = self.server.postmaster.children().into_iter().filter(|&pid| !table.contains(pid));
        let mut children: Vec<_> = unknown.map(|pid| (leader_in_title(pid), pid)).collect();
        // Leaders come first, so that their workers find them.
        children.sort_unstable();
        for (leader, pid) in children {
            // Opening its session and closing it again would end the one that its poller has.
            if !table.has_room() {
                break;
            }
            let mut entry = Process { born: monotonic(), server: slot, ..Process::default() };
            if let Some(leader) = leader {
                self.adopt_as_worker(pid, leader, &mut entry);
            }
            self.adopt(pid, entry, table);
        }
    }

    /// Adopts a process whose title says that it works for the backend with the pid `leader`.
    fn adopt_as_worker(&mut self, pid: i32, leader: i32, entry: &mut Process) {
        // A client can choose a name that looks like a worker's title.
        let has_client = ProcessMemory(pid).pointer(self.server.target.server.my_port) != 0;
        if !has_client && let Some(leader) = self.processes.host_pid(entry.server, leader) {
            entry.role = role::PARALLEL_WORKER;
            entry.born = start_time(pid).unwrap_or(entry.born);
            self.processes.workers.insert(pid, ProbedWorker { leader, seen: monotonic(), born: entry.born });
        }
    }

    /// Enters a process in the kernel's table, and tracks it if it has logged in.
    fn adopt(&mut self, pid: i32, mut entry: Process, table: &mut ProcessTable) {
        // Anything that has not logged in stays unknown, and its own hooks find out what it is.
        let status = self.fill_in_if_logged_in(pid, &mut entry);
        if status.is_some() {
            // Its baseline is read before it is in the table, so that no record can be older.
            if !self.track(pid, &entry) {
                return;
            }
            if self.trace_if_resumed(pid) {
                entry.traced = self.probes.generation.uprobe_spell();
            }
        }
        if !table.add(pid, entry) {
            self.processes.close(pid, self.out);
        } else if !is_live_child(pid, self.server.postmaster.pid) {
            table.remove(pid);
        } else if status.is_some_and(|before| has_moved_on(pid, entry.status_entry, &before, self.server)) {
            // No hook saw that, so the next statement would be charged with it.
            self.processes.on_gap(pid, self.out);
        }
    }

    /// Gives `entry` what the hooks would have noted of a process that has logged in, and returns its status.
    fn fill_in_if_logged_in(&self, pid: i32, entry: &mut Process) -> Option<StatusEntry> {
        let memory = ProcessMemory(pid);
        let layout = &self.server.target.server;
        let address = memory.pointer(layout.my_status_entry);
        let role = layout.role_of(&memory);
        let status = read_status(pid, address, self.server)?;
        let is_idle = layout.status.is_idle(status.state);
        let has_logged_in = status.pid != 0 && (is_idle || status.state >= layout.status.running_state);
        if !role::takes_requests(role) || !has_logged_in {
            return None;
        }
        entry.role = role;
        entry.status_entry = address;
        entry.send_buffer = memory.pointer(layout.send_buffer);
        entry.activity_start = if is_idle { status.activity_start } else { 0 };
        // Nobody saw how much of a reply has already left.
        entry.flushed = if is_idle { flushes::NONE } else { flushes::UNSEEN };
        entry.window = self.probes.window;
        if role == role::EXECUTOR && status.state == layout.status.running_state {
            entry.received_at = entry.born;
            entry.ccnt = memory.value(layout.greenplum.command_count).unwrap_or(0);
            entry.slice = read_slice(pid, self.server).unwrap_or(0);
        }
        Some(status)
    }

    /// Whether the uprobes can follow the rest of a statement that has been resumed from its checkpoint.
    fn trace_if_resumed(&mut self, pid: i32) -> bool {
        if let Some(backend) = self.processes.backends.get_mut(&pid)
            && backend.tracker.is_running()
            && let Some(address) = message_address(pid, self.server)
            && let Some(text) = read_text(pid, address)
        {
            let generation = self.probes.generation.capped_at(self.server.format.max_probe_set);
            return backend.tracker.trace_resumed(text.as_raw(), generation, self.out);
        }
        false
    }

    /// Begins to track a backend or an executor whose login was not seen. Returns false if it is gone.
    pub fn track(&mut self, pid: i32, entry: &Process) -> bool {
        let server = self.server;
        let status = read_status(pid, entry.status_entry, server);
        // This is a generation that no record has, since no hook saw this moment.
        let generation = ProbeGeneration(self.probes.generation.probe_set() as u32);
        let unseen = ProbeState { generation, ..self.probes };
        let Some(reading) = read_counters(pid, entry, server, unseen) else { return false };
        let Some(identity) = read_identity(pid, server) else { return false };
        // The counters are an idle process's only if it was idle on both sides of their reading.
        let idle_status = status.filter(|status| {
            server.target.server.status.is_idle(status.state)
                && !has_moved_on(pid, entry.status_entry, status, server)
        });
        let process = NewProcess {
            pid,
            born: entry.born,
            slot: entry.server,
            identity: &identity,
            baseline: &reading.snapshot,
            format: &server.format,
        };
        match (entry.role, idle_status) {
            (role::EXECUTOR, Some(_)) => {
                self.processes.add_executor(process, ExecutorStart::BetweenMessages, None, self.out);
            }
            (role::EXECUTOR, None) => {
                let epoch = ProcessMemory(pid)
                    .value::<i32>(server.target.dispatched_epoch)
                    .filter(|&epoch| epoch != 0);
                self.processes.add_executor(
                    process,
                    ExecutorStart::InMessage(reading.snapshot.ccnt),
                    epoch,
                    self.out,
                );
            }
            (_, Some(status)) => self.track_idle_backend(process, &status, entry),
            (_, None) => self.track_busy_backend(process, status, entry),
        }
        true
    }

    fn track_idle_backend(&mut self, process: NewProcess, status: &StatusEntry, entry: &Process) {
        let last_text = status_text(process.pid, status, self.server).unwrap_or_default();
        self.add_backend(process, last_text.as_raw(), entry);
        if let Some(backend) = self.processes.backends.get_mut(&process.pid) {
            backend.tracker.on_found_idle(entry.lost);
        }
    }

    /// Adds a backend with the labels that it has now. They stand until a probe reports them.
    fn add_backend(&mut self, process: NewProcess, last_text: EncodedText, entry: &Process) {
        self.processes.add_backend(process, FirstSeen::Later, last_text, self.out);
        if let Some(backend) = self.processes.backends.get_mut(&process.pid) {
            backend.tracker.on_labels(&read_labels(process.pid, entry.status_entry, self.server));
            // Its user may have been renamed since its login.
            backend.tracker.on_directory(&process.format.roles);
        }
    }

    fn track_busy_backend(&mut self, process: NewProcess, status: Option<StatusEntry>, entry: &Process) {
        self.add_backend(process, EncodedText::default(), entry);
        if let Some(status) = status
            && status.state == self.server.target.server.status.running_state
            && let Some(query_start) = Timestamp::from_server(status.activity_start)
            && let Some(backend) = self.processes.backends.get_mut(&process.pid)
        {
            let text = status_text(process.pid, &status, self.server).unwrap_or_default();
            backend.tracker.resume(query_start, text.as_raw(), self.out);
        }
    }
}
