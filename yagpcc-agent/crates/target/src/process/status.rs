//! Reads a backend's entry in the server's table of activity.

use yagpcc_common::StatusLayout;

use super::memory::ProcessMemory;

/// Entries that lie further apart than this, on average, are quicker to read one by one.
const MAX_BYTES_PER_ENTRY: u64 = 8192;

/// A backend's `PgBackendStatus`, the row behind `pg_stat_activity`.
#[derive(Clone, Copy, Debug)]
pub struct StatusEntry {
    pub pid: i32,
    /// When the backend started, in microseconds since 2000.
    pub backend_start: i64,
    /// When its latest statement started, in microseconds since 2000.
    pub activity_start: i64,
    /// When it entered its state, in microseconds since 2000.
    pub state_start: i64,
    /// The server's count of changes to the entry.
    pub changes: u32,
    /// Its `BackendState`, whose values the layout gives.
    pub state: u32,
    /// The address of the statement's text.
    pub text: u64,
    /// The statement's query id, or 0 on a server that has none.
    pub query_id: i64,
}

impl StatusEntry {
    pub fn read(memory: ProcessMemory, address: u64, layout: &StatusLayout) -> Option<Self> {
        let mut buffer = [0; StatusLayout::MAX_SPAN];
        let bytes = buffer.get_mut(..layout.span as usize)?;
        memory.read(address, bytes).ok()?;
        Self::parse(bytes, layout)
    }

    /// Reads the entries at these addresses. They lie together in shared memory, so one read has them all.
    pub fn read_all(memory: ProcessMemory, addresses: &[u64], layout: &StatusLayout) -> Vec<Option<Self>> {
        let first = addresses.iter().copied().min().unwrap_or(0);
        let len = (addresses.iter().copied().max().unwrap_or(0) - first).saturating_add(layout.span.into());
        let is_dense = len <= MAX_BYTES_PER_ENTRY * addresses.len() as u64;
        let mut bytes = vec![0; if is_dense { len.try_into().unwrap_or(0) } else { 0 }];
        if !is_dense || memory.read(first, &mut bytes).is_err() {
            return addresses.iter().map(|&address| Self::read(memory, address, layout)).collect();
        }
        let parse =
            |&address: &u64| Self::parse(bytes.get(usize::try_from(address - first).ok()?..)?, layout);
        addresses.iter().map(parse).collect()
    }

    fn parse(bytes: &[u8], layout: &StatusLayout) -> Option<Self> {
        fn field<const N: usize>(bytes: &[u8], offset: u32) -> Option<[u8; N]> {
            bytes.get(offset as usize..)?.first_chunk().copied()
        }
        Some(Self {
            pid: i32::from_ne_bytes(field(bytes, layout.pid)?),
            backend_start: i64::from_ne_bytes(field(bytes, layout.backend_start)?),
            activity_start: i64::from_ne_bytes(field(bytes, layout.activity_start)?),
            // It follows the statement's start in every version.
            state_start: i64::from_ne_bytes(field(bytes, layout.activity_start + 8)?),
            changes: u32::from_ne_bytes(field(bytes, StatusLayout::CHANGE_COUNT)?),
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
