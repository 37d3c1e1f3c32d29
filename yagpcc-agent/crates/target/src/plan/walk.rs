//! Walks an executor's tree of `PlanState`s, in EXPLAIN's order.

use std::time::Duration;

use foldhash::HashSet;

use super::{
    motion::{SliceTable, slice_label},
    snapshot::MemorySnapshot,
    titles::NodeTitles,
    tree::{Instruments, PlanLine, PlanNode, Tree},
};

/// The deepest node that is shown. Past it, the rest of the plan is left out, and a line says so.
const MAX_DEPTH: usize = 100;
/// The size of text past which the rest of a plan is left out likewise.
pub const MAX_PLAN_BYTES: usize = 128 << 10;
/// What the estimates add to a line.
const ESTIMATE_BYTES: usize = 50;
const CUT_NOTICE: &str = "... (the rest of the plan is left out)";

/// The nodes that keep children in an array, with the fields of the array and of its length.
const CHILD_ARRAYS: [(&str, &str, &str); 6] = [
    ("ModifyTable", "ModifyTableState.mt_plans", "ModifyTableState.mt_nplans"),
    ("Append", "AppendState.appendplans", "AppendState.as_nplans"),
    ("MergeAppend", "MergeAppendState.mergeplans", "MergeAppendState.ms_nplans"),
    ("BitmapAnd", "BitmapAndState.bitmapplans", "BitmapAndState.nplans"),
    ("BitmapOr", "BitmapOrState.bitmapplans", "BitmapOrState.nplans"),
    ("Sequence", "SequenceState.subplans", "SequenceState.numSubplans"),
];

/// Where a node is in the printed plan, and where it runs.
#[derive(Clone, Copy, Default)]
struct NodePosition {
    depth: usize,
    /// How many spaces its line is indented by.
    column: usize,
    slice: i32,
    /// How many segments run that slice; `None` if the coordinator does.
    segments: Option<i32>,
}

/// One walk in progress. Its steps return `None` if the memory is not as an executor's would be.
struct PlanWalk<'a> {
    snapshot: &'a MemorySnapshot<'a>,
    /// The `EState` that every node must lead back to.
    estate: u64,
    titles: NodeTitles<'a>,
    slices: SliceTable<'a>,
    /// The `PlanState`s that have been visited, which guards against cycles.
    seen: HashSet<u64>,
    /// About how long the text is so far.
    bytes: usize,
    is_cut: bool,
    tree: Tree,
}

/// Reads the `Instrumentation` at that address.
fn instruments(snapshot: &MemorySnapshot, at: u64) -> Option<Instruments> {
    let nanos =
        |field| Duration::try_from_secs_f64(snapshot.get(at, field)?).ok()?.as_nanos().try_into().ok();
    let count = |field| match snapshot.layout.get("Instrumentation.has_real_counts")? {
        0 => snapshot.get(at, field),
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
        _ => snapshot.get::<f64>(at, field).map(|count| count as u64),
    };
    Some(Instruments {
        loops: count("Instrumentation.nloops")?,
        rows: count("Instrumentation.ntuples")?,
        first_rows: nanos("Instrumentation.startup")?,
        is_looping: snapshot.flag(at, "Instrumentation.running"),
        present_rows: count("Instrumentation.tuplecount")?,
        present_first_row: nanos("Instrumentation.firsttuple")?,
    })
}

