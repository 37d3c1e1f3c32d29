//! Raw tracepoints `sys_enter` and `sys_exit`: the count, bytes and time of some threads' system calls,
//! by call and by file. It is an object of its own, which is loaded only while a profile asks for it.

#![no_std]
#![no_main]
#![expect(unsafe_code, reason = "every kernel helper is an unsafe function")]
#![expect(clippy::needless_pass_by_value, reason = "aya's macros pass the context by value")]
#![expect(clippy::cast_possible_truncation, reason = "registers narrow to their C types")]

mod loadable;

use aya_ebpf::{
    helpers::{
        bpf_get_current_pid_tgid, bpf_probe_read_kernel,
        generated::{bpf_get_current_task, bpf_ktime_get_ns},
    },
    macros::{map, raw_tracepoint},
    maps::{Array, HashMap},
    programs::RawTracePointContext,
};
use yagpcc_common::{CallKey, CallStats, FileLayout, TracedThread, call_kind};

#[unsafe(no_mangle)]
// SAFETY: the struct is plain integers.
static LAYOUT: FileLayout = unsafe { core::mem::zeroed() };

/// The agent puts threads here. Any other is turned away by this one look-up.
#[map]
static THREADS: HashMap<u32, TracedThread> = HashMap::with_max_entries(8192, 0);

#[map]
static KINDS: Array<u32> = Array::with_max_entries(call_kind::NUMBERS, 0);

#[map]
static CALLS: HashMap<CallKey, CallStats> = HashMap::with_max_entries(16384, 0);

fn traced() -> Option<&'static mut TracedThread> {
    // SAFETY: once it is inserted, only the thread itself changes its entry.
    THREADS.get_ptr_mut(bpf_get_current_pid_tgid() as u32).map(|thread| unsafe { &mut *thread })
}

fn now() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

fn word(base: u64, offset: u32) -> Option<u64> {
    // SAFETY: the helper checks the address.
    unsafe { bpf_probe_read_kernel(base.wrapping_add(offset.into()) as *const u64) }.ok()
}

/// The descriptor in the call's first argument, and its file's inode.
fn file(registers: u64) -> Option<(u32, u64)> {
    // SAFETY: the read is volatile because the agent replaces the zeros, and the helper takes no arguments.
    let (layout, task) = unsafe { (core::ptr::read_volatile(&raw const LAYOUT), bpf_get_current_task()) };
    let descriptor = word(registers, layout.regs_first_argument)? as u32;
    let table = word(word(task, layout.task_files)?, layout.files_table)?;
    if descriptor >= word(table, layout.table_size)? as u32 {
        return None;
    }
    let file = word(word(table, layout.table_files)?, descriptor.wrapping_mul(8))?;
    Some((descriptor, word(word(file, layout.file_inode)?, layout.inode_number)?))
}

#[raw_tracepoint(tracepoint = "sys_enter")]
fn call_entered(context: RawTracePointContext) -> i32 {
    let Some(thread) = traced() else { return 0 };
    let number = context.arg::<u64>(1) as u32;
    let kind = KINDS.get(number).copied().unwrap_or(call_kind::PLAIN);
    let (descriptor, inode) =
        if kind == call_kind::PLAIN { (0, 0) } else { file(context.arg(0)).unwrap_or((0, 0)) };
    thread.call = CallKey { inode, descriptor, number, thread: bpf_get_current_pid_tgid() as u32, kind };
    thread.entered_at = now();
    0
}

#[raw_tracepoint(tracepoint = "sys_exit")]
fn call_returned(context: RawTracePointContext) -> i32 {
    let Some(thread) = traced().filter(|thread| thread.entered_at != 0) else { return 0 };
    let (key, nanos) = (thread.call, now().wrapping_sub(core::mem::take(&mut thread.entered_at)));
    let bytes =
        if key.kind == call_kind::MOVES_BYTES { context.arg::<i64>(1).max(0).cast_unsigned() } else { 0 };
    if let Some(stats) = CALLS.get_ptr_mut(key) {
        // SAFETY: the key has the thread in it.
        let stats = unsafe { &mut *stats };
        *stats = CallStats {
            count: stats.count + 1,
            bytes: stats.bytes + bytes,
            nanos: stats.nanos + nanos,
            longest: stats.longest.max(nanos),
        };
    } else if CALLS.insert(key, CallStats { count: 1, bytes, nanos, longest: nanos }, 0).is_err() {
        thread.lost += 1;
    }
    0
}
