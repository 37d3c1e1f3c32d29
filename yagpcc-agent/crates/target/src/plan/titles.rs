//! What a plan's node is called, in the words that EXPLAIN has for it.

use foldhash::HashMap;
use heck::ToTitleCase;

use super::image::Image;

/// The kinds whose title is not the words of their name.
const SPELLED: [(&str, &str); 17] = [
    ("AssertOp", "Assert"),
    ("BitmapAnd", "BitmapAnd"),
    ("BitmapOr", "BitmapOr"),
    ("CteScan", "CTE Scan"),
    ("DML", "DML"),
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

/// Bits of `Agg.aggsplit`.
const COMBINES: u32 = 1;
const SKIPS_FINAL: u32 = 2;

fn quoted(name: &str) -> String {
    let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if is_plain { name.into() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

pub struct Titles<'a> {
    image: &'a Image<'a>,
    kinds: HashMap<u32, &'a str>,
    range_table: Vec<u64>,
}

impl<'a> Titles<'a> {
    pub fn new(image: &'a Image<'a>, estate: u64) -> Option<Self> {
        let kinds = image.layout.starting_with("T_").map(|(name, tag)| (tag, name)).collect();
        Some(Self { image, kinds, range_table: image.list(estate, "EState.es_range_table")? })
    }

    /// Its struct's name. A fork may have kinds that the layout does not.
    pub fn kind(&self, plan: u64) -> &'a str {
        self.image.at(plan).and_then(|tag| self.kinds.get(&tag).copied()).unwrap_or("Unknown")
    }

    /// Of the open relation that the field leads to.
    fn relation(&self, base: u64, field: &str) -> Option<String> {
        let image = self.image;
        let class = image.follow(image.follow(base, field)?, "RelationData.rd_rel")?;
        image.name(image.address(class, "FormData_pg_class.relname")?).as_deref().map(quoted)
    }

    /// What a scan reads, and the name that the statement gives that.
    fn target(&self, kind: &str, plan: u64, state: u64) -> Option<String> {
        let image = self.image;
        let entry =
            *self.range_table.get((image.get::<u32>(plan, "Scan.scanrelid")? as usize).checked_sub(1)?)?;
        let text = |base, field| image.name(image.follow(base, field)?).as_deref().map(quoted);
        let alias = |field| text(image.follow(entry, field)?, "Alias.aliasname");
        let object = match kind {
            "CteScan" | "WorkTableScan" => text(entry, "RangeTblEntry.ctename"),
            _ => self.relation(state, "ScanState.ss_currentRelation"),
        };
        Some(match (object.or_else(|| alias("RangeTblEntry.eref"))?, alias("RangeTblEntry.alias")) {
            (object, Some(alias)) if alias != object => format!(" on {object} {alias}"),
            (object, _) => format!(" on {object}"),
        })
    }

    fn scan(&self, kind: &str, plan: u64, state: u64, slice: i32) -> Option<String> {
        let (image, target) = (self.image, || self.target(kind, plan, state).unwrap_or_default());
        let by_index = |index, direction| {
            let backward = if image.get(plan, direction) == Some(-1_i32) { " Backward" } else { "" };
            let using =
                self.relation(state, index).map(|index| format!(" using {index}")).unwrap_or_default();
            format!("{backward}{using}{}", target())
        };
        Some(match kind {
            "IndexScan" => by_index("IndexScanState.iss_RelationDesc", "IndexScan.indexorderdir"),
            "IndexOnlyScan" => {
                by_index("IndexOnlyScanState.ioss_RelationDesc", "IndexOnlyScan.indexorderdir")
            }
            "BitmapIndexScan" => {
                format!(" on {}", self.relation(state, "BitmapIndexScanState.biss_RelationDesc")?)
            }
            "ShareInputScan" => {
                format!(" (share slice:id {slice}:{})", image.get::<i32>(plan, "ShareInputScan.share_id")?)
            }
            "CustomScan" => format!(
                " ({}){}",
                image.name(image.at(image.follow(plan, "CustomScan.methods")?)?)?,
                target()
            ),
            _ => target(),
        })
    }

    pub fn title(&self, kind: &str, plan: u64, state: u64, slice: i32) -> Option<String> {
        let image = self.image;
        let name =
            SPELLED.iter().find(|it| it.0 == kind).map_or_else(|| kind.to_title_case(), |it| it.1.into());
        let title = match kind {
            "NestLoop" | "HashJoin" | "MergeJoin" => match image.choose(plan, "Join.jointype", &JOINS)? {
                "" if kind == "NestLoop" => name,
                how => format!("{name}{how} Join"),
            },
            "Agg" => {
                let split = image.get(plan, "Agg.aggsplit").unwrap_or(0_u32);
                let stage = [(SKIPS_FINAL, "Partial "), (COMBINES, "Finalize ")]
                    .into_iter()
                    .find(|it| split & it.0 != 0);
                format!(
                    "{}{}Aggregate",
                    stage.unwrap_or_default().1,
                    image.choose(plan, "Agg.aggstrategy", &AGGREGATES)?
                )
            }
            "SetOp" => {
                let how = if image.holds(plan, "SetOp.strategy", "SETOP_HASHED") { "Hash" } else { "" };
                format!("{how}SetOp {}", image.choose(plan, "SetOp.cmd", &SET_OPERATIONS)?)
            }
            "ModifyTable" => {
                let result = image
                    .follow(state, "ModifyTableState.rootResultRelInfo")
                    .or_else(|| image.follow(state, "ModifyTableState.resultRelInfo"));
                let on = result
                    .and_then(|it| self.relation(it, "ResultRelInfo.ri_RelationDesc"))
                    .map(|table| format!(" on {table}"));
                [image.choose(plan, "ModifyTable.operation", &OPERATIONS)?, &on.unwrap_or_default()].concat()
            }
            _ if kind.ends_with("Scan") => name + &self.scan(kind, plan, state, slice).unwrap_or_default(),
            _ => name,
        };
        let manners = [("Plan.parallel_aware", "Parallel "), ("Plan.async_capable", "Async ")];
        Some(
            manners.into_iter().filter(|it| image.flag(plan, it.0)).map(|it| it.1).chain([&*title]).collect(),
        )
    }
}
