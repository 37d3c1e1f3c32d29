//! The backend's receive buffer, as a request comes in. It holds plain text even under TLS.

use aya_ebpf::{macros::map, maps::PerCpuArray};
use yagpcc_common::{Memory, kind, limit, request};

use crate::{
    backend::Backend,
    emit::with_draft,
    memory::{User, at_most},
};

const BUFFER: u64 = limit::SOCKET_BUFFER as u64;
/// A message's type and length. A TLS record's header is as long, and is received by itself.
const HEADER: u64 = 5;
/// A TLS record is at most this much longer than its text, with the usual ciphers.
const MAX_RECORD_OVERHEAD: u64 = 24;
const SYNC: [u8; 5] = [b'S', 0, 0, 0, 4];

/// What follows a Bind of the unnamed portal in a lone request: an Execute and a Sync, with a Describe first or not.
/// No further statement would fit in either length.
const AFTER_LONE_BIND: [u64; 2] = [15, 22];

/// Each read of a backend has a fixed cost, so one takes this much of a request, which is often all of it.
const HEAD: usize = 256;

/// Only the hook on receiving uses it, and the kernel never runs that twice at once on one CPU.
#[map]
static REQUEST_HEAD: PerCpuArray<[u8; HEAD]> = PerCpuArray::with_max_entries(1, 0);

/// Which of [`request`] a request is whose first receive has given `len` bytes.
#[inline(always)]
pub fn kind_of(backend: &Backend, len: u64) -> u8 {
    if len == HEADER {
        // So is a bare Sync, which has no further receive.
        return request::ENCRYPTED;
    }
    match kind_of_plain(backend.server.receive_buffer, len) {
        // It may be the end of a request that began in the last receive of the one before.
        Some(request::LONE) if request::is_streamed(backend.process.request) => request::SETTLED,
        Some(kind) => kind,
        None => request::SETTLED,
    }
}

#[inline(always)]
fn kind_of_plain(buffer: u64, len: u64) -> Option<u8> {
    if !(HEADER..=BUFFER).contains(&len) {
        return None;
    }
    // SAFETY: the value is this CPU's own, and no other program takes it.
    let head = unsafe { &mut *REQUEST_HEAD.get_ptr_mut(0)? };
    if !User.fill(buffer, head.get_mut(..at_most::<HEAD>(len as usize))?) {
        return None;
    }
    let [message, length @ ..] = *head.first_chunk::<5>()?;
    // This is `None` if the first message goes on in the next receive.
    let after_first = len.checked_sub(1 + u64::from(u32::from_be_bytes(length)));
    if message == b'Q' && after_first == Some(0) {
        return Some(request::LONE);
    }
    let last = if len <= HEAD as u64 {
        head.get(at_most::<{ HEAD - 5 }>((len - HEADER) as usize)..)?.first_chunk().copied()
    } else {
        User.value(buffer.wrapping_add(len - HEADER))
    };
    let ends_with_sync = len < BUFFER && last == Some(SYNC);
    let is_lone_bind = message == b'B' && after_first.is_some_and(|rest| AFTER_LONE_BIND.contains(&rest));
    Some(match message {
        _ if ends_with_sync && is_lone_bind => request::LONE,
        _ if ends_with_sync => request::SETTLED,
        b'Q' if after_first.is_some() => request::SETTLED,
        b'X' => request::SETTLED,
        _ => request::LONG,
    })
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
    report_part(backend, if fits { record_len } else { 0 }, record_len);
}

/// Reports the first `len` bytes of the receive buffer, since the next receive will overwrite them.
#[inline(always)]
pub fn report_part(backend: &mut Backend, len: u64, record_len: u64) {
    with_draft(backend, |backend, draft| {
        draft.begin_without_counters(backend, kind::REQUEST_PART);
        draft.record.args[0] = record_len;
        draft.record.request_len = draft.append(backend.server.receive_buffer, len as usize);
        draft.send(backend);
    });
}
