//! Keeps the right probes attached for the probe set, and moves between probe sets without a gap.
//!
//! The new probe set's probes are attached first, then the generation changes, and only then do the old
//! ones go. At `sampled` the socket hooks are attached only while a window is open. The kernel detaches everything when the agent dies.

use std::{
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::Arc,
    thread,
};

use aya::{
    Ebpf,
    maps::{Array, MapData, PerCpuArray},
    programs::{
        Program, ProgramError, TestRun, TestRunOptions,
        perf_event::{PerfEventConfig, PerfEventScope, SamplePolicy, SoftwareEvent},
        uprobe::{UProbeAttachLocation, UProbeScope},
    },
};
use foldhash::HashMap;
use nix::time::ClockId;
use yagpcc_common::{Probe, ProbeGeneration, ProbeSet, Process, SOCKET_GRACE_NANOS, Stats, Window, setting};
use yagpcc_model::ProbeStatus;
use yagpcc_target::{Binary, FileId, ObjectFile};

use super::{
    error::EbpfError,
    hooks::{HOOKS, Hook, HookGroup, hook_of},
    kernel::Kernel,
    load::{CLOCK_PROGRAM, KernelFeatures, load, load_program, load_programs, take_map},
    storms::Storm,
};
use crate::clock::{monotonic, nanos};

/// Detaches its probe when dropped.
type AttachedProbe = Box<dyn Send>;

/// Which probes are attached at one time.
#[derive(Clone, Copy, Debug)]
pub struct ProbeState {
    pub generation: ProbeGeneration,
    pub window: Window,
}

impl ProbeState {
    /// When a process received the request that it is working on, if the socket hooks have followed it since.
    pub fn received(self, entry: &Process) -> Option<u64> {
        (entry.received_at != 0 && self.window.continues(entry.window)).then_some(entry.received_at)
    }
}

/// The loaded programs, and those of them that are attached.
pub struct Probes {
    ebpf: Ebpf,
    kernel: Kernel,
    settings: Array<MapData, u64>,
    /// What the clock program last found: the drift between the clocks, and the stolen time.
    clock_reading: Array<MapData, [u64; 2]>,
    stats: PerCpuArray<MapData, Stats>,
    binaries: Vec<Arc<Binary>>,
    links: HashMap<(Probe, Option<FileId>), AttachedProbe>,
    /// Threads that are closing links. Each takes an RCU grace period or two.
    detaching: Vec<(Probe, thread::JoinHandle<()>)>,
    generation: ProbeGeneration,
    window: Window,
    /// The window that was opened last.
    last_window: Window,
    /// The CPU time between two ticks, from when they are next attached.
    tick_nanos: u64,
    /// What the probes on errors are detached for.
    storm: Storm,
    /// Until when the socket hooks stay although the probe set has no use for them.
    sockets_until: u64,
    suspended: bool,
    /// Some server needs its datagrams counted.
    counts_packets: bool,
    single_stepped: [bool; Probe::COUNT],
}

impl Probes {
    pub fn new(
        mut ebpf: Ebpf,
        kernel: Kernel,
        probe_set: ProbeSet,
        tick_nanos: u64,
    ) -> Result<Self, EbpfError> {
        let mut probes = Self {
            settings: take_map(&mut ebpf, "SETTINGS")?,
            clock_reading: take_map(&mut ebpf, "CLOCK_READING")?,
            stats: take_map(&mut ebpf, "STATS")?,
            ebpf,
            kernel,
            binaries: Vec::new(),
            links: HashMap::default(),
            detaching: Vec::new(),
            generation: ProbeGeneration::default(),
            window: Window::default(),
            last_window: Window::default(),
            tick_nanos,
            storm: Storm::None,
            sockets_until: 0,
            suspended: false,
            counts_packets: false,
            single_stepped: [false; Probe::COUNT],
        };
        probes.calibrate_clock()?;
        probes.change_to(probe_set)?;
        probes.sockets_until = 0;
        Ok(probes)
    }

