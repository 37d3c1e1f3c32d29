//! Chooses the layout for one build of a server.

use std::fs::File;

use object::{Object, ObjectSection, ReadCache, read::elf::ElfFile64};
use yagpcc_common::Memory;

use super::loaded::LoadedServer;
use crate::{
    binary::Binary,
    layout::{Build, Lacking, Layout},
};

/// The most constants that are searched in one file. Greenplum with GPORCA has a tenth of it.
const MAX_CONSTANT_BYTES: u64 = 64 << 20;

fn build_in(file: &File) -> Option<Build> {
    let cache = ReadCache::new(file);
    let elf = ElfFile64::<object::Endianness, _>::parse(&cache).ok()?;
    let constants = elf.section_by_name(".rodata").filter(|section| section.size() <= MAX_CONSTANT_BYTES)?;
    Some(Build::in_constants(constants.data().ok()?)).filter(|build| *build != Build::default())
}

/// The build that a server's files say they are.
pub fn build_of(files: &[File]) -> Build {
    files.iter().find_map(build_in).unwrap_or_default()
}

/// The first layout whose node tags are the server's, or else the first of all.
pub fn best_layout(candidates: &[Layout], binary: &Binary) -> Option<Layout> {
    let fitting = candidates.iter().find(|layout| binary.check_node_tags(layout).is_ok());
    fitting.or(candidates.first()).cloned()
}

impl LoadedServer {
    /// Checks the layout's node tags against the server's code, and against a node in the postmaster's memory.
    pub(super) fn check_node_tags(&self) -> Result<(), Lacking> {
        self.binary.check_node_tags(&self.layout)?;
        let live = self.global("TopMemoryContext").and_then(|context| self.memory.value::<u32>(context));
        match (live, self.layout.get("T_AllocSetContext")) {
            (Some(actual), Some(expected)) if actual != expected => Err(Lacking(format!(
                "the server's T_AllocSetContext is {actual}, and the layout says {expected}"
            ))),
            _ => Ok(()),
        }
    }
}
