//! The backend's socket buffers, which tell what a round trip has run. Both hold plain text even under TLS.

use yagpcc_common::{Memory, Server, flag, flushes, kind, limit, request};

use crate::{
    backend::Backend,
    emit::{Draft, with_draft},
    memory::{User, field},
};

const BUFFER: u64 = limit::SOCKET_BUFFER as u64;
/// A message's type and length. A TLS record's header is as long, and is received by itself.
const HEADER: u64 = 5;
/// A TLS record is at most this much longer than its text, with the usual ciphers.
const MAX_RECORD_OVERHEAD: u64 = 24;
const SYNC: [u8; 5] = [b'S', 0, 0, 0, 4];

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
    let start = unsent_end(backend.server).and_then(|end| end.checked_sub(6));
    let message =
        start.and_then(|start| User.value::<[u8; 5]>(backend.process.send_buffer.wrapping_add(start)));
    matches!(message, Some([b'Z', 0, 0, 0, 5]))
}

/// Which of [`request`] a request is whose first receive has given `len` bytes.
#[inline(always)]
pub fn kind_of_request(backend: &Backend, len: u64) -> u16 {
    let buffer = backend.server.receive_buffer;
    let ends_with_sync = || len < BUFFER && User.value(buffer.wrapping_add(len - HEADER)) == Some(SYNC);
    if len == HEADER {
        // So is a bare Sync, which has no further receive.
        return request::ENCRYPTED;
    }
    if !(HEADER..=BUFFER).contains(&len) || ends_with_sync() {
        return request::SETTLED;
    }
    match User.value::<[u8; 5]>(buffer) {
        Some([b'Q', length @ ..]) if u64::from(u32::from_be_bytes(length)) < len => request::SETTLED,
        Some([b'X', ..]) | None => request::SETTLED,
        Some(_) => request::LONG,
    }
}

/// Notes a further receive of an encrypted request. When the next record's header comes, the receive buffer
/// still holds the text of the last one, unless that was too long for it.
#[inline(always)]
pub fn on_encrypted_receive(backend: &mut Backend, len: u64) {
    let record_len = u64::from(backend.process.record_len);
    if len != HEADER || record_len == 0 {
        backend.process.record_len = (record_len + len).min(u16::MAX.into()) as u16;
        return;
    }
    backend.process.record_len = 0;
    let fits = record_len <= BUFFER + MAX_RECORD_OVERHEAD;
    if !fits {
        backend.process.request = request::SETTLED;
    }
    report_request_part(backend, if fits { record_len } else { 0 }, record_len);
}

/// Reports the first `len` bytes of the receive buffer, since the next receive will overwrite them.
#[inline(always)]
pub fn report_request_part(backend: &mut Backend, len: u64, record_len: u64) {
    with_draft(backend, |backend, draft| {
        draft.begin_without_counters(backend, kind::REQUEST_PART);
        draft.record.args[0] = record_len;
        draft.record.request_len = draft.append(backend.server.receive_buffer, len as usize);
        draft.send(backend);
    });
}

/// Notes a send before the round trip's end, and reports it if it can hold a command tag. `draft` must hold
/// the status entry.
///
/// A full buffer has a tag only if another message has begun since the flush before, which the change count
/// shows. So the rows of a large result cost no records, and a flush that is tried again makes no second one.
#[inline(always)]
pub fn on_flush(backend: &mut Backend, draft: &mut Draft) {
    let process = &mut *backend.process;
    if process.flushed == flushes::UNSEEN || process.traced != 0 {
        process.flushed = flushes::UNSEEN;
        return crate::sampled::on_unfollowed_flush(backend, draft);
    }
    process.flushed = flushes::SEEN;
    let len = unsent_end(backend.server).unwrap_or(0);
    let has_moved_on = draft.changes() != process.changes_at_flush;
    let is_new = has_moved_on || (len < BUFFER && len as u32 != process.flush_len);
    process.changes_at_flush = draft.changes();
    process.flush_len = len as u32;
    if is_new && len != 0 {
        draft.begin_without_counters(backend, kind::REPLY_PART);
        draft.record.reply_len = draft.append(backend.process.send_buffer, len as usize);
        draft.send(backend);
    }
}

/// Appends what is left of the reply, and the request as far as the receive buffer holds it.
#[inline(always)]
pub fn append_buffers(backend: &Backend, draft: &mut Draft) {
    const OVERLAP: u64 = limit::REPLY_OVERLAP as u64;
    let server = backend.server;
    let buffer = backend.process.send_buffer;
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
    if let Some(end) = User.value::<u32>(server.receive_pointer) {
        draft.record.request_len = draft.append(server.receive_buffer, end as usize);
    }
}
