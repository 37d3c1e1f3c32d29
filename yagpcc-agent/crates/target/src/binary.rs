//! A server's executable: where its functions and variables are.

mod code;
mod placement;
mod probe_points;
#[cfg(all(test, target_arch = "x86_64"))]
pub(super) mod tests;

use std::{
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, Weak},
    time::SystemTime,
};

use code::Code;
pub(super) use code::writes_any;
use foldhash::HashMap;
use object::{
    Object, ObjectSegment, ObjectSymbol, ReadCache, ReadRef, RelocationFlags, elf, read::elf::ElfFile64,
};
use parking_lot::Mutex;
use placement::{Placement, Site};
use probe_points::{Loss, PROBE_POINTS, ProbePoint, Servers};
use yagpcc_common::{Probe, ProbeSet};
use yagpcc_model::Limitation;

use crate::layout::Lacking;

type Elf<'a> = ElfFile64<'a, object::Endianness, &'a ReadCache<&'a File>>;

/// The executables that some server is using. A host's segments all run the same one.
static IN_USE: Mutex<Vec<Weak<Binary>>> = Mutex::new(Vec::new());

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
    modified: SystemTime,
    pub(super) entry: u64,
    pub(super) is_x86: bool,
    segments: Vec<Segment>,
    symbols: HashMap<Box<str>, Symbol>,
    /// What the loader puts in the pointers that `PqCommMethods` leads through.
    relocated: HashMap<u64, u64>,
    /// One for each uprobe that belongs in this kind of server.
    placements: Vec<(&'static ProbePoint, Placement)>,
}

impl BinaryId {
    fn of(metadata: &std::fs::Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }
}

/// A symbol's name in the source. Link-time optimization adds a suffix to those of some `static` variables.
fn source_name(symbol: &str) -> &str {
    symbol.split_once(".lto_priv.").map_or(symbol, |(name, _)| name)
}

impl Binary {
    /// Opens an executable, or shares it with the servers that run it already. Every caller must
    /// want the same symbols.
    pub fn shared(file: &File, wanted: impl Fn(&str) -> bool) -> io::Result<Arc<Self>> {
        let metadata = file.metadata()?;
        let id = BinaryId::of(&metadata);
        let modified = metadata.modified()?;
        let mut in_use = IN_USE.lock();
        in_use.retain(|binary| binary.strong_count() != 0);
        let mut known = in_use.iter().filter_map(Weak::upgrade);
        if let Some(binary) = known.find(|binary| binary.id == id && binary.modified == modified) {
            return Ok(binary);
        }
        let binary = Arc::new(Self::open(file, wanted)?);
        for Limitation { what, why, remedy } in binary.gaps() {
            let path = std::fs::read_link(binary.path()).unwrap_or_default();
            tracing::warn!("the servers that run {path:?} go without {what}: {why}; {remedy}");
        }
        in_use.push(Arc::downgrade(&binary));
        Ok(binary)
    }

    /// Keeps only the symbols that `wanted` accepts; a server has tens of thousands.
    pub fn open(file: &File, wanted: impl Fn(&str) -> bool) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let cache = ReadCache::new(file);
        let elf: Elf = ElfFile64::parse(&cache).map_err(io::Error::other)?;
        let symbols =
            elf.symbols().chain(elf.dynamic_symbols()).filter(ObjectSymbol::is_definition).filter_map(
                |symbol| {
                    let name = symbol
                        .name()
                        .ok()
                        .map(source_name)
                        .filter(|name| wanted(name) || probe_points::is_named(name))?;
                    Some((name.into(), Symbol { address: symbol.address(), size: symbol.size() }))
                },
            );
        let segments = elf.segments().map(|segment| {
            let (offset, size) = segment.file_range();
            Segment { address: segment.address(), offset, size }
        });
        let mut binary = Self {
            id: BinaryId::of(&metadata),
            file: file.try_clone()?,
            modified: metadata.modified()?,
            entry: elf.entry(),
            is_x86: elf.architecture() == object::Architecture::X86_64,
            segments: segments.collect(),
            symbols: symbols.collect(),
            relocated: HashMap::default(),
            placements: Vec::new(),
        };
        binary.keep_method_table(&elf);
        binary.placements = binary.place_probes(&elf);
        Ok(binary)
    }

    fn place_probes<'a>(&'a self, elf: &'a Elf<'a>) -> Vec<(&'static ProbePoint, Placement)> {
        let code = Code::new(self, elf);
        let belongs = |point: &&ProbePoint| match point.servers {
            Servers::All => true,
            Servers::Postgres => !self.is_greenplum(),
            Servers::Greenplum => self.is_greenplum(),
            Servers::Exporting => self.symbols.contains_key(point.function),
        };
        let points = PROBE_POINTS.iter().filter(belongs);
        points.map(|point| (point, placement::place(self, code.as_ref(), point))).collect()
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

    pub fn exports(&self, name: &str) -> bool {
        self.symbols.contains_key(name)
    }

    fn placement(&self, probe: Probe) -> Option<&Placement> {
        self.placements.iter().find(|(point, _)| point.probe == probe).map(|(_, placement)| placement)
    }

    /// Where a uprobe goes. There is no site if it does not belong in this kind of server, or cannot fire.
    pub fn sites(&self, probe: Probe) -> &[Site] {
        self.placement(probe).and_then(|placement| placement.as_deref().ok()).unwrap_or_default()
    }

    /// Whether a uprobe belongs in this kind of server, and yet would miss what it is there for.
    pub fn cannot_fire(&self, probe: Probe) -> bool {
        self.placement(probe).is_some_and(Result::is_err)
    }

    /// The most detailed tier whose probes can all fire.
    pub fn top_tier(&self) -> ProbeSet {
        let limits = self.placements.iter().filter_map(|(point, placement)| match (point.loss, placement) {
            (Loss::TiersAbove(tier), Err(_)) => Some(tier),
            _ => None,
        });
        limits.min().unwrap_or(ProbeSet::Nested)
    }

    /// What goes unmeasured for each probe that cannot fire.
    pub fn gaps(&self) -> impl Iterator<Item = Limitation> {
        self.placements.iter().filter_map(|(point, placement)| {
            let what = match point.loss {
                Loss::Errors => "errors and cancels",
                Loss::Spill => "spill",
                Loss::Workers => "the work of parallel workers",
                Loss::TiersAbove(ProbeSet::Lean) => "what only detail measures",
                Loss::TiersAbove(_) => "nested statements",
            };
            let why = placement.as_ref().err()?;
            Some(Limitation::new(what, why, "run a server that was built without link-time optimization"))
        })
    }

    /// Whether a variable starts out as zeros, which take no room in the file.
    pub(super) fn is_zeroed(&self, address: u64) -> bool {
        self.file_offset(address).is_none()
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
