//! What Greenplum 6 adds to a plan: motions between slices, and estimates for each segment.

use super::image::Image;

pub struct Motion {
    pub title: String,
    pub slice: i32,
    /// The segments that run that slice; `None` on the coordinator.
    pub senders: Option<i32>,
    /// The segments that its rows arrive on.
    pub spread_over: i32,
}

/// What EXPLAIN puts after a motion or a subplan.
pub fn slice_label(slice: i32, segments: Option<i32>) -> String {
    segments
        .map_or_else(|| format!("  (slice{slice})"), |count| format!("  (slice{slice}; segments: {count})"))
}

pub struct Slices<'a> {
    image: &'a Image<'a>,
    all: Vec<u64>,
    /// GPORCA's plans have no flows that could say how many segments run a node.
    is_optimized: bool,
    most_segments: i32,
}

impl<'a> Slices<'a> {
    pub fn new(image: &'a Image<'a>, estate: u64) -> Self {
        let all = image
            .follow(estate, "EState.es_sliceTable")
            .and_then(|table| image.list(table, "SliceTable.slices"))
            .unwrap_or_default();
        let planned = image.follow(estate, "EState.es_plannedstmt");
        Self {
            image,
            is_optimized: planned
                .is_some_and(|it| image.holds(it, "PlannedStmt.planGen", "PLANGEN_OPTIMIZER")),
            most_segments: all
                .iter()
                .filter_map(|&slice| image.get(slice, "Slice.gangSize"))
                .max()
                .unwrap_or(1),
            all,
        }
    }

    fn is_at(&self, flow: Option<u64>, locus: &str) -> bool {
        flow.is_some_and(|flow| self.image.holds(flow, "Flow.locustype", locus))
    }

    /// What EXPLAIN divides a node's estimate of rows by; `None` on a server with no segments.
    pub fn spread_of(&self, plan: u64) -> Option<i32> {
        let (image, flow) = (self.image, self.image.follow(plan, "Plan.flow"));
        image.layout.get("Slice.gangSize")?;
        let in_one_place = ["CdbLocusType_Entry", "CdbLocusType_SingleQE", "CdbLocusType_SegmentGeneral"];
        if image.flag(plan, "Plan.directDispatch.isDirectDispatch")
            || in_one_place.iter().any(|locus| self.is_at(flow, locus))
        {
            return Some(1);
        }
        flow.filter(|_| !self.is_optimized)
            .map_or(Some(self.most_segments), |flow| image.get(flow, "Flow.numsegments"))
    }

    pub fn motion(&self, plan: u64) -> Option<Motion> {
        let image = self.image;
        let (slice, by_index) = (image.get(plan, "Motion.motionID")?, |index: i32| {
            self.all.get(usize::try_from(index).ok()?).copied()
        });
        let (sender, from) =
            (by_index(slice)?, image.follow(image.follow(plan, "Plan.lefttree")?, "Plan.flow"));
        let name = match image.choose(
            plan,
            "Motion.motionType",
            &[("MOTIONTYPE_HASH", "Redistribute"), ("MOTIONTYPE_EXPLICIT", "Explicit Redistribute")],
        ) {
            Some(name) => name,
            None if image.flag(plan, "Motion.isBroadcast") => "Broadcast",
            None if self.is_at(from, "CdbLocusType_Replicated") => "Explicit Gather",
            None => "Gather",
        };
        let (gang, gathers) = (image.get(sender, "Slice.gangSize")?, name.ends_with("Gather"));
        let senders = match from.filter(|_| !self.is_optimized) {
            _ if image.flag(sender, "Slice.directDispatch.isDirectDispatch") => {
                image.list(sender, "Slice.directDispatch.contentIds")?.len().try_into().ok()?
            }
            Some(flow) if image.holds(flow, "Flow.flotype", "FLOW_SINGLETON") => 1,
            Some(flow) => image.get(flow, "Flow.numsegments")?,
            None => gang,
        };
        let receivers: i32 = match image.follow(plan, "Plan.flow").filter(|_| !self.is_optimized) {
            _ if gathers => 1,
            Some(flow) => image.get(flow, "Flow.numsegments")?,
            None => image.get(by_index(image.get(sender, "Slice.parentIndex")?)?, "Slice.gangSize")?,
        };
        let on_coordinator = ["GANGTYPE_UNALLOCATED", "GANGTYPE_ENTRYDB_READER"]
            .iter()
            .any(|kind| image.holds(sender, "Slice.gangType", kind));
        let segments = (!on_coordinator).then_some(senders);
        let title = format!("{name} Motion {senders}:{receivers}{}", slice_label(slice, segments));
        Some(Motion { title, slice, senders: segments, spread_over: if gathers { 1 } else { gang } })
    }
}
