//! A statement's plan, with what its nodes have done and what is wrong with it, as a `QueryPlan`.

use prost::Message;
use yagpcc_model::{
    LockWait, Metric, QueryDetails,
    plan::{
        Evidence, Figure, Finding, FindingKind, NodeFigures, NodeMark, NodeSum, PlanSums, Progress, Stages,
        TableRead, describe_state,
    },
};
use yagpcc_proto::ext::v1 as ext;

use crate::{
    limits::MAX_REPLY_BYTES,
    plan_json::explain_json,
    values::{key, status, time},
};

/// The most entries for segments that all nodes have together.
const MAX_SEGMENT_ENTRIES: usize = 40_000;
const MAX_QUERY_TEXT_BYTES: usize = 64 << 10;

fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}

/// Describes the progress of a statement, which may be waiting for a `lock` that nobody can tell the end of.
pub fn statement_progress(progress: Progress, lock: Option<&LockWait>) -> ext::StatementProgress {
    let Progress { fraction, remaining_seconds, stage } = progress;
    let stage = match lock {
        None => stage,
        Some(_) if stage.is_empty() => "waiting for a lock".into(),
        Some(_) => format!("{stage}, waiting for a lock"),
    };
    ext::StatementProgress {
        fraction,
        remaining_seconds: remaining_seconds.filter(|_| lock.is_none()),
        stage,
    }
}

pub fn table_read(read: TableRead) -> ext::TableRead {
    let TableRead { schema, table, index, rows, bytes, is_estimated } = read;
    ext::TableRead { schema, table, index, rows, bytes, is_approximate: is_estimated }
}

fn waits(figures: &NodeFigures) -> Option<ext::NodeWaits> {
    let waits = ext::NodeWaits {
        disk_seconds: seconds(figures[Figure::DiskWait]),
        lock_seconds: seconds(figures[Figure::LockWait]),
        interconnect_seconds: seconds(figures[Figure::InterconnectWait]),
        client_seconds: seconds(figures[Figure::ClientWait]),
        other_seconds: seconds(figures[Figure::OtherWait]),
    };
    (waits != ext::NodeWaits::default()).then_some(waits)
}

fn finding(finding: Finding) -> ext::Finding {
    let kind = match finding.kind {
        FindingKind::WrongEstimate => ext::FindingKind::WrongEstimate,
        FindingKind::LargeBroadcast => ext::FindingKind::LargeBroadcast,
        FindingKind::NestedLoop => ext::FindingKind::NestedLoop,
        FindingKind::Skew => ext::FindingKind::Skew,
        FindingKind::Spill => ext::FindingKind::Spill,
        FindingKind::WastefulScan => ext::FindingKind::WastefulScan,
        FindingKind::PartitionsNotPruned => ext::FindingKind::PartitionsNotPruned,
        FindingKind::OptimizerFallback => ext::FindingKind::OptimizerFallback,
    };
    ext::Finding {
        kind: kind.into(),
        node: finding.node.and_then(|index| index.try_into().ok()),
        evidence: finding.evidence,
        remedy: finding.remedy,
    }
}

/// A node's part on each segment, or on the `limit` that are least advanced. `source` has the positions that it goes by.
fn segments(node: &NodeSum, source: Option<&NodeSum>, limit: usize) -> Vec<ext::NodeOnSegment> {
    let position_on = |segment| {
        let parts = &source?.segments;
        parts[parts.binary_search_by_key(&segment, |part| part.segment).ok()?].position()
    };
    let parts = node.segments.iter().filter(|part| part.segment >= 0).map(|part| ext::NodeOnSegment {
        segindex: part.segment,
        progress: part.position().or_else(|| position_on(part.segment)),
        total_rows: part.rows,
        cpu_seconds: seconds(part.cpu),
    });
    let mut parts: Vec<_> = parts.collect();
    if parts.len() > limit {
        parts.sort_by(|a, b| a.progress().total_cmp(&b.progress()));
        parts.truncate(limit);
        parts.sort_by_key(|part| part.segindex);
    }
    parts
}

