//! Finds the joins that are done in a way that suits only few rows: by a broadcast, or by a nested loop.

use super::{Evidence, Finding, FindingKind};
use crate::plan::{
    figures::Figure,
    tree::NodeRole,
    words::{bytes, rows, rows_with_noun},
};

/// A broadcast is large once one segment has received this much.
const LARGE_BROADCAST_BYTES: u64 = 16 << 20;
const LARGE_BROADCAST_ROWS: u64 = 500_000;

/// A nested loop is over many rows if it has this many outer rows,
const MANY_OUTER_ROWS: f64 = 1e6;
/// or if each side has this many, and they make that many pairs.
const MIN_ROWS_OF_A_SIDE: f64 = 100.0;
const MANY_PAIRS: f64 = 1e6;
/// It must also have this share of the statement's CPU time, together with its inputs.
const MIN_CPU_SHARE: f64 = 0.3;

fn broadcast(evidence: &Evidence, index: usize) -> Option<Finding> {
    let node = &evidence.sums.tree.nodes[index];
    let sum = &evidence.sums.nodes[index];
    let is_large = sum.max[Figure::MotionBytes] >= LARGE_BROADCAST_BYTES
        || sum.max[Figure::Rows] >= LARGE_BROADCAST_ROWS;
    if !node.is_broadcast() || !is_large {
        return None;
    }
    let redistribute = "Distribute both tables by the columns that they are joined on, or make this one DISTRIBUTED REPLICATED.";
    let remedy = match evidence.analyze_below(index).filter(|_| evidence.estimate_error(index).is_some()) {
        Some(analyze) => format!("The planner took it for small: {analyze}. {redistribute}"),
        None => redistribute.into(),
    };
    Some(Finding {
        kind: FindingKind::LargeBroadcast,
        node: Some(index),
        evidence: format!(
            "{} has sent {} to every segment, {} in all. It was estimated at {}.",
            node.name(),
            rows_with_noun(sum.max[Figure::Rows] as f64),
            bytes(sum.sum[Figure::MotionBytes]),
            rows_with_noun(node.rows),
        ),
        remedy,
    })
}

pub fn find_broadcasts(evidence: &Evidence) -> Vec<Finding> {
    (0..evidence.sums.nodes.len()).filter_map(|index| broadcast(evidence, index)).collect()
}

impl Evidence<'_> {
    /// The rows that the outer side of a join has in all: by those counted so far, or by the estimate if that is more.
    fn outer_rows(&self, outer: usize) -> f64 {
        let node = &self.sums.tree.nodes[outer];
        let counted = self.rows(outer).unwrap_or(0.0);
        if self.stages.nodes[outer] == Some(1.0) && self.rows(outer).is_some() {
            return counted;
        }
        let share = self.stages.nodes[outer].filter(|&share| share > 0.0).unwrap_or(1.0);
        (counted / share).max(node.rows * f64::from(node.segments.max(1)))
    }

    /// The rows that the inner side of a nested loop goes through for each outer row, if they are counted.
    fn inner_rows(&self, inner: usize) -> Option<f64> {
        let node = &self.sums.tree.nodes[inner];
        let sum = &self.sums.nodes[inner];
        let read =
            sum.sum.get(Figure::RowsRead).map(|read| read as f64 / sum.sum[Figure::Loops].max(1) as f64);
        let stored = self.sums.input(inner).filter(|_| node.kind == "Material");
        let stored = stored.and_then(|input| self.sums.nodes[input].rows_per_loop());
        let per_loop = read.filter(|_| sum.sum.get(Figure::Loops).is_some()).or_else(|| sum.rows_per_loop());
        stored.or(per_loop)
    }
}

fn nested_loop(evidence: &Evidence, index: usize) -> Option<Finding> {
    let node = &evidence.sums.tree.nodes[index];
    let mut inputs = evidence.sums.inputs(index).filter(|_| node.kind == "NestLoop" && !node.repeats);
    let (outer, inner) = (inputs.next()?, inputs.next()?);
    let (outer_rows, counted) = (evidence.outer_rows(outer), evidence.inner_rows(inner));
    let inner_rows = counted.unwrap_or(evidence.sums.tree.nodes[inner].rows);
    let is_quadratic =
        outer_rows.min(inner_rows) >= MIN_ROWS_OF_A_SIDE && outer_rows * inner_rows >= MANY_PAIRS;
    let has_begun = evidence.sums.nodes[index].processes != 0;
    if !(is_quadratic || outer_rows >= MANY_OUTER_ROWS)
        || !has_begun
        || !evidence.takes_share(index, MIN_CPU_SHARE)
    {
        return None;
    }
    let is_misestimated =
        evidence.sums.tree.subtree(index).any(|below| evidence.estimate_error(below).is_some());
    let remedy = match evidence.analyze_below(index).filter(|_| is_misestimated) {
        Some(analyze) => format!("The planner expected fewer rows: {analyze}."),
        None if is_quadratic && evidence.sums.tree.nodes[inner].index.is_some() => {
            "Join on an equality, so that a hash join can do it. Check that no join condition is missing."
                .into()
        }
        None if is_quadratic => {
            "Join on an equality, so that a hash join can do it, or index the inner table's join \
                                 columns. Check that no join condition is missing."
                .into()
        }
        None => "A hash join may be quicker: try the statement with SET enable_nestloop = off.".into(),
    };
    Some(Finding {
        kind: FindingKind::NestedLoop,
        node: Some(index),
        evidence: format!(
            "{} runs {} for each of about {} outer rows, and goes through {} {} each time.",
            node.name(),
            evidence.sums.tree.nodes[inner].name(),
            rows(outer_rows),
            if counted.is_some() { "about" } else { "an estimated" },
            rows_with_noun(inner_rows),
        ),
        remedy,
    })
}

/// A subquery that is run for each outer row is a nested loop too.
fn correlated_subplan(evidence: &Evidence, index: usize) -> Option<Finding> {
    let tree = evidence.sums.tree;
    let node = &tree.nodes[index];
    let scans = tree.subtree(index).filter(|_| node.role == NodeRole::SubPlan && node.repeats);
    let scan = scans.max_by_key(|&scan| evidence.sums.nodes[scan].sum[Figure::RowsRead])?;
    let figures = &evidence.sums.nodes[scan].sum;
    let (loops, read) = (figures.get(Figure::Loops)? as f64, figures.get(Figure::RowsRead)? as f64);
    let is_quadratic = loops.min(read / loops) >= MIN_ROWS_OF_A_SIDE && read >= MANY_PAIRS;
    (is_quadratic && evidence.takes_share(index, MIN_CPU_SHARE)).then(|| Finding {
        kind: FindingKind::NestedLoop,
        node: Some(scan),
        evidence: format!(
            "{} has been run {} times, once for each outer row, and {} goes through about {} each time.",
            node.label,
            rows(loops),
            tree.nodes[scan].name(),
            rows_with_noun(read / loops),
        ),
        remedy: "Rewrite the subquery as a join, or index the columns that it compares with the outer row."
            .into(),
    })
}

pub fn find_nested_loops(evidence: &Evidence) -> Vec<Finding> {
    let find = |index| nested_loop(evidence, index).or_else(|| correlated_subplan(evidence, index));
    (0..evidence.sums.nodes.len()).filter_map(find).collect()
}
