//! Folds the many like children of one node, such as the scans of a table's partitions, into a few lines.

use yagpcc_model::plan::PlanNode;

/// A node's children are folded if it has more than this many.
pub const MAX_UNFOLDED_CHILDREN: usize = 32;
/// How many children with the same outline are shown before the others are folded.
const SHOWN_ALIKE: usize = 3;
/// The most outlines that are told apart. Children with further ones are all shown.
const MAX_OUTLINES: usize = 64;

/// The kind of each node in a subtree, with its depth there. Partitions that are read in the same way have the same.
pub type Outline<'a> = Vec<(usize, &'a str)>;

/// The children that one line stands for.
pub struct Folded {
    /// Their `PlanState`s.
    pub members: Vec<u64>,
    /// Their estimates, added up, under the first one's id.
    pub sum: PlanNode,
}

/// The children of one node that have the same outline.
struct AlikeChildren<'a> {
    outline: Outline<'a>,
    shown: usize,
    folded: Option<Folded>,
}

/// Sorts one node's children into those that are shown and those that are folded.
#[derive(Default)]
pub struct Folder<'a>(Vec<AlikeChildren<'a>>);

impl<'a> Folder<'a> {
    /// Folds the next child if enough like it have been shown, and returns whether it has.
    pub fn fold(&mut self, state: u64, outline: Outline<'a>, node: PlanNode) -> bool {
        let Some(alike) = self.0.iter_mut().find(|alike| alike.outline == outline) else {
            if self.0.len() < MAX_OUTLINES {
                self.0.push(AlikeChildren { outline, shown: 1, folded: None });
            }
            return false;
        };
        if alike.shown < SHOWN_ALIKE {
            alike.shown += 1;
            return false;
        }
        match &mut alike.folded {
            None => alike.folded = Some(Folded { members: vec![state], sum: node }),
            Some(folded) => {
                folded.members.push(state);
                folded.sum.total_cost += node.total_cost;
                folded.sum.rows += node.rows;
            }
        }
        true
    }

    /// What has been folded, for each outline.
    pub fn finish(self) -> impl Iterator<Item = Folded> {
        self.0.into_iter().filter_map(|alike| alike.folded)
    }
}
