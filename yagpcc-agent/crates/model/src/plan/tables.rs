//! What a statement has read from each table and index.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    figures::{Figure, NodeMark},
    sums::PlanSums,
    tree::RelationName,
};

/// What has been read from one table, or from one of its indexes. History stores it as JSON, under these names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TableRead {
    /// Empty if it is not known.
    pub schema: String,
    pub table: String,
    /// Empty for the table itself.
    pub index: String,
    /// A table's rows before any filter, or an index's entries.
    pub rows: u64,
    /// A block counts each time that it is used, whether or not it was in a cache.
    pub bytes: u64,
    /// Whether the rows are worked out from a scan's position, and not counted.
    pub is_estimated: bool,
}

impl TableRead {
    pub const fn add(&mut self, other: &Self) {
        self.rows = self.rows.saturating_add(other.rows);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.is_estimated |= other.is_estimated;
    }
}

impl PlanSums<'_> {
    /// The tables and indexes that the plan has read anything from, with the most read first.
    pub fn tables(&self) -> Vec<TableRead> {
        let mut by_name = BTreeMap::<_, TableRead>::new();
        for (node, sum) in self.tree.nodes.iter().zip(&self.nodes) {
            let Some(table) = &node.table else { continue };
            let figures = &sum.sum;
            let mut add = |index: Option<&RelationName>, rows, bytes, is_estimated| {
                let read = TableRead {
                    schema: table.schema.clone(),
                    table: table.name.clone(),
                    index: index.map(|index| index.name.clone()).unwrap_or_default(),
                    rows: figures[rows],
                    bytes: figures[bytes],
                    is_estimated,
                };
                if read.rows != 0 || read.bytes != 0 {
                    by_name
                        .entry((table, read.index.clone()))
                        .and_modify(|sum| sum.add(&read))
                        .or_insert(read);
                }
            };
            let is_estimated = figures.has(NodeMark::RowsEstimated) || figures.has(NodeMark::ReadsEstimated);
            add(None, Figure::TableRows, Figure::TableBytes, is_estimated);
            if let Some(index) = &node.index {
                add(Some(index), Figure::IndexRows, Figure::IndexBytes, false);
            }
        }
        let mut reads: Vec<_> = by_name.into_values().collect();
        reads.sort_by_key(|read| std::cmp::Reverse(read.bytes));
        reads
    }
}
