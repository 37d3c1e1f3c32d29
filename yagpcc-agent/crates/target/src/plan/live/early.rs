//! Estimates where the CPU time went that a process had used before its plan was first read, and so is not sampled.
//!
//! What was running then has cost as much before, for each row or block, as it has been sampled to cost since. The rest
//! went to the nodes that had finished, which share it by their rows and by the planner's costs.

use yagpcc_model::plan::{Figure, NodeFigures, NodeMark, PlanTree, whole};

/// The estimate stands once this much CPU time has been sampled.
const SETTLED_NANOS: f64 = 3e9;

pub struct EarlyCpu {
    nanos: f64,
    /// Each line's figures at the first reading, until the estimate stands.
    first: Vec<NodeFigures>,
    /// The estimate for each line.
    pub by_line: Vec<u64>,
}

/// What each line has cost until the first reading, in the planner's units. One that had not finished counts half.
fn weights(tree: &PlanTree, first: &[NodeFigures]) -> Vec<f64> {
    let children = tree.children();
    let weight = |(index, figures): (usize, &NodeFigures)| {
        let share = match figures {
            _ if figures.is_empty() => 0.0,
            _ if figures.has(NodeMark::Finished) => 1.0,
            _ => 0.5,
        };
        share * tree.weight(index, &children[index], figures)
    };
    first.iter().enumerate().map(weight).collect()
}

impl EarlyCpu {
    pub const fn new(nanos: u64) -> Self {
        Self { nanos: nanos as f64, first: Vec::new(), by_line: Vec::new() }
    }

    /// Finds a line that was at work at the first reading and has moved on since. Returns the ratio of what it had
    /// done then to what it has done since, and whether it has finished.
    fn ratio(&self, lines: &[NodeFigures]) -> Option<(f64, bool)> {
        [Figure::Done, Figure::RowsRead, Figure::Rows].into_iter().find_map(|figure| {
            self.first.iter().zip(lines).rev().find_map(|(first, now)| {
                let before = first[figure];
                let since = now[figure].checked_sub(before).filter(|&since| since != 0 && before != 0)?;
                let is_whole = figure == Figure::Done || !first.has(NodeMark::CountsPartial);
                is_whole.then(|| (before as f64 / since as f64, now.has(NodeMark::Finished)))
            })
        })
    }

    /// Takes in a reading of the lines, and what has been sampled in each and last of all in none.
    pub fn update(&mut self, tree: &PlanTree, lines: &[NodeFigures], sampled: &[NodeFigures]) {
        if self.nanos == 0.0 {
            return;
        }
        if self.first.is_empty() {
            self.first = lines.into();
        }
        let all_sampled: f64 = sampled.iter().map(|figures| figures[Figure::Cpu] as f64).sum();
        if all_sampled == 0.0 {
            return;
        }
        let is_finished = |line: usize| self.first[line].has(NodeMark::Finished);
        let mut weights = weights(tree, &self.first);
        let ratio = self.ratio(lines);
        let running = match ratio {
            Some((ratio, _)) => (ratio * all_sampled).min(self.nanos),
            None if (0..lines.len()).any(is_finished) => 0.0,
            None => self.nanos,
        };
        for line in (0..lines.len()).filter(|&line| ratio.is_some() && !is_finished(line)) {
            weights[line] = 0.0;
        }
        let all_weights = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let estimate = |(weight, sampled): (&f64, &NodeFigures)| {
            whole(
                running * sampled[Figure::Cpu] as f64 / all_sampled
                    + (self.nanos - running) * (weight / all_weights),
            )
        };
        // The last samples of a line that has finished may be of what came after it.
        let has_finished = ratio.is_some_and(|(_, has_finished)| has_finished);
        if !has_finished || self.by_line.is_empty() {
            self.by_line = weights.iter().zip(sampled).map(estimate).collect();
        }
        if has_finished || all_sampled >= if ratio.is_some() { SETTLED_NANOS } else { self.nanos / 2.0 } {
            self.nanos = 0.0;
            self.first = Vec::new();
        }
    }
}
