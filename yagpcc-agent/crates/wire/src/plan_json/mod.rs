//! Gives a plan's text the form of `EXPLAIN (FORMAT JSON)`.
//!
//! The text is the agent's own, or EXPLAIN's as an extension has sent it. It has been masked already, and it may
//! be cut anywhere. No line is dropped: one that is not understood is kept under the key `Details`.

mod figures;
mod object;
#[cfg(test)]
mod tests;
mod title;
mod tree;

use serde_json::Value;

use self::object::PlanObject;
pub use self::tree::explain_json;

/// A node below this depth is kept as a line of text, which bounds the recursion that writes the JSON.
const MAX_DEPTH: usize = 200;

const ARROW: &str = "->";
/// Begins a line that says what has been left out of the plan.
const NOTICE: &str = "... ";
/// Begins the plan of a statement that was found running inside another.
const NESTED: &str = "Nested:";

/// The nodes that have any number of children, all alike.
const NODES_WITH_MEMBERS: [&str; 5] = ["Append", "Merge Append", "BitmapAnd", "BitmapOr", "Sequence"];
/// The details that EXPLAIN gives as lists.
const LISTS: [&str; 5] = ["Output", "Sort Key", "Merge Key", "Group Key", "Presorted Key"];
/// The starts of the names of the details that EXPLAIN gives as numbers.
const NUMBERS: [&str; 4] = ["Workers ", "Rows Removed ", "Subplans Removed", "Heap Fetches"];

/// A node whose lines have not all been read.
struct OpenNode {
    indent: usize,
    object: PlanObject,
    /// Whether it has a child that is no subplan.
    has_outer_child: bool,
}

/// Reads the lines of one statement's plan.
#[derive(Default)]
struct PlanReader {
    /// The element of EXPLAIN's array, which gets the top node as its `Plan`.
    whole: PlanObject,
    /// The last node and its ancestors, the top node first.
    open: Vec<OpenNode>,
    has_top_node: bool,
    /// The name of the subplan whose top node comes next.
    subplan: Option<String>,
}

impl PlanReader {
    fn nested(sql: &str) -> Self {
        let mut reader = Self::default();
        reader.whole.set("Nested", true);
        reader.whole.set("Query Text", sql.trim());
        reader
    }

    fn on_line(&mut self, line: &str) {
        let text = line.trim_start_matches(' ');
        let indent = line.len() - text.len();
        let text = text.trim_end();
        if text.is_empty() {
            return;
        }
        self.close_from(indent);
        let child = text.strip_prefix(ARROW).filter(|_| (1..MAX_DEPTH).contains(&self.open.len()));
        if let Some(child) = child {
            self.open_node(indent, child.trim_start());
            return;
        }
        self.keep_unused_subplan_name();
        if text.starts_with(NOTICE) {
            self.current().add_to_list("Notices", text);
        } else if !self.has_top_node {
            self.has_top_node = true;
            self.open_node(indent, text);
        } else if ["InitPlan ", "SubPlan ", "CTE "].iter().any(|start| text.starts_with(start)) {
            self.subplan = Some(text.into());
        } else {
            add_detail(self.current(), text);
        }
    }

    /// Keeps the name of a subplan that no node has followed, as happens where the text is cut.
    fn keep_unused_subplan_name(&mut self) {
        if let Some(name) = self.subplan.take() {
            self.current().add_to_list("Details", &name);
        }
    }

    /// The innermost open node, or else the plan as a whole.
    fn current(&mut self) -> &mut PlanObject {
        self.open.last_mut().map_or(&mut self.whole, |node| &mut node.object)
    }

    /// Closes the nodes that are indented at least this far, and hands each to its parent.
    fn close_from(&mut self, indent: usize) {
        while let Some(node) = self.open.pop_if(|node| node.indent >= indent) {
            match self.open.last_mut() {
                Some(parent) => parent.object.children.push(node.object),
                None => self.whole.top_node = Some(Box::new(node.object)),
            }
        }
    }

