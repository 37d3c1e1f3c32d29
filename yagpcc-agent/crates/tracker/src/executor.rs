//! Follows one Greenplum executor: what it has done for each message from its coordinator.
//!
//! A message's figures count from the end of the one before, and the first one's from the fork, so
//! the cost of starting a gang goes to the statement that needed it.

use std::sync::Arc;

use yagpcc_common::{Interconnect, Lost};
use yagpcc_model::{
    Executor, ExecutorId, Failure, Level, MetricSet, Metrics, NodeReadings, Report, SliceReport, SliceStats,
    StatementStatus,
};

use crate::{
    capabilities::{GreenplumCapabilities, ServerCapabilities},
    checkpoint::{Checkpoint, CheckpointOwner, SavedCounters},
    counters::{ChildProgram, ProcessCounters, SpillTotals},
    event::{BackendEvent, ProcessExit},
    network::{NetworkCounters, Teardowns},
    output::{Reporter, UnfinishedWork},
    sample::ExecutorSample,
    snapshot::{CounterSnapshot, WorkDone},
    waits::WaitTimes,
};

/// What an executor was doing when it was first seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExecutorStart {
    /// It had begun no message that its first snapshot has a part of.
    BetweenMessages,
    /// It was in the middle of the message with this count.
    InMessage(i32),
}

/// A message that the executor has been found working on.
#[derive(Debug)]
struct OpenMessage {
    ccnt: i32,
    slice: i32,
    /// The monotonic time at which it was received.
    received: u64,
    peaks: ProcessCounters,
    waits: WaitTimes,
    /// What it has done at its plan's nodes, as last read.
    nodes: NodeReadings,
    /// The newest program that it has started, as last read.
    newest_program: Option<Box<ChildProgram>>,
    /// What it had used before the baseline, under an earlier source.
    used_earlier: Option<Box<ProcessCounters>>,
}

impl OpenMessage {
    fn new(now: &CounterSnapshot, slice: i32, received: u64) -> Self {
        Self {
            ccnt: now.ccnt,
            slice,
            received,
            peaks: now.counters,
            waits: WaitTimes::default(),
            nodes: NodeReadings::default(),
            newest_program: None,
            used_earlier: None,
        }
    }
}

/// How well an executor's baseline fits the start of its present message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum BaselineFit {
    Exact,
    /// The message began before the baseline, or will not be followed to its end.
    Partial,
    /// Records were lost since the baseline, so other messages may have come and gone.
    Stale,
}

/// Turns the events and samples of one Greenplum executor into reports of its slices.
#[derive(Debug)]
pub struct ExecutorTracker {
    id: ExecutorId,
    checkpoint_owner: CheckpointOwner,
    capabilities: ServerCapabilities,
    /// It is followed through `/proc` alone.
    is_polled: bool,
    /// The snapshot from which the present message's figures count.
    baseline: CounterSnapshot,
    fit: BaselineFit,
    latest: CounterSnapshot,
    message: Option<OpenMessage>,
    network: NetworkCounters,
    /// The status that the present message will end with.
    final_status: StatementStatus,
    /// The kernel's count of this process's lost records, as last seen.
    lost: Lost,
    revision: u64,
}

impl ExecutorTracker {
    /// Begins to track an executor whose figures count from `baseline`, and reports that it has joined.
    pub fn new(
        executor: Executor,
        capabilities: ServerCapabilities,
        greenplum: GreenplumCapabilities,
        baseline: &CounterSnapshot,
        start: ExecutorStart,
        out: &mut Reporter,
    ) -> Self {
        let mut tracker = Self {
            id: executor.id,
            checkpoint_owner: CheckpointOwner::Executor {
                pid: executor.id.pid,
                session: executor.session.id,
            },
            capabilities,
            is_polled: false,
            baseline: *baseline,
            fit: BaselineFit::Exact,
            latest: *baseline,
            message: None,
            network: NetworkCounters::new(greenplum),
            final_status: StatementStatus::Done,
            lost: Lost::default(),
            revision: 0,
        };
        out.send(Report::ExecutorJoined(Arc::new(executor)));
        if let ExecutorStart::InMessage(ccnt) = start {
            tracker.fit = BaselineFit::Partial;
            tracker.resume(ccnt, out);
        }
        tracker
    }

    /// Marks the executor as followed through `/proc` alone.
    #[must_use]
    pub fn polled(self) -> Self {
        Self { is_polled: true, ..self }
    }

    /// The count of the message that it was last found running.
    pub fn running_ccnt(&self) -> Option<i32> {
        self.message.as_ref().map(|message| message.ccnt)
    }

    /// When that message was received.
    pub fn running_since(&self) -> Option<u64> {
        self.message.as_ref().map(|message| message.received)
    }

    /// What it has done for the present message by `now`, if that is known.
    pub fn own_work(&self, now: &CounterSnapshot) -> Option<WorkDone> {
        (self.fit == BaselineFit::Exact).then(|| now.work_since(&self.baseline))
    }

