//! Adds to a plan what EXPLAIN prints beyond its nodes: schemas, conditions and keys.
//!
//! Whatever is not known is elided as `...`, and is never guessed.

mod aliases;
mod catalog;
mod constants;
mod details;
mod expressions;
mod identifiers;
mod tables;
mod types;
mod variables;

use yagpcc_model::plan::{PlanNode, PlanTree};

pub(super) use self::catalog::Catalog;
use self::{aliases::Aliases, tables::PartitionedTables, variables::Parameters};
use super::{
    reader::Executing,
    snapshot::MemorySnapshot,
    titles::NodeTitles,
    walk::{ExecutorNode, MAX_PLAN_BYTES},
};

/// What stands for anything that is not known.
const ELIDED: &str = "...";

/// All that is needed to describe one plan's nodes.
struct Describer<'a> {
    snapshot: &'a MemorySnapshot<'a>,
    plan: &'a Executing,
    titles: NodeTitles<'a>,
    catalog: Catalog<'a>,
    aliases: Aliases,
    parameters: Parameters,
    partitioned: PartitionedTables,
}

impl Describer<'_> {
    fn describe(&self, node: &ExecutorNode, line: &mut PlanNode, has_room_for_details: bool) {
        let (details, columns) = if has_room_for_details { self.details(node) } else { Default::default() };
        self.add_table(node, line, &columns);
        if line.folded == 0 {
            line.details = details;
            self.rename_target(node, line);
        }
    }
}

/// The tree of a plan with all that EXPLAIN says of it. `None` if its memory has come to be something else.
pub fn whole_tree<'a>(
    snapshot: &'a MemorySnapshot<'a>,
    plan: &'a Executing,
    top_context: u64,
) -> Option<PlanTree> {
    let titles = NodeTitles::new(snapshot, plan.addresses.estate, top_context)?;
    let nodes = &plan.walked.nodes;
    let describer = Describer {
        snapshot,
        plan,
        catalog: Catalog::new(snapshot, top_context),
        aliases: Aliases::new(snapshot, &titles.relations, nodes),
        parameters: Parameters::new(snapshot, nodes),
        partitioned: PartitionedTables::new(snapshot, &titles.relations, nodes),
        titles,
    };
    let mut tree = plan.walked.tree.clone();
    tree.statement_memory = snapshot.get(plan.addresses.planned, "PlannedStmt.query_mem").unwrap_or(0);
    let mut bytes = 0;
    let mut next_line = 0;
    // A folded line is described by the first of its nodes.
    for node in nodes {
        if node.line == next_line {
            let line = &mut tree.nodes[node.line];
            describer.describe(node, line, bytes < MAX_PLAN_BYTES);
            bytes += line.details.iter().map(|detail| detail.text.len()).sum::<usize>();
            next_line += 1;
        }
    }
    tree.is_cut |= bytes >= MAX_PLAN_BYTES;
    Some(tree)
}
