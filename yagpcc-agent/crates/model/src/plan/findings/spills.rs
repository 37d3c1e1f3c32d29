//! Finds the nodes that have run out of memory, and works out how much would do.

use super::{Evidence, Finding, FindingKind};
use crate::plan::{
    figures::{Figure, whole},
    words::bytes,
};

const MIB: f64 = (1 << 20) as f64;
/// The most that `statement_mem` can be while `max_statement_mem` has its default.
const MAX_STATEMENT_MIB: f64 = 1999.0;
/// What a node has wanted so far is scaled up to its whole input only once it has had this share of that.
const MIN_INPUT_SHARE: f64 = 0.02;
/// A statement whose nodes show no spill is reported from this many bytes of temporary files.
const MIN_UNPLACED_BYTES: u64 = 16 << 20;
/// Rows take about this many times as much room in memory as in a temporary file.
const MEMORY_PER_SPILLED_BYTE: f64 = 4.0;

impl Evidence<'_> {
    /// The setting that gives a node `wanted` bytes, where it has `limit` now. It is rounded up to a power of two.
    fn memory_setting(&self, wanted: f64, limit: Option<u64>) -> String {
        let granted = self.sums.tree.statement_memory as f64;
        let round_up = |bytes: f64| (bytes / MIB).max(1.0).log2().ceil().exp2();
        if granted == 0.0 {
            return format!("SET work_mem = '{:.0}MB'", round_up(wanted));
        }
        // Greenplum divides a statement's memory among its nodes.
        let needed = limit
            .filter(|&limit| limit != 0)
            .map_or(granted + wanted, |limit| wanted * granted / limit as f64);
        let megabytes = if needed / MIB <= MAX_STATEMENT_MIB {
            round_up(needed).min(MAX_STATEMENT_MIB)
        } else {
            round_up(needed)
        };
        let setting = format!("SET statement_mem = '{megabytes:.0}MB'");
        if megabytes <= MAX_STATEMENT_MIB {
            return setting;
        }
        format!("As a superuser, SET max_statement_mem = '{:.0}MB'; {setting}", megabytes + 1.0)
    }
}

fn spill(evidence: &Evidence, index: usize) -> Option<Finding> {
    let node = &evidence.sums.tree.nodes[index];
    let sum = &evidence.sums.nodes[index];
    let so_far = sum.max.get(Figure::MemoryWanted)? as f64;
    let input = evidence.sums.input(index).and_then(|input| evidence.stages.nodes[input]);
    let (wanted, bound) = match input {
        // The planner has sized a hash join's batches for all its rows already.
        Some(share) if share >= MIN_INPUT_SHARE && node.kind == "Hash" => {
            (so_far.max(sum.max[Figure::Memory] as f64 * sum.max[Figure::Parts] as f64 / share), "about")
        }
        // A hash aggregate cannot tell how many of the rows that it has spilled are of one group.
        Some(share) if share >= MIN_INPUT_SHARE && node.kind == "Agg" => (so_far / share, "at most about"),
        Some(share) if share >= MIN_INPUT_SHARE => (so_far / share, "about"),
        _ => (so_far, "at least"),
    };
    let what = match sum.sum[Figure::SpillBytes] {
        0 if sum.max[Figure::Parts] <= 1 => "has begun to spill".into(),
        0 => format!("is split into {} batches on disk", sum.max[Figure::Parts]),
        spilled => format!("has spilled {}", bytes(spilled)),
    };
    let limit = sum.max[Figure::MemoryLimit];
    Some(Finding {
        kind: FindingKind::Spill,
        node: Some(index),
        evidence: format!(
            "{} {what}. It has {} of memory in each process, and would need {bound} {}.",
            node.name(),
            bytes(limit),
            bytes(whole(wanted)),
        ),
        remedy: format!(
            "{} for this statement, if its hosts have that to spare, or give the node fewer rows or columns.",
            evidence.memory_setting(wanted, Some(limit))
        ),
    })
}

/// Reports the temporary files of a statement in which no node shows any. Those of window functions, of DISTINCT
/// aggregates and of stored rows cannot be read.
fn unplaced(evidence: &Evidence) -> Option<Finding> {
    let nodes = &evidence.sums.tree.nodes;
    // The files of a function are no fault of this plan's.
    let calls_function = nodes.iter().any(|node| node.kind == "FunctionScan") || nodes.len() == 1;
    let processes = nodes.iter().map(|node| node.segments).max().unwrap_or(0).max(1);
    let wanted = evidence.spill_bytes as f64 * MEMORY_PER_SPILLED_BYTE / f64::from(processes);
    (evidence.spill_bytes >= MIN_UNPLACED_BYTES && !calls_function).then(|| Finding {
        kind: FindingKind::Spill,
        node: None,
        evidence: format!("The statement has spilled {}.", bytes(evidence.spill_bytes)),
        remedy: format!(
            "{} would hold that much, if its hosts have it to spare.",
            evidence.memory_setting(wanted, None)
        ),
    })
}

pub fn find(evidence: &Evidence) -> Vec<Finding> {
    let placed: Vec<_> = (0..evidence.sums.nodes.len()).filter_map(|index| spill(evidence, index)).collect();
    if placed.is_empty() { unplaced(evidence).into_iter().collect() } else { placed }
}
