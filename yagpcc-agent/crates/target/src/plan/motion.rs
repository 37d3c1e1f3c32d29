//! What Greenplum adds to a plan: motions between slices, and the slices that subplans run in.

use super::{exec_slices::ExecSlices, flows::FlowSlices, relations::Relations, snapshot::MemorySnapshot};

/// The kinds of gang that run on the coordinator.
pub const COORDINATOR_GANGS: [&str; 2] = ["GANGTYPE_UNALLOCATED", "GANGTYPE_ENTRYDB_READER"];

/// The slice that a node runs in.
#[derive(Clone, Copy, Default)]
pub struct SlicePlace {
    pub index: i32,
    /// How many processes on segments run it; `None` if the coordinator does.
    pub segments: Option<i32>,
}

impl SlicePlace {
    /// What EXPLAIN puts after a motion or a subplan.
    pub fn label(self) -> String {
        match self.segments {
            Some(count) => format!("  (slice{}; segments: {count})", self.index),
            None => format!("  (slice{})", self.index),
        }
    }
}

/// A Motion node, as EXPLAIN shows it.
pub struct MotionNode {
    /// What it does with its rows, such as "Gather".
    pub name: &'static str,
    pub senders: i32,
    pub receivers: i32,
    /// The slice that sends its rows.
    pub slice: SlicePlace,
    /// What EXPLAIN divides its estimate of rows by; `None` if it shows that as it is.
    pub row_divisor: Option<i32>,
}

impl MotionNode {
    pub fn title(&self) -> String {
        format!("{} Motion {}:{}{}", self.name, self.senders, self.receivers, self.slice.label())
    }
}

/// When a subplan runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SubplanKind {
    /// Once, before its user.
    Init,
    /// Whenever an expression needs it.
    PerRow,
}

/// An executor's table of slices.
pub enum SliceTable<'a> {
    /// PostgreSQL has none.
    Absent,
    Flows(FlowSlices<'a>),
    Exec(ExecSlices<'a>),
}

impl<'a> SliceTable<'a> {
    pub fn new(snapshot: &'a MemorySnapshot<'a>, estate: u64, relations: &Relations) -> Self {
        if snapshot.layout.get("sizeof(ExecSlice)").is_some() {
            Self::Exec(ExecSlices::new(snapshot, estate))
        } else if snapshot.layout.get("Slice.gangSize").is_some() {
            Self::Flows(FlowSlices::new(snapshot, estate, relations))
        } else {
            Self::Absent
        }
    }

    /// Where the top node runs.
    pub fn top_slice(&self) -> Option<SlicePlace> {
        match self {
            Self::Absent => None,
            Self::Flows(slices) => slices.top_slice(),
            Self::Exec(slices) => slices.place(0),
        }
    }

    /// Describes the Motion node at `plan`.
    pub fn motion(&self, plan: u64) -> Option<MotionNode> {
        match self {
            Self::Absent => None,
            Self::Flows(slices) => slices.motion(plan),
            Self::Exec(slices) => slices.motion(plan),
        }
    }

    /// What EXPLAIN divides the estimate of rows by, for a node other than a motion.
    pub fn row_divisor(&self, plan: u64) -> Option<i32> {
        match self {
            Self::Flows(slices) => slices.row_divisor(plan),
            Self::Absent | Self::Exec(_) => None,
        }
    }

    /// The slice of the `SubPlan` at `subplan`, whose top node is at `plan` and whose user runs in `outer`.
    /// It is `None` where EXPLAIN does not name that slice.
    pub fn subplan_slice(
        &self,
        kind: SubplanKind,
        subplan: u64,
        plan: u64,
        outer: SlicePlace,
    ) -> Option<SlicePlace> {
        match self {
            Self::Flows(slices) => slices.subplan_slice(subplan, plan, outer),
            Self::Exec(slices) if kind == SubplanKind::Init => slices.subplan_slice(subplan),
            Self::Absent | Self::Exec(_) => None,
        }
    }
}
