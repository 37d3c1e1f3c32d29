//! A plan's nodes, progress and findings as people read them.

use yagpcc_model::plan::words;
use yagpcc_proto::ext::v1::{FindingKind, NodeWaits, PlanNode, QueryPlan, StatementProgress, TableRead};

use crate::{Cell, Mark, units};

/// A wait that is shorter is not mentioned.
const MIN_WAIT_SECONDS: f64 = 0.05;
/// A reading of this age is said to be old.
const OLD_SECONDS: f64 = 2.0;
/// Up to this many segments are each named, and of more only the first and the last.
const MAX_NAMED_SEGMENTS: usize = 8;
/// A node is costly from this share of the CPU time.
pub const COSTLY_SHARE: f64 = 0.2;

/// A share from 0 to 1. It is rounded down, so that only what is done shows 100%.
pub fn percent(fraction: Option<f64>) -> Cell {
    let Some(fraction) = fraction else { return Cell::missing() };
    Cell::figure(format!("{:.0}%", (fraction * 100.0 + 1e-9).floor()), fraction)
}

fn remaining(seconds: Option<f64>) -> Cell {
    let Some(seconds) = seconds else { return Cell::missing() };
    let rounded = if seconds < 59.0 {
        format!("{:.0} s", seconds.ceil())
    } else {
        units::seconds(seconds.max(60.0)).readable
    };
    Cell::figure(rounded, seconds)
}

/// The names of [`progress_cells`].
pub const PROGRESS_COLUMNS: [&str; 2] = ["progress", "remaining"];

/// The share of a statement that is done, and its time remaining. Both are blank until its plan has been read.
pub fn progress_cells(progress: Option<&StatementProgress>) -> [Cell; 2] {
    let Some(progress) = progress else { return [(); 2].map(|()| Cell::figure("", "")) };
    [percent(progress.fraction), remaining(progress.remaining_seconds)]
}

pub fn describe_progress(progress: &StatementProgress) -> String {
    let [done, left] = progress_cells(Some(progress));
    let figures = match (done.is_missing(), left.is_missing()) {
        (false, false) => format!("{} done, about {} remaining", done.readable, left.readable),
        (false, true) => format!("{} done, and the time remaining is unknown", done.readable),
        _ => "unknown, and so is the time remaining".into(),
    };
    if progress.stage.is_empty() { figures } else { format!("{figures}; now in {}", progress.stage) }
}

/// Says that a plan's figures are not final, if its statement has ended, or else that they are old, if they are.
pub fn describe_last_reading(plan: &QueryPlan) -> Option<String> {
    let age = plan.elapsed_seconds - plan.read_after_seconds;
    let [read_after, elapsed, ago] =
        [plan.read_after_seconds, plan.elapsed_seconds, age].map(|time| units::seconds(time).readable);
    if plan.is_last_reading {
        return Some(format!(
            "The figures are not final: they were last read after {read_after} of its {elapsed}."
        ));
    }
    (!plan.nodes.is_empty() && age >= OLD_SECONDS).then(|| {
        format!(
            "The figures were read {ago} ago. Plans are read less often when many run, or they are large."
        )
    })
}

