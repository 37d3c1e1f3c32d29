//! Walks an executor's tree of `PlanState`s, in EXPLAIN's order.

use foldhash::HashSet;
use yagpcc_model::plan::{MAX_PLAN_DEPTH, NodeRole, PlanNode, PlanTree};

use super::{
    fold::{Folded, Folder, MAX_UNFOLDED_CHILDREN, Outline},
    motion::{SlicePlace, SliceTable, SubplanKind},
    snapshot::{MAX_LIST_LENGTH, MemorySnapshot},
    titles::NodeTitles,
};

/// The size of text past which the rest of a plan is left out, and a line says so.
pub const MAX_PLAN_BYTES: usize = 128 << 10;
/// What the estimates add to a line.
const ESTIMATE_BYTES: usize = 50;
/// How many levels of a child are compared, to tell whether it is like its siblings.
const MAX_OUTLINE_DEPTH: usize = 8;
/// The most nodes that are kept, with those that are folded.
const MAX_NODES: usize = 1 << 16;

/// The nodes that keep children in an array, with the fields of the array and of its length.
const CHILD_ARRAYS: [(&str, &str, &str); 6] = [
    ("ModifyTable", "ModifyTableState.mt_plans", "ModifyTableState.mt_nplans"),
    ("Append", "AppendState.appendplans", "AppendState.as_nplans"),
    ("MergeAppend", "MergeAppendState.mergeplans", "MergeAppendState.ms_nplans"),
    ("BitmapAnd", "BitmapAndState.bitmapplans", "BitmapAndState.nplans"),
    ("BitmapOr", "BitmapOrState.bitmapplans", "BitmapOrState.nplans"),
    ("Sequence", "SequenceState.subplans", "SequenceState.numSubplans"),
];

/// The nodes that keep their input's rows, and so run it only once unless it depends on a parameter.
const KEEPING: [&str; 4] = ["Material", "Hash", "Sort", "Motion"];

/// One node of an executor, by its addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExecutorNode {
    pub state: u64,
    pub plan: u64,
    /// The name of its `Plan`'s struct.
    pub kind: Box<str>,
    /// The index of its parent among the executor's nodes.
    pub parent: Option<usize>,
    /// The index of the tree's node that shows it. Folded nodes share one.
    pub line: usize,
    /// The `SubPlan` that it is the top node of.
    pub subplan: Option<u64>,
    /// It may be run again and again.
    pub repeats: bool,
}

/// An executor's plan, with the titles that its template has and no details.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WalkedPlan {
    pub tree: PlanTree,
    /// All its nodes, each after its parent.
    pub nodes: Vec<ExecutorNode>,
}

/// Where a node is in the printed plan, and where it runs.
#[derive(Clone, Copy, Default)]
struct NodePosition {
    depth: usize,
    /// How many spaces its line is indented by.
    column: usize,
    slice: SlicePlace,
    /// The index of its parent among the executor's nodes.
    parent: Option<usize>,
    role: NodeRole,
    repeats: bool,
}

/// One walk in progress. Its steps return `None` if the memory is not as an executor's would be.
struct PlanWalk<'a, 't> {
    snapshot: &'a MemorySnapshot<'a>,
    /// The `EState` that every node must lead back to.
    estate: u64,
    titles: &'t NodeTitles<'a>,
    slices: SliceTable<'a>,
    /// The `PlanState`s that have been visited, which guards against cycles.
    seen: HashSet<u64>,
    /// About how long the text is so far.
    bytes: usize,
    walked: WalkedPlan,
}

