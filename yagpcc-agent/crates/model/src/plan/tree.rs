//! A plan's nodes, and their text in EXPLAIN's shape. History stores a tree as JSON, under these fields' names.

use std::{fmt::Write, ops::Range};

use serde::{Deserialize, Serialize};

use super::figures::{Figure, NodeFigures};

const CUT_NOTICE: &str = "... (the rest of the plan is left out)";
const ARROW: &str = "->  ";
/// What the planner adds to the cost of a kind of node that a setting has turned off.
const PENALTY: f64 = 1e10;
/// About what the Postgres planner charges for handling one row. It charges a Hash node's work to the join.
const COST_PER_ROW: f64 = 0.015;

/// The deepest node that a tree has.
pub const MAX_PLAN_DEPTH: usize = 100;

/// What a node is to its parent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeRole {
    /// The parent's first or only input. The top node has this role too.
    #[default]
    Outer,
    /// A join's second input.
    Inner,
    /// One of any number of inputs, as of an Append.
    Member,
    /// It runs once, when its result is first needed.
    InitPlan,
    /// It runs whenever an expression needs it.
    SubPlan,
}

/// A line below a node's title, such as its filter.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Detail {
    pub label: String,
    pub text: String,
    /// Where the text has constants, until they have been concealed.
    #[serde(skip)]
    pub constants: Vec<Range<usize>>,
}

/// A table or an index. Its names are quoted where SQL needs that.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RelationName {
    /// Empty if it is not known.
    pub schema: String,
    pub name: String,
}

impl std::fmt::Display for RelationName {
    /// Writes it as a statement would name it, which is without the schemas that are searched by default.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if !["", "public", "pg_catalog", "pg_temp"].contains(&&*self.schema) {
            write!(f, "{}.", self.schema)?;
        }
        f.write_str(&self.name)
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// One node, or one line that stands for several children that are alike.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlanNode {
    /// Its `plan_node_id`, which its figures go by.
    pub id: i32,
    /// The index of its parent, which comes before it.
    pub parent: Option<usize>,
    #[serde(skip_serializing_if = "is_default")]
    pub role: NodeRole,
    /// The name of its struct in the server, such as `HashJoin`.
    pub kind: String,
    pub title: String,
    /// The line above the top node of a subplan, such as `SubPlan 1`.
    #[serde(skip_serializing_if = "is_default")]
    pub label: String,
    #[serde(skip_serializing_if = "is_default")]
    pub details: Vec<Detail>,
    pub startup_cost: f64,
    pub total_cost: f64,
    /// The estimate of its rows in one loop of one process.
    pub rows: f64,
    pub width: i32,
    /// The slice that it runs in. A motion's is the one that receives its rows.
    #[serde(skip_serializing_if = "is_default")]
    pub slice: i32,
    /// How many segments run that slice, or 0 if the client's backend does.
    #[serde(skip_serializing_if = "is_default")]
    pub segments: u32,
    /// It may be run again and again, as on the inner side of a nested loop.
    #[serde(skip_serializing_if = "is_default")]
    pub repeats: bool,
    /// How many children the line stands for, or 0 if it is one node.
    #[serde(skip_serializing_if = "is_default")]
    pub folded: usize,
    /// The table that it reads. For a partition, that is the partitioned table if it is known.
    #[serde(skip_serializing_if = "is_default")]
    pub table: Option<RelationName>,
    #[serde(skip_serializing_if = "is_default")]
    pub index: Option<RelationName>,
    /// The columns by which Greenplum has spread that table over the segments.
    #[serde(skip_serializing_if = "is_default")]
    pub distribution_key: String,
    /// A column of the table's partition key that the filter uses only inside expressions, which prune nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub wrapped_partition_key: String,
}

impl PlanNode {
    pub fn detail(&self, label: &str) -> Option<&str> {
        self.details.iter().find(|detail| detail.label == label).map(|detail| &*detail.text)
    }

    /// Whether it reads a whole table, or whole partitions.
    pub fn is_sequential_scan(&self) -> bool {
        self.kind.ends_with("SeqScan")
    }

    pub fn is_broadcast(&self) -> bool {
        self.kind == "Motion" && self.title.starts_with("Broadcast")
    }

    /// Its title without the slice that follows a motion's.
    pub fn name(&self) -> &str {
        self.title.split("  (slice").next().unwrap_or_default()
    }

    /// Its estimates as EXPLAIN prints them.
    pub fn estimates(&self) -> String {
        let startup = Estimate { value: self.startup_cost, decimals: 2 };
        let total = Estimate { value: self.total_cost, decimals: 2 };
        let rows = Estimate { value: self.rows, decimals: 0 };
        format!("  (cost={startup}..{total} rows={rows} width={})", self.width)
    }
}

