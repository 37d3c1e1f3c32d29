//! Checks a layout's node tags against those that the server's own code gives to new nodes.
//!
//! Tags are numbered in a row, so a fork that adds one kind of node shifts all that follow it. The functions that
//! are looked at make nodes from the middle and from the end of that row.

use super::{code, probed::Binary};
use crate::layout::{Lacking, Layout};

/// Exported functions that make a node, each with that node's tag. A server need not have them all.
const CONSTRUCTORS: [(&str, &str); 5] = [
    ("make_foreignscan", "T_ForeignScan"),
    ("make_agg", "T_Agg"),
    ("make_limit", "T_Limit"),
    ("make_motion", "T_Motion"),
    ("create_partition_selector_plan", "T_PartitionSelector"),
];

/// The names of the functions that the check needs.
pub fn constructors() -> impl Iterator<Item = &'static str> {
    CONSTRUCTORS.into_iter().map(|(function, _)| function)
}

impl Binary {
    /// The constants that a function puts at the start of structs; none if it is absent or cannot be read.
    fn tags_set_by(&self, function: &str) -> Vec<u32> {
        let Ok((file, symbol)) = self.definition(function) else { return Vec::new() };
        code::decode(&self.files[file], symbol).map(|code| code.first_fields_set()).unwrap_or_default()
    }

    /// Fails with the first tag that the code does not bear out.
    pub(crate) fn check_node_tags(&self, layout: &Layout) -> Result<(), Lacking> {
        for (function, name) in CONSTRUCTORS {
            let found = self.tags_set_by(function);
            if let (Some(expected), Some(actual)) = (layout.get(name), found.first())
                && !found.contains(&expected)
            {
                return Err(Lacking(format!(
                    "the server's {name} is {actual}, and the layout says {expected}"
                )));
            }
        }
        Ok(())
    }
}
