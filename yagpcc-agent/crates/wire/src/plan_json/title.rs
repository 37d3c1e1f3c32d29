//! Takes a node's title, such as `Parallel Index Scan Backward using a_n on a x`, apart into EXPLAIN's keys.

use super::{figures::set_number, object::PlanObject};

const AGGREGATES: [(&str, &str); 4] = [
    ("Aggregate", "Plain"),
    ("GroupAggregate", "Sorted"),
    ("HashAggregate", "Hashed"),
    ("MixedAggregate", "Mixed"),
];
const SET_OPERATIONS: [(&str, &str); 2] = [("SetOp ", "Sorted"), ("HashSetOp ", "Hashed")];
/// The start of each join's title, and its type of node.
const JOINS: [(&str, &str); 3] =
    [("Nested Loop", "Nested Loop"), ("Hash", "Hash Join"), ("Merge", "Merge Join")];
const OPERATIONS: [&str; 4] = ["Insert", "Update", "Delete", "Merge"];

/// Removes `prefix` from `text`, and says whether it was there.
fn take_prefix(text: &mut &str, prefix: &str) -> bool {
    let Some(rest) = text.strip_prefix(prefix) else { return false };
    *text = rest;
    true
}

/// Removes a name, which may be in double quotes, from the start of `text`.
fn take_name(text: &mut &str) -> String {
    if !take_prefix(text, "\"") {
        let (name, rest) = text.split_at(text.find([' ', '.']).unwrap_or(text.len()));
        *text = rest;
        return name.into();
    }
    let mut name = String::new();
    loop {
        let (part, rest) = text.split_once('"').unwrap_or((text, ""));
        name.push_str(part);
        *text = rest;
        if !take_prefix(text, "\"") {
            return name;
        }
        name.push('"');
    }
}

fn set_aggregate(node: &mut PlanObject, mut kind: &str) -> Option<()> {
    let mode = ["Partial ", "Finalize "].into_iter().find(|mode| take_prefix(&mut kind, mode));
    let (_, strategy) = AGGREGATES.iter().find(|(title, _)| *title == kind)?;
    node.set("Node Type", "Aggregate");
    node.set("Strategy", *strategy);
    node.set("Partial Mode", mode.map_or("Simple", str::trim_end));
    Some(())
}

fn set_set_operation(node: &mut PlanObject, mut kind: &str) -> Option<()> {
    let (_, strategy) = SET_OPERATIONS.iter().find(|(start, _)| take_prefix(&mut kind, start))?;
    node.set("Node Type", "SetOp");
    node.set("Strategy", *strategy);
    node.set("Command", kind);
    Some(())
}

fn set_join(node: &mut PlanObject, kind: &str) -> Option<()> {
    let mut words = if kind == "Nested Loop" { kind } else { kind.strip_suffix(" Join")? };
    let (_, node_type) = JOINS.iter().find(|(start, _)| take_prefix(&mut words, start))?;
    node.set("Node Type", *node_type);
    node.set("Join Type", if words.is_empty() { "Inner" } else { words.trim_start() });
    Some(())
}

fn set_modification(node: &mut PlanObject, kind: &str) -> Option<()> {
    let operation = OPERATIONS.into_iter().find(|operation| *operation == kind)?;
    node.set("Node Type", "ModifyTable");
    node.set("Operation", operation);
    Some(())
}

fn set_motion(node: &mut PlanObject, kind: &str) -> Option<()> {
    let (node_type, counts) = kind.rsplit_once(' ').filter(|(name, _)| name.ends_with("Motion"))?;
    let (senders, receivers) = counts.split_once(':')?;
    node.set("Node Type", node_type);
    set_number(node, "Senders", senders);
    set_number(node, "Receivers", receivers);
    Some(())
}

/// Reads the two scans that have something in parentheses after their name.
fn set_qualified_scan(node: &mut PlanObject, kind: &str) -> Option<()> {
    let (node_type, inside) = kind.strip_suffix(')')?.split_once(" (")?;
    if node_type == "Custom Scan" {
        node.set("Node Type", node_type);
        node.set("Custom Plan Provider", inside);
        return Some(());
    }
    let (slice, share) = inside.strip_prefix("share slice:id ")?.split_once(':')?;
    node.set("Node Type", node_type);
    set_number(node, "Share ID", share);
    set_number(node, "Slice ID", slice);
    Some(())
}

/// Sets the node's type, and whatever else the words before its index and relation say.
fn set_kind(node: &mut PlanObject, kind: &str) {
    let readers =
        [set_aggregate, set_set_operation, set_join, set_modification, set_motion, set_qualified_scan];
    if readers.iter().any(|read| read(node, kind).is_some()) {
        return;
    }
    let node_type = kind.strip_suffix(" Backward").unwrap_or(kind);
    node.set("Node Type", node_type);
    if node_type.ends_with("Index Only Scan") || ["Index Scan", "Dynamic Index Scan"].contains(&node_type) {
        node.set("Scan Direction", if node_type == kind { "Forward" } else { "Backward" });
    }
}

/// Reads what follows ` on `: an object, perhaps with its schema, and its alias if that is another name.
fn set_target(node: &mut PlanObject, kind: &str, text: &mut &str) {
    let mut name = take_name(text);
    let mut schema = None;
    if take_prefix(text, ".") {
        schema = Some(std::mem::replace(&mut name, take_name(text)));
    }
    if kind.ends_with("Bitmap Index Scan") {
        node.set("Index Name", name);
        return;
    }
    let alias = take_prefix(text, " ").then(|| take_name(text));
    let key = match kind {
        "CTE Scan" | "WorkTable Scan" => Some("CTE Name"),
        "Subquery Scan" | "Values Scan" => None,
        // A scan of several functions has only its alias.
        "Function Scan" | "Table Function Scan" if alias.is_none() && schema.is_none() => None,
        "Function Scan" => Some("Function Name"),
        "Table Function Scan" => Some("Table Function Name"),
        "Named Tuplestore Scan" => Some("Tuplestore Name"),
        _ => Some("Relation Name"),
    };
    if let Some(key) = key {
        node.set(key, &*name);
    }
    if let Some(schema) = schema {
        node.set("Schema", schema);
    }
    node.set("Alias", alias.unwrap_or(name));
}

pub fn parse(mut title: &str) -> PlanObject {
    let is_parallel = take_prefix(&mut title, "Parallel ");
    let is_asynchronous = take_prefix(&mut title, "Async ");
    let kind_end = [" using ", " on "].iter().filter_map(|word| title.find(word)).min();
    let (kind, mut rest) = title.split_at(kind_end.unwrap_or(title.len()));

    let mut node = PlanObject::default();
    set_kind(&mut node, kind);
    node.set("Parallel Aware", is_parallel);
    if is_asynchronous {
        node.set("Async Capable", true);
    }
    if take_prefix(&mut rest, " using ") {
        node.set("Index Name", take_name(&mut rest));
    }
    if take_prefix(&mut rest, " on ") {
        set_target(&mut node, kind, &mut rest);
    }
    if !rest.is_empty() {
        node.add_to_list("Details", rest.trim_start());
    }
    node
}