    fn open_node(&mut self, indent: usize, line: &str) {
        let mut figures = PlanObject::default();
        let title = figures::split_off(line, &mut figures);
        let mut object = title::parse(title);
        if let Some(parent) = self.open.last_mut() {
            // A node runs in its parent's slice, unless it or its subplan's name says otherwise.
            let mut slice = PlanObject::default();
            if let Some(label) = self.subplan.take() {
                let name = figures::split_off(&label, &mut slice);
                let is_init_plan = !name.starts_with("SubPlan");
                object.set("Parent Relationship", if is_init_plan { "InitPlan" } else { "SubPlan" });
                object.set("Subplan Name", name);
            } else {
                object.set("Parent Relationship", parent.next_relationship());
            }
            if figures.get("Slice").is_none() {
                let source = if slice.get("Slice").is_some() { &slice } else { &parent.object };
                object.copy_from(source, &["Slice", "Segments"]);
            }
        }
        object.extend(figures);
        self.open.push(OpenNode { indent, object, has_outer_child: false });
    }

    /// Returns the plan, unless it had no line.
    fn finish(mut self) -> Option<PlanObject> {
        self.keep_unused_subplan_name();
        self.close_from(0);
        if self.whole.is_empty() { None } else { Some(self.whole) }
    }
}

impl OpenNode {
    /// Returns what the next child that is no subplan is to this node.
    fn next_relationship(&mut self) -> &'static str {
        let node_type = self.object.get("Node Type").and_then(Value::as_str).unwrap_or_default();
        if NODES_WITH_MEMBERS.contains(&node_type) {
            return "Member";
        }
        if node_type == "Subquery Scan" {
            return "Subquery";
        }
        let had_outer_child = std::mem::replace(&mut self.has_outer_child, true);
        if had_outer_child { "Inner" } else { "Outer" }
    }
}

/// Adds a line such as `Filter: (n = 1)` under its own name.
fn add_detail(object: &mut PlanObject, line: &str) {
    let is_free_name = |name: &str| {
        let is_words = name.starts_with(|first: char| first.is_ascii_uppercase())
            && name.bytes().all(|byte| byte.is_ascii_alphabetic() || b" -/".contains(&byte));
        is_words && object.has_room_for(name)
    };
    let Some((name, value)) = line.split_once(": ").filter(|(name, _)| is_free_name(name)) else {
        object.add_to_list("Details", line);
        return;
    };
    let value = value.trim_start();
    if LISTS.contains(&name) {
        object.set(name, split_list(value));
    } else if NUMBERS.iter().any(|start| name.starts_with(start))
        && let Some(number) = figures::number(value)
    {
        object.set(name, number);
    } else {
        object.set(name, value);
    }
}

/// Splits a list of expressions at the commas that are outside brackets and quotes.
fn split_list(list: &str) -> Vec<&str> {
    let mut items = Vec::new();
    let mut start = 0;
    let mut depth = 0_usize;
    let mut quote = None;
    for (index, character) in list.char_indices() {
        match character {
            _ if quote == Some(character) => quote = None,
            _ if quote.is_some() => {}
            '\'' | '"' => quote = Some(character),
            '(' | '[' => depth += 1,
            ')' | ']' => depth = depth.saturating_sub(1),
            ',' if depth == 0 => {
                items.push(list[start..index].trim());
                start = index + 1;
            }
            _ => {}
        }
    }
    items.push(list[start..].trim());
    items
}

/// Converts a plan's text to an array with the statement's own plan, and after it those of nested statements.
/// An empty text gives an empty string.
pub fn plan_json(text: &str) -> String {
    let mut plans = Vec::new();
    let mut reader = PlanReader::default();
    for line in text.lines() {
        match line.strip_prefix(NESTED) {
            Some(sql) => plans.extend(std::mem::replace(&mut reader, PlanReader::nested(sql)).finish()),
            None => reader.on_line(line),
        }
    }
    plans.extend(reader.finish());
    if plans.is_empty() {
        return String::new();
    }
    serde_json::to_string(&plans).expect("every key is a string")
}
