//! One Greenplum executor: what it has done for each message from its coordinator.
//!
//! A message's figures count from the end of the one before, and the first one's from the fork, so
//! the cost of starting a gang goes to the statement that needed it.

use std::sync::Arc;

use yagpcc_common::{Interconnect, Lost, ProbeSet};
use yagpcc_model as model;
use yagpcc_model::{
    ExecutorId, Failure, Level, Metric, MetricSet, Metrics, NodeCounts, Report, Slice, SliceStats,
    StatementStatus,
};

use crate::{
    Event, GreenplumTraits, Mark, Network, Traits,
    checkpoints::{Checkpoint, Holder, SavedCounters},
    output::{Output, UnfinishedWork},
    publish::quality,
    reading::{Program, Reading},
    traffic::Traffic,
    waits::{Sleepers, Waits},
};

/// What a running executor was found doing.
#[derive(Clone, Debug)]
pub struct Progress {
    /// Its `ccnt` is that of the message.
    pub mark: Mark,
    /// Files on disk now and programs still alive, which end up in later marks.
    pub in_flight: Reading,
    /// The newest of those programs.
    pub newest_program: Option<Box<Program>>,
    pub received: u64,
    pub slice: i32,
    pub waits_for_lock: bool,
    /// `None` at the procfs level.
    pub network: Option<Network>,
    pub sleepers: Sleepers,
    /// `None` unless its plan was read this time.
    pub nodes: Option<NodeCounts>,
}

/// A message that has been reported as running.
#[derive(Debug)]
struct Run {
    ccnt: i32,
    slice: i32,
    received: u64,
    peaks: Reading,
    waits: Waits,
    /// `None` until its plan has been read.
    nodes: Option<NodeCounts>,
    /// As it was last read.
    newest_program: Option<Box<Program>>,
    /// What it had used before the boundary's counters, under an earlier collector.
    used_earlier: Option<Box<Reading>>,
}

impl Run {
    fn new(now: &Mark, slice: i32, received: u64) -> Self {
        Self {
            ccnt: now.ccnt,
            slice,
            received,
            peaks: now.reading,
            waits: Waits::default(),
            nodes: None,
            newest_program: None,
            used_earlier: None,
        }
    }
}

#[derive(Debug)]
pub struct Executor {
    id: ExecutorId,
    holder: Holder,
    traits: Traits,
    is_polled: bool,
    boundary: Mark,
    latest: Mark,
    run: Option<Run>,
    traffic: Traffic,
    status: StatementStatus,
    /// Records were lost since the boundary, so other messages may have come and gone.
    boundary_stale: bool,
    /// The present message began before the boundary.
    is_partial: bool,
    lost: Lost,
    /// Changes with each record, which makes a sample from before it worthless.
    pub generation: u64,
}

impl Executor {
    /// Its figures count from `boundary`, which is after its present message began if `is_partial`.
    pub fn new(
        executor: model::Executor,
        (traits, greenplum): (Traits, GreenplumTraits),
        boundary: &Mark,
        is_partial: bool,
        out: &mut Output,
    ) -> Self {
        let id = executor.id;
        let holder = Holder::Executor { pid: id.pid, session: executor.session.id };
        out.send(Report::ExecutorJoined(Arc::new(executor)));
        Self {
            id,
            holder,
            traits,
            is_polled: false,
            boundary: *boundary,
            latest: *boundary,
            run: None,
            traffic: Traffic::new(greenplum),
            status: StatementStatus::Done,
            boundary_stale: false,
            is_partial,
            lost: Lost::default(),
            generation: 0,
        }
    }

    #[must_use]
    pub fn polled(self) -> Self {
        Self { is_polled: true, ..self }
    }

    /// The count of the message that it was last found running.
    pub fn running(&self) -> Option<i32> {
        self.run.as_ref().map(|run| run.ccnt)
    }

    /// False once the present message's plan is known to have no instrumentation.
    pub fn may_count_nodes(&self) -> bool {
        self.run.as_ref().and_then(|run| run.nodes.as_ref()).is_none_or(|nodes| !nodes.is_empty())
    }

