//! What the hooks of both levels do in a Greenplum executor. Each message from the coordinator
//! makes one record, at its end, so nothing that the process does falls between two records.

use yagpcc_common::{Memory, kind, role};

use crate::{backend::Backend, emit::Draft, interconnect, memory::User, task};

/// The first bytes of a request have just arrived, at the start of the receive buffer.
///
/// `gp_command_count` is not set yet, and is zero again before the executor may next make a socket
/// call. A `T` message, a step of a commit, has no count and belongs to the statement before it.
#[inline(always)]
pub fn receive(backend: &mut Backend) {
    if let Some([b'M', _, _, _, _, ccnt @ ..]) = User.value::<[u8; 9]>(backend.server.receive_buffer) {
        begin(backend, i32::from_be_bytes(ccnt));
    }
}

/// It has reported that it is running.
#[inline(always)]
pub fn run(backend: &mut Backend) {
    if backend.process.received_at == 0 {
        backend.process.received_at = task::now();
    }
    begin(backend, User.value(backend.server.greenplum.command_count).unwrap_or(0));
}

#[inline(always)]
fn begin(backend: &mut Backend, ccnt: i32) {
    (backend.process.ccnt, backend.process.slice, backend.process.slice_wanted) = (ccnt, 0, 1);
}

/// A message can fail before the executor reports that it is running.
#[inline(always)]
pub fn note_count(backend: &mut Backend) {
    if backend.process.role == role::EXECUTOR {
        let ccnt = User.value(backend.server.greenplum.command_count).unwrap_or(0);
        if ccnt != 0 && ccnt != backend.process.ccnt {
            begin(backend, ccnt);
        }
    }
}

/// The slice is there only from when the plan is unpacked until just before the executor is idle.
#[inline(always)]
pub fn note_slice(backend: &mut Backend) {
    if backend.process.slice_wanted != 0 {
        backend.process.slice = User.value::<i32>(backend.server.greenplum.slice).unwrap_or(0).max(0);
        backend.process.slice_wanted = 0;
    }
}

/// Reports that it is idle again.
#[inline(always)]
pub fn finish(backend: &mut Backend, draft: &mut Draft) {
    interconnect::report_open(backend, draft);
    draft.begin(backend, kind::DISPATCH_DONE);
    draft.record.args[0] = backend.process.received_at;
    draft.record.args[1] = backend.process.slice.cast_unsigned().into();
    (backend.process.received_at, backend.process.slice_wanted) = (0, 0);
    backend.stats.round_trips += 1;
    draft.send(backend);
}
