//! Reads x86-64 code, in which an instruction has the whole address of the variable that it uses.

use std::ops::Range;

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};

use super::{Code, Read, sole};
use crate::binary::object_file::ObjectFile;

/// Where an executable that is not position independent has its variables.
const FIXED_ADDRESSES: Range<u64> = 0x40_0000..1 << 31;
/// How many instructions before a call are searched for the load of its argument.
const ARGUMENT_INSTRUCTIONS: usize = 8;
/// The sizes that a stub in the PLT can have.
const STUB_BYTES: [usize; 2] = [16, 8];

pub fn instructions(address: u64, bytes: &[u8]) -> Vec<Instruction> {
    Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).into_iter().collect()
}

/// The addresses that these consecutive instructions take up.
pub fn extent(instructions: &[Instruction]) -> Range<u64> {
    instructions.first().map_or(0, Instruction::ip)..instructions.last().map_or(0, Instruction::next_ip)
}

const fn is_write(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

/// Whether the instruction may change any part of these 64-bit registers.
pub fn writes_any(instruction: &Instruction, registers: &[Register]) -> bool {
    let mut factory = InstructionInfoFactory::new();
    let mut used = factory.info(instruction).used_registers().iter();
    used.any(|used| is_write(used.access()) && registers.contains(&used.register().full_register()))
}

pub fn writes_outside_stack(instruction: &Instruction) -> bool {
    let mut factory = InstructionInfoFactory::new();
    let mut used = factory.info(instruction).used_memory().iter();
    used.any(|used| is_write(used.access()) && used.base() != Register::RSP)
}

pub fn is_indirect(instruction: &Instruction) -> bool {
    matches!(instruction.flow_control(), FlowControl::IndirectCall | FlowControl::IndirectBranch)
}

fn is_store(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Mov && instruction.op0_kind() == OpKind::Memory
}

/// The address in an operand that is relative to the instruction.
pub fn relative_address(instruction: &Instruction) -> Option<u64> {
    instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address())
}

/// The function of the same file that the PLT stub at `address` leads to.
fn stub_target(file: &ObjectFile, address: u64) -> Option<u64> {
    let bytes = STUB_BYTES.into_iter().find_map(|size| file.bytes(address, size))?;
    let jump =
        instructions(address, &bytes).into_iter().find(|first| first.mnemonic() != Mnemonic::Endbr64)?;
    file.linkage.got_target(relative_address(&jump).filter(|_| is_indirect(&jump))?)
}

/// Where a call or a jump goes. For a function of another file, that is its stub in the PLT.
pub fn branch_target(file: &ObjectFile, instruction: &Instruction) -> Option<u64> {
    // With `-fno-plt` the code goes through the GOT by itself.
    if is_indirect(instruction) {
        return file.linkage.got_target(relative_address(instruction)?);
    }
    match instruction.near_branch_target() {
        0 => None,
        stub if file.linkage.is_in_plt(stub) => stub_target(file, stub).or(Some(stub)),
        target => Some(target),
    }
}

/// Where a call or a jump goes, unless it stays inside `function`.
pub fn target_outside(file: &ObjectFile, instruction: &Instruction, function: &Range<u64>) -> Option<u64> {
    branch_target(file, instruction).filter(|target| !function.contains(target))
}

pub fn second_arguments(start: u64, bytes: &[u8]) -> Vec<u64> {
    let argument = |instruction: &Instruction| match (instruction.mnemonic(), instruction.op0_register()) {
        (Mnemonic::Lea, Register::RSI) => relative_address(instruction),
        (Mnemonic::Mov, Register::ESI) => {
            instruction.try_immediate(1).ok().filter(|address| FIXED_ADDRESSES.contains(address))
        }
        _ => None,
    };
    instructions(start, bytes).iter().filter_map(argument).collect()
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

/// One decoded function.
pub struct Function<'a> {
    file: &'a ObjectFile,
    code: Vec<Instruction>,
}

impl<'a> Function<'a> {
    pub fn new(file: &'a ObjectFile, address: u64, bytes: &[u8]) -> Self {
        Self { file, code: instructions(address, bytes) }
    }

    fn read_by(&self, instruction: &Instruction) -> Option<Read> {
        let address = relative_address(instruction)?;
        if instruction.mnemonic() == Mnemonic::Lea
            || is_store(instruction)
            || self.file.linkage.is_in_got(address)
        {
            return None;
        }
        Some(Read { address, width: instruction.memory_size().size() })
    }

    /// The arrays that it indexes, with or without position independence. Those that are looked
    /// for start out as zeros, which tells them from the strings of an inlined error report.
    fn arrays(&self) -> impl Iterator<Item = u64> {
        let addresses = self.code.iter().filter_map(|instruction| {
            if instruction.mnemonic() == Mnemonic::Lea && instruction.is_ip_rel_memory_operand() {
                return Some(instruction.ip_rel_memory_address());
            }
            // The decoder keeps a jump's target where it keeps a displacement.
            let is_absolute =
                instruction.op1_kind() == OpKind::Memory && !instruction.is_ip_rel_memory_operand();
            let address = instruction.memory_displacement64();
            (is_absolute && FIXED_ADDRESSES.contains(&address)).then_some(address)
        });
        addresses.filter(|&address| self.file.is_zeroed(address))
    }