    pub const fn generation(&self) -> ProbeGeneration {
        self.generation
    }

    pub const fn state(&self) -> ProbeState {
        ProbeState { generation: self.generation, window: self.window }
    }

    pub const fn set_tick_nanos(&mut self, nanos: u64) {
        self.tick_nanos = nanos;
    }

    /// Gives the ticks another period at once. On an error they stay as they were.
    pub fn retime_ticks(&mut self, nanos: u64) -> Result<(), ProgramError> {
        let key = (Probe::Tick, None);
        if self.links.contains_key(&key) {
            let link = self.attach_ticks(hook_of(Probe::Tick), nanos)?;
            self.links.insert(key, link);
        }
        self.tick_nanos = nanos;
        Ok(())
    }

    pub const fn tick_nanos(&self) -> u64 {
        self.tick_nanos
    }

    pub const fn storm(&self) -> Storm {
        self.storm
    }

    /// Whether a storm has left that executable with no probe on errors.
    pub fn misses_errors_of(&self, binary: &Binary) -> bool {
        match self.storm {
            Storm::None => false,
            Storm::Messages => !hook_of(Probe::Recovery).applies_to(binary),
            Storm::Errors => true,
        }
    }

    pub fn misses_errors(&self) -> bool {
        self.binaries.iter().any(|binary| self.misses_errors_of(binary))
    }

    pub const fn probe_set(&self) -> ProbeSet {
        self.generation.probe_set()
    }

    /// Whether the kernel has to single-step the probed instruction in some server.
    pub const fn is_single_stepped(&self, probe: Probe) -> bool {
        self.single_stepped[probe as usize]
    }

    /// Whether any probe set would attach it, for the servers that are watched now.
    pub fn applies(&self, hook: &Hook) -> bool {
        match hook.group {
            HookGroup::Lifecycle | HookGroup::Ticks => true,
            HookGroup::Sockets => self.kernel.has_socket_tracepoints,
            HookGroup::Syscalls => !self.kernel.has_socket_tracepoints,
            HookGroup::Packets => self.counts_packets,
            HookGroup::Rare | HookGroup::StandIns | HookGroup::Detail(_) => {
                self.binaries.iter().any(|binary| hook.applies_to(binary))
            }
        }
    }

    /// Says whether datagrams are to be counted. It takes effect with the next [`Self::set_binaries`].
    pub const fn set_counts_packets(&mut self, counts_packets: bool) {
        self.counts_packets = counts_packets;
    }

    /// Makes these the executables that uprobes attach to.
    pub fn set_binaries(&mut self, binaries: Vec<Arc<Binary>>) -> Result<(), EbpfError> {
        self.single_stepped = HOOKS.map(|hook| {
            let probed = binaries.iter().filter(|binary| hook.applies_to(binary));
            probed.flat_map(|binary| binary.sites(hook.probe)).any(|site| site.is_single_stepped)
        });
        self.binaries = binaries;
        self.attach_wanted(self.probe_set())?;
        self.detach_unwanted();
        Ok(())
    }

    fn set(&mut self, setting: u32, value: u32) -> Result<(), EbpfError> {
        self.settings
            .set(setting, u64::from(value), 0)
            .map_err(|error| EbpfError::refused("a setting", &error))
    }

    fn set_window(&mut self, window: Window) -> Result<(), EbpfError> {
        self.set(setting::WINDOW, window.0)?;
        self.window = window;
        if window.is_open() {
            self.last_window = window;
        }
        Ok(())
    }

