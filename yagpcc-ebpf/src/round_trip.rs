//! The end of a round trip, which the socket hooks and the uprobes report in the same way. While
//! the level changes both are attached: whichever fires first reports it, and the other then
//! finds nothing new.

use yagpcc_common::{flag, flushes, kind, request};

use crate::{backend::Backend, emit::Draft, interconnect, labels, task, wire};

/// One record in this many is timed, by which the agent knows what the hooks cost on this host.
const TIME_EVERY: u64 = 16;
/// A record that has taken longer than this was interrupted.
const MAX_TIMED_NANOS: u64 = 10_000;

/// Reports that the backend is idle. `draft` must hold its status entry. `sent` is the length of the send that the
/// hook has fired for, or 0 if that is not known.
#[inline(always)]
pub fn finish(backend: &mut Backend, draft: &mut Draft, state: u32, sent: u64) {
    let status = &backend.server.status;
    let activity_start = draft.status(status.activity_start).cast_signed();
    let traced = backend.process.traced != 0;
    // Login, a notification, a bare Sync and the rest of a reply to a slow client all end idle
    // too, but leave the timestamp as it was.
    let statement = traced || (activity_start != 0 && activity_start != backend.process.activity_start);

    if backend.process.received_at == 0 && !traced && labels::are_in_doubt(backend) {
        // No hook has seen the round trip begin, so its end has to tell whose it is.
        labels::report_if_changed(backend, draft);
    }
    interconnect::report_open(backend, draft);
    draft.begin(backend, kind::ROUND_TRIP);
    draft.record.changes = draft.changes();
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
        // Uprobes that are still attached have told all that the status entry and the buffers could.
        if !traced || backend.process.has_lost_uprobes(draft.record.generation) {
            draft.read_text_or_copy(backend, 0);
            wire::append_buffers(backend, draft, sent);
        }
    }
    backend.process.activity_start = activity_start;
    backend.process.received_at = 0;
    if backend.process.request == request::LONE {
        backend.process.request = request::SETTLED;
    }
    backend.process.flushed = flushes::NONE;
    draft.send(backend);
    backend.process.traced = 0;
    let recorded_at = draft.record.at;
    labels::report_if_changed(backend, draft);
    if statement && !traced && backend.stats.round_trips.is_multiple_of(TIME_EVERY) {
        backend.stats.timed += 1;
        backend.stats.timed_nanos += task::now().wrapping_sub(recorded_at).min(MAX_TIMED_NANOS);
    }
}
