//! The bounds of a file's functions. They are in its unwinding tables, which stripping leaves.

use std::ops::Range;

use gimli::{BaseAddresses, EhFrame, EhFrameHdr, LittleEndian, UnwindSection};
use object::{Object, ObjectSection};

use super::object_file::{Elf, Symbol};

/// This bounds the work on a hostile file. A server's own sections are under a tenth of it.
const MAX_SECTION_BYTES: u64 = 64 << 20;

struct ElfSection<'a> {
    address: u64,
    bytes: &'a [u8],
}

/// A file's unwinding tables.
pub struct Functions<'a> {
    /// `.eh_frame`, the tables themselves.
    frames: ElfSection<'a>,
    /// `.eh_frame_hdr`, their index by address.
    index: ElfSection<'a>,
}

impl<'a> Functions<'a> {
    /// Finds the tables; `None` if the file has none.
    pub fn new(elf: &'a Elf<'a>) -> Option<Self> {
        let section = |name| {
            let section = elf.section_by_name(name).filter(|section| section.size() <= MAX_SECTION_BYTES)?;
            Some(ElfSection { address: section.address(), bytes: section.data().ok()? })
        };
        Some(Self { frames: section(".eh_frame")?, index: section(".eh_frame_hdr")? })
    }

    /// The bounds of the function that holds `address`. A function's cold part counts as one of its own.
    pub fn bounds(&self, address: u64) -> Option<Range<u64>> {
        let bases =
            BaseAddresses::default().set_eh_frame(self.frames.address).set_eh_frame_hdr(self.index.address);
        let index = EhFrameHdr::new(self.index.bytes, LittleEndian).parse(&bases, 8).ok()?;
        let frames = EhFrame::new(self.frames.bytes, LittleEndian);
        let entry =
            index.table()?.fde_for_address(&frames, &bases, address, EhFrame::cie_from_offset).ok()?;
        Some(entry.initial_address()..entry.end_address())
    }

    /// The function that starts at `address`, if one does.
    pub fn starting_at(&self, address: u64) -> Option<Symbol> {
        let bounds = self.bounds(address).filter(|bounds| bounds.start == address)?;
        Some(Symbol { address, size: bounds.end.checked_sub(address)? })
    }
}
