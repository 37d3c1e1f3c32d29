//! A session's finished statements by their counts, for the work that is reported after them.

use std::collections::VecDeque;

use smallvec::SmallVec;
use yagpcc_model::{CommandRange, NestedStep, StepKind, Timestamp};

/// This many are always kept, and up to the second number while some host's reports are late.
const USUALLY: usize = 1024;
const AT_MOST: usize = 16_384;

/// Which buckets a statement was folded into, with its number among all that were folded into those.
#[derive(Clone, Copy, Debug)]
pub enum Folded {
    Success(u64),
    Error(u64),
}

#[derive(Clone, Copy, Debug)]
pub struct Finished {
    /// Its key's.
    pub ccnt: i32,
    pub counts: CommandRange,
    pub depth: u32,
    pub step_kind: StepKind,
    pub began: Timestamp,
    pub ended: Timestamp,
    pub lingers: bool,
    /// It is kept one by one, and not only as its session's latest.
    pub is_kept: bool,
    pub folded: Option<Folded>,
    /// The archive's sum that it is in.
    pub summed: Option<std::num::NonZeroU64>,
}

impl Finished {
    /// `None` for a top-level statement, which owns all the work under its counts.
    pub fn step(&self) -> Option<NestedStep> {
        if self.depth == 0 {
            return None;
        }
        let ended = if self.lingers { None } else { Some(self.ended) };
        Some(NestedStep { kind: self.step_kind, commands: self.counts, began: self.began, ended })
    }
}

/// Each list is in the order that they ended, and so of their last counts.
#[derive(Debug, Default)]
pub struct FinishedLists {
    top_level: VecDeque<Finished>,
    nested: VecDeque<Finished>,
    /// Cursors in functions, each with the highest count so far, since one ends long after its own.
    cursors: VecDeque<(i32, Finished)>,
    /// Apart from the others, since a cursor can outlast any number of them.
    lingering: VecDeque<Finished>,
}

impl FinishedLists {
    /// Every host has reported what ended before `settled`. Returns the end of the last that made room.
    pub fn push(&mut self, finished: Finished, settled: Timestamp) -> Timestamp {
        let must_go = |len, oldest: &Finished| len > AT_MOST || (len > USUALLY && oldest.ended < settled);
        let mut forgotten = Timestamp(0);
        if matches!(finished.step_kind, StepKind::Cursor { .. }) {
            let highest = self.cursors.back().map_or(0, |(highest, _)| *highest).max(finished.counts.last);
            self.cursors.push_back((highest, finished));
            while must_go(self.cursors.len(), &self.cursors[0].1)
                && let Some((_, oldest)) = self.cursors.pop_front()
            {
                forgotten = oldest.ended;
            }
        } else {
            let list = match finished {
                Finished { depth: 1.., .. } => &mut self.nested,
                Finished { lingers: true, .. } => &mut self.lingering,
                _ => &mut self.top_level,
            };
            list.push_back(finished);
            while must_go(list.len(), &list[0])
                && let Some(oldest) = list.pop_front()
            {
                forgotten = oldest.ended;
            }
        }
        forgotten
    }

    pub fn top_level(&self, ccnt: i32) -> Option<&Finished> {
        let lists = [&self.top_level, &self.lingering].into_iter();
        let mut nearest = lists.filter_map(|list| list.get(list.partition_point(|it| it.counts.last < ccnt)));
        nearest.find(|finished| finished.counts.contains(ccnt))
    }

    /// The statements that ran under this count, the top-level one last.
    pub fn with(&self, ccnt: i32) -> SmallVec<[Finished; 2]> {
        let top = self.top_level(ccnt).copied();
        let last = top.map_or(i32::MAX, |top| top.counts.last);
        let mut found = SmallVec::<[Finished; 2]>::new();

        let start = self.nested.partition_point(|nested| nested.counts.last < ccnt);
        for nested in self.nested.range(start..).take_while(|nested| nested.counts.last <= last) {
            if nested.counts.contains(ccnt) {
                found.push(*nested);
            } else if nested.depth == 1 {
                // It began under a later count, and so did all that ended after it.
                break;
            }
        }

        let start = self.cursors.partition_point(|(highest, _)| *highest < ccnt);
        let mut cursors = self.cursors.range(start..).take_while(|(highest, _)| *highest <= last);
        found.extend(cursors.find(|(_, cursor)| cursor.counts.contains(ccnt)).map(|(_, cursor)| *cursor));
        found.extend(top);
        found
    }
}
