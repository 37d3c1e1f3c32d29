//! Finds the server's `static` variables. A stripped binary has no names for them, so each is
//! taken from the machine code of a small exported function that uses it. A function that does not
//! look as expected yields nothing, never a guess.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::{code::writes_any, executable::Executable};
use crate::layout::{Lacking, Layout};

/// The most that is decoded of a function.
const MAX_FUNCTION_BYTES: u64 = 4096;
/// The most that is decoded of `PostgresMain`, into which the handling of most messages is inlined.
const MAX_MAIN_LOOP_BYTES: u64 = 128 << 10;
/// How many instructions before its call of `DropCachedPlan` are taken for `drop_unnamed_stmt`.
const DROP_INSTRUCTIONS: usize = 8;
/// How much is decoded of `socket_is_send_pending`, which is one comparison and has no symbol to give its size.
const ACCESSOR_SIZE: u64 = 48;
/// The server's `PQ_SEND_BUFFER_SIZE`.
const SEND_BUFFER_SIZE: u32 = 8192;

/// Where an executable that is not position independent has its variables.
const FIXED_ADDRESSES: std::ops::Range<u64> = 0x40_0000..1 << 31;

/// Finds variables in one executable. Every address that it gives is as linked.
pub struct Statics<'a> {
    pub executable: &'a Executable,
    pub layout: &'a Layout,
}

/// Where `ic_statistics` has its count of active connections: after six fields of 64 bits.
const ACTIVE_CONNECTIONS_OFFSET: u64 = 48;

fn is_store(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Mov && instruction.op0_kind() == OpKind::Memory
}

/// The address and width of each variable that the code reads.
fn reads(code: &[Instruction]) -> impl Iterator<Item = (u64, usize)> {
    code.iter()
        .filter(|instruction| {
            instruction.is_ip_rel_memory_operand()
                && instruction.mnemonic() != Mnemonic::Lea
                && !is_store(instruction)
        })
        .map(|instruction| (instruction.ip_rel_memory_address(), instruction.memory_size().size()))
}

/// The address of the first variable of this width that the code reads.
fn first_read(code: &[Instruction], width: usize) -> Option<u64> {
    reads(code).find(|&(_, size)| size == width).map(|(address, _)| address)
}

/// The one address among these, however often it comes. With two, another function has been inlined.
fn sole_address(mut addresses: impl Iterator<Item = u64>) -> Option<u64> {
    let first = addresses.next()?;
    addresses.all(|other| other == first).then_some(first)
}

/// The arrays that the code indexes, with or without position independence. Those that are looked
/// for start out as zeros, which tells them from the strings of an inlined error report.
fn arrays(executable: &Executable, code: &[Instruction]) -> impl Iterator<Item = u64> {
    let addresses = code.iter().filter_map(|instruction| {
        if instruction.mnemonic() == Mnemonic::Lea && instruction.is_ip_rel_memory_operand() {
            return Some(instruction.ip_rel_memory_address());
        }
        // The decoder keeps a jump's target where it keeps a displacement.
        let is_absolute = instruction.op1_kind() == OpKind::Memory && !instruction.is_ip_rel_memory_operand();
        let address = instruction.memory_displacement64();
        (is_absolute && FIXED_ADDRESSES.contains(&address)).then_some(address)
    });
    addresses.filter(|&address| executable.is_zeroed(address))
}

/// The variable in which the code after a call stores the pointer that the call returned.
fn result_stored_in(after_call: &[Instruction]) -> Option<u64> {
    let mut holders = vec![Register::RAX];
    for instruction in after_call {
        if !matches!(instruction.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch) {
            return None;
        }
        let moves_result = instruction.mnemonic() == Mnemonic::Mov
            && instruction.op1_kind() == OpKind::Register
            && holders.contains(&instruction.op1_register());
        if moves_result && instruction.is_ip_rel_memory_operand() {
            return Some(instruction.ip_rel_memory_address());
        }
        holders.retain(|&holder| !writes_any(instruction, &[holder]));
        if moves_result && instruction.op0_kind() == OpKind::Register {
            holders.push(instruction.op0_register());
        }
    }
    None
}