    /// The variable that the code before a call loads as the first argument, and then overwrites.
    fn argument_taken_from(&self, before_call: &[Instruction]) -> Option<u64> {
        let position =
            before_call.iter().rposition(|instruction| writes_any(instruction, &[Register::RDI]))?;
        let (load, after_load) = before_call[position..].split_first()?;
        let variable = self.read_by(load).filter(|read| read.width == 8)?.address;
        let overwrites = |instruction: &Instruction| {
            is_store(instruction) && relative_address(instruction) == Some(variable)
        };
        after_load.iter().any(overwrites).then_some(variable)
    }
}

impl Code for Function<'_> {
    fn reads(&self) -> Vec<Read> {
        self.code.iter().filter_map(|instruction| self.read_by(instruction)).collect()
    }

    fn writes(&self) -> Vec<u64> {
        self.code.iter().filter(|instruction| is_store(instruction)).filter_map(relative_address).collect()
    }

    fn callees(&self) -> Vec<u64> {
        let bounds = extent(&self.code);
        self.code.iter().filter_map(|instruction| target_outside(self.file, instruction, &bounds)).collect()
    }

    fn addresses_taken(&self) -> Vec<u64> {
        let taken = |instruction: &Instruction| match instruction.mnemonic() {
            Mnemonic::Lea => relative_address(instruction),
            _ if is_indirect(instruction) => None,
            _ => self.file.linkage.got_target(relative_address(instruction)?),
        };
        self.code.iter().filter_map(taken).collect()
    }

    fn field_offsets(&self) -> Vec<u64> {
        let is_through_pointer = |instruction: &&Instruction| {
            !matches!(instruction.memory_base(), Register::None | Register::RSP | Register::RIP)
                && instruction.mnemonic() != Mnemonic::Nop
        };
        let offsets = self.code.iter().filter(is_through_pointer).map(Instruction::memory_displacement64);
        // What lies below a frame pointer is on the stack.
        offsets.filter(|offset| offset.cast_signed() >= 0).collect()
    }

    fn first_fields_set(&self) -> Vec<u32> {
        let sets_first_field = |instruction: &&Instruction| {
            is_store(instruction)
                && matches!(instruction.op1_kind(), OpKind::Immediate32 | OpKind::Immediate32to64)
                && !matches!(instruction.memory_base(), Register::None | Register::RSP | Register::RIP)
                && instruction.memory_displacement64() == 0
        };
        self.code.iter().filter(sets_first_field).map(Instruction::immediate32).collect()
    }

    fn subtrahends(&self) -> Vec<u32> {
        let subtrahend = |instruction: &Instruction| {
            let immediate = || u32::try_from(instruction.try_immediate(1).ok()? & u64::from(u32::MAX)).ok();
            match instruction.mnemonic() {
                _ if !instruction.op0_register().is_gpr32() => None,
                Mnemonic::Sub => immediate(),
                Mnemonic::Add => immediate().map(u32::wrapping_neg),
                Mnemonic::Lea => Some(instruction.memory_displacement32().wrapping_neg()),
                _ => None,
            }
        };
        self.code.iter().filter_map(subtrahend).collect()
    }

    fn indexed_bytes(&self) -> Option<u64> {
        sole(self.arrays())
    }

    fn array_with_returned_field(&self, field: u64) -> Option<u64> {
        let load = self.code.iter().rfind(|instruction| {
            instruction.mnemonic() == Mnemonic::Mov
                && instruction.op0_register() == Register::EAX
                && instruction.op1_kind() == OpKind::Memory
                && !instruction.is_ip_rel_memory_operand()
        })?;
        let displacement = load.memory_displacement64();
        let array = self.arrays().next()?;
        // Without position independence the field's offset is part of the address. With it,
        // seeing the offset proves both the array's start and the layout.
        if displacement == array {
            array.checked_sub(field)
        } else {
            (displacement == field).then_some(array)
        }
    }

    fn variable_handed_to(&self, callee: u64) -> Option<u64> {
        let calls =
            (0..self.code.len()).filter(|&at| branch_target(self.file, &self.code[at]) == Some(callee));
        sole(calls.filter_map(|at| {
            self.argument_taken_from(&self.code[at.saturating_sub(ARGUMENT_INSTRUCTIONS)..at])
        }))
    }

    fn allocation_stored_in(&self, allocator: u64, size: u32) -> Option<u64> {
        let code = &self.code;
        let asks_for_size = |instruction: &Instruction| {
            instruction.mnemonic() == Mnemonic::Mov
                && instruction.op0_register() == Register::ESI
                && instruction.op1_kind() == OpKind::Immediate32
                && instruction.immediate32() == size
        };
        let start = code
            .iter()
            .position(|instruction| branch_target(self.file, instruction) == Some(allocator))
            .or_else(|| code.iter().position(asks_for_size))?;
        let call =
            start + code[start..].iter().position(|instruction| instruction.mnemonic() == Mnemonic::Call)?;
        result_stored_in(&code[call + 1..])
    }

    fn cut_at_return(&mut self) {
        if let Some(end) = self.code.iter().position(|instruction| instruction.mnemonic() == Mnemonic::Ret) {
            self.code.truncate(end);
        }
    }
}
