//! A session's finished statements by their counts, for the work that is reported after them.

use std::{collections::VecDeque, time::Duration};

use smallvec::SmallVec;

use crate::model::{Change, Counts, Metric, Share, Timestamp};

/// This many are always kept, and up to the second number while some host's reports are late.
const USUALLY: usize = 1024;
const AT_MOST: usize = 16_384;

const CLOCKS_AGREE: Duration = Duration::from_millis(50);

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
    pub counts: Counts,
    pub depth: u32,
    pub ended: Timestamp,
    pub lingers: bool,
    /// It is kept one by one, and not only as its session's latest.
    pub is_kept: bool,
    pub folded: Option<Folded>,
    /// The archive's sum that it is in.
    pub summed: Option<std::num::NonZeroU64>,
}

impl Finished {
    /// A plan is dispatched under the count of the last statement that its planning ran, if any.
    pub fn may_own(&self, change: &Change) -> bool {
        let (Change::Finished(block) | Change::Running(_, Some(block))) = change else { return true };
        let is_later = |(_, share): (_, Share)| {
            let is_our_clock = block.clock_offset == 0;
            (is_our_clock && share.began > self.ended) || share.observed.since(self.ended) > CLOCKS_AGREE
        };
        self.depth == 0 || self.lingers || !block.iter_up_to(Metric::Cpu).next().is_some_and(is_later)
    }
}

/// Each list is in the order that they ended, and so of their last counts.
#[derive(Debug, Default)]
pub struct FinishedLists {
    top_level: VecDeque<Finished>,
    /// Each with the highest count so far, since a cursor in a function ends long after its own.
    nested: VecDeque<(i32, Finished)>,
    /// Apart from the others, since a cursor can outlast any number of them.
    lingering: VecDeque<Finished>,
}

impl FinishedLists {
    /// Every host has reported what ended before `settled`. Returns the end of the last that made room.
    pub fn push(&mut self, finished: Finished, settled: Timestamp) -> Timestamp {
        let must_go = |len, oldest: &Finished| len > AT_MOST || (len > USUALLY && oldest.ended < settled);
        let mut forgotten = Timestamp(0);
        if finished.depth > 0 {
            let highest = self.nested.back().map_or(0, |(highest, _)| *highest).max(finished.counts.last);
            self.nested.push_back((highest, finished));
            while must_go(self.nested.len(), &self.nested[0].1)
                && let Some((_, oldest)) = self.nested.pop_front()
            {
                forgotten = oldest.ended;
            }
        } else {
            let list = if finished.lingers { &mut self.lingering } else { &mut self.top_level };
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

    /// Those that took this count, innermost first.
    pub fn with(&self, ccnt: i32) -> SmallVec<[Finished; 2]> {
        let top = self.top_level(ccnt).copied();
        let (start, last) = (
            self.nested.partition_point(|(highest, _)| *highest < ccnt),
            top.map_or(i32::MAX, |top| top.counts.last),
        );
        let mut found = SmallVec::<[Finished; 2]>::new();
        for (_, nested) in self.nested.range(start..).take_while(|(highest, _)| *highest <= last) {
            found.extend(nested.counts.contains(ccnt).then_some(*nested));
            if found.last().is_some_and(|outermost| outermost.depth == 1) {
                break;
            }
        }
        found.extend(top);
        found
    }
}
