//! Keeps the right probes attached for the tier, and moves between tiers without a gap.
//!
//! The new tier's probes are attached first, then the mode changes, and only then do the old
//! ones go. The kernel detaches everything when the agent dies.

use std::{
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
    thread,
};

use aya::{
    Ebpf,
    maps::{Array, MapData, PerCpuArray},
    programs::{
        Program, ProgramError, TestRun, TestRunOptions,
        uprobe::{UProbeAttachLocation, UProbeScope},
    },
};
use foldhash::HashMap;
use nix::time::ClockId;
use yagpcc_common::{Probe, ProbeGeneration, ProbeSet, Stats, setting};
use yagpcc_model::ProbeStatus;
use yagpcc_target::{Binary, BinaryId};
use yagpcc_tracker::output::{monotonic, nanos};

use super::{
    EbpfError,
    hooks::{Group, HOOKS, Hook},
    kernel::Kernel,
    load::{CLOCK_PROGRAM, take_map},
};

/// A backend that went idle just before the uprobes arrived still owes its send. The socket hooks
/// stay this long to see it.
const SOCKET_GRACE_NANOS: u64 = 1_000_000_000;

/// Detaches its probe when dropped.
type Link = Box<dyn Send>;

pub struct Probes {
    ebpf: Ebpf,
    kernel: Kernel,
    settings: Array<MapData, u64>,
    clock_reading: Array<MapData, [u64; 2]>,
    stats: PerCpuArray<MapData, Stats>,
    binaries: Vec<Arc<Binary>>,
    links: HashMap<(Probe, Option<BinaryId>), Link>,
    /// Threads that are closing links. Each takes an RCU grace period or two.
    detaching: Vec<(Probe, thread::JoinHandle<()>)>,
    mode: ProbeGeneration,
    sockets_until: u64,
    suspended: bool,
    counts_packets: bool,
    single_stepped: [bool; Probe::COUNT],
}

impl Probes {
    pub fn new(mut ebpf: Ebpf, kernel: Kernel, tier: ProbeSet) -> Result<Self, EbpfError> {
        let mut probes = Self {
            settings: take_map(&mut ebpf, "SETTINGS")?,
            clock_reading: take_map(&mut ebpf, "CLOCK_READING")?,
            stats: take_map(&mut ebpf, "STATS")?,
            ebpf,
            kernel,
            binaries: Vec::new(),
            links: HashMap::default(),
            detaching: Vec::new(),
            mode: ProbeGeneration::default(),
            sockets_until: 0,
            suspended: false,
            counts_packets: false,
            single_stepped: [false; Probe::COUNT],
        };
        probes.calibrate_clock()?;
        probes.set_tier(tier)?;
        probes.sockets_until = 0;
        Ok(probes)
    }

    pub const fn mode(&self) -> ProbeGeneration {
        self.mode
    }

    /// Whether the kernel has to single-step the probed instruction in some server.
    pub const fn is_single_stepped(&self, probe: Probe) -> bool {
        self.single_stepped[probe as usize]
    }

    /// Whether any tier would attach it, for the servers that are watched now.
    pub fn applies(&self, hook: &Hook) -> bool {
        match hook.group {
            Group::Lifecycle => true,
            Group::Sockets => self.kernel.has_socket_tracepoints,
            Group::Syscalls => !self.kernel.has_socket_tracepoints,
            Group::Packets => self.counts_packets,
            Group::Rare | Group::Detail(_) => self.binaries.iter().any(|binary| hook.applies_to(binary)),
        }
    }

    /// Makes these the executables that uprobes attach to.
    pub fn set_binaries(
        &mut self,
        binaries: Vec<Arc<Binary>>,
        counts_packets: bool,
    ) -> Result<(), EbpfError> {
        self.single_stepped = HOOKS.map(|hook| {
            let probed = binaries.iter().filter(|binary| hook.applies_to(binary));
            probed.flat_map(|binary| binary.sites(hook.probe)).any(|site| site.is_single_stepped)
        });
        (self.binaries, self.counts_packets) = (binaries, counts_packets);
        self.attach_wanted(self.mode.probe_set())?;
        self.detach_unwanted();
        Ok(())
    }

    /// On an error the tier stays as it was.
    pub fn set_tier(&mut self, tier: ProbeSet) -> Result<(), EbpfError> {
        self.attach_wanted(tier)?;
        let mode = self.mode.changed_to(tier);
        self.settings
            .set(setting::GENERATION, u64::from(mode.0), 0)
            .map_err(|error| EbpfError::refused("a setting", &error))?;
        if self.mode.probe_set() == ProbeSet::Lean {
            self.sockets_until = monotonic() + SOCKET_GRACE_NANOS;
        }
        self.mode = mode;
        self.detach_unwanted();
        Ok(())
    }

    /// Removes every probe that a plain statement would hit, and returns once they are gone.
    pub fn suspend(&mut self) {
        self.suspended = true;
        self.detach_unwanted();
        self.detaching.drain(..).for_each(|(_, thread)| _ = thread.join());
    }

