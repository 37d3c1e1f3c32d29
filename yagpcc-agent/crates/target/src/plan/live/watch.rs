//! Keeps up with one executor's nodes, from one reading to the next.

use foldhash::{HashMap, HashSet};
use yagpcc_common::Memory;
use yagpcc_model::plan::{Figure, NodeFigures, NodeMark, NodeRole, OUTSIDE_NODES, whole};

use super::{
    attribution::NodeFinder,
    early::EarlyCpu,
    instruments::Instruments,
    operators,
    pace::Pace,
    scans::{self, ScanHistory},
    sorts,
    state::NodeState,
    table_counts::{TableCounts, reads_once},
};
use crate::plan::{Executing, ExecutorAddresses, PlanReader, snapshot::MemorySnapshot, walk::ExecutorNode};

/// A scan that has gone back by this much has begun again.
const RESTART_SETBACK: f64 = 0.02;
/// The parts that the position of a folded line is divided into.
const FOLDED_STEPS: u64 = 1 << 30;

/// What a process is to the plan that it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runner {
    /// A client's backend or a Greenplum executor.
    Session,
    /// A parallel worker, which has run nothing else.
    Worker,
}

/// What a process has used for a plan before its first reading.
#[derive(Clone, Copy, Debug, Default)]
pub struct UsedBefore {
    /// `None` if it is not known.
    pub blocks: Option<u64>,
    /// In nanoseconds, or 0 if it is not known.
    pub cpu: u64,
}

/// One running plan in one process.
pub struct PlanWatch {
    plan: Executing,
    is_worker: bool,
    tables: TableCounts,
    histories: Vec<ScanHistory>,
    /// Each node's own state as last read.
    nodes: Vec<NodeFigures>,
    /// The same for each line of the tree.
    lines: Vec<NodeFigures>,
    paces: Vec<Pace>,
    pub(super) finder: NodeFinder,
    /// The CPU time and the waits that samples have found in each line, and last of all in none of them.
    sampled: Vec<NodeFigures>,
    early: EarlyCpu,
    /// The line that the latest sample was in.
    current: Option<usize>,
    /// The top node's counts, if the server keeps them.
    pub root: Option<Instruments>,
    /// The server has added its workers' counts to the leader's.
    pub has_workers_counts: bool,
}

impl PlanWatch {
    /// `used` is asked after the server's statistics have been read, since the process runs on meanwhile.
    pub fn new(
        reader: &PlanReader<impl Memory>,
        plan: Executing,
        runner: Runner,
        used: impl FnOnce(&Executing) -> UsedBefore,
    ) -> Self {
        let (nodes, lines) = (&plan.walked.nodes, plan.walked.tree.nodes.len());
        let (mut tables, finder) = reader
            .with_snapshot(|snapshot| (TableCounts::new(snapshot, nodes), NodeFinder::new(snapshot, nodes)));
        let used = used(&plan);
        if let Some(own_blocks) = if runner == Runner::Worker { Some(u64::MAX) } else { used.blocks } {
            tables.claim(own_blocks);
        }
        Self {
            is_worker: runner == Runner::Worker,
            tables,
            histories: vec![ScanHistory::default(); nodes.len()],
            nodes: vec![NodeFigures::default(); nodes.len()],
            lines: vec![NodeFigures::default(); lines],
            paces: vec![Pace::default(); lines],
            finder,
            sampled: vec![NodeFigures::default(); lines + 1],
            early: EarlyCpu::new(used.cpu),
            current: None,
            root: None,
            has_workers_counts: false,
            plan,
        }
    }

    pub const fn plan(&self) -> &Executing {
        &self.plan
    }

    /// Whether a plan that has just been read is the one that it follows.
    pub fn follows(&self, plan: &Executing) -> bool {
        let own = &self.plan;
        own.addresses == plan.addresses && own.text == plan.text && own.walked.nodes == plan.walked.nodes
    }

    fn executor_nodes(&self) -> &[ExecutorNode] {
        &self.plan.walked.nodes
    }

