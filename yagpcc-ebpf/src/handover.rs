//! A round trip that the socket hooks follow only from its middle, since it began under uprobes or under no probe.
//!
//! Uprobes go one by one, so they all fall silent when the level falls, and the rest of the round trip is counted
//! from its reply. Their last record has told where in the send buffer that rest begins.

use yagpcc_common::{Memory, flushes, kind, limit, request};

use crate::{backend::Backend, emit::Draft, memory::User, task, wire};

/// What a uprobe has seen.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Seen {
    Message,
    /// A command tag, which is about to be added to the reply.
    Tag,
}

/// The last bytes before `end` in the send buffer. Near its start they are of the allocator's header.
#[inline(always)]
fn tail_before(backend: &Backend, end: u64) -> u64 {
    if end == 0 { 0 } else { User.pointer(backend.process.send_buffer.wrapping_add(end).wrapping_sub(8)) }
}

/// Notes that the uprobes have accounted for the first `unsent` bytes of the send buffer.
#[inline(always)]
pub fn mark_reply(backend: &mut Backend, unsent: u64, seen: Seen) {
    backend.process.mark.tail = tail_before(backend, unsent);
    backend.process.mark.end = unsent as u32;
    backend.process.mark.min_len =
        (unsent + u64::from(seen == Seen::Tag)).min(limit::SOCKET_BUFFER as u64) as u32;
}

/// Tells the agent if the send buffer has been flushed since the uprobes marked it.
#[inline(always)]
pub fn check_mark(backend: &mut Backend, draft: &mut Draft) {
    let mark = backend.process.mark;
    let unsent = wire::unsent_end(backend.server).unwrap_or(0);
    if unsent < mark.min_len.into() || tail_before(backend, mark.end.into()) != mark.tail {
        report_unseen_flush(backend, draft);
    }
}

#[inline(always)]
fn report_unseen_flush(backend: &mut Backend, draft: &mut Draft) {
    draft.begin_without_counters(backend, kind::UNSEEN_FLUSH);
    draft.send(backend);
}

/// Has the socket hooks follow the rest of the reply, in a round trip whose uprobes have gone or that had no probe.
#[inline(always)]
pub fn take_over(backend: &mut Backend, draft: &mut Draft) {
    if backend.process.traced == 0 {
        report_unseen_flush(backend, draft);
    } else {
        check_mark(backend, draft);
        if backend.process.received_at == 0 {
            backend.process.received_at = task::now();
            // The messages cannot be followed from the middle of a request.
            backend.process.request = request::SETTLED;
        }
    }
    let process = &mut *backend.process;
    process.traced = 0;
    process.flushed = flushes::SEEN;
    process.flush_len = 0;
    process.changes_at_flush = 0;
}
