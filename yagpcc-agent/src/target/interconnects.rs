//! Reads a Greenplum process's open interconnects from outside.

use yagpcc_common::{GreenplumLayout, Interconnect, Memory};

use super::ProcessMemory;

/// Where a node of the list keeps the next. The struct is private, so no header can tell; a wrong
/// place leads to nothing that passes for an interconnect.
const NEXT: u32 = 16;
/// A coordinator's backend has one for each open cursor.
const MOST: usize = 16;

/// Oldest first. `None` if they cannot be found, or changed while they were read.
pub fn open_interconnects(memory: ProcessMemory, layout: &GreenplumLayout) -> Option<Vec<Interconnect>> {
    let newest = Some(memory.value::<u64>(layout.open_interconnects)?).filter(|&node| node != 0);
    let nodes = std::iter::successors(newest, |&node| memory.follow(node, NEXT)).take(MOST);
    let read = |node| {
        let [mut first, mut second] = [Interconnect::default(); 2];
        first.read(&memory, layout, memory.pointer(node));
        // If it is still there afterwards, what was read had not been freed.
        second.read(&memory, layout, memory.pointer(node));
        (first.layer != 0 && (first.layer, first.instance) == (second.layer, second.instance))
            .then_some(first)
    };
    let mut open: Vec<_> = nodes.map(read).collect::<Option<_>>()?;
    open.reverse();
    Some(open)
}
