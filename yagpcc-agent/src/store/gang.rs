//! Joins what one session's executors report to the statements that its coordinator reports.
//!
//! Either may come first. Work waits here under its `gp_command_count` until a statement claims
//! that count, and work for a statement that has ended is sent after it.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use smallvec::SmallVec;

use super::{Session, window::increase};
use crate::model::{Counts, Executor, ExecutorId, Metrics, Shares, Statement, Timestamp, Work};

/// Past this many counts, those that only running statements can still claim are merged.
const MERGE_ABOVE: usize = 64;
/// Past this many, the oldest are left to the session's totals.
const MAX_UNCLAIMED: usize = 4096;
/// How many finished statements, and how many cursors, late work can still find.
const MAX_FINISHED: usize = 1024;

#[derive(Clone, Copy, Debug)]
struct Finished {
    ccnt: i32,
    counts: Counts,
    is_top_level: bool,
}

#[derive(Debug)]
pub struct Member {
    pub executor: Arc<Executor>,
    /// What it is running: the count, and the figures that the session's totals already hold.
    pub running: Option<Box<(i32, Metrics)>>,
    waits_for_lock: bool,
}

#[derive(Debug, Default)]
pub struct Gang {
    /// The pid of its coordinator's postmaster.
    pub postmaster: i32,
    pub members: BTreeMap<ExecutorId, Member>,
    /// Since when it has had no session.
    pub alone_since: Option<Timestamp>,
    /// Its session, from its end until its executors count as orphans.
    pub departed: Option<Box<Session>>,
    waiting: usize,
    unclaimed: BTreeMap<i32, Shares>,
    /// The last count of the last top-level statement that ended.
    closed_through: i32,
    /// The highest count whose statement was left without some of its work.
    dropped_through: i32,
    /// In the order that they ended.
    finished: VecDeque<Finished>,
    /// Apart from those, since a cursor can outlast any number of statements.
    lingering: VecDeque<Finished>,
}

fn push_bounded(list: &mut VecDeque<Finished>, finished: Finished) {
    if list.len() == MAX_FINISHED {
        list.pop_front();
    }
    list.push_back(finished);
}

impl Gang {
    pub fn join(&mut self, executor: Arc<Executor>) {
        self.members.insert(executor.id, Member { executor, running: None, waits_for_lock: false });
    }

    pub fn leave(&mut self, executor: ExecutorId) {
        self.waiting -= self.members.remove(&executor).map_or(0, |member| member.waits_for_lock.into());
    }

    pub const fn waits_for_lock(&self) -> bool {
        self.waiting != 0
    }

    /// Returns what the work adds to the session's totals, and the finished statements to amend.
    pub fn take(&mut self, work: &Work) -> Option<(Metrics, SmallVec<[i32; 2]>)> {
        let member = self.members.get_mut(&work.executor)?;
        let mut counted = member.running.take().unwrap_or_default();
        let amount = increase(&mut counted.1, &work.share.metrics);
        counted.0 = work.ccnt;
        member.running = Some(counted).filter(|_| !work.share.status.is_final());
        self.waiting -= usize::from(std::mem::replace(&mut member.waits_for_lock, work.waits_for_lock));
        self.waiting += usize::from(work.waits_for_lock);

        if work.ccnt > self.closed_through {
            self.unclaimed.entry(work.ccnt).or_default().absorb(work);
            if self.unclaimed.len() > MAX_UNCLAIMED {
                self.dropped_through = self.unclaimed.pop_first().map_or(0, |(ccnt, _)| ccnt);
            }
        }
        Some((amount, self.finished_with(work.ccnt).map(|finished| finished.ccnt).collect()))
    }

    fn finished_with(&self, ccnt: i32) -> impl Iterator<Item = &Finished> {
        // Whatever ended before a top-level statement that ended too early did so too.
        let recent =
            self.finished.iter().rev().take_while(move |it| !it.is_top_level || it.counts.last >= ccnt);
        let cursors = self.lingering.iter().rev().take_while(move |it| it.counts.last >= ccnt);
        recent.chain(cursors).filter(move |finished| finished.counts.contains(ccnt))
    }

    /// The key of the finished top-level statement that had this count.
    pub fn key_of(&self, ccnt: i32) -> Option<i32> {
        self.finished_with(ccnt).find(|finished| finished.is_top_level).map(|finished| finished.ccnt)
    }

    /// Gives a statement its executors' work. `stack` is what the session is known to be running.
    pub fn claim(&mut self, statement: &mut Statement, stack: &[Arc<Statement>]) {
        let (is_final, is_top_level) = (statement.status.is_final(), statement.depth == 0);
        let Some(distribution) = &mut statement.distribution else { return };
        let counts = &mut distribution.counts;
        if counts.last == Counts::OPEN {
            counts.last = self.unclaimed.last_key_value().map_or(0, |(&ccnt, _)| ccnt).max(counts.first);
        }
        let counts = *counts;
        if counts.first > counts.last {
            return;
        }
        if is_final && is_top_level {
            while let Some(entry) = self.unclaimed.first_entry().filter(|entry| *entry.key() <= counts.last) {
                match entry.remove_entry() {
                    (ccnt, _) if ccnt < counts.first => {}
                    (_, shares) if distribution.shares.quality.is_none() => distribution.shares = shares,
                    (_, shares) => distribution.shares.merge(&shares),
                }
            }
            self.closed_through = self.closed_through.max(counts.last);
        } else {
            self.unclaimed
                .range(counts.first..=counts.last)
                .for_each(|(_, shares)| distribution.shares.merge(shares));
        }
        if let Some(quality) = &distribution.shares.quality {
            statement.quality.add_segments(quality);
        }
        if counts.first <= self.dropped_through {
            statement.quality.partial |=
                crate::model::MetricSet::PER_PROCESS.without(statement.quality.missing);
        }
        if is_final {
            let list = if distribution.lingers { &mut self.lingering } else { &mut self.finished };
            push_bounded(list, Finished { ccnt: statement.key.ccnt, counts, is_top_level });
        } else if is_top_level && self.unclaimed.len() > MERGE_ABOVE {
            self.merge_claimed(stack);
        }
    }

    /// Keeps a loop of nested statements from taking memory without end. Whatever began before the
    /// stack was seen has ended by now or is in it, so only the stack's own bounds still matter.
    fn merge_claimed(&mut self, stack: &[Arc<Statement>]) {
        let ranges: Vec<_> =
            stack.iter().filter_map(|running| Some(running.distribution.as_ref()?.counts)).collect();
        let Some(&top) = ranges.first().filter(|top| top.first < top.last) else { return };
        let settled = self.unclaimed.extract_if(top.first..top.last, |_, shares| !shares.is_running());
        for (ccnt, shares) in settled.collect::<Vec<_>>() {
            let bounds = ranges.iter().flat_map(|counts| [counts.first, counts.last.saturating_add(1)]);
            let place = bounds.filter(|&bound| bound <= ccnt).max().unwrap_or(ccnt);
            self.unclaimed.entry(place).or_default().merge(&shares);
        }
    }
}
