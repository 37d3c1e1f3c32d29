//! What each scan has read, by its own position or by the statistics that a backend gathers for `pg_stat_user_tables`.
//!
//! Those statistics are kept for each table and index, and not for each node. They also hold whatever earlier statements
//! of the session have read, until the backend sends them off. So they count from 0 only if they are no more than the
//! statement has read in all, and otherwise from the first reading.

use foldhash::HashMap;
use yagpcc_model::plan::{Figure, NodeFigures, NodeMark, whole};

use super::scans::{ScanHistory, ScanPosition};
use crate::plan::{snapshot::MemorySnapshot, walk::ExecutorNode};

/// How much more than the statement's own blocks the statistics may have, since they count a block before it is read.
const TOLERANCE: f64 = 1.02;

/// A relation's `PgStat_TableCounts`.
#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    scans: u64,
    /// A table's rows from sequential scans, or an index's entries.
    returned: u64,
    /// A table's rows from bitmap scans, or the rows that an index has led to.
    fetched: u64,
    blocks: u64,
}

impl Counts {
    fn read(snapshot: &MemorySnapshot, relation: u64) -> Option<Self> {
        let status = snapshot.follow(relation, "RelationData.pgstat_info")?;
        let count = |field| u64::try_from(snapshot.get::<i64>(status, field)?).ok();
        Some(Self {
            scans: count("TableCounts.numscans")?,
            returned: count("TableCounts.tuples_returned")?,
            fetched: count("TableCounts.tuples_fetched")?,
            blocks: count("TableCounts.blocks_fetched")?,
        })
    }

    const fn since(self, start: Self) -> Self {
        Self {
            scans: self.scans.saturating_sub(start.scans),
            returned: self.returned.saturating_sub(start.returned),
            fetched: self.fetched.saturating_sub(start.fetched),
            blocks: self.blocks.saturating_sub(start.blocks),
        }
    }
}

/// A table or an index that the plan scans.
#[derive(Debug, Default)]
struct ScannedRelation {
    start: Counts,
    /// How many nodes scan it.
    users: u32,
    /// The first of those that has no position of its own, and so is given the counts.
    counted_by: Option<usize>,
}

/// The `RelationData`s that one node reads.
#[derive(Clone, Copy, Debug, Default)]
struct NodeRelations {
    table: Option<u64>,
    index: Option<u64>,
}

impl NodeRelations {
    fn of(snapshot: &MemorySnapshot, node: &ExecutorNode) -> Self {
        let (has_table, index) = match &*node.kind {
            "SeqScan" | "SampleScan" | "BitmapHeapScan" | "TidScan" | "TidRangeScan" => (true, None),
            "IndexScan" => (true, Some("IndexScanState.iss_RelationDesc")),
            "IndexOnlyScan" => (true, Some("IndexOnlyScanState.ioss_RelationDesc")),
            "BitmapIndexScan" => (false, Some("BitmapIndexScanState.biss_RelationDesc")),
            _ => (false, None),
        };
        Self {
            table: has_table.then(|| snapshot.follow(node.state, "ScanState.ss_currentRelation")).flatten(),
            index: index.and_then(|field| snapshot.follow(node.state, field)),
        }
    }
}

/// Whether a node is a scan that goes through its table once and alone, so that its position says what it has read.
pub fn reads_once(snapshot: &MemorySnapshot, node: &ExecutorNode) -> bool {
    &*node.kind == "SeqScan" && !node.repeats && !snapshot.flag(node.plan, "Plan.parallel_aware")
}

/// The statistics of all that one plan scans.
pub struct TableCounts {
    by_node: Vec<NodeRelations>,
    relations: HashMap<u64, ScannedRelation>,
    /// They held nothing of earlier statements at the first reading.
    are_own: bool,
    block_bytes: u64,
}

impl TableCounts {
    /// Reads the statistics, to count from what they have now.
    pub fn new(snapshot: &MemorySnapshot, nodes: &[ExecutorNode]) -> Self {
        let by_node: Vec<_> = nodes.iter().map(|node| NodeRelations::of(snapshot, node)).collect();
        let mut relations = HashMap::<_, ScannedRelation>::default();
        for (index, scanned) in by_node.iter().enumerate() {
            for address in scanned.table.into_iter().chain(scanned.index) {
                let relation = relations.entry(address).or_default();
                relation.start = Counts::read(snapshot, address).unwrap_or_default();
                relation.users += 1;
                relation.counted_by =
                    relation.counted_by.or((!reads_once(snapshot, &nodes[index])).then_some(index));
            }
        }
        let block_bytes = snapshot.layout.get("BLCKSZ").unwrap_or(0).into();
        Self { by_node, relations, are_own: false, block_bytes }
    }

