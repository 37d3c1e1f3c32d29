//! Loads the compiled programs into the kernel.

use std::{
    os::unix::fs::MetadataExt,
    sync::{Mutex, PoisonError},
    thread,
};

use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    programs::{Program, ProgramError},
};
use yagpcc_common::ProbeSet;

use super::{
    error::EbpfError,
    hooks::{FOCUS_PROGRAMS, HOOKS, Hook, HookGroup, SUBSTITUTES},
    kernel::Kernel,
};

#[cfg(target_arch = "x86_64")]
const OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../bpf/x86_64.o");
#[cfg(target_arch = "aarch64")]
const OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../bpf/aarch64.o");

/// The program that is run by hand to compare the kernel's clocks.
pub const CLOCK_PROGRAM: &str = "read_clock_skew";

/// The inode of the first PID namespace, which is the same on every Linux.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// Which of the kernel's features the programs may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelFeatures {
    All,
    /// Only what Linux 5.8 has, whatever this kernel offers.
    Oldest,
}

/// Loads the programs, with room for that many processes. It attaches none. With a fixed probe set it leaves out
/// those of the others, since the verifier takes most of the time in which a restarting agent sees nothing.
pub fn load(
    features: KernelFeatures,
    max_processes: u32,
    fixed: Option<ProbeSet>,
) -> Result<(Ebpf, Kernel), EbpfError> {
    if std::fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() != HOST_PID_NAMESPACE) {
        return Err(EbpfError::PidNamespace);
    }
    // Before Linux 5.11 maps count against this limit. If it stays low, loading says so.
    let _ = nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_MEMLOCK, u64::MAX, u64::MAX);
    let mut kernel = Kernel::inspect()?;
    if features == KernelFeatures::Oldest {
        kernel.has_socket_tracepoints = false;
    } else {
        match load_for(&kernel, max_processes, fixed) {
            Ok(ebpf) => return Ok((ebpf, kernel)),
            Err(error) => tracing::debug!("without direct loads, since {error}"),
        }
    }
    kernel.layout.direct_loads = 0;
    Ok((load_for(&kernel, max_processes, fixed)?, kernel))
}

fn load_for(kernel: &Kernel, max_processes: u32, fixed: Option<ProbeSet>) -> Result<Ebpf, EbpfError> {
    let log_level =
        if tracing::enabled!(tracing::Level::DEBUG) { aya_log::Level::Debug } else { aya_log::Level::Warn };
    let mut ebpf = EbpfLoader::new()
        .btf(None)
        .map_max_entries("PROCESSES", max_processes)
        .verifier_log_level(VerifierLogLevel::DEBUG)
        .override_global("KERNEL", &kernel.layout, true)
        .override_global(aya_log::LEVEL, &(log_level as u8), true)
        .load(OBJECT)
        .map_err(|error| EbpfError::refused("the maps", &error))?;

    load_programs(&mut ebpf, kernel, fixed)?;
    Ok(ebpf)
}

/// The names of the programs that a fixed probe set needs. With `None` the governor chooses, and may need any.
fn programs_for(kernel: &Kernel, fixed: Option<ProbeSet>) -> Vec<&'static str> {
    let may_be = |is_it: fn(ProbeSet) -> bool| fixed.is_none_or(is_it);
    let may_lack_uprobes = may_be(|probe_set| probe_set <= ProbeSet::Lean);
    let is_needed = |hook: &&Hook| match hook.group {
        HookGroup::Lifecycle | HookGroup::Rare | HookGroup::Packets => true,
        HookGroup::Sockets => may_lack_uprobes && kernel.has_socket_tracepoints,
        HookGroup::Syscalls => may_lack_uprobes && !kernel.has_socket_tracepoints,
        HookGroup::Detail(_) => may_be(|probe_set| probe_set > ProbeSet::Lean),
        HookGroup::StandIns | HookGroup::Ticks => may_be(|probe_set| probe_set == ProbeSet::Sampled),
    };
    let mut names: Vec<_> = HOOKS.iter().filter(is_needed).map(|hook| hook.program).collect();
    names.extend(SUBSTITUTES);
    if may_lack_uprobes {
        names.extend(FOCUS_PROGRAMS.map(|(_, name)| name));
    }
    if kernel.has_exact_cpu_time() {
        names.push(CLOCK_PROGRAM);
    }
    names
}

/// Loads the programs that [`programs_for`] names, on two threads.
pub fn load_programs(ebpf: &mut Ebpf, kernel: &Kernel, fixed: Option<ProbeSet>) -> Result<(), EbpfError> {
    let wanted = programs_for(kernel, fixed);
    let programs: Vec<_> = ebpf.programs_mut().filter(|(name, _)| wanted.contains(name)).collect();
    let queue = Mutex::new(programs);
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).pop();
    let load_rest = || std::iter::from_fn(next).try_for_each(|(name, program)| load_program(name, program));
    thread::scope(|scope| {
        // If no thread can be had, this one loads them all.
        let helper = thread::Builder::new().name("load".into()).spawn_scoped(scope, load_rest);
        let own = load_rest();
        own.and(helper.map_or(Ok(()), |helper| helper.join().expect("loading does not panic")))
    })
}

/// Loads a program, unless it is loaded.
pub fn load_program(name: &str, program: &mut Program) -> Result<(), EbpfError> {
    if program.fd().is_ok() {
        return Ok(());
    }
    let loaded = match program {
        Program::RawTracePoint(program) => program.load(),
        Program::UProbe(program) => program.load(),
        Program::PerfEvent(program) => program.load(),
        Program::SocketFilter(program) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    };
    loaded.map_err(|error| EbpfError::refused(format!("the program {name}"), &error))
}

/// Takes one of the object's maps, by the name and type that the eBPF crate gives it.
pub fn take_map<T>(ebpf: &mut Ebpf, name: &str) -> Result<T, EbpfError>
where
    T: TryFrom<aya::maps::Map, Error = aya::maps::MapError>,
{
    let map = ebpf.take_map(name).ok_or_else(|| aya::maps::MapError::InvalidName { name: name.into() });
    map.and_then(T::try_from).map_err(|error| EbpfError::refused(format!("the map {name}"), &error))
}
