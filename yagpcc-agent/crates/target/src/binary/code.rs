//! An x86-64 executable's functions, and the direct calls between them.
//!
//! Stripping leaves the unwinding tables, which have every function's bounds. Code is decoded only
//! from the start of a function, so each address that comes out of here is that of an instruction.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ops::Range,
    rc::Rc,
};

use foldhash::{HashMap, HashSet};
use gimli::{BaseAddresses, EhFrame, EhFrameHdr, LittleEndian, UnwindSection};
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, OpAccess, Register,
};
use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget};

use super::executable::{Elf, Executable};

// These bound the work on a hostile file. A server's own figures are under a tenth of each.
const MAX_SECTION_BYTES: u64 = 64 << 20;
const MAX_FUNCTION_BYTES: u64 = 2 << 20;
const MAX_WALKED_BYTES: u64 = 32 << 20;

/// The sections of the procedure linkage table (PLT), through whose stubs the executable calls its libraries.
const PLT_SECTIONS: [&str; 3] = [".plt", ".plt.sec", ".plt.got"];

struct ElfSection<'a> {
    address: u64,
    bytes: &'a [u8],
}

/// An executable's functions and their calls, which are decoded as they are asked for.
pub struct CallGraph<'a> {
    executable: &'a Executable,
    elf: &'a Elf<'a>,
    /// `.eh_frame`, the unwinding tables.
    frames: ElfSection<'a>,
    /// `.eh_frame_hdr`, their index by address.
    frame_index: ElfSection<'a>,
    exported: HashSet<u64>,
    /// The target of each direct call and jump out of the functions that have been walked.
    calls: RefCell<HashMap<u64, Rc<[u64]>>>,
    /// How much code has been decoded to fill `calls`.
    walked_bytes: Cell<u64>,
}

/// Where a direct call or jump goes, unless it stays inside `function`.
pub fn target_outside(instruction: &Instruction, function: &Range<u64>) -> Option<u64> {
    let target = instruction.near_branch_target();
    (target != 0 && !function.contains(&target)).then_some(target)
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

impl<'a> CallGraph<'a> {
    /// Finds the unwinding tables; `None` if there are none, or the architecture is not x86-64.
    pub fn new(executable: &'a Executable, elf: &'a Elf<'a>) -> Option<Self> {
        if !executable.is_x86 {
            return None;
        }
        let section = |name| {
            let section = elf.section_by_name(name).filter(|section| section.size() <= MAX_SECTION_BYTES)?;
            Some(ElfSection { address: section.address(), bytes: section.data().ok()? })
        };
        let exported = elf.dynamic_symbols().filter(ObjectSymbol::is_definition);
        Some(Self {
            executable,
            elf,
            frames: section(".eh_frame")?,
            frame_index: section(".eh_frame_hdr")?,
            exported: exported.map(|symbol| symbol.address()).collect(),
            calls: RefCell::default(),
            walked_bytes: Cell::new(0),
        })
    }

    pub fn is_exported(&self, address: u64) -> bool {
        self.exported.contains(&address)
    }

    /// The bounds of the function that holds `address`. A function's cold part counts as one of its own.
    pub fn bounds(&self, address: u64) -> Option<Range<u64>> {
        let bases = BaseAddresses::default()
            .set_eh_frame(self.frames.address)
            .set_eh_frame_hdr(self.frame_index.address);
        let index = EhFrameHdr::new(self.frame_index.bytes, LittleEndian).parse(&bases, 8).ok()?;
        let frames = EhFrame::new(self.frames.bytes, LittleEndian);
        let entry =
            index.table()?.fde_for_address(&frames, &bases, address, EhFrame::cie_from_offset).ok()?;
        Some(entry.initial_address()..entry.end_address())
    }

    fn decode(&self, range: Range<u64>) -> Option<Vec<Instruction>> {
        let size = range.end.checked_sub(range.start).filter(|&size| size <= MAX_FUNCTION_BYTES)?;
        let bytes = self.executable.bytes(range.start, usize::try_from(size).ok()?)?;
        let decoder = Decoder::with_ip(64, &bytes, range.start, DecoderOptions::NONE);
        let instructions: Vec<_> = decoder.into_iter().collect();
        if instructions.iter().any(Instruction::is_invalid) {
            return None;
        }
        Some(instructions)
    }

    /// The instructions of the function that starts at `start`; `None` unless all of them are valid.
    pub fn function(&self, start: u64) -> Option<Vec<Instruction>> {
        self.decode(self.bounds(start).filter(|bounds| bounds.start == start)?)
    }

    /// The target of each direct call and jump out of the function that starts at `start`.
    pub fn calls_from(&self, start: u64) -> Rc<[u64]> {
        let find = || {
            if self.walked_bytes.get() > MAX_WALKED_BYTES {
                return Rc::default();
            }
            let instructions = self.function(start).unwrap_or_default();
            let bounds = extent(&instructions);
            self.walked_bytes.set(self.walked_bytes.get() + bounds.end.saturating_sub(bounds.start));
            instructions.iter().filter_map(|instruction| target_outside(instruction, &bounds)).collect()
        };
        Rc::clone(self.calls.borrow_mut().entry(start).or_insert_with(find))
    }

    /// `root`, and then the functions that it reaches without passing an exported one other than
    /// `through`, nearest first. Those are the `static` functions and the compiler's own copies,
    /// so the walk covers the same source code however much of it was inlined.
    pub fn walk(&self, root: u64, through: Option<u64>) -> impl Iterator<Item = u64> {
        let mut seen = HashSet::from_iter([root]);
        let mut queue = VecDeque::from([root]);
        std::iter::from_fn(move || {
            let function = queue.pop_front()?;
            for &target in self.calls_from(function).iter() {
                if Some(target) != through && self.is_exported(target) {
                    continue;
                }
                // A jump to a cold part may land in the middle of it.
                if let Some(bounds) = self.bounds(target)
                    && (bounds.start == target || !self.is_exported(bounds.start))
                    && seen.insert(bounds.start)
                {
                    queue.push_back(bounds.start);
                }
            }
            Some(function)
        })
    }

    /// The address of the jump in each PLT stub of the library functions with these names.
    pub fn plt_stubs(&self, names: &[&str]) -> Vec<u64> {
        let Some(symbols) = self.elf.dynamic_symbol_table() else { return Vec::new() };
        let mut slots = HashSet::default();
        for (slot, relocation) in self.elf.dynamic_relocations().into_iter().flatten() {
            if let RelocationTarget::Symbol(index) = relocation.target()
                && let Ok(name) = symbols.symbol_by_index(index).and_then(|symbol| symbol.name())
                && names.contains(&name)
            {
                slots.insert(slot);
            }
        }
        let sections = PLT_SECTIONS.iter().filter_map(|name| self.elf.section_by_name(name));
        sections
            .filter_map(|section| {
                self.decode(section.address()..section.address().checked_add(section.size())?)
            })
            .flatten()
            .filter(|instruction| {
                instruction.flow_control() == FlowControl::IndirectBranch
                    && instruction.is_ip_rel_memory_operand()
                    && slots.contains(&instruction.ip_rel_memory_address())
            })
            .map(|instruction| instruction.ip())
            .collect()
    }
}
