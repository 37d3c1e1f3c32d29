//! Reads a Greenplum process's open interconnects from outside.

use yagpcc_common::{GreenplumLayout, Interconnect, Memory};

use super::memory::ProcessMemory;

/// The interconnects that a process has open, oldest first.
///
/// It is `None` if they cannot be found, or changed while they were read.
pub fn open_interconnects(memory: ProcessMemory, layout: &GreenplumLayout) -> Option<Vec<Interconnect>> {
    let head: u64 = memory.value(layout.open_interconnects)?;
    let newest = if head == 0 { None } else { Some(head) };
    let handles = std::iter::successors(newest, |&handle| memory.follow(handle, layout.next_interconnect));
    let mut open = Vec::new();
    for handle in handles.take(Interconnect::MAX_OPEN) {
        let mut interconnect = read_twice(memory, layout, handle)?;
        // They share these counters, and an earlier reading after a later one would pass for a reset.
        if !open.is_empty() {
            interconnect.has_statistics = 0;
        }
        open.push(interconnect);
    }
    open.reverse();
    Some(open)
}

/// Reads one interconnect. If it is still there at a second reading, the first was not of freed memory.
fn read_twice(memory: ProcessMemory, layout: &GreenplumLayout, handle: u64) -> Option<Interconnect> {
    let mut first = Interconnect::default();
    first.read(&memory, layout, memory.pointer(handle));
    let mut second = Interconnect::default();
    second.read(&memory, layout, memory.pointer(handle));
    let is_same = first.layer == second.layer && first.instance == second.instance;
    (first.layer != 0 && is_same).then_some(first)
}
