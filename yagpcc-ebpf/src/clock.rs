//! Never attached: the agent test-runs it to learn how far the scheduler's clock has drifted from
//! the monotonic one. It is a socket filter because those can be test-run on every kernel.

use aya_ebpf::{
    macros::{map, socket_filter},
    maps::Array,
    programs::SkBuffContext,
};

use crate::task::{Object, now, stolen_time};

/// The drift, and the CPU's stolen time.
#[map]
static CLOCK_READING: Array<[u64; 2]> = Array::with_max_entries(1, 0);

#[socket_filter]
fn read_clock_skew(_: SkBuffContext) -> i64 {
    let queue = Object::current_task().run_queue();
    let scheduler = queue.get(|k| &k.rq_clock);
    if let Some(reading) = CLOCK_READING.get_ptr_mut(0) {
        // SAFETY: only this program writes it, and one thread runs this program.
        unsafe { *reading = [now().wrapping_sub(scheduler), stolen_time(queue)] };
    }
    0
}
