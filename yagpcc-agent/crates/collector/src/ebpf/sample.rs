//! Reads running statements from outside: `/proc` for the kernel's counters, and the backend's
//! memory for the server's. The probes do nothing for this.

use foldhash::{HashMap, HashSet};
use yagpcc_common::{Memory, ProbeGeneration, Process, limit, role};
use yagpcc_model::{Metric, ProcessRole, Timestamp};
use yagpcc_target::{ProcessMemory, StatusEntry, Title, open_interconnects, wait_of};
use yagpcc_tracker::{
    Mark, Network, Progress, Running, Sample,
    output::{WallClock, monotonic},
    reading::Reading,
    waits::Sleepers,
};

use super::{
    Probed,
    surveys::Surveyor,
    tracked::{Client, Dispatched},
};
use crate::procfs::{
    counters, programs,
    spill::{Owner, SpillFiles},
};

/// A statement younger than this will most likely be over before anyone could see it.
const YOUNGEST_NANOS: u64 = 20_000_000;

/// A process that has worked longer than this since the last sample has not been waiting for a lock.
const WAITING_CPU_NANOS: u64 = 10_000_000;

/// File times come from a clock that lags by up to a timer tick.
const FILE_CLOCK_LAG_NANOS: u64 = 10_000_000;

/// A process's counters now, and whether a cancel request is on its way to it.
pub fn read_mark(pid: i32, entry: &Process, probed: &Probed, mode: ProbeGeneration) -> Option<(Mark, bool)> {
    // Cancel requests are the coordinator's to show.
    let counters =
        if entry.role == role::EXECUTOR { counters::read_briefly(pid)? } else { counters::read(pid)? };
    let mode = mode.capped_at(probed.dialect.top_tier);
    let mut mark = Mark { at: monotonic(), mode, reading: counters.reading, ..Mark::default() };
    let greenplum = &probed.target.server.greenplum;
    if greenplum.is_present() {
        mark.session = ProcessMemory(pid).value(greenplum.session_id)?;
        mark.ccnt = ProcessMemory(pid).value(greenplum.command_count)?;
    }
    *mark.reading.run(Metric::SpillFiles) = [entry.spill_files, entry.spill_bytes];
    if let Some(layout) = &probed.target.buffers {
        let (server, mut bytes) = (&probed.target.server, [0; limit::BUFFER_USAGE]);
        ProcessMemory(pid)
            .read(server.buffer_usage, bytes.get_mut(..server.buffer_usage_size as usize)?)
            .ok()?;
        *mark.reading.run(Metric::SharedHit) = layout.decode(&bytes);
    }
    Some((mark, counters.interrupt_pending))
}

/// The statement in a status entry, which holds only `track_activity_query_size` of it.
pub fn status_text(memory: ProcessMemory, status: &StatusEntry, probed: &Probed) -> Option<(Vec<u8>, bool)> {
    let (bytes, cut) = memory.string(status.text, limit::TEXT)?;
    let full = bytes.len() + 1 == probed.target.text_limit;
    Some((bytes, cut || full))
}

/// The `query_start` of the statement that a backend is running, if it is running one.
pub fn running_since(pid: i32, entry: &Process, probed: &Probed) -> Option<Timestamp> {
    let layout = &probed.target.server.status;
    let status = StatusEntry::read(ProcessMemory(pid), entry.status_entry, layout)?;
    if status.state != layout.running_state {
        return None;
    }
    Timestamp::from_server(status.activity_start)
}

pub enum Finding {
    /// Nothing to report, and nothing can start without a receive.
    Idle,
    /// Look again next time.
    Inconclusive,
    Sample(Box<Sample>),
}

/// One round of samples.
pub struct Round<'a> {
    pub entries: &'a HashMap<i32, Process>,
    /// Each leader's live workers.
    pub workers: HashMap<i32, Vec<i32>>,
    pub spill: HashMap<u8, SpillFiles>,
    /// By server, session and count.
    pub shown_shared: HashSet<(u8, i32, i32)>,
    pub mode: ProbeGeneration,
    pub clock: WallClock,
    pub surveyor: Surveyor,
}

