//! Reads a Greenplum process's open interconnects from outside.

use yagpcc_common::{GreenplumLayout, Interconnect, Memory};

use crate::ProcessMemory;

/// Oldest first. `None` if they cannot be found, or changed while they were read.
pub fn open_interconnects(memory: ProcessMemory, layout: &GreenplumLayout) -> Option<Vec<Interconnect>> {
    let newest = Some(memory.value::<u64>(layout.open_interconnects)?).filter(|&node| node != 0);
    let nodes = std::iter::successors(newest, |&node| memory.follow(node, Interconnect::NEXT))
        .take(Interconnect::MAX_OPEN);
    let read = |node| {
        let [mut first, mut second] = [Interconnect::default(); 2];
        first.read(&memory, layout, memory.pointer(node));
        // If it is still there afterwards, what was read had not been freed.
        second.read(&memory, layout, memory.pointer(node));
        (first.layer != 0 && (first.layer, first.instance) == (second.layer, second.instance))
            .then_some(first)
    };
    let mut open: Vec<_> = nodes.map(read).collect::<Option<_>>()?;
    // They share these counters, and an earlier reading after a later one would pass for a reset.
    open.iter_mut().skip(1).for_each(|older| older.has_statistics = 0);
    open.reverse();
    Some(open)
}
