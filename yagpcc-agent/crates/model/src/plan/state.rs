//! Says in words what a node holds and which phase it is in.

use super::{
    figures::{Figure, NodeFigures, NodeMark},
    progress::Stages,
    sums::PlanSums,
    words::{bytes, rows_with_noun},
};

fn sort_phase(sums: &PlanSums, stages: &Stages, index: usize) -> &'static str {
    let has_spilled = sums.nodes[index].sum[Figure::SpillBytes] != 0;
    match sums.position(index) {
        Some(1.0) => "",
        Some(_) if sums.nodes[index].sum.get(Figure::Total).is_some() => "returning rows",
        _ if !stages.is_between_stages(index) && has_spilled => "writing sorted runs",
        _ if !stages.is_between_stages(index) => "taking in rows",
        _ if has_spilled => "merging runs",
        _ => "sorting",
    }
}

/// The parts that are done and all parts, on the segment that has the most.
fn parts(figures: &NodeFigures) -> Option<(u64, u64)> {
    Some((figures[Figure::PartsDone], figures.get(Figure::Parts).filter(|&parts| parts > 1)?))
}

/// How many of an Append's partitions are done, and how many it has.
fn members(sums: &PlanSums, stages: &Stages, index: usize) -> (u64, u64) {
    let mut done = 0;
    let mut all = 0;
    for child in sums.inputs(index) {
        let count = sums.tree.nodes[child].folded.max(1) as u64;
        all += count;
        done += match stages.nodes[child] {
            Some(1.0) => count,
            _ if count > 1 => sums.nodes[child].max[Figure::PartsDone].min(count),
            _ => 0,
        };
    }
    (done, all)
}

/// What a node holds and does, as phrases such as "batch 3 of 16". Sizes are sums over its processes.
pub fn describe(sums: &PlanSums, stages: &Stages, index: usize) -> Vec<String> {
    let node = &sums.tree.nodes[index];
    let (sum, max) = (&sums.nodes[index].sum, &sums.nodes[index].max);
    let mut phrases = Vec::new();
    if sum.is_empty() {
        return phrases;
    }
    match (&*node.kind, parts(max)) {
        _ if node.repeats || node.folded != 0 => {}
        ("Sort", runs) => {
            phrases.push(sort_phase(sums, stages, index).into());
            phrases.extend(runs.map(|(_, runs)| format!("{runs} runs")));
        }
        ("Append" | "MergeAppend", _) => {
            let (done, all) = members(sums, stages, index);
            phrases.push(format!("{done} of {all} inputs done"));
        }
        ("HashJoin", Some((done, all))) if done < all => phrases.push(format!("batch {} of {all}", done + 1)),
        ("Hash" | "Agg", Some((_, all))) => phrases.push(format!("{all} batches")),
        ("DynamicSeqScan", Some((done, all))) => phrases.push(format!("{done} of {all} partitions done")),
        _ => {}
    }
    if let Some(read) = sum.get(Figure::RowsRead).filter(|_| node.detail("Filter").is_some()) {
        let bound = if sum.has(NodeMark::CountsPartial) { "at least " } else { "" };
        phrases.push(format!("{bound}{} read", rows_with_noun(read as f64)));
    }
    for (figure, words) in [
        (Figure::Size, "in the table"),
        (Figure::Memory, "in memory"),
        (Figure::SpillBytes, "spilled"),
        (Figure::MotionBytes, "moved"),
    ] {
        let is_shown = sum[figure] != 0 && (figure != Figure::Size || !node.repeats);
        phrases.extend(is_shown.then(|| format!("{} {words}", bytes(sum[figure]))));
    }
    phrases.retain(|phrase| !phrase.is_empty());
    phrases
}