impl Round<'_> {
    pub fn sample(&mut self, pid: i32, client: &Client, probed: &Probed) -> Finding {
        self.try_sample(pid, client, probed).unwrap_or(Finding::Inconclusive)
    }

    fn try_sample(&mut self, pid: i32, client: &Client, probed: &Probed) -> Option<Finding> {
        let (entry, backend, memory) = (self.entries.get(&pid)?, &client.backend, ProcessMemory(pid));
        let received = (entry.received_at != 0).then_some(entry.received_at);
        let began = backend.began(received);
        if monotonic().saturating_sub(began) < YOUNGEST_NANOS {
            return None;
        }
        let layout = &probed.target.server.status;
        let status = StatusEntry::read(memory, entry.status_entry, layout)?;
        let idle = layout.is_idle(status.state);
        if idle && !backend.has_lost_track() {
            return Some(Finding::Idle);
        }
        let is_running = status.state == layout.running_state || (!idle && backend.knows_text());
        let (mark, interrupt_pending) = read_mark(pid, entry, probed, self.mode)?;
        let untracked = !is_running && status.state > layout.aborted_state;
        let mut sample = Sample { mark, in_flight: Reading::default(), running: None, untracked };
        if is_running {
            let mut running = read_running(memory, &status, client, probed)?;
            running.received = received;
            running.cancelling |= interrupt_pending;
            running.has_workers = self.workers.contains_key(&pid);
            running.network = read_network(memory, entry, probed);
            let workers = self.workers.get(&pid).map_or(&[][..], Vec::as_slice);
            running.sleepers = sleepers([pid].iter().chain(workers), entry, probed);
            running.survey = self.surveyor.backend(pid, workers, backend, began, probed);
            sample.in_flight = self.in_flight(pid, client, probed, began);
            sample.running = Some(running);
        }
        // Between two messages of one round trip there is no record to say that things changed.
        let after = StatusEntry::read(memory, entry.status_entry, layout)?;
        (after.activity_start == status.activity_start && after.state == status.state)
            .then(|| Finding::Sample(Box::new(sample)))
    }

    /// The counters of a backend's live workers and programs, and the files that it and they have on disk.
    fn in_flight(&mut self, pid: i32, client: &Client, probed: &Probed, began: u64) -> Reading {
        let mut sum = programs::started_since(pid, began).all;
        let workers = self.workers.get(&pid).map_or(&[][..], Vec::as_slice);
        for worker in workers {
            if let (Some(mut counters), Some(entry)) = (counters::read(*worker), self.entries.get(worker)) {
                *counters.reading.run(Metric::SpillFiles) = [entry.spill_files, entry.spill_bytes];
                counters.reading.workers_lived = monotonic().saturating_sub(entry.born);
                sum.absorb(&counters.reading);
            }
        }
        let owners: Vec<_> =
            workers.iter().filter_map(|&worker| probed.postmaster.own_pid_of(worker)).collect();
        self.add_files(
            owners.into_iter().chain([client.own_pid]).map(Owner::Process),
            (client.server, probed),
            began,
            &mut sum,
        );
        sum
    }

    fn add_files(
        &mut self,
        owners: impl Iterator<Item = Owner>,
        (server, probed): (u8, &Probed),
        began: u64,
        sum: &mut Reading,
    ) {
        let files = self.spill.entry(server).or_insert_with(|| SpillFiles::list(&probed.postmaster));
        let since = self.clock.wall(began.saturating_sub(FILE_CLOCK_LAG_NANOS));
        // An open cursor's files are older, and not this statement's.
        for file in owners.flat_map(|owner| files.of(owner)).filter(|file| file.modified >= since) {
            sum[Metric::SpillFiles] += 1;
            sum[Metric::SpillBytes] += file.bytes;
        }
    }

    /// `None` unless it is in the middle of the message that the table has it in.
    pub fn sample_executor(&mut self, pid: i32, it: &Dispatched, probed: &Probed) -> Option<Progress> {
        let (entry, memory) = (self.entries.get(&pid)?, ProcessMemory(pid));
        if monotonic().saturating_sub(entry.received_at) < YOUNGEST_NANOS {
            return None;
        }
        let (mark, _) =
            read_mark(pid, entry, probed, self.mode).filter(|(mark, _)| mark.ccnt == entry.ccnt)?;
        let worked = mark.reading[Metric::Cpu].saturating_sub(it.executor.latest().reading[Metric::Cpu]);
        // The files of a shared scan name no process, so the first of its gang to be read shows them.
        let shared = self
            .shown_shared
            .insert((it.server, it.session, mark.ccnt))
            .then_some(Owner::Statement(it.session, mark.ccnt));
        let programs = programs::started_since(pid, entry.received_at);
        let mut in_flight = programs.all;
        self.add_files(
            [Owner::Process(it.own_pid)].into_iter().chain(shared),
            (it.server, probed),
            entry.received_at,
            &mut in_flight,
        );
        Some(Progress {
            mark,
            in_flight,
            newest_program: programs.newest,
            received: entry.received_at,
            slice: memory.value::<i32>(probed.target.server.greenplum.slice)?.max(0),
            waits_for_lock: worked < WAITING_CPU_NANOS
                && Title::of(pid).is_some_and(|title| title.waits_for_lock),
            network: read_network(memory, entry, probed),
            sleepers: sleepers([&pid], entry, probed),
            nodes: it
                .executor
                .may_count_nodes()
                .then(|| self.surveyor.executor(pid, entry, probed))
                .flatten(),
        })
    }
}