    pub const fn segment_index(&self) -> i32 {
        self.id.segment.index
    }

    pub const fn latest(&self) -> &CounterSnapshot {
        &self.latest
    }

    /// A number that changes with each record. A sample is worthless if it changed while that was taken.
    pub const fn revision(&self) -> u64 {
        self.revision
    }

    /// Applies a probe's reading of an interconnect.
    pub fn on_interconnect(&mut self, interconnect: &Interconnect) {
        self.revision += 1;
        self.network.on_probe(interconnect, 0);
    }

    pub fn apply(&mut self, event: &BackendEvent, now: &mut CounterSnapshot, out: &mut Reporter) {
        self.revision += 1;
        self.advance(now, out);
        match *event {
            BackendEvent::Error { sqlstate, .. } => {
                self.final_status = Failure::from_packed(sqlstate, String::new()).status();
            }
            BackendEvent::DispatchDone { received, slice } => self.end_message(now, received, slice, out),
            // A clean exit is no work: its last message is the one that tells it to exit.
            BackendEvent::Exit { how, received, slice }
                if how != ProcessExit::Clean && received.is_some() =>
            {
                self.final_status = StatementStatus::Failed;
                self.end_message(now, received, slice, out);
            }
            _ => {}
        }
    }

    fn advance(&mut self, now: &mut CounterSnapshot, out: &mut Reporter) {
        now.complete_from(&self.latest);
        self.latest = *now;
        if self.fit == BaselineFit::Stale {
            // What was used since the loss is reported under count 0, which is no statement's.
            self.end_message(&CounterSnapshot { ccnt: 0, ..*now }, None, 0, out);
            self.fit = BaselineFit::Partial;
        }
    }

    /// Reports the present message as a sample shows it.
    pub fn on_sample(&mut self, sample: ExecutorSample, out: &mut Reporter) {
        let mut now = sample.snapshot;
        self.advance(&mut now, out);
        let mut teardowns = Teardowns::MayBeMissed;
        if let Some(network) = &sample.network {
            self.network.on_sample(network, 0);
            if network.open.is_some() {
                teardowns = Teardowns::AllSeen;
            }
        }
        now.counters.merge(&sample.in_flight);
        let mut message = self.take_message(&now, sample.slice, sample.received);
        message.peaks.keep_peaks(&now.counters);
        message.newest_program = sample.newest_program;
        message.waits.on_sample(&self.used(&message, &now), &sample.sleepers);
        if let Some(nodes) = sample.nodes {
            message.nodes = nodes;
        }
        let mut report = self.report(&message, &now, StatementStatus::Started, teardowns, out);
        report.waits_for_lock = sample.waits_for_lock;
        if out.checkpoints.is_due(self.checkpoint_owner, now.at) {
            out.checkpoints.save(self.checkpoint_owner, &self.checkpoint(&message));
        }
        out.send(Report::Slice(Box::new(report)));
        self.message = Some(message);
    }

    /// Removes and returns the open message, or makes one with the count of `now`.
    fn take_message(&mut self, now: &CounterSnapshot, slice: i32, received: u64) -> OpenMessage {
        let mut message = self.message.take().unwrap_or_else(|| OpenMessage::new(now, slice, received));
        message.slice = message.slice.max(slice);
        message
    }

    /// Reports the present message as ended at `now`, from which the next one counts.
    fn end_message(&mut self, now: &CounterSnapshot, received: Option<u64>, slice: i32, out: &mut Reporter) {
        if self.message.is_some() {
            out.checkpoints.remove(self.checkpoint_owner);
        }
        let message = self.take_message(now, slice, received.unwrap_or(now.at));
        // The probe that is attached now may not have been when a known interconnect was torn down.
        let is_probed = !now.is_lean() && !self.is_polled;
        let saw_all = self.network.has_seen_teardown() || (is_probed && !self.network.has_seen_layer());
        let teardowns = if saw_all { Teardowns::AllSeen } else { Teardowns::MayBeMissed };
        let report = self.report(&message, now, self.final_status, teardowns, out);
        out.send(Report::Slice(Box::new(report)));
        self.network.restart_sum();
        self.network.forget_layers();
        self.final_status = StatementStatus::Done;
        self.baseline = *now;
        self.fit = BaselineFit::Exact;
    }

    fn used(&self, message: &OpenMessage, now: &CounterSnapshot) -> Metrics {
        let mut counters = now.counters;
        counters.keep_peaks(&message.peaks);
        if let Some(earlier) = &message.used_earlier {
            counters.merge(earlier);
        }
        // The server does not wait for a program whose rows it has no more need of.
        if let Some(program) = &message.newest_program
            && program.pid == now.newest_child
        {
            counters.merge(&program.used);
        }
        counters.used_over(&self.baseline.counters, now.at.saturating_sub(message.received))
    }

