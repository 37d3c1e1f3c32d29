//! What the probes tell of a process. Each event comes with a snapshot of the process's counters.

use yagpcc_model::{Generator, Timestamp};

use crate::protocol::{SocketBuffers, TripBytes};

/// A text in the database's encoding. It is empty if it could not be read.
#[derive(Clone, Copy, Debug, Default)]
pub struct EncodedText<'a> {
    pub bytes: &'a [u8],
    /// The text goes on past these bytes.
    pub cut: bool,
}

/// A client's request and the reply to it, in which some statement ran or was prepared.
#[derive(Clone, Copy, Debug)]
pub struct RoundTrip<'a> {
    /// The text of the last statement, unless a `Begin` has had it.
    pub text: EncodedText<'a>,
    /// When the request was received, if a socket hook saw that.
    pub received: Option<u64>,
    /// The `query_start` of `pg_stat_activity`.
    pub activity_start: Option<Timestamp>,
    pub server_query_id: i64,
    pub bytes: TripBytes<'a>,
}

/// What has led to an [`Observation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// The timer has found the backend on a CPU.
    Tick,
    /// The backend has received its first request in a window.
    Request,
    /// The backend's statement has failed, or the backend is dying.
    Failure,
    /// It is about to begin the next message of its request.
    NextMessage,
    /// It is sending a part of its reply, in a round trip that has begun before the window.
    Flush,
    /// The collector has read it from outside.
    Poll,
}

/// What a backend was found doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendState {
    Idle {
        in_transaction: bool,
    },
    /// It is working on a statement, and no portal is running.
    Preparing,
    Executing,
}

/// A look at a backend whose statements no hook follows.
#[derive(Clone, Copy, Debug)]
pub struct Observation<'a> {
    pub occasion: Occasion,
    pub state: BackendState,
    /// The text of its present or last statement. `None` if that is as in the observation before.
    pub text: Option<EncodedText<'a>>,
    /// They are empty if the backend is idle, and at a further tick in the same message.
    pub buffers: SocketBuffers<'a>,
    /// The `query_start` of `pg_stat_activity`, which tells one statement from the next.
    pub activity_start: Option<Timestamp>,
    pub server_query_id: i64,
}

/// The start of an executor or of a utility command inside a top-level statement.
#[derive(Clone, Copy, Debug)]
pub struct NestedCall<'a> {
    /// The address of the executor's `QueryDesc`, or `None` for a utility command.
    pub query_desc: Option<u64>,
    /// The stack grows down, so a deeper call has a lower one.
    pub stack_pointer: u64,
    pub text_address: u64,
    /// `None` if the text is the top-level statement's own.
    pub text: Option<EncodedText<'a>>,
    pub is_cursor: bool,
    /// `None` for a utility command.
    pub generator: Option<Generator>,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessExit {
    Clean,
    /// It exited with this code, which is not 0.
    Code(i32),
    /// It was killed by this signal.
    Signal(i32),
}

/// Something that a probe saw. `received` is always the monotonic time at which the process received the
/// request that it is working on, and `sqlstate` is packed as the server holds it.
#[derive(Clone, Copy, Debug)]
pub enum BackendEvent<'a> {
    /// A Query, Parse, Bind or Execute message begins. The probe cannot tell them apart.
    Begin {
        text: EncodedText<'a>,
        received: Option<u64>,
        /// How many bytes of the reply to earlier messages the send buffer holds.
        unsent: usize,
    },
    /// A portal begins to run. A `row_limit` of 0 means all rows.
    Execute {
        row_limit: u64,
    },
    /// A statement has run to its end, and its command tag is being sent.
    Complete {
        rows: u64,
        /// How many bytes come before the tag in the send buffer.
        unsent: usize,
    },
    /// The backend is ready for the next request. `trip` is `None` if the last one held no statement.
    Idle {
        trip: Option<RoundTrip<'a>>,
        in_transaction: bool,
    },
    /// An error is being reported to the client.
    Error {
        sqlstate: u64,
        message: EncodedText<'a>,
        /// It ends the process.
        is_fatal: bool,
    },
    /// The backend is about to die in a statement whose `Begin` no uprobe saw.
    Interrupted {
        text: EncodedText<'a>,
        received: Option<u64>,
    },
    Observed(Observation<'a>),
    NestedStart(NestedCall<'a>),
    /// The executor with that `QueryDesc` has ended.
    NestedEnd {
        query_desc: u64,
        rows: u64,
    },
    /// A nested utility command has returned to the function whose frame is at `stack_pointer`.
    UtilityReturn {
        stack_pointer: u64,
    },
    /// The function whose frame is at `stack_pointer` has caught an error.
    NestedCatch {
        sqlstate: u64,
        message: EncodedText<'a>,
        stack_pointer: u64,
    },
    /// The process is exiting. `slice` means something only for a Greenplum executor.
    Exit {
        how: ProcessExit,
        received: Option<u64>,
        slice: i32,
    },
    /// A Greenplum executor has answered a message from its coordinator.
    DispatchDone {
        received: Option<u64>,
        slice: i32,
    },
}

impl BackendEvent<'_> {
    /// Whether the event by itself leaves the top-level statement as it is.
    pub(crate) const fn keeps_statement(&self) -> bool {
        matches!(
            self,
            Self::NestedStart(_)
                | Self::NestedEnd { .. }
                | Self::UtilityReturn { .. }
                | Self::NestedCatch { .. }
                | Self::Observed(Observation { occasion: Occasion::Tick | Occasion::Flush, .. })
        )
    }
}
