//! The eBPF source: the loaded programs, the servers that they follow, and the reading of their ring.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use aya::maps::{Array, MapData, RingBuf};
use aya_log::EbpfLogger;
use foldhash::{HashMap, HashSet};
use nix::time::ClockId;
use yagpcc_common::{Probe, ProbeGeneration, ProbeSet, Process, Server, limit, role};
use yagpcc_model::{ActivitySnapshot, CollectorStatus};
use yagpcc_target::{Binary, BinaryId, Postmaster, Target};
use yagpcc_tracker::Reporter;

use super::{
    adopt::Adoption,
    control::OverheadControl,
    crowd::CrowdPace,
    decode::ParsedRecord,
    error::EbpfError,
    firings::ProbeFirings,
    focus::Focus,
    format::RecordFormat,
    hooks::{HOOKS, Hook, HookGroup},
    kernel::Kernel,
    load::{KernelFeatures, load, take_map},
    outside::running_query_start,
    plans::PlanSampler,
    probed::{ProbedServer, ServerSlots},
    probes::Probes,
    processes::TrackedProcesses,
    sampled::SampledLevel,
    table::ProcessTable,
};
use crate::{
    clock::{SECOND, monotonic, nanos},
    observer::RecordObserver,
    source::{Source, SourceContext},
};

/// What the eBPF source is told when it is loaded.
pub struct EbpfSettings {
    pub max_processes: u32,
    /// `None` leaves the choice to the governor.
    pub fixed_probe_set: Option<ProbeSet>,
    /// The overhead budget, as a fraction of the host's CPU.
    pub budget: f64,
    pub features: KernelFeatures,
    /// How many nanoseconds a statement runs before its plan is read. `None` reads no plans.
    pub plans_after: Option<u64>,
    pub observer: Option<Arc<dyn RecordObserver>>,
}

/// The counts of all that can change the kernel's table of processes without making a record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct SilentChanges {
    pub generation: ProbeGeneration,
    pub dropped: u64,
    pub receives: u64,
}

/// A reading of the kernel's table that found every process idle.
#[derive(Clone, Copy)]
pub(super) struct IdleReading {
    pub at: u64,
    pub changes: SilentChanges,
}

/// What one round of samples leaves for the next.
#[derive(Default)]
pub(super) struct SamplingState {
    /// `None` if the last reading of the table left something open.
    pub all_idle: Option<IdleReading>,
    /// How many records the programs had written by then.
    pub records: u64,
    pub executors_sampled_at: u64,
    pub crowd: CrowdPace,
    /// The round found nothing going on.
    pub is_quiet: bool,
}

/// How long the uprobes stay on an executable after its last server has stopped. Removing them and attaching them
/// again can take seconds, in which a server that restarts would run unseen.
const RESTART_GRACE_NANOS: u64 = 5 * SECOND;

/// The status tells of an overhead from this many times the budget, since it is kept only on average.
const OVER_BUDGET_FROM: f64 = 1.2;

/// The executable of a server that has stopped, and may be restarting.
struct AwaitedBinary {
    binary: Arc<Binary>,
    /// The monotonic time at which its uprobes go.
    until: u64,
}

/// Follows servers with the eBPF programs. Dropping it detaches them.
pub struct EbpfSource {
    awaited: HashMap<BinaryId, AwaitedBinary>,
    pub kernel: Kernel,
    pub(super) probes: Probes,
    pub(super) control: OverheadControl,
    ring: RingBuf<MapData>,
    log: EbpfLogger<&'static dyn log::Log>,
    pub(super) table: ProcessTable,
    server_map: Array<MapData, Server>,
    pub(super) servers: ServerSlots,
    pub(super) processes: TrackedProcesses,
    pub(super) sampling: SamplingState,
    /// `None` at the other levels.
    pub(super) sampled: Option<SampledLevel>,
    pub(super) focus: Focus,
    /// When the probes were last suspended.
    suspended_at: u64,
    pub(super) plans: PlanSampler,
    observer: Option<Arc<dyn RecordObserver>>,
    read_through: u64,
}

