//! Gives a plan's nodes, with what has been read of them, the form of `EXPLAIN (ANALYZE, FORMAT JSON)`.

use yagpcc_model::plan::{Figure, NodeRole, PlanNode, PlanSums};
use yagpcc_proto::ext::v1 as ext;

use super::{add_detail, figures, object::PlanObject, title};

fn rounded(number: f64) -> f64 {
    (number * 1000.0).round() / 1000.0
}

/// The nanoseconds that one of a node's processes has spent in it and below it, for each node.
fn inclusive_times(sums: &PlanSums) -> Vec<f64> {
    let mut times = vec![0.0; sums.nodes.len()];
    for (index, sum) in sums.nodes.iter().enumerate().rev() {
        let processes = f64::from(sum.processes.max(1));
        let below: f64 = sums.children[index].iter().map(|&child| times[child]).sum();
        let (cpu, waits) = (sum.sum[Figure::Cpu] as f64 / processes, sum.waits() as f64 / processes);
        // A node whose children run in other processes waits while they work.
        let runs_apart = ["Motion", "Gather", "GatherMerge"].contains(&&*sums.tree.nodes[index].kind);
        times[index] = cpu + if runs_apart { waits.max(below) } else { waits + below };
    }
    times
}

/// What EXPLAIN without ANALYZE says of a node. A folded line is named as `sibling`, the node before it, is.
fn planned(node: &PlanNode, parent: Option<&PlanNode>, sibling: Option<&PlanNode>) -> PlanObject {
    let mut slice = PlanObject::default();
    let named = sibling.filter(|_| node.folded != 0).unwrap_or(node);
    let mut object = title::parse(figures::split_off(&named.title, &mut slice));
    if let Some(table) = &node.table {
        if node.folded != 0 {
            object.set("Relation Name", &*table.name);
            object.set("Alias", &*node.title);
        }
        if object.get("Schema").is_none() && table.schema == "public" {
            object.set("Schema", "public");
        }
    }
    if let Some(parent) = parent {
        let relationship = match node.role {
            NodeRole::Outer => "Outer",
            NodeRole::Inner => "Inner",
            NodeRole::Member if parent.kind == "SubqueryScan" => "Subquery",
            NodeRole::Member => "Member",
            NodeRole::InitPlan => "InitPlan",
            NodeRole::SubPlan => "SubPlan",
        };
        object.set("Parent Relationship", relationship);
    }
    if !node.label.is_empty() {
        object.set("Subplan Name", figures::split_off(&node.label, &mut slice));
    }
    if node.segments != 0 && slice.is_empty() {
        slice.set("Slice", node.slice);
        slice.set("Segments", node.segments);
    }
    object.extend(slice);
    figures::split_off(&node.estimates(), &mut object);
    for detail in &node.details {
        add_detail(&mut object, &format!("{}: {}", detail.label, detail.text));
    }
    object
}

/// Writes the nodes of a plan that `reply` describes. A figure that is not known has no key.
pub fn explain_json(sums: &PlanSums, reply: &ext::QueryPlan) -> String {
    let nodes = &sums.tree.nodes;
    let times = inclusive_times(sums);
    let mut objects = Vec::new();
    for (index, (node, shown)) in nodes.iter().zip(&reply.nodes).enumerate() {
        let is_like =
            |other: &&PlanNode| other.parent == node.parent && other.kind == node.kind && other.folded == 0;
        let sibling = nodes[..index].iter().filter(|_| node.folded != 0).rfind(is_like);
        let mut object = planned(node, node.parent.map(|parent| &nodes[parent]), sibling);
        let processes = u64::from(sums.nodes[index].processes.max(1));
        let loops = if shown.actual_rows.is_some() { shown.loops.max(1) } else { processes };
        object.set("Actual Total Time", rounded(times[index] / 1e6 * processes as f64 / loops as f64));
        if let Some(rows) = shown.actual_rows {
            figures::set_number(&mut object, "Actual Rows", &rounded(rows).to_string());
        }
        object.set("Actual Loops", loops);
        object.set("CPU Time", rounded(shown.cpu_seconds() * 1000.0));
        if let Some(progress) = shown.progress {
            object.set("Progress", rounded(progress));
        }
        if !shown.state.is_empty() {
            object.set("State", shown.state.join(", "));
        }
        objects.push(object);
    }
    let mut whole = PlanObject::default();
    for node in nodes.iter().rev() {
        let Some(mut object) = objects.pop() else { break };
        object.children.reverse();
        match node.parent {
            Some(parent) => objects[parent].children.push(object),
            None => whole.top_node = Some(Box::new(object)),
        }
    }
    whole.set("Query Text", &*reply.query_text);
    whole.set("Execution Time", rounded(reply.read_after_seconds * 1000.0));
    whole.add_to_list("Notices", "The figures are of a reading while the statement ran, and are not final.");
    serde_json::to_string(&[whole]).expect("every key is a string")
}
