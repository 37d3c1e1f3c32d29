//! Keeps one session's finished work until the nested statements that dispatched it have claimed it.
//!
//! Several of them can share a count, so this work is not summed by count as a top-level statement's
//! is. Each block stays as it came until every statement that may own a part of it has been seen.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use yagpcc_model::{NestedStep, PackedSlices, SegmentWork, SliceUpdate, Statement, Timestamp};

/// Past this many blocks the oldest are dropped, and the steps that may have owned them are marked.
const MAX_BLOCKS: usize = 16_384;

#[derive(Debug, Default)]
pub struct StepWork {
    /// The blocks that no running step has been given yet, by count and in the order that they came.
    recent: BTreeMap<i32, VecDeque<Arc<PackedSlices>>>,
    blocks: usize,
    /// What each running step has been given, by the `ccnt` of its key.
    settled: BTreeMap<i32, SegmentWork>,
    /// The time of the latest work that was dropped.
    dropped_through: Option<Timestamp>,
}

fn latest_moment(block: &PackedSlices) -> Option<Timestamp> {
    block.packed_stats().map(|share| block.moment_of(&share)).max()
}

impl StepWork {
    pub fn add(&mut self, ccnt: i32, block: &Arc<PackedSlices>) {
        self.recent.entry(ccnt).or_default().push_back(Arc::clone(block));
        self.blocks += 1;
        if self.blocks > MAX_BLOCKS {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) {
        let Some(mut oldest) = self.recent.first_entry() else { return };
        if let Some(block) = oldest.get_mut().pop_front() {
            self.blocks -= 1;
            self.dropped_through = self.dropped_through.max(latest_moment(&block));
        }
        if oldest.get().is_empty() {
            oldest.remove();
        }
    }

    /// The finished work of the step that has `key` as its `ccnt`. Its counts must not be empty.
    pub fn of(&self, key: i32, step: &NestedStep) -> SegmentWork {
        let mut shares = self.settled.get(&key).cloned().unwrap_or_default();
        for (&ccnt, blocks) in self.recent.range(step.commands.first..=step.commands.last) {
            for part in blocks.iter().filter_map(|block| step.part_of(ccnt, block)) {
                shares.apply(ccnt, &SliceUpdate::Finished(part));
            }
        }
        shares
    }

    pub fn may_have_dropped(&self, step: &NestedStep) -> bool {
        self.dropped_through.is_some_and(|dropped| dropped >= step.began)
    }

    /// Sums the work from before `stack` was seen into the steps of that stack. Any other step that
    /// began before then has ended, and has claimed its part.
    pub fn settle(&mut self, stack: &[Arc<Statement>]) {
        let Some((top, nested)) = stack.split_first() else { return };
        let Some(distribution) = &top.distribution else { return };
        let steps: Vec<_> = nested.iter().filter_map(|it| Some((it.key.ccnt, it.step()?))).collect();
        self.settled.retain(|key, _| steps.iter().any(|(running, _)| running == key));

        for (&ccnt, blocks) in self.recent.range_mut(..=distribution.commands.last) {
            blocks.retain(|block| {
                if latest_moment(block) >= Some(top.observed) {
                    return true;
                }
                for (key, step) in &steps {
                    if let Some(part) = step.part_of(ccnt, block) {
                        self.settled.entry(*key).or_default().apply(ccnt, &SliceUpdate::Finished(part));
                    }
                }
                self.blocks -= 1;
                false
            });
        }
        self.recent.retain(|_, blocks| !blocks.is_empty());
    }

    /// Forgets the work of a top-level statement that has ended with the count `last`.
    pub fn close_through(&mut self, last: i32) {
        while let Some(oldest) = self.recent.first_entry().filter(|oldest| *oldest.key() <= last) {
            self.blocks -= oldest.remove().len();
        }
        self.settled.clear();
    }
}