fn named_waits(waits: Option<NodeWaits>) -> [(&'static str, f64); 5] {
    let waits = waits.unwrap_or_default();
    [
        ("the disk", waits.disk_seconds),
        ("locks", waits.lock_seconds),
        ("the interconnect", waits.interconnect_seconds),
        ("the client", waits.client_seconds),
        ("other things", waits.other_seconds),
    ]
}

fn describe_waits(waits: Option<NodeWaits>) -> impl Iterator<Item = String> {
    let long = named_waits(waits).into_iter().filter(|&(_, seconds)| seconds >= MIN_WAIT_SECONDS);
    long.map(|(name, seconds)| format!("waited {} for {name}", units::seconds(seconds).readable))
}

/// Says what of the statement's time is in no node, if any is.
pub fn describe_unplaced(plan: &QueryPlan) -> Option<String> {
    let cpu = [
        (plan.unsampled_cpu_seconds, "was not sampled"),
        (plan.outside_cpu_seconds, "was used outside the nodes"),
    ];
    let cpu = cpu.into_iter().filter(|&(seconds, _)| seconds >= MIN_WAIT_SECONDS);
    let cpu = cpu.map(|(seconds, words)| format!("{} of CPU {words}", units::seconds(seconds).readable));
    let parts: Vec<_> =
        cpu.chain(describe_waits(plan.outside_waits).map(|wait| format!("it {wait}"))).collect();
    (!parts.is_empty()).then(|| format!("In no node: {}.", parts.join("; ")))
}

fn rows(count: f64) -> Cell {
    let is_small_mean = count < 10.0 && count.fract() != 0.0;
    Cell::figure(if is_small_mean { format!("{count:.2}") } else { words::rows(count) }, count)
}

/// What the figures of a tree are of.
pub const FOOTING: &str = "Rows are those of one loop in one process, and times and sizes are sums. Waits count from the first reading.";

/// The names of [`node_cells`].
pub const NODE_COLUMNS: [&str; 7] = ["done", "cpu", "share", "wait", "rows", "estimate", "loops"];

pub fn node_cells(node: &PlanNode) -> [Cell; NODE_COLUMNS.len()] {
    let actual = node.actual_rows.map_or_else(Cell::missing, rows);
    let loops = if node.loops == 0 { Cell::missing() } else { rows(node.loops as f64) };
    [
        percent(node.progress),
        units::seconds(node.cpu_seconds())
            .marked_if(node.estimated_cpu_seconds > node.cpu_seconds() / 2.0, Mark::Sampled),
        Cell::figure(format!("{:.0}%", node.cpu_share * 100.0), node.cpu_share),
        units::seconds(named_waits(node.waits).iter().map(|(_, seconds)| seconds).sum()),
        actual
            .marked_if(node.are_rows_approximate, Mark::Sampled)
            .marked_if(node.are_counts_partial && !node.are_rows_approximate, Mark::Partial),
        // A COPY is not planned.
        if node.total_cost == 0.0 && node.estimated_rows == 0.0 {
            Cell::missing()
        } else {
            rows(node.estimated_rows)
        },
        loops.marked_if(node.are_counts_partial && node.loops > 1, Mark::Partial),
    ]
}

/// Each segment's progress and rows, while they are at work.
fn describe_segments(node: &PlanNode) -> Option<String> {
    let mut placed: Vec<_> = node.segments.iter().filter(|segment| segment.progress.is_some()).collect();
    if placed.len() < 2 || placed.iter().all(|segment| segment.progress == Some(1.0)) {
        return None;
    }
    let name = |segment: &&yagpcc_proto::ext::v1::NodeOnSegment| {
        format!("{} on {}", percent(segment.progress).readable, segment.segindex)
    };
    if placed.len() <= MAX_NAMED_SEGMENTS {
        return Some(format!("Segments: {}", placed.iter().map(name).collect::<Vec<_>>().join(", ")));
    }
    placed.sort_by(|a, b| a.progress().total_cmp(&b.progress()));
    Some(format!("Segments: from {} to {}", name(placed.first()?), name(placed.last()?)))
}

/// The lines below a node's title: what EXPLAIN has, what the node holds, and how far its segments are.
pub fn node_lines(node: &PlanNode) -> Vec<String> {
    let mut lines: Vec<_> =
        node.details.iter().map(|detail| format!("{}: {}", detail.label, detail.text)).collect();
    let state: Vec<_> = node.state.iter().cloned().chain(describe_waits(node.waits)).collect();
    lines.extend((!state.is_empty()).then(|| format!("State: {}", state.join(", "))));
    // A node that only passes rows on has the positions of the one below it.
    lines.extend(describe_segments(node).filter(|_| !node.state.is_empty()));
    lines
}

pub const fn finding_name(kind: FindingKind) -> &'static str {
    match kind {
        FindingKind::Unspecified => "Finding",
        FindingKind::WrongEstimate => "Wrong estimate",
        FindingKind::LargeBroadcast => "Large broadcast",
        FindingKind::NestedLoop => "Nested loop over many rows",
        FindingKind::Skew => "Skew",
        FindingKind::Spill => "Spill",
        FindingKind::WastefulScan => "Scan that returns little",
        FindingKind::PartitionsNotPruned => "Partitions not pruned",
        FindingKind::OptimizerFallback => "Fallback from GPORCA",
    }
}

/// The numbers, from 1, of the findings about the node at `index`.
pub fn findings_about(plan: &QueryPlan, index: usize) -> impl Iterator<Item = usize> {
    let is_about = move |node: Option<u32>| node.is_some_and(|node| node as usize == index);
    (1..).zip(&plan.findings).filter(move |(_, finding)| is_about(finding.node)).map(|(number, _)| number)
}

/// What was read, in bytes and in rows.
pub fn read_cells(read: &TableRead) -> [Cell; 2] {
    [Cell::bytes(read.bytes), rows(read.rows as f64)]
        .map(|cell| cell.marked_if(read.is_approximate, Mark::Sampled))
}

/// The names of the table, with its schema, and of the index.
pub fn table_cells(read: &TableRead) -> [Cell; 2] {
    let table =
        if read.schema.is_empty() { read.table.clone() } else { format!("{}.{}", read.schema, read.table) };
    [Cell::text(table), Cell::text(&read.index)]
}
