//! What the loader fills in: the global offset table (GOT), and other pointers.
//!
//! A shared library's code reaches even its own exported variables through a slot of the GOT, and calls its
//! own exported functions through a stub of the procedure linkage table (PLT), which jumps through such a slot.

use std::ops::Range;

use foldhash::HashMap;
use object::{
    Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationFlags, RelocationTarget, elf,
};

use super::{
    interconnect::INIT_FUNCTION,
    object_file::{Elf, Symbol},
};

const GOT_SECTIONS: [&str; 2] = [".got", ".got.plt"];
const PLT_SECTIONS: [&str; 3] = [".plt", ".plt.sec", ".plt.got"];

/// How much of the table that `PqCommMethods` points to is kept. It has fewer than 16 pointers.
const MAX_METHOD_TABLE_BYTES: u64 = 128;

/// One file's GOT, PLT and relocated pointers.
pub struct Linkage {
    got: Vec<Range<u64>>,
    pub plt: Vec<Range<u64>>,
    /// Where pointers lead that stay inside the file, by their own addresses. Their values may be nowhere else.
    targets: HashMap<u64, u64>,
}

fn ranges_of(elf: &Elf, names: &[&str]) -> Vec<Range<u64>> {
    let sections = names.iter().filter_map(|name| elf.section_by_name(name));
    sections.map(|section| section.address()..section.address().saturating_add(section.size())).collect()
}

/// The address and the target of each pointer that the loader only adds the load address to.
fn relative_pointers(elf: &Elf) -> impl Iterator<Item = (u64, u64)> {
    let is_arm = elf.architecture() == object::Architecture::Aarch64;
    let r_type = if is_arm { elf::R_AARCH64_RELATIVE } else { elf::R_X86_64_RELATIVE };
    let all = elf.dynamic_relocations().into_iter().flatten();
    all.filter(move |(_, relocation)| relocation.flags() == RelocationFlags::Elf { r_type })
        .map(|(address, relocation)| (address, relocation.addend().cast_unsigned()))
}

/// The address and the target of each pointer that names a symbol of the same file.
fn named_pointers(elf: &Elf) -> impl Iterator<Item = (u64, u64)> {
    elf.dynamic_relocations().into_iter().flatten().filter_map(|(address, relocation)| {
        let RelocationTarget::Symbol(index) = relocation.target() else { return None };
        let symbol = elf.dynamic_symbol_table()?.symbol_by_index(index).ok()?;
        symbol.is_definition().then(|| (address, symbol.address().wrapping_add_signed(relocation.addend())))
    })
}

impl Linkage {
    pub fn new(elf: &Elf, symbols: &HashMap<Box<str>, Symbol>) -> Self {
        let mut linkage = Self {
            got: ranges_of(elf, &GOT_SECTIONS),
            plt: ranges_of(elf, &PLT_SECTIONS),
            targets: named_pointers(elf).collect(),
        };
        // A loadable module has few pointers. Of a backend's tens of thousands, only one table is needed.
        if symbols.contains_key(INIT_FUNCTION) {
            linkage.targets.extend(relative_pointers(elf));
        } else if let Some(methods) = symbols.get("PqCommMethods") {
            linkage.keep_method_table(elf, methods.address);
        }
        linkage
    }

    fn keep_method_table(&mut self, elf: &Elf, methods: u64) {
        let Some((_, table)) = relative_pointers(elf).find(|&(address, _)| address == methods) else {
            return;
        };
        self.targets.insert(methods, table);
        let is_in_table = |&(address, _): &(u64, u64)| address.wrapping_sub(table) < MAX_METHOD_TABLE_BYTES;
        self.targets.extend(relative_pointers(elf).filter(is_in_table));
    }

    pub fn is_in_got(&self, address: u64) -> bool {
        self.got.iter().any(|section| section.contains(&address))
    }

    pub fn is_in_plt(&self, address: u64) -> bool {
        self.plt.iter().any(|section| section.contains(&address))
    }

    /// Where the loader makes the pointer at `address` lead, if that is in the same file.
    pub fn target_of(&self, address: u64) -> Option<u64> {
        self.targets.get(&address).copied()
    }

    /// Like [`Self::target_of`], for a slot of the GOT only. Any other pointer may change.
    pub fn got_target(&self, slot: u64) -> Option<u64> {
        self.target_of(slot).filter(|_| self.is_in_got(slot))
    }
}
