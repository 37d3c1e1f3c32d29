//! The symbols of one executable or shared library, and its bytes by the addresses that it was linked at.

use std::{
    fs::{File, Metadata},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt},
    },
    path::PathBuf,
    time::SystemTime,
};

use foldhash::HashMap;
use object::{Architecture, Object, ObjectSegment, ObjectSymbol, ReadCache, read::elf::ElfFile64};

use super::linkage::Linkage;

/// A file while it is being parsed.
pub type Elf<'a> = ElfFile64<'a, object::Endianness, &'a ReadCache<&'a File>>;

/// A function or a variable.
#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    /// Its address as linked. In a process, add the load address.
    pub address: u64,
    pub size: u64,
}

/// Identifies a file. Uprobes attach to an inode, so servers that share one share their probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    fn of(metadata: &Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }
}

/// Part of the file, and where it is mapped.
struct LoadSegment {
    address: u64,
    offset: u64,
    size: u64,
    is_code: bool,
}

/// A symbol's name in the source. Link-time optimization adds a suffix to those of some `static` variables.
fn source_name(symbol: &str) -> &str {
    symbol.split_once(".lto_priv.").map_or(symbol, |(name, _)| name)
}

/// What is kept of an executable or a shared library once it has been parsed.
pub struct ObjectFile {
    pub id: FileId,
    /// When the file was last written, which tells a reused inode from the one that was read.
    modified: SystemTime,
    /// The open file. With it, probes can attach even after an upgrade has replaced the file.
    file: File,
    /// The entry point as linked.
    pub(super) entry: u64,
    pub(super) architecture: Architecture,
    segments: Vec<LoadSegment>,
    symbols: HashMap<Box<str>, Symbol>,
    pub(super) linkage: Linkage,
}

impl ObjectFile {
    /// Keeps the symbols of `elf` that `wanted` accepts. `file` is what `elf` was parsed from.
    pub(super) fn new(file: &File, elf: &Elf, wanted: impl Fn(&str) -> bool) -> io::Result<Self> {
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
            LoadSegment {
                address: segment.address(),
                offset,
                size,
                is_code: segment.permissions().executable(),
            }
        });
        let metadata = file.metadata()?;
        Ok(Self {
            id: FileId::of(&metadata),
            modified: metadata.modified()?,
            file: file.try_clone()?,
            entry: elf.entry(),
            architecture: elf.architecture(),
            segments: segments.collect(),
            linkage: Linkage::new(elf, &symbols),
            symbols,
        })
    }

    /// Whether this is what reading `file` would give.
    pub(super) fn was_read_from(&self, file: &File) -> bool {
        file.metadata().is_ok_and(|metadata| {
            FileId::of(&metadata) == self.id && metadata.modified().is_ok_and(|time| time == self.modified)
        })
    }

    /// A name for the file that works even if it has been deleted or is in a container.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    pub(super) fn symbol(&self, name: &str) -> Option<Symbol> {
        self.symbols.get(name).copied()
    }

    fn segment_at(&self, address: u64) -> Option<&LoadSegment> {
        self.segments.iter().find(|segment| address.wrapping_sub(segment.address) < segment.size)
    }

    /// Whether a variable starts out as zeros, which take no room in the file.
    pub(super) fn is_zeroed(&self, address: u64) -> bool {
        self.segment_at(address).is_none()
    }

    /// Where in the file a linked address is.
    pub(super) fn file_offset(&self, address: u64) -> Option<u64> {
        let segment = self.segment_at(address)?;
        segment.offset.checked_add(address - segment.address)
    }

    /// What the loader has added to every linked address, if it has mapped the code from `offset` at `start`.
    pub(super) fn load_address(&self, start: u64, offset: u64) -> Option<u64> {
        let code = self.segments.iter().find(|segment| segment.is_code)?;
        Some(start.wrapping_sub(offset).wrapping_add(code.offset).wrapping_sub(code.address))
    }

    pub(super) fn bytes(&self, address: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.file.read_exact_at(&mut bytes, self.file_offset(address)?).ok()?;
        Some(bytes)
    }

    /// The initial value of a pointer, as linked.
    pub(super) fn pointer(&self, address: u64) -> Option<u64> {
        let in_place = || Some(u64::from_le_bytes(self.bytes(address, 8)?.try_into().ok()?));
        self.linkage.target_of(address).or_else(in_place)
    }
}
