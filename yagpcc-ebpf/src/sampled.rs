//! The `sampled` level: looks at a backend whose cost does not grow with the rate of statements.
//!
//! | Hook | Yields |
//! |---|---|
//! | A `cpu-clock` event on each CPU | `OBSERVED`, for the backend that it interrupts, and once for a parallel worker |
//! | The hook on sends, in a window | `OBSERVED`, for a flush in a round trip that has begun earlier |
//! | Uprobe `BeginReportingGUCOptions` | `LOGIN`, which no socket hook is there to see |

use aya_ebpf::{
    macros::{perf_event, uprobe},
    programs::{PerfEventContext, ProbeContext},
};
use yagpcc_common::{Memory, Probe, ProbeSet, flag, flushes, kind, occasion, role};

use crate::{
    backend::{Backend, is_main_thread},
    emit::{Draft, with_draft},
    labels,
    maps::generation,
    memory::User,
    wire,
};

/// A look carries this much of what the backend has last read from its client, which is a few messages.
const REQUEST_TAIL: u64 = 1024;
/// It does so only if this much of the reply is waiting, as it is inside a pipeline.
const MIN_PIPELINE_REPLY: u64 = 256;

#[perf_event]
fn tick(_: PerfEventContext) {
    let Some(mut backend) = Backend::current(Probe::Tick) else { return };
    if is_sampled() && is_main_thread() && (is_client(&mut backend) || is_unseen_worker(&mut backend)) {
        observe(&mut backend, occasion::TICK);
    }
}

/// Whether it is a parallel worker whose statement has not been reported yet. Its status entry has the start of its
/// leader's statement.
#[inline(always)]
fn is_unseen_worker(backend: &mut Backend) -> bool {
    if backend.process.role != role::PARALLEL_WORKER || backend.process.observed_start != 0 {
        return false;
    }
    backend.process.status_entry = User.pointer(backend.server.my_status_entry);
    backend.process.status_entry != 0 && User.pointer(backend.server.debug_query_string) != 0
}

#[uprobe]
fn login(_: ProbeContext) {
    let Some(mut backend) = Backend::current(Probe::Login) else { return };
    if is_sampled() && backend.process.role == role::UNKNOWN && backend.find_status_entry() {
        with_draft(&mut backend, Backend::announce);
    }
}

#[inline(always)]
pub fn is_sampled() -> bool {
    generation().probe_set() == ProbeSet::Sampled
}

/// Whether it is a client's backend. One whose login was missed is announced once it runs a statement.
#[inline(always)]
pub fn is_client(backend: &mut Backend) -> bool {
    // `MyProcPort` and `am_walsender` are final by the time that there is a statement.
    if backend.process.role == role::UNKNOWN
        && User.pointer(backend.server.debug_query_string) != 0
        && backend.find_status_entry()
    {
        with_draft(backend, Backend::announce);
    }
    backend.process.role == role::CLIENT
}

/// Reports what the backend is doing, and returns whether it is idle.
#[inline(always)]
pub fn observe(backend: &mut Backend, occasion: u64) -> bool {
    let mut is_idle = false;
    with_draft(backend, |backend, draft| is_idle = report(backend, draft, occasion));
    is_idle
}

/// Reports a flush in a round trip that has begun before the window, unless it holds only more rows of one result.
/// `draft` must hold the status entry.
#[inline(always)]
pub fn on_unfollowed_flush(backend: &mut Backend, draft: &mut Draft) {
    if draft.changes() != backend.process.changes_at_flush {
        backend.process.changes_at_flush = draft.changes();
        report(backend, draft, occasion::FLUSH);
    }
}

/// Appends the reply that has not left yet, whose command tags show how far a pipeline has got, and the messages
/// that the backend has read last.
#[inline(always)]
fn append_buffers(backend: &Backend, draft: &mut Draft) {
    let server = backend.server;
    let unsent = wire::unsent_end(server).unwrap_or(0);
    if unsent == 0 {
        return;
    }
    draft.record.reply_len = draft.append(backend.process.send_buffer, unsent as usize);
    if unsent >= MIN_PIPELINE_REPLY
        && let Some(end) = User.value::<u32>(server.receive_pointer)
    {
        let len = u64::from(end).min(REQUEST_TAIL);
        let start = server.receive_buffer.wrapping_add(u64::from(end) - len);
        draft.record.request_len = draft.append(start, len as usize);
    }
}

/// Like [`observe`], with a draft that is at hand.
#[inline(always)]
pub fn report(backend: &mut Backend, draft: &mut Draft, occasion: u64) -> bool {
    let server = backend.server;
    if !draft.read_status(backend) || draft.status(server.status.pid) as u32 == 0 {
        return false;
    }
    let state = draft.status(server.status.state) as u32;
    let is_idle = server.status.is_idle(state);
    let activity_start = draft.status(server.status.activity_start).cast_signed();
    if !is_idle && state != server.status.running_state {
        return false;
    }
    labels::report_if_changed(backend, draft);
    draft.begin(backend, kind::OBSERVED);
    draft.record.changes = draft.changes();
    draft.record.args[0] = occasion;
    draft.record.args[1] = activity_start.cast_unsigned();
    if server.status.query_id != 0 {
        draft.record.args[2] = draft.status(server.status.query_id);
    }
    if is_idle {
        draft.record.flags |= flag::IDLE;
        if state != server.status.idle_state {
            draft.record.flags |= flag::IN_TRANSACTION;
        }
    } else if User.pointer(server.active_portal) != 0 {
        draft.record.flags |= flag::EXECUTING;
    }
    if occasion == occasion::REQUEST {
        if is_idle {
            backend.process.activity_start = activity_start;
            backend.process.flushed = flushes::NONE;
        }
    } else if activity_start == backend.process.observed_start && occasion != occasion::FAILURE {
        draft.record.flags |= flag::SAME_TEXT;
    } else {
        backend.process.observed_start = activity_start;
        // The whole text is there only while a message is being worked on.
        let whole = if is_idle { 0 } else { User.pointer(server.debug_query_string) };
        draft.read_text_or_copy(backend, whole);
    }
    let is_repeated_tick = occasion == occasion::TICK && draft.record.flags & flag::SAME_TEXT != 0;
    if !is_idle && !is_repeated_tick && occasion != occasion::FAILURE {
        append_buffers(backend, draft);
    }
    draft.send(backend);
    is_idle
}
