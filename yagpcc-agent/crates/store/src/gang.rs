//! Joins what one session's executors report to the statements that its coordinator reports.
//!
//! Either may come first. Work waits here under its `gp_command_count` until a statement claims
//! that count, and work for a statement that has ended is sent after it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use yagpcc_model::{
    CommandRange, Metric, MetricSet, Metrics, NestedStep, Quality, SegmentWork, SessionExecutors,
    SliceSource, SliceUpdate, Statement, Timestamp,
};

use crate::{
    Session,
    finished::FinishedLists,
    steps::StepWork,
    tally::{Amounts, TALLIED, add},
    window::increase,
};

/// Past this many counts, those of the running statement are merged.
const MERGE_ABOVE: usize = 64;
/// Past this many, the oldest are left to the session's totals.
const MAX_UNCLAIMED: usize = 4096;

const SPILL_SETTLES: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Gang {
    /// The pid of its coordinator's postmaster.
    pub postmaster: i32,
    pub rosters: BTreeMap<SliceSource, SessionExecutors>,
    /// Since when it has had no session.
    pub alone_since: Option<Timestamp>,
    /// The session that left this gang behind, by ending or by taking a new id. It is kept here until
    /// the executors are listed as orphans or the gang is forgotten.
    pub departed: Option<Box<Session>>,
    pub finished: FinishedLists,
    /// What its executors are running, whoever has claimed it.
    pub running: SegmentWork,
    finished_total: Metrics,
    quality: Option<Quality>,
    /// The new id of the session that lost this gang. That session is charged with the gang's work until
    /// the executors are listed as orphans.
    pub heir: Option<i32>,
    /// What its session's totals have of its work, and whether there is more.
    credited: Metrics,
    has_news: bool,
    /// Work from before the agent began, which its counters must leave out, and its session has yet to be told of.
    earlier_work: Amounts,
    /// When files were last reported as finished. The figures of a process that was seen with its
    /// gang's shared files have them too, until it is next read.
    spilled_at: Timestamp,
    waiting: usize,
    unclaimed: BTreeMap<i32, SegmentWork>,
    /// The same work, kept apart for nested statements.
    steps: StepWork,
    /// The last count of the last top-level statement that ended.
    closed_through: i32,
    /// The highest count whose statement was left without some of its work.
    dropped_through: i32,
}

impl Gang {
    pub const fn waits_for_lock(&self) -> bool {
        self.waiting != 0
    }

    /// Adds what its executors have used since the last call.
    pub fn credit(&mut self, session: &mut Session, now: Timestamp) {
        let Some(quality) = self.quality.filter(|_| self.has_news) else { return };
        let mut total = self.finished_total.clone();
        self.running.add_to(&mut total);
        self.has_news = self.running.is_running() && now.since(self.spilled_at) < SPILL_SETTLES;
        if self.has_news {
            MetricSet::SPILL.iter().for_each(|metric| total[metric] = self.finished_total[metric]);
        }
        add(&mut session.tallied, &std::mem::take(&mut self.earlier_work));
        session.add_segments(&increase(&mut self.credited, &total), quality, now);
    }

    /// For a session that a new collector has found: its running statement has not ended after all.
    pub fn reopen(&mut self, session: &mut Session) {
        session.tallied = TALLIED.map(|metric| self.credited[metric]);
        (self.closed_through, self.finished, self.departed) = (0, FinishedLists::default(), None);
        (self.credited, self.has_news) = (Metrics::default(), true);
    }

    /// `watched_since` is when the agent began to follow the cluster.
    pub fn take(&mut self, ccnt: i32, change: &SliceUpdate, watched_since: Timestamp) {
        match change {
            SliceUpdate::Finished(block) => {
                self.finished_total.merge(&block.total);
                if block.total[Metric::SpillFiles] != 0 {
                    self.spilled_at = Timestamp::now();
                }
            }
            SliceUpdate::Running(_, block) => {
                self.waiting += usize::from(block.as_ref().is_some_and(|block| block.waits_for_lock));
                let replaced = self.running.apply(ccnt, change);
                self.waiting -= usize::from(replaced.as_ref().is_some_and(|old| old.waits_for_lock));
                if let (Some(block), None) = (block, replaced)
                    && block.iter_up_to(Metric::Cpu).any(|(_, share)| share.began < watched_since)
                {
                    add(&mut self.earlier_work, &TALLIED.map(|metric| block.total[metric]));
                }
            }
        }
        if let Some(quality) = change.quality() {
            self.quality.get_or_insert(quality).merge(&quality);
        }
        self.has_news = true;
        if ccnt > self.closed_through {
            if let SliceUpdate::Finished(block) = change {
                self.steps.add(ccnt, block);
            }
            self.unclaimed.entry(ccnt).or_default().apply(ccnt, change);
            if self.unclaimed.len() > MAX_UNCLAIMED {
                self.dropped_through = self.unclaimed.pop_first().map_or(0, |(ccnt, _)| ccnt);
            }
        }
    }

    /// Gives a statement its executors' work. `stack` is what the session is known to be running.
    pub fn claim(&mut self, statement: &mut Statement, stack: &[Arc<Statement>]) {
        let Some(distribution) = &mut statement.distribution else { return };
        let counts = &mut distribution.commands;
        if counts.last == CommandRange::OPEN {
            counts.last = self.unclaimed.last_key_value().map_or(0, |(&ccnt, _)| ccnt).max(counts.first);
        }
        let counts = *counts;
        if counts.first > counts.last {
            return;
        }
        if let Some(step) = statement.step() {
            self.give_to_step(statement, &step);
            return;
        }
        let mut shares = SegmentWork::default();
        self.unclaimed.range(counts.first..=counts.last).for_each(|(_, more)| shares.merge(more));
        give(statement, shares);
        if counts.first <= self.dropped_through {
            mark_incomplete(statement);
        }
        if statement.status.is_final() {
            self.unclaimed = self.unclaimed.split_off(&counts.last.saturating_add(1));
            self.closed_through = self.closed_through.max(counts.last);
            self.steps.close_through(counts.last);
        } else {
            self.steps.settle(stack);
            self.merge_claimed(counts);
        }
    }

    fn give_to_step(&self, statement: &mut Statement, step: &NestedStep) {
        let mut shares = self.steps.of(statement.key.ccnt, step);
        for (ccnt, change) in self.running.running_changes(step.commands) {
            if let Some(part) = step.part_of_change(ccnt, &change) {
                shares.apply(ccnt, &part);
            }
        }
        give(statement, shares);
        if self.steps.may_have_dropped(step) {
            mark_incomplete(statement);
        }
    }

    /// Keeps a loop of nested statements from taking memory without end.
    fn merge_claimed(&mut self, top: CommandRange) {
        if self.unclaimed.len() <= MERGE_ABOVE {
            return;
        }
        let settled = self.unclaimed.extract_if(top.first..top.last, |_, shares| !shares.is_running());
        for (_, shares) in settled.collect::<Vec<_>>() {
            self.unclaimed.entry(top.first).or_default().merge(&shares);
        }
    }
}

fn give(statement: &mut Statement, shares: SegmentWork) {
    if let Some(quality) = &shares.quality {
        statement.quality.add_segments(quality);
    }
    if let Some(distribution) = &mut statement.distribution {
        distribution.work = shares;
    }
}

fn mark_incomplete(statement: &mut Statement) {
    statement.quality.partial |= MetricSet::PER_PROCESS.without(statement.quality.missing);
}
