//! Which of the segments' work belongs to a statement that runs inside another one.
//!
//! `gp_command_count` alone does not tell. Only a plan takes a new count, so whatever is dispatched
//! between two plans has the count of the first. The time of the work settles those cases.

use std::sync::Arc;

use crate::{CommandRange, Metric, PackedSlices, PackedStats, SliceUpdate, Statement, Timestamp};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StepKind {
    /// It took its first count when it began.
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

impl Statement {
    /// `None` unless this is a nested statement on Greenplum.
    pub fn step(&self) -> Option<NestedStep> {
        if self.depth == 0 {
            return None;
        }
        let distribution = self.distribution.as_ref()?;
        Some(NestedStep {
            kind: distribution.step_kind,
            commands: distribution.commands,
            began: self.submitted,
            ended: if distribution.lingers { None } else { self.ended() },
        })
    }
}

impl PackedSlices {
    /// A moment, by this host's clock, at which the coordinator was waiting for that share.
    ///
    /// Another host's clock is known only roughly, and the share's middle leaves the most room for that.
    pub fn moment_of(&self, share: &PackedStats) -> Timestamp {
        if self.clock_offset == 0 {
            return share.began;
        }
        share.began.plus_nanos(share.observed.nanos_since(share.began) / 2)
    }
}

impl NestedStep {
    /// Whether it dispatched a share of that slice, which has one of its counts and ran at `moment`.
    fn owns(&self, ccnt: i32, slice: i32, moment: Timestamp) -> bool {
        let is_before = |end: Option<Timestamp>| end.is_none_or(|end| moment <= end);
        // Slice 0 is a command with no plan.
        match self.kind {
            StepKind::Utility if ccnt == self.commands.first => {
                slice == 0 && moment >= self.began && is_before(self.ended)
            }
            StepKind::Cursor { interrupted } if slice == 0 => is_before(interrupted.or(self.ended)),
            StepKind::Cursor { .. } => true,
            StepKind::Plan | StepKind::Utility => ccnt < self.commands.last || is_before(self.ended),
        }
    }

    /// This step's shares among those that were dispatched under `ccnt`; `None` if there are none.
    pub fn part_of(&self, ccnt: i32, block: &Arc<PackedSlices>) -> Option<Arc<PackedSlices>> {
        if !self.commands.contains(ccnt) {
            return None;
        }
        let is_own = |share: &PackedStats| self.owns(ccnt, share.slice, block.moment_of(share));
        if block.packed_stats().all(|share| is_own(&share)) {
            return Some(Arc::clone(block));
        }
        if !block.packed_stats().any(|share| is_own(&share)) {
            return None;
        }
        let mut part = PackedSlices {
            quality: block.quality,
            clock_offset: block.clock_offset,
            ..PackedSlices::default()
        };
        for packed in block.packed_stats().filter(is_own) {
            if let Some(share) = packed.unpack(Metric::LAST) {
                part.push(packed.executor, &share);
            }
        }
        if part.slices.iter().any(|&slice| slice > 0) {
            part.nodes.clone_from(&block.nodes);
        }
        Some(Arc::new(part))
    }

    /// What a change under `ccnt` means for this step; `None` if nothing.
    pub fn part_of_change(&self, ccnt: i32, change: &SliceUpdate) -> Option<SliceUpdate> {
        match change {
            SliceUpdate::Finished(block) => self.part_of(ccnt, block).map(SliceUpdate::Finished),
            SliceUpdate::Running(source, block) => {
                // A source that is running another step's work has stopped running this one's.
                let part = block.as_ref().and_then(|block| self.part_of(ccnt, block));
                Some(SliceUpdate::Running(source.clone(), part))
            }
        }
    }
}
