//! What one reading finds in one node.

use yagpcc_model::plan::NodeFigures;

#[derive(Clone, Copy, Debug, Default)]
pub struct NodeState {
    pub figures: NodeFigures,
    pub has_begun: bool,
    pub is_finished: bool,
    /// How many rows it has taken from its outer input.
    pub input_rows: Option<u64>,
    /// Whether it has had all that its inputs have.
    pub has_all_input: bool,
    /// The memory that each group takes in a hash aggregate that is spilling.
    pub group_bytes: Option<u64>,
}

impl NodeState {
    pub fn begun() -> Self {
        Self { has_begun: true, ..Self::default() }
    }
}