impl<'a> PlanWalk<'a, '_> {
    /// Adds a line to the tree. `indent` is how much stands before its title.
    fn push_line(&mut self, node: PlanNode, indent: usize, position: NodePosition) {
        self.bytes += indent + node.title.len() + ESTIMATE_BYTES;
        self.walked.tree.nodes.push(PlanNode {
            parent: position.parent.map(|parent| self.walked.nodes[parent].line),
            role: position.role,
            slice: position.slice.index,
            segments: position.slice.segments.and_then(|count| count.try_into().ok()).unwrap_or(0),
            repeats: position.repeats,
            ..node
        });
    }

    /// Adds a node that the last line shows, and returns its index.
    fn push_node(&mut self, state: u64, plan: u64, position: NodePosition) -> usize {
        let WalkedPlan { tree, nodes } = &mut self.walked;
        let NodePosition { parent, repeats, .. } = position;
        let kind = self.titles.kind(plan).into();
        nodes.push(ExecutorNode {
            state,
            plan,
            kind,
            parent,
            line: tree.nodes.len() - 1,
            subplan: None,
            repeats,
        });
        nodes.len() - 1
    }

    /// Whether a node at this position is still shown. After the first that is not, none is.
    fn has_room(&mut self, position: NodePosition) -> bool {
        self.walked.tree.is_cut |= position.depth > MAX_PLAN_DEPTH || self.bytes > MAX_PLAN_BYTES;
        !self.walked.tree.is_cut
    }

    /// A node's children that are no subplans, each with what it is to the node.
    fn children(&self, kind: &str, state: u64) -> Option<Vec<(u64, NodeRole)>> {
        let snapshot = self.snapshot;
        let mut children = vec![
            (snapshot.get(state, "PlanState.lefttree")?, NodeRole::Outer),
            (snapshot.get(state, "PlanState.righttree")?, NodeRole::Inner),
        ];
        // A version in which the node has no such array has no such field in its layout.
        let child_array =
            CHILD_ARRAYS.iter().find(|&&(owner, array, _)| owner == kind && snapshot.layout.has(array));
        let members = match child_array {
            Some((_, array, count)) => snapshot.counted(state, array, count)?,
            None if kind == "SubqueryScan" => vec![snapshot.get(state, "SubqueryScanState.subplan")?],
            None if kind == "CustomScan" => snapshot.list(state, "CustomScanState.custom_ps")?,
            None => Vec::new(),
        };
        children.extend(members.into_iter().map(|member| (member, NodeRole::Member)));
        children.retain(|&(child, _)| child != 0);
        Some(children)
    }

    /// Whether a node takes parameters from outside itself, and so is run again when they change.
    fn has_parameters(&self, state: u64) -> bool {
        self.plan_of(state).and_then(|plan| self.snapshot.follow(plan, "Plan.extParam")).is_some()
    }

    /// The position of one child of a node of that kind, given what all its children have in common.
    fn child_position(&self, kind: &str, child: u64, role: NodeRole, below: NodePosition) -> NodePosition {
        let is_looped = role == NodeRole::Inner && matches!(kind, "NestLoop" | "RecursiveUnion");
        let is_kept = KEEPING.contains(&kind) && !self.has_parameters(child);
        NodePosition { role, repeats: is_looped || (below.repeats && !is_kept), ..below }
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
            let runs_once = kind == SubplanKind::Init || snapshot.flag(subplan, "SubPlan.useHashTable");
            let mut inner = NodePosition {
                column: position.column + 2,
                role: if kind == SubplanKind::Init { NodeRole::InitPlan } else { NodeRole::SubPlan },
                repeats: !runs_once || (position.repeats && self.has_parameters(state)),
                ..position
            };
            let plan = snapshot.follow(state, "PlanState.plan")?;
            if let Some(slice) = self.slices.subplan_slice(kind, subplan, plan, position.slice) {
                inner.slice = slice;
                label += &slice.label();
            }
            self.bytes += position.column + label.len() + ESTIMATE_BYTES;
            let top = self.walked.nodes.len();
            self.add_node(state, inner)?;
            if let Some(node) = self.walked.nodes.get_mut(top) {
                node.subplan = Some(subplan);
                self.walked.tree.nodes[node.line].label = label;
            }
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

    /// Reads a node's estimates, as EXPLAIN shows them.
    fn estimates(&self, kind: &str, plan: u64) -> Option<PlanNode> {
        let snapshot = self.snapshot;
        let number = |field| snapshot.get::<f64>(plan, field).filter(|number| number.is_finite());
        let mut rows = number("Plan.plan_rows")?;
        let row_divisor = match kind {
            "Motion" => self.slices.motion(plan).and_then(|motion| motion.row_divisor),
            _ => self.slices.row_divisor(plan),
        };
        if let Some(divisor) = row_divisor {
            rows = f64::ceil(rows / f64::from(divisor.max(1)));
        }
        Some(PlanNode {
            id: snapshot.get(plan, "Plan.plan_node_id")?,
            kind: kind.into(),
            startup_cost: number("Plan.startup_cost")?,
            total_cost: number("Plan.total_cost")?,
            rows,
            width: snapshot.get(plan, "Plan.plan_width")?,
            ..PlanNode::default()
        })
    }

    /// Adds the kinds of a node and of those below it to `outline`.
    fn add_to_outline(&self, state: u64, depth: usize, outline: &mut Outline<'a>) -> Option<()> {
        let kind = self.titles.kind(self.plan_of(state)?);
        outline.push((depth, kind));
        if depth < MAX_OUTLINE_DEPTH {
            for (child, _) in self.children(kind, state)? {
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
            state = self.children(kind, state)?.first()?.0;
        }
        None
    }

    /// Adds a node and those below it, all as parts of the last line.
    fn add_hidden(&mut self, state: u64, position: NodePosition) -> Option<()> {
        if position.depth > MAX_OUTLINE_DEPTH || self.walked.nodes.len() >= MAX_NODES {
            return Some(());
        }
        let plan = self.plan_of(state)?;
        let kind = self.titles.kind(plan);
        let parent = Some(self.push_node(state, plan, position));
        let below = NodePosition { depth: position.depth + 1, parent, ..position };
        let children = self.children(kind, state)?;
        children.into_iter().try_for_each(|(child, role)| {
            self.add_hidden(child, self.child_position(kind, child, role, below))
        })
    }

    /// Adds the first few of each sort among many children, and a line for the rest of each.
    fn add_folded(&mut self, children: &[(u64, NodeRole)], position: NodePosition) -> Option<()> {
        let mut folder = Folder::default();
        for &(child, _) in children {
            let mut outline = Outline::new();
            self.add_to_outline(child, 0, &mut outline)?;
            let node = self.estimates(outline.first()?.1, self.plan_of(child)?)?;
            if !folder.fold(child, outline, node) {
                self.add_node(child, position)?;
            }
        }
        for Folded { members, sum } in folder.finish() {
            if self.has_room(position) {
                let last = self.describe_folded(*members.last()?).unwrap_or_default();
                let title = format!("... and {} more{last}", members.len());
                self.push_line(PlanNode { title, folded: members.len(), ..sum }, position.column, position);
                let hidden = NodePosition { depth: 0, ..position };
                members.into_iter().try_for_each(|member| self.add_hidden(member, hidden))?;
            }
        }
        self.walked.tree.is_cut |= children.len() >= MAX_LIST_LENGTH;
        Some(())
    }

    /// Adds the node whose `PlanState` this is, and everything below it.
    fn add_node(&mut self, state: u64, position: NodePosition) -> Option<()> {
        if !self.has_room(position) {
            return Some(());
        }
        if !self.seen.insert(state) {
            return None;
        }
        let plan = self.plan_of(state)?;
        let kind = self.titles.kind(plan);
        let mut title = self.titles.title(kind, plan, state, position.slice.index)?;
        let mut slice = position.slice;
        if kind == "Motion"
            && let Some(motion) = self.slices.motion(plan)
        {
            title = motion.title();
            slice = motion.slice;
        }
        let indent = position.column + if position.depth == 0 { 0 } else { "->  ".len() };
        self.push_line(PlanNode { title, ..self.estimates(kind, plan)? }, indent, position);
        let parent = Some(self.push_node(state, plan, position));

        let below = NodePosition { depth: position.depth + 1, column: indent + 2, slice, parent, ..position };
        self.add_subplans(state, SubplanKind::Init, below)?;
        let children = self.children(kind, state)?;
        if children.len() > MAX_UNFOLDED_CHILDREN {
            self.add_folded(&children, NodePosition { role: NodeRole::Member, ..below })?;
        } else {
            for (child, role) in children {
                self.add_node(child, self.child_position(kind, child, role, below))?;
            }
        }
        self.add_subplans(state, SubplanKind::PerRow, below)
    }
}

/// Reads the plan whose top `PlanState` is `root`; `None` if anything is not as an executor's memory would be.
pub fn walk<'a>(
    snapshot: &'a MemorySnapshot<'a>,
    titles: &NodeTitles<'a>,
    estate: u64,
    root: u64,
) -> Option<WalkedPlan> {
    let mut walk = PlanWalk {
        snapshot,
        estate,
        slices: SliceTable::new(snapshot, estate, &titles.relations),
        titles,
        seen: HashSet::default(),
        bytes: 0,
        walked: WalkedPlan::default(),
    };
    let slice = walk.slices.top_slice().unwrap_or_default();
    walk.add_node(root, NodePosition { slice, ..NodePosition::default() })?;
    walk.walked.tree.is_instrumented = snapshot.follow(root, "PlanState.instrument").is_some();
    (!snapshot.is_over_budget()).then_some(walk.walked)
}