    fn report(
        &self,
        message: &OpenMessage,
        now: &CounterSnapshot,
        status: StatementStatus,
        teardowns: Teardowns,
        out: &Reporter,
    ) -> SliceReport {
        let mut metrics = self.used(message, now);
        if status.is_final() {
            message.waits.report_final(&mut metrics);
        } else {
            message.waits.report_running(&mut metrics);
        }
        let mut quality = self.capabilities.quality_of(&metrics);
        if self.is_polled {
            quality.level = Level::Procfs;
        } else if now.is_lean() {
            quality.level = Level::Lean;
        }
        if self.fit != BaselineFit::Exact {
            quality.partial |= MetricSet::COUNTERS | MetricSet::NETWORK | MetricSet::TIMES;
        }
        if now.has_left_program_since(&self.baseline) {
            quality.partial |= MetricSet::KERNEL_COUNTERS;
        }
        if self.baseline.server_counters_stale || now.server_counters_stale {
            quality.partial |= MetricSet::SERVER_COUNTERS;
        }
        self.network.copy_sum_to(&mut metrics);
        self.network.add_marks(teardowns, &mut quality);
        quality.settle(&mut metrics);
        let began = out.clock.wall(message.received);
        let observed = out.clock.wall(now.at);
        SliceReport {
            executor: self.id,
            ccnt: message.ccnt,
            stats: SliceStats { slice: message.slice, status, began, observed, metrics },
            quality,
            waits_for_lock: false,
            nodes: if status == StatementStatus::Done && self.fit == BaselineFit::Exact {
                message.nodes.ended()
            } else {
                message.nodes.clone()
            },
        }
    }

    /// Catches up with the kernel's cumulative count of this process's lost records.
    pub fn on_lost_count(&mut self, lost: Lost, out: &mut Reporter) {
        let newly_lost = self.lost.catch_up(lost);
        self.network.has_gap |= newly_lost.nested != 0;
        if newly_lost.top_level != 0 {
            self.on_gap(out);
        }
    }

    /// Notes that some of the executor's messages may have gone unseen.
    pub fn on_gap(&mut self, out: &mut Reporter) {
        self.abandon_message(out);
        self.fit = BaselineFit::Stale;
    }

    /// Ends the open message, if there is one, with the figures last seen.
    fn abandon_message(&mut self, out: &mut Reporter) {
        if self.message.is_some() {
            self.fit = BaselineFit::Partial;
            let latest = self.latest;
            self.end_message(&latest, None, 0, out);
        }
    }

    fn checkpoint(&self, message: &OpenMessage) -> Checkpoint {
        let mut used = ProcessCounters::between(&self.baseline.counters, &self.latest.counters);
        if self.is_polled {
            // Polling counts the files on disk, which the next source finds for itself.
            used.set_spill(SpillTotals::default());
        }
        used.keep_peaks(&message.peaks);
        if let Some(earlier) = &message.used_earlier {
            used.merge(earlier);
        }
        let readable = MetricSet::ALL.without(self.capabilities.missing);
        Checkpoint {
            labels: None,
            ccnt: message.ccnt,
            began: message.received,
            counted_from: message.received,
            counters: SavedCounters::new(&self.latest.counters, readable, &used, &message.waits),
            ..Checkpoint::default()
        }
    }

    /// Goes on with the message that a new executor was found running, if it has a checkpoint.
    fn resume(&mut self, ccnt: i32, out: &mut Reporter) {
        let Some(checkpoint) = out.checkpoints.claim(self.checkpoint_owner, &|saved| saved.ccnt == ccnt)
        else {
            return;
        };
        let resumed = checkpoint.counters.resume(&self.baseline.counters);
        let mut message = OpenMessage::new(&CounterSnapshot { ccnt, ..self.baseline }, 0, checkpoint.began);
        message.waits = resumed.waits;
        message.used_earlier = Some(Box::new(resumed.used));
        self.baseline.counters = resumed.baseline;
        self.message = Some(message);
    }

    /// Leaves the present message to the next source.
    fn hand_over(&mut self, work: UnfinishedWork, out: &mut Reporter) {
        let Some(message) = &self.message else { return };
        let mut checkpoint = self.checkpoint(message);
        if work == UnfinishedWork::Delivered {
            checkpoint.began = self.latest.at;
            checkpoint.counted_from = self.latest.at;
            checkpoint.counters.forget_use();
            if self.is_polled {
                // The next source finds the same files on disk, so this one must not report them too.
                self.latest.counters.set_spill(self.baseline.counters.spill());
            }
        }
        out.checkpoints.hand_over(self.checkpoint_owner, checkpoint);
    }

    /// Reports that the executor has left, after the work of a message whose end was never seen.
    pub fn close(mut self, out: &mut Reporter) {
        if let Some(work) = out.handover() {
            self.hand_over(work, out);
        }
        self.abandon_message(out);
        out.send(Report::ExecutorLeft(self.id));
    }
}