    pub const fn latest(&self) -> &Mark {
        &self.latest
    }

    pub fn record(&mut self, interconnect: &Interconnect) {
        self.generation += 1;
        self.traffic.record(interconnect, 0);
    }

    pub fn apply(&mut self, event: &Event, now: &mut Mark, out: &mut Output) {
        self.generation += 1;
        self.advance(now, out);
        match *event {
            Event::Error { sqlstate, .. } => {
                self.status = Failure::from_packed(sqlstate, String::new()).status();
            }
            Event::DispatchDone { received, slice } => self.finish(now, received, slice, out),
            // Its last message is the one that tells it to exit.
            Event::Exit { wait_status, received, slice } if wait_status != 0 && received.is_some() => {
                self.status = StatementStatus::Failed;
                self.finish(now, received, slice, out);
            }
            _ => {}
        }
    }

    fn advance(&mut self, now: &mut Mark, out: &mut Output) {
        now.complete_from(&self.latest);
        self.latest = *now;
        if std::mem::take(&mut self.boundary_stale) {
            self.is_partial = true;
            self.finish(&Mark { ccnt: 0, ..*now }, None, 0, out);
            self.is_partial = true;
        }
    }

    pub fn observe(&mut self, mut progress: Progress, out: &mut Output) {
        self.advance(&mut progress.mark, out);
        if let Some(network) = &progress.network {
            self.traffic.sample(network, 0);
        }
        let Progress { mut mark, received, slice, .. } = progress;
        mark.reading.absorb(&progress.in_flight);
        let mut run = self.run.take().unwrap_or(Run::new(&mark, slice, received));
        run.slice = run.slice.max(slice);
        run.peaks.keep_peaks(&mark.reading);
        run.newest_program = progress.newest_program;
        run.waits.observe(&self.used(&run, &mark), &progress.sleepers);
        if let Some(nodes) = &progress.nodes {
            run.nodes.get_or_insert_default().keep_highest(nodes);
        }
        let is_whole = progress.network.is_some_and(|network| network.open.is_some());
        let work = self.work(&run, &mark, StatementStatus::Started, is_whole, out);
        if out.checkpoints.is_due(self.holder, mark.at) {
            out.checkpoints.save(self.holder, &self.checkpoint(&run));
        }
        out.send(Report::Work(Box::new(Slice { waits_for_lock: progress.waits_for_lock, ..work })));
        self.run = Some(run);
    }

    /// Ends the present message at `now`, whose `ccnt` it had unless it was found running.
    fn finish(&mut self, now: &Mark, received: Option<u64>, slice: i32, out: &mut Output) {
        let received = received.unwrap_or(now.at);
        if self.run.is_some() {
            out.checkpoints.remove(self.holder);
        }
        let mut run = self.run.take().unwrap_or(Run::new(now, slice, received));
        run.slice = run.slice.max(slice);
        let is_whole = self.traffic.is_whole(now.mode.probe_set() != ProbeSet::Lean && !self.is_polled);
        let status = std::mem::replace(&mut self.status, StatementStatus::Done);
        out.send(Report::Work(Box::new(self.work(&run, now, status, is_whole, out))));
        self.traffic.restart();
        self.traffic.forget_layers();
        (self.boundary, self.is_partial) = (*now, false);
    }

    fn used(&self, run: &Run, now: &Mark) -> Metrics {
        let mut reading = now.reading;
        reading.keep_peaks(&run.peaks);
        if let Some(earlier) = &run.used_earlier {
            reading.absorb(earlier);
        }
        // The server does not wait for a program whose rows it has no more need of.
        if let Some(program) = run.newest_program.as_ref().filter(|program| program.pid == now.newest_child) {
            reading.absorb(&program.used);
        }
        reading.over(&self.boundary.reading, now.at.saturating_sub(run.received))
    }

