//! What a plan's node is called, in the words that EXPLAIN has for it.

use foldhash::HashMap;
use heck::ToTitleCase;

use super::{
    relations::{Relations, quoted},
    snapshot::MemorySnapshot,
};

/// The kinds whose title is not the words of their name.
const IRREGULAR_TITLES: [(&str, &str); 17] = [
    ("AssertOp", "Assert"),
    ("BitmapAnd", "BitmapAnd"),
    ("BitmapOr", "BitmapOr"),
    ("CteScan", "CTE Scan"),
    ("HashJoin", "Hash"),
    ("LockRows", "LockRows"),
    ("Material", "Materialize"),
    ("MergeJoin", "Merge"),
    ("NestLoop", "Nested Loop"),
    ("ProjectSet", "ProjectSet"),
    ("RowTrigger", "RowTrigger"),
    ("ShareInputScan", "Shared Scan"),
    ("SplitUpdate", "Split"),
    ("TableFuncScan", "Table Function Scan"),
    ("TupleSplit", "TupleSplit"),
    ("WindowAgg", "WindowAgg"),
    ("WorkTableScan", "WorkTable Scan"),
];

const JOINS: [(&str, &str); 9] = [
    ("JOIN_INNER", ""),
    ("JOIN_LEFT", " Left"),
    ("JOIN_FULL", " Full"),
    ("JOIN_RIGHT", " Right"),
    ("JOIN_SEMI", " Semi"),
    ("JOIN_ANTI", " Anti"),
    ("JOIN_RIGHT_SEMI", " Right Semi"),
    ("JOIN_RIGHT_ANTI", " Right Anti"),
    ("JOIN_LASJ_NOTIN", " Left Anti Semi (Not-In)"),
];
const AGGREGATES: [(&str, &str); 4] =
    [("AGG_PLAIN", ""), ("AGG_SORTED", "Group"), ("AGG_HASHED", "Hash"), ("AGG_MIXED", "Mixed")];
const OPERATIONS: [(&str, &str); 4] =
    [("CMD_INSERT", "Insert"), ("CMD_UPDATE", "Update"), ("CMD_DELETE", "Delete"), ("CMD_MERGE", "Merge")];
const SET_OPERATIONS: [(&str, &str); 4] = [
    ("SETOPCMD_INTERSECT", "Intersect"),
    ("SETOPCMD_INTERSECT_ALL", "Intersect All"),
    ("SETOPCMD_EXCEPT", "Except"),
    ("SETOPCMD_EXCEPT_ALL", "Except All"),
];

// Bits of `Agg.aggsplit`.
const SPLIT_COMBINES: u32 = 1;
const SPLIT_SKIPS_FINAL: u32 = 2;

/// Makes the titles of one executor's nodes.
pub struct NodeTitles<'a> {
    snapshot: &'a MemorySnapshot<'a>,
    /// The name of each node's struct, by its `NodeTag`.
    kinds: HashMap<u32, &'a str>,
    pub relations: Relations<'a>,
    estate: u64,
}

impl<'a> NodeTitles<'a> {
    /// `top_context` is the address of the variable `TopMemoryContext`.
    pub fn new(snapshot: &'a MemorySnapshot<'a>, estate: u64, top_context: u64) -> Option<Self> {
        let kinds = snapshot.layout.starting_with("T_").map(|(name, tag)| (tag, name)).collect();
        Some(Self { snapshot, kinds, relations: Relations::new(snapshot, estate, top_context)?, estate })
    }

