//! Reading a server process's memory. It never stops the process, and what it returns may be
//! anything: the process changes it meanwhile.

use std::io::IoSliceMut;

use bytemuck::Pod;
use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};
use yagpcc_common::Memory;

/// The size of a page. Reading a string stops at each multiple of it, in case the next page is not mapped.
const PAGE: usize = 4096;

/// Copies a process's memory at an address into a buffer, and says whether that worked.
pub type Fill<'a> = &'a dyn Fn(u64, &mut [u8]) -> bool;

/// The memory of the process with this pid.
#[derive(Clone, Copy, Debug)]
pub struct ProcessMemory(pub i32);

impl ProcessMemory {
    /// Fills `into` from `address`. A partial read is an error.
    pub fn read(self, address: u64, into: &mut [u8]) -> nix::Result<()> {
        let remote =
            RemoteIoVec { base: address.try_into().map_err(|_| nix::Error::EFAULT)?, len: into.len() };
        let copied = process_vm_readv(Pid::from_raw(self.0), &mut [IoSliceMut::new(into)], &[remote])?;
        if copied == remote.len { Ok(()) } else { Err(nix::Error::EFAULT) }
    }

    /// Up to `limit` bytes of a C string, and whether it goes on.
    pub fn string(self, address: u64, limit: usize) -> Option<(Vec<u8>, bool)> {
        let mut bytes = Vec::new();
        while bytes.len() <= limit {
            let start = bytes.len();
            let from = usize::try_from(address).ok()?.checked_add(start)?;
            bytes.resize(start + PAGE - from % PAGE, 0);
            self.read(from as u64, &mut bytes[start..]).ok()?;
            if let Some(end) = memchr::memchr(0, &bytes[start..]) {
                bytes.truncate(start + end);
                break;
            }
        }
        let is_cut = bytes.len() > limit;
        bytes.truncate(limit);
        Some((bytes, is_cut))
    }

    /// The pointer in the field at `offset` of the struct at `base`; `None` if either is null.
    pub fn follow(self, base: u64, offset: u32) -> Option<u64> {
        self.value(base.checked_add(offset.into())?).filter(|&pointer| pointer != 0)
    }
}

impl Memory for ProcessMemory {
    fn value<T: Pod>(&self, address: u64) -> Option<T> {
        let mut value = T::zeroed();
        self.read(address, bytemuck::bytes_of_mut(&mut value)).ok().map(|()| value)
    }

    fn fill(&self, address: u64, into: &mut [u8]) -> bool {
        self.read(address, into).is_ok()
    }

    fn text(&self, address: u64, into: &mut [u8]) {
        let (bytes, _) = self.string(address, into.len().saturating_sub(1)).unwrap_or_default();
        into.fill(0);
        into[..bytes.len()].copy_from_slice(&bytes);
    }
}

/// A buffer up to its first NUL.
pub fn c_string(buffer: &[u8]) -> &[u8] {
    &buffer[..memchr::memchr(0, buffer).unwrap_or(buffer.len())]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_are_read_across_pages_up_to_the_limit() {
        let memory = ProcessMemory(std::process::id().cast_signed());
        let text = [vec![b'x'; 3 * PAGE], vec![0]].concat();
        let address = text.as_ptr() as u64;
        assert_eq!(memory.string(address, 3 * PAGE), Some((vec![b'x'; 3 * PAGE], false)));
        assert_eq!(memory.string(address, 3 * PAGE - 1), Some((vec![b'x'; 3 * PAGE - 1], true)));
        assert_eq!((memory.string(0, 10), memory.string(u64::MAX, 10)), (None, None));
    }
}
