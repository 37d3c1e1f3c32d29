//! Finds the scans that read much more than the statement needs.

use std::collections::BTreeMap;

use super::{Evidence, Finding, FindingKind};
use crate::plan::{
    figures::Figure,
    words::{rows, rows_with_noun},
};

/// A scan reads much from this many rows.
const MANY_ROWS: f64 = 100_000.0;
/// It returns little if it has been counted to keep at most this share of them.
const COUNTED_SHARE: f64 = 0.01;
/// The same if there is only the estimate. It is below the 0.5% that the planner assumes when it cannot tell.
const ESTIMATED_SHARE: f64 = 0.001;
const MIN_CPU_SHARE: f64 = 0.2;
/// Fewer partitions than this are not worth pruning.
const MIN_PARTITIONS: u64 = 3;

impl Evidence<'_> {
    /// The scans that a node stands for: itself, or an Append's children if they are all of one table.
    fn scans_of(&self, index: usize) -> Vec<usize> {
        let nodes = &self.sums.tree.nodes;
        if nodes[index].kind != "Append" {
            let is_partition = nodes[index].parent.is_some_and(|parent| self.is_over_partitions(parent));
            return if is_partition { Vec::new() } else { vec![index] };
        }
        if self.is_over_partitions(index) { self.sums.inputs(index).collect() } else { Vec::new() }
    }

    fn is_over_partitions(&self, index: usize) -> bool {
        let nodes = &self.sums.tree.nodes;
        let first = self.sums.input(index).and_then(|first| nodes[first].table.as_ref());
        nodes[index].kind == "Append"
            && self.sums.inputs(index).all(|child| first.is_some() && nodes[child].table.as_ref() == first)
    }
}

fn wasteful(evidence: &Evidence, index: usize) -> Option<Finding> {
    let nodes = &evidence.sums.tree.nodes;
    let scans = evidence.scans_of(index);
    let first = &nodes[*scans.first()?];
    let (table, filter) = (first.table.as_ref()?, first.detail("Filter")?);
    let sum = |figure| scans.iter().map(|&scan| evidence.sums.nodes[scan].sum[figure] as f64).sum::<f64>();
    let read = sum(Figure::RowsRead);
    // Partitions that are not pruned, and a nested loop's inner side, have findings of their own.
    let is_inner =
        nodes[index].repeats && nodes[index].parent.is_some_and(|parent| nodes[parent].kind == "NestLoop");
    if read < MANY_ROWS
        || !first.wrapped_partition_key.is_empty()
        || is_inner
        || !evidence.takes_share(index, MIN_CPU_SHARE)
    {
        return None;
    }
    let loops = if nodes[index].repeats { sum(Figure::Loops) } else { f64::from(nodes[index].segments) };
    let estimate = nodes[index].rows * loops.max(1.0);
    let kept = match evidence.rows(index) {
        Some(kept) if kept <= COUNTED_SHARE * read => format!("has kept {}", rows(kept)),
        None if estimate <= ESTIMATED_SHARE * read => format!("is estimated to keep {}", rows(estimate)),
        _ => return None,
    };
    let remedy = match &first.index {
        Some(index) => format!("{index} does not cover the filter. Add its columns to the index."),
        None => format!("Index {table} on what the filter compares, or partition it by that."),
    };
    Some(Finding {
        kind: FindingKind::WastefulScan,
        node: Some(index),
        evidence: format!(
            "The scan of {table} has read {}, and {kept} by the filter {filter}.",
            rows_with_noun(read)
        ),
        remedy,
    })
}

pub fn find_wasteful(evidence: &Evidence) -> Vec<Finding> {
    (0..evidence.sums.nodes.len()).filter_map(|index| wasteful(evidence, index)).collect()
}

pub fn find_unpruned(evidence: &Evidence) -> Vec<Finding> {
    let nodes = &evidence.sums.tree.nodes;
    // The first such scan and the count of partitions, by the Append or the dynamic scan that has them.
    let mut by_owner = BTreeMap::<usize, (usize, u64)>::new();
    for (index, node) in nodes.iter().enumerate().filter(|(_, node)| !node.wrapped_partition_key.is_empty()) {
        let mut ancestors = std::iter::successors(node.parent, |&parent| nodes[parent].parent).take(2);
        let (owner, partitions) = if node.kind.starts_with("Dynamic") {
            (Some(index), evidence.sums.nodes[index].max[Figure::Parts])
        } else {
            (ancestors.find(|&ancestor| nodes[ancestor].kind.ends_with("Append")), node.folded.max(1) as u64)
        };
        if let Some(owner) = owner {
            by_owner.entry(owner).or_insert((index, 0)).1 += partitions;
        }
    }
    let finding = |(owner, (scan, partitions)): (usize, (usize, u64))| {
        let key = &nodes[scan].wrapped_partition_key;
        let filter = nodes[scan].detail("Filter").filter(|_| partitions >= MIN_PARTITIONS)?;
        Some(Finding {
            kind: FindingKind::PartitionsNotPruned,
            node: Some(owner),
            evidence: format!(
                "{partitions} partitions are scanned, because the filter {filter} has the partition key {key} only \
                 inside an expression."
            ),
            remedy: format!(
                "Compare {key} itself with values of its own type, as in {key} >= ... AND {key} < ..."
            ),
        })
    };
    by_owner.into_iter().filter_map(finding).collect()
}