    /// Charges sampled time to a line, or to none.
    pub(super) fn charge(&mut self, line: Option<usize>, figure: Figure, nanos: u64) {
        self.current = line;
        let place = line.unwrap_or(self.lines.len());
        self.sampled[place].add(figure, nanos);
    }

    fn read_scan(&mut self, snapshot: &MemorySnapshot, index: usize) -> Option<NodeState> {
        let node = &self.plan.walked.nodes[index];
        let position = scans::position(snapshot, node.state).filter(|position| position.has_begun)?;
        let mut state = NodeState { is_finished: position.is_finished, ..NodeState::begun() };
        // The leader has the position of a scan that it shares with its workers.
        if !(position.is_shared && self.is_worker) {
            state.figures.set_position(position.done, position.size);
            state.figures.set(Figure::Size, position.size);
        }
        if reads_once(snapshot, node) {
            self.tables.fill_by_position(
                snapshot,
                index,
                position,
                &mut self.histories[index],
                &mut state.figures,
            );
        }
        Some(state)
    }

    /// Reads what one node's own state says.
    fn read_node(&mut self, snapshot: &MemorySnapshot, index: usize) -> Option<NodeState> {
        let &ExecutorNode { state, plan, parent, ref kind, .. } = &self.plan.walked.nodes[index];
        match &**kind {
            "SeqScan" => self.read_scan(snapshot, index),
            "DynamicSeqScan" => scans::dynamic_scan(snapshot, state, &mut self.histories[index]),
            "BitmapHeapScan" => scans::bitmap_scan(snapshot, state),
            "Hash" => operators::hash(snapshot, self.executor_nodes()[parent?].state, self.is_worker),
            "HashJoin" => operators::hash_join(snapshot, state),
            "Agg" => Some(operators::aggregate(snapshot, state, plan)),
            "Sort" => sorts::sort(snapshot, state, plan),
            "Material" => Some(operators::material(snapshot, state)),
            "Limit" => operators::limit(snapshot, state),
            "Motion" => operators::motion(snapshot, state, plan, self.plan.addresses.estate),
            _ => None,
        }
    }

    /// Gives the scans what the server's statistics say, and their own rows if they have no filter.
    fn add_reads(&self, snapshot: &MemorySnapshot, states: &mut [NodeState]) {
        let mut by_position = HashMap::<_, (u64, u64)>::default();
        for (index, state) in states.iter().enumerate() {
            if let Some((table, bytes)) =
                self.tables.table_of(index).zip(state.figures.get(Figure::TableBytes))
            {
                let (all_rows, all_bytes) = by_position.entry(table).or_default();
                *all_rows = all_rows.saturating_add(state.figures[Figure::TableRows]);
                *all_bytes = all_bytes.saturating_add(bytes);
            }
        }
        for (index, (node, state)) in self.executor_nodes().iter().zip(states).enumerate() {
            let figures = &mut state.figures;
            if !reads_once(snapshot, node) {
                self.tables.fill_by_statistics(snapshot, index, node, &by_position, figures);
            }
            if let Some(rows) =
                figures.get(Figure::RowsRead).filter(|_| snapshot.follow(node.plan, "Plan.qual").is_none())
            {
                figures.set(Figure::Rows, rows);
                figures.set(Figure::Loops, figures[Figure::Loops].max(1));
            }
            state.has_begun |= !figures.is_empty();
        }
    }

    /// What a node is to its parent. A folded one has the role of its line.
    fn role(&self, node: &ExecutorNode) -> NodeRole {
        self.plan.walked.tree.nodes[node.line].role
    }

