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

use super::{
    error::EbpfError,
    hooks::{FOCUS_PROGRAMS, HOOKS, HookGroup, SUBSTITUTES},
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

/// Loads the programs, with room for that many processes. It attaches none.
pub fn load(features: KernelFeatures, max_processes: u32) -> Result<(Ebpf, Kernel), EbpfError> {
    if std::fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() != HOST_PID_NAMESPACE) {
        return Err(EbpfError::PidNamespace);
    }
    // Before Linux 5.11 maps count against this limit. If it stays low, loading says so.
    let _ = nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_MEMLOCK, u64::MAX, u64::MAX);
    let mut kernel = Kernel::inspect()?;
    if features == KernelFeatures::Oldest {
        kernel.has_socket_tracepoints = false;
    } else {
        match load_for(&kernel, max_processes) {
            Ok(ebpf) => return Ok((ebpf, kernel)),
            Err(error) => tracing::debug!("without direct loads, since {error}"),
        }
    }
    kernel.layout.direct_loads = 0;
    Ok((load_for(&kernel, max_processes)?, kernel))
}

fn load_for(kernel: &Kernel, max_processes: u32) -> Result<Ebpf, EbpfError> {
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

    let unused = if kernel.has_socket_tracepoints { HookGroup::Syscalls } else { HookGroup::Sockets };
    let hooks = HOOKS.iter().filter(|hook| hook.group != unused).map(|hook| hook.program);
    let clock = if kernel.has_exact_cpu_time() { Some(CLOCK_PROGRAM) } else { None };
    let wanted: Vec<_> =
        hooks.chain(SUBSTITUTES).chain(FOCUS_PROGRAMS.map(|(_, name)| name)).chain(clock).collect();
    load_programs(ebpf.programs_mut().filter(|(name, _)| wanted.contains(name)).collect())?;
    Ok(ebpf)
}

/// Loads the programs on two threads. The verifier takes most of the time in which a restarting agent sees nothing.
fn load_programs(programs: Vec<(&str, &mut Program)>) -> Result<(), EbpfError> {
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

fn load_program(name: &str, program: &mut Program) -> Result<(), EbpfError> {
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
