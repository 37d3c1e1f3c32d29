//! A plan as it was read, and its text.

use std::fmt::Write;

use yagpcc_model::{NodeCount, NodeCounts};

/// A node's `Instrumentation`, with times in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Instruments {
    /// How many loops have finished.
    pub loops: u64,
    /// The rows that the finished loops returned.
    pub rows: u64,
    /// The time until the first row, summed over the finished loops.
    pub first_rows: u64,
    /// Whether a loop is under way, which it counts as once it has returned something.
    pub is_looping: bool,
    /// The rows that the current loop has returned.
    pub present_rows: u64,
    /// The current loop's time until its first row.
    pub present_first_row: u64,
}

impl Instruments {
    /// The rows and loops so far, with those of the current loop.
    pub fn counted(self) -> NodeCount {
        NodeCount {
            rows: self.rows.saturating_add(self.present_rows),
            loops: self.loops.saturating_add(self.is_looping.into()),
        }
    }
}

/// A node's estimates, and its actual figures if the server instruments it.
#[derive(Clone, Debug)]
pub(super) struct PlanNode {
    pub id: i32,
    pub startup_cost: f64,
    pub total_cost: f64,
    pub rows: f64,
    pub width: i32,
    pub instruments: Option<Instruments>,
}

impl PlanNode {
    /// Adds the figures of a node that runs after this one.
    pub fn add(&mut self, other: &Self) {
        self.total_cost += other.total_cost;
        self.rows += other.rows;
        if let (Some(sum), Some(other)) = (&mut self.instruments, other.instruments) {
            let NodeCount { rows, loops } = other.counted();
            sum.rows = sum.rows.saturating_add(rows);
            sum.loops = sum.loops.saturating_add(loops);
        }
    }
}

/// A node, several nodes that are folded, or the label of a subplan.
#[derive(Clone, Debug)]
pub(super) struct PlanLine {
    /// The text before the estimates, with its indentation.
    pub title: String,
    pub node: Option<PlanNode>,
}

/// A plan, as the lines that EXPLAIN would print.
#[derive(Clone, Debug, Default)]
pub struct Tree {
    pub(super) lines: Vec<PlanLine>,
    /// Whether parallel workers run a part of it.
    pub is_parallel: bool,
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

impl Tree {
    fn nodes(&self) -> impl Iterator<Item = &PlanNode> {
        self.lines.iter().filter_map(|line| line.node.as_ref())
    }

    /// The figures of the top node; `None` unless the server instruments it.
    pub fn root(&self) -> Option<Instruments> {
        self.nodes().next()?.instruments
    }

    /// The rows and loops of each instrumented node, keyed by the command count `ccnt` and the node's id.
    pub fn counts(&self, ccnt: i32) -> NodeCounts {
        self.nodes().filter_map(|node| Some(((ccnt, node.id), node.instruments?.counted()))).collect()
    }

    /// Returns the plan's text, the same text without the estimates, and the id of each line's node.
    pub fn print(&self) -> (String, String, Vec<Option<i32>>) {
        let mut text = String::new();
        let mut template = String::new();
        for PlanLine { title, node } in &self.lines {
            template.extend([title, "\n"]);
            // Writing to a string cannot fail.
            let _ = match *node {
                None => writeln!(text, "{title}"),
                Some(PlanNode { startup_cost, total_cost, rows, width, .. }) => {
                    let startup = Estimate { value: startup_cost, decimals: 2 };
                    let total = Estimate { value: total_cost, decimals: 2 };
                    let rows = Estimate { value: rows, decimals: 0 };
                    writeln!(text, "{title}  (cost={startup}..{total} rows={rows} width={width})")
                }
            };
        }
        (text, template, self.lines.iter().map(|line| Some(line.node.as_ref()?.id)).collect())
    }
}
