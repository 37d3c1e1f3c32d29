//! Loads the compiled programs into the kernel.

use std::{error::Error, io, os::unix::fs::MetadataExt};

use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    programs::{Program, ProgramError},
};

use super::{
    hooks::{Group, HOOKS, SUBSTITUTES},
    kernel::Kernel,
};

#[cfg(target_arch = "x86_64")]
const OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../bpf/x86_64.o");
#[cfg(target_arch = "aarch64")]
const OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../bpf/aarch64.o");

pub const CLOCK_PROGRAM: &str = "read_clock_skew";

/// The inode of the first PID namespace, which is the same on every Linux.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

#[derive(Debug, thiserror::Error)]
pub enum EbpfError {
    #[error("loading eBPF programs is not permitted; run as root")]
    Forbidden,
    #[error("the agent is in a PID namespace of its own; run it in the host's")]
    PidNamespace,
    #[error("the kernel's BTF cannot be read ({0}); use a kernel built with CONFIG_DEBUG_INFO_BTF")]
    NoBtf(String),
    #[error("the kernel's BTF is not understood ({0}); try a newer version of yagpcc")]
    UnknownBtf(String),
    #[error("the kernel has {problem}; {remedy}")]
    KernelField { problem: String, remedy: &'static str },
    #[error("the kernel refused {what} ({cause}); eBPF needs Linux 5.8 or later with CONFIG_UPROBE_EVENTS")]
    Refused { what: String, cause: String },
}

impl EbpfError {
    /// Keeps the innermost cause: the outer ones repeat it, or hold a whole verifier log.
    pub fn refused(what: impl Into<String>, error: &(dyn Error + 'static)) -> Self {
        tracing::debug!("{error}");
        let root = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
        if root.downcast_ref::<io::Error>().is_some_and(|error| error.raw_os_error() == Some(libc::EPERM)) {
            return Self::Forbidden;
        }
        Self::Refused { what: what.into(), cause: root.to_string() }
    }
}

/// With `portable`, uses only what Linux 5.8 has, whatever this kernel offers.
pub fn load(portable: bool, most_processes: u32) -> Result<(Ebpf, Kernel), EbpfError> {
    if std::fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() != HOST_PID_NAMESPACE) {
        return Err(EbpfError::PidNamespace);
    }
    // Before Linux 5.11 maps count against this limit. If it stays low, loading says so.
    let _ = nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_MEMLOCK, u64::MAX, u64::MAX);
    let mut kernel = Kernel::inspect()?;
    kernel.has_socket_tracepoints &= !portable;
    if !portable {
        match load_for(&kernel, most_processes) {
            Ok(ebpf) => return Ok((ebpf, kernel)),
            Err(error) => tracing::debug!("without direct loads, since {error}"),
        }
    }
    kernel.layout.direct_loads = 0;
    Ok((load_for(&kernel, most_processes)?, kernel))
}

fn load_for(kernel: &Kernel, most_processes: u32) -> Result<Ebpf, EbpfError> {
    let log_level =
        if tracing::enabled!(tracing::Level::DEBUG) { aya_log::Level::Debug } else { aya_log::Level::Warn };
    let mut ebpf = EbpfLoader::new()
        .btf(None)
        .map_max_entries("PROCESSES", most_processes)
        .verifier_log_level(VerifierLogLevel::DEBUG)
        .override_global("KERNEL", &kernel.layout, true)
        .override_global(aya_log::LEVEL, &(log_level as u8), true)
        .load(OBJECT)
        .map_err(|error| EbpfError::refused("the maps", &error))?;

    let unused = if kernel.has_socket_tracepoints { Group::Syscalls } else { Group::Sockets };
    let hooks = HOOKS.iter().filter(|hook| hook.group != unused).map(|hook| hook.program);
    for name in hooks.chain(SUBSTITUTES).chain(kernel.has_exact_cpu_time().then_some(CLOCK_PROGRAM)) {
        let loaded = match ebpf.program_mut(name) {
            Some(Program::RawTracePoint(program)) => program.load(),
            Some(Program::UProbe(program)) => program.load(),
            Some(Program::SocketFilter(program)) => program.load(),
            _ => Err(ProgramError::UnexpectedProgramType),
        };
        loaded.map_err(|error| EbpfError::refused(format!("the program {name}"), &error))?;
    }
    Ok(ebpf)
}

/// Takes one of the object's maps, by the name and type that the eBPF crate gives it.
pub fn take_map<T>(ebpf: &mut Ebpf, name: &str) -> Result<T, EbpfError>
where
    T: TryFrom<aya::maps::Map, Error = aya::maps::MapError>,
{
    let map = ebpf.take_map(name).ok_or_else(|| aya::maps::MapError::InvalidName { name: name.into() });
    map.and_then(T::try_from).map_err(|error| EbpfError::refused(format!("the map {name}"), &error))
}
