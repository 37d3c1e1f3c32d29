use bytemuck::{Pod, Zeroable};

use crate::{Lost, ProbeGeneration, Window};

/// Values of [`Record::kind`], each with what its text and `args` hold.
pub mod kind {
    /// Some process executed a program named like a server. The record ends after `pid`.
    pub const SERVER_STARTING: u8 = 1;
    /// A leading part of the next record's text. No counters.
    pub const TEXT_PART: u8 = 2;
    /// Text: an `Identity`. Args: its role.
    pub const LOGIN: u8 = 3;
    /// The backend began a Query, Parse, Bind or Execute message. Text: the statement.
    /// Args: time of receipt or 0, how many bytes the send buffer holds.
    pub const BEGIN: u8 = 4;
    /// Planning is over. Args: the row limit.
    pub const EXECUTE: u8 = 5;
    /// A statement succeeded. Text: its tag on old servers.
    /// Args: its rows on newer ones, how many bytes the send buffer holds.
    pub const COMPLETE: u8 = 6;
    /// The backend is idle again. Text, unless uprobes have followed it all: the last statement.
    /// Args: time of receipt or 0, the server's start time, the server's query id.
    pub const ROUND_TRIP: u8 = 7;
    /// Text: the message. Args: the packed SQLSTATE.
    pub const ERROR: u8 = 8;
    /// The process is about to die inside a statement. Text: that statement.
    /// Args: time of receipt or 0.
    pub const INTERRUPTED: u8 = 9;
    /// Text: the statement, unless `OWN_PLAN`. Args: its `QueryDesc`, the stack pointer, the
    /// text's address.
    pub const NESTED_START: u8 = 10;
    /// Args: the `QueryDesc`, its rows.
    pub const NESTED_END: u8 = 11;
    /// As `NESTED_START`, with no `QueryDesc`.
    pub const NESTED_UTILITY: u8 = 12;
    /// A function caught an error. Text: the message. Args: the packed SQLSTATE, the stack pointer.
    pub const NESTED_CATCH: u8 = 13;
    /// Args: the leader's pid as the server sees it.
    pub const WORKER: u8 = 14;
    /// Args: the wait status, time of receipt or 0, an executor's slice.
    pub const EXIT: u8 = 15;
    /// An executor is idle again. Args: time of receipt or 0, its slice.
    pub const DISPATCH_DONE: u8 = 16;
    /// Text: an `Interconnect`. No counters.
    pub const INTERCONNECT: u8 = 17;
    /// A nested utility command has returned. Args: the stack pointer.
    pub const UTILITY_RETURN: u8 = 18;
    /// The request's part holds what one receive has put in the receive buffer. No counters.
    /// Args: 0, or the length of the encrypted record whose text the part opens with, if it is not empty.
    pub const REQUEST_PART: u8 = 19;
    /// The reply's part holds the send buffer, as it is flushed before a round trip's end. No counters.
    pub const REPLY_PART: u8 = 20;
    /// A look at what the backend is doing. Text, unless `SAME_TEXT`: its present or last statement.
    /// Args: the [`occasion`](super::occasion), the server's start time, the server's query id.
    pub const OBSERVED: u8 = 21;
    /// Some of the reply has left unseen since the last record of a uprobe, or may have if there was none. No counters.
    pub const UNSEEN_FLUSH: u8 = 22;
    /// The session's labels have changed, and hold for the statements that begin from now. Text: `Labels`. No counters.
    pub const LABELS: u8 = 23;
}

/// What has led to an `OBSERVED` record.
pub mod occasion {
    /// The timer has found the backend on a CPU.
    pub const TICK: u64 = 1;
    /// The backend has received its first request in this window.
    pub const REQUEST: u64 = 2;
    /// The statement has failed, or its process is dying.
    pub const FAILURE: u64 = 3;
    /// The backend is about to begin the next message of its request.
    pub const NEXT_MESSAGE: u64 = 4;
    /// The backend is sending a part of its reply, in a round trip whose start no hook has seen.
    pub const FLUSH: u64 = 5;
}

