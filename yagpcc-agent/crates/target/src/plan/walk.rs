//! Walks an executor's tree of `PlanState`s, in EXPLAIN's order.

use std::time::Duration;

use foldhash::HashSet;

use super::{
    image::Image,
    motion::{Slices, slice_label},
    titles::Titles,
    tree::{Instruments, Line, Node, Tree},
};

/// Past either of these, the rest of a plan is left out, and a line says so.
const MAX_DEPTH: usize = 100;
pub const MAX_BYTES: usize = 128 << 10;
/// What the estimates add to a line.
const ESTIMATE_BYTES: usize = 50;
const CUT: &str = "... (the rest of the plan is left out)";

/// The nodes that keep children in an array, with the fields of the array and of its length.
const MEMBERS: [(&str, &str, &str); 6] = [
    ("ModifyTable", "ModifyTableState.mt_plans", "ModifyTableState.mt_nplans"),
    ("Append", "AppendState.appendplans", "AppendState.as_nplans"),
    ("MergeAppend", "MergeAppendState.mergeplans", "MergeAppendState.ms_nplans"),
    ("BitmapAnd", "BitmapAndState.bitmapplans", "BitmapAndState.nplans"),
    ("BitmapOr", "BitmapOrState.bitmapplans", "BitmapOrState.nplans"),
    ("Sequence", "SequenceState.subplans", "SequenceState.numSubplans"),
];

/// Where a node stands.
#[derive(Clone, Copy, Default)]
struct Place {
    depth: usize,
    column: usize,
    slice: i32,
    segments: Option<i32>,
}

struct Walk<'a> {
    image: &'a Image<'a>,
    estate: u64,
    titles: Titles<'a>,
    slices: Slices<'a>,
    seen: HashSet<u64>,
    bytes: usize,
    is_cut: bool,
    tree: Tree,
}

fn instruments(image: &Image, at: u64) -> Option<Instruments> {
    let nanos = |field| Duration::try_from_secs_f64(image.get(at, field)?).ok()?.as_nanos().try_into().ok();
    let count = |field| match image.layout.get("Instrumentation.has_real_counts")? {
        0 => image.get(at, field),
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
        _ => image.get::<f64>(at, field).map(|count| count as u64),
    };
    Some(Instruments {
        loops: count("Instrumentation.nloops")?,
        rows: count("Instrumentation.ntuples")?,
        first_rows: nanos("Instrumentation.startup")?,
        is_looping: image.flag(at, "Instrumentation.running"),
        present_rows: count("Instrumentation.tuplecount")?,
        present_first_row: nanos("Instrumentation.firsttuple")?,
    })
}

impl Walk<'_> {
    fn push(&mut self, column: usize, title: &str, node: Option<Node>) {
        self.bytes += column + title.len() + ESTIMATE_BYTES;
        self.tree.lines.push(Line { title: format!("{:column$}{title}", ""), node });
    }

    fn has_room(&mut self, place: Place) -> bool {
        self.is_cut |= place.depth > MAX_DEPTH || self.bytes > MAX_BYTES;
        !self.is_cut
    }

    fn children(&self, kind: &str, state: u64) -> Option<Vec<u64>> {
        let image = self.image;
        let mut children =
            vec![image.get(state, "PlanState.lefttree")?, image.get(state, "PlanState.righttree")?];
        let members = MEMBERS.iter().find(|it| it.0 == kind && image.layout.get(it.1).is_some());
        children.extend(match (kind, members) {
            (_, Some((_, array, count))) => {
                image.array(image.get(state, array)?, image.get(state, count)?)?
            }
            ("SubqueryScan", _) => vec![image.get(state, "SubqueryScanState.subplan")?],
            ("CustomScan", _) => image.list(state, "CustomScanState.custom_ps")?,
            _ => Vec::new(),
        });
        children.retain(|&child| child != 0);
        Some(children)
    }

    fn subplans(&mut self, owner: u64, field: &str, place: Place) -> Option<()> {
        let image = self.image;
        for user in image.list(owner, field)? {
            // Several expressions can use one subplan, and a segment starts only its own slice's.
            let state =
                image.follow(user, "SubPlanState.planstate").filter(|state| !self.seen.contains(state));
            let Some(state) = state.filter(|_| self.has_room(place)) else { continue };
            let subplan = image
                .follow(user, "SubPlanState.subplan")
                .or_else(|| image.follow(user, "SubPlanState.xprstate.expr"))?;
            let name = image.name(image.follow(subplan, "SubPlan.plan_name")?)?;
            // An init plan has a slice of its own on the coordinator, and any other runs in its user's.
            let own_slice = image.get(subplan, "SubPlan.qDispSliceId");
            let inner = own_slice.filter(|&slice: &i32| slice > 0).map_or(place, |slice| Place {
                slice,
                segments: None,
                ..place
            });
            let label = own_slice.map(|_| slice_label(inner.slice, inner.segments)).unwrap_or_default();
            self.push(place.column, &(name + &label), None);
            self.node(state, Place { column: place.column + 2, ..inner })?;
        }
        Some(())
    }

    fn node(&mut self, state: u64, mut place: Place) -> Option<()> {
        let image = self.image;
        if !self.has_room(place) {
            return Some(());
        }
        if image.follow(state, "PlanState.state")? != self.estate || !self.seen.insert(state) {
            return None;
        }
        let plan = image.follow(state, "PlanState.plan")?;
        let kind = self.titles.kind(plan);
        let (mut title, mut rows) =
            (self.titles.title(kind, plan, state, place.slice)?, image.get(plan, "Plan.plan_rows")?);
        let mut spread_over = self.slices.spread_of(plan);
        if kind == "Motion"
            && let Some(motion) = self.slices.motion(plan)
        {
            (title, spread_over) = (motion.title, Some(motion.spread_over));
            (place.slice, place.segments) = (motion.slice, motion.senders);
        }
        if let Some(segments) = spread_over {
            rows = f64::ceil(rows / f64::from(segments.max(1)));
        }
        self.tree.is_parallel |= kind.starts_with("Gather");
        let node = Node {
            id: image.get(plan, "Plan.plan_node_id")?,
            costs: [image.get(plan, "Plan.startup_cost")?, image.get(plan, "Plan.total_cost")?],
            rows,
            width: image.get(plan, "Plan.plan_width")?,
            instruments: image.follow(state, "PlanState.instrument").and_then(|at| instruments(image, at)),
        };
        let arrow = if place.depth == 0 { "" } else { "->  " };
        self.push(place.column, &[arrow, &title].concat(), Some(node));

        let below = Place { depth: place.depth + 1, column: place.column + arrow.len() + 2, ..place };
        self.subplans(state, "PlanState.initPlan", below)?;
        self.children(kind, state)?.into_iter().try_for_each(|child| self.node(child, below))?;
        self.subplans(state, "PlanState.subPlan", below)
    }
}

/// `None` if anything is not as an executor's memory would be.
pub fn tree(image: &Image, query_desc: u64) -> Option<Tree> {
    let estate = image
        .follow(query_desc, "QueryDesc.estate")
        .filter(|&it| image.holds(it, "EState.type", "T_EState"))?;
    let mut walk = Walk {
        image,
        estate,
        titles: Titles::new(image, estate)?,
        slices: Slices::new(image, estate),
        seen: HashSet::default(),
        bytes: 0,
        is_cut: false,
        tree: Tree::default(),
    };
    walk.node(image.follow(query_desc, "QueryDesc.planstate")?, Place::default())?;
    if walk.is_cut {
        walk.push(0, CUT, None);
    }
    (!image.is_spent()).then_some(walk.tree)
}
