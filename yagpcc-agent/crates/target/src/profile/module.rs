//! One executable or library: how to unwind through it, and what its functions are called.

use std::{cell::OnceCell, fs::File, ops::Range, path::PathBuf, sync::Arc};

use framehop::ExplicitModuleSectionInfo;
use gimli::{BaseAddresses, EhFrame, EhFrameHdr, NativeEndian, UnwindSection};
use object::{
    Endianness, Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache, ReadRef, SymbolKind,
    read::elf::ElfFile64,
};

pub type Bytes = Arc<[u8]>;

/// LLVM's, the largest that a server loads, is a tenth of this.
const LARGEST_SECTION: u64 = 64 << 20;
const LONGEST_NAME: usize = 200;

/// With addresses as linked, in their order.
type Functions = Vec<(Range<u64>, Box<str>)>;

pub struct Module {
    name: String,
    /// Where each part of the file is linked to be.
    segments: Vec<(Range<u64>, u64)>,
    eh_frame: Option<(Range<u64>, Bytes)>,
    eh_frame_hdr: Option<(Range<u64>, Bytes)>,
    /// Itself, and its debug symbols if they are installed.
    files: Vec<File>,
    /// Read when it is first found on a stack, as few libraries ever are.
    functions: OnceCell<Functions>,
}

fn functions<'a>(data: impl ReadRef<'a>) -> Functions {
    let Ok(elf) = ElfFile64::<Endianness, _>::parse(data) else { return Vec::new() };
    let all = elf
        .symbols()
        .chain(elf.dynamic_symbols())
        .filter(|it| it.kind() == SymbolKind::Text && it.is_definition() && it.size() != 0);
    all.filter_map(|it| Some((it.address()..it.address().checked_add(it.size())?, it.name().ok()?.into())))
        .collect()
}

fn sorted(mut functions: Functions) -> Functions {
    // Of several names for one function, the shortest is the one that programs call it by.
    functions.sort_unstable_by(|a, b| (a.0.start, a.1.len(), &a.1).cmp(&(b.0.start, b.1.len(), &b.1)));
    functions.dedup_by_key(|function| function.0.start);
    functions
}

impl Module {
    /// With where its debug symbols would be, from the root.
    fn parse<'a>(name: &str, data: impl ReadRef<'a>) -> Option<(Self, Option<PathBuf>)> {
        let elf = ElfFile64::<Endianness, _>::parse(data).ok()?;
        let section = |name| {
            let section = elf.section_by_name(name).filter(|it| it.size() <= LARGEST_SECTION)?;
            Some((
                section.address()..section.address().checked_add(section.size())?,
                section.data().ok()?.into(),
            ))
        };
        let segments = elf.segments().map(|it| (it.file_range(), it.address()));
        let debug = elf.build_id().ok().flatten().and_then(<[u8]>::split_first).map(|(first, rest)| {
            let rest: Vec<_> = rest.iter().map(|byte| format!("{byte:02x}")).collect();
            format!("usr/lib/debug/.build-id/{first:02x}/{}.debug", rest.concat()).into()
        });
        let module = Self {
            name: name.into(),
            segments: segments
                .map(|((offset, size), address)| (offset..offset.saturating_add(size), address))
                .collect(),
            eh_frame: section(".eh_frame"),
            eh_frame_hdr: section(".eh_frame_hdr"),
            files: Vec::new(),
            functions: OnceCell::new(),
        };
        Some((module, debug))
    }

    /// Debug symbols are looked for in the process's own root, and in ours.
    pub fn open(name: &str, file: File, pid: i32) -> Option<Self> {
        let (module, debug) = Self::parse(name, &ReadCache::new(&file))?;
        let roots = [PathBuf::from(format!("/proc/{pid}/root")), "/".into()];
        let debug = debug.and_then(|path| {
            roots
                .iter()
                .map(|root| root.join(&path))
                .filter(|it| it.is_file())
                .find_map(|it| File::open(it).ok())
        });
        Some(Self { files: [file].into_iter().chain(debug).collect(), ..module })
    }

    pub fn in_memory(name: &str, image: &[u8]) -> Option<Self> {
        Some(Self { functions: sorted(functions(image)).into(), ..Self::parse(name, image)?.0 })
    }

    /// What the loader has added to its addresses, given where it put the code at this `offset` of the file.
    pub fn bias(&self, mapped: &Range<u64>, offset: u64) -> Option<u64> {
        let middle = offset.checked_add((mapped.end - mapped.start) / 2)?;
        let (in_file, linked) = self.segments.iter().find(|it| it.0.contains(&middle))?;
        Some(mapped.start.wrapping_sub(offset).wrapping_add(in_file.start).wrapping_sub(*linked))
    }

    pub fn unwinding(&self, mapped: Range<u64>, bias: u64) -> framehop::Module<Bytes> {
        let ((eh_frame_svma, eh_frame), (eh_frame_hdr_svma, eh_frame_hdr)) =
            (self.eh_frame.clone().unzip(), self.eh_frame_hdr.clone().unzip());
        let sections = ExplicitModuleSectionInfo {
            eh_frame_svma,
            eh_frame,
            eh_frame_hdr_svma,
            eh_frame_hdr,
            ..ExplicitModuleSectionInfo::default()
        };
        framehop::Module::new(String::new(), mapped, bias, sections)
    }

    /// Stripping leaves the unwinding tables, which have every function's bounds.
    pub fn start_of_function(&self, address: u64) -> Option<u64> {
        let ((frames_at, frames), (header_at, header)) =
            (self.eh_frame.as_ref()?, self.eh_frame_hdr.as_ref()?);
        let bases = BaseAddresses::default().set_eh_frame(frames_at.start).set_eh_frame_hdr(header_at.start);
        let header = EhFrameHdr::new(header, NativeEndian).parse(&bases, 8).ok()?;
        let entry = header.table()?.fde_for_address(
            &EhFrame::new(frames, NativeEndian),
            &bases,
            address,
            EhFrame::cie_from_offset,
        );
        Some(entry.ok()?.initial_address())
    }

    /// `address` is as linked. A symbol counts only within its own size, so a function that has lost
    /// its name goes by its address, and never by its neighbour's.
    pub fn name_at(&self, address: u64) -> String {
        let all = self.functions.get_or_init(|| {
            sorted(self.files.iter().flat_map(|file| functions(&ReadCache::new(file))).collect())
        });
        let before = all[..all.partition_point(|it| it.0.start <= address)].last();
        let name = match before.filter(|it| it.0.contains(&address)) {
            None => format!("{}+{:#x}", self.name, self.start_of_function(address).unwrap_or(address)),
            Some((_, name)) => {
                let demangled =
                    cpp_demangle::Symbol::new(name.as_bytes()).ok().filter(|_| name.starts_with("_Z"));
                let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
                let demangled = demangled.and_then(|symbol| symbol.demangle_with_options(&options).ok());
                demangled.unwrap_or_else(|| name.split('@').next().unwrap_or_default().into())
            }
        };
        name.chars().take(LONGEST_NAME).map(|c| if c == ';' || c.is_control() { '_' } else { c }).collect()
    }
}
