//! Reads a backend's entry in the server's table of activity.

use yagpcc_common::StatusLayout;

use super::memory::ProcessMemory;

/// A backend's `PgBackendStatus`, the row behind `pg_stat_activity`.
#[derive(Clone, Copy, Debug)]
pub struct StatusEntry {
    pub pid: i32,
    /// When the backend started, in microseconds since 2000.
    pub backend_start: i64,
    /// When its latest statement started, in microseconds since 2000.
    pub activity_start: i64,
    /// Its `BackendState`, whose values the layout gives.
    pub state: u32,
    /// The address of the statement's text.
    pub text: u64,
    /// The statement's query id, or 0 on a server that has none.
    pub query_id: i64,
}

impl StatusEntry {
    pub fn read(memory: ProcessMemory, address: u64, layout: &StatusLayout) -> Option<Self> {
        fn field<const N: usize>(bytes: &[u8], offset: u32) -> Option<[u8; N]> {
            bytes.get(offset as usize..)?.first_chunk().copied()
        }
        let mut buffer = [0; StatusLayout::MAX_SPAN];
        let bytes = buffer.get_mut(..layout.span as usize)?;
        memory.read(address, bytes).ok()?;
        Some(Self {
            pid: i32::from_ne_bytes(field(bytes, layout.pid)?),
            backend_start: i64::from_ne_bytes(field(bytes, layout.backend_start)?),
            activity_start: i64::from_ne_bytes(field(bytes, layout.activity_start)?),
            state: u32::from_ne_bytes(field(bytes, layout.state)?),
            text: u64::from_ne_bytes(field(bytes, layout.text)?),
            query_id: if layout.query_id == 0 {
                0
            } else {
                i64::from_ne_bytes(field(bytes, layout.query_id)?)
            },
        })
    }
}
