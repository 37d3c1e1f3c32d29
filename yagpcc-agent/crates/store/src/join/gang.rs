//! Joins what one session's executors report to the statements that its coordinator reports.
//!
//! Either may come first. Work waits here under its `gp_command_count` until a statement claims
//! that count, and work for a statement that has ended is sent after it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use yagpcc_model::{
    CommandRange, Metric, MetricSet, Metrics, NestedStep, PackedSlices, Quality, SegmentWork,
    SessionExecutors, SliceSource, SliceUpdate, Statement, Timestamp, Usage,
};

use super::{finished::FinishedClaims, inherited::InheritedWork, segment_cpu::CountedCpu, steps::StepWork};
use crate::sessions::{LiveSession, increase};

/// Past this many counts, those of the running statement are merged.
const MERGE_ABOVE: usize = 64;
/// Past this many, the oldest are left to the session's totals.
const MAX_UNCLAIMED: usize = 4096;

/// How long a running process can still show the spill files that another has reported as finished.
const SPILL_SETTLES: Duration = Duration::from_secs(2);

/// One session's executors and their work.
#[derive(Debug, Default)]
pub struct Gang {
    /// The pid of its coordinator's postmaster.
    pub postmaster: i32,
    pub executors: BTreeMap<SliceSource, SessionExecutors>,
    /// Since when it has had no session.
    pub alone_since: Option<Timestamp>,
    /// The session that left this gang behind, by ending or by taking a new id. It is kept here until
    /// the executors are listed as orphans or the gang is forgotten.
    pub departed: Option<Box<LiveSession>>,
    pub finished: FinishedClaims,
    /// What its executors are running, whoever has claimed it.
    pub running: SegmentWork,
    pub counted_cpu: CountedCpu,
    finished_total: Metrics,
    quality: Option<Quality>,
    /// The new id of the session that lost this gang. That session is charged with the gang's work until
    /// the executors are listed as orphans.
    pub successor_id: Option<i32>,
    /// How much of its work its session's totals have.
    credited: Metrics,
    /// Whether it may have done more than `credited`.
    has_uncredited: bool,
    /// Work from before the agent began that its session has yet to be told of. It is never published as usage.
    earlier_work: Usage,
    /// When files were last reported as finished. The figures of a process that was seen with its
    /// gang's shared files have them too, until it is next read.
    spilled_at: Timestamp,
    /// How many of the entries in `running` wait for a lock.
    waiting: usize,
    /// By command count, the work of the top-level statements that have not ended.
    unclaimed: BTreeMap<i32, SegmentWork>,
    /// The same work, kept apart for nested statements.
    steps: StepWork,
    pub inherited: InheritedWork,
    /// The last count of the last top-level statement that ended.
    closed_through: i32,
    /// The highest count whose statement was left without some of its work.
    dropped_through: i32,
}

impl Gang {
    pub const fn waits_for_lock(&self) -> bool {
        self.waiting != 0
    }

    /// Adds to a session's totals what the executors have used since the last call.
    pub fn credit(&mut self, session: &mut LiveSession, now: Timestamp) {
        if !self.has_uncredited {
            return;
        }
        let Some(quality) = self.quality else { return };
        let mut total = self.finished_total.clone();
        self.running.add_to(&mut total);
        self.has_uncredited = self.running.is_running() && now.since(self.spilled_at) < SPILL_SETTLES;
        if self.has_uncredited {
            for metric in MetricSet::SPILL.iter() {
                total[metric] = self.finished_total[metric];
            }
        }
        session.skip_usage(&std::mem::take(&mut self.earlier_work));
        session.add_segments(&increase(&mut self.credited, &total), quality, now);
    }

    /// Starts afresh for a session that a new collector has found, whose running statement has not ended after all.
    pub fn reopen(&mut self, session: &mut LiveSession) {
        session.skip_usage(&Usage::of(&self.credited));
        self.closed_through = 0;
        self.finished = FinishedClaims::default();
        self.departed = None;
        self.credited = Metrics::default();
        self.has_uncredited = true;
    }

    /// Counts an update, and keeps it for its statement. `watched_since` is when the agent began to follow the cluster.
    pub fn apply(&mut self, ccnt: i32, update: &SliceUpdate, watched_since: Timestamp) {
        match update {
            SliceUpdate::Finished(slices) => {
                self.finished_total.merge(&slices.total);
                if slices.total[Metric::SpillFiles] != 0 {
                    self.spilled_at = Timestamp::now();
                }
            }
            SliceUpdate::Running(_, slices) => {
                self.waiting += usize::from(slices.as_ref().is_some_and(|slices| slices.waits_for_lock));
                let replaced = self.running.apply(ccnt, update);
                self.waiting -= usize::from(replaced.as_ref().is_some_and(|old| old.waits_for_lock));
                if replaced.is_none()
                    && let Some(slices) = slices
                    && slices.iter_up_to(Metric::Cpu).any(|(_, stats)| stats.began < watched_since)
                {
                    self.earlier_work.add(&Usage::of(&slices.total));
                    self.counted_cpu.skip(slices);
                }
            }
        }
        if let Some(quality) = update.quality() {
            self.quality.get_or_insert(quality).merge(&quality);
        }
        self.has_uncredited = true;
        if ccnt > self.closed_through {
            if let SliceUpdate::Finished(slices) = update {
                self.steps.add(ccnt, slices);
            }
            self.unclaimed.entry(ccnt).or_default().apply(ccnt, update);
            if self.unclaimed.len() > MAX_UNCLAIMED {
                self.dropped_through = self.unclaimed.pop_first().map_or(0, |(ccnt, _)| ccnt);
            }
        }
    }

