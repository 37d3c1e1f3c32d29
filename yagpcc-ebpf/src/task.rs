//! The kernel's own counters for the current task.

use aya_ebpf::helpers::{
    bpf_probe_read_kernel,
    generated::{bpf_get_current_task, bpf_get_current_task_btf, bpf_ktime_get_ns},
};
use yagpcc_common::{Counters, KernelLayout, Process};

use crate::{
    maps::{clock_skew, kernel},
    memory::{field, kernel_field},
};

/// A run queue's clock is updated at least this often while a task runs, even without a tick.
const LONGEST_UNACCOUNTED_NS: i64 = 1_000_000_000;

/// Stolen time costs a helper call and a cache miss, which the briefest statements are spared.
const STEAL_MATTERS_NS: u64 = 100_000;

/// A round trip shorter than this cannot run a program, and can hardly change the memory figures.
/// Those lie in cache lines that nothing else has touched, so at most once in 2^24 ns is enough.
const BRIEF_NANOS: u64 = 250_000;
const MEMORY_PERIOD_BITS: u32 = 24;

/// Greenplum's own processes have one. The rest is for what an extension may start.
const MAX_OTHER_THREADS: usize = 8;

/// A pointer to a kernel struct that the current task leads to.
#[derive(Clone, Copy)]
pub struct Object(*const u8);

impl Object {
    #[inline(always)]
    pub fn current_task() -> Self {
        // SAFETY: neither helper takes arguments.
        unsafe {
            if kernel(|k| &k.direct_loads) == 0 {
                Self(bpf_get_current_task() as *const u8)
            } else {
                Self(bpf_get_current_task_btf().cast())
            }
        }
    }

    /// The 64-bit field at `offset`, or 0 behind a null pointer.
    #[inline(always)]
    fn at(self, offset: u32) -> u64 {
        #[expect(clippy::cast_ptr_alignment, reason = "the kernel aligns its fields")]
        let address = self.0.wrapping_add(offset as usize).cast::<u64>();
        // SAFETY: the verifier checks a direct load against the kernel's types and makes it
        // unable to fault; the helper checks its address.
        unsafe {
            if kernel(|k| &k.direct_loads) == 0 {
                bpf_probe_read_kernel(address).unwrap_or(0)
            } else {
                address.read_volatile()
            }
        }
    }

    #[inline(always)]
    pub fn get(self, field: impl FnOnce(&KernelLayout) -> &u32) -> u64 {
        self.at(kernel(field))
    }

    #[inline(always)]
    fn follow(self, field: impl FnOnce(&KernelLayout) -> &u32) -> Self {
        Self(self.get(field) as *const u8)
    }

    #[inline(always)]
    pub fn run_queue(self) -> Self {
        self.follow(|k| &k.task_cfs_rq).follow(|k| &k.cfs_rq_rq)
    }
}

/// For how long in all the host has kept this run queue's virtual CPU waiting; 0 if it does not say.
#[inline(always)]
pub fn stolen_time(queue: Object) -> u64 {
    match kernel(|k| &k.rq_to_steal).cast_signed() {
        0 => 0,
        distance => kernel_field((queue.0 as u64).wrapping_add_signed(distance.into()), 0).unwrap_or(0),
    }
}

