//! Walks an executor's tree of `PlanState`s, in EXPLAIN's order.

use std::time::Duration;

use foldhash::HashSet;

use super::{
    fold::{Folded, Folder, MAX_UNFOLDED_CHILDREN, Outline},
    motion::{SlicePlace, SliceTable, SubplanKind},
    snapshot::{MAX_LIST_LENGTH, MemorySnapshot},
    titles::NodeTitles,
    tree::{Instruments, PlanLine, PlanNode, Tree},
};

/// The deepest node that is shown. Past it, the rest of the plan is left out, and a line says so.
const MAX_DEPTH: usize = 100;
/// The size of text past which the rest of a plan is left out likewise.
pub const MAX_PLAN_BYTES: usize = 128 << 10;
/// What the estimates add to a line.
const ESTIMATE_BYTES: usize = 50;
/// How many levels of a child are compared, to tell whether it is like its siblings.
const MAX_OUTLINE_DEPTH: usize = 8;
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
    slice: SlicePlace,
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

impl<'a> PlanWalk<'a> {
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

    /// Adds the subplans of one kind that the `PlanState` at `owner` has.
    fn add_subplans(&mut self, owner: u64, kind: SubplanKind, position: NodePosition) -> Option<()> {
        let snapshot = self.snapshot;
        let field = if kind == SubplanKind::Init { "PlanState.initPlan" } else { "PlanState.subPlan" };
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
            let plan = snapshot.follow(state, "PlanState.plan")?;
            if let Some(slice) = self.slices.subplan_slice(kind, subplan, plan, position.slice) {
                inner.slice = slice;
                label += &slice.label();
            }
            self.push(position.column, &label, None);
            self.add_node(state, inner)?;
        }
        Some(())
    }

    /// The `Plan` of a `PlanState` that belongs to this executor.
    fn plan_of(&self, state: u64) -> Option<u64> {
        if self.snapshot.follow(state, "PlanState.state")? != self.estate {
            return None;
        }
        self.snapshot.follow(state, "PlanState.plan")
    }

    /// Reads a node's estimates, as EXPLAIN shows them, and its actual figures.
    fn figures(&self, kind: &str, plan: u64, state: u64) -> Option<PlanNode> {
        let snapshot = self.snapshot;
        let mut rows: f64 = snapshot.get(plan, "Plan.plan_rows")?;
        let row_divisor = match kind {
            "Motion" => self.slices.motion(plan).and_then(|motion| motion.row_divisor),
            _ => self.slices.row_divisor(plan),
        };
        if let Some(divisor) = row_divisor {
            rows = f64::ceil(rows / f64::from(divisor.max(1)));
        }
        Some(PlanNode {
            id: snapshot.get(plan, "Plan.plan_node_id")?,
            startup_cost: snapshot.get(plan, "Plan.startup_cost")?,
            total_cost: snapshot.get(plan, "Plan.total_cost")?,
            rows,
            width: snapshot.get(plan, "Plan.plan_width")?,
            instruments: snapshot
                .follow(state, "PlanState.instrument")
                .and_then(|at| instruments(snapshot, at)),
        })
    }

    /// Adds the kinds of a node and of those below it to `outline`.
    fn add_to_outline(&self, state: u64, depth: usize, outline: &mut Outline<'a>) -> Option<()> {
        let kind = self.titles.kind(self.plan_of(state)?);
        outline.push((depth, kind));
        if depth < MAX_OUTLINE_DEPTH {
            for child in self.children(kind, state)? {
                self.add_to_outline(child, depth + 1, outline)?;
            }
        }
        Some(())
    }

    /// Names a folded child by the first scan in it, such as `Seq Scan on sales_2024`.
    fn describe_folded(&self, mut state: u64) -> Option<String> {
        for _ in 0..MAX_OUTLINE_DEPTH {
            let kind = self.titles.kind(self.plan_of(state)?);
            if let Some(table) = kind.ends_with("Scan").then(|| self.titles.scanned_table(state)).flatten() {
                return Some(format!(", up to {} on {table}", NodeTitles::name(kind)));
            }
            state = *self.children(kind, state)?.first()?;
        }
        None
    }

    /// Adds the first few of each sort among many children, and a line for the rest of each.
    fn add_folded(&mut self, children: &[u64], position: NodePosition) -> Option<()> {
        let mut folder = Folder::default();
        for &child in children {
            let mut outline = Outline::new();
            self.add_to_outline(child, 0, &mut outline)?;
            let node = self.figures(outline.first()?.1, self.plan_of(child)?, child)?;
            if !folder.fold(child, outline, node) {
                self.add_node(child, position)?;
            }
        }
        for Folded { count, sum, last } in folder.finish() {
            if self.has_room(position) {
                let last = self.describe_folded(last).unwrap_or_default();
                self.push(position.column, &format!("... and {count} more{last}"), Some(sum));
            }
        }
        self.is_cut |= children.len() >= MAX_LIST_LENGTH;
        Some(())
    }

    /// Adds the node whose `PlanState` this is, and everything below it.
    fn add_node(&mut self, state: u64, mut position: NodePosition) -> Option<()> {
        if !self.has_room(position) {
            return Some(());
        }
        if !self.seen.insert(state) {
            return None;
        }
        let plan = self.plan_of(state)?;
        let kind = self.titles.kind(plan);
        let mut title = self.titles.title(kind, plan, state, position.slice.index)?;
        if kind == "Motion"
            && let Some(motion) = self.slices.motion(plan)
        {
            title = motion.title();
            position.slice = motion.slice;
        }
        self.tree.is_parallel |= kind.starts_with("Gather");
        let node = self.figures(kind, plan, state)?;
        let arrow = if position.depth == 0 { "" } else { "->  " };
        self.push(position.column, &[arrow, &title].concat(), Some(node));

        let below =
            NodePosition { depth: position.depth + 1, column: position.column + arrow.len() + 2, ..position };
        self.add_subplans(state, SubplanKind::Init, below)?;
        let children = self.children(kind, state)?;
        if children.len() > MAX_UNFOLDED_CHILDREN {
            self.add_folded(&children, below)?;
        } else {
            children.into_iter().try_for_each(|child| self.add_node(child, below))?;
        }
        self.add_subplans(state, SubplanKind::PerRow, below)
    }
}

/// Reads the plan of the executor with this `QueryDesc`; `None` if anything is not as an executor's
/// memory would be.
pub fn tree<'a>(snapshot: &'a MemorySnapshot<'a>, query_desc: u64, top_context: u64) -> Option<Tree> {
    let estate = snapshot.follow(query_desc, "QueryDesc.estate")?;
    if !snapshot.holds(estate, "EState.type", "T_EState") {
        return None;
    }
    let titles = NodeTitles::new(snapshot, estate, top_context)?;
    let mut walk = PlanWalk {
        snapshot,
        estate,
        slices: SliceTable::new(snapshot, estate, &titles.relations),
        titles,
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