fn nodes(sums: &PlanSums, stages: &Stages, is_running: bool) -> Vec<ext::PlanNode> {
    let sampled = sums.sampled_cpu().max(1) as f64;
    let mut nodes = Vec::<ext::PlanNode>::new();
    for (index, (node, sum)) in sums.tree.nodes.iter().zip(&sums.nodes).enumerate() {
        let figures = &sum.sum;
        let details = node
            .details
            .iter()
            .map(|detail| ext::PlanDetail { label: detail.label.clone(), text: detail.text.clone() });
        let source = stages.source_in_slice(index).map(|source| &sums.nodes[source]);
        nodes.push(ext::PlanNode {
            title: node.title.clone(),
            depth: node.parent.map_or(0, |parent| nodes[parent].depth + 1),
            label: node.label.clone(),
            details: details.collect(),
            progress: stages.nodes[index],
            cpu_seconds: Some(seconds(figures[Figure::Cpu])),
            cpu_share: figures[Figure::Cpu] as f64 / sampled,
            waits: waits(figures),
            estimated_rows: node.rows,
            actual_rows: sum.rows_per_loop(),
            total_rows: figures.get(Figure::Rows),
            loops: figures[Figure::Loops],
            are_rows_approximate: figures.has(NodeMark::RowsEstimated) && node.detail("Filter").is_none(),
            are_counts_partial: figures.has(NodeMark::CountsPartial),
            state: describe_state(sums, stages, index),
            memory_bytes: figures.get(Figure::Memory),
            spill_bytes: figures.get(Figure::SpillBytes),
            motion_bytes: figures.get(Figure::MotionBytes),
            parts: sum.max.get(Figure::Parts),
            is_current: sum.is_current && is_running,
            segments: segments(sum, source, MAX_SEGMENT_ENTRIES / sums.nodes.len()),
            slice_id: node.slice,
            startup_cost: node.startup_cost,
            total_cost: node.total_cost,
            width: node.width,
            estimated_cpu_seconds: seconds(figures[Figure::EarlyCpu]),
        });
    }
    nodes
}

/// Describes a statement's plan, as far as it has one. The caller says why if it has no nodes.
pub fn query_plan(query: &QueryDetails, lock: Option<&LockWait>, with_explain_json: bool) -> ext::QueryPlan {
    let text = &query.sql.text;
    let mut reply = ext::QueryPlan {
        query_key: Some(key(query.key)),
        query_status: status(query.status).into(),
        query_text: text[..text.floor_char_boundary(MAX_QUERY_TEXT_BYTES)].into(),
        ..ext::QueryPlan::default()
    };
    let Some(plan) = query.execution().and_then(|execution| execution.plan.as_ref()) else { return reply };
    reply.elapsed_seconds = seconds(query.total[Metric::Elapsed]);
    let Some((reading, sums)) = plan.reading.as_ref().zip(query.plan_sums()) else {
        reply.other_plans_text.clone_from(&plan.text);
        return reply;
    };
    let is_running = !query.status.is_final();
    let stages = Stages::new(&sums, query.generator);
    let spill_bytes = query.total[Metric::SpillBytes];
    let evidence = Evidence { sums: &sums, stages: &stages, generator: query.generator, spill_bytes };
    reply = ext::QueryPlan {
        nodes: nodes(&sums, &stages, is_running),
        findings: evidence.findings().into_iter().map(finding).collect(),
        tables: query.table_reads(&sums).into_iter().map(table_read).collect(),
        progress: is_running.then(|| {
            statement_progress(stages.of_statement(&query.total, plan.reading_age(query.observed)), lock)
        }),
        other_plans_text: plan.nested_text().into(),
        read_time: Some(time(reading.read_at)),
        is_last_reading: !is_running,
        read_after_seconds: reading.read_at.since(query.submitted).as_secs_f64().min(reply.elapsed_seconds),
        outside_cpu_seconds: seconds(sums.outside.sum[Figure::Cpu]),
        unsampled_cpu_seconds: seconds(query.total[Metric::Cpu].saturating_sub(sums.sampled_cpu())),
        outside_waits: waits(&sums.outside.sum),
        is_cut: sums.tree.is_cut,
        ..reply
    };
    if with_explain_json {
        reply.explain_json = explain_json(&sums, &reply);
        if reply.encoded_len() > MAX_REPLY_BYTES {
            for node in &mut reply.nodes {
                node.segments.clear();
            }
        }
    }
    reply
}