    /// Changes to a probe set, in a new generation. On an error the probe set stays as it was.
    pub fn change_to(&mut self, probe_set: ProbeSet) -> Result<(), EbpfError> {
        let is_sampled = probe_set == ProbeSet::Sampled;
        if !is_sampled {
            self.storm = Storm::None;
        }
        self.attach_wanted(probe_set)?;
        if !is_sampled && !self.window.is_open() {
            self.set_window(self.last_window.next())?;
        }
        let generation = self.generation.changed_to(probe_set);
        self.set(setting::GENERATION, generation.0)?;
        if self.generation.probe_set() <= ProbeSet::Lean {
            self.sockets_until = monotonic() + SOCKET_GRACE_NANOS;
        }
        self.generation = generation;
        if is_sampled {
            self.set_window(Window::CLOSED)?;
        }
        self.detach_unwanted();
        Ok(())
    }

    /// Keeps the socket hooks for a while longer, if they have not gone yet.
    pub fn keep_sockets(&mut self, now: u64) {
        if now < self.sockets_until {
            self.sockets_until = now + SOCKET_GRACE_NANOS;
        }
    }

    /// Attaches the socket hooks at `sampled`, until [`Self::close_window`].
    pub fn open_window(&mut self) -> Result<(), EbpfError> {
        self.attach_wanted(ProbeSet::Lean)?;
        self.set_window(self.last_window.next())
    }

    /// Detaches the socket hooks. That waits for no grace period, so it needs no thread.
    pub fn close_window(&mut self) -> Result<(), EbpfError> {
        self.set_window(Window::CLOSED)?;
        self.links.retain(|&(probe, _), _| {
            !matches!(hook_of(probe).group, HookGroup::Sockets | HookGroup::Syscalls)
        });
        Ok(())
    }

    /// Detaches the probes on errors that the storm makes too dear, and attaches the others again.
    pub fn shed_for(&mut self, storm: Storm) -> Result<(), EbpfError> {
        self.storm = storm;
        self.detach_unwanted();
        self.attach_wanted(self.probe_set())
    }

    /// Removes every probe that a plain statement would hit, and returns once they are gone.
    pub fn suspend(&mut self) {
        self.suspended = true;
        if self.probe_set() == ProbeSet::Sampled {
            // The hooks go below, whatever the setting says.
            let _ = self.close_window();
        }
        self.detach_unwanted();
        for (_, thread) in self.detaching.drain(..) {
            let _ = thread.join();
        }
    }

    pub fn resume(&mut self) -> Result<(), EbpfError> {
        self.suspended = false;
        self.change_to(self.generation.probe_set())
    }

    /// Loads the programs that a fixed probe set still lacks, or with `None` those of every probe set.
    pub fn load_for(&mut self, fixed: Option<ProbeSet>) -> Result<(), EbpfError> {
        load_programs(&mut self.ebpf, &self.kernel, fixed)
    }

    /// A second descriptor of a loaded program.
    pub fn program(&self, name: &str) -> Option<OwnedFd> {
        self.ebpf.program(name)?.fd().ok()?.as_fd().try_clone_to_owned().ok()
    }

    /// The hooks that a probe set needs now, each uprobe once for each binary.
    fn wanted(&self, probe_set: ProbeSet) -> Vec<(&'static Hook, Option<Arc<Binary>>)> {
        let is_lean = |binary: &Arc<Binary>| probe_set.min(binary.max_probe_set()) == ProbeSet::Lean;
        let is_sampled = probe_set == ProbeSet::Sampled;
        let are_kept = if is_sampled { self.window.is_open() } else { monotonic() < self.sockets_until };
        let sockets = self.binaries.iter().any(is_lean) || (!self.binaries.is_empty() && are_kept);
        let hooks = HOOKS.iter().filter(|hook| self.applies(hook)).filter(|hook| match hook.group {
            _ if self.storm.sheds(hook.probe) => false,
            HookGroup::Rare | HookGroup::Lifecycle => true,
            HookGroup::StandIns => is_sampled,
            _ if self.suspended => false,
            HookGroup::Sockets | HookGroup::Syscalls => sockets,
            HookGroup::Packets => true,
            HookGroup::Ticks => is_sampled && !self.binaries.is_empty(),
            HookGroup::Detail(from) => probe_set >= from,
        });
        let mut wanted = Vec::new();
        for hook in hooks {
            if hook.is_uprobe() {
                let binaries = self.binaries.iter().filter(|binary| hook.applies_to(binary));
                wanted.extend(binaries.map(|binary| (hook, Some(Arc::clone(binary)))));
            } else {
                wanted.push((hook, None));
            }
        }
        wanted
    }

