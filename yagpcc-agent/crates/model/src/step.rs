//! Which of the segments' work belongs to a statement that runs inside another one.
//!
//! `gp_command_count` alone does not tell. Only a plan takes a new count, so whatever is dispatched
//! between two plans has the count of the first. The time of the work settles those cases.

use std::sync::Arc;

use crate::{CommandRange, PackedSlices, SliceUpdate, Timestamp};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StepKind {
    /// A statement with a plan, which takes a new command count when it begins.
    #[default]
    Plan,
    /// A utility command, which begins under the count of whatever ran before it.
    Utility,
    /// A plan that stays open while its siblings run.
    Cursor {
        /// When the first of those siblings began.
        interrupted: Option<Timestamp>,
    },
}

/// A nested statement, as far as its claim to the segments' work goes.
#[derive(Clone, Copy, Debug)]
pub struct NestedStep {
    pub kind: StepKind,
    pub commands: CommandRange,
    pub began: Timestamp,
    /// `None` while its segments may still be given work.
    pub ended: Option<Timestamp>,
}

impl NestedStep {
    /// Whether this step dispatched that slice, which has one of its counts and was running at `moment`.
    fn owns(&self, ccnt: i32, slice: i32, moment: Timestamp) -> bool {
        let is_before = |end: Option<Timestamp>| end.is_none_or(|end| moment <= end);
        let has_no_plan = slice == 0;
        match self.kind {
            StepKind::Utility if ccnt == self.commands.first => {
                has_no_plan && moment >= self.began && is_before(self.ended)
            }
            StepKind::Cursor { interrupted } if has_no_plan => is_before(interrupted.or(self.ended)),
            StepKind::Cursor { .. } => true,
            StepKind::Plan | StepKind::Utility => ccnt < self.commands.last || is_before(self.ended),
        }
    }

    /// Picks this step's own out of slices that were dispatched under `ccnt`. Returns `None` if it has none.
    pub fn part_of(&self, ccnt: i32, slices: &Arc<PackedSlices>) -> Option<Arc<PackedSlices>> {
        if !self.commands.contains(ccnt) {
            return None;
        }
        slices.select(|stats| self.owns(ccnt, stats.slice, slices.moment_of(stats)))
    }

    /// Returns what an update under `ccnt` means for this step, or `None` if nothing.
    pub fn part_of_update(&self, ccnt: i32, update: &SliceUpdate) -> Option<SliceUpdate> {
        match update {
            SliceUpdate::Finished(slices) => self.part_of(ccnt, slices).map(SliceUpdate::Finished),
            SliceUpdate::Running(source, slices) => {
                // A source that is running another step's work has stopped running this one's.
                let part = slices.as_ref().and_then(|slices| self.part_of(ccnt, slices));
                Some(SliceUpdate::Running(source.clone(), part))
            }
        }
    }
}
