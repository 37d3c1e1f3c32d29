//! The direct calls between the functions of one x86-64 file.
//!
//! Code is decoded only from the start of a function, so each address that comes out of here is that of an
//! instruction.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ops::Range,
    rc::Rc,
};

use foldhash::{HashMap, HashSet};
use iced_x86::{FlowControl, Instruction};
use object::{Architecture, Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget};

use super::{
    code::x86::{self, extent, target_outside},
    functions::Functions,
    object_file::{Elf, ObjectFile},
};

// These bound the work on a hostile file. A server's own figures are under a fifth of each.
const MAX_FUNCTION_BYTES: u64 = 2 << 20;
const MAX_WALKED_BYTES: u64 = 32 << 20;

/// A file's functions and their calls, which are decoded as they are asked for.
pub struct CallGraph<'a, 'elf> {
    file: &'a ObjectFile,
    elf: &'elf Elf<'elf>,
    functions: Functions<'elf>,
    exported: HashSet<u64>,
    /// The target of each direct call and jump out of the functions that have been walked.
    calls: RefCell<HashMap<u64, Rc<[u64]>>>,
    /// How much code has been decoded to fill `calls`.
    walked_bytes: Cell<u64>,
}

impl<'a, 'elf> CallGraph<'a, 'elf> {
    /// Finds the unwinding tables; `None` if there are none, or the architecture is not x86-64.
    pub fn new(file: &'a ObjectFile, elf: &'elf Elf<'elf>) -> Option<Self> {
        if file.architecture != Architecture::X86_64 {
            return None;
        }
        let exported = elf.dynamic_symbols().filter(ObjectSymbol::is_definition);
        Some(Self {
            file,
            elf,
            functions: Functions::new(elf)?,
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
        self.functions.bounds(address)
    }

    fn decode(&self, range: Range<u64>) -> Option<Vec<Instruction>> {
        let size = range.end.checked_sub(range.start).filter(|&size| size <= MAX_FUNCTION_BYTES)?;
        let bytes = self.file.bytes(range.start, usize::try_from(size).ok()?)?;
        let instructions = x86::instructions(range.start, &bytes);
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
            instructions
                .iter()
                .filter_map(|instruction| target_outside(self.file, instruction, &bounds))
                .collect()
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
                // The unwinding tables take the PLT for one function, which would seem to call all the others.
                if (Some(target) != through && self.is_exported(target))
                    || self.file.linkage.is_in_plt(target)
                {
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
        let sections = self.file.linkage.plt.iter();
        sections
            .filter_map(|section| self.decode(section.clone()))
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