    /// Works out from each node what its children have done, and from those whether it has begun.
    fn infer(&self, snapshot: &MemorySnapshot, states: &mut [NodeState]) {
        let nodes = self.executor_nodes();
        let appends = nodes.iter().filter(|node| &*node.kind == "Append" && !node.repeats);
        let passed: HashSet<_> = appends
            .filter_map(|node| operators::finished_members(snapshot, node.state, node.plan))
            .flatten()
            .collect();
        for (index, node) in nodes.iter().enumerate() {
            states[index].is_finished &= !node.repeats;
            let Some(parent) = node.parent else { continue };
            let above = states[parent];
            // What is below a motion runs in other processes, unless this one sends its rows.
            if &*nodes[parent].kind == "Motion" && !above.figures.has(NodeMark::Sends) {
                continue;
            }
            let is_input = node.subplan.is_none() && !node.repeats;
            let state = &mut states[index];
            state.is_finished |=
                above.is_finished || (is_input && above.has_all_input) || passed.contains(&node.state);
            if let Some(rows) = above.input_rows.filter(|_| is_input && self.role(node) != NodeRole::Inner) {
                // A hash aggregate has its groups long before it returns them.
                let groups = state.figures.get(Figure::Rows).filter(|_| &*node.kind == "Agg");
                state.figures.set_rows(rows.max(groups.unwrap_or(0)));
            }
        }
        for (index, node) in nodes.iter().enumerate().rev() {
            let Some(parent) = node.parent else { continue };
            // A Sequence runs its children in order, and a later one has made it begin.
            states[index].is_finished |= &*nodes[parent].kind == "Sequence"
                && states[parent].has_begun
                && node.subplan.is_none()
                && !node.repeats;
            let state = states[index];
            states[parent].has_begun |=
                state.has_begun && node.subplan.is_none() && &*nodes[parent].kind != "Motion";
            if &*nodes[parent].kind == "NestLoop"
                && self.role(node) == NodeRole::Inner
                && !nodes[parent].repeats
            {
                self.count_outer_rows(parent, &state.figures, states);
            }
        }
    }

    /// A nested loop runs its inner scan once for each outer row.
    fn count_outer_rows(&self, join: usize, inner: &NodeFigures, states: &mut [NodeState]) {
        let is_outer = |node: &ExecutorNode| node.parent == Some(join) && self.role(node) == NodeRole::Outer;
        let outer = self.executor_nodes().iter().position(is_outer).map(|outer| &mut states[outer].figures);
        if let Some(outer) = outer.filter(|outer| outer.get(Figure::Rows).is_none())
            && inner.get(Figure::RowsRead).is_some()
        {
            outer.set_rows(inner[Figure::Loops]);
            if inner.has(NodeMark::CountsPartial) {
                outer.mark(NodeMark::CountsPartial);
            }
        }
    }

    /// Gives a sort that has spilled its position: the rows that it has returned, of those that it has had.
    fn place_spilled_sorts(&self, states: &mut [NodeState]) {
        for (index, node) in self.executor_nodes().iter().enumerate() {
            let Some(sort) = node.parent.filter(|&parent| &*self.executor_nodes()[parent].kind == "Sort")
            else {
                continue;
            };
            let returned =
                states[sort].figures.get(Figure::Rows).filter(|&rows| rows != 0 && node.subplan.is_none());
            if let Some((returned, all)) = returned.zip(states[index].figures.get(Figure::Rows))
                && states[sort].figures.get(Figure::SpillBytes).is_some()
            {
                states[sort].figures.set_position(returned, all);
            }
        }
    }

    /// A hash aggregate has no more groups than the rows that it has had.
    fn bound_aggregates(&self, states: &mut [NodeState]) {
        for (index, node) in
            self.executor_nodes().iter().enumerate().filter(|(_, node)| node.subplan.is_none())
        {
            if let Some((parent, rows)) = node.parent.zip(states[index].figures.get(Figure::Rows))
                && let NodeState { group_bytes: Some(bytes), figures, .. } = &mut states[parent]
            {
                let bound = rows.saturating_mul(*bytes).max(figures[Figure::MemoryLimit]);
                figures.set(Figure::MemoryWanted, figures[Figure::MemoryWanted].min(bound));
            }
        }
    }

