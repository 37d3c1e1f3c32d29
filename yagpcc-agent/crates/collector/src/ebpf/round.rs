//! One round of samples, which shares its listings of files and its time for plans among the processes.

use foldhash::{HashMap, HashSet};
use yagpcc_common::{ProbeSet, Process};
use yagpcc_model::{Metric, Timestamp};
use yagpcc_target::Title;
use yagpcc_tracker::{BackendSample, ExecutorSample, IdleSample, ProcessCounters, WallClock};

use super::{
    dormant::DormantSample,
    outside::{
        has_moved_on, read_counters, read_labels, read_network, read_slice, read_statement, read_status,
        read_wait, spill_of, status_text,
    },
    plans::{PlanSampler, RunningBackend},
    probed::ProbedServer,
    probes::ProbeState,
    processes::{ProbedBackend, ProbedExecutor, TrackedProcesses},
};
use crate::{
    clock::{MILLISECOND, monotonic},
    procfs::{
        counters, programs,
        spill::{SpillFiles, SpillOwner},
    },
};

/// A statement younger than this will most likely be over before anyone could see it.
const MIN_AGE_NANOS: u64 = 20 * MILLISECOND;

/// A process that has worked longer than this since the last sample has not been waiting for a lock.
const MAX_WAITING_CPU_NANOS: u64 = 10 * MILLISECOND;

/// File times come from a clock that lags by up to a timer tick.
const FILE_CLOCK_LAG_NANOS: u64 = 10 * MILLISECOND;

/// What a look at a backend has found.
pub enum BackendFinding {
    /// There is nothing to report, and nothing can start without a receive.
    Idle,
    /// A new reading, and what may be repeated of it.
    Sample(Box<BackendSample>, Option<Box<DormantSample>>),
    /// The last reading, which still holds.
    Repeat(Box<BackendSample>),
}

/// One round of samples.
pub struct SampleRound<'a> {
    /// The kernel's table of processes, as read for this round.
    entries: &'a HashMap<i32, Process>,
    workers_by_leader: HashMap<i32, Vec<i32>>,
    /// Each server's temporary files, by its slot. They are listed when first needed.
    spill: HashMap<u8, SpillFiles>,
    /// The statements whose shared files some executor has shown, each with its server's slot.
    shown_shared: HashSet<(u8, SpillOwner)>,
    probes: ProbeState,
    clock: WallClock,
    pub plans: PlanSampler,
    /// Whether so many statements are running that those which sleep are not read each time.
    pub is_crowded: bool,
}

impl<'a> SampleRound<'a> {
    pub fn new(
        entries: &'a HashMap<i32, Process>,
        processes: &TrackedProcesses,
        probes: ProbeState,
        clock: WallClock,
        plans: PlanSampler,
    ) -> Self {
        let mut workers_by_leader: HashMap<i32, Vec<i32>> = HashMap::default();
        for (&pid, worker) in &processes.workers {
            workers_by_leader.entry(worker.leader).or_default().push(pid);
        }
        Self {
            entries,
            workers_by_leader,
            spill: HashMap::default(),
            shown_shared: HashSet::default(),
            probes,
            clock,
            plans,
            is_crowded: false,
        }
    }

    /// Looks at a backend. `None` if that is inconclusive, and it must be looked at again in the next round.
    pub fn sample_backend(
        &mut self,
        pid: i32,
        backend: &ProbedBackend,
        server: &ProbedServer,
    ) -> Option<BackendFinding> {
        let entry = self.entries.get(&pid)?;
        let tracker = &backend.tracker;
        let is_sampled = self.probes.generation.probe_set() == ProbeSet::Sampled;
        let received = self.probes.received(entry);
        let mut began = tracker.running_since(received);
        if !is_sampled && monotonic().saturating_sub(began) < MIN_AGE_NANOS {
            return None;
        }
        if !self.plans.is_first_reading_due(pid, began)
            && let Some(sample) = self.repeat_sample(pid, backend, server)
        {
            return Some(BackendFinding::Repeat(sample));
        }
        let layout = &server.target.server.status;
        let status = read_status(pid, entry.status_entry, server)?;
        let is_idle = layout.is_idle(status.state);
        if is_idle && !is_sampled && !tracker.has_lost_track() {
            return Some(BackendFinding::Idle);
        }
        let activity_start = Timestamp::from_server(status.activity_start);
        if is_sampled
            && let Some(start) = activity_start.filter(|&start| !tracker.is_running_statement(start))
        {
            began = self.clock.monotonic(start);
        }
        let is_running = status.state == layout.running_state || (!is_idle && tracker.knows_text());
        let reading = read_counters(pid, entry, server, self.probes)?;
        let mut sample = BackendSample {
            snapshot: reading.snapshot,
            in_flight: ProcessCounters::default(),
            running: None,
            idle: None,
            labels: is_sampled.then(|| Box::new(read_labels(pid, entry.status_entry, server))),
            untracked: !is_running && status.state > layout.aborted_state,
        };
        sample.snapshot.changes = Some(status.changes);
        if is_idle && is_sampled {
            sample.idle = Some(IdleSample {
                text: status_text(pid, &status, server).unwrap_or_default(),
                activity_start,
                since: Timestamp::from_server(status.state_start),
                in_transaction: status.state != layout.idle_state,
            });
        }
        if is_running {
            let workers = self.workers_by_leader.get(&pid).map_or(&[][..], Vec::as_slice);
            let mut running = read_statement(pid, &status, tracker, server)?;
            running.received = received;
            running.cancelling |= reading.interrupt_pending;
            running.has_workers = !workers.is_empty();
            running.network = read_network(pid, entry, server);
            let wait = read_wait(pid, entry, server);
            let workers: Vec<_> =
                workers.iter().map(|&worker| (worker, read_wait(worker, entry, server))).collect();
            running.sleepers = wait.into_iter().chain(workers.iter().filter_map(|&(_, wait)| wait)).collect();
            let status_entry = entry.status_entry;
            let found = RunningBackend {
                pid,
                wait,
                workers: &workers,
                tracker,
                snapshot: &sample.snapshot,
                began,
                status_entry,
            };
            (running.plans, running.plan_figures) =
                self.plans.sample_backend(&found, server).unwrap_or_default();
            sample.in_flight = self.in_flight(pid, backend, server, began);
            sample.running = Some(running);
        }
        // Between two messages of one round trip there is no record to say that things have changed.
        if has_moved_on(pid, entry.status_entry, &status, server) {
            return None;
        }
        let dormant = if self.is_crowded { DormantSample::of(&sample, began) } else { None };
        Some(BackendFinding::Sample(Box::new(sample), dormant))
    }