    /// Counts from 0 instead, if the statistics had no more blocks than the statement has used by now.
    pub fn claim(&mut self, own_blocks: u64) {
        let blocks: f64 = self.relations.values().map(|relation| relation.start.blocks as f64).sum();
        self.are_own = blocks <= own_blocks as f64 * TOLERANCE;
        if self.are_own {
            for relation in self.relations.values_mut() {
                relation.start = Counts::default();
            }
        }
    }

    fn read(&self, snapshot: &MemorySnapshot, address: Option<u64>) -> Option<(Counts, &ScannedRelation)> {
        let relation = self.relations.get(&address?)?;
        Some((Counts::read(snapshot, address?)?.since(relation.start), relation))
    }

    /// Gives a scan that [`reads_once`] what it has read.
    pub fn fill_by_position(
        &self,
        snapshot: &MemorySnapshot,
        index: usize,
        position: ScanPosition,
        history: &mut ScanHistory,
        figures: &mut NodeFigures,
    ) {
        history.density.add(position.density);
        figures.set(Figure::TableBytes, position.done);
        let table = self.by_node[index].table;
        let counts = self.read(snapshot, table).filter(|_| self.are_own);
        let counted = counts.filter(|(counts, relation)| counts.scans == 1 && relation.users == 1);
        let counted = position.rows.or(counted.map(|(counts, _)| counts.returned));

        // Other scans of the same table have found as many rows in a block as this one.
        let all = table.and_then(|table| Counts::read(snapshot, table)).filter(|all| all.returned != 0);
        let of_all =
            all.map(|all| all.returned as f64 / all.blocks.saturating_mul(self.block_bytes).max(1) as f64);
        let has_only_such_scans = counts.is_some_and(|(_, relation)| relation.counted_by.is_none());
        let density = of_all.filter(|_| has_only_such_scans).or(history.density.get()).or(of_all);
        let Some(rows) = counted.or(density.map(|density| whole(density * position.done as f64))) else {
            return;
        };
        figures.set(Figure::RowsRead, rows);
        figures.set(Figure::TableRows, rows);
        if counted.is_none() {
            figures.mark(NodeMark::RowsEstimated);
        }
    }

    /// Gives any other scan what the statistics say. `by_position` has the rows and the bytes that the scans which
    /// read once have had of each table.
    pub fn fill_by_statistics(
        &self,
        snapshot: &MemorySnapshot,
        index: usize,
        node: &ExecutorNode,
        by_position: &HashMap<u64, (u64, u64)>,
        figures: &mut NodeFigures,
    ) {
        let scanned = self.by_node[index];
        let table = self.read(snapshot, scanned.table);
        let through = self.read(snapshot, scanned.index);
        let own = if scanned.index.is_some() { through } else { table };
        let Some((counts, relation)) = own.filter(|(counts, _)| counts.scans != 0 || counts.blocks != 0)
        else {
            return;
        };
        if !self.are_own {
            figures.mark(NodeMark::CountsPartial);
        }
        if relation.users == 1 {
            let is_fetched = matches!(&*node.kind, "IndexScan" | "BitmapHeapScan");
            figures.set(Figure::RowsRead, if is_fetched { counts.fetched } else { counts.returned });
            figures.set(Figure::Loops, if node.repeats { counts.scans } else { 1 });
        }
        if let Some((counts, _)) = through.filter(|(_, relation)| relation.counted_by == Some(index)) {
            figures.set(Figure::IndexRows, counts.returned);
            figures.set(Figure::IndexBytes, counts.blocks.saturating_mul(self.block_bytes));
            figures.add(Figure::TableRows, counts.fetched);
        }
        if let Some((counts, _)) = table.filter(|(_, relation)| relation.counted_by == Some(index)) {
            let (rows, bytes) =
                scanned.table.and_then(|table| by_position.get(&table)).copied().unwrap_or_default();
            figures
                .add(Figure::TableRows, counts.returned.saturating_sub(rows).saturating_add(counts.fetched));
            figures.set(
                Figure::TableBytes,
                counts.blocks.saturating_mul(self.block_bytes).saturating_sub(bytes),
            );
        }
    }

    /// The `RelationData` of the table that a node reads.
    pub fn table_of(&self, index: usize) -> Option<u64> {
        self.by_node[index].table
    }
}