    fn attach_wanted(&mut self, probe_set: ProbeSet) -> Result<(), EbpfError> {
        for (hook, binary) in self.wanted(probe_set) {
            let key = (hook.probe, binary.as_ref().map(|binary| binary.file_of(hook.probe).id));
            if !self.links.contains_key(&key) {
                // A probe that is attached twice would report everything twice.
                for (_, thread) in self.detaching.extract_if(.., |(probe, _)| *probe == hook.probe) {
                    let _ = thread.join();
                }
                // A server that allows no uprobes on statements needs the hooks of `lean` at `detail` too.
                if let Some(program) = self.ebpf.program_mut(hook.program) {
                    load_program(hook.program, program)?;
                }
                let link = self.attach(hook, binary.as_deref());
                self.links.insert(
                    key,
                    link.map_err(|error| EbpfError::refused(format!("a probe on {}", hook.point), &error))?,
                );
            }
        }
        Ok(())
    }

    fn attach(&mut self, hook: &Hook, binary: Option<&Binary>) -> Result<AttachedProbe, ProgramError> {
        if let Some(binary) = binary {
            let file = binary.file_of(hook.probe);
            let sites = binary.sites(hook.probe).iter();
            let links = sites.map(|site| self.attach_uprobe(hook.program_at(site.kind), file, site.offset));
            return Ok(Box::new(links.collect::<Result<Vec<_>, _>>()?));
        }
        if hook.group == HookGroup::Ticks {
            return self.attach_ticks(hook, self.tick_nanos);
        }
        let Some(Program::RawTracePoint(program)) = self.ebpf.program_mut(hook.program) else {
            return Err(ProgramError::UnexpectedProgramType);
        };
        let id = program.attach(hook.point)?;
        Ok(Box::new(program.take_link(id)?))
    }

    fn attach_ticks(&mut self, hook: &Hook, nanos: u64) -> Result<AttachedProbe, ProgramError> {
        let Some(Program::PerfEvent(program)) = self.ebpf.program_mut(hook.program) else {
            return Err(ProgramError::UnexpectedProgramType);
        };
        let mut links = Vec::new();
        for cpu in aya::util::online_cpus().map_err(|(_, error)| error)? {
            let clock = PerfEventConfig::Software(SoftwareEvent::CpuClock);
            let scope = PerfEventScope::AllProcessesOneCpu { cpu };
            let id = program.attach(clock, scope, SamplePolicy::Period(nanos), false)?;
            links.push(program.take_link(id)?);
        }
        Ok(Box::new(links))
    }

    fn attach_uprobe(
        &mut self,
        name: &str,
        file: &ObjectFile,
        offset: u64,
    ) -> Result<AttachedProbe, ProgramError> {
        let Some(Program::UProbe(program)) = self.ebpf.program_mut(name) else {
            return Err(ProgramError::UnexpectedProgramType);
        };
        let location = UProbeAttachLocation::AbsoluteOffset(offset);
        let id = program.attach(location, file.path(), UProbeScope::AllProcesses)?;
        Ok(Box::new(program.take_link(id)?))
    }

    /// Begins to detach the probes that are no longer needed, on other threads.
    pub fn detach_unwanted(&mut self) {
        let wanted = self.wanted(self.generation.probe_set());
        let wanted: Vec<_> = wanted
            .iter()
            .map(|(hook, binary)| (hook.probe, binary.as_ref().map(|binary| binary.file_of(hook.probe).id)))
            .collect();
        self.detaching.retain(|(_, thread)| !thread.is_finished());
        for ((probe, _), link) in self.links.extract_if(|key, _| !wanted.contains(key)) {
            // If no thread can be had, the link is dropped here with the closure.
            let thread = thread::Builder::new().name("detach".into()).spawn(move || drop(link));
            self.detaching.extend(thread.ok().map(|thread| (probe, thread)));
        }
    }