    /// Holds back the work that was dispatched after the last known statement had ended, and under its count.
    /// Returns the rest of the update.
    pub fn hold_later_work(&mut self, ccnt: i32, update: &SliceUpdate) -> Option<SliceUpdate> {
        if ccnt != self.closed_through {
            return Some(update.clone());
        }
        let split = update.split_at(self.finished.latest_end);
        if let Some(SliceUpdate::Finished(later)) = split.later {
            self.hold(ccnt, later);
        }
        split.rest
    }

    fn hold(&mut self, ccnt: i32, slices: Arc<PackedSlices>) {
        self.steps.add(ccnt, &slices);
        self.inherited.hold(ccnt, SliceUpdate::Finished(slices));
    }

    /// What a top-level statement has dispatched under the count of the one before it.
    fn inherited_work(&mut self, statement: &Statement) -> SegmentWork {
        let Some(ccnt) = statement.inherited_count() else { return SegmentWork::default() };
        let mut work = self.inherited.claim(ccnt, statement);
        for (_, update) in self.running.running_updates(CommandRange { first: ccnt, last: ccnt }) {
            if let Some(later) = update.split_at(statement.submitted).later {
                work.apply(ccnt, &later);
            }
        }
        work
    }

    /// Gives a statement its executors' work. `stack` is what the session is known to be running.
    pub fn claim(&mut self, statement: &mut Statement, stack: &[Arc<Statement>]) {
        let inherited_count = statement.inherited_count();
        let Some(distribution) = &mut statement.distribution else { return };
        let counts = &mut distribution.commands;
        // If the statement before it ended before the agent watched, all the work under that count is this one's.
        if let Some(ccnt @ 1..) = inherited_count
            && self.closed_through == 0
            && self.unclaimed.contains_key(&ccnt)
        {
            counts.first = ccnt;
        }
        if counts.last == CommandRange::OPEN {
            counts.last = self.unclaimed.last_key_value().map_or(0, |(&ccnt, _)| ccnt).max(counts.first);
        }
        let counts = *counts;
        if counts.first > counts.last {
            let work = self.inherited_work(statement);
            give(statement, work);
            if statement.status.is_final() && statement.depth == 0 {
                self.steps.close_through(counts.last);
            }
            return;
        }
        if let Some(step) = statement.step() {
            self.give_to_step(statement, &step);
            return;
        }
        let mut work = self.inherited_work(statement);
        // The segments may have reported the next statement's work before the coordinator has reported this one.
        let last_work = self.unclaimed.get_mut(&counts.last);
        let later =
            statement.ended().zip(last_work).and_then(|(ended, last_work)| last_work.take_later(ended));
        for (_, more) in self.unclaimed.range(counts.first..=counts.last) {
            work.merge(more);
        }
        give(statement, work);
        if counts.first <= self.dropped_through {
            mark_incomplete(statement);
        }
        if statement.status.is_final() {
            self.unclaimed = self.unclaimed.split_off(&counts.last.saturating_add(1));
            self.closed_through = self.closed_through.max(counts.last);
            self.steps.close_through(counts.last);
            if let Some(later) = later {
                self.hold(counts.last, later);
            }
        } else {
            self.steps.settle(stack);
            self.merge_claimed(counts);
        }
    }

    fn give_to_step(&self, statement: &mut Statement, step: &NestedStep) {
        let mut work = self.steps.of(statement.key.ccnt, step);
        for (ccnt, update) in self.running.running_updates(step.commands) {
            if let Some(part) = step.part_of_update(ccnt, &update) {
                work.apply(ccnt, &part);
            }
        }
        give(statement, work);
        if self.steps.may_have_dropped(step) {
            mark_incomplete(statement);
        }
    }

    /// Keeps a loop of nested statements from taking memory without end.
    fn merge_claimed(&mut self, top: CommandRange) {
        if self.unclaimed.len() <= MERGE_ABOVE {
            return;
        }
        let settled = self.unclaimed.extract_if(top.first..top.last, |_, work| !work.is_running());
        for (_, work) in settled.collect::<Vec<_>>() {
            self.unclaimed.entry(top.first).or_default().merge(&work);
        }
    }
}

/// Sets the segments' work of a statement.
fn give(statement: &mut Statement, work: SegmentWork) {
    if let Some(quality) = &work.quality {
        statement.quality.add_segments(quality);
    }
    if let Some(distribution) = &mut statement.distribution {
        distribution.work = work;
    }
}

fn mark_incomplete(statement: &mut Statement) {
    statement.quality.partial |= MetricSet::PER_PROCESS.without(statement.quality.missing);
}
