//! One executable or library: how to unwind through it, and what its functions are called.

use std::{cell::OnceCell, fs::File, ops::Range, path::PathBuf, sync::Arc};

use framehop::ExplicitModuleSectionInfo;
use gimli::{BaseAddresses, EhFrame, EhFrameHdr, NativeEndian, UnwindSection};
use object::{
    Endianness, Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache, ReadRef, SymbolKind,
    read::elf::ElfFile64,
};

/// The contents of a section, which the unwinders of all processes share.
pub type SectionBytes = Arc<[u8]>;

/// The largest section that is read. LLVM's, the largest that a server loads, is a tenth of this.
const MAX_SECTION_BYTES: u64 = 64 << 20;
const MAX_NAME_CHARS: usize = 200;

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
    functions: OnceCell<Vec<FunctionSymbol>>,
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
            functions: OnceCell::new(),
        }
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
        let mut sections = ExplicitModuleSectionInfo::default();
        if let Some(table) = &self.eh_frame {
            sections.eh_frame_svma = Some(table.range.clone());
            sections.eh_frame = Some(Arc::clone(&table.bytes));
        }
        if let Some(table) = &self.eh_frame_hdr {
            sections.eh_frame_hdr_svma = Some(table.range.clone());
            sections.eh_frame_hdr = Some(Arc::clone(&table.bytes));
        }
        framehop::Module::new(String::new(), mapped, bias, sections)
    }

    /// The start of the function that holds a linked address. It comes from the unwinding tables, which
    /// stripping leaves.
    pub fn start_of_function(&self, address: u64) -> Option<u64> {
        let frames = self.eh_frame.as_ref()?;
        let index = self.eh_frame_hdr.as_ref()?;
        let bases =
            BaseAddresses::default().set_eh_frame(frames.range.start).set_eh_frame_hdr(index.range.start);
        let index = EhFrameHdr::new(&index.bytes, NativeEndian).parse(&bases, 8).ok()?;
        let frames = EhFrame::new(&frames.bytes, NativeEndian);
        let entry =
            index.table()?.fde_for_address(&frames, &bases, address, EhFrame::cie_from_offset).ok()?;
        Some(entry.initial_address())
    }

    /// The name of the function that holds a linked address, made fit to be a frame of a folded stack.
    ///
    /// A symbol counts only within its own size, so a function that has lost its name goes by its
    /// address, and never by its neighbour's name.
    pub fn name_at(&self, address: u64) -> String {
        let functions = self.functions.get_or_init(|| {
            sorted(self.files.iter().flat_map(|file| read_functions(&ReadCache::new(file))).collect())
        });
        let before = &functions[..functions.partition_point(|function| function.range.start <= address)];
        let name = match before.last() {
            Some(function) if function.range.contains(&address) => readable_name(&function.name),
            _ => format!("{}+{:#x}", self.name, self.start_of_function(address).unwrap_or(address)),
        };
        name.chars().take(MAX_NAME_CHARS).map(|c| if c == ';' || c.is_control() { '_' } else { c }).collect()
    }
}