    /// The name of a node's struct, or "Unknown", since a fork may have kinds that the layout does not.
    pub fn kind(&self, plan: u64) -> &'a str {
        self.snapshot.at(plan).and_then(|tag| self.kinds.get(&tag).copied()).unwrap_or("Unknown")
    }

    /// The words for a kind of node.
    pub fn name(kind: &str) -> String {
        match IRREGULAR_TITLES.iter().find(|&&(irregular, _)| irregular == kind) {
            Some(&(_, title)) => title.into(),
            None => kind.to_title_case(),
        }
    }

    /// The name of the table that a scan has open.
    pub fn scanned_table(&self, state: u64) -> Option<String> {
        self.relations.opened(state, "ScanState.ss_currentRelation")
    }

    /// What a scan reads, and the name that the statement gives that.
    pub fn target(&self, kind: &str, plan: u64, state: u64) -> Option<String> {
        let snapshot = self.snapshot;
        let entry = self.relations.entry(snapshot.get(plan, "Scan.scanrelid")?)?;
        let text = |base, field| snapshot.name(snapshot.follow(base, field)?).as_deref().map(quoted);
        let alias = |field| text(snapshot.follow(entry, field)?, "Alias.aliasname");
        let object = match kind {
            "CteScan" | "WorkTableScan" => text(entry, "RangeTblEntry.ctename"),
            // What a dynamic scan has open is the partition that it has come to.
            _ if kind.starts_with("Dynamic") => self.relations.by_oid(entry, "RangeTblEntry.relid"),
            _ => self.scanned_table(state),
        };
        let object = object.or_else(|| alias("RangeTblEntry.eref"))?;
        Some(match alias("RangeTblEntry.alias") {
            Some(alias) if alias != object => format!(" on {object} {alias}"),
            _ => format!(" on {object}"),
        })
    }

    /// The number by which Greenplum 6 pairs a dynamic scan with its partition selector.
    fn dynamic_scan_id(&self, kind: &str, plan: u64) -> String {
        let id = self.snapshot.get::<i32>(plan, &format!("{kind}.partIndexPrintable"));
        id.filter(|&id| id != 0).map(|id| format!(" (dynamic scan id: {id})")).unwrap_or_default()
    }

    /// What follows "Partition Selector".
    fn selector_details(&self, plan: u64) -> Option<String> {
        if let Some(parameter) = self.snapshot.get::<i32>(plan, "PartitionSelector.paramid") {
            return Some(format!(" (selector id: ${parameter})"));
        }
        let table = self.relations.by_oid(plan, "PartitionSelector.relid");
        let table = table.map(|table| format!(" for {table}")).unwrap_or_default();
        Some(match self.snapshot.get::<i32>(plan, "PartitionSelector.scanId")? {
            0 => table,
            id => format!("{table} (dynamic scan id: {id})"),
        })
    }

    /// What follows a scan's name in its title.
    fn scan_details(&self, kind: &str, plan: u64, state: u64, slice: i32) -> Option<String> {
        let snapshot = self.snapshot;
        let target =
            || self.target(kind, plan, state).unwrap_or_default() + &self.dynamic_scan_id(kind, plan);
        // Greenplum 6, which has dynamic scan ids, keeps the index of just one of the partitions.
        let names_index = snapshot.layout.get("DynamicIndexScan.partIndexPrintable").is_none();
        let on_index = |field| {
            let index = if names_index { self.relations.by_oid(plan, field) } else { None };
            index.map(|index| format!(" on {index}"))
        };
        let by_index = |index, direction| {
            let backward = if snapshot.get(plan, direction) == Some(-1_i32) { " Backward" } else { "" };
            let using = self
                .relations
                .opened(state, index)
                .map(|index| format!(" using {index}"))
                .unwrap_or_default();
            format!("{backward}{using}{}", target())
        };
        Some(match kind {
            "IndexScan" => by_index("IndexScanState.iss_RelationDesc", "IndexScan.indexorderdir"),
            "IndexOnlyScan" => {
                by_index("IndexOnlyScanState.ioss_RelationDesc", "IndexOnlyScan.indexorderdir")
            }
            "BitmapIndexScan" => {
                format!(" on {}", self.relations.opened(state, "BitmapIndexScanState.biss_RelationDesc")?)
            }
            "DynamicIndexScan" => on_index("IndexScan.indexid").unwrap_or_default() + &target(),
            "DynamicIndexOnlyScan" => on_index("IndexOnlyScan.indexid").unwrap_or_default() + &target(),
            "DynamicBitmapIndexScan" => on_index("BitmapIndexScan.indexid")?,
            "ShareInputScan" => {
                format!(" (share slice:id {slice}:{})", snapshot.get::<i32>(plan, "ShareInputScan.share_id")?)
            }
            "CustomScan" => {
                // The provider's name is the first field of its table of methods.
                let methods = snapshot.follow(plan, "CustomScan.methods")?;
                format!(" ({}){}", snapshot.name(snapshot.at(methods)?)?, target())
            }
            _ => target(),
        })
    }

    fn aggregate_title(&self, plan: u64) -> Option<String> {
        let split: u32 = self.snapshot.get(plan, "Agg.aggsplit").unwrap_or(0);
        let stage = if split & SPLIT_SKIPS_FINAL != 0 {
            "Partial "
        } else if split & SPLIT_COMBINES != 0 {
            "Finalize "
        } else {
            ""
        };
        let strategy = self.snapshot.choose(plan, "Agg.aggstrategy", &AGGREGATES)?;
        // Greenplum 6 has streaming aggregates too, but no stages, and its EXPLAIN names neither.
        let has_stages = self.snapshot.layout.get("Agg.aggsplit").is_some();
        let streaming =
            if has_stages && self.snapshot.flag(plan, "Agg.streaming") { "Streaming " } else { "" };
        Some(format!("{streaming}{stage}{strategy}Aggregate"))
    }

    fn modify_table_title(&self, plan: u64, state: u64) -> Option<String> {
        let snapshot = self.snapshot;
        let operation = snapshot.choose(plan, "ModifyTable.operation", &OPERATIONS)?;
        let result = snapshot
            .follow(state, "ModifyTableState.rootResultRelInfo")
            .or_else(|| snapshot.follow(state, "ModifyTableState.resultRelInfo"));
        Some(match result.and_then(|result| self.relations.opened(result, "ResultRelInfo.ri_RelationDesc")) {
            Some(table) => format!("{operation} on {table}"),
            None => operation.into(),
        })
    }

    /// The title of the node whose `Plan` and `PlanState` these are, and which runs in `slice`.
    pub fn title(&self, kind: &str, plan: u64, state: u64, slice: i32) -> Option<String> {
        let snapshot = self.snapshot;
        let name = Self::name(kind);
        let title = match kind {
            "NestLoop" | "HashJoin" | "MergeJoin" => match snapshot.choose(plan, "Join.jointype", &JOINS)? {
                "" if kind == "NestLoop" => name,
                join_type => format!("{name}{join_type} Join"),
            },
            "Agg" => self.aggregate_title(plan)?,
            "SetOp" => {
                let strategy =
                    if snapshot.holds(plan, "SetOp.strategy", "SETOP_HASHED") { "Hash" } else { "" };
                format!("{strategy}SetOp {}", snapshot.choose(plan, "SetOp.cmd", &SET_OPERATIONS)?)
            }
            "ModifyTable" => self.modify_table_title(plan, state)?,
            "DML" => {
                let planned = snapshot.follow(self.estate, "EState.es_plannedstmt")?;
                snapshot.choose(planned, "PlannedStmt.commandType", &OPERATIONS).unwrap_or(kind).into()
            }
            "PartitionSelector" => name + &self.selector_details(plan).unwrap_or_default(),
            "ForeignScan" | "DynamicForeignScan" => {
                let operation = snapshot.choose(plan, "ForeignScan.operation", &OPERATIONS).unwrap_or("Scan");
                name.replace("Scan", operation)
                    + &self.scan_details(kind, plan, state, slice).unwrap_or_default()
            }
            _ if kind.ends_with("Scan") => {
                name + &self.scan_details(kind, plan, state, slice).unwrap_or_default()
            }
            _ => name,
        };
        let parallel = if snapshot.flag(plan, "Plan.parallel_aware") { "Parallel " } else { "" };
        let asynchronous = if snapshot.flag(plan, "Plan.async_capable") { "Async " } else { "" };
        Some([parallel, asynchronous, &title].concat())
    }
}