/// The part of that which the scheduler will take off when it next sets its clock.
#[inline(always)]
fn pending_steal(queue: Object) -> u64 {
    let seen = if kernel(|k| &k.rq_steal_seen) == 0 { 0 } else { queue.get(|k| &k.rq_steal_seen) };
    // It stays 0 in a kernel that was told to leave stolen time in.
    if seen == 0 { 0 } else { stolen_time(queue).saturating_sub(seen) }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

/// The task's CPU time at `now`.
///
/// `sum_exec_runtime` moves only when the scheduler runs, so by itself it would hand a short
/// statement's time to the next one. The rest is what the run queue's clock has seen since, plus
/// what has passed since that clock was last set, less what the host has stolen of that.
#[inline(always)]
fn cpu_time(task: Object, now: u64) -> u64 {
    let accounted = task.get(|k| &k.task_sum_exec_runtime);
    if kernel(|k| &k.task_cfs_rq) == 0 {
        return accounted;
    }
    let queue = task.run_queue();
    let bounded = |span: u64| span.cast_signed().clamp(0, LONGEST_UNACCOUNTED_NS).cast_unsigned();
    let seen = bounded(queue.get(|k| &k.rq_clock_task).wrapping_sub(task.get(|k| &k.task_exec_start)));
    let unseen = bounded(now.wrapping_sub(clock_skew()).wrapping_sub(queue.get(|k| &k.rq_clock)));
    let stolen = if unseen < STEAL_MATTERS_NS { 0 } else { pending_steal(queue) };
    let latest = task.get(|k| &k.task_sum_exec_runtime);
    if latest != accounted {
        // A tick came between the reads, and left the field up to date.
        return latest;
    }
    accounted + seen + unseen.saturating_sub(stolen)
}

/// Fills in everything that the kernel counts.
#[inline(always)]
pub fn read_counters(counters: &mut Counters, process: &mut Process, now: u64) {
    let task = Object::current_task();
    counters.cpu_ns = cpu_time(task, now);
    counters.user_ns = task.get(|k| &k.task_utime);
    counters.kernel_ns = task.get(|k| &k.task_stime);
    counters.queued_ns = if kernel(|k| &k.task_run_delay) == 0 { 0 } else { task.get(|k| &k.task_run_delay) };

    counters.minor_faults = task.get(|k| &k.task_faults[0]);
    counters.major_faults = task.get(|k| &k.task_faults[1]);

    let own = kernel(|k| &k.task_ioac);
    for (offset, counter) in (0..).step_by(8).zip(&mut counters.io) {
        *counter = task.at(own + offset);
    }

    let period = (now >> MEMORY_PERIOD_BITS) as u16;
    if now.wrapping_sub(process.received_at) < BRIEF_NANOS
        && process.memory_read_at == period
        && process.has_reaped == 0
    {
        counters.rss_pages = 0;
        counters.vsize_pages = 0;
        counters.peak_pages = 0;
        counters.private_pages = 0;
        counters.programs_ns = 0;
        counters.newest_child = 0;
        return;
    }
    process.memory_read_at = period;

    // As in /proc/PID/io, programs that the backend ran and waited for count as its own.
    let (reaped, children) = (task.follow(|k| &k.task_signal), kernel(|k| &k.signal_ioac));
    for (offset, counter) in (0..).step_by(8).zip(&mut counters.io) {
        let theirs = reaped.at(children + offset);
        *counter += theirs;
        process.has_reaped |= u8::from(theirs != 0);
    }
    let user = reaped.get(|k| &k.signal_children_times[0]);
    let in_kernel = reaped.get(|k| &k.signal_children_times[1]);
    counters.programs_ns = user + in_kernel;
    counters.cpu_ns += user + in_kernel;
    counters.user_ns += user;
    counters.kernel_ns += in_kernel;
    counters.minor_faults += reaped.get(|k| &k.signal_children_faults[0]);
    counters.major_faults += reaped.get(|k| &k.signal_children_faults[1]);
    counters.newest_child = newest_child().unwrap_or(0).into();
    process.has_reaped |= u8::from(counters.programs_ns | counters.newest_child != 0);

    let memory = task.follow(|k| &k.task_mm);
    let private = memory.get(|k| &k.mm_rss[1]);
    let pages = memory.get(|k| &k.mm_rss[0]).wrapping_add(private);
    // The per-CPU parts of these counts are folded in lazily, so a sum can dip below zero.
    counters.rss_pages =
        pages.wrapping_add(memory.get(|k| &k.mm_rss[2])).cast_signed().max(0).cast_unsigned();
    counters.private_pages = private.cast_signed().max(0).cast_unsigned();
    counters.vsize_pages = memory.get(|k| &k.mm_total_vm);
    counters.peak_pages = memory.get(|k| &k.mm_hiwater_vm).max(counters.vsize_pages);
}

/// The pid of the child that the current task has started last, among those that it has not waited for.
#[inline(always)]
fn newest_child() -> Option<u32> {
    // SAFETY: takes no arguments.
    let task = unsafe { bpf_get_current_task() };
    let last = kernel_field::<u64>(task, kernel(|k| &k.task_last_child))?;
    if last == field(task, kernel(|k| &k.task_children)) {
        return None;
    }
    kernel_field(last.wrapping_sub(kernel(|k| &k.task_sibling).into()), kernel(|k| &k.task_pid))
}

/// Adds the process's other threads, as its CPU clock and `/proc/PID/io` do.
#[inline(always)]
pub fn add_other_threads(counters: &mut Counters) {
    let ended = Object::current_task().follow(|k| &k.task_signal);
    counters.cpu_ns += ended.get(|k| &k.signal_times[0]);
    counters.user_ns += ended.get(|k| &k.signal_times[1]);
    counters.kernel_ns += ended.get(|k| &k.signal_times[2]);
    counters.minor_faults += ended.get(|k| &k.signal_faults[0]);
    counters.major_faults += ended.get(|k| &k.signal_faults[1]);

    // The verifier lets no direct load go from a list's node to the struct around it.
    let word = |base, offset| kernel_field::<u64>(base, offset).unwrap_or(0);
    // SAFETY: takes no arguments.
    let main = unsafe { bpf_get_current_task() };
    let head = field(word(main, kernel(|k| &k.task_signal)), kernel(|k| &k.signal_thread_head));
    let link = kernel(|k| &k.task_thread_node);
    let mut thread = main;
    for _ in 0..MAX_OTHER_THREADS {
        let next = word(thread, link);
        if next == head || next == 0 {
            break;
        }
        thread = next.wrapping_sub(link.into());
        counters.cpu_ns += word(thread, kernel(|k| &k.task_sum_exec_runtime));
        counters.user_ns += word(thread, kernel(|k| &k.task_utime));
        counters.kernel_ns += word(thread, kernel(|k| &k.task_stime));
        counters.minor_faults += word(thread, kernel(|k| &k.task_faults[0]));
        counters.major_faults += word(thread, kernel(|k| &k.task_faults[1]));
        // It wakes the main thread through a pipe, and reaches no disk.
        if let Some(io) = kernel_field::<[u64; 4]>(thread, kernel(|k| &k.task_ioac)) {
            counters.io.iter_mut().zip(io).for_each(|(counter, theirs)| *counter += theirs);
        }
    }
}
