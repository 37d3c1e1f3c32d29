//! A server's executable: where its functions and variables are.

use std::{fs::File, io, os::unix::fs::MetadataExt, path::PathBuf};

use foldhash::HashMap;
use object::{
    Object, ObjectSegment, ObjectSymbol, ReadCache, ReadRef, RelocationFlags, elf, read::elf::ElfFile64,
};

use super::layout::Lacking;

/// Uprobes attach to an inode, so servers that share one share their probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BinaryId {
    device: u64,
    inode: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    /// As linked: add the process's load address.
    pub address: u64,
    pub size: u64,
}

/// Part of the file, and where it is mapped.
struct Segment {
    address: u64,
    offset: u64,
    size: u64,
}

pub struct Binary {
    pub id: BinaryId,
    /// Stays open, so that probes can attach even after an upgrade has replaced the file.
    file: File,
    pub(super) entry: u64,
    pub(super) is_x86: bool,
    segments: Vec<Segment>,
    symbols: HashMap<Box<str>, Symbol>,
    /// What the loader puts in the pointers that `PqCommMethods` leads through.
    relocated: HashMap<u64, u64>,
}

impl Binary {
    /// Keeps only the symbols that `wanted` accepts; a server has tens of thousands.
    pub fn open(file: &File, wanted: impl Fn(&str) -> bool) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let cache = ReadCache::new(file);
        let elf: ElfFile64<object::Endianness, _> = ElfFile64::parse(&cache).map_err(io::Error::other)?;
        let symbols =
            elf.symbols().chain(elf.dynamic_symbols()).filter(ObjectSymbol::is_definition).filter_map(
                |symbol| {
                    let name = symbol.name().ok().filter(|name| wanted(name))?;
                    Some((name.into(), Symbol { address: symbol.address(), size: symbol.size() }))
                },
            );
        let segments = elf.segments().map(|segment| {
            let (offset, size) = segment.file_range();
            Segment { address: segment.address(), offset, size }
        });
        let mut binary = Self {
            id: BinaryId { device: metadata.dev(), inode: metadata.ino() },
            file: file.try_clone()?,
            entry: elf.entry(),
            is_x86: elf.architecture() == object::Architecture::X86_64,
            segments: segments.collect(),
            symbols: symbols.collect(),
            relocated: HashMap::default(),
        };
        binary.keep_method_table(&elf);
        Ok(binary)
    }

    fn keep_method_table<'a>(&mut self, elf: &ElfFile64<'a, object::Endianness, impl ReadRef<'a>>) {
        const RELATIVE: RelocationFlags = RelocationFlags::Elf { r_type: elf::R_X86_64_RELATIVE };
        let Ok(methods) = self.symbol("PqCommMethods") else { return };
        let relative = || {
            let all = elf.dynamic_relocations().into_iter().flatten();
            all.filter(|(_, r)| r.flags() == RELATIVE).map(|(at, r)| (at, r.addend().cast_unsigned()))
        };
        if let Some((_, table)) = relative().find(|(at, _)| *at == methods.address) {
            self.relocated = relative().filter(|(at, _)| at.wrapping_sub(table) < 128).collect();
            self.relocated.insert(methods.address, table);
        }
    }

    pub(super) fn symbol(&self, name: &str) -> Result<Symbol, Lacking> {
        self.symbols.get(name).copied().ok_or_else(|| Lacking(format!("the server does not export {name}")))
    }

    pub fn is_greenplum(&self) -> bool {
        self.symbols.contains_key("gp_session_id")
    }

    /// A name for the file that works even if it has been deleted or is in a container.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&self.file)).into()
    }

    /// Where in the file a function starts, which is how uprobes name it.
    pub fn function_offset(&self, name: &str) -> Option<u64> {
        self.file_offset(self.symbol(name).ok()?.address)
    }

    /// Whether a probe on the function makes the kernel single-step, for want of emulating its
    /// first instruction. It emulates a push.
    pub fn is_slow_to_probe(&self, name: &str) -> bool {
        let start = self.symbol(name).ok().and_then(|symbol| self.bytes(symbol.address, 2));
        !matches!(start.as_deref(), Some([0x50..=0x57, _] | [0x41, 0x50..=0x57]))
    }

    fn file_offset(&self, address: u64) -> Option<u64> {
        let segment =
            self.segments.iter().find(|segment| address.wrapping_sub(segment.address) < segment.size)?;
        segment.offset.checked_add(address - segment.address)
    }

    pub(super) fn bytes(&self, address: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        std::os::unix::fs::FileExt::read_exact_at(&self.file, &mut bytes, self.file_offset(address)?).ok()?;
        Some(bytes)
    }

    /// The initial value of a pointer, as linked.
    pub(super) fn pointer(&self, address: u64) -> Option<u64> {
        let in_place = || Some(u64::from_ne_bytes(self.bytes(address, 8)?.try_into().ok()?));
        self.relocated.get(&address).copied().or_else(in_place)
    }
}
