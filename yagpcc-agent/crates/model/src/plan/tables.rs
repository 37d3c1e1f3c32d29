//! What a statement has read from each table and index.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    figures::{Figure, NodeFigures, NodeMark, whole},
    sums::{PlanSums, SliceSum},
    tree::{PlanNode, RelationName},
};
use crate::{Metric, Metrics, SegmentWork, StatementStatus};

const POSTGRES_BLOCK_BYTES: u64 = 8 << 10;
pub(super) const GREENPLUM_BLOCK_BYTES: u64 = 32 << 10;

/// What a process has read from tables. An append-optimized one is read without buffers.
pub(super) fn bytes_read(metrics: &Metrics, block_bytes: u64) -> u64 {
    let blocks = metrics[Metric::SharedHit].saturating_add(metrics[Metric::SharedRead]);
    blocks.saturating_mul(block_bytes).max(metrics[Metric::Rchar].saturating_sub(metrics[Metric::SpillBytes]))
}

/// Moves a scan on towards its table's end by at most `surplus` bytes, which it takes from that.
fn carry_on(figures: &mut NodeFigures, surplus: &mut u64) {
    let read = figures[Figure::TableBytes];
    let more = figures[Figure::Size].saturating_sub(read).min(*surplus);
    if read != 0 && more != 0 {
        *surplus -= more;
        figures.add(Figure::TableRows, whole(figures[Figure::TableRows] as f64 * more as f64 / read as f64));
        figures.add(Figure::TableBytes, more);
        figures.mark(NodeMark::ReadsEstimated);
    }
}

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
    /// Whether the figures are worked out from a scan's position or from its process's blocks, or lack
    /// what came before the first reading.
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
    /// Each node's figures, with what its scan has read after the last reading. That is known where processes are done:
    /// it is what they have read in all, less what their nodes show.
    fn with_last_reads(
        &self,
        work: &SegmentWork,
        backend: &Metrics,
        status: StatementStatus,
    ) -> Vec<NodeFigures> {
        // The client's backend is no slice of the segments'.
        let mut surplus = BTreeMap::from([(None, bytes_read(backend, POSTGRES_BLOCK_BYTES))]);
        for stats in work.sorted().into_iter().filter(|stats| stats.executor.segment.index >= 0) {
            let metrics = stats.unpack(Metric::LAST).map(|stats| stats.metrics).unwrap_or_default();
            let sum = surplus.entry(Some(stats.slice)).or_default();
            *sum = sum.saturating_add(bytes_read(&metrics, GREENPLUM_BLOCK_BYTES));
        }
        let mut all: Vec<_> = self.nodes.iter().map(|node| node.sum).collect();
        // A COPY has no scan to go by, and reads little but its table.
        if self.tree.nodes.first().is_some_and(|node| node.kind == "Copy") {
            all[0].set(Figure::TableBytes, surplus.into_values().fold(0, u64::saturating_add));
            all[0].mark(NodeMark::ReadsEstimated);
            return all;
        }
        surplus.retain(|slice, _| match slice {
            Some(slice) => self.slices.get(slice).is_some_and(SliceSum::is_done),
            None => status == StatementStatus::Done,
        });
        let slice_of = |node: &PlanNode| (node.segments != 0).then_some(node.slice);
        for (node, figures) in self.tree.nodes.iter().zip(&all) {
            let left = surplus.entry(slice_of(node)).or_default();
            *left =
                left.saturating_sub(figures[Figure::TableBytes]).saturating_sub(figures[Figure::IndexBytes]);
        }
        for (node, figures) in self.tree.nodes.iter().zip(&mut all).filter(|(node, _)| !node.repeats) {
            carry_on(figures, surplus.entry(slice_of(node)).or_default());
        }
        all
    }

    /// The tables and indexes that the plan has read anything from, with the most read first. `backend` has the
    /// metrics of the client's backend.
    pub fn tables(&self, work: &SegmentWork, backend: &Metrics, status: StatementStatus) -> Vec<TableRead> {
        let mut by_name = BTreeMap::<_, TableRead>::new();
        for (node, figures) in self.tree.nodes.iter().zip(self.with_last_reads(work, backend, status)) {
            let Some(table) = &node.table else { continue };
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
            let is_partial = figures.has(NodeMark::CountsPartial);
            let is_estimated =
                is_partial || figures.has(NodeMark::RowsEstimated) || figures.has(NodeMark::ReadsEstimated);
            add(None, Figure::TableRows, Figure::TableBytes, is_estimated);
            if let Some(index) = &node.index {
                add(Some(index), Figure::IndexRows, Figure::IndexBytes, is_partial);
            }
        }
        let mut reads: Vec<_> = by_name.into_values().collect();
        reads.sort_by_key(|read| std::cmp::Reverse(read.bytes));
        reads
    }
}
