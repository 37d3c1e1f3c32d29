//! Finds the estimates of rows that are wrong tenfold.

use super::{Evidence, Finding, FindingKind};
use crate::plan::{
    figures::{Figure, NodeMark},
    words::{rows, rows_with_noun},
};

const FACTOR: f64 = 10.0;
/// An estimate is of no matter unless it, or the truth, has this many rows.
const MIN_ROWS: f64 = 10_000.0;

impl Evidence<'_> {
    /// Whether a node has returned all its rows, and every one of its processes has counted them.
    fn has_all_rows(&self, index: usize) -> bool {
        let node = &self.sums.tree.nodes[index];
        let sum = &self.sums.nodes[index];
        // Any other node may stop before its input is at an end.
        let is_drained = node.parent.is_some_and(|parent| {
            let parent = &self.sums.tree.nodes[parent];
            ["Hash", "Sort", "Agg"].contains(&&*parent.kind) && !parent.title.contains("Group")
        });
        is_drained
            && sum.finished >= sum.counting.max(sum.processes).max(node.segments)
            && !sum.sum.has(NodeMark::CountsPartial)
    }

    /// By what factor the estimate of a node's rows is wrong, if by enough to matter.
    pub(super) fn estimate_error(&self, index: usize) -> Option<f64> {
        let node = &self.sums.tree.nodes[index];
        let sum = &self.sums.nodes[index];
        // The estimate of a node that writes is of the rows that it returns.
        if ["ModifyTable", "DML", "Copy"].contains(&&*node.kind) {
            return None;
        }
        let actual = sum.rows_per_loop()?;
        let estimate = node.rows.max(1.0);
        let loops = sum.sum[Figure::Loops].max(1) as f64;
        if actual >= FACTOR * estimate && actual * loops >= MIN_ROWS {
            return Some(actual / estimate);
        }
        let is_too_high = estimate >= FACTOR * actual.max(1.0) && estimate * loops >= MIN_ROWS;
        (is_too_high && self.has_all_rows(index)).then(|| estimate / actual.max(1.0))
    }

    /// The lowest node with the same rows as this one, whose estimate the nodes above it have only taken over.
    fn origin(&self, mut index: usize) -> usize {
        while ["Hash", "Sort", "Material", "Motion", "Gather", "GatherMerge"]
            .contains(&&*self.sums.tree.nodes[index].kind)
            && let Some(input) = self.sums.input(index)
        {
            index = input;
        }
        index
    }
}

fn finding(evidence: &Evidence, index: usize, factor: f64) -> Finding {
    let node = &evidence.sums.tree.nodes[index];
    let sum = &evidence.sums.nodes[index];
    let actual = sum.rows_per_loop().unwrap_or_default();
    let so_far = if evidence.stages.nodes[index] == Some(1.0) { "" } else { " so far" };
    let each = match sum.sum[Figure::Loops] {
        _ if node.repeats => " in each loop",
        0 | 1 => "",
        _ if node.segments > 1 => " on each segment",
        _ => " in each process",
    };
    let comparison = if actual > node.rows { "more" } else { "fewer" };
    let has_condition = evidence.sums.tree.nodes[evidence.sums.tree.subtree(index)]
        .iter()
        .flat_map(|node| &node.details)
        .any(|detail| detail.label.ends_with("Filter") || detail.label.ends_with("Cond"));
    let remedy = match evidence.analyze_below(index) {
        None => {
            "Declare the function's ROWS, or put its result in a temporary table and ANALYZE that.".into()
        }
        Some(analyze) if has_condition => format!(
            "{analyze}. If the estimate stays wrong, the conditions are on expressions or on columns that depend \
             on each other: index the expression, or CREATE STATISTICS."
        ),
        Some(analyze) => format!("{analyze}."),
    };
    Finding {
        kind: FindingKind::WrongEstimate,
        node: Some(evidence.origin(index)),
        evidence: format!(
            "{} was estimated at {}{each}, and has returned {}{so_far}, which is {} times {comparison}.",
            node.name(),
            rows_with_noun(node.rows),
            rows(actual),
            rows(factor),
        ),
        remedy,
    }
}

/// Only the lowest of wrong estimates that lie above each other is reported, since it causes the rest.
pub fn find(evidence: &Evidence) -> Vec<Finding> {
    let tree = evidence.sums.tree;
    let errors: Vec<_> = (0..tree.nodes.len()).map(|index| evidence.estimate_error(index)).collect();
    let is_lowest = |index: usize| tree.subtree(index).skip(1).all(|below| errors[below].is_none());
    let mut lowest: Vec<_> = (0..errors.len())
        .filter_map(|index| Some((index, errors[index]?)))
        .filter(|&(index, _)| is_lowest(index))
        .collect();
    lowest.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let mut findings: Vec<_> =
        lowest.into_iter().map(|(index, factor)| finding(evidence, index, factor)).collect();
    // The partitions of one table have one remedy.
    findings.dedup_by(|later, earlier| later.remedy == earlier.remedy);
    findings
}
