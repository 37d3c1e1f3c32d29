//! The vocabulary of the tables. Only `Work` and `Wait` take time, and all times are in milliseconds.

use yagpcc_common::ProbeSet;

use crate::{BackendState, Occasion, ProcessExit, UnfinishedWork};

pub const DIVISION_BY_ZERO: &str = "22012";
pub const SYNTAX_ERROR: &str = "42601";
pub const CANCELED: &str = "57014";

#[derive(Clone, Copy)]
pub enum Step {
    /// The process uses the CPU for this long.
    Work(u64),
    /// The process sleeps for this long.
    Wait(u64),
    /// Greenplum sets `gp_command_count`.
    Count(i32),
    /// Greenplum gives the session this id, and counts from 0 again.
    NewSessionId(i32),
    /// The client's request arrives. Only a socket hook sees that.
    Receive,
    /// The transaction that later round trips end in begins.
    InTransaction,
    /// A probe reports this application and the role with this OID. The user's is 10.
    Labels(&'static str, u32),
    /// The same changes, and no probe sees it. Only later samples and scans do.
    UnseenLabels(&'static str, u32),
    /// The catalog has read these roles.
    Roles(&'static [(u32, &'static str)]),

    /// A Query, Parse, Bind or Execute message for this text begins.
    Begin(&'static str),
    /// A portal runs with this row limit.
    Execute(u64),
    /// A command tag with this many rows is sent.
    Complete(u64),
    /// An error with this SQLSTATE is raised.
    Error(&'static str),
    /// A round trip that uprobes have followed ends.
    Ready,
    /// A round trip ends that held no statement.
    ReadyWithNothing,
    /// A round trip ends, with this last text and these messages in its reply: `1` and `2` for a Parse and a
    /// Bind, `D` for a row, `s` for a suspended portal, and `C` with its rows for a command tag.
    /// A text that ends in `...` is cut there.
    Reply(&'static str, &'static str),
    /// The receive buffer holds these messages, parted by `|`, with `,` for a NUL.
    Request(&'static str),
    /// The same, in a request that takes several receives.
    RequestPart(&'static str),
    /// The same, in a TLS record. With no messages, the record was too long for the buffer.
    EncryptedPart(&'static str),
    /// These messages of the reply leave before its end. `_` stands for a space.
    Flush(&'static str),
    OpenWindow(u32),
    CloseWindow,
    /// A statement begins that no hook sees.
    Start,
    /// A probe finds the backend in this state and this statement.
    Observe(Occasion, BackendState, &'static str),
    /// A pipeline runs this many calls that no hook sees, each of which adds these messages to the send buffer.
    Calls(u32, &'static str),
    /// The send buffer is flushed, which no hook sees.
    SendUnseen,
    /// A scan of the status entries finds this statement running, and the next comes 50 ms later.
    Scan(&'static str),
    /// A tick falls in a parallel worker whose plan has this text.
    WorkerTick(&'static str),
    /// A parallel worker exits that has worked for this long, and has read as many bytes.
    WorkerExit(u64),
    /// The estimates are reported, with ticks 2 ms apart and windows that have taken all of the time.
    Estimate,
    /// The backend is about to die in this statement.
    Interrupted(&'static str),
    Exit(ProcessExit),

    /// An executor starts at this depth of the call stack.
    Plan(u64, &'static str),
    Cursor(u64, &'static str),
    Utility(u64, &'static str),
    /// The executor that started at this depth ends, with this many rows.
    PlanEnd(u64, u64),
    /// The open cursor ends, with this many rows.
    CursorEnd(u64),
    /// The utility command that started at this depth returns.
    UtilityReturn(u64),
    /// An error is caught by the function that started a statement at this depth.
    Catch(u64, &'static str),
    /// A Greenplum executor answers a message for this slice.
    Answer(i32),

    /// A sample finds this statement being parsed or planned.
    SamplePlanning(&'static str),
    /// A sample finds this statement executing.
    Sample(&'static str),
    /// A sample finds this statement with a cancel request on its way.
    SampleCancelling(&'static str),
    /// A sample finds this statement executing, reads its plans, and finds no statement inside it.
    SampleWithNothingNested(&'static str),
    SampleIdle,
    /// The collector looks for pauses that have lasted too long.
    Tick,
    /// The collector changes to these probes.
    Probes(ProbeSet),
    /// The collector begins to remove the backend's own uprobes on nested statements.
    NestedProbesGone,
    LoseRecord,
    LoseNestedRecord,
    /// The probes come back after being detached.
    Gap,
    /// The agent stops in good order.
    Stop(UnfinishedWork),
    /// A new agent finds the process running this statement. If the last one did not stop, it was killed.
    Restart(&'static str),
    /// The tracker is closed, as when the process is found gone.
    Close,
}