    /// Replaces the rows with the server's own counts, where it keeps those.
    fn add_instruments(&mut self, snapshot: &MemorySnapshot, states: &mut [NodeState]) {
        self.root = Instruments::read(snapshot, self.plan.walked.nodes[0].state);
        for (node, state) in self.plan.walked.nodes.iter().zip(states).filter(|_| self.root.is_some()) {
            self.has_workers_counts |= snapshot.follow(node.state, "PlanState.worker_instrument").is_some();
            let counts = Instruments::read(snapshot, node.state).unwrap_or_default();
            state.figures.forget_rows();
            if counts.all_loops() != 0 && !state.figures.has(NodeMark::Sends) {
                state.figures.set(Figure::Rows, counts.all_rows());
                state.figures.set(Figure::Loops, counts.all_loops());
                state.has_begun = true;
            }
        }
    }

    /// Reads every node. `None` if the memory is no longer this executor's.
    fn read_states(&mut self, snapshot: &MemorySnapshot) -> Option<Vec<NodeState>> {
        let estate = self.plan.addresses.estate;
        let is_intact = |node: &ExecutorNode| {
            snapshot.get(node.state, "PlanState.state") == Some(estate)
                && snapshot.get(node.state, "PlanState.plan") == Some(node.plan)
        };
        if !self.executor_nodes().iter().all(is_intact) {
            return None;
        }
        let mut states: Vec<_> =
            (0..self.nodes.len()).map(|index| self.read_node(snapshot, index).unwrap_or_default()).collect();
        // What a node that repeats holds now is of one of its loops, and says nothing of the others.
        for (node, state) in self.executor_nodes().iter().zip(&mut states).filter(|(node, _)| node.repeats) {
            if &*node.kind != "Motion" {
                state.figures.forget_rows();
            }
        }
        let root = states.first_mut()?;
        let processed = snapshot.get::<u64>(estate, "EState.es_processed")?;
        if processed != 0 && !root.figures.has(NodeMark::Sends) {
            root.figures.set_rows(processed.max(root.figures[Figure::Rows]));
            root.has_begun = true;
        }
        self.add_reads(snapshot, &mut states);
        self.infer(snapshot, &mut states);
        self.place_spilled_sorts(&mut states);
        self.bound_aggregates(&mut states);
        self.add_instruments(snapshot, &mut states);
        (!snapshot.is_over_budget()).then_some(states)
    }

    /// Takes in a node's new state. Returns false if it shows that the plan is being run anew.
    fn keep(&mut self, index: usize, state: NodeState) -> bool {
        let kept = &mut self.nodes[index];
        let mut figures = state.figures;
        if !state.has_begun && !state.is_finished {
            return true;
        }
        if let Some((before, now)) = kept.fraction().zip(figures.fraction())
            && now < before
            && !self.plan.walked.nodes[index].repeats
        {
            // A function can run the same statement again in the same memory.
            if before - now > RESTART_SETBACK && !self.plan.is_portal {
                return false;
            }
            figures.set_position(kept[Figure::Done], kept[Figure::Total]);
        }
        // A count that can no longer be read, as that of a sort which has spilled, holds only if it was the last.
        if !kept.has(NodeMark::Finished) {
            kept.forget_rows();
        }
        // A hash aggregate's first pass shows best how large its groups are.
        if let Some(wanted) = figures.get(Figure::MemoryWanted) {
            figures.set(Figure::MemoryWanted, wanted.max(kept[Figure::MemoryWanted]));
        }
        figures.add(Figure::Marks, 0);
        if state.is_finished {
            figures.mark(NodeMark::Finished);
        }
        kept.combine(&figures, |_, new| new);
        true
    }

