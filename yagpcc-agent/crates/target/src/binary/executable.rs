//! An ELF executable's symbols, and its bytes by the addresses that it was linked at.

use std::{fs::File, os::unix::fs::FileExt};

use foldhash::HashMap;
use object::{Object, ObjectSegment, ObjectSymbol, ReadCache, RelocationFlags, elf, read::elf::ElfFile64};

use crate::layout::Lacking;

/// An executable while it is being parsed.
pub type Elf<'a> = ElfFile64<'a, object::Endianness, &'a ReadCache<&'a File>>;

/// How much of the table that `PqCommMethods` points to is kept. It has fewer than 16 pointers.
const MAX_METHOD_TABLE_BYTES: u64 = 128;

/// A function or a variable.
#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    /// Its address as linked. In a process, add the load address.
    pub address: u64,
    pub size: u64,
}

/// Part of the file, and where it is mapped.
struct LoadSegment {
    address: u64,
    offset: u64,
    size: u64,
}

/// A symbol's name in the source. Link-time optimization adds a suffix to those of some `static` variables.
fn source_name(symbol: &str) -> &str {
    symbol.split_once(".lto_priv.").map_or(symbol, |(name, _)| name)
}

/// What is kept of an executable once it has been parsed.
pub struct Executable {
    /// The open file. With it, probes can attach even after an upgrade has replaced the file.
    pub(super) file: File,
    /// The entry point as linked. Comparing it with a process's gives the load address.
    pub entry: u64,
    pub(super) is_x86: bool,
    segments: Vec<LoadSegment>,
    symbols: HashMap<Box<str>, Symbol>,
    /// What the loader puts in the pointers that `PqCommMethods` leads through, by their addresses.
    relocated: HashMap<u64, u64>,
}

impl Executable {
    /// Keeps the symbols of `elf` that `wanted` accepts. `file` is what `elf` was parsed from.
    pub(super) fn new(file: File, elf: &Elf, wanted: impl Fn(&str) -> bool) -> Self {
        let mut symbols = HashMap::default();
        for symbol in elf.symbols().chain(elf.dynamic_symbols()).filter(ObjectSymbol::is_definition) {
            if let Ok(name) = symbol.name().map(source_name)
                && wanted(name)
            {
                symbols.insert(name.into(), Symbol { address: symbol.address(), size: symbol.size() });
            }
        }
        let segments = elf.segments().map(|segment| {
            let (offset, size) = segment.file_range();
            LoadSegment { address: segment.address(), offset, size }
        });
        let mut executable = Self {
            file,
            entry: elf.entry(),
            is_x86: elf.architecture() == object::Architecture::X86_64,
            segments: segments.collect(),
            symbols,
            relocated: HashMap::default(),
        };
        executable.keep_method_table(elf);
        executable
    }

    /// Keeps the relocations of `PqCommMethods` and of its table. In a position-independent executable,
    /// the pointers' values may be nowhere else.
    fn keep_method_table(&mut self, elf: &Elf) {
        const RELATIVE: RelocationFlags = RelocationFlags::Elf { r_type: elf::R_X86_64_RELATIVE };
        let Ok(methods) = self.symbol("PqCommMethods") else { return };
        let relocations = || {
            let all = elf.dynamic_relocations().into_iter().flatten();
            all.filter(|(_, relocation)| relocation.flags() == RELATIVE)
                .map(|(address, relocation)| (address, relocation.addend().cast_unsigned()))
        };
        let Some((_, table)) = relocations().find(|&(address, _)| address == methods.address) else { return };
        self.relocated = relocations()
            .filter(|(address, _)| address.wrapping_sub(table) < MAX_METHOD_TABLE_BYTES)
            .collect();
        self.relocated.insert(methods.address, table);
    }

    pub fn symbol(&self, name: &str) -> Result<Symbol, Lacking> {
        self.symbols.get(name).copied().ok_or_else(|| Lacking(format!("the server does not export {name}")))
    }

    pub(super) fn has_symbol(&self, name: &str) -> bool {
        self.symbols.contains_key(name)
    }

    /// Whether a variable starts out as zeros, which take no room in the file.
    pub(super) fn is_zeroed(&self, address: u64) -> bool {
        self.file_offset(address).is_none()
    }

    /// Where in the file a linked address is.
    pub(super) fn file_offset(&self, address: u64) -> Option<u64> {
        let segment =
            self.segments.iter().find(|segment| address.wrapping_sub(segment.address) < segment.size)?;
        segment.offset.checked_add(address - segment.address)
    }

    pub(super) fn bytes(&self, address: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.file.read_exact_at(&mut bytes, self.file_offset(address)?).ok()?;
        Some(bytes)
    }

    /// The initial value of a pointer, as linked.
    pub(super) fn pointer(&self, address: u64) -> Option<u64> {
        let in_place = || Some(u64::from_ne_bytes(self.bytes(address, 8)?.try_into().ok()?));
        self.relocated.get(&address).copied().or_else(in_place)
    }
}
