//! Finds the server's `static` variables. A stripped binary has no names for them, so each is
//! taken from the machine code of a small exported function that uses it. A function that does not
//! look as expected yields nothing, never a guess.

use yagpcc_common::Interconnect;

use super::{
    code::{self, Code, Read, sole},
    interconnect::HandleList,
    probed::{Address, Binary},
};
use crate::layout::{Lacking, Layout};

/// The server's `PQ_SEND_BUFFER_SIZE`.
const SEND_BUFFER_SIZE: u32 = 8192;
/// Where `ic_statistics` has its count of active connections: after six fields of 64 bits.
const ACTIVE_CONNECTIONS_OFFSET: u64 = 48;

/// Finds variables in one server's files.
pub struct Statics<'a> {
    pub binary: &'a Binary,
    pub layout: &'a Layout,
}

/// Finds `ic_statistics` from a function that returns its count of active connections, and does nothing else.
pub fn statistics_behind(accessor: &dyn Code) -> Option<u64> {
    let [Read { address, width: 4 }] = accessor.reads()[..] else { return None };
    address.checked_sub(ACTIVE_CONNECTIONS_OFFSET)
}

fn not_in_code(name: &str, function: &str) -> Lacking {
    Lacking(format!("{name} has no symbol and cannot be told from the code of {function}"))
}

