//! The slices of Greenplum 7 and Cloudberry: an array of `ExecSlice`, each of which lists its processes' segments.

use super::{
    motion::{COORDINATOR_GANGS, MotionNode, SlicePlace},
    snapshot::MemorySnapshot,
};

/// The kinds of motion, with EXPLAIN's words for them. The last is Cloudberry's.
const MOTIONS: [(&str, &str); 6] = [
    ("MOTIONTYPE_GATHER", "Gather"),
    ("MOTIONTYPE_GATHER_SINGLE", "Explicit Gather"),
    ("MOTIONTYPE_HASH", "Redistribute"),
    ("MOTIONTYPE_BROADCAST", "Broadcast"),
    ("MOTIONTYPE_EXPLICIT", "Explicit Redistribute"),
    ("MOTIONTYPE_BROADCAST_WORKERS", "Broadcast Workers"),
];

/// An executor's `ExecSlice`s.
pub struct ExecSlices<'a> {
    snapshot: &'a MemorySnapshot<'a>,
    estate: u64,
}

impl<'a> ExecSlices<'a> {
    pub const fn new(snapshot: &'a MemorySnapshot<'a>, estate: u64) -> Self {
        Self { snapshot, estate }
    }

    /// The address of the slice with this index.
    fn slice(&self, index: i32) -> Option<u64> {
        let snapshot = self.snapshot;
        let table = snapshot.follow(self.estate, "EState.es_sliceTable")?;
        if index >= snapshot.get(table, "SliceTable.numSlices")? {
            return None;
        }
        let offset = u64::try_from(index).ok()? * u64::from(snapshot.layout.get("sizeof(ExecSlice)")?);
        snapshot.follow(table, "SliceTable.slices")?.checked_add(offset)
    }

    /// How many processes run a slice. Cloudberry lists a segment once for each of its processes.
    fn processes(&self, slice: u64) -> Option<i32> {
        self.snapshot.list_length(slice, "ExecSlice.segments")
    }

    pub fn place(&self, index: i32) -> Option<SlicePlace> {
        let slice = self.slice(index)?;
        let is_on_coordinator =
            COORDINATOR_GANGS.iter().any(|gang| self.snapshot.holds(slice, "ExecSlice.gangType", gang));
        let segments = self.processes(slice).filter(|&count| count > 0 && !is_on_coordinator);
        Some(SlicePlace { index, segments })
    }

    pub fn motion(&self, plan: u64) -> Option<MotionNode> {
        let snapshot = self.snapshot;
        let index = snapshot.get(plan, "Motion.motionID")?;
        let sending_slice = self.slice(index)?;
        let name = snapshot.choose(plan, "Motion.motionType", &MOTIONS)?;
        let receivers = match self.slice(snapshot.get(sending_slice, "ExecSlice.parentIndex")?) {
            Some(parent) if !name.ends_with("Gather") => self.processes(parent)?,
            _ => 1,
        };
        let senders = self.processes(sending_slice)?;
        Some(MotionNode { name, senders, receivers, slice: self.place(index)?, row_divisor: None })
    }

    /// The slice of an init plan that is dispatched by itself.
    pub fn subplan_slice(&self, subplan: u64) -> Option<SlicePlace> {
        let snapshot = self.snapshot;
        let planned = snapshot.follow(self.estate, "EState.es_plannedstmt")?;
        let indexes = snapshot.follow(planned, "PlannedStmt.subplan_sliceIds")?;
        let position = snapshot.get::<u32>(subplan, "SubPlan.plan_id")?.checked_sub(1)?;
        let index = snapshot.at::<i32>(indexes.checked_add(4 * u64::from(position))?)?;
        if index > 0 { self.place(index) } else { None }
    }
}
