//! Building a record and handing it to the ring.

use core::mem::offset_of;

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    macros::map,
    maps::PerCpuArray,
};
use yagpcc_common::{Counters, Memory, Record, Server, StatusLayout, flag, kind, limit, role};

use crate::{
    backend::Backend,
    maps::{RECORDS, generation, window},
    memory::{User, at_most},
    task,
};

const PAYLOAD: usize = limit::TEXT_PART + limit::REPLY_OVERLAP + 2 * limit::SOCKET_BUFFER;

/// Hooks can be preempted by other hooks, so each CPU has several drafts. One more follows them.
const SHARED_DRAFTS: u32 = 4;

/// Waking the agent costs more than a record does, so it mostly comes on its own timer. The
/// ring's level is looked at once in this many records.
const RECORDS_PER_LEVEL_CHECK: u64 = 32;
/// Uprobes are dear, so the governor hears of a burst of them without waiting for that timer.
const TRACED_RECORDS_PER_WAKEUP: u64 = 256;
const LARGE_RECORD: usize = 4096;

#[map]
static DRAFTS: PerCpuArray<Draft> = PerCpuArray::with_max_entries(SHARED_DRAFTS + 1, 0);

/// A record under construction. Building it here, and not in the ring, lets it take only the
/// bytes that it needs.
#[repr(C)]
pub struct Draft {
    users: u64,
    status: [u64; StatusLayout::MAX_SPAN / 8],
    pub record: Record,
    payload: [u8; PAYLOAD],
}

/// Runs `build` with a draft that no other hook is using; a drop is counted if there is none.
#[inline(always)]
pub fn with_draft(backend: &mut Backend, build: impl FnOnce(&mut Backend, &mut Draft)) {
    let Some(draft) = Draft::acquire() else {
        count_drop(backend, false);
        return;
    };
    build(backend, draft);
    draft.add_users(-1);
}

/// Has the agent read the ring now.
#[inline(always)]
pub fn wake_agent() {
    // With a full ring the agent is awake already.
    let _ = RECORDS.output::<u32>(0, BPF_RB_FORCE_WAKEUP.into());
}

/// Sends one record, which `fill` completes.
#[inline(always)]
pub fn emit(backend: &mut Backend, kind: u8, fill: impl FnOnce(&mut Backend, &mut Draft)) {
    with_draft(backend, |backend, draft| {
        draft.begin(backend, kind);
        fill(backend, draft);
        draft.send(backend);
    });
}

#[inline(always)]
pub fn count_drop(backend: &mut Backend, nested: bool) {
    let lost = &mut backend.process.lost;
    lost.nested = lost.nested.wrapping_add(nested.into());
    lost.top_level = lost.top_level.wrapping_add((!nested).into());
    backend.stats.dropped += 1;
    if !nested {
        // The agent no longer trusts the labels that it has, so they are sent again.
        backend.process.labels.digest = 0;
    }
}

/// Copies `pgWalUsage` and `pgBufferUsage`, as far as the server has them. Returns whether it could.
#[inline(always)]
fn read_usage(counters: &mut Counters, server: &Server) -> bool {
    const WAL_AT: usize = offset_of!(Counters, wal);
    const { assert!(offset_of!(Counters, buffers) == WAL_AT + limit::WAL_USAGE) };
    let size = at_most::<{ limit::BUFFER_USAGE }>(server.buffer_usage_size as usize);
    if server.wal_usage.wrapping_add(limit::WAL_USAGE as u64) == server.buffer_usage {
        let both = core::ptr::from_mut(counters).cast::<u8>().wrapping_add(WAL_AT);
        // SAFETY: `buffers` follows `wal` without a gap, and `size` is at most its size.
        return unsafe { User::copy(server.wal_usage, both, limit::WAL_USAGE + size) };
    }
    let has_wal = server.wal_usage == 0 || User.fill(server.wal_usage, &mut counters.wal);
    // SAFETY: `size` is at most the size of `buffers`.
    let has_buffers = server.buffer_usage == 0
        || unsafe { User::copy(server.buffer_usage, counters.buffers.as_mut_ptr(), size) };
    has_wal && has_buffers
}

