//! The backend's socket buffers at a send, which tell what a round trip has run. Both hold plain text even under TLS.

use yagpcc_common::{Memory, Server, flag, flushes, kind, limit, request};

use crate::{
    backend::Backend,
    emit::Draft,
    handover,
    memory::{User, field},
    sampled,
};

const BUFFER: u64 = limit::SOCKET_BUFFER as u64;
/// The header of that message. One byte follows it.
const READY_FOR_QUERY: [u8; 5] = [b'Z', 0, 0, 0, 5];

/// `PqSendPointer`.
#[inline(always)]
pub fn unsent_end(server: &Server) -> Option<u64> {
    let marks = User.value::<[u32; 3]>(server.send_marks)?;
    let other = match server.send_mark_gap {
        0 => 0,
        4 => marks[1],
        8 => marks[2],
        // Link-time optimization may put one file's variables far apart.
        gap => User.value(field(server.send_marks, gap))?,
    };
    Some(u64::from(marks[0].max(other)).min(BUFFER))
}

/// Whether the send buffer ends with ReadyForQuery, which is flushed at once. A send that finds it
/// there is so to the client, and not to a segment or to the statistics collector.
#[inline(always)]
pub fn is_sending_ready(backend: &Backend) -> bool {
    let Some(start) = unsent_end(backend.server).and_then(|end| end.checked_sub(6)) else { return false };
    // The compiler may read the bytes of an `Option` that is `None`, which the verifier refuses.
    let mut message = [0; 5];
    User.fill(backend.process.send_buffer.wrapping_add(start), &mut message) && message == READY_FOR_QUERY
}

/// Notes a send before the round trip's end, and reports it if it can hold a command tag. `draft` must hold
/// the status entry.
///
/// A full buffer has a tag only if another message has begun since the flush before, which the change count
/// shows. So the rows of a large result cost no records, and a flush that is tried again makes no second one.
#[inline(always)]
pub fn on_flush(backend: &mut Backend, draft: &mut Draft) {
    if backend.process.flushed == flushes::UNSEEN {
        if sampled::is_sampled() {
            return sampled::on_unfollowed_flush(backend, draft);
        }
        if backend.is_traced() {
            return;
        }
        handover::take_over(backend, draft);
    }
    let process = &mut *backend.process;
    process.flushed = flushes::SEEN;
    let len = unsent_end(backend.server).unwrap_or(0);
    let has_moved_on = draft.changes() != process.changes_at_flush;
    let is_new = has_moved_on || (len < BUFFER && len as u32 != process.flush_len);
    process.changes_at_flush = draft.changes();
    process.flush_len = len as u32;
    if is_new && len != 0 {
        draft.begin_without_counters(backend, kind::REPLY_PART);
        draft.record.changes = draft.changes();
        draft.record.reply_len = draft.append(backend.process.send_buffer, len as usize);
        draft.send(backend);
    }
}

/// Appends the whole reply if a send of `sent` bytes has had all of it, and returns whether that was so.
#[inline(always)]
fn append_sent(backend: &Backend, draft: &mut Draft, sent: u64) -> bool {
    if sent <= READY_FOR_QUERY.len() as u64 {
        return false;
    }
    draft.record.reply_len = draft.append(backend.process.send_buffer, sent as usize);
    if draft.record.reply_len != 0 && matches!(draft.last_bytes(), Some([b'Z', 0, 0, 0, 5, _])) {
        draft.record.flags |= flag::FOLLOWED | flag::WHOLE_REPLY;
        return true;
    }
    draft.record.reply_len = 0;
    false
}

/// Appends what is left of the reply, and the request as far as the receive buffer holds it. Most round trips
/// are lone statements, whose requests would tell nothing new.
#[inline(always)]
pub fn append_buffers(backend: &Backend, draft: &mut Draft, sent: u64) {
    const OVERLAP: u64 = limit::REPLY_OVERLAP as u64;
    let server = backend.server;
    let buffer = backend.process.send_buffer;
    let is_plain = backend.process.request == request::LONE
        && backend.process.flushed == flushes::NONE
        && draft.record.flags & (flag::TEXT_CUT | flag::TEXT_UNREADABLE) == 0;
    if is_plain && append_sent(backend, draft, sent) {
        return;
    }
    let Some(end) = unsent_end(server) else { return };
    if backend.process.flushed != flushes::UNSEEN {
        draft.record.flags |= flag::FOLLOWED;
    }
    if backend.process.flushed == flushes::NONE {
        draft.record.flags |= flag::WHOLE_REPLY;
    } else {
        // The buffer may have filled in the middle of a tag, whose start is still at its end.
        draft.record.reply_len = draft.append(buffer.wrapping_add(BUFFER - OVERLAP), OVERLAP as usize);
    }
    draft.record.reply_len += draft.append(buffer, end as usize);
    if !is_plain && let Some(end) = User.value::<u32>(server.receive_pointer) {
        draft.record.request_len = draft.append(server.receive_buffer, end as usize);
    }
}