    pub fn resume(&mut self) -> Result<(), EbpfError> {
        self.suspended = false;
        self.set_tier(self.mode.probe_set())
    }

    fn wanted(&self, tier: ProbeSet) -> Vec<(&'static Hook, Option<Arc<Binary>>)> {
        let is_lean = |binary: &Arc<Binary>| tier.min(binary.top_tier()) == ProbeSet::Lean;
        let sockets = self.binaries.iter().any(is_lean)
            || (!self.binaries.is_empty() && monotonic() < self.sockets_until);
        let hooks = HOOKS.iter().filter(|hook| self.applies(hook)).filter(|hook| match hook.group {
            Group::Lifecycle | Group::Rare => true,
            _ if self.suspended => false,
            Group::Sockets | Group::Syscalls => sockets,
            Group::Packets => true,
            Group::Detail(from) => tier >= from,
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

    fn attach_wanted(&mut self, tier: ProbeSet) -> Result<(), EbpfError> {
        for (hook, binary) in self.wanted(tier) {
            let key = (hook.probe, binary.as_ref().map(|binary| binary.id));
            if !self.links.contains_key(&key) {
                // A probe that is attached twice would report everything twice.
                self.detaching
                    .extract_if(.., |(probe, _)| *probe == hook.probe)
                    .for_each(|(_, thread)| _ = thread.join());
                let link = self.attach(hook, binary.as_deref());
                self.links.insert(
                    key,
                    link.map_err(|error| EbpfError::refused(format!("a probe on {}", hook.point), &error))?,
                );
            }
        }
        Ok(())
    }

    fn attach(&mut self, hook: &Hook, binary: Option<&Binary>) -> Result<Link, ProgramError> {
        if let Some(binary) = binary {
            let sites = binary.sites(hook.probe).iter();
            let links = sites.map(|site| self.attach_uprobe(hook.program_at(site.kind), binary, site.offset));
            return Ok(Box::new(links.collect::<Result<Vec<_>, _>>()?));
        }
        let Some(Program::RawTracePoint(program)) = self.ebpf.program_mut(hook.program) else {
            return Err(ProgramError::UnexpectedProgramType);
        };
        let id = program.attach(hook.point)?;
        Ok(Box::new(program.take_link(id)?))
    }

    fn attach_uprobe(&mut self, name: &str, binary: &Binary, offset: u64) -> Result<Link, ProgramError> {
        let Some(Program::UProbe(program)) = self.ebpf.program_mut(name) else {
            return Err(ProgramError::UnexpectedProgramType);
        };
        let location = UProbeAttachLocation::AbsoluteOffset(offset);
        let id = program.attach(location, binary.path(), UProbeScope::AllProcesses)?;
        Ok(Box::new(program.take_link(id)?))
    }

    pub fn detach_unwanted(&mut self) {
        let wanted = self.wanted(self.mode.probe_set());
        let wanted: Vec<_> =
            wanted.iter().map(|(hook, binary)| (hook.probe, binary.as_ref().map(|b| b.id))).collect();
        self.detaching.retain(|(_, thread)| !thread.is_finished());
        for ((probe, _), link) in self.links.extract_if(|key, _| !wanted.contains(key)) {
            // If no thread can be had, the link is dropped here with the closure.
            let thread = thread::Builder::new().name("detach".into()).spawn(move || drop(link));
            self.detaching.extend(thread.ok().map(|thread| (probe, thread)));
        }
    }

    /// Measures the monotonic clock minus the scheduler's, which drifts.
    pub fn calibrate_clock(&mut self) -> Result<(), EbpfError> {
        let Some(Program::SocketFilter(program)) =
            self.ebpf.program(CLOCK_PROGRAM).filter(|_| self.kernel.has_exact_cpu_time())
        else {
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

    /// In nanoseconds, as the programs read it on the CPU that last calibrated the clock.
    pub fn stolen_time(&self) -> u64 {
        self.clock_reading.get(&0, 0).map_or(0, |[_, stolen]| stolen)
    }

    /// Summed over the CPUs.
    pub fn stats(&self) -> Stats {
        let mut sum = Stats::default();
        for cpu in self.stats.get(&0, 0).iter().flat_map(|values| values.iter()) {
            let parts: &[u64] = bytemuck::cast_slice(std::slice::from_ref(cpu));
            bytemuck::cast_slice_mut(std::slice::from_mut(&mut sum))
                .iter_mut()
                .zip(parts)
                .for_each(|(sum, part): (&mut u64, _)| *sum += part);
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
        HOOKS.iter().filter(|hook| !hook.is_uprobe()).filter_map(misses).sum()
    }

    pub fn status(&self, stats: &Stats) -> Vec<ProbeStatus> {
        let status = |hook: &Hook| ProbeStatus {
            name: hook.point,
            yields: hook.yields,
            is_for_clusters: matches!(hook.probe, Probe::Teardown | Probe::DistributedEnd)
                || hook.group == Group::Packets,
            attached: self.links.keys().any(|(probe, _)| *probe == hook.probe),
            hits: stats.hits[hook.probe as usize],
        };
        HOOKS.iter().filter(|hook| self.applies(hook)).map(status).collect()
    }
}
