//! Looks names up in a backend's own caches of the catalog. Parsing and planning a statement has put there nearly
//! every name that its plan uses.

use std::{
    cell::{OnceCell, RefCell},
    ops::Range,
};

use foldhash::HashMap;
use yagpcc_model::plan::RelationName;

use super::identifiers::identifier;
use crate::{
    plan::{contexts, relations::quoted, snapshot::MemorySnapshot},
    process::lookup3,
};

/// A cache, by the OIDs of its catalog and of its index, which are the same in every version.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct CacheId {
    table: u32,
    index: u32,
}

const OPERATORS: CacheId = CacheId { table: 2617, index: 2688 };
const FUNCTIONS: CacheId = CacheId { table: 1255, index: 2690 };
const TYPES: CacheId = CacheId { table: 1247, index: 2703 };
const SCHEMAS: CacheId = CacheId { table: 2615, index: 2685 };
const SCHEMAS_BY_NAME: CacheId = CacheId { table: 2615, index: 2684 };
const OPERATORS_BY_STRATEGY: CacheId = CacheId { table: 2602, index: 2653 };

const CATALOG_SCHEMA: u32 = 11;
/// The strategy number of `>` in a B-tree's operator family, where that of `<` is 1.
const GREATER_STRATEGY: i16 = 5;

/// The caches are made when a backend starts, and so lie in this many of the oldest blocks of their context.
const SEARCHED_BLOCKS: usize = 12;
const MAX_BLOCKS: usize = 1 << 15;
const MAX_BUCKETS: u32 = 1 << 20;
const MAX_CHAIN: usize = 64;
/// The most buckets that are gone through of a cache whose key is not the OID.
const MAX_SCANNED_BUCKETS: u32 = 1024;
/// The size of `dlist_head`, and where it and `dlist_node` have the next node.
const BUCKET_BYTES: u64 = 16;
const NEXT_OFFSET: u64 = 8;

/// The buckets of one `CatCache`.
#[derive(Clone, Copy)]
struct Buckets {
    address: u64,
    count: u32,
}

/// One row of a catalog.
#[derive(Clone, Copy)]
struct CatalogRow {
    /// The address of its `CatCTup`.
    entry: u64,
    /// The address of its columns.
    columns: u64,
}

/// The hash that PostgreSQL 11 and later give an OID: the last step of `MurmurHash3`.
const fn murmur(mut hash: u32) -> u32 {
    hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
    hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
    hash ^ hash >> 16
}

pub struct Catalog<'a> {
    snapshot: &'a MemorySnapshot<'a>,
    top_context: u64,
    oldest_blocks: OnceCell<Vec<Range<u64>>>,
    caches: RefCell<HashMap<CacheId, Option<Buckets>>>,
    schemas: RefCell<HashMap<u32, Option<String>>>,
}

impl<'a> Catalog<'a> {
    pub fn new(snapshot: &'a MemorySnapshot<'a>, top_context: u64) -> Self {
        Self {
            snapshot,
            top_context,
            oldest_blocks: OnceCell::new(),
            caches: RefCell::default(),
            schemas: RefCell::default(),
        }
    }

    fn oldest_blocks(&self) -> &[Range<u64>] {
        self.oldest_blocks.get_or_init(|| {
            let context = contexts::named(self.snapshot, self.top_context, "CacheMemoryContext");
            let blocks = context.into_iter().flat_map(|context| contexts::blocks(self.snapshot, context));
            let all: Vec<_> = blocks.take(MAX_BLOCKS).collect();
            all.into_iter().rev().take(SEARCHED_BLOCKS).collect()
        })
    }

    fn buckets_of(&self, cache: u64) -> Option<Buckets> {
        let count: u32 = self.snapshot.get(cache, "CatCache.cc_nbuckets")?;
        let address = self.snapshot.follow(cache, "CatCache.cc_bucket")?;
        (count.is_power_of_two() && count <= MAX_BUCKETS).then_some(Buckets { address, count })
    }

    /// Finds a cache by its two OIDs, which lie side by side in it.
    fn buckets(&self, id: CacheId) -> Option<Buckets> {
        *self.caches.borrow_mut().entry(id).or_insert_with(|| {
            let offset = self.snapshot.layout.get("CatCache.cc_reloid")?;
            let oids = u64::from(id.index) << 32 | u64::from(id.table);
            let is_cache = |cache| self.buckets_of(cache).is_some();
            let mut blocks = self.oldest_blocks().iter();
            self.buckets_of(
                blocks.find_map(|block| self.snapshot.search(block.clone(), offset, oids, is_cache))?,
            )
        })
    }

    fn row(&self, link: u64) -> Option<CatalogRow> {
        let snapshot = self.snapshot;
        let entry = link.checked_sub(snapshot.layout.get("CatCTup.cache_elem")?.into())?;
        if snapshot.flag(entry, "CatCTup.dead") || snapshot.flag(entry, "CatCTup.negative") {
            return None;
        }
        let header = snapshot.follow(entry, "CatCTup.tuple.t_data")?;
        let columns = header.checked_add(snapshot.get::<u8>(header, "HeapTupleHeaderData.t_hoff")?.into())?;
        Some(CatalogRow { entry, columns })
    }

