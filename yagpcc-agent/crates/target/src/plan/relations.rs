//! The names of the tables and indexes that a plan uses.

use std::cell::{OnceCell, RefCell};

use super::{
    contexts,
    snapshot::{ListItems, MemorySnapshot},
};
use crate::process::{Bucket, KeyKind, TableShape};

/// The backend's cache of the relations that it has opened. An entry is an OID and a pointer to its `RelationData`.
const RELATION_CACHE: TableShape =
    TableShape { name: "Relcache by OID", key_kind: KeyKind::Bytes, key_size: 4, entry_size: 16 };

/// How many entries of the range table are searched for a distributed table.
const MAX_ENTRIES_FOR_SEGMENTS: u32 = 16;

/// A name, in double quotes unless it is all lower-case letters, digits and underscores.
pub fn quoted(name: &str) -> String {
    let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if is_plain { name.into() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

/// Finds the relations of one executor.
pub struct Relations<'a> {
    snapshot: &'a MemorySnapshot<'a>,
    /// The address of the variable `TopMemoryContext`.
    top_context: u64,
    /// The address of the relation cache's `HTAB`, once it has been looked for.
    cache: OnceCell<Option<u64>>,
    /// The part of the range table that has been needed. A partitioned table can make it long.
    entries: RefCell<Vec<u64>>,
    later_entries: RefCell<ListItems<'a>>,
}

impl<'a> Relations<'a> {
    pub fn new(snapshot: &'a MemorySnapshot<'a>, estate: u64, top_context: u64) -> Option<Self> {
        let later_entries = RefCell::new(snapshot.items(estate, "EState.es_range_table")?);
        Some(Self {
            snapshot,
            top_context,
            cache: OnceCell::new(),
            entries: RefCell::default(),
            later_entries,
        })
    }

    /// The address of the `RangeTblEntry` with this number, which counts from 1.
    pub fn entry(&self, number: u32) -> Option<u64> {
        let index = (number as usize).checked_sub(1)?;
        let mut entries = self.entries.borrow_mut();
        while entries.len() <= index {
            entries.push(self.later_entries.borrow_mut().next()??);
        }
        Some(entries[index])
    }

    fn name(&self, relation: u64) -> Option<String> {
        let snapshot = self.snapshot;
        let class = snapshot.follow(relation, "RelationData.rd_rel")?;
        snapshot.name(snapshot.address(class, "FormData_pg_class.relname")?).as_deref().map(quoted)
    }

    /// The name of the open relation that the field points to.
    pub fn opened(&self, base: u64, field: &str) -> Option<String> {
        self.name(self.snapshot.follow(base, field)?)
    }

    /// The name of the relation whose OID is in the field. GPORCA's nodes open nothing on the coordinator, but
    /// planning has left their relations in its cache.
    pub fn by_oid(&self, base: u64, field: &str) -> Option<String> {
        self.name(self.cached(base, field)?)
    }

    /// How many segments the first distributed table in the range table is spread over.
    pub fn segment_count(&self) -> Option<i32> {
        let snapshot = self.snapshot;
        (1..=MAX_ENTRIES_FOR_SEGMENTS).map_while(|number| self.entry(number)).find_map(|entry| {
            let policy =
                snapshot.follow(self.cached(entry, "RangeTblEntry.relid")?, "RelationData.rd_cdbpolicy")?;
            snapshot.get(policy, "GpPolicy.numsegments").filter(|&count| count > 0)
        })
    }

    /// The address of the `RelationData` whose OID is in the field.
    fn cached(&self, base: u64, field: &str) -> Option<u64> {
        let snapshot = self.snapshot;
        let oid: [u8; 4] = snapshot.get(base, field).filter(|&oid| oid != [0; 4])?;
        let find_cache = || contexts::hash_table(snapshot, self.top_context, RELATION_CACHE.name);
        let cache = (*self.cache.get_or_init(find_cache))?;
        let entry = Bucket::of(snapshot.memory, cache, RELATION_CACHE, &oid)?.entry()?;
        Some(u64::from_ne_bytes(*entry.last_chunk()?))
    }
}
