//! One executable or library: how to unwind through it, and what its functions are called.

use std::{
    fs::File,
    ops::Range,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use foldhash::HashMap;
use framehop::ExplicitModuleSectionInfo;
use gimli::{
    BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, NativeEndian, Register,
    RegisterRule, UnwindContext, UnwindSection,
};
use object::{
    Endianness, Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache, ReadRef, SymbolKind,
    read::elf::ElfFile64,
};
use parking_lot::Mutex;

use super::copy::PRESERVED;

/// The contents of a section, which the unwinders of all processes share.
pub type SectionBytes = Arc<[u8]>;

/// The largest section that is read. LLVM's, the largest that a server loads, is a tenth of this.
const MAX_SECTION_BYTES: u64 = 64 << 20;
const MAX_NAME_CHARS: usize = 200;
/// The most addresses whose rules are remembered. At that many they are all forgotten.
const MAX_KNOWN_RULES: usize = 8192;
/// The name of all code that the server has compiled while it runs.
const COMPILED_NAME: &str = "[compiled code]";

type TableReader<'a> = EndianSlice<'a, NativeEndian>;

/// What the unwinding tables say of the function at one address.
pub struct FrameRules {
    /// The function's address as linked.
    pub start: u64,
    /// Its symbol, or empty.
    pub name: Box<str>,
    /// Where it has saved each of the [`PRESERVED`] registers, counted from its caller's stack pointer.
    pub saved: [Option<i64>; PRESERVED.len()],
}

struct FunctionSymbol {
    /// Its addresses as linked.
    range: Range<u64>,
    name: Box<str>,
}

/// A part of the file that is loaded.
struct ModuleSegment {
    in_file: Range<u64>,
    /// Its address as linked.
    address: u64,
}

/// One of the two sections of the unwinding tables.
struct UnwindTable {
    /// Its addresses as linked.
    range: Range<u64>,
    bytes: SectionBytes,
}

/// An executable or a library, apart from where any process has mapped it.
pub struct Module {
    name: String,
    segments: Vec<ModuleSegment>,
    eh_frame: Option<UnwindTable>,
    eh_frame_hdr: Option<UnwindTable>,
    /// Its own file, and that of its debug symbols if they are installed.
    files: Vec<File>,
    /// Its functions in the order of their addresses. They are read when it is first found on a stack,
    /// as few libraries ever are.
    functions: OnceLock<Vec<FunctionSymbol>>,
    rules: Mutex<HashMap<u64, Option<Arc<FrameRules>>>>,
    /// Where its code is, if the server has compiled it. Such a module is linked at its own addresses.
    pub compiled_code: Option<Range<u64>>,
}

fn read_functions<'a>(data: impl ReadRef<'a>) -> Vec<FunctionSymbol> {
    let Ok(elf) = ElfFile64::<Endianness, _>::parse(data) else { return Vec::new() };
    let mut functions = Vec::new();
    for symbol in elf.symbols().chain(elf.dynamic_symbols()) {
        if symbol.kind() != SymbolKind::Text || !symbol.is_definition() || symbol.size() == 0 {
            continue;
        }
        let Some(end) = symbol.address().checked_add(symbol.size()) else { continue };
        let Ok(name) = symbol.name() else { continue };
        functions.push(FunctionSymbol { range: symbol.address()..end, name: name.into() });
    }
    functions
}

/// Orders functions by address, with one name for each. Of several, the shortest is the one that
/// programs call it by.
fn sorted(mut functions: Vec<FunctionSymbol>) -> Vec<FunctionSymbol> {
    functions.sort_unstable_by(|a, b| {
        (a.range.start, a.name.len(), &a.name).cmp(&(b.range.start, b.name.len(), &b.name))
    });
    functions.dedup_by_key(|function| function.range.start);
    functions
}

/// Opens the debug symbols with this build id, from the process's own root or else from the agent's.
fn open_debug_symbols(build_id: &[u8], pid: i32) -> Option<File> {
    let (first, rest) = build_id.split_first()?;
    let rest: Vec<_> = rest.iter().map(|byte| format!("{byte:02x}")).collect();
    let relative = format!("usr/lib/debug/.build-id/{first:02x}/{}.debug", rest.concat());
    let roots = [PathBuf::from(format!("/proc/{pid}/root")), "/".into()];
    let paths = roots.iter().map(|root| root.join(&relative));
    paths.filter(|path| path.is_file()).find_map(|path| File::open(path).ok())
}

