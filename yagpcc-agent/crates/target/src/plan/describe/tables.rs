//! What is known of the table that a scan reads: its name, its distribution key and its partition key.

use foldhash::HashMap;
use yagpcc_model::plan::{PlanNode, RelationName};

use super::{Describer, identifiers::identifier};
use crate::plan::{relations::Relations, snapshot::MemorySnapshot, walk::ExecutorNode};

/// The most columns of a key, and the most levels of partitions, that are read.
const MAX_KEY_COLUMNS: i16 = 32;
const MAX_LEVELS: usize = 8;
/// How much is read of a partition's constraint, and how many of its constraints.
const MAX_CONSTRAINT_BYTES: usize = 4096;
const MAX_CONSTRAINTS: u16 = 16;
/// How many levels of AND and OR are searched for comparisons.
const MAX_CONDITION_DEPTH: usize = 6;

/// The partitioned tables in a plan's range table.
#[derive(Default)]
pub struct PartitionedTables {
    /// The `RangeTblEntry` of each partition's parent, by the partition's OID.
    parents: HashMap<u32, u64>,
    /// The entries of the tables that are read with their children, however those came to be children.
    inherited: Vec<u64>,
}

impl PartitionedTables {
    pub fn new(snapshot: &MemorySnapshot, relations: &Relations, nodes: &[ExecutorNode]) -> Self {
        let mut tables = Self::default();
        if !nodes.iter().any(|node| node.kind.ends_with("Append")) && relations.entry(2).is_none() {
            return tables;
        }
        for (_, entry) in relations.entries() {
            if !snapshot.holds(entry, "RangeTblEntry.rtekind", "RTE_RELATION") {
                continue;
            }
            if snapshot.flag(entry, "RangeTblEntry.inh") {
                tables.inherited.push(entry);
            }
            let partitions = || {
                snapshot.get::<u8>(entry, "RangeTblEntry.relkind").filter(|&kind| kind == b'p')?;
                let all = snapshot
                    .follow(relations.cached(entry, "RangeTblEntry.relid")?, "RelationData.rd_partdesc")?;
                snapshot.counted::<u32>(all, "PartitionDescData.oids", "PartitionDescData.nparts")
            };
            tables.parents.extend(partitions().into_iter().flatten().map(|oid| (oid, entry)));
        }
        tables
    }
}

