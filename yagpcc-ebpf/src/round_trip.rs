//! The end of a round trip, which the socket hooks and the uprobes report in the same way. While
//! the level changes both are attached: whichever fires first reports it, and the other then
//! finds nothing new.

use yagpcc_common::{Memory, Server, flag, kind, limit};

use crate::{
    backend::Backend,
    emit::Draft,
    interconnect,
    memory::{User, field},
};

/// The size of `PqSendBuffer` and of `PqRecvBuffer`.
const SOCKET_BUFFER: u64 = 8192;

/// Reports that the backend is idle. `draft` must hold its status entry.
#[inline(always)]
pub fn finish(backend: &mut Backend, draft: &mut Draft, state: u32) {
    let status = &backend.server.status;
    let activity_start = draft.status(status.activity_start).cast_signed();
    let traced = backend.process.traced != 0;
    // Login, a notification, a bare Sync and the rest of a reply to a slow client all end idle
    // too, but leave the timestamp as it was.
    let statement = traced || (activity_start != 0 && activity_start != backend.process.activity_start);

    interconnect::report_open(backend, draft);
    draft.begin(backend, kind::ROUND_TRIP);
    draft.record.args[0] = backend.process.received_at;
    if state != status.idle_state {
        draft.record.flags |= flag::IN_TRANSACTION;
    }
    if statement {
        backend.stats.round_trips += 1;
        draft.record.flags |= flag::STATEMENT;
        draft.record.args[1] = activity_start.cast_unsigned();
        if status.query_id != 0 {
            draft.record.args[2] = draft.status(status.query_id);
        }
        if !traced {
            draft.read_text(backend, draft.status(status.text));
        }
        read_tails(backend, draft);
    }
    backend.process.activity_start = activity_start;
    backend.process.received_at = 0;
    backend.process.flushed = 0;
    draft.send(backend);
    backend.process.traced = 0;
}

/// `PqSendPointer`.
#[inline(always)]
fn unsent_end(server: &Server) -> Option<u64> {
    let marks = User.value::<[u32; 3]>(server.send_marks)?;
    let other = match server.send_mark_gap {
        0 => 0,
        4 => marks[1],
        8 => marks[2],
        // Link-time optimization may put one file's variables far apart.
        gap => User.value(field(server.send_marks, gap))?,
    };
    Some(marks[0].max(other).into())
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

/// Appends the last bytes that the backend sent, which hold the row count, and if those do not
/// tell the whole story, the last that it received. Both buffers are plain text even under TLS.
#[inline(always)]
fn read_tails(backend: &Backend, draft: &mut Draft) {
    let (server, buffer) = (backend.server, backend.process.send_buffer);
    let Some(end) = unsent_end(server) else { return };
    let len = end.min(limit::REPLY_TAIL as u64);
    let flushed = backend.process.flushed != 0;
    if flushed && len < limit::REPLY_TAIL as u64 {
        // The buffer may have filled in the middle of the tag, whose start is still at its end.
        let before = limit::REPLY_TAIL as u64 - len;
        draft.record.reply_len = draft.append(buffer.wrapping_add(SOCKET_BUFFER - before), before as usize);
    }
    draft.record.reply_len += draft.append(buffer.wrapping_add(end - len), len as usize);

    if !flushed && len == end {
        draft.record.flags |= flag::WHOLE_REPLY;
    } else if let Some(end) = User.value::<u32>(server.receive_pointer) {
        let end = u64::from(end).min(SOCKET_BUFFER);
        let len = end.min(limit::REQUEST_TAIL as u64);
        draft.record.request_len = draft.append(server.receive_buffer.wrapping_add(end - len), len as usize);
    }
}