impl Statics<'_> {
    /// The variable by its symbol, or else as `pick` finds it in the code of `function`.
    fn find(
        &self,
        name: &str,
        function: &str,
        pick: impl Fn(&dyn Code) -> Option<u64>,
    ) -> Result<Address, Lacking> {
        if let Ok(address) = self.binary.address(name) {
            return Ok(address);
        }
        let (file, symbol) = self.binary.definition(function)?;
        let found = code::decode(&self.binary.files[file], symbol).and_then(|code| pick(&*code));
        found.map(|linked| Address { file, linked }).ok_or_else(|| not_in_code(name, function))
    }

    /// The address of `callee` in the file that has `caller`.
    fn beside(&self, caller: &str, callee: &str) -> Option<u64> {
        let (file, _) = self.binary.definition(caller).ok()?;
        Some(self.binary.files[file].symbol(callee)?.address)
    }

    pub fn my_status_entry(&self) -> Result<Address, Lacking> {
        self.find("MyBEEntry", "pgstat_report_xact_timestamp", |code| code.first_read(8))
    }

    pub fn database_encoding(&self) -> Result<Address, Lacking> {
        self.find("DatabaseEncoding", "GetDatabaseEncoding", |code| code.first_read(8))
    }

    pub fn outer_user(&self) -> Result<Address, Lacking> {
        self.find("OuterUserId", "GetOuterUserId", |code| code.first_read(4))
    }

    /// Finds `MyQueueId`. The only other variable that the function reads is the flag that says whether it is valid.
    pub fn resource_queue(&self) -> Result<Address, Lacking> {
        self.find("MyQueueId", "GetResQueueId", |code| code.first_read(4))
    }

    pub fn error_depth(&self) -> Result<Address, Lacking> {
        self.find("errordata_stack_depth", "geterrcode", |code| code.first_read(4))
    }

    pub fn error_stack(&self) -> Result<Address, Lacking> {
        let field = self.layout.need("ErrorData.sqlerrcode")?;
        self.find("errordata", "geterrcode", |code| code.array_with_returned_field(field.into()))
    }

    pub fn receive_pointer(&self) -> Result<Address, Lacking> {
        // It is the one variable that the function advances.
        self.find("PqRecvPointer", "pq_getbyte", |code| sole(code.writes()))
    }

    pub fn receive_buffer(&self) -> Result<Address, Lacking> {
        self.find("PqRecvBuffer", "pq_peekbyte", |code| code.indexed_bytes())
    }

    /// Finds `ic_statistics`.
    pub fn interconnect_statistics(&self) -> Result<Address, Lacking> {
        let Some(module) = self.binary.interconnect_module()? else {
            return self.find("ic_statistics", "getActiveMotionConns", statistics_behind);
        };
        let from_code = module.statistics.map(|linked| Address { file: module.file, linked });
        let found = self.binary.address("ic_statistics").ok().or(from_code);
        found.ok_or_else(|| not_in_code("ic_statistics", "interconnect.so"))
    }

    /// Finds the list of open interconnects. `TeardownInterconnect` begins by looking for its argument there.
    pub fn open_interconnects(&self) -> Result<HandleList<Address>, Lacking> {
        let Some(module) = self.binary.interconnect_module()? else {
            let head =
                self.find("open_interconnect_handles", "TeardownInterconnect", |code| code.first_read(8))?;
            return Ok(HandleList { head, next: Interconnect::NEXT });
        };
        let Some(HandleList { head, next }) = module.handles else {
            return Err(Lacking(
                "open_interconnect_handles cannot be told from the code of interconnect.so".into(),
            ));
        };
        Ok(HandleList { head: Address { file: module.file, linked: head }, next })
    }

    /// Finds the table of prepared statements. `FetchPreparedStatement` begins by asking whether there is one.
    pub fn prepared_queries(&self) -> Result<Address, Lacking> {
        self.find("prepared_queries", "FetchPreparedStatement", |code| code.first_read(8))
    }

    /// Finds the unnamed prepared statement. `drop_unnamed_stmt` clears the variable and passes what it
    /// held to `DropCachedPlan`, and an optimizing compiler inlines that into the main loop.
    pub fn unnamed_statement(&self) -> Result<Address, Lacking> {
        self.find("unnamed_stmt_psrc", "PostgresMain", |code| {
            code.variable_handed_to(self.beside("PostgresMain", "DropCachedPlan")?)
        })
    }

    /// Whether the function reaches each of these offsets from some pointer; `None` if its code
    /// cannot be read.
    pub fn uses_fields(&self, function: &str, offsets: &[u32]) -> Option<bool> {
        let (file, symbol) = self.binary.definition(function).ok()?;
        let used = code::decode(&self.binary.files[file], symbol)?.field_offsets();
        Some(offsets.iter().all(|&offset| used.contains(&offset.into())))
    }

    /// Finds `PqSendBuffer`, in which `pq_init` stores what `MemoryContextAlloc` returned.
    pub fn send_buffer(&self) -> Result<Address, Lacking> {
        self.find("PqSendBuffer", "pq_init", |code| {
            code.allocation_stored_in(self.beside("pq_init", "MemoryContextAlloc")?, SEND_BUFFER_SIZE)
        })
    }

    /// The lower of `PqSendStart` and `PqSendPointer`, and the distance to the other.
    pub fn send_marks(&self) -> Result<(Address, u32), Lacking> {
        if let Ok(pointer) = self.binary.address("PqSendPointer") {
            return Ok((pointer, 0));
        }
        self.compared_send_marks()
            .ok_or_else(|| Lacking("PqSendPointer has no symbol and cannot be told from the code".into()))
    }

    /// The address of the function that says whether the send buffer holds anything.
    fn is_send_pending_function(&self) -> Option<Address> {
        let method = || {
            // The executable may have a copy of the variable, but not its initial value.
            let (index, _) = self.binary.definition("pq_init").ok()?;
            let file = &self.binary.files[index];
            let table = file.pointer(file.symbol("PqCommMethods")?.address)?;
            let offset = self.layout.get("PQcommMethods.is_send_pending")?;
            Some(Address { file: index, linked: file.pointer(table.checked_add(offset.into())?)? })
        };
        // Before PostgreSQL 9.5 it was a function of its own.
        method().or_else(|| self.binary.address("pq_is_send_pending").ok())
    }

    /// [`Self::send_marks`] from the code of that function, which compares the two and reads nothing else.
    fn compared_send_marks(&self) -> Option<(Address, u32)> {
        let function = self.is_send_pending_function()?;
        let code = code::decode_accessor(&self.binary.files[function.file], function.linked)?;
        let [Read { address: first, width: 4 | 8 }, Read { address: second, width: 4 | 8 }] =
            code.reads()[..]
        else {
            return None;
        };
        let distance = u32::try_from(first.abs_diff(second)).ok().filter(|&distance| distance >= 4)?;
        Some((Address { file: function.file, linked: first.min(second) }, distance))
    }
}
