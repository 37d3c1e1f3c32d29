//! A statement's plan, what has been read of its nodes, and what follows from that.
//!
//! `tree` is the plan itself, and `figures` is what each process has done at each node. `sums` joins the two. The rest
//! is worked out when somebody asks: `progress`, `state`, `tables` and `findings`.

mod constants;
mod figures;
mod findings;
mod progress;
mod state;
mod sums;
mod tables;
mod tree;
pub mod words;

use std::{sync::Arc, time::Duration};

pub use constants::UnmaskedTree;
pub use figures::{Chunk, Figure, NodeFigures, NodeMark, NodeReadings, OUTSIDE_NODES, whole};
pub use findings::{Evidence, Finding, FindingKind};
pub use progress::{Progress, Stages};
pub use state::describe as describe_state;
pub use sums::{NodeSum, PlanSums};
pub use tables::TableRead;
pub use tree::{Detail, MAX_PLAN_DEPTH, NodeRole, PlanNode, PlanTree, RelationName};

use crate::{SegmentWork, Timestamp};

/// A plan's nodes, with the latest reading of them.
#[derive(Clone, Debug)]
pub struct PlanReading {
    pub tree: Arc<PlanTree>,
    /// The figures of the client's backend and of its workers. A stored reading has the segments' too.
    pub figures: NodeReadings,
    pub read_at: Timestamp,
}

impl PlanReading {
    /// The figures of all processes. `work` is the segments' for the statement whose key has `ccnt`.
    pub fn all_figures(&self, work: &SegmentWork, ccnt: i32) -> NodeReadings {
        // A key that was given out during planning is one below the count that segments got.
        let counts = work.node_chunks().map(|chunk| chunk.ccnt);
        let dispatched = counts.filter(|plan| (0..=1).contains(&plan.saturating_sub(ccnt))).min();
        let mut all = self.figures.clone();
        for chunk in work.node_chunks().filter(|chunk| Some(chunk.ccnt) == dispatched) {
            all.push(chunk);
        }
        all
    }

    pub fn sums(&self, work: &SegmentWork, ccnt: i32) -> PlanSums<'_> {
        PlanSums::new(&self.tree, &self.all_figures(work, ccnt), work)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The hash of `template`, or 0 if the statement has no plan of its own.
    pub id: u64,
    /// The plan without its estimates and its details.
    pub template: String,
    /// The statement's own plan, and after that those of statements that were found running inside it.
    pub text: String,
    /// `None` unless the agent has read the statement's own plan itself.
    pub reading: Option<PlanReading>,
    /// The plan with its nodes' counts as a server's extension has sent it, or empty.
    pub sent_analysis: String,
}

/// Whether a statement's counts can still change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CountsAre {
    SoFar,
    AsLastRead,
}

impl Plan {
    /// The plan's text with each node's rows, if the server counts them. Rows are a mean over the loops of all
    /// processes, as the estimates are.
    pub(crate) fn analyzed(&self, work: &SegmentWork, ccnt: i32, counts: CountsAre) -> String {
        let reading = self.reading.as_ref().filter(|reading| reading.tree.is_instrumented);
        let Some(reading) = reading.filter(|_| self.sent_analysis.is_empty()) else {
            return self.sent_analysis.clone();
        };
        let sums = reading.sums(work, ccnt);
        let actual = |index: usize| {
            let node = &sums.nodes[index];
            let loops = node.sum[Figure::Loops];
            let rows = (node.rows_per_loop().unwrap_or(0.0) * 100.0).round() / 100.0;
            match counts {
                CountsAre::SoFar if loops == 0 => " (no rows yet)".into(),
                CountsAre::SoFar => format!(" (so far rows={rows} loops={loops})"),
                CountsAre::AsLastRead if loops == 0 => " (no rows when last read)".into(),
                CountsAre::AsLastRead => format!(" (when last read rows={rows} loops={loops})"),
            }
        };
        self.with_counts(&reading.tree, actual).unwrap_or_else(|| reading.tree.explain(actual))
    }

    /// Adds the counts to the lines of `text`, which may be an extension's and have more details. Returns `None` if
    /// its nodes are not those of the tree, as when it was cut.
    fn with_counts(&self, tree: &PlanTree, actual: impl Fn(usize) -> String) -> Option<String> {
        let mut nodes = tree.nodes.iter().enumerate();
        let mut text = String::new();
        for line in self.text.lines().take_while(|line| !line.starts_with("Nested:")) {
            text += line;
            if line.contains("  (cost=") {
                let (index, _) =
                    nodes.next().filter(|(_, node)| first_word(&node.title) == first_word(line))?;
                text += &actual(index);
            }
            text.push('\n');
        }
        nodes.next().is_none().then_some(text)
    }

    /// How old its nodes' figures are at that time.
    pub fn reading_age(&self, now: Timestamp) -> Duration {
        self.reading.as_ref().map(|reading| now.since(reading.read_at)).unwrap_or_default()
    }

    /// The part of its text that has the plans of the statements that ran inside it.
    pub fn nested_text(&self) -> &str {
        let own = self.text.split_inclusive('\n').take_while(|line| !line.starts_with("Nested:"));
        &self.text[own.map(str::len).sum::<usize>()..]
    }

    /// Roughly what it takes in memory.
    pub fn bytes(&self) -> usize {
        let reading =
            self.reading.as_ref().map_or(0, |reading| reading.tree.bytes() + reading.figures.bytes());
        self.text.len() + self.template.len() + self.sent_analysis.len() + reading
    }
}

/// The first word of a node's title.
fn first_word(line: &str) -> Option<&str> {
    line.split_whitespace().find(|word| *word != "->")
}
