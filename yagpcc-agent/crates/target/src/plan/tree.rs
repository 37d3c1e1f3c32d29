//! A plan as it was read, and its text.

use std::fmt::Write;

use yagpcc_model::{NodeCount, NodeCounts};

/// A node's `Instrumentation`, with times in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Instruments {
    /// These three are over the loops that have finished.
    pub loops: u64,
    pub rows: u64,
    pub first_rows: u64,
    /// A loop counts as under way once it has returned something.
    pub is_looping: bool,
    pub present_rows: u64,
    pub present_first_row: u64,
}

impl Instruments {
    pub fn counted(self) -> NodeCount {
        NodeCount {
            rows: self.rows.saturating_add(self.present_rows),
            loops: self.loops.saturating_add(self.is_looping.into()),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub id: i32,
    pub costs: [f64; 2],
    pub rows: f64,
    pub width: i32,
    pub instruments: Option<Instruments>,
}

/// A node, or the label of a subplan.
#[derive(Clone, Debug)]
pub(super) struct Line {
    /// With its indentation.
    pub title: String,
    pub node: Option<Node>,
}

#[derive(Clone, Debug, Default)]
pub struct Tree {
    pub(super) lines: Vec<Line>,
    /// Parallel workers run a part of it.
    pub is_parallel: bool,
}

/// The planner's penalties make costs of any size.
struct Figure(f64, usize);

impl std::fmt::Display for Figure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let &Self(value, decimals) = self;
        if value.abs() < 1e24 { write!(f, "{value:.decimals$}") } else { write!(f, "{value:.2e}") }
    }
}

impl Tree {
    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.lines.iter().filter_map(|line| line.node.as_ref())
    }

    /// `None` unless the server instruments it.
    pub fn root(&self) -> Option<Instruments> {
        self.nodes().next()?.instruments
    }

    /// Under the count `ccnt`.
    pub fn counts(&self, ccnt: i32) -> NodeCounts {
        self.nodes().filter_map(|node| Some(((ccnt, node.id), node.instruments?.counted()))).collect()
    }

    /// Its text, that without the estimates, and the node of each line.
    pub fn print(&self) -> (String, String, Vec<Option<i32>>) {
        let (mut text, mut template) = (String::new(), String::new());
        for Line { title, node } in &self.lines {
            template.extend([title, "\n"]);
            // Writing to a string cannot fail.
            let _ = match *node {
                None => writeln!(text, "{title}"),
                Some(Node { costs: [first, all], rows, width, .. }) => {
                    let (first, all, rows) = (Figure(first, 2), Figure(all, 2), Figure(rows, 0));
                    writeln!(text, "{title}  (cost={first}..{all} rows={rows} width={width})")
                }
            };
        }
        (text, template, self.lines.iter().map(|line| Some(line.node.as_ref()?.id)).collect())
    }
}
