//! The slices of Greenplum 6: a list of `Slice`, and a `Flow` at each node of the Postgres planner's plans.

use super::{
    motion::{COORDINATOR_GANGS, MotionNode, SlicePlace},
    relations::Relations,
    snapshot::MemorySnapshot,
};

/// The kinds of motion that `Motion.motionType` alone tells, with EXPLAIN's words for them.
const REDISTRIBUTIONS: [(&str, &str); 2] =
    [("MOTIONTYPE_HASH", "Redistribute"), ("MOTIONTYPE_EXPLICIT", "Explicit Redistribute")];
/// The loci of rows that are all in one process.
const SINGLE_LOCI: [&str; 3] = ["CdbLocusType_Entry", "CdbLocusType_SingleQE", "CdbLocusType_SegmentGeneral"];
/// How far down a subplan the first node with a flow is looked for.
const MAX_FLOW_DEPTH: usize = 8;

/// An executor's `Slice`s.
pub struct FlowSlices<'a> {
    snapshot: &'a MemorySnapshot<'a>,
    /// The address of each `Slice`, by its index.
    slices: Vec<u64>,
    /// Whether GPORCA made the plan.
    is_gporca: bool,
    /// How many segments the cluster has, as far as the plan shows.
    segment_count: i32,
}

impl<'a> FlowSlices<'a> {
    pub fn new(snapshot: &'a MemorySnapshot<'a>, estate: u64, relations: &Relations) -> Self {
        let table = snapshot.follow(estate, "EState.es_sliceTable");
        let slices = table.and_then(|table| snapshot.list(table, "SliceTable.slices")).unwrap_or_default();
        let planned = snapshot.follow(estate, "EState.es_plannedstmt");
        let is_gporca = planned
            .is_some_and(|planned| snapshot.holds(planned, "PlannedStmt.planGen", "PLANGEN_OPTIMIZER"));
        let gang_sizes = slices.iter().filter_map(|&slice| snapshot.get(slice, "Slice.gangSize"));
        let largest_gang = gang_sizes.max().unwrap_or(1);
        // GPORCA plans only over tables that are on every segment, though it may send the plan to few of them.
        let spread = if is_gporca { relations.segment_count() } else { None };
        Self { snapshot, slices, is_gporca, segment_count: largest_gang.max(spread.unwrap_or(1)) }
    }

    fn slice(&self, index: i32) -> Option<u64> {
        self.slices.get(usize::try_from(index).ok()?).copied()
    }

    fn has_locus(&self, flow: Option<u64>, locus: &str) -> bool {
        flow.is_some_and(|flow| self.snapshot.holds(flow, "Flow.locustype", locus))
    }

    /// The flow, if it says how many segments run its node. Those of GPORCA's plans do not.
    const fn counted(&self, flow: Option<u64>) -> Option<u64> {
        if self.is_gporca { None } else { flow }
    }

    /// What EXPLAIN divides a node's estimate of rows by.
    pub fn row_divisor(&self, plan: u64) -> Option<i32> {
        let snapshot = self.snapshot;
        let flow = snapshot.follow(plan, "Plan.flow");
        if snapshot.flag(plan, "Plan.directDispatch.isDirectDispatch")
            || SINGLE_LOCI.iter().any(|locus| self.has_locus(flow, locus))
        {
            return Some(1);
        }
        match self.counted(flow) {
            Some(flow) => snapshot.get(flow, "Flow.numsegments"),
            None => Some(self.segment_count),
        }
    }

    /// How many processes send a motion's rows.
    fn senders(&self, sending_slice: u64, child_flow: Option<u64>) -> Option<i32> {
        let snapshot = self.snapshot;
        if snapshot.flag(sending_slice, "Slice.directDispatch.isDirectDispatch") {
            return snapshot.list(sending_slice, "Slice.directDispatch.contentIds")?.len().try_into().ok();
        }
        match self.counted(child_flow) {
            Some(flow) if snapshot.holds(flow, "Flow.flotype", "FLOW_SINGLETON") => Some(1),
            Some(flow) => snapshot.get(flow, "Flow.numsegments"),
            None => snapshot.get(sending_slice, "Slice.gangSize"),
        }
    }

    /// How many processes receive the rows of a motion that does not gather them.
    fn receivers(&self, plan: u64, sending_slice: u64) -> Option<i32> {
        let snapshot = self.snapshot;
        if let Some(flow) = self.counted(snapshot.follow(plan, "Plan.flow")) {
            return snapshot.get(flow, "Flow.numsegments");
        }
        let parent = self.slice(snapshot.get(sending_slice, "Slice.parentIndex")?)?;
        snapshot.get(parent, "Slice.gangSize")
    }

    /// Describes the Motion node at `plan`.
    pub fn motion(&self, plan: u64) -> Option<MotionNode> {
        let snapshot = self.snapshot;
        let slice = snapshot.get(plan, "Motion.motionID")?;
        let sending_slice = self.slice(slice)?;
        let child_flow = snapshot.follow(snapshot.follow(plan, "Plan.lefttree")?, "Plan.flow");
        let name = match snapshot.choose(plan, "Motion.motionType", &REDISTRIBUTIONS) {
            Some(name) => name,
            None if snapshot.flag(plan, "Motion.isBroadcast") => "Broadcast",
            None if self.has_locus(child_flow, "CdbLocusType_Replicated") => "Explicit Gather",
            None => "Gather",
        };
        let gathers = name.ends_with("Gather");
        let gang_size = snapshot.get(sending_slice, "Slice.gangSize")?;
        let senders = self.senders(sending_slice, child_flow)?;
        let receivers = if gathers { 1 } else { self.receivers(plan, sending_slice)? };
        let place =
            SlicePlace { index: slice, segments: self.is_on_segments(sending_slice).then_some(senders) };
        let row_divisor = Some(if gathers { 1 } else { gang_size });
        Some(MotionNode { name, senders, receivers, slice: place, row_divisor })
    }

    /// Where the top slice runs, which is on the segments if it writes.
    pub fn top_slice(&self) -> Option<SlicePlace> {
        let slice = self.slice(0)?;
        let segments = self.snapshot.get(slice, "Slice.gangSize").filter(|_| self.is_on_segments(slice));
        Some(SlicePlace { index: 0, segments })
    }

    fn is_on_segments(&self, slice: u64) -> bool {
        !COORDINATOR_GANGS.iter().any(|gang| self.snapshot.holds(slice, "Slice.gangType", gang))
    }

    /// The first flow at or below a node, other than a motion's.
    fn first_flow(&self, plan: u64) -> Option<u64> {
        let snapshot = self.snapshot;
        let nodes = std::iter::successors(Some(plan), |&node| snapshot.follow(node, "Plan.lefttree"));
        let is_motion = |node: &u64| snapshot.at(*node) == snapshot.layout.get("T_Motion");
        nodes
            .take(MAX_FLOW_DEPTH)
            .filter(|node| !is_motion(node))
            .find_map(|node| snapshot.follow(node, "Plan.flow"))
    }

    /// An init plan has a slice of its own on the coordinator, and any other subplan runs in its user's.
    pub fn subplan_slice(&self, subplan: u64, plan: u64, outer: SlicePlace) -> Option<SlicePlace> {
        let own_slice = self.snapshot.get::<i32>(subplan, "SubPlan.qDispSliceId")?;
        let index = if own_slice > 0 { own_slice } else { outer.index };
        let slice = self.slice(index)?;
        let segments =
            self.is_on_segments(slice).then(|| self.senders(slice, self.first_flow(plan)).unwrap_or(1));
        Some(SlicePlace { index, segments })
    }
}