impl EbpfSource {
    /// Loads the programs, and attaches those that need no server.
    pub fn load(settings: EbpfSettings) -> Result<Self, EbpfError> {
        let (mut ebpf, kernel) = load(settings.features, settings.max_processes, settings.fixed_probe_set)?;
        let log = EbpfLogger::init(&mut ebpf).map_err(|error| EbpfError::refused("the log map", &error))?;
        let ring = take_map(&mut ebpf, "RECORDS")?;
        let table = ProcessTable::new(take_map(&mut ebpf, "PROCESSES")?);
        let server_map = take_map(&mut ebpf, "SERVERS")?;
        let focused = take_map(&mut ebpf, "FOCUSED")?;
        let control = OverheadControl::new(settings.fixed_probe_set, settings.budget, monotonic());
        let probe_set = settings.fixed_probe_set.unwrap_or(ProbeSet::Nested);
        let probes = Probes::new(ebpf, kernel, probe_set, control.tick_nanos())?;
        Ok(Self {
            kernel,
            log,
            ring,
            table,
            server_map,
            focus: Focus::new(focused, &probes, control.budget_cpus(), monotonic()),
            probes,
            control,
            sampled: None,
            suspended_at: 0,
            servers: ServerSlots::default(),
            awaited: HashMap::default(),
            processes: TrackedProcesses::default(),
            sampling: SamplingState::default(),
            plans: PlanSampler::new(settings.plans_after),
            observer: settings.observer,
            read_through: 0,
        })
    }

    /// The ring's descriptor, which becomes readable when the programs ask for attention.
    pub fn ring(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }

    /// Has the programs follow a server, or renews what they know of one that they follow. The
    /// processes that it has already need [`Self::adopt_processes`].
    pub fn watch(&mut self, postmaster: &Postmaster, target: Target) -> Result<(), EbpfError> {
        let refused = |what: &str, cause: &str| EbpfError::Refused { what: what.into(), cause: cause.into() };
        let known_slot = self.servers.find(postmaster.pid).map(|(slot, _)| slot);
        let slot = known_slot
            .or_else(|| self.servers.free_slot())
            .ok_or_else(|| refused("another server", "256 are watched already"))?;
        self.server_map
            .set(slot.into(), target.server, 0)
            .map_err(|error| EbpfError::refused("a server's entry", &error))?;
        if let Some(observer) = &self.observer {
            observer.on_server(slot, postmaster, &target);
        }
        let format = RecordFormat::new(postmaster, &target, &self.kernel);
        let records = self.servers.take(slot).map(|before| before.records).unwrap_or_default();
        self.servers.insert(
            slot,
            ProbedServer { postmaster: postmaster.clone(), target, format, records, has_stopped: false },
        );

        let entry = Process { born: monotonic(), server: slot, role: role::POSTMASTER, ..Process::default() };
        let mut result = self.sync_binaries();
        let was_added = result.is_ok() && self.table.add(postmaster.pid, entry);
        if known_slot.is_some() {
            return result;
        }
        if was_added {
            self.control.on_new_server(&self.probes);
            return Ok(());
        }
        if result.is_ok() {
            result = Err(refused("the postmaster", "the table is full"));
        }
        self.servers.take(slot);
        self.sync_binaries()?;
        result
    }

    pub fn on_server_stopped(&mut self, postmaster: i32) {
        self.sampling.all_idle = None;
        self.table.remove(postmaster);
        self.servers.mark_stopped(postmaster);
    }

    /// Leaves the uprobes on the executable of a server that has stopped, for a while.
    pub(super) fn await_restart(&mut self, binary: Arc<Binary>) {
        self.awaited.insert(binary.id, AwaitedBinary { binary, until: monotonic() + RESTART_GRACE_NANOS });
    }

