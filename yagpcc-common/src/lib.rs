//! What the eBPF programs and the agent share: map values, ring records and load-time settings.
//!
//! Every type here is `repr(C)` without padding, so both sides may treat it as plain bytes.

#![no_std]

mod greenplum;
mod identity;
mod kernel;
mod labels;
mod memory;
mod probe;
mod process;
mod record;
mod server;
mod syscalls;

pub use greenplum::{GreenplumLayout, Interconnect, Packets, generator};
pub use identity::Identity;
pub use kernel::KernelLayout;
pub use labels::{LabelLayout, Labels, ReportedLabels};
pub use memory::Memory;
pub use probe::{Probe, ProbeGeneration, ProbeSet, SOCKET_GRACE_NANOS, SiteKind, Stats, Window, setting};
pub use process::{Lost, PendingStat, Process, ReplyMark, flushes, request, role};
pub use record::{Counters, Record, flag, kind, limit, occasion};
pub use server::{Server, StatusLayout};
pub use syscalls::{CallKey, CallStats, FileLayout, TracedThread, call_kind};

#[cfg(feature = "user")]
#[expect(unsafe_code, reason = "aya has its own marker for plain data")]
mod pod {
    macro_rules! aya_pod {
        ($($name:ident),*) => {$(
            const _: fn() -> crate::$name = || bytemuck::pod_read_unaligned(&[]);
            // SAFETY: the line above compiles only for a `bytemuck::Pod`, which promises the same.
            unsafe impl aya::Pod for crate::$name {}
        )*};
    }
    aya_pod!(CallKey, CallStats, FileLayout, KernelLayout, Process, Server, Stats, TracedThread);
}
