//! Reads the texts of a backend's prepared statements.

use yagpcc_common::Memory;
use yagpcc_model::Timestamp;

use super::{
    dynahash::{Bucket, KeyKind, TableShape},
    memory::ProcessMemory,
};
use crate::layout::{Lacking, Layout};

/// The name of the table that `prepared_queries` points to.
const TABLE_NAME: &str = "Prepared Queries";

/// Where a server's backends keep their prepared statements. The default finds none.
#[derive(Clone, Copy, Debug, Default)]
pub struct PreparedStatements(Option<Locations>);

/// A named statement, as a backend has it.
pub struct NamedStatement {
    /// The SQL of a Parse message, or the whole request that held a `PREPARE`.
    pub text: Vec<u8>,
    /// The text goes on past these bytes.
    pub is_cut: bool,
    /// The start of the statement or message that prepared it.
    pub prepared_at: Timestamp,
}

/// The addresses and offsets that lead to a prepared statement's text.
#[derive(Clone, Copy, Debug)]
struct Locations {
    /// The address of `prepared_queries`, which is null until the backend prepares a named statement.
    table: u64,
    /// The address of `unnamed_stmt_psrc`, if it is known.
    unnamed: Option<u64>,
    shape: TableShape,
    /// The offset of `CachedPlanSource.query_string`.
    source_text: u32,
    /// The number with which a `CachedPlanSource` starts until it is dropped.
    source_magic: u32,
}

impl PreparedStatements {
    /// `table` and `unnamed` are the addresses of `prepared_queries` and `unnamed_stmt_psrc`.
    pub(crate) fn new(layout: &Layout, table: u64, unnamed: Option<u64>) -> Result<Self, Lacking> {
        // An entry is the name, the pointer to the source and then the rest. The time at which it was
        // prepared is read too, since that tells it from a later statement at the same addresses.
        let shape = TableShape {
            name: TABLE_NAME,
            key_kind: KeyKind::String,
            key_size: layout.need("PreparedStatement.plansource")? as usize,
            entry_size: layout.need("PreparedStatement.prepare_time")? as usize + size_of::<i64>(),
        };
        Ok(Self(Some(Locations {
            table,
            unnamed,
            shape,
            source_text: layout.need("CachedPlanSource.query_string")?,
            source_magic: layout.need("CACHEDPLANSOURCE_MAGIC")?,
        })))
    }

    /// Up to `limit` bytes of the text that the backend has under this name now, and whether it goes on.
    ///
    /// The name and the text are in the database's encoding, and an empty name is the unnamed statement's.
    /// After `PREPARE`, the text is the whole request that held that command. It is `None` if there is no
    /// such statement, if it is replaced while it is read, or if this server's cannot be found.
    pub fn text(&self, memory: ProcessMemory, name: &[u8], limit: usize) -> Option<(Vec<u8>, bool)> {
        let locations = self.0.as_ref()?;
        if name.is_empty() {
            locations.unnamed_text(memory, limit)
        } else {
            locations.named(memory, name, limit).map(|named| (named.text, named.is_cut))
        }
    }

    /// Like [`Self::text`] for a name that is not empty, with the time at which the statement was prepared.
    pub fn named(&self, memory: ProcessMemory, name: &[u8], limit: usize) -> Option<NamedStatement> {
        self.0.as_ref()?.named(memory, name, limit)
    }
}

impl Locations {
    fn named(&self, memory: ProcessMemory, name: &[u8], limit: usize) -> Option<NamedStatement> {
        let fill = |address, into: &mut [u8]| memory.fill(address, into);
        let bucket = Bucket::of(&fill, memory.follow(self.table, 0)?, self.shape, name)?;
        let entry = bucket.entry()?;
        let source = u64::from_ne_bytes(*entry.get(self.shape.key_size..)?.first_chunk()?);
        let (text, is_cut) = self.text_of(memory, source, limit)?;
        let prepared_at = Timestamp::from_server(i64::from_ne_bytes(*entry.last_chunk()?))?;
        // Had the statement been dropped meanwhile, its memory might have gone to another.
        (bucket.entry()? == entry).then_some(NamedStatement { text, is_cut, prepared_at })
    }

    /// Each unnamed statement tends to get the memory of the one before, and nothing else tells them
    /// apart. So a text counts only if it reads the same twice.
    fn unnamed_text(&self, memory: ProcessMemory, limit: usize) -> Option<(Vec<u8>, bool)> {
        let read = || self.text_of(memory, memory.follow(self.unnamed?, 0)?, limit);
        let text = read()?;
        (read()? == text).then_some(text)
    }

    /// The text of the `CachedPlanSource` at `source`, unless that has been dropped by the time it is read.
    fn text_of(&self, memory: ProcessMemory, source: u64, limit: usize) -> Option<(Vec<u8>, bool)> {
        let text = memory.string(memory.follow(source, self.source_text)?, limit)?;
        (memory.value::<u32>(source)? == self.source_magic).then_some(text)
    }
}