/// The variable that the code before a call loads as the first argument, and then overwrites.
fn argument_taken_from(before_call: &[Instruction]) -> Option<u64> {
    let position = before_call.iter().rposition(|instruction| writes_any(instruction, &[Register::RDI]))?;
    let (load, after_load) = before_call[position..].split_first()?;
    let (variable, 8) = reads(std::slice::from_ref(load)).next()? else { return None };
    let overwrites = |instruction: &Instruction| {
        is_store(instruction)
            && instruction.is_ip_rel_memory_operand()
            && instruction.ip_rel_memory_address() == variable
    };
    after_load.iter().any(overwrites).then_some(variable)
}

impl Statics<'_> {
    fn decode(&self, address: u64, size: u64) -> Option<Vec<Instruction>> {
        if !self.executable.is_x86 {
            return None;
        }
        let bytes = self.executable.bytes(address, usize::try_from(size).ok()?)?;
        Some(Decoder::with_ip(64, &bytes, address, DecoderOptions::NONE).into_iter().collect())
    }

    /// The variable by its symbol, or else as `pick` finds it in the code of `function`.
    fn find(
        &self,
        name: &str,
        function: &str,
        pick: impl Fn(&[Instruction]) -> Option<u64>,
    ) -> Result<u64, Lacking> {
        self.find_within(name, function, MAX_FUNCTION_BYTES, pick)
    }

    /// Like [`Self::find`], with the most that is decoded of the function.
    fn find_within(
        &self,
        name: &str,
        function: &str,
        max_bytes: u64,
        pick: impl Fn(&[Instruction]) -> Option<u64>,
    ) -> Result<u64, Lacking> {
        if let Ok(symbol) = self.executable.symbol(name) {
            return Ok(symbol.address);
        }
        let symbol = self.executable.symbol(function)?;
        let found = self.decode(symbol.address, symbol.size.min(max_bytes)).and_then(|code| pick(&code));
        found.ok_or_else(|| {
            Lacking(format!("{name} has no symbol and cannot be told from the code of {function}"))
        })
    }

    pub fn my_status_entry(&self) -> Result<u64, Lacking> {
        self.find("MyBEEntry", "pgstat_report_xact_timestamp", |code| first_read(code, 8))
    }

    pub fn database_encoding(&self) -> Result<u64, Lacking> {
        self.find("DatabaseEncoding", "GetDatabaseEncoding", |code| first_read(code, 8))
    }

    pub fn error_depth(&self) -> Result<u64, Lacking> {
        self.find("errordata_stack_depth", "geterrcode", |code| first_read(code, 4))
    }

    pub fn error_stack(&self) -> Result<u64, Lacking> {
        let field = u64::from(self.layout.need("ErrorData.sqlerrcode")?);
        self.find("errordata", "geterrcode", |code| {
            let mut loads = code.iter().filter(|instruction| {
                instruction.mnemonic() == Mnemonic::Mov && instruction.op0_register() == Register::EAX
            });
            let displacement = loads
                .rfind(|instruction| {
                    instruction.op1_kind() == OpKind::Memory && !instruction.is_ip_rel_memory_operand()
                })?
                .memory_displacement64();
            let array = arrays(self.executable, code).next()?;
            // Without position independence the field's offset is part of the address. With it,
            // seeing the offset proves both the array's start and the layout.
            if displacement == array {
                array.checked_sub(field)
            } else {
                (displacement == field).then_some(array)
            }
        })
    }

    pub fn receive_pointer(&self) -> Result<u64, Lacking> {
        // It is the one variable that the function advances.
        self.find("PqRecvPointer", "pq_getbyte", |code| {
            let stores = code
                .iter()
                .filter(|instruction| is_store(instruction) && instruction.is_ip_rel_memory_operand());
            sole_address(stores.map(Instruction::ip_rel_memory_address))
        })
    }

    pub fn receive_buffer(&self) -> Result<u64, Lacking> {
        self.find("PqRecvBuffer", "pq_peekbyte", |code| sole_address(arrays(self.executable, code)))
    }

    /// Finds `ic_statistics`. `getActiveMotionConns` returns one of its fields, and does nothing else.
    pub fn interconnect_statistics(&self) -> Result<u64, Lacking> {
        self.find("ic_statistics", "getActiveMotionConns", |code| match reads(code).collect::<Vec<_>>()[..] {
            [(field, 4)] => field.checked_sub(ACTIVE_CONNECTIONS_OFFSET),
            _ => None,
        })
    }

    /// Finds the list of open interconnects. `TeardownInterconnect` begins by looking for its argument there.
    pub fn open_interconnects(&self) -> Result<u64, Lacking> {
        self.find("open_interconnect_handles", "TeardownInterconnect", |code| first_read(code, 8))
    }

    /// Finds the table of prepared statements. `FetchPreparedStatement` begins by asking whether there is one.
    pub fn prepared_queries(&self) -> Result<u64, Lacking> {
        self.find("prepared_queries", "FetchPreparedStatement", |code| first_read(code, 8))
    }

    /// Finds the unnamed prepared statement. `drop_unnamed_stmt` clears the variable and passes what it
    /// held to `DropCachedPlan`, and an optimizing compiler inlines that into the main loop.
    pub fn unnamed_statement(&self) -> Result<u64, Lacking> {
        self.find_within("unnamed_stmt_psrc", "PostgresMain", MAX_MAIN_LOOP_BYTES, |code| {
            let drop_plan = self.executable.symbol("DropCachedPlan").ok()?.address;
            sole_address(code.windows(DROP_INSTRUCTIONS + 1).filter_map(|window| {
                let (call, before_call) = window.split_last()?;
                if call.near_branch_target() == drop_plan { argument_taken_from(before_call) } else { None }
            }))
        })
    }

    /// Whether the function reaches each of these offsets from some register; `None` if its code
    /// cannot be read.
    pub fn uses_fields(&self, function: &str, offsets: &[u32]) -> Option<bool> {
        let symbol = self.executable.symbol(function).ok()?;
        let code = self.decode(symbol.address, symbol.size.min(MAX_FUNCTION_BYTES))?;
        let reaches = |instruction: &Instruction, offset: u32| {
            !matches!(instruction.memory_base(), Register::None | Register::RSP)
                && instruction.memory_displacement64() == u64::from(offset)
        };
        Some(offsets.iter().all(|&offset| code.iter().any(|instruction| reaches(instruction, offset))))
    }

    /// Finds `PqSendBuffer`, in which `pq_init` stores what `MemoryContextAlloc` returned.
    pub fn send_buffer(&self) -> Result<u64, Lacking> {
        let allocate = self.executable.symbol("MemoryContextAlloc")?.address;
        self.find("PqSendBuffer", "pq_init", |code| {
            // Where that function is inlined, the call of the allocator is told by the size it asks for.
            let asks_for_buffer = |instruction: &Instruction| {
                instruction.mnemonic() == Mnemonic::Mov
                    && instruction.op0_register() == Register::ESI
                    && instruction.op1_kind() == OpKind::Immediate32
                    && instruction.immediate32() == SEND_BUFFER_SIZE
            };
            let start = code
                .iter()
                .position(|instruction| instruction.near_branch_target() == allocate)
                .or_else(|| code.iter().position(asks_for_buffer))?;
            let call = start
                + code[start..].iter().position(|instruction| instruction.mnemonic() == Mnemonic::Call)?;
            result_stored_in(&code[call + 1..])
        })
    }

    /// The lower of `PqSendStart` and `PqSendPointer`, and the distance to the other.
    pub fn send_marks(&self) -> Result<(u64, u32), Lacking> {
        if let Ok(pointer) = self.executable.symbol("PqSendPointer") {
            return Ok((pointer.address, 0));
        }
        self.compared_send_marks()
            .ok_or_else(|| Lacking("PqSendPointer has no symbol and cannot be told from the code".into()))
    }

    /// The address of the function that says whether the send buffer holds anything.
    fn is_send_pending_function(&self) -> Option<u64> {
        let executable = self.executable;
        let method = || {
            let table = executable.pointer(executable.symbol("PqCommMethods").ok()?.address)?;
            let offset = self.layout.get("PQcommMethods.is_send_pending")?;
            executable.pointer(table.checked_add(offset.into())?)
        };
        // Before PostgreSQL 9.5 it was a function of its own.
        method().or_else(|| Some(executable.symbol("pq_is_send_pending").ok()?.address))
    }

    /// [`Self::send_marks`] from the code of that function, which compares the two and reads nothing else.
    fn compared_send_marks(&self) -> Option<(u64, u32)> {
        let code = self.decode(self.is_send_pending_function()?, ACCESSOR_SIZE)?;
        let body = code.split(|instruction| instruction.mnemonic() == Mnemonic::Ret).next()?;
        let [(first, 4 | 8), (second, 4 | 8)] = reads(body).collect::<Vec<_>>()[..] else { return None };
        let distance = u32::try_from(first.abs_diff(second)).ok().filter(|&distance| distance >= 4)?;
        Some((first.min(second), distance))
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;
    use crate::{binary::probed::Binary, layout::Layouts};

    /// conda-forge's builds keep their symbols, which say what the code should have led to.
    #[test]
    fn the_code_leads_where_the_symbol_table_does() {
        let hidden = "MyBEEntry DatabaseEncoding errordata errordata_stack_depth PqRecvPointer PqRecvBuffer PqSendBuffer \
            prepared_queries unnamed_stmt_psrc PqSendPointer";
        for major in [12, 18] {
            let path = yagpcc_tests::tools::postgres_prefix(major).join("bin/postgres");
            let file = File::open(path).expect("`cargo xtask test` installs this server");
            let whole = Binary::open(&file, |_| true).unwrap();
            let stripped =
                Binary::open(&file, |name| !hidden.split(' ').any(|hidden| hidden == name)).unwrap();
            let layouts = Layouts::load(&[]).unwrap();
            let statics = Statics {
                executable: &stripped.executable,
                layout: layouts.find("postgresql", &major.to_string()).unwrap(),
            };
            let named = |name| whole.executable.symbol(name).unwrap().address;

            let found = [
                statics.database_encoding(),
                statics.error_stack(),
                statics.error_depth(),
                statics.receive_pointer(),
                statics.receive_buffer(),
                statics.send_buffer(),
                statics.prepared_queries(),
                statics.unnamed_statement(),
            ];
            assert!(
                found.into_iter().map(Result::unwrap).eq(hidden.split(' ').skip(1).take(8).map(named)),
                "{major}"
            );
            let start = named("PqSendStart");
            let pointer = named("PqSendPointer");
            let (lower, distance) = statics.send_marks().unwrap();
            assert_eq!((lower, lower + u64::from(distance)), (start.min(pointer), start.max(pointer)));
            // It is exported since PostgreSQL 14.
            assert!(major >= 14 || statics.my_status_entry().unwrap() == named("MyBEEntry"));
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn inlined_code_leads_to_the_right_variable_or_to_none() {
        let source = r#"
            variable PqSendStart, 8; variable PqRecvBuffer, 8192; variable PqSendPointer, 8
            variable PqSendBuffer, 8; variable PqRecvPointer, 4; variable PqRecvLength, 4; variable other, 8
            .pushsection .rodata; message: .string "unexpected EOF"; .popsection
            exported MemoryContextAlloc; ret; end MemoryContextAlloc
            exported pq_init
                call [rbx]; mov [rip + other], rax
                mov esi, 8192; call [rax]; mov rbx, rax; xor eax, eax; mov [rip + other], rax
                test rbx, rbx; jz 1f; mov [rip + PqSendBuffer], rbx; 1: ret
            end pq_init
            exported pq_is_send_pending
                endbr64; mov rax, [rip + PqSendPointer]; cmp [rip + PqSendStart], rax; setb al; ret
            end pq_is_send_pending
            exported pq_peekbyte; lea rdi, [rip + message]; lea rdx, [rip + PqRecvBuffer]; ret; end pq_peekbyte
            exported pq_getbyte; mov [rip + PqRecvLength], eax; mov [rip + PqRecvPointer], edx; ret; end pq_getbyte"#;
        let assemble = crate::binary::tests::assemble;
        let whole = assemble(source, &[]);
        let named = |name| whole.executable.symbol(name).unwrap().address;
        let stripped = assemble(source, &["PqSendBuffer", "PqSendPointer", "PqRecvBuffer", "PqRecvPointer"]);
        let layouts = Layouts::load(&[]).unwrap();
        let statics =
            Statics { executable: &stripped.executable, layout: layouts.find("postgresql", "18").unwrap() };

        assert_eq!(statics.send_buffer().unwrap(), named("PqSendBuffer"));
        assert_eq!(statics.send_marks().unwrap(), (named("PqSendStart"), 8200));
        assert_eq!(statics.receive_buffer().unwrap(), named("PqRecvBuffer"));
        assert!(statics.receive_pointer().is_err());
    }
}