fn sleepers<'a>(
    pids: impl IntoIterator<Item = &'a i32>,
    entry: &Process,
    Probed { target, .. }: &Probed,
) -> Sleepers {
    let role = match entry.role {
        role::EXECUTOR => ProcessRole::Executor,
        _ if target.server.greenplum.is_present() => ProcessRole::Coordinator,
        _ => ProcessRole::Standalone,
    };
    let event_type = |pid| target.wait_events.map_or("", |events| events.kind(ProcessMemory(pid)));
    pids.into_iter().filter_map(|&pid| wait_of(pid, role, || event_type(pid))).collect()
}

fn read_network(memory: ProcessMemory, entry: &Process, probed: &Probed) -> Option<Network> {
    let layout = &probed.target.server.greenplum;
    layout.is_present().then(|| Network { open: open_interconnects(memory, layout), packets: entry.packets })
}

fn read_running(
    memory: ProcessMemory,
    status: &StatusEntry,
    client: &Client,
    probed: &Probed,
) -> Option<Running> {
    let (target, server) = (&probed.target, &probed.target.server);
    let source = memory.follow(server.debug_query_string, 0);
    let text = if client.backend.knows_text() {
        None
    } else {
        // The whole text is there only while a message is being worked on.
        Some(
            source
                .and_then(|source| memory.string(source, limit::TEXT))
                .or_else(|| status_text(memory, status, probed))?,
        )
    };
    let portal = memory.follow(server.active_portal, 0);
    let plans = [
        client.backend.own_plan(),
        portal.and_then(|portal| memory.follow(portal, target.portal_query_desc)),
    ];
    let own_plan = plans
        .into_iter()
        .flatten()
        .find(|&plan| source.is_some() && memory.follow(plan, server.query_desc_source_text) == source);
    let executor = own_plan.and_then(|plan| memory.follow(plan, server.query_desc_estate));
    let running = Running {
        text,
        activity_start: Timestamp::from_server(status.activity_start),
        server_query_id: status.query_id,
        executing: portal.is_some(),
        cancelling: memory.value::<u8>(target.cancel_pending).is_some_and(|pending| pending != 0),
        rows: executor
            .and_then(|executor| memory.value(executor.checked_add(target.estate_live_rows.into())?)),
        ..Running::default()
    };
    (memory.follow(server.debug_query_string, 0) == source).then_some(running)
}