/// A symbol's name as in the source: demangled if it is C++, and without a version.
fn readable_name(symbol: &str) -> String {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    if symbol.starts_with("_Z")
        && let Ok(mangled) = cpp_demangle::Symbol::new(symbol.as_bytes())
        && let Ok(name) = mangled.demangle_with_options(&options)
    {
        return name;
    }
    symbol.split_once('@').map_or(symbol, |(name, _)| name).into()
}

impl Module {
    fn new<'a>(name: &str, elf: &ElfFile64<'a, Endianness, impl ReadRef<'a>>) -> Self {
        let table = |name| {
            let section = elf.section_by_name(name).filter(|section| section.size() <= MAX_SECTION_BYTES)?;
            let range = section.address()..section.address().checked_add(section.size())?;
            Some(UnwindTable { range, bytes: section.data().ok()?.into() })
        };
        let segments = elf.segments().map(|segment| {
            let (offset, size) = segment.file_range();
            ModuleSegment { in_file: offset..offset.saturating_add(size), address: segment.address() }
        });
        Self {
            name: name.into(),
            segments: segments.collect(),
            eh_frame: table(".eh_frame"),
            eh_frame_hdr: table(".eh_frame_hdr"),
            files: Vec::new(),
            functions: OnceLock::new(),
            rules: Mutex::default(),
            compiled_code: None,
        }
    }

    /// Makes a module of the unwinding table that a process has at `address`. `bytes` go on past its end.
    pub fn compiled(address: u64, bytes: &[u8]) -> Option<Self> {
        let table = EhFrame::new(bytes, NativeEndian);
        let bases = BaseAddresses::default().set_eh_frame(address);
        let mut entries = table.entries(&bases);
        let mut code: Option<Range<u64>> = None;
        let mut length = 0;
        while let Ok(Some(entry)) = entries.next() {
            let CieOrFde::Fde(entry) = entry else { continue };
            let function = entry.parse(EhFrame::cie_from_offset).ok()?;
            let Range { start, end } = code.unwrap_or(function.initial_address()..function.end_address());
            code = Some(start.min(function.initial_address())..end.max(function.end_address()));
            length = function.offset() + size_of::<u32>() + function.entry_len();
        }
        let eh_frame =
            UnwindTable { range: address..address + length as u64, bytes: bytes.get(..length)?.into() };
        Some(Self {
            name: COMPILED_NAME.into(),
            segments: Vec::new(),
            eh_frame: Some(eh_frame),
            eh_frame_hdr: None,
            files: Vec::new(),
            functions: OnceLock::new(),
            rules: Mutex::default(),
            compiled_code: Some(code.filter(|code| u32::try_from(code.end - code.start).is_ok())?),
        })
    }

    /// Reads a module from a file that the process `pid` has mapped.
    pub fn open(name: &str, file: File, pid: i32) -> Option<Self> {
        let cache = ReadCache::new(&file);
        let elf = ElfFile64::parse(&cache).ok()?;
        let mut module = Self::new(name, &elf);
        let debug_symbols =
            elf.build_id().ok().flatten().and_then(|build_id| open_debug_symbols(build_id, pid));
        module.files.push(file);
        module.files.extend(debug_symbols);
        Some(module)
    }

    /// Reads a module that has no file, as the vDSO has not.
    pub fn in_memory(name: &str, image: &[u8]) -> Option<Self> {
        let mut module = Self::new(name, &ElfFile64::parse(image).ok()?);
        module.functions = sorted(read_functions(image)).into();
        Some(module)
    }

    /// What the loader has added to its addresses, given where it put the code at this `offset` of the file.
    pub fn bias(&self, mapped: &Range<u64>, offset: u64) -> Option<u64> {
        // A mapping is of whole pages, so its ends may lie in the neighbouring segments.
        let middle = offset.checked_add((mapped.end - mapped.start) / 2)?;
        let segment = self.segments.iter().find(|segment| segment.in_file.contains(&middle))?;
        Some(
            mapped
                .start
                .wrapping_sub(offset)
                .wrapping_add(segment.in_file.start)
                .wrapping_sub(segment.address),
        )
    }

    /// Describes one mapping of it to a process's unwinder.
    pub fn for_unwinder(&self, mapped: Range<u64>, bias: u64) -> framehop::Module<SectionBytes> {
        // The unwinder counts addresses from the base in 32 bits.
        let base_svma = self.compiled_code.as_ref().map_or(0, |code| code.start);
        let mut sections = ExplicitModuleSectionInfo { base_svma, ..ExplicitModuleSectionInfo::default() };
        if let Some(table) = &self.eh_frame {
            sections.eh_frame_svma = Some(table.range.clone());
            sections.eh_frame = Some(Arc::clone(&table.bytes));
        }
        if let Some(table) = &self.eh_frame_hdr {
            sections.eh_frame_hdr_svma = Some(table.range.clone());
            sections.eh_frame_hdr = Some(Arc::clone(&table.bytes));
        }
        framehop::Module::new(String::new(), mapped, bias.wrapping_add(base_svma), sections)
    }

    /// Finds the entry of the unwinding tables for the function that holds a linked address. Stripping leaves those.
    fn with_entry<T>(
        &self,
        address: u64,
        read: impl FnOnce(&FrameDescriptionEntry<TableReader>, &EhFrame<TableReader>, &BaseAddresses) -> Option<T>,
    ) -> Option<T> {
        let frames = self.eh_frame.as_ref()?;
        let mut bases = BaseAddresses::default().set_eh_frame(frames.range.start);
        let frames = EhFrame::new(&frames.bytes, NativeEndian);
        let entry = if let Some(index) = &self.eh_frame_hdr {
            bases = bases.set_eh_frame_hdr(index.range.start);
            let index = EhFrameHdr::new(&index.bytes, NativeEndian).parse(&bases, 8).ok()?;
            index.table()?.fde_for_address(&frames, &bases, address, EhFrame::cie_from_offset)
        } else {
            frames.fde_for_address(&bases, address, EhFrame::cie_from_offset)
        };
        read(&entry.ok()?, &frames, &bases)
    }

    /// The start of the function that holds a linked address.
    pub fn start_of_function(&self, address: u64) -> Option<u64> {
        self.with_entry(address, |entry, _, _| Some(entry.initial_address()))
    }

    /// The rules of the function that holds a linked address, as they are when it has come that far.
    pub fn rules_at(&self, address: u64) -> Option<Arc<FrameRules>> {
        let mut known = self.rules.lock();
        if known.len() >= MAX_KNOWN_RULES {
            known.clear();
        }
        let read = |entry: &FrameDescriptionEntry<TableReader>,
                    frames: &EhFrame<TableReader>,
                    bases: &BaseAddresses| {
            let mut context = UnwindContext::new();
            let row = entry.unwind_info_for_address(frames, bases, &mut context, address).ok()?;
            let saved = PRESERVED.map(|number| match row.register(Register(number)) {
                Some(RegisterRule::Offset(offset)) => Some(offset),
                _ => None,
            });
            let name = self.symbol_at(address).map(|function| function.name.clone()).unwrap_or_default();
            Some(Arc::new(FrameRules { start: entry.initial_address(), name, saved }))
        };
        known.entry(address).or_insert_with(|| self.with_entry(address, read)).clone()
    }

    /// A symbol counts only within its own size, so a function that has lost its name never goes by its neighbour's.
    fn symbol_at(&self, address: u64) -> Option<&FunctionSymbol> {
        let functions = self.functions.get_or_init(|| {
            sorted(self.files.iter().flat_map(|file| read_functions(&ReadCache::new(file))).collect())
        });
        let before = &functions[..functions.partition_point(|function| function.range.start <= address)];
        before.last().filter(|function| function.range.contains(&address))
    }

    /// The name of the function that holds a linked address, made fit to be a frame of a folded stack.
    /// One that has lost its name goes by its address.
    pub fn name_at(&self, address: u64) -> String {
        let name = match self.symbol_at(address) {
            Some(function) => readable_name(&function.name),
            None if self.compiled_code.is_some() => self.name.clone(),
            None => format!("{}+{:#x}", self.name, self.start_of_function(address).unwrap_or(address)),
        };
        name.chars().take(MAX_NAME_CHARS).map(|c| if c == ';' || c.is_control() { '_' } else { c }).collect()
    }
}