    fn rows_in(&self, buckets: Buckets, number: u32) -> impl Iterator<Item = CatalogRow> {
        let head = buckets.address.wrapping_add(BUCKET_BYTES * u64::from(number));
        let links = std::iter::successors(Some(head), |&link| self.snapshot.past(link, NEXT_OFFSET)).skip(1);
        links.take(MAX_CHAIN).take_while(move |&link| link != head).filter_map(|link| self.row(link))
    }

    fn all_rows(&self, id: CacheId) -> impl Iterator<Item = CatalogRow> {
        self.buckets(id).into_iter().flat_map(move |buckets| {
            (0..buckets.count.min(MAX_SCANNED_BUCKETS)).flat_map(move |number| self.rows_in(buckets, number))
        })
    }

    /// A row's OID, which is its first column since PostgreSQL 12, and came just before that until then.
    fn oid_of(&self, row: CatalogRow) -> Option<u32> {
        let is_a_column = self.snapshot.layout.has("FormData_pg_namespace.oid");
        self.snapshot.at(if is_a_column { row.columns } else { row.columns.checked_sub(4)? })
    }

    /// The address of the columns of the row with this OID.
    fn find(&self, id: CacheId, oid: u32) -> Option<u64> {
        let buckets = self.buckets(id)?;
        let has_fast_hashes = self.snapshot.layout.has("CatCTup.keys");
        let hash = if has_fast_hashes { murmur(oid) } else { lookup3(&oid.to_ne_bytes())? };
        let is_it = |row: &CatalogRow| {
            self.snapshot.get(row.entry, "CatCTup.hash_value") == Some(hash) && self.oid_of(*row) == Some(oid)
        };
        Some(self.rows_in(buckets, hash % buckets.count).find(is_it)?.columns)
    }

    fn name_in(&self, columns: u64, field: &str) -> Option<String> {
        self.snapshot.name(self.snapshot.address(columns, field)?)
    }

    pub fn operator(&self, oid: u32) -> Option<String> {
        self.name_in(self.find(OPERATORS, oid)?, "FormData_pg_operator.oprname")
    }

    /// Whether sorting by this operator puts the greatest first.
    pub fn is_descending(&self, operator: u32) -> Option<bool> {
        if let Some(name) = self.operator(operator).filter(|name| name == "<" || name == ">") {
            return Some(name == ">");
        }
        let is_it =
            |row: &CatalogRow| self.snapshot.get(row.columns, "FormData_pg_amop.amopopr") == Some(operator);
        let row = self.all_rows(OPERATORS_BY_STRATEGY).find(is_it)?;
        Some(self.snapshot.get(row.columns, "FormData_pg_amop.amopstrategy") == Some(GREATER_STRATEGY))
    }

    fn schema(&self, oid: u32) -> Option<String> {
        if oid == CATALOG_SCHEMA {
            return Some("pg_catalog".into());
        }
        let read = || {
            let by_name = || self.all_rows(SCHEMAS_BY_NAME).find(|&row| self.oid_of(row) == Some(oid));
            let columns = self.find(SCHEMAS, oid).or_else(|| Some(by_name()?.columns))?;
            let name = self.name_in(columns, "FormData_pg_namespace.nspname")?;
            // Each session has a schema of its own for temporary tables.
            Some(if name.starts_with("pg_temp_") { "pg_temp".into() } else { quoted(&name) })
        };
        self.schemas.borrow_mut().entry(oid).or_insert_with(read).clone()
    }

    /// The name in one field of a row, with the schema whose OID is in another.
    fn qualified(&self, columns: u64, name: &str, schema: &str) -> Option<RelationName> {
        let schema = self.snapshot.get(columns, schema).and_then(|oid| self.schema(oid));
        Some(RelationName {
            schema: schema.unwrap_or_default(),
            name: identifier(&self.name_in(columns, name)?),
        })
    }

    pub fn function(&self, oid: u32) -> Option<RelationName> {
        self.qualified(
            self.find(FUNCTIONS, oid)?,
            "FormData_pg_proc.proname",
            "FormData_pg_proc.pronamespace",
        )
    }

    pub fn type_name(&self, oid: u32) -> Option<RelationName> {
        self.qualified(self.find(TYPES, oid)?, "FormData_pg_type.typname", "FormData_pg_type.typnamespace")
    }

    /// The name of the `RelationData` at that address.
    pub fn relation(&self, relation: u64) -> Option<RelationName> {
        let class = self.snapshot.follow(relation, "RelationData.rd_rel")?;
        self.qualified(class, "FormData_pg_class.relname", "FormData_pg_class.relnamespace")
    }
}