    /// Adds up the nodes that one folded line stands for, which begin at `first`.
    fn fold(&self, snapshot: &MemorySnapshot, first: usize) -> NodeFigures {
        let nodes = self.executor_nodes();
        let members = (first..nodes.len()).take_while(|&index| nodes[index].line == nodes[first].line);
        let mut sum = NodeFigures::default();
        let mut shares = Vec::<(f64, Option<f64>)>::new();
        for index in members {
            let mut figures = self.nodes[index];
            let position = if figures.has(NodeMark::Finished) { Some(1.0) } else { figures.fraction() };
            if nodes[index].parent == nodes[first].parent {
                let cost = snapshot.get::<f64>(nodes[index].plan, "Plan.total_cost").unwrap_or(0.0);
                shares.push((cost.max(f64::EPSILON), position));
            } else if let Some((_, known)) = shares.last_mut() {
                figures.forget_rows();
                *known = known.or(position);
            }
            let loops = sum[Figure::Loops].max(figures[Figure::Loops]);
            sum.combine(&figures, u64::saturating_add);
            sum.set(Figure::Loops, loops);
        }
        if sum.get(Figure::Marks).is_none() {
            return NodeFigures::default();
        }
        let finished = shares.iter().filter(|(_, position)| *position == Some(1.0)).count();
        if finished < shares.len() {
            sum.unmark(NodeMark::Finished);
        }
        let all: f64 = shares.iter().map(|(cost, _)| cost).sum();
        let done: f64 = shares.iter().map(|(cost, position)| cost * position.unwrap_or(0.0)).sum();
        sum.set_position(whole(done / all * FOLDED_STEPS as f64), FOLDED_STEPS);
        sum.set(Figure::PartsDone, finished as u64);
        sum
    }

    fn update_lines(&mut self, snapshot: &MemorySnapshot, now: u64) {
        let mut next_line = 0;
        for index in 0..self.nodes.len() {
            let &ExecutorNode { line, repeats, .. } = &self.executor_nodes()[index];
            if line != next_line {
                continue;
            }
            let is_folded = self.plan.walked.tree.nodes[line].folded != 0;
            self.lines[line] = if is_folded { self.fold(snapshot, index) } else { self.nodes[index] };
            if !repeats && !self.lines[line].has(NodeMark::Finished) {
                self.paces[line].measure(&mut self.lines[line], now);
            }
            next_line += 1;
        }
    }

    /// Reads the nodes again at the monotonic time `now`. Returns false if the executor has ended or begun anew, and
    /// then keeps nothing of the reading.
    pub fn refresh(&mut self, reader: &PlanReader<impl Memory>, now: u64) -> bool {
        let addresses = self.plan.addresses;
        reader.with_snapshot(|snapshot| {
            let Some(states) = self.read_states(snapshot) else { return false };
            // Freed memory still reads as it did, so the executor must be there after the reading.
            if reader.with_snapshot(|later| ExecutorAddresses::read(later, addresses.query_desc))
                != Some(addresses)
            {
                return false;
            }
            if !states.into_iter().enumerate().all(|(index, state)| self.keep(index, state)) {
                return false;
            }
            self.finder.learn_wrapper(snapshot, &self.plan.walked.nodes[0]);
            self.update_lines(snapshot, now);
            self.early.update(&self.plan.walked.tree, &self.lines, &self.sampled);
            true
        })
    }

    /// Notes that the process has not run until the monotonic time `now`, which slows its pace.
    pub fn on_standstill(&mut self, now: u64) {
        for (pace, line) in self.paces.iter_mut().zip(&mut self.lines) {
            if line.get(Figure::Remaining).is_some() {
                pace.measure(line, now);
            }
        }
    }

    /// The id and the figures of each line that the process has begun.
    pub fn figures(&self) -> impl Iterator<Item = (i32, NodeFigures)> {
        let ids = self.plan.walked.tree.nodes.iter().map(|node| node.id).chain([OUTSIDE_NODES]);
        let all = ids.zip(&self.sampled).enumerate().map(|(line, (id, sampled))| {
            let mut figures = self.lines.get(line).copied().unwrap_or_default();
            figures.combine(sampled, |_, sampled| sampled);
            if let Some(&early) = self.early.by_line.get(line).filter(|&&early| early != 0) {
                figures.add(Figure::Cpu, early);
                figures.set(Figure::EarlyCpu, early);
            }
            if self.current == Some(line) {
                figures.mark(NodeMark::Current);
            }
            (id, figures)
        });
        all.filter(|(_, figures)| !figures.is_empty())
    }
}
