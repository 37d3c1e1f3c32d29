//! What is wrong with a plan, each with its evidence and a remedy. docs/investigating.md lists the thresholds.

mod estimates;
mod joins;
mod scans;
mod skew;
mod spills;

use std::collections::BTreeSet;

use super::{figures::Figure, progress::Stages, sums::PlanSums};
use crate::Generator;

/// The most findings of one kind that a plan gets.
const MAX_OF_A_KIND: usize = 3;
/// The shares of less CPU time than this rest on a handful of samples.
const MIN_TELLING_CPU_NANOS: u64 = 400_000_000;
/// The most tables that a remedy names.
const MAX_NAMED_TABLES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FindingKind {
    WrongEstimate,
    LargeBroadcast,
    NestedLoop,
    Skew,
    Spill,
    WastefulScan,
    PartitionsNotPruned,
    OptimizerFallback,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub kind: FindingKind,
    /// The index of the node that it is about, or `None` if it is about the whole plan.
    pub node: Option<usize>,
    pub evidence: String,
    pub remedy: String,
}

/// What findings are made from.
pub struct Evidence<'a> {
    pub sums: &'a PlanSums<'a>,
    pub stages: &'a Stages<'a>,
    pub generator: Option<Generator>,
    /// The size of all the statement's temporary files.
    pub spill_bytes: u64,
}

impl Evidence<'_> {
    /// The rows that a node has returned in all its processes and loops, if they are counted.
    fn rows(&self, index: usize) -> Option<f64> {
        self.sums.nodes[index].sum.get(Figure::Rows).map(|rows| rows as f64)
    }

    /// Whether a node and those below it have at least that share of the CPU time, or there is too little to tell.
    fn takes_share(&self, index: usize, share: f64) -> bool {
        let below = self.sums.nodes[self.sums.tree.subtree(index)].iter();
        let all = self.sums.sampled_cpu();
        all < MIN_TELLING_CPU_NANOS
            || below.map(|node| node.sum[Figure::Cpu] as f64).sum::<f64>() >= share * all as f64
    }

    /// The statement that renews the statistics of the tables at and below a node, or `None` if it has no table.
    fn analyze_below(&self, index: usize) -> Option<String> {
        let nodes = &self.sums.tree.nodes[self.sums.tree.subtree(index)];
        let tables: BTreeSet<_> = nodes.iter().filter_map(|node| node.table.as_ref()).collect();
        let commands: Vec<_> =
            tables.iter().take(MAX_NAMED_TABLES).map(|table| format!("ANALYZE {table}")).collect();
        (!commands.is_empty()).then(|| commands.join("; "))
    }

    fn fallback(&self) -> Option<Finding> {
        // GPORCA never plans a query of the catalog alone, and nothing is lost by that.
        let is_distributed = self.sums.tree.nodes.iter().any(|node| node.kind == "Motion");
        (self.generator == Some(Generator::Fallback) && is_distributed).then(|| Finding {
            kind: FindingKind::OptimizerFallback,
            node: None,
            evidence: "GPORCA was asked for and gave up, so the Postgres planner made this plan.".into(),
            remedy: "SET optimizer_trace_fallback = on, and EXPLAIN the statement to see which feature GPORCA lacks. \
                     Rewrite that part, or SET optimizer = off for it to save the attempt."
                .into(),
        })
    }

    /// The findings, with those that can cause the others first.
    pub fn findings(&self) -> Vec<Finding> {
        let checks = [
            estimates::find,
            scans::find_unpruned,
            skew::find,
            joins::find_broadcasts,
            joins::find_nested_loops,
            spills::find,
            scans::find_wasteful,
        ];
        let of_nodes = checks.into_iter().flat_map(|check| check(self).into_iter().take(MAX_OF_A_KIND));
        of_nodes.chain(self.fallback()).collect()
    }
}