    /// Measures the monotonic clock minus the scheduler's, which drifts.
    pub fn calibrate_clock(&mut self) -> Result<(), EbpfError> {
        if !self.kernel.has_exact_cpu_time() {
            return Ok(());
        }
        let Some(Program::SocketFilter(program)) = self.ebpf.program(CLOCK_PROGRAM) else {
            return Ok(());
        };
        let mut least = i64::MAX;
        for _ in 0..3 {
            // Asking for our own CPU time makes the kernel set this CPU's run queue clock.
            nanos(ClockId::CLOCK_THREAD_CPUTIME_ID);
            let ran = program.test_run(TestRunOptions {
                data_in: Some(&[0; 64]),
                repeat: 1,
                ..TestRunOptions::default()
            });
            ran.map_err(|error| EbpfError::refused("a test run", &error))?;
            least = least.min(self.clock_reading.get(&0, 0).map_or(least, |[drift, _]| drift.cast_signed()));
        }
        self.settings
            .set(setting::CLOCK_SKEW, least.cast_unsigned(), 0)
            .map_err(|error| EbpfError::refused("a setting", &error))
    }

    /// The programs' counts, summed over the CPUs.
    pub fn stats(&self) -> Stats {
        let mut sum = Stats::default();
        for cpu in self.stats.get(&0, 0).iter().flat_map(|values| values.iter()) {
            let parts: &[u64] = bytemuck::cast_slice(std::slice::from_ref(cpu));
            let sums: &mut [u64] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut sum));
            for (sum, part) in sums.iter_mut().zip(parts) {
                *sum += part;
            }
        }
        sum
    }

    /// Hits that the kernel skipped because the same program was preempted on that CPU.
    pub fn skipped_hits(&self) -> u64 {
        let misses = |hook: &Hook| {
            let fd = self.ebpf.program(hook.program)?.fd().ok()?.as_fd().as_raw_fd();
            let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).ok()?;
            info.lines().find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse::<u64>().ok())
        };
        HOOKS
            .iter()
            .filter(|hook| !hook.is_uprobe() && hook.group != HookGroup::Ticks)
            .filter_map(misses)
            .sum()
    }

    /// The state of each probe that applies to the watched servers.
    pub fn status(&self, stats: &Stats) -> Vec<ProbeStatus> {
        let status = |hook: &Hook| ProbeStatus {
            name: hook.point,
            yields: hook.yields,
            is_for_clusters: matches!(hook.probe, Probe::Teardown | Probe::DistributedEnd)
                || hook.group == HookGroup::Packets,
            attached: self.links.keys().any(|(probe, _)| *probe == hook.probe),
            hits: stats.hits[hook.probe as usize],
        };
        let is_sampled = self.probe_set() == ProbeSet::Sampled;
        let is_listed = |hook: &&Hook| {
            let is_of_sampled = matches!(hook.group, HookGroup::StandIns | HookGroup::Ticks);
            self.applies(hook) && (is_sampled || !is_of_sampled)
        };
        HOOKS.iter().filter(is_listed).map(status).collect()
    }
}

/// Loads the programs, and returns the nanoseconds that they find the host to have stolen from the calling
/// thread's CPU. It lets a test hold that against the kernel's own figure.
pub fn read_stolen_time(features: KernelFeatures) -> Result<u64, EbpfError> {
    let (ebpf, kernel) = load(features, Process::CAPACITY, Some(ProbeSet::Lean))?;
    let probes = Probes::new(ebpf, kernel, ProbeSet::Lean, 0)?;
    Ok(probes.clock_reading.get(&0, 0).map_or(0, |[_, stolen]| stolen))
}