    /// Detaches from the executables whose servers have not come back.
    fn give_up_restarts(&mut self, now: u64) {
        let has_expired = self.awaited.extract_if(|_, awaited| awaited.until <= now).count() != 0;
        if has_expired && let Err(error) = self.sync_binaries() {
            tracing::warn!("{error}");
        }
    }

    /// Keeps the uprobes on the executables of the probed servers and of those just stopped, and on no others.
    fn sync_binaries(&mut self) -> Result<(), EbpfError> {
        let targets = || self.servers.iter().map(|(_, server)| &server.target);
        let awaited = self.awaited.values().map(|awaited| &awaited.binary);
        let binaries = awaited.chain(targets().map(|target| &target.binary));
        let by_id: HashMap<_, _> = binaries.map(|binary| (binary.id, binary)).collect();
        // The executors of a short statement, on all their hosts, could not be joined from samples.
        let has_greenplum = targets().any(|target| target.product.is_greenplum());
        self.control
            .set_floor(if has_greenplum { ProbeSet::Lean } else { ProbeSet::Sampled }, &mut self.probes);
        self.probes.set_counts_packets(targets().any(|target| target.server.greenplum.counted_header != 0));
        self.probes.set_binaries(by_id.into_values().map(Arc::clone).collect())
    }

    /// Begins to follow the servers' processes that the fork hook did not see.
    pub fn adopt_processes(&mut self, out: &mut Reporter) {
        self.sampling.all_idle = None;
        self.drain(out);
        let probes = self.probes.state();
        for (slot, server) in self.servers.iter().filter(|(_, server)| !server.has_stopped) {
            Adoption { server, probes, processes: &mut self.processes, out }
                .adopt_children(slot, &mut self.table);
        }
    }

    /// The clients' backends that are followed in a server, by the pids that it knows.
    pub fn backends_of(&self, postmaster: i32) -> HashSet<i32> {
        let slot = self.servers.find(postmaster).map(|(slot, _)| slot);
        let backends = self.processes.backends.values();
        backends.filter(|backend| Some(backend.slot) == slot).map(|backend| backend.own_pid).collect()
    }

    /// The epoch that a probed server has now.
    pub fn epoch_of(&self, postmaster: i32) -> Option<i32> {
        self.servers.find(postmaster).map(|(_, server)| server.target.epoch.current())
    }

    /// The probe set with which a server is followed, or `None` if the probes do not follow it.
    pub fn probe_set_of(&self, postmaster: i32) -> Option<ProbeSet> {
        let (_, server) = self.servers.find(postmaster)?;
        Some(self.probes.probe_set().min(server.format.max_probe_set))
    }

    /// How often each probe that should fire in a server has done so.
    pub fn firings_of(&self, postmaster: i32) -> ProbeFirings {
        let (Some((_, server)), Some(probe_set)) =
            (self.servers.find(postmaster), self.probe_set_of(postmaster))
        else {
            return ProbeFirings::new();
        };
        let expected =
            HOOKS.iter().filter(|hook| self.probes.applies(hook) && should_fire(hook, server, probe_set));
        expected.filter_map(|hook| Some((hook.probe, server.records.firings_of(hook.probe)?))).collect()
    }

    /// Whether the probes follow the backends of the agent's own connections. They do not if those found the table full.
    pub fn follows_own_backends(&self, snapshot: &ActivitySnapshot) -> bool {
        let Some((slot, _)) = self.servers.find(snapshot.postmaster) else { return false };
        let mut own = snapshot.rows.iter().filter(|row| row.own);
        own.all(|row| self.processes.host_pid(slot, row.login.pid).is_some())
    }

    /// The pids that may be about to become postmasters.
    pub fn take_starting(&mut self) -> Vec<i32> {
        std::mem::take(&mut self.processes.starting)
    }

