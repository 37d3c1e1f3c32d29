//! What the collector reads of a running process from outside, between its events.

use yagpcc_common::{Interconnect, Labels, Packets};
use yagpcc_model::{NodeReadings, Timestamp};

use crate::{
    counters::{ChildProgram, ProcessCounters},
    event::EncodedText,
    plans::{PlanFigures, PlanSample},
    snapshot::CounterSnapshot,
    waits::Sleepers,
};

/// A [`EncodedText`] that owns its bytes.
#[derive(Clone, Debug, Default)]
pub struct OwnedText {
    pub bytes: Vec<u8>,
    /// The text goes on past these bytes.
    pub cut: bool,
}

impl OwnedText {
    pub fn as_raw(&self) -> EncodedText<'_> {
        EncodedText { bytes: &self.bytes, cut: self.cut }
    }
}

/// A client's backend, as read from outside.
#[derive(Clone, Debug)]
pub struct BackendSample {
    pub snapshot: CounterSnapshot,
    /// What will be in later snapshots and is not in this one: files on disk, and live workers and programs.
    pub in_flight: ProcessCounters,
    /// `None` if the backend is idle.
    pub running: Option<StatementSample>,
    /// What an idle backend has run last. It is read only at `sampled`.
    pub idle: Option<IdleSample>,
    /// The session's labels. They are read only at `sampled`, where no probe may have seen them change.
    pub labels: Option<Box<Labels>>,
    /// `track_activities` is off, so the server does not say whether the backend is idle.
    pub untracked: bool,
}

/// The status entry of a backend that was found idle.
#[derive(Clone, Debug, Default)]
pub struct IdleSample {
    /// The text of its last statement.
    pub text: OwnedText,
    /// When that statement began.
    pub activity_start: Option<Timestamp>,
    /// When it went idle.
    pub since: Option<Timestamp>,
    pub in_transaction: bool,
}

/// The statement that a backend was found running.
#[derive(Clone, Debug, Default)]
pub struct StatementSample {
    /// `None` if the tracker already has the text.
    pub text: Option<OwnedText>,
    /// When the request was received, if a socket hook saw that.
    pub received: Option<u64>,
    /// The `query_start` of `pg_stat_activity`.
    pub activity_start: Option<Timestamp>,
    pub server_query_id: i64,
    /// The statement is past planning.
    pub executing: bool,
    /// A cancel request is on its way to the backend.
    pub cancelling: bool,
    /// The rows of the present fetch so far, if they could be read.
    pub rows: Option<u64>,
    /// Parallel workers are alive, whose buffer counts are not in the leader's yet.
    pub has_workers: bool,
    /// `None` on PostgreSQL.
    pub network: Option<NetworkSample>,
    pub sleepers: Sleepers,
    /// `None` unless the plans were read this time.
    pub plans: Option<PlanSample>,
    /// The figures of the plans whose nodes were read this time.
    pub plan_figures: Vec<PlanFigures>,
}

/// A Greenplum executor that was found working on a message.
#[derive(Clone, Debug)]
pub struct ExecutorSample {
    /// The executor's counters, with the `ccnt` of the message.
    pub snapshot: CounterSnapshot,
    /// What will be in later snapshots and is not in this one: files on disk, and live programs.
    pub in_flight: ProcessCounters,
    /// The newest of the live programs.
    pub newest_program: Option<Box<ChildProgram>>,
    /// When the message was received.
    pub received: u64,
    pub slice: i32,
    pub waits_for_lock: bool,
    /// `None` at the procfs level.
    pub network: Option<NetworkSample>,
    pub sleepers: Sleepers,
    /// `None` unless its plan's nodes were read this time.
    pub nodes: Option<NodeReadings>,
}

/// A Greenplum process's interconnects, as read from outside.
#[derive(Clone, Debug)]
pub struct NetworkSample {
    /// The open interconnects, or `None` if they could not be read this time.
    pub open: Option<Vec<Interconnect>>,
    pub packets: Packets,
}