impl Describer<'_> {
    /// The `RangeTblEntry` that a scan reads.
    fn entry_of(&self, node: &ExecutorNode) -> Option<u64> {
        self.titles
            .relations
            .entry(self.snapshot.get(node.plan, "Scan.scanrelid").filter(|_| node.kind.ends_with("Scan"))?)
    }

    /// The `RelationData` of an entry's table.
    pub(super) fn relation_of(&self, entry: u64) -> Option<u64> {
        let is_table = self.snapshot.holds(entry, "RangeTblEntry.rtekind", "RTE_RELATION");
        is_table.then(|| self.titles.relations.cached(entry, "RangeTblEntry.relid"))?
    }

    /// An entry, and after it those of the partitioned tables that its table is a part of.
    fn lineage(&self, entry: u64) -> impl Iterator<Item = u64> {
        let parent = |&entry: &u64| {
            self.partitioned.parents.get(&self.snapshot.get(entry, "RangeTblEntry.relid")?).copied()
        };
        std::iter::successors(Some(entry), parent).take(MAX_LEVELS)
    }

    fn column_names(&self, entry: u64, numbers: Option<Vec<i16>>) -> impl Iterator<Item = String> {
        numbers
            .into_iter()
            .flatten()
            .filter(|&number| number > 0)
            .filter_map(move |number| self.column_name(entry, number))
    }

    /// The numbers in the array that a field leads to, of which another field has the count in 16 bits.
    fn key_columns(&self, key: u64, array: &str, count: &str) -> Option<Vec<i16>> {
        let count = self.snapshot.get::<i16>(key, count)?.min(MAX_KEY_COLUMNS);
        self.snapshot.values(self.snapshot.follow(key, array)?, count.into())
    }

    /// The key of a table that is partitioned as in PostgreSQL 10 and later.
    fn declared_key(&self, entry: u64) -> Option<Vec<i16>> {
        let key = self.snapshot.follow(self.relation_of(entry)?, "RelationData.rd_partkey")?;
        self.key_columns(key, "PartitionKeyData.partattrs", "PartitionKeyData.partnatts")
    }

    /// The key of a partitioned table that GPORCA scans on Greenplum 6.
    fn planned_key(&self, entry: u64) -> Option<Vec<i16>> {
        let snapshot = self.snapshot;
        let oid: u32 = snapshot.get(entry, "RangeTblEntry.relid")?;
        let all = snapshot.list(self.plan.addresses.planned, "PlannedStmt.queryPartsMetadata")?;
        let partitioning =
            all.into_iter()
                .filter_map(|table| snapshot.follow(table, "PartitionNode.part"))
                .find(|&partitioning| snapshot.get(partitioning, "Partition.parrelid") == Some(oid))?;
        self.key_columns(partitioning, "Partition.paratts", "Partition.parnatts")
    }

    /// The same where GPORCA has chosen the partitions itself, from the constraints of one that the backend has had open.
    fn selected_key(&self, entry: u64) -> Option<Vec<String>> {
        let snapshot = self.snapshot;
        let oid: u32 = snapshot.get(entry, "RangeTblEntry.relid")?;
        let is_its_selector = |node: &&ExecutorNode| {
            &*node.kind == "PartitionSelector"
                && snapshot.get(node.plan, "PartitionSelector.relid") == Some(oid)
        };
        let selector = self.plan.walked.nodes.iter().find(is_its_selector)?;
        let partitions = snapshot.integers(selector.plan, "PartitionSelector.staticPartOids")?;
        let open = partitions
            .into_iter()
            .filter_map(|oid| self.titles.relations.cache.with_oid(oid.cast_unsigned()));
        open.take(MAX_LEVELS).find_map(|partition| {
            let name =
                |number: i16| self.stored_column_name(partition, number.checked_sub(1)?.try_into().ok()?);
            self.constrained_columns(partition)?.into_iter().map(name).collect()
        })
    }

    /// The columns in a table's CHECK constraints, by which the planner leaves out a child that is no declared partition.
    fn constrained_columns(&self, relation: u64) -> Option<Vec<i16>> {
        let snapshot = self.snapshot;
        let columns = snapshot.follow(relation, "RelationData.rd_att")?;
        let constraints = snapshot.follow(columns, "TupleDesc.constr")?;
        let (first, size) =
            (snapshot.follow(constraints, "TupleConstr.check")?, snapshot.layout.get("sizeof(ConstrCheck)")?);
        let mut numbers = Vec::new();
        for place in 0..snapshot.get::<u16>(constraints, "TupleConstr.num_check")?.min(MAX_CONSTRAINTS) {
            let check = first.checked_add(u64::from(place) * u64::from(size))?;
            let (tree, _) =
                snapshot.string(snapshot.follow(check, "ConstrCheck.ccbin")?, MAX_CONSTRAINT_BYTES)?;
            let tree = String::from_utf8_lossy(&tree);
            numbers.extend(
                tree.split(":varattno ")
                    .skip(1)
                    .filter_map(|rest| rest.split(' ').next()?.parse::<i16>().ok()),
            );
        }
        Some(numbers)
    }

    /// The names of the columns by which the partitions are chosen among which a scan is, or which it reads.
    fn partition_key(&self, node: &ExecutorNode, entry: u64) -> Vec<String> {
        let declared =
            self.lineage(entry).flat_map(|table| self.column_names(table, self.declared_key(table)));
        let mut key: Vec<_> = declared.collect();
        if key.is_empty() && node.kind.starts_with("Dynamic") {
            key.extend(self.column_names(entry, self.planned_key(entry)));
            key.extend(self.selected_key(entry).unwrap_or_default());
        } else if key.is_empty() && !self.partitioned.inherited.is_empty() {
            key.extend(self.column_names(
                entry,
                self.relation_of(entry).and_then(|table| self.constrained_columns(table)),
            ));
        }
        key
    }

    /// Adds the columns that conditions compare as they are, which is what prunes partitions.
    fn add_compared_columns(
        &self,
        conditions: &[u64],
        entry: u64,
        depth: usize,
        columns: &mut Vec<String>,
    ) -> Option<()> {
        let snapshot = self.snapshot;
        for &condition in conditions {
            let operands = match self.titles.kind(condition) {
                "BoolExpr" if depth < MAX_CONDITION_DEPTH => {
                    self.add_compared_columns(
                        &snapshot.list(condition, "BoolExpr.args")?,
                        entry,
                        depth + 1,
                        columns,
                    )?;
                    continue;
                }
                "OpExpr" => snapshot.list(condition, "OpExpr.args")?,
                "ScalarArrayOpExpr" => snapshot.list(condition, "ScalarArrayOpExpr.args")?,
                "NullTest" => vec![snapshot.follow(condition, "NullTest.arg")?],
                _ => vec![condition],
            };
            for mut operand in operands {
                if snapshot.is(operand, "T_RelabelType") {
                    operand = snapshot.follow(operand, "RelabelType.arg")?;
                }
                if snapshot.is(operand, "T_Var") {
                    columns.extend(self.column_name(entry, snapshot.get(operand, "Var.varattno")?));
                }
            }
        }
        Some(())
    }

    /// A column of the partition key that a scan's filter has, among its `filtered` ones, and never compares as it is.
    fn wrapped_partition_key(&self, node: &ExecutorNode, entry: u64, filtered: &[String]) -> Option<String> {
        if filtered.is_empty() || !node.kind.ends_with("SeqScan") {
            return None;
        }
        let mut compared = Vec::new();
        self.add_compared_columns(&self.snapshot.list(node.plan, "Plan.qual")?, entry, 0, &mut compared)?;
        self.partition_key(node, entry)
            .into_iter()
            .find(|column| filtered.contains(column) && !compared.contains(column))
    }

    fn distribution_key(&self, entry: u64) -> Option<String> {
        let policy = self.snapshot.follow(self.relation_of(entry)?, "RelationData.rd_cdbpolicy")?;
        let names: Vec<_> =
            self.column_names(entry, self.key_columns(policy, "GpPolicy.attrs", "GpPolicy.nattrs")).collect();
        Some(names.join(", "))
    }

    fn index_of(&self, node: &ExecutorNode) -> Option<RelationName> {
        let plan = node.kind.trim_start_matches("Dynamic");
        self.catalog.relation(self.titles.relations.cached(node.plan, &format!("{plan}.indexid"))?)
    }

    /// The entry of the table that a scan's reads are counted for.
    fn whole_table(&self, node: &ExecutorNode, entry: u64) -> u64 {
        let root = self.lineage(entry).last().unwrap_or(entry);
        let nodes = &self.plan.walked.nodes;
        let mut ancestors = std::iter::successors(node.parent, |&parent| nodes[parent].parent).take(3);
        let is_member = ancestors.any(|ancestor| nodes[ancestor].kind.ends_with("Append"));
        // A child of the statement's only parent table has that table's name in the statement.
        let name = |entry| {
            self.snapshot.name(
                self.snapshot
                    .follow(self.snapshot.follow(entry, "RangeTblEntry.eref")?, "Alias.aliasname")?,
            )
        };
        let is_parent = |&&parent: &&u64| name(parent) == name(entry);
        let mut parents = self.partitioned.inherited.iter().filter(is_parent);
        match (parents.next(), parents.next()) {
            (Some(&parent), None) if root == entry && is_member => parent,
            _ => root,
        }
    }

    /// Fills in what a line says of its scan's table. `filtered` are the columns that its filter has.
    pub(super) fn add_table(&self, node: &ExecutorNode, line: &mut PlanNode, filtered: &[String]) {
        let Some(entry) = self.entry_of(node) else { return };
        let name = |entry| self.catalog.relation(self.relation_of(entry)?);
        line.table = name(self.whole_table(node, entry)).or_else(|| name(entry));
        line.index = self.index_of(node);
        line.distribution_key = self.distribution_key(entry).unwrap_or_default();
        line.wrapped_partition_key = self.wrapped_partition_key(node, entry, filtered).unwrap_or_default();
    }

    /// The name of what a scan reads, as EXPLAIN has it before any alias.
    fn scanned_object(&self, node: &ExecutorNode, entry: u64) -> Option<RelationName> {
        let snapshot = self.snapshot;
        match &*node.kind {
            "FunctionScan" => {
                let [function] = snapshot.list(node.plan, "FunctionScan.functions")?[..] else { return None };
                let call = snapshot
                    .follow(function, "RangeTblFunction.funcexpr")
                    .filter(|&call| snapshot.is(call, "T_FuncExpr"))?;
                self.catalog.function(snapshot.get(call, "FuncExpr.funcid")?)
            }
            "CteScan" | "WorkTableScan" => {
                let name = identifier(&snapshot.name(snapshot.follow(entry, "RangeTblEntry.ctename")?)?);
                Some(RelationName { name, ..RelationName::default() })
            }
            _ => self.catalog.relation(self.relation_of(entry)?),
        }
    }

    /// Gives the table in a title its schema, and the alias that the plan's conditions call it by.
    pub(super) fn rename_target(&self, node: &ExecutorNode, line: &mut PlanNode) -> Option<()> {
        let snapshot = self.snapshot;
        let (number, old) = if &*node.kind == "ModifyTable" {
            let result = snapshot.get(node.plan, "ModifyTable.nominalRelation");
            let first = || {
                snapshot
                    .integers(node.plan, "ModifyTable.resultRelations")?
                    .first()
                    .map(|number| number.cast_unsigned())
            };
            (result.or_else(first)?, line.title[line.title.find(" on ")?..].to_owned())
        } else {
            self.entry_of(node).filter(|_| !node.kind.ends_with("BitmapIndexScan"))?;
            (
                snapshot.get(node.plan, "Scan.scanrelid")?,
                self.titles.target(&node.kind, node.plan, node.state)?,
            )
        };
        let alias = self.aliases.get(number)?;
        let new = match self.scanned_object(node, self.titles.relations.entry(number)?) {
            Some(object) if object.name == alias => format!(" on {object}"),
            Some(object) => format!(" on {object} {alias}"),
            None if line.table.is_none() && old.matches(' ').count() == 2 => format!(" on {alias}"),
            None => return None,
        };
        let start = line.title.rfind(&old)?;
        line.title.replace_range(start..start + old.len(), &new);
        Some(())
    }
}
