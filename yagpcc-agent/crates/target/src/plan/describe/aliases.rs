//! The names by which a plan's conditions call its tables. EXPLAIN numbers those that would be alike, as `t` and `t_1`.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::identifiers::identifier;
use crate::plan::{relations::Relations, snapshot::MemorySnapshot, walk::ExecutorNode};

/// The most words of a `Bitmapset` that are read.
const MAX_SET_WORDS: i32 = 512;

/// The numbers in the `Bitmapset` that a field leads to.
pub fn members(snapshot: &MemorySnapshot, base: u64, field: &str) -> Vec<u32> {
    let read = || {
        let set = snapshot.follow(base, field)?;
        let words = snapshot.get::<i32>(set, "Bitmapset.nwords")?.min(MAX_SET_WORDS);
        let bytes = usize::try_from(words).ok()? * snapshot.layout.get("sizeof(bitmapword)")?.min(8) as usize;
        snapshot.bytes(snapshot.address(set, "Bitmapset.words")?, bytes)
    };
    let bytes = read().unwrap_or_default();
    let bits = (0..).step_by(8).zip(bytes).filter(|&(_, byte)| byte != 0);
    bits.flat_map(|(first, byte)| (0..8).filter(move |bit| byte >> bit & 1 != 0).map(move |bit| first + bit))
        .collect()
}

/// The name of each entry of the range table that the plan uses.
pub struct Aliases {
    names: HashMap<u32, String>,
    /// Whether the statement has more than one entry, so that conditions above its scans name their tables.
    pub are_needed: bool,
}

/// The numbers of the entries that a node uses.
fn entries_of(snapshot: &MemorySnapshot, node: &ExecutorNode) -> Vec<u32> {
    match &*node.kind {
        "Append" | "MergeAppend" => members(snapshot, node.plan, &format!("{}.apprelids", node.kind)),
        "ModifyTable" => {
            let first_result =
                || snapshot.integers(node.plan, "ModifyTable.resultRelations")?.first().copied();
            let number = snapshot.get(node.plan, "ModifyTable.nominalRelation").or_else(first_result);
            number.map(i32::cast_unsigned).into_iter().collect()
        }
        kind if kind.ends_with("Scan") => snapshot.get(node.plan, "Scan.scanrelid").into_iter().collect(),
        _ => Vec::new(),
    }
}

/// The name that the statement gives an entry, or else that of its table, which may be open in `state`.
fn written_name(snapshot: &MemorySnapshot, relations: &Relations, number: u32, state: u64) -> Option<String> {
    let entry = relations.entry(number)?;
    let alias = |field| snapshot.name(snapshot.follow(snapshot.follow(entry, field)?, "Alias.aliasname")?);
    let table = || {
        let oid: u32 = snapshot.get(entry, "RangeTblEntry.relid").filter(|&oid| oid != 0)?;
        let is_it = |&relation: &u64| snapshot.get(relation, "RelationData.rd_id") == Some(oid);
        let open = snapshot.follow(state, "ScanState.ss_currentRelation").filter(is_it);
        let class =
            snapshot.follow(open.or_else(|| relations.cache.with_oid(oid))?, "RelationData.rd_rel")?;
        snapshot.name(snapshot.address(class, "FormData_pg_class.relname")?)
    };
    let is_table = snapshot.holds(entry, "RangeTblEntry.rtekind", "RTE_RELATION");
    alias("RangeTblEntry.alias")
        .or_else(|| is_table.then(table).flatten())
        .or_else(|| alias("RangeTblEntry.eref"))
}

impl Aliases {
    pub fn new(snapshot: &MemorySnapshot, relations: &Relations, nodes: &[ExecutorNode]) -> Self {
        let used: BTreeMap<_, _> = nodes
            .iter()
            .flat_map(|node| entries_of(snapshot, node).into_iter().map(|number| (number, node.state)))
            .collect();
        // The last number that has been added to each name.
        let mut taken = HashMap::<String, u32>::default();
        let mut names = HashMap::default();
        for (number, state) in used {
            let Some(written) = written_name(snapshot, relations, number, state) else { continue };
            let mut name = written.clone();
            while taken.contains_key(&name) {
                let last = taken.entry(written.clone()).or_default();
                *last += 1;
                name = format!("{written}_{last}");
            }
            taken.insert(name.clone(), 0);
            names.insert(number, name);
        }
        let is_counted =
            |&(_, entry): &(u32, u64)| !snapshot.holds(entry, "RangeTblEntry.rtekind", "RTE_GROUP");
        Self { names, are_needed: relations.entries().filter(is_counted).nth(1).is_some() }
    }

    pub fn get(&self, number: u32) -> Option<String> {
        self.names.get(&number).map(|name| identifier(name))
    }
}
