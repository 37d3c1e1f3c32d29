//! What the server itself says that a process waits for.

use yagpcc_common::Memory;
use yagpcc_model::Wait;

use super::memory::ProcessMemory;
use crate::layout::Layout;

/// The types of wait event that the breakdown has a part for: the top byte of each one's events, its name in
/// `pg_stat_activity`, and that part. Those from 0xA0 are Greenplum's.
const EVENT_TYPES: [(u32, &str, Wait); 7] = [
    (0x01, "LWLock", Wait::Lock),
    (0x03, "Lock", Wait::Lock),
    (0x04, "BufferPin", Wait::Lock),
    (0x06, "Client", Wait::Client),
    (0x0A, "IO", Wait::Disk),
    (0xA0, "ResourceGroup", Wait::Lock),
    (0xA1, "ResourceQueue", Wait::Lock),
];

/// An extension's events say nothing of what it waits for.
const EXTENSION_TYPE: u32 = 0x07;

/// The events in which a Greenplum process waits for its statement's other processes, by their names in the layout
/// and in `pg_stat_activity`. They are of the type IPC, as are those of shared scans and of starting a gang.
const INTERCONNECT_EVENTS: [(&str, &str); 3] = [
    ("WAIT_EVENT_INTERCONNECT", "Interconnect"),
    ("WAIT_EVENT_DISP_FINISH", "Dispatch/Finish"),
    ("WAIT_EVENT_DISP_RESULT", "Dispatch/Result"),
];

/// The wait that a row of `pg_stat_activity` shows; `None` if it shows none.
pub fn wait_named(event_type: &str, event: &str) -> Option<Wait> {
    if event_type.is_empty() {
        return None;
    }
    if INTERCONNECT_EVENTS.iter().any(|&(_, name)| name == event) {
        return Some(Wait::Interconnect);
    }
    Some(EVENT_TYPES.iter().find(|&&(_, name, _)| name == event_type).map_or(Wait::Other, |&(.., wait)| wait))
}

/// Where a backend says what it waits for: at `offset` from what the variable at `pointer` holds.
#[derive(Clone, Copy, Debug)]
pub struct WaitEvents {
    pointer: u64,
    offset: u32,
    /// The value of each of [`INTERCONNECT_EVENTS`] that the server has.
    interconnect_events: [Option<u32>; INTERCONNECT_EVENTS.len()],
}

impl WaitEvents {
    pub(crate) fn new(pointer: u64, offset: u32, layout: &Layout) -> Self {
        Self { pointer, offset, interconnect_events: INTERCONNECT_EVENTS.map(|(fact, _)| layout.get(fact)) }
    }

    /// The wait that a process's event stands for; `None` if it has no event, or one that does not tell.
    pub fn read(self, memory: ProcessMemory) -> Option<Wait> {
        let event: u32 = memory.value(memory.follow(self.pointer, 0)?.checked_add(self.offset.into())?)?;
        if self.interconnect_events.contains(&Some(event)) {
            return Some(Wait::Interconnect);
        }
        match event >> 24 {
            0 | EXTENSION_TYPE => None,
            byte => Some(
                EVENT_TYPES
                    .iter()
                    .find(|&&(known, ..)| known == byte)
                    .map_or(Wait::Other, |&(.., wait)| wait),
            ),
        }
    }
}
