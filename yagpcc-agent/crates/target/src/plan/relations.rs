//! The names of the tables and indexes that a plan uses.

use std::cell::{OnceCell, RefCell};

use foldhash::HashMap;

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

/// The backend's cache of relations.
pub struct RelationCache<'a> {
    snapshot: &'a MemorySnapshot<'a>,
    /// The address of the variable `TopMemoryContext`.
    top_context: u64,
    /// The address of its `HTAB`, once that has been looked for.
    table: OnceCell<Option<u64>>,
    found: RefCell<HashMap<u32, Option<u64>>>,
}

impl<'a> RelationCache<'a> {
    pub fn new(snapshot: &'a MemorySnapshot<'a>, top_context: u64) -> Self {
        Self { snapshot, top_context, table: OnceCell::new(), found: RefCell::default() }
    }

    /// The address of the `RelationData` with this OID, if the backend has had it open.
    pub fn with_oid(&self, oid: u32) -> Option<u64> {
        let look_up = || {
            let key = Some(oid).filter(|&oid| oid != 0)?.to_ne_bytes();
            let find_table = || contexts::hash_table(self.snapshot, self.top_context, RELATION_CACHE.name);
            let table = (*self.table.get_or_init(find_table))?;
            let fill = |address, into: &mut [u8]| {
                self.snapshot.bytes(address, into.len()).map(|bytes| into.copy_from_slice(&bytes)).is_some()
            };
            let entry = Bucket::of(&fill, table, RELATION_CACHE, &key)?.entry()?;
            Some(u64::from_ne_bytes(*entry.last_chunk()?))
        };
        *self.found.borrow_mut().entry(oid).or_insert_with(look_up)
    }
}

/// Finds the relations of one executor.
pub struct Relations<'a> {
    snapshot: &'a MemorySnapshot<'a>,
    pub cache: RelationCache<'a>,
    /// The part of the range table that has been needed. A partitioned table can make it long.
    entries: RefCell<Vec<u64>>,
    later_entries: RefCell<ListItems<'a>>,
}

impl<'a> Relations<'a> {
    pub fn new(snapshot: &'a MemorySnapshot<'a>, estate: u64, top_context: u64) -> Option<Self> {
        let later_entries = RefCell::new(snapshot.items(estate, "EState.es_range_table")?);
        Some(Self {
            snapshot,
            cache: RelationCache::new(snapshot, top_context),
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

    /// Each `RangeTblEntry`, with its number.
    pub fn entries(&self) -> impl Iterator<Item = (u32, u64)> {
        (1..).map_while(|number| Some((number, self.entry(number)?)))
    }

    /// The name of the `RelationData` at that address.
    pub fn name(&self, relation: u64) -> Option<String> {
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
    pub fn cached(&self, base: u64, field: &str) -> Option<u64> {
        self.cache.with_oid(self.snapshot.get(base, field)?)
    }
}
