//! Finds the unwinding tables of the code that a server has compiled for a statement's expressions.
//!
//! Long statements are those that get compiled. LLVM puts the tables in memory that is anonymous and read-only, as
//! hardly anything else in a backend is.

use procfs::process::{MMPermissions, MMapPath, MemoryMap};

use super::module::Module;
use crate::process::ProcessMemory;

const MAX_MAPPINGS: usize = 64;
const MAX_MAPPING_BYTES: u64 = 4 << 20;
/// How a table goes on after the length of its first entry: the id of a CIE, its version and its augmentation.
const TABLE_START: &[u8] = b"\0\0\0\0\x01zR\0";
const LENGTH_BYTES: usize = 4;

fn may_hold_tables(map: &MemoryMap) -> bool {
    map.pathname == MMapPath::Anonymous
        && map.perms == MMPermissions::READ | MMPermissions::PRIVATE
        && map.address.1 - map.address.0 <= MAX_MAPPING_BYTES
}

/// A module for each table that the process has.
pub fn modules(pid: i32, maps: &[MemoryMap]) -> Vec<Module> {
    let mut modules = Vec::new();
    for map in maps.iter().filter(|map| may_hold_tables(map)).take(MAX_MAPPINGS) {
        let (start, end) = map.address;
        let mut bytes = vec![0; usize::try_from(end - start).unwrap_or(0)];
        if ProcessMemory(pid).read(start, &mut bytes).is_err() {
            continue;
        }
        let tables =
            memchr::memmem::find_iter(&bytes, TABLE_START).filter_map(|at| at.checked_sub(LENGTH_BYTES));
        for offset in tables.take(MAX_MAPPINGS.saturating_sub(modules.len())) {
            modules.extend(Module::compiled(start + offset as u64, &bytes[offset..]));
        }
    }
    modules
}
