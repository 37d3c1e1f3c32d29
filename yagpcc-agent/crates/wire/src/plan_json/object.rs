//! A JSON object whose keys stay in the order in which they were set.

use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::Value;

/// The most details that get a key of their own in one object. It bounds the time to look one up.
const MAX_FIELDS: usize = 100;

/// The keys that hold the plan's structure, and that no detail may take.
const RESERVED: [&str; 4] = ["Plan", "Plans", "Notices", "Details"];

/// A plan's node, or a plan as a whole.
#[derive(Default)]
pub struct PlanObject {
    fields: Vec<(String, Value)>,
    /// The `Plan` of a plan as a whole.
    pub top_node: Option<Box<Self>>,
    /// The `Plans` of a node.
    pub children: Vec<Self>,
}

impl PlanObject {
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.fields.iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    fn slot(&mut self, name: &str) -> &mut Value {
        let index = self.fields.iter().position(|(key, _)| key == name).unwrap_or_else(|| {
            self.fields.push((name.into(), Value::Null));
            self.fields.len() - 1
        });
        &mut self.fields[index].1
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        *self.slot(name) = value.into();
    }

    pub fn add_to_list(&mut self, name: &str, line: &str) {
        match self.slot(name) {
            Value::Array(lines) => lines.push(line.into()),
            slot => *slot = vec![line].into(),
        }
    }

    /// Whether a detail can have this key without replacing anything.
    pub fn has_room_for(&self, name: &str) -> bool {
        self.fields.len() < MAX_FIELDS && !RESERVED.contains(&name) && self.get(name).is_none()
    }

    /// Copies those of these fields that `other` has.
    pub fn copy_from(&mut self, other: &Self, names: &[&str]) {
        for name in names {
            if let Some(value) = other.get(name) {
                self.set(name, value.clone());
            }
        }
    }

    pub fn extend(&mut self, other: Self) {
        for (name, value) in other.fields {
            self.set(&name, value);
        }
    }

    pub const fn is_empty(&self) -> bool {
        self.fields.is_empty() && self.top_node.is_none()
    }
}

impl Serialize for PlanObject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        if let Some(node) = &self.top_node {
            map.serialize_entry("Plan", node)?;
        }
        for (name, value) in &self.fields {
            map.serialize_entry(name, value)?;
        }
        if !self.children.is_empty() {
            map.serialize_entry("Plans", &self.children)?;
        }
        map.end()
    }
}