    fn work(&self, run: &Run, now: &Mark, status: StatementStatus, is_whole: bool, out: &Output) -> Slice {
        let mut metrics = self.used(run, now);
        run.waits.report(&mut metrics, status.is_final());
        let mut quality = quality(&self.traits, &metrics);
        quality.level = match now.mode.probe_set() {
            _ if self.is_polled => Level::Procfs,
            ProbeSet::Lean => Level::Lean,
            _ => Level::Detail,
        };
        if self.is_partial {
            quality.partial |= MetricSet::COUNTERS | MetricSet::NETWORK | MetricSet::TIMES;
        }
        if now.has_left_program_since(&self.boundary) {
            quality.partial |= MetricSet::CPU | MetricSet::IO;
        }
        if self.boundary.buffers_stale || now.buffers_stale {
            quality.partial |= MetricSet::BUFFERS;
        }
        self.traffic.report(is_whole, &mut metrics, &mut quality);
        quality.settle(&mut metrics);
        let (began, observed) = (out.clock.wall(run.received), out.clock.wall(now.at));
        let share = SliceStats { slice: run.slice, status, began, observed, metrics };
        Slice {
            executor: self.id,
            ccnt: run.ccnt,
            stats: share,
            quality,
            waits_for_lock: false,
            nodes: run.nodes.clone().unwrap_or_default(),
        }
    }

    /// Takes in the kernel's count of lost records.
    pub fn note_losses(&mut self, lost: Lost, out: &mut Output) {
        let news = self.lost.catch_up(lost);
        self.traffic.has_gap |= news.nested != 0;
        if news.top_level != 0 {
            self.lose_track(out);
        }
    }

    /// Takes in that some of its messages may have gone unseen.
    pub fn lose_track(&mut self, out: &mut Output) {
        self.abandon(out);
        self.boundary_stale = true;
    }

    fn abandon(&mut self, out: &mut Output) {
        if self.run.is_some() {
            self.is_partial = true;
            self.finish(&self.latest.clone(), None, 0, out);
        }
    }

    fn checkpoint(&self, run: &Run) -> Checkpoint {
        let mut used = Reading::between(&self.boundary.reading, &self.latest.reading);
        if self.is_polled {
            // Polling counts the files on disk, which the next source finds for itself.
            *used.run(Metric::SpillFiles) = [0; 2];
        }
        used.keep_peaks(&run.peaks);
        if let Some(earlier) = &run.used_earlier {
            used.absorb(earlier);
        }
        let readable = MetricSet::ALL.without(self.traits.missing);
        Checkpoint {
            ccnt: run.ccnt,
            began: run.received,
            counted_from: run.received,
            counters: SavedCounters::new(&self.latest.reading, readable, &used, &run.waits),
            ..Checkpoint::default()
        }
    }

    /// Goes on with the message that a new executor was found running, if it has a checkpoint.
    pub fn resume(&mut self, ccnt: i32, out: &mut Output) {
        let Some(checkpoint) = out.checkpoints.claim(self.holder, |it| it.ccnt == ccnt) else { return };
        let resumed = checkpoint.counters.resume(&self.boundary.reading);
        let mut run = Run::new(&Mark { ccnt, ..self.boundary }, 0, checkpoint.began);
        run.waits = resumed.waits;
        run.used_earlier = Some(Box::new(resumed.used));
        self.boundary.reading = resumed.baseline;
        self.run = Some(run);
    }

    /// Leaves the present message to the next collector.
    fn hand_over(&mut self, work: UnfinishedWork, out: &mut Output) {
        let Some(run) = &self.run else { return };
        let mut checkpoint = self.checkpoint(run);
        if work == UnfinishedWork::Delivered {
            checkpoint.began = self.latest.at;
            checkpoint.counted_from = self.latest.at;
            checkpoint.counters.forget_use();
            if self.is_polled {
                *self.latest.reading.run::<2>(Metric::SpillFiles) =
                    *self.boundary.reading.run(Metric::SpillFiles);
            }
        }
        out.checkpoints.hand_over(self.holder, checkpoint);
    }

    pub fn close(mut self, out: &mut Output) {
        if let Some(work) = out.handover {
            self.hand_over(work, out);
        }
        self.abandon(out);
        out.send(Report::ExecutorLeft(self.id));
    }
}