    /// Repeats a backend's last sample, if the backend has not run since and the probes have not changed.
    fn repeat_sample(
        &self,
        pid: i32,
        backend: &ProbedBackend,
        server: &ProbedServer,
    ) -> Option<Box<BackendSample>> {
        let tracker = &backend.tracker;
        if !self.is_crowded || !tracker.is_running() || tracker.has_lost_track() {
            return None;
        }
        let mut sample = backend.dormant.as_ref()?.repeat(pid, monotonic())?;
        sample.snapshot.window = self.probes.window;
        let generation = self.probes.generation.capped_at(server.format.max_probe_set);
        // A new sample would have the text just if the tracker lacks it.
        let has_text = sample.running.as_ref()?.text.is_some();
        (sample.snapshot.generation == generation && has_text != tracker.knows_text()).then_some(sample)
    }

    /// The counters of a backend's live workers and programs, and the files that it and they have on disk.
    fn in_flight(
        &mut self,
        pid: i32,
        backend: &ProbedBackend,
        server: &ProbedServer,
        began: u64,
    ) -> ProcessCounters {
        let mut sum = programs::started_since(pid, began).all;
        let mut owners = vec![SpillOwner::Process(backend.own_pid)];
        for &worker in self.workers_by_leader.get(&pid).into_iter().flatten() {
            if let (Some(mut reading), Some(entry)) = (counters::read(worker), self.entries.get(&worker)) {
                reading.counters.set_spill(spill_of(entry));
                reading.counters.workers_lived = monotonic().saturating_sub(entry.born);
                sum.merge(&reading.counters);
            }
            owners.extend(server.postmaster.own_pid_of(worker).map(SpillOwner::Process));
        }
        self.add_files(&owners, backend.slot, server, began, &mut sum);
        sum
    }

    /// Adds the owners' files that have been written since `began`. An open cursor's files are older, and not
    /// this statement's.
    fn add_files(
        &mut self,
        owners: &[SpillOwner],
        slot: u8,
        server: &ProbedServer,
        began: u64,
        sum: &mut ProcessCounters,
    ) {
        let files = self.spill.entry(slot).or_insert_with(|| SpillFiles::list(&server.postmaster));
        let since = self.clock.wall(began.saturating_sub(FILE_CLOCK_LAG_NANOS));
        for file in owners.iter().flat_map(|&owner| files.of(owner)).filter(|file| file.modified >= since) {
            sum[Metric::SpillFiles] += 1;
            sum[Metric::SpillBytes] += file.bytes;
        }
    }

    /// Looks at an executor. `None` unless it is in the middle of the message that the table has it in.
    pub fn sample_executor(
        &mut self,
        pid: i32,
        executor: &ProbedExecutor,
        server: &ProbedServer,
    ) -> Option<ExecutorSample> {
        let entry = self.entries.get(&pid)?;
        if monotonic().saturating_sub(entry.received_at) < MIN_AGE_NANOS {
            return None;
        }
        let snapshot = read_counters(pid, entry, server, self.probes)?.snapshot;
        if snapshot.ccnt != entry.ccnt {
            return None;
        }
        // The files of a shared scan name no process, so the first of its gang to be read shows them.
        let gang = SpillOwner::Statement { session: executor.session, ccnt: snapshot.ccnt };
        let both = [SpillOwner::Process(executor.own_pid), gang];
        let owners = if self.shown_shared.insert((executor.slot, gang)) { &both[..] } else { &both[..1] };
        // An executor that was found in the middle of a message has that moment for both. Its files and programs are older.
        let began = if entry.received_at == entry.born { 0 } else { entry.received_at };
        let programs = programs::started_since(pid, began);
        let mut in_flight = programs.all;
        self.add_files(owners, executor.slot, server, began, &mut in_flight);
        let worked =
            snapshot.counters[Metric::Cpu].saturating_sub(executor.tracker.latest().counters[Metric::Cpu]);
        let wait = read_wait(pid, entry, server);
        let nodes = self.plans.sample_executor((pid, wait), entry, &executor.tracker, &snapshot, server);
        Some(ExecutorSample {
            snapshot,
            in_flight,
            newest_program: programs.newest,
            received: entry.received_at,
            slice: read_slice(pid, server)?,
            waits_for_lock: worked < MAX_WAITING_CPU_NANOS
                && Title::of(pid).is_some_and(|title| title.waits_for_lock),
            network: read_network(pid, entry, server),
            sleepers: wait.into_iter().collect(),
            nodes,
        })
    }
}