    /// Applies the records that are in the ring, and says whether it has emptied it. It stops after a
    /// ringful, so that nothing else starves when they come faster than they can be read.
    pub(super) fn drain(&mut self, out: &mut Reporter) -> bool {
        self.follow_probes(out);
        let mut began = None;
        let mut bytes_read = 0;
        while bytes_read <= limit::RING as usize
            && let Some(bytes) = self.ring.next()
        {
            began.get_or_insert_with(|| nanos(ClockId::CLOCK_THREAD_CPUTIME_ID));
            if let Some(observer) = &self.observer {
                observer.on_record(&bytes);
            }
            if let Some(ParsedRecord { record, .. }) = ParsedRecord::new(&bytes)
                && let Some(server) = self.servers.get_mut(record.server)
            {
                server.records.add(record);
            }
            self.processes.on_record(&bytes, |slot| Some(&self.servers.get(slot)?.format), out);
            bytes_read += bytes.len();
            self.control.meter.work.records += 1;
        }
        if let Some(began) = began {
            self.control.meter.work.reading += nanos(ClockId::CLOCK_THREAD_CPUTIME_ID) - began;
        }
        bytes_read <= limit::RING as usize
    }

    /// The time of the last tick that emptied the ring.
    pub const fn read_through(&self) -> u64 {
        self.read_through
    }

    /// Changes the probe set, or with `None` leaves it to the governor.
    pub fn configure(&mut self, fixed_probe_set: Option<ProbeSet>, budget: f64) {
        if let Err(error) = self.probes.load_for(fixed_probe_set) {
            tracing::warn!("{error}");
        }
        self.focus.set_programs(&self.probes);
        self.control.configure(fixed_probe_set, budget, &mut self.probes);
        self.focus.set_budget(self.control.budget_cpus());
    }

    /// How many records have not fitted in the ring, as of the governor's last step.
    pub const fn dropped(&self) -> u64 {
        self.control.stats().dropped
    }

    /// Lets the governor act, and says whether the status may have changed. `own_cpu` is the CPU time of the
    /// agent and its connections.
    pub fn govern(&mut self, now: u64, own_cpu: u64) -> bool {
        let has_changed = self.control.step(&mut self.probes, now, own_cpu);
        if has_changed || self.probes.misses_errors() {
            for backend in self.processes.backends.values_mut() {
                let Some(server) = self.servers.get(backend.slot) else { continue };
                let is_blind = server.format.capabilities.blind_to_errors;
                backend
                    .tracker
                    .set_blind_to_errors(is_blind || self.probes.misses_errors_of(&server.target.binary));
            }
        }
        has_changed
    }

    /// Leaves what the agent has used until `now` out of the budget, as in starting up.
    pub const fn skip_to(&mut self, now: u64) {
        self.control.skip_to(now);
    }

    /// What the probes have cost since the last call, in nanoseconds.
    pub fn take_probe_cost(&mut self) -> f64 {
        self.control.take_probe_cost(&self.probes)
    }

    /// Notes that some server's statements do not fire the probe on their starts.
    pub fn on_silent_statement_probe(&mut self) {
        self.control.do_without_statement_probe();
    }

    /// The status, for an agent that costs that fraction of the host's CPU in all.
    pub fn status(&self, overhead: f64) -> CollectorStatus {
        let mut status = CollectorStatus { overhead, ..self.control.status(&self.probes) };
        if let Some(sampled) = &self.sampled {
            let percent = sampled.share() * 100.0;
            status.reason =
                format!("{}; short statements are estimated from {percent:.1}% of the time", status.reason);
        }
        if overhead > OVER_BUDGET_FROM * status.budget
            && let Some(why) = self.control.why_over_budget(&self.probes)
        {
            status.reason = format!("{}; the agent is over the budget, {why}", status.reason);
        }
        status
    }

    /// Detaches every probe that a plain statement would hit.
    pub fn suspend(&mut self, out: &mut Reporter) {
        self.interrupt_window(out);
        self.probes.suspend();
        self.drain(out);
        self.suspended_at = monotonic();
    }