impl Draft {
    /// The draft of the hook on sending. It needs no lock, since the kernel never runs a tracepoint's program
    /// twice at once on one CPU.
    #[inline(always)]
    pub fn of_send_hook() -> Option<&'static mut Self> {
        // SAFETY: no other program takes this index.
        Some(unsafe { &mut *DRAFTS.get_ptr_mut(SHARED_DRAFTS)? })
    }

    #[inline(always)]
    fn acquire() -> Option<&'static mut Self> {
        for index in 0..SHARED_DRAFTS {
            if let Some(draft) = Self::try_lock(index) {
                return Some(draft);
            }
        }
        None
    }

    /// Adds first and looks second: kernels before 5.12 have no compare-and-swap. Two rivals may
    /// both fail, but never both succeed.
    #[inline(always)]
    fn try_lock(index: u32) -> Option<&'static mut Self> {
        // SAFETY: until the lock is held only `users` is touched, and that atomically.
        let draft = unsafe { &mut *DRAFTS.get_ptr_mut(index)? };
        draft.add_users(1);
        // SAFETY: it is a reference.
        if unsafe { core::ptr::read_volatile(&raw const draft.users) } == 1 {
            return Some(draft);
        }
        draft.add_users(-1);
        None
    }

    #[inline(always)]
    fn add_users(&mut self, change: i64) {
        // SAFETY: an atomic add to an aligned field of our own.
        unsafe {
            core::arch::asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) &raw mut self.users, in(reg) change);
        }
    }

    /// Copies the backend's status entry, in one call, for [`Self::status`] to pick from.
    #[inline(always)]
    pub fn read_status(&mut self, backend: &Backend) -> bool {
        let span = at_most::<{ StatusLayout::MAX_SPAN }>(backend.server.status.span as usize);
        // SAFETY: `span` is at most the size of `status`.
        unsafe { User::copy(backend.process.status_entry, self.status.as_mut_ptr().cast(), span) }
    }

    /// The status entry's field at `offset`. A 32-bit one is in the low half.
    #[inline(always)]
    pub fn status(&self, offset: u32) -> u64 {
        let offset = at_most::<{ StatusLayout::MAX_SPAN - 1 }>(offset as usize);
        self.status[offset / 8 % self.status.len()] >> (offset % 8 * 8)
    }

    /// The change count in the status entry that was read last.
    #[inline(always)]
    pub fn changes(&self) -> u32 {
        self.status(StatusLayout::CHANGE_COUNT) as u32
    }

    /// Starts a record with the time and nothing that is counted.
    #[inline(always)]
    pub fn begin_without_counters(&mut self, backend: &Backend, kind: u8) {
        let record = &mut self.record;
        record.kind = kind;
        record.server = backend.process.server;
        record.flags = 0;
        record.pid = backend.pid;
        record.born = backend.process.born;
        record.generation = generation();
        record.window = window();
        record.changes = 0;
        record.text_offset = 0;
        record.text_len = 0;
        record.reply_len = 0;
        record.request_len = 0;
        for argument in &mut record.args {
            // SAFETY: it is a reference. Plain writes would be merged into a call of a bytewise `memset`.
            unsafe { core::ptr::write_volatile(argument, 0) };
        }
        record.at = task::now();

        let greenplum = &backend.server.greenplum;
        (record.session, record.ccnt) = (0, backend.process.ccnt);
        if greenplum.is_present() && backend.process.role == role::CLIENT {
            record.session = User.value(greenplum.session_id).unwrap_or(0);
            record.ccnt = User.value(greenplum.command_count).unwrap_or(0);
        }
    }

    /// Starts a record with the time and the process's counters.
    #[inline(always)]
    pub fn begin(&mut self, backend: &mut Backend, kind: u8) {
        self.begin_without_counters(backend, kind);
        let record = &mut self.record;
        let counters = &mut record.counters;
        task::read_counters(counters, backend.process, record.at);
        if backend.server.greenplum.is_present() {
            task::add_other_threads(counters);
        }
        counters.spill_files = backend.process.spill_files;
        counters.spill_bytes = backend.process.spill_bytes;
        if !read_usage(counters, backend.server) {
            record.flags |= flag::USAGE_UNREADABLE;
        }
    }

    /// Makes the record's text a struct.
    #[inline(always)]
    pub fn payload_as<T: Copy>(&mut self) -> &mut T {
        const { assert!(size_of::<T>() <= limit::TEXT_PART && align_of::<T>() <= align_of::<Record>()) };
        self.record.text_len = size_of::<T>() as u32;
        // SAFETY: size and alignment are checked above, and the shared structs are plain data.
        unsafe { &mut *self.payload.as_mut_ptr().cast() }
    }

    /// Makes the C string at `address` the record's text. All but its last part are sent at once.
    #[inline(always)]
    pub fn read_text(&mut self, backend: &mut Backend, mut address: u64) {
        let kind = self.record.kind;
        for part in 1..=limit::TEXT_PARTS {
            let Some(len) = User::c_string(address, &mut self.payload[..=limit::TEXT_PART]) else {
                self.record.text_len = 0;
                self.record.flags |= flag::TEXT_UNREADABLE;
                return;
            };
            self.record.text_len = len as u32;
            address = address.wrapping_add(limit::TEXT_PART as u64);
            if len < limit::TEXT_PART || User.value::<u8>(address) == Some(0) {
                return;
            }
            if part < limit::TEXT_PARTS {
                self.record.kind = kind::TEXT_PART;
                self.send(backend);
                self.record.kind = kind;
                self.record.text_offset += limit::TEXT_PART as u32;
            }
        }
        self.record.flags |= flag::TEXT_CUT;
    }

    /// Like [`Self::read_text`]. If `address` is 0, it takes the copy in the status entry that was read last.
    #[inline(always)]
    pub fn read_text_or_copy(&mut self, backend: &mut Backend, address: u64) {
        let status = &backend.server.status;
        self.read_text(backend, if address == 0 { self.status(status.text) } else { address });
        if address == 0 && self.record.text_offset + self.record.text_len >= status.cut_from {
            self.record.flags |= flag::TEXT_CUT;
        }
    }

    /// The last bytes of the payload, which must have that many.
    #[inline(always)]
    pub fn last_bytes(&self) -> Option<&[u8; 6]> {
        let start = at_most::<{ PAYLOAD - 6 }>(self.payload_len().wrapping_sub(6));
        self.payload.get(start..)?.first_chunk()
    }

    #[inline(always)]
    fn payload_len(&self) -> usize {
        let record = &self.record;
        at_most::<PAYLOAD>(record.text_len as usize + record.reply_len as usize + record.request_len as usize)
    }

    /// Copies `len` bytes to the payload's end, and returns how many it could read.
    #[inline(always)]
    pub fn append(&mut self, address: u64, len: usize) -> u16 {
        let start = at_most::<{ PAYLOAD - limit::SOCKET_BUFFER }>(self.payload_len());
        let len = at_most::<{ limit::SOCKET_BUFFER }>(len);
        // SAFETY: the two bounds keep the copy within `payload`.
        let copied = unsafe { User::copy(address, (&raw mut self.payload).cast::<u8>().add(start), len) };
        if copied { len as u16 } else { 0 }
    }

    /// Hands the record to the ring, and counts a drop if that is full.
    #[inline(always)]
    pub fn send(&mut self, backend: &mut Backend) {
        if !self.try_send(backend) {
            // A missing part shows in the next record's `text_offset`, and hides no boundary.
            let is_part = matches!(self.record.kind, kind::TEXT_PART | kind::REQUEST_PART | kind::REPLY_PART);
            let is_inner = matches!(self.record.kind, kind::INTERCONNECT | kind::UTILITY_RETURN);
            count_drop(backend, is_part || is_inner || self.is_nested());
        }
    }

    #[inline(always)]
    const fn is_nested(&self) -> bool {
        matches!(self.record.kind, kind::NESTED_START..=kind::NESTED_CATCH)
    }

    /// Returns whether the ring had room for the record.
    #[inline(always)]
    pub fn try_send(&mut self, backend: &mut Backend) -> bool {
        self.record.lost = backend.process.lost;
        backend.stats.records += 1;
        let count = backend.stats.records;
        let large = self.payload_len() >= LARGE_RECORD;
        let wake = (count.is_multiple_of(TRACED_RECORDS_PER_WAKEUP)
            && (backend.process.traced != 0 || self.is_nested()))
            || ((count.is_multiple_of(RECORDS_PER_LEVEL_CHECK) || large)
                && RECORDS.query(BPF_RB_AVAIL_DATA.into()) > u64::from(limit::RING / 4));
        let flags = if wake { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };

        let len = size_of::<Record>() + self.payload_len();
        // SAFETY: `payload` follows `record` without a gap, and `len` ends within it.
        let bytes = unsafe { core::slice::from_raw_parts((&raw const self.record).cast::<u8>(), len) };
        RECORDS.output::<[u8]>(bytes, flags.into()).is_ok()
    }
}
