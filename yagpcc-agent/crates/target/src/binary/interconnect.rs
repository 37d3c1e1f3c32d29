//! Finds the interconnect of Cloudberry, which is a loadable module whose functions may all be hidden.
//!
//! The module has one table of functions, a `MotionIPCLayer`, for each type of interconnect, and the server
//! calls it only through those. `_PG_init`, which a module cannot hide, hands the tables to the server.

use super::{
    code::{self, Code, sole},
    functions::Functions,
    object_file::{Elf, ObjectFile, Symbol},
    statics::statistics_behind,
};
use crate::layout::{Lacking, Layout};

/// The function that the server calls in a module that it has loaded.
pub const INIT_FUNCTION: &str = "_PG_init";

/// The server's `TUPLE_CHUNK_HEADER_SIZE`.
const CHUNK_HEADER_BYTES: u32 = 4;
/// The size of a node in the list of open interconnects is at most this.
const MAX_HANDLE_BYTES: u32 = 64;

/// The list of a process's open interconnects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HandleList<A> {
    /// The address of the variable that points to the first node.
    pub head: A,
    /// The offset at which a node points to the next.
    pub next: u32,
}

/// What an interconnect's module has been found to hold. Every address is as linked.
#[derive(Debug)]
pub struct InterconnectModule {
    /// Its place among the server's files.
    pub file: usize,
    /// The address of each table.
    pub tables: Vec<u64>,
    /// The address of each function that tears an interconnect down, without repeats.
    pub teardowns: Vec<u64>,
    /// The address of `ic_statistics`.
    pub statistics: Option<u64>,
    pub handles: Option<HandleList<u64>>,
    /// The size of a datagram's header, whose struct is in no installed header file.
    pub header_size: Option<u32>,
}

/// What is needed of one `MotionIPCLayer`.
struct Table {
    address: u64,
    is_udp: bool,
    max_chunk_size: Symbol,
    teardown: Symbol,
    /// Some versions have this function only for UDP.
    active_connections: Option<Symbol>,
}

/// The offsets in a `MotionIPCLayer`.
struct TableLayout {
    kind: u32,
    max_chunk_size: u32,
    teardown: u32,
    active_connections: u32,
    /// The `kind` of the table for UDP.
    udp_kind: u32,
}

impl TableLayout {
    fn new(layout: &Layout) -> Result<Self, Lacking> {
        Ok(Self {
            kind: layout.need("MotionIPCLayer.ic_type")?,
            max_chunk_size: layout.need("MotionIPCLayer.GetMaxTupleChunkSize")?,
            teardown: layout.need("MotionIPCLayer.TeardownInterconnect")?,
            active_connections: layout.need("MotionIPCLayer.GetActiveMotionConns")?,
            udp_kind: layout.need("INTERCONNECT_TYPE_UDPIFC")?,
        })
    }
}

struct ModuleReader<'a> {
    file: &'a ObjectFile,
    functions: Functions<'a>,
    layout: TableLayout,
}

impl ModuleReader<'_> {
    /// The table at `address`. It is one only if it begins with a type, and each slot from its first function
    /// to its teardown leads to the start of a function.
    fn table_at(&self, address: u64) -> Option<Table> {
        let layout = &self.layout;
        let field = |offset: u32| address.wrapping_add(offset.into());
        let function = |offset: u32| self.functions.starting_at(self.file.pointer(field(offset))?);
        let is_whole =
            (layout.max_chunk_size..layout.teardown).step_by(8).all(|offset| function(offset).is_some());
        if !is_whole || function(layout.max_chunk_size.wrapping_sub(8)).is_some() {
            return None;
        }
        let kind = self.file.bytes(field(layout.kind), 4)?;
        Some(Table {
            address,
            is_udp: kind == layout.udp_kind.to_le_bytes(),
            max_chunk_size: function(layout.max_chunk_size)?,
            teardown: function(layout.teardown)?,
            active_connections: function(layout.active_connections),
        })
    }

    fn tables(&self) -> Option<Vec<Table>> {
        let mut addresses = code::decode(self.file, self.file.symbol(INIT_FUNCTION)?)?.addresses_taken();
        addresses.sort_unstable();
        addresses.dedup();
        Some(addresses.into_iter().filter_map(|address| self.table_at(address)).collect())
    }

    /// Decodes a function that must call nothing.
    fn leaf(&self, function: Symbol) -> Option<Box<dyn Code + '_>> {
        code::decode(self.file, function).filter(|code| code.callees().is_empty())
    }

    /// A teardown begins by calling `find_interconnect_handle`, which walks the list and does nothing else.
    fn handles(&self, teardown: Symbol) -> Option<HandleList<u64>> {
        let first_callee = *code::decode(self.file, teardown)?.callees().first()?;
        let search = self.leaf(self.functions.starting_at(first_callee)?)?;
        let head = sole(search.reads()).filter(|read| read.width == 8)?.address;
        // A node's first field is what is searched for.
        let next = sole(search.field_offsets().into_iter().filter(|&offset| offset != 0))?;
        Some(HandleList { head, next: u32::try_from(next).ok().filter(|&next| next < MAX_HANDLE_BYTES)? })
    }

    /// The largest chunk is `Gp_max_packet_size` less the datagram's header and the chunk's own.
    fn header_size(&self, max_chunk_size: Symbol) -> Option<u32> {
        let [overhead] = self.leaf(max_chunk_size)?.subtrahends()[..] else { return None };
        overhead.checked_sub(CHUNK_HEADER_BYTES)
    }
}

impl InterconnectModule {
    /// Reads the module that is the server's file number `index`.
    pub(super) fn read<'a>(
        index: usize,
        file: &ObjectFile,
        elf: &'a Elf<'a>,
        layout: &Layout,
    ) -> Result<Self, Lacking> {
        let unknown = || Lacking("the tables of functions in interconnect.so cannot be found".into());
        let functions = Functions::new(elf).ok_or_else(unknown)?;
        let reader = ModuleReader { file, functions, layout: TableLayout::new(layout)? };
        let tables = reader.tables().ok_or_else(unknown)?;
        let [udp] = tables.iter().filter(|table| table.is_udp).collect::<Vec<_>>()[..] else {
            return Err(unknown());
        };
        let mut teardowns: Vec<_> = tables.iter().map(|table| table.teardown.address).collect();
        teardowns.sort_unstable();
        teardowns.dedup();
        let accessor = udp.active_connections.and_then(|function| reader.leaf(function));
        Ok(Self {
            file: index,
            tables: tables.iter().map(|table| table.address).collect(),
            teardowns,
            statistics: accessor.and_then(|code| statistics_behind(&*code)),
            handles: reader.handles(udp.teardown),
            header_size: reader.header_size(udp.max_chunk_size),
        })
    }
}
