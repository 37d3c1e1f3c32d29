//! Keeps one session's finished work until the nested statements that dispatched it have claimed it.
//!
//! Several of them can share a count, so this work is not summed by count as a top-level statement's
//! is. Each report stays as it came until every statement that may own a part of it has been seen.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use yagpcc_model::{NestedStep, PackedSlices, SegmentWork, SliceUpdate, Statement, Timestamp};

/// Past this many reports the oldest are dropped, and the steps that may have owned them are marked.
const MAX_REPORTS: usize = 16_384;

#[derive(Debug, Default)]
pub struct StepWork {
    /// The reports that no running step has been given yet, by count and in the order that they came.
    recent: BTreeMap<i32, VecDeque<Arc<PackedSlices>>>,
    /// How many reports `recent` holds.
    report_count: usize,
    /// What each running step has been given, by the `ccnt` of its key.
    settled: BTreeMap<i32, SegmentWork>,
    /// The time of the latest work that was dropped.
    dropped_through: Option<Timestamp>,
}

fn latest_moment(slices: &PackedSlices) -> Option<Timestamp> {
    slices.packed_stats().map(|stats| slices.moment_of(&stats)).max()
}

impl StepWork {
    pub fn add(&mut self, ccnt: i32, slices: &Arc<PackedSlices>) {
        self.recent.entry(ccnt).or_default().push_back(Arc::clone(slices));
        self.report_count += 1;
        if self.report_count > MAX_REPORTS {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) {
        let Some(mut oldest) = self.recent.first_entry() else { return };
        if let Some(slices) = oldest.get_mut().pop_front() {
            self.report_count -= 1;
            self.dropped_through = self.dropped_through.max(latest_moment(&slices));
        }
        if oldest.get().is_empty() {
            oldest.remove();
        }
    }

    /// The finished work of the step that has `key` as its `ccnt`. Its counts must not be empty.
    pub fn of(&self, key: i32, step: &NestedStep) -> SegmentWork {
        let mut work = self.settled.get(&key).cloned().unwrap_or_default();
        for (&ccnt, reports) in self.recent.range(step.commands.first..=step.commands.last) {
            for part in reports.iter().filter_map(|slices| step.part_of(ccnt, slices)) {
                work.apply(ccnt, &SliceUpdate::Finished(part));
            }
        }
        work
    }

    pub fn may_have_dropped(&self, step: &NestedStep) -> bool {
        self.dropped_through.is_some_and(|dropped| dropped >= step.began)
    }

    /// Sums the work from before `stack` was seen into the steps of that stack. Any other step that
    /// began before then has ended, and has claimed its part.
    pub fn settle(&mut self, stack: &[Arc<Statement>]) {
        let Some((top, nested)) = stack.split_first() else { return };
        let Some(distribution) = &top.distribution else { return };
        let steps: Vec<_> =
            nested.iter().filter_map(|running| Some((running.key.ccnt, running.step()?))).collect();
        self.settled.retain(|key, _| steps.iter().any(|(step_key, _)| step_key == key));

        for (&ccnt, reports) in self.recent.range_mut(..=distribution.commands.last) {
            reports.retain(|slices| {
                if latest_moment(slices) >= Some(top.observed) {
                    return true;
                }
                for (key, step) in &steps {
                    if let Some(part) = step.part_of(ccnt, slices) {
                        self.settled.entry(*key).or_default().apply(ccnt, &SliceUpdate::Finished(part));
                    }
                }
                self.report_count -= 1;
                false
            });
        }
        self.recent.retain(|_, reports| !reports.is_empty());
    }

    /// Forgets the work of a top-level statement that has ended with the count `last`.
    pub fn close_through(&mut self, last: i32) {
        while let Some(oldest) = self.recent.first_entry().filter(|oldest| *oldest.key() <= last) {
            self.report_count -= oldest.remove().len();
        }
        self.settled.clear();
    }
}
