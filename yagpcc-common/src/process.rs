use bytemuck::{Pod, Zeroable};

use crate::{Packets, ProbeGeneration, ReportedLabels, Window};

/// Values of [`Process::role`].
pub mod role {
    /// Forked, but not yet through login.
    pub const UNKNOWN: u8 = 0;
    pub const POSTMASTER: u8 = 1;
    pub const CLIENT: u8 = 2;
    pub const PARALLEL_WORKER: u8 = 3;
    pub const BACKGROUND: u8 = 4;
    /// It runs what a Greenplum coordinator's backend sends it.
    pub const EXECUTOR: u8 = 5;

    pub const fn takes_requests(role: u8) -> bool {
        role == CLIENT || role == EXECUTOR
    }
}

/// Values of [`Process::flushed`].
pub mod flushes {
    /// All of the present reply is in the send buffer.
    pub const NONE: u8 = 0;
    /// Some of it has left, and the hooks have seen each flush.
    pub const SEEN: u8 = 1;
    /// Some of it may have left while no socket hook was there.
    pub const UNSEEN: u8 = 2;
}

/// Values of [`Process::request`].
pub mod request {
    /// No further receive of the present request is of interest.
    pub const SETTLED: u8 = 0;
    /// It takes several receives, each of which is reported.
    pub const LONG: u8 = 1;
    /// It comes in encrypted records, each of which is reported when the next begins.
    pub const ENCRYPTED: u8 = 2;
    /// It is one Query, or one Bind with its Execute and Sync. Unless it fails or its text is cut, the status
    /// entry and the reply tell all that it has run.
    pub const LONE: u8 = 3;

    /// Whether the further receives of such a request are reported.
    pub const fn is_streamed(request: u8) -> bool {
        request == LONG || request == ENCRYPTED
    }
}

/// A watched process, keyed by its pid. Once inserted, only its own hooks change it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Process {
    /// Monotonic time of the first receive since the last round trip ended; 0 if there was none.
    pub received_at: u64,
    /// Stands for its client's socket, and is 0 until a reply has shown which that is.
    pub socket: u64,
    /// The server's own start time of the last statement reported. A new value means a new one.
    pub activity_start: i64,
    /// The same for the last statement whose text an `OBSERVED` record has had.
    pub observed_start: i64,
    /// The values of `MyBEEntry` and `PqSendBuffer`, which never change after login.
    pub status_entry: u64,
    pub send_buffer: u64,
    /// Monotonic time of the fork or adoption, which tells two holders of one pid apart.
    pub born: u64,
    pub spill_files: u64,
    pub spill_bytes: u64,
    pub stat: PendingStat,
    pub mark: ReplyMark,
    pub labels: ReportedLabels,
    pub lost: Lost,
    /// The window in which a hook last saw it. What it notes of a round trip holds only within that one.
    pub window: Window,
    /// The change count of its status entry, and the bytes in its send buffer, at the last flush.
    pub changes_at_flush: u32,
    pub flush_len: u32,
    /// One of [`request`].
    pub request: u8,
    /// Non-zero once the probe on recovery has reported the error that is being handled.
    pub has_reported_error: u8,
    /// How much of the body of an encrypted record has been received.
    pub record_len: u16,
    /// Index into the `SERVERS` array.
    pub server: u8,
    pub role: u8,
    /// The [spell of uprobes](ProbeGeneration::uprobe_spell) that has followed the present round trip, or 0.
    pub traced: u8,
    /// One of [`flushes`].
    pub flushed: u8,
    /// When its memory figures were last read, in a coarse count that wraps.
    pub memory_read_at: u16,
    /// Non-zero once it is known to have had a child.
    pub has_reaped: u8,
    /// Non-zero while an executor's `slice` has yet to be read.
    pub slice_wanted: u8,
    /// What an executor is running, or ran last.
    pub ccnt: i32,
    pub slice: i32,
    pub packets: Packets,
}

/// A process's last call of `stat`, in a server whose temporary files are counted by such calls.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct PendingStat {
    /// The address of the path; 0 once an `unlink` has followed.
    pub path: u64,
    /// The address of the buffer that the call fills.
    pub buffer: u64,
    /// A hash of what the buffer held before the call.
    pub digest: u64,
}

/// The place in a backend's send buffer up to which the uprobes have accounted for the reply.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct ReplyMark {
    /// The eight bytes before `end`. They are likely to change if the buffer is flushed and filled anew.
    pub tail: u64,
    pub end: u32,
    /// The buffer holds at least this much until it is flushed.
    pub min_len: u32,
}

/// How many of a process's records did not fit in the ring.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Lost {
    pub top_level: u32,
    /// Losing these leaves the top-level statement intact.
    pub nested: u32,
}

impl Lost {
    /// Moves on to `now`, and returns by how much. A count read from the map can be older than one
    /// from the ring, and then changes nothing.
    #[inline]
    #[must_use]
    pub fn catch_up(&mut self, now: Self) -> Self {
        let step = |known: &mut u32, now: u32| {
            let news = now.wrapping_sub(*known).cast_signed().max(0).cast_unsigned();
            *known = known.wrapping_add(news);
            news
        };
        Self {
            top_level: step(&mut self.top_level, now.top_level),
            nested: step(&mut self.nested, now.nested),
        }
    }
}

impl Process {
    /// How many processes can have uprobes of their own at once.
    pub const MAX_FOCUSED: u32 = 256;

    /// How many processes can be watched at once, unless the agent says otherwise.
    pub const CAPACITY: u32 = 16_384;

    /// Whether uprobes began to follow its present round trip, and have gone since. They do not take it up again.
    pub const fn has_lost_uprobes(&self, generation: ProbeGeneration) -> bool {
        self.traced != 0 && self.traced != generation.uprobe_spell()
    }

    /// Whether the socket hooks have reported parts of its present round trip, and so have to see the rest.
    pub const fn has_reported_parts(&self) -> bool {
        let has_parts = self.flushed == flushes::SEEN || request::is_streamed(self.request);
        self.received_at != 0 && self.traced == 0 && has_parts
    }
}
