//! Counts Greenplum's datagrams from their headers, where the server's own counters cannot be found.
//!
//! | Raw tracepoint | Yields |
//! |---|---|
//! | `sys_enter`, for `sendto` | Packets sent and sent again, status queries, notices of disorder |
//! | `sys_exit`, for `recvfrom` | Packets and acknowledgements received |
//!
//! They write no records: the counts travel in `INTERCONNECT`.

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::LruHashMap,
    programs::RawTracePointContext,
};
use yagpcc_common::{Memory, Probe};

use crate::{
    backend::{Backend, watched},
    maps::{hit, kernel},
    memory::{User, kernel_field},
};

const TO_SENDER: u32 = 1;
const DISORDER: u32 = 32;
const DUPLICATE: u32 = 64;
const CAPACITY: u32 = 128;

/// The highest sequence number sent, by pid, interconnect, motion, receiver and session, which tells
/// a reused pid apart. A packet has no mark that says it is sent again.
#[map]
static SEQUENCES: LruHashMap<[u32; 5], u32> = LruHashMap::with_max_entries(32_768, 0);

struct Header {
    connection: [u32; 5],
    flags: u32,
    len: u32,
    sequence: u32,
}

/// The header of the datagram in a call with these registers. The agent has checked these places
/// against the layout.
#[inline(always)]
fn header(backend: &Backend, registers: u64) -> Option<Header> {
    // Only the interconnect names a peer in these calls.
    if backend.server.greenplum.counted_header == 0
        || kernel_field::<u64>(registers, kernel(|k| &k.regs_peer))? == 0
    {
        return None;
    }
    let words = User.value::<[u32; 16]>(kernel_field(registers, kernel(|k| &k.regs_buffer))?)?;
    let [motion, _, _, _, _, session, instance, _, _, _, receiver, _, flags, len, sequence, _] = words;
    Some(Header { connection: [backend.pid, instance, motion, receiver, session], flags, len, sequence })
}

#[inline(always)]
fn count(counter: &mut u32) {
    *counter = counter.wrapping_add(1);
}

#[raw_tracepoint]
fn packet_send(context: RawTracePointContext) {
    let Some(stats) = hit(Probe::PacketSend) else { return };
    if context.arg::<u32>(1) != kernel(|k| &k.syscall_sendto) {
        return;
    }
    let Some(backend) = watched().and_then(|(pid, process)| Backend::new(pid, process, stats)) else {
        return;
    };
    let Some(header) = header(&backend, context.arg(0)) else { return };
    let packets = &mut backend.process.packets;
    if header.flags & TO_SENDER != 0 {
        if header.flags & DISORDER != 0 {
            count(&mut packets.disordered);
        } else if header.flags & DUPLICATE != 0 {
            count(&mut packets.duplicated);
        }
    } else if header.flags == CAPACITY && header.len == backend.server.greenplum.counted_header {
        count(&mut packets.status_queries);
    } else {
        packets.instance = header.connection[1];
        match SEQUENCES.get_ptr_mut(header.connection) {
            // SAFETY: only this thread uses this key, and an evicted entry stays valid memory.
            Some(highest) if unsafe { *highest } >= header.sequence => {
                return count(&mut packets.retransmitted);
            }
            // SAFETY: as above.
            Some(highest) => unsafe { *highest = header.sequence },
            // If it fails, a retransmit counts as a new packet.
            None => _ = SEQUENCES.insert(header.connection, header.sequence, 0),
        }
        count(&mut packets.sent);
    }
}

#[raw_tracepoint]
fn packet_receive(context: RawTracePointContext) {
    let (registers, received) = (context.arg(0), context.arg::<i64>(1));
    let Some(stats) = hit(Probe::PacketReceive).filter(|_| received > 0) else { return };
    let Some(backend) = watched().and_then(|(pid, process)| Backend::new(pid, process, stats)) else {
        return;
    };
    if kernel_field(registers, kernel(|k| &k.regs_syscall)) != Some(kernel(|k| &k.syscall_recvfrom)) {
        return;
    }
    let Some(header) = header(&backend, registers).filter(|header| i64::from(header.len) == received) else {
        return;
    };
    let packets = &mut backend.process.packets;
    if header.flags & TO_SENDER == 0 {
        count(&mut packets.received);
    } else if header.connection[1] == packets.instance {
        count(&mut packets.acknowledgements);
    }
}