    /// Attaches the probes again, and tells each tracker what it has missed.
    pub fn resume(&mut self, out: &mut Reporter) {
        self.drain(out);
        let now = monotonic();
        self.control.skip_by(now - self.suspended_at);
        self.postpone_sampling(now - self.suspended_at);
        if let Err(error) = self.probes.resume() {
            tracing::error!("statements go unseen until the probes can be attached again: {error}");
            self.control.retry_later(self.probes.probe_set(), now);
        }
        for executor in self.processes.executors.values_mut() {
            executor.tracker.on_gap(out);
        }
        for (&pid, backend) in &mut self.processes.backends {
            if let Some(entry) = self.table.get(pid)
                && let Some(server) = self.servers.get(backend.slot)
                && let Some(query_start) = running_query_start(pid, &entry, server)
                && backend.tracker.is_running_statement(query_start)
            {
                backend.tracker.on_gap_within_statement(out);
            } else {
                backend.tracker.on_gap(now, out);
            }
        }
    }
}

/// Whether the hook fires for some statements of a server that is followed with this probe set.
fn should_fire(hook: &Hook, server: &ProbedServer, probe_set: ProbeSet) -> bool {
    let is_known_to_be_silent = hook.probe == Probe::Error && server.format.capabilities.blind_to_errors;
    match hook.group {
        HookGroup::Sockets | HookGroup::Syscalls => probe_set == ProbeSet::Lean,
        HookGroup::Rare => hook.applies_to(&server.target.binary) && !is_known_to_be_silent,
        HookGroup::Detail(from) => probe_set >= from && hook.applies_to(&server.target.binary),
        HookGroup::Lifecycle | HookGroup::Packets | HookGroup::StandIns | HookGroup::Ticks => false,
    }
}

impl Source for EbpfSource {
    fn tick(&mut self, context: &mut SourceContext) {
        if self.drain(context.out) {
            self.read_through = context.now;
        }
        self.run_sampled_level(context.now, context.out);
        let is_too_hot = self.control.take_nested_overspend();
        self.trim_focus(is_too_hot, context.now, context.out);
    }

    fn housekeeping(&mut self, context: &mut SourceContext) {
        self.give_up_restarts(context.now);
        self.log.flush();
        self.probes.detach_unwanted();
        if let Err(error) = self.probes.calibrate_clock() {
            tracing::warn!("CPU times may drift: {error}");
        }
    }

    /// Passes on the names of roles. It also finds the agent's own sessions, and the Greenplum sessions whose ids have
    /// changed while they were idle.
    fn on_activity(&mut self, snapshot: &ActivitySnapshot, context: &mut SourceContext) {
        let Some((slot, server)) = self.servers.find(snapshot.postmaster) else { return };
        let is_greenplum = server.postmaster.product.is_greenplum();
        if !snapshot.roles.roles.is_empty()
            && let Some(server) = self.servers.get_mut(slot)
            && !Arc::ptr_eq(&server.format.roles, &snapshot.roles)
        {
            server.format.roles = Arc::clone(&snapshot.roles);
            for backend in self.processes.backends.values_mut().filter(|backend| backend.slot == slot) {
                backend.tracker.on_directory(&snapshot.roles);
            }
        }
        for row in snapshot.rows.iter().filter(|row| is_greenplum || row.own) {
            if let Some(pid) = self.processes.host_pid(slot, row.login.pid)
                && let Some(backend) = self.processes.backends.get_mut(&pid)
            {
                if row.own {
                    backend.tracker.mark_own();
                }
                if is_greenplum {
                    backend.tracker.on_polled_session_id(row.session, context.out);
                }
            }
        }
    }

    fn close(&mut self, out: &mut Reporter) {
        self.drain(out);
        self.end_sampled_level(out);
        for (_, executor) in self.processes.executors.drain() {
            executor.tracker.close(out);
        }
        for (_, backend) in self.processes.backends.drain() {
            backend.tracker.close(out);
        }
    }
}
