//! Maps and load-time settings.

use aya_ebpf::{
    macros::map,
    maps::{Array, HashMap, PerCpuArray, RingBuf},
};
use yagpcc_common::{KernelLayout, Probe, ProbeGeneration, Process, Server, Stats, Window, limit, setting};

/// Read-only once loaded, so the verifier sees constants and drops the branches not taken.
#[unsafe(no_mangle)]
// SAFETY: the struct is plain integers.
static KERNEL: KernelLayout = unsafe { core::mem::zeroed() };

#[map]
pub static PROCESSES: HashMap<u32, Process> = HashMap::with_max_entries(Process::CAPACITY, 0);

/// The processes that have uprobes of their own, because they run a slow statement.
#[map]
pub static FOCUSED: HashMap<u32, u8> = HashMap::with_max_entries(Process::MAX_FOCUSED, 0);

#[map]
pub static SERVERS: Array<Server> = Array::with_max_entries(Server::CAPACITY, 0);

#[map]
pub static RECORDS: RingBuf = RingBuf::with_byte_size(limit::RING, 0);

#[map]
static SETTINGS: Array<u64> = Array::with_max_entries(setting::COUNT, 0);

#[map]
static STATS: PerCpuArray<Stats> = PerCpuArray::with_max_entries(1, 0);

/// One field of the kernel's layout.
#[inline(always)]
pub fn kernel(field: impl FnOnce(&KernelLayout) -> &u32) -> u32 {
    // SAFETY: it is a reference. The read is volatile because the agent replaces the zeros.
    unsafe { core::ptr::read_volatile(field(&KERNEL)) }
}

#[inline(always)]
pub fn generation() -> ProbeGeneration {
    ProbeGeneration(SETTINGS.get(setting::GENERATION).map_or(0, |generation| *generation as u32))
}

#[inline(always)]
pub fn window() -> Window {
    Window(SETTINGS.get(setting::WINDOW).map_or(0, |window| *window as u32))
}

#[inline(always)]
pub fn clock_skew() -> u64 {
    SETTINGS.get(setting::CLOCK_SKEW).copied().unwrap_or(0)
}

/// Counts a hit, and returns this CPU's tallies.
#[inline(always)]
pub fn hit(probe: Probe) -> Option<&'static mut Stats> {
    // SAFETY: the value is this CPU's own. Preemption can at worst lose one count.
    let stats = unsafe { &mut *STATS.get_ptr_mut(0)? };
    stats.hits[probe as usize] += 1;
    Some(stats)
}