impl PlanWalk<'_> {
    fn push(&mut self, column: usize, title: &str, node: Option<PlanNode>) {
        self.bytes += column + title.len() + ESTIMATE_BYTES;
        self.tree.lines.push(PlanLine { title: format!("{:column$}{title}", ""), node });
    }

    /// Whether a node at this position is still shown. After the first that is not, none is.
    fn has_room(&mut self, position: NodePosition) -> bool {
        self.is_cut |= position.depth > MAX_DEPTH || self.bytes > MAX_PLAN_BYTES;
        !self.is_cut
    }

    fn children(&self, kind: &str, state: u64) -> Option<Vec<u64>> {
        let snapshot = self.snapshot;
        let mut children =
            vec![snapshot.get(state, "PlanState.lefttree")?, snapshot.get(state, "PlanState.righttree")?];
        // A version in which the node has no such array has no such field in its layout.
        let child_array = CHILD_ARRAYS
            .iter()
            .find(|&&(owner, array, _)| owner == kind && snapshot.layout.get(array).is_some());
        if let Some((_, array, count)) = child_array {
            children.extend(snapshot.array(snapshot.get(state, array)?, snapshot.get(state, count)?)?);
        } else if kind == "SubqueryScan" {
            children.push(snapshot.get(state, "SubqueryScanState.subplan")?);
        } else if kind == "CustomScan" {
            children.extend(snapshot.list(state, "CustomScanState.custom_ps")?);
        }
        children.retain(|&child| child != 0);
        Some(children)
    }

    /// Adds the subplans in the list that `field` of the `PlanState` at `owner` points to.
    fn add_subplans(&mut self, owner: u64, field: &str, position: NodePosition) -> Option<()> {
        let snapshot = self.snapshot;
        for subplan_state in snapshot.list(owner, field)? {
            // A segment starts only its own slice's subplans.
            let Some(state) = snapshot.follow(subplan_state, "SubPlanState.planstate") else { continue };
            // Several expressions can use one subplan.
            if self.seen.contains(&state) || !self.has_room(position) {
                continue;
            }
            let subplan = snapshot
                .follow(subplan_state, "SubPlanState.subplan")
                .or_else(|| snapshot.follow(subplan_state, "SubPlanState.xprstate.expr"))?;
            let mut label = snapshot.name(snapshot.follow(subplan, "SubPlan.plan_name")?)?;
            let mut inner = NodePosition { column: position.column + 2, ..position };
            if let Some(own_slice) = snapshot.get::<i32>(subplan, "SubPlan.qDispSliceId") {
                // An init plan has a slice of its own on the coordinator, and any other runs in its user's.
                if own_slice > 0 {
                    inner.slice = own_slice;
                    inner.segments = None;
                }
                label += &slice_label(inner.slice, inner.segments);
            }
            self.push(position.column, &label, None);
            self.add_node(state, inner)?;
        }
        Some(())
    }

    /// Adds the node whose `PlanState` this is, and everything below it.
    fn add_node(&mut self, state: u64, mut position: NodePosition) -> Option<()> {
        let snapshot = self.snapshot;
        if !self.has_room(position) {
            return Some(());
        }
        if snapshot.follow(state, "PlanState.state")? != self.estate || !self.seen.insert(state) {
            return None;
        }
        let plan = snapshot.follow(state, "PlanState.plan")?;
        let kind = self.titles.kind(plan);
        let mut title = self.titles.title(kind, plan, state, position.slice)?;
        let mut rows: f64 = snapshot.get(plan, "Plan.plan_rows")?;
        let mut row_divisor = self.slices.row_divisor(plan);
        if kind == "Motion"
            && let Some(motion) = self.slices.motion(plan)
        {
            title = motion.title;
            row_divisor = Some(motion.row_divisor);
            position.slice = motion.slice;
            position.segments = motion.segments;
        }
        if let Some(divisor) = row_divisor {
            rows = f64::ceil(rows / f64::from(divisor.max(1)));
        }
        self.tree.is_parallel |= kind.starts_with("Gather");
        let node = PlanNode {
            id: snapshot.get(plan, "Plan.plan_node_id")?,
            startup_cost: snapshot.get(plan, "Plan.startup_cost")?,
            total_cost: snapshot.get(plan, "Plan.total_cost")?,
            rows,
            width: snapshot.get(plan, "Plan.plan_width")?,
            instruments: snapshot
                .follow(state, "PlanState.instrument")
                .and_then(|at| instruments(snapshot, at)),
        };
        let arrow = if position.depth == 0 { "" } else { "->  " };
        self.push(position.column, &[arrow, &title].concat(), Some(node));

        let below =
            NodePosition { depth: position.depth + 1, column: position.column + arrow.len() + 2, ..position };
        self.add_subplans(state, "PlanState.initPlan", below)?;
        for child in self.children(kind, state)? {
            self.add_node(child, below)?;
        }
        self.add_subplans(state, "PlanState.subPlan", below)
    }
}

/// Reads the plan of the executor with this `QueryDesc`; `None` if anything is not as an executor's
/// memory would be.
pub fn tree(snapshot: &MemorySnapshot, query_desc: u64) -> Option<Tree> {
    let estate = snapshot.follow(query_desc, "QueryDesc.estate")?;
    if !snapshot.holds(estate, "EState.type", "T_EState") {
        return None;
    }
    let mut walk = PlanWalk {
        snapshot,
        estate,
        titles: NodeTitles::new(snapshot, estate)?,
        slices: SliceTable::new(snapshot, estate),
        seen: HashSet::default(),
        bytes: 0,
        is_cut: false,
        tree: Tree::default(),
    };
    walk.add_node(snapshot.follow(query_desc, "QueryDesc.planstate")?, NodePosition::default())?;
    if walk.is_cut {
        walk.push(0, CUT_NOTICE, None);
    }
    if snapshot.is_over_budget() {
        return None;
    }
    Some(walk.tree)
}
