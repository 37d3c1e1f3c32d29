//! Turns the events and samples of a server's processes into statements.
//!
//! Nothing here does I/O or reads a clock. Times come in with the events, and whatever must outlive the agent
//! goes through [`CcntStore`] and [`CheckpointStore`], which the collector implements with files.
//!
//! - [`BackendTracker`] follows one client's backend. Start with the transition table at the top of
//!   `backend/phase.rs`. The tables of events in `tests/` show it at work.
//! - [`ExecutorTracker`] follows one Greenplum executor.
//! - [`StatementBuilder`] makes every `Statement`, whichever source has measured it.
//! - [`Estimator`] scales what the level `sampled` sees of short statements to the sessions' exact totals.
//! - [`Reporter`] passes the results on to the store.
//!
//! Every figure is the difference between two [`CounterSnapshot`]s of a process.

mod attribution;
mod backend;
mod builder;
mod capabilities;
mod ccnt;
mod checkpoint;
mod clock;
mod coordinator;
mod counters;
mod cursor;
mod estimate;
mod event;
mod executed;
mod executor;
mod nested;
mod network;
mod open_statement;
mod output;
mod owners;
mod plans;
mod protocol;
mod sample;
mod script;
mod session;
mod snapshot;
mod spill;
#[cfg(test)]
mod tests;
mod texts;
mod totals;
mod waits;

pub use attribution::{AttributedRound, AuditedProcess, AuditedServer, CpuAttribution};
pub use backend::{BackendTracker, FirstSeen, NewBackend, SINGLE_AFTER_NANOS, Sighting, SlowStatement};
pub use builder::{StatementBuilder, StatementOutcome};
pub use capabilities::{GreenplumCapabilities, ServerCapabilities};
pub use ccnt::{CcntAllocator, CcntLease, CcntStore};
pub use checkpoint::{Checkpoint, CheckpointOwner, CheckpointStore, SavedCounters, SavedLabels};
pub use clock::WallClock;
pub use counters::{ChildProgram, ProcessCounters, SpillTotals};
pub use estimate::{Estimator, Flush};
pub use event::{
    BackendEvent, BackendState, EncodedText, NestedCall, Observation, Occasion, ProcessExit, RoundTrip,
};
pub use executor::{ExecutorStart, ExecutorTracker};
pub use output::{Reporter, UnfinishedWork};
pub use owners::SessionOwner;
pub use plans::{ExecutingPlan, PlanFigures, PlanSample, RootNodeFigures};
pub use protocol::{
    PreparedSource, PreparedTextReader, ReplyExtent, RequestPart, SocketBuffers, TripBytes, rows_in_tag,
};
pub use sample::{BackendSample, ExecutorSample, IdleSample, NetworkSample, OwnedText, StatementSample};
pub use snapshot::{CounterSnapshot, WorkDone};
pub use waits::{Sleepers, WaitTimes};
