//! A statement's plan, and what its nodes have counted.

use std::{collections::BTreeMap, fmt::Write};

/// The most nodes that are counted over all of a statement's plans.
const MAX_COUNTED: usize = 8192;

/// One node's instrumentation, over all its loops and all the processes that run it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeCount {
    pub rows: u64,
    pub loops: u64,
}

/// What the nodes of a statement's plans have counted.
///
/// The key is the command count that the plan was dispatched with, or 0 for a backend's own, and the `plan_node_id`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeCounts(BTreeMap<(i32, i32), NodeCount>);

impl NodeCounts {
    fn combine(&mut self, other: impl Iterator<Item = ((i32, i32), NodeCount)>, rule: fn(u64, u64) -> u64) {
        for (key, more) in other {
            if self.0.len() < MAX_COUNTED || self.0.contains_key(&key) {
                let count = self.0.entry(key).or_default();
                count.rows = rule(count.rows, more.rows);
                count.loops = rule(count.loops, more.loops);
            }
        }
    }

    #[inline]
    pub fn add(&mut self, other: &Self) {
        self.combine(other.iter(), u64::saturating_add);
    }

    pub fn keep_highest(&mut self, other: &Self) {
        self.combine(other.iter(), u64::max);
    }

    pub fn iter(&self) -> impl Iterator<Item = ((i32, i32), NodeCount)> {
        self.0.iter().map(|(key, counted)| (*key, *counted))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.0.len() * size_of::<((i32, i32), NodeCount)>()
    }
}

impl FromIterator<((i32, i32), NodeCount)> for NodeCounts {
    fn from_iter<T: IntoIterator<Item = ((i32, i32), NodeCount)>>(all: T) -> Self {
        let mut counts = Self::default();
        counts.combine(all.into_iter(), u64::saturating_add);
        counts
    }
}

/// What is known of the rows that a plan's nodes have produced.
#[derive(Clone, Debug, Default)]
pub enum Analysis {
    /// The server does not instrument this plan.
    #[default]
    None,
    /// The node of each line of the plan's text, and what the backend and its workers have counted.
    Live(Vec<Option<i32>>, NodeCounts),
    /// The plan's text with the counts written into it.
    Stored(String),
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The hash of `template`, or 0 if the statement has no plan of its own.
    pub id: u64,
    /// The plan without its estimates and constants.
    pub template: String,
    /// The statement's own plan, and after that those of statements that were found running inside it.
    pub text: String,
    pub analysis: Analysis,
}

impl Plan {
    /// The plan's text with each node's counts. `segments` gives the segments' counts, and `ccnt` is the statement's.
    pub(crate) fn analyzed(&self, segments: impl FnOnce() -> NodeCounts, ccnt: i32) -> String {
        let (nodes, backend) = match &self.analysis {
            Analysis::None => return String::new(),
            Analysis::Stored(text) => return text.clone(),
            Analysis::Live(nodes, backend) => (nodes, backend),
        };
        let segments = segments();
        // A key that was given out during planning is one below the count that segments got.
        let mut plans = segments.iter().map(|((plan, _), _)| plan);
        let dispatched = plans.find(|plan| (0..=1).contains(&plan.saturating_sub(ccnt)));
        let of_this_plan = segments
            .iter()
            .filter(|((plan, _), _)| Some(*plan) == dispatched)
            .map(|((_, node), count)| ((0, node), count));
        let counts: NodeCounts = backend.iter().chain(of_this_plan).collect();
        let mut text = String::new();
        for (line, node) in self.text.lines().zip(nodes) {
            text += line;
            // Writing to a string cannot fail.
            let _ = match node.map(|node| counts.0.get(&(0, node)).copied().unwrap_or_default()) {
                None => writeln!(text),
                Some(NodeCount { loops: 0, .. }) => writeln!(text, " (no rows yet)"),
                Some(NodeCount { rows, loops }) => writeln!(text, " (so far rows={rows} loops={loops})"),
            };
        }
        text
    }

    /// Moves the live counts to the lines of `text`, which is the same plan as EXPLAIN prints it, with more lines
    /// for each node. Returns `None` if there are no live counts, or if the nodes differ, as when `text` was cut.
    pub(crate) fn counts_for(&self, text: &str) -> Option<Analysis> {
        let Analysis::Live(nodes, counts) = &self.analysis else { return None };
        let mut own_nodes =
            self.text.lines().zip(nodes).filter_map(|(line, node)| Some((first_word(line), (*node)?)));
        let mut nodes = Vec::new();
        for line in text.lines() {
            if !line.contains("(cost=") {
                nodes.push(None);
                continue;
            }
            let (word, node) = own_nodes.next()?;
            if word != first_word(line) {
                return None;
            }
            nodes.push(Some(node));
        }
        own_nodes.next().is_none().then(|| Analysis::Live(nodes, counts.clone()))
    }

    /// Roughly what it takes in memory.
    pub fn bytes(&self) -> usize {
        let analysis = match &self.analysis {
            Analysis::None => 0,
            Analysis::Live(_, counts) => counts.bytes(),
            Analysis::Stored(text) => text.len(),
        };
        self.text.len() + self.template.len() + analysis
    }
}

/// The first word of a node's title.
fn first_word(line: &str) -> Option<&str> {
    line.split_whitespace().find(|word| *word != "->")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_counts_join_only_the_plan_that_they_are_of() {
        let rows = |rows| NodeCount { rows, loops: 1 };
        let own = [((0, 1), rows(5))].into_iter().collect();
        let analysis = Analysis::Live(vec![Some(1), None, Some(2), Some(3)], own);
        let plan = Plan { text: "a\nb\nc\nd\nnested\n".into(), analysis, ..Plan::default() };
        let theirs = || [((7, 2), rows(10)), ((7, 2), rows(20)), ((8, 2), rows(400))].into_iter().collect();
        assert_eq!(
            plan.analyzed(theirs, 7),
            "a (so far rows=5 loops=1)\nb\nc (so far rows=30 loops=2)\nd (no rows yet)\n"
        );
    }
}