/// A cost or a number of rows. The planner's penalties make costs of any size, so a huge one is
/// printed with an exponent.
struct Estimate {
    value: f64,
    decimals: usize,
}

impl std::fmt::Display for Estimate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let &Self { value, decimals } = self;
        if value.abs() < 1e24 { write!(f, "{value:.decimals$}") } else { write!(f, "{value:.2e}") }
    }
}

/// A plan's nodes, in EXPLAIN's order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlanTree {
    pub nodes: Vec<PlanNode>,
    /// Nodes have been left out, for the plan's depth or size.
    pub is_cut: bool,
    /// The server counts every node's rows, as under EXPLAIN ANALYZE.
    pub is_instrumented: bool,
    /// The bytes that Greenplum has given the statement on each segment, or 0.
    pub statement_memory: u64,
}

impl PlanTree {
    /// Whether every node comes after its parent, and none is too deep. A stored tree may have been edited.
    pub fn is_well_formed(&self) -> bool {
        let mut depths = Vec::new();
        for node in &self.nodes {
            let depth = match node.parent {
                None if depths.is_empty() => 0,
                Some(parent) if parent < depths.len() => depths[parent] + 1,
                _ => return false,
            };
            depths.push(depth);
        }
        depths.iter().all(|&depth| depth <= MAX_PLAN_DEPTH)
    }

    /// The indexes of each node's children, subplans included.
    pub fn children(&self) -> Vec<Vec<usize>> {
        let mut children = vec![Vec::new(); self.nodes.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            if let Some(parent) = node.parent {
                children[parent].push(index);
            }
        }
        children
    }

    /// A node's cost without that of its `children`.
    pub fn own_cost(&self, index: usize, children: &[usize]) -> f64 {
        let cost = |index: usize| self.nodes[index].total_cost % PENALTY;
        cost(index) - children.iter().map(|&child| cost(child)).sum::<f64>()
    }

    /// How much work a node has done in one process that has these figures, in the planner's units.
    pub fn weight(&self, index: usize, children: &[usize], figures: &NodeFigures) -> f64 {
        let rows = figures.get(Figure::RowsRead).or(figures.get(Figure::Rows));
        let rows = rows.map_or(self.nodes[index].rows, |rows| rows as f64);
        self.own_cost(index, children).max(COST_PER_ROW * rows.max(1.0))
    }

    /// The indexes of a node and of all those below it.
    pub fn subtree(&self, index: usize) -> Range<usize> {
        let later = self.nodes[index + 1..].iter();
        index..index + 1 + later.take_while(|node| node.parent.is_some_and(|parent| parent >= index)).count()
    }

    /// Prints the plan. `rest` gives what follows a node's title, in which a line break begins a line below it.
    pub fn print(&self, mut rest: impl FnMut(usize, &PlanNode) -> String) -> String {
        let mut text = String::new();
        // The column at which the lines below each node begin.
        let mut columns: Vec<usize> = Vec::new();
        for (index, node) in self.nodes.iter().enumerate() {
            let mut column = node.parent.map_or(0, |parent| columns[parent]);
            if !node.label.is_empty() {
                // Writing to a string cannot fail.
                let _ = writeln!(text, "{:column$}{}", "", node.label);
                column += 2;
            }
            let arrow = if node.parent.is_none() || node.folded != 0 { "" } else { ARROW };
            let below = column + arrow.len() + 2;
            let rest = rest(index, node).replace('\n', &format!("\n{:below$}", ""));
            let _ = writeln!(text, "{:column$}{arrow}{}{rest}", "", node.title);
            columns.push(below);
        }
        if self.is_cut {
            text.extend([CUT_NOTICE, "\n"]);
        }
        text
    }

    /// The plan as EXPLAIN prints it, with what `actual` gives after each node's estimates.
    pub fn explain(&self, mut actual: impl FnMut(usize) -> String) -> String {
        self.print(|index, node| {
            let details = node.details.iter().map(|detail| format!("\n{}: {}", detail.label, detail.text));
            [node.estimates(), actual(index)].into_iter().chain(details).collect()
        })
    }

    /// Roughly what it takes in memory.
    pub fn bytes(&self) -> usize {
        let details = self.nodes.iter().flat_map(|node| &node.details);
        self.nodes.iter().map(|node| size_of::<PlanNode>() + 2 * node.title.len()).sum::<usize>()
            + details.map(|detail| size_of::<Detail>() + detail.text.len()).sum::<usize>()
    }
}