/// Bits of [`Record::flags`].
pub mod flag {
    /// The text goes on past [`limit::TEXT`](super::limit::TEXT), or it may go on past the status entry's copy.
    pub const TEXT_CUT: u16 = 1;
    pub const TEXT_UNREADABLE: u16 = 1 << 1;
    /// `pgBufferUsage` or `pgWalUsage` could not be read.
    pub const USAGE_UNREADABLE: u16 = 1 << 2;
    /// The round trip held at least one statement: it was no login, notification or bare Sync.
    pub const STATEMENT: u16 = 1 << 3;
    /// None of the reply had left the send buffer. Otherwise the record's reply opens with
    /// [`limit::REPLY_OVERLAP`](super::limit::REPLY_OVERLAP) bytes of the flush before.
    pub const WHOLE_REPLY: u16 = 1 << 4;
    /// The error ends the process.
    pub const FATAL: u16 = 1 << 5;
    /// The plan belongs to the top-level statement.
    pub const OWN_PLAN: u16 = 1 << 6;
    /// The plan belongs to a cursor, which stays open while other statements run.
    pub const CURSOR: u16 = 1 << 7;
    /// The round trip left a transaction open, and with it any portal.
    pub const IN_TRANSACTION: u16 = 1 << 8;
    /// GPORCA made the plan.
    pub const OPTIMIZED: u16 = 1 << 9;
    /// The text is that of the process's last `OBSERVED` record, and is left out.
    pub const SAME_TEXT: u16 = 1 << 10;
    /// The backend is between two requests.
    pub const IDLE: u16 = 1 << 11;
    /// A portal is running.
    pub const EXECUTING: u16 = 1 << 12;
    /// The socket hooks have seen every receive and every flush of the round trip.
    pub const FOLLOWED: u16 = 1 << 13;
    /// GPORCA was asked for, and the Postgres planner made the plan.
    pub const FELL_BACK: u16 = 1 << 14;
}

/// Sizes in bytes.
pub mod limit {
    pub const TEXT: usize = TEXT_PART * TEXT_PARTS;
    /// A per-CPU map value holds at most 32 KiB, so long texts travel in parts.
    pub const TEXT_PART: usize = 8 << 10;
    pub const TEXT_PARTS: usize = 8;
    /// The size of `PqSendBuffer` and of `PqRecvBuffer`.
    pub const SOCKET_BUFFER: usize = 8192;
    pub const REPLY_OVERLAP: usize = 512;
    pub const BUFFER_USAGE: usize = 144;
    pub const WAL_USAGE: usize = 32;
    pub const RING: u32 = 8 << 20;
}

/// A process's counters since it was forked. Statements are differences between two of these, so
/// a lost record costs its statement's figures and never the totals.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Counters {
    pub cpu_ns: u64,
    /// These two move in timer ticks, and only give the ratio.
    pub user_ns: u64,
    pub kernel_ns: u64,
    /// The part of `cpu_ns` that programs used which it started and waited for.
    pub programs_ns: u64,
    /// The pid of the newest child that it has not waited for, or 0.
    pub newest_child: u64,
    /// The time spent on a run queue, waiting for a CPU.
    pub queued_ns: u64,
    /// The I/O counters, in the order of `/proc/PID/io`.
    pub io: [u64; 7],
    pub minor_faults: u64,
    pub major_faults: u64,
    /// These four are zero where they were not read, and then stand as in the record before.
    pub rss_pages: u64,
    pub vsize_pages: u64,
    pub peak_pages: u64,
    pub private_pages: u64,
    pub spill_files: u64,
    pub spill_bytes: u64,
    /// The first bytes of `pgWalUsage`, on a server that has it.
    pub wal: [u8; limit::WAL_USAGE],
    /// The bytes of `pgBufferUsage`. GCC lays the two out like this, and one read then fills both.
    pub buffers: [u8; limit::BUFFER_USAGE],
}

/// The fixed start of every ring record. The text, the reply's part and the request's part follow.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Record {
    pub kind: u8,
    pub server: u8,
    pub flags: u16,
    pub pid: u32,
    pub born: u64,
    /// Monotonic nanoseconds.
    pub at: u64,
    /// How many of the process's records were lost before this one.
    pub lost: Lost,
    pub generation: ProbeGeneration,
    pub window: Window,
    /// The change count of the process's status entry, or 0 if that was not read. It rises with every statement.
    pub changes: u32,
    /// How much of the text went ahead in `TEXT_PART` records.
    pub text_offset: u32,
    pub text_len: u32,
    pub reply_len: u16,
    pub request_len: u16,
    /// On Greenplum, `gp_session_id` and `gp_command_count`; for an executor, the last that it was sent.
    pub session: i32,
    pub ccnt: i32,
    pub args: [u64; 3],
    pub counters: Counters,
}
