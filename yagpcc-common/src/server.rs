use bytemuck::{Pod, Zeroable};

use crate::{GreenplumLayout, LabelLayout, Memory, role};

/// Where one server keeps what the probes read. Addresses are the same in all its processes, and
/// 0 where the variable could not be found.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Server {
    /// The address of `pgBufferUsage`.
    pub buffer_usage: u64,
    /// The address of `pgWalUsage`.
    pub wal_usage: u64,
    /// The lower of `PqSendStart` and `PqSendPointer`. A stripped binary does not say which is
    /// which, but the pointer never holds the smaller value.
    pub send_marks: u64,
    /// Distance from there to the other one; 0 if the first is known to be the pointer.
    pub send_mark_gap: u32,
    pub buffer_usage_size: u32,
    pub status: StatusLayout,
    pub labels: LabelLayout,
    pub greenplum: GreenplumLayout,

    pub my_status_entry: u64,
    pub my_port: u64,
    pub am_walsender: u64,
    pub database_encoding: u64,
    pub send_buffer: u64,
    pub receive_buffer: u64,
    pub receive_pointer: u64,
    pub debug_query_string: u64,
    pub active_portal: u64,
    pub error_stack: u64,
    pub error_depth: u64,

    pub port_database: u32,
    pub port_user: u32,
    pub port_remote_host: u32,
    pub port_remote_port: u32,
    pub error_size: u32,
    pub error_level: u32,
    pub error_sqlstate: u32,
    pub error_message: u32,
    /// The value of `ERROR`; `FATAL` and `PANIC` are above it.
    pub level_error: u32,
    pub portal_source_text: u32,
    pub query_desc_source_text: u32,
    pub query_desc_estate: u32,
    pub estate_rows: u32,
    /// 0 where `EndCommand` takes the tag as text.
    pub completion_rows: u32,
    /// Which argument of `ProcessUtility`, from 0, is its context.
    pub utility_context_argument: u32,
    pub utility_subcommand: u32,
}

impl Server {
    /// How many servers can be watched at once.
    pub const CAPACITY: u32 = 256;

    /// What a child of the postmaster is, once it has logged in.
    #[inline]
    pub fn role_of(&self, process: &impl Memory) -> u8 {
        let is_set = |flag| process.value::<u8>(flag).unwrap_or(0) != 0;
        if process.pointer(self.my_port) == 0
            || is_set(self.am_walsender)
            || is_set(self.greenplum.am_fts_handler)
        {
            role::BACKGROUND
        } else if process.value(self.greenplum.role) == Some(self.greenplum.execute_role) {
            role::EXECUTOR
        } else {
            role::CLIENT
        }
    }
}

/// The layout of `PgBackendStatus`, a backend's row of `pg_stat_activity`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct StatusLayout {
    /// Bytes from the start that cover every field below.
    pub span: u32,
    pub pid: u32,
    pub backend_start: u32,
    pub activity_start: u32,
    pub state: u32,
    pub application: u32,
    pub text: u32,
    /// 0 before PostgreSQL 14.
    pub query_id: u32,
    pub running_state: u32,
    pub idle_state: u32,
    pub in_transaction_state: u32,
    pub aborted_state: u32,
    /// The entry's copy of a text is cut silently. One of this many bytes or more may have been.
    pub cut_from: u32,
    pub padding: u32,
}

impl StatusLayout {
    pub const MAX_SPAN: usize = 512;
    /// The offset of `st_changecount`, which comes first in every version.
    pub const CHANGE_COUNT: u32 = 0;

    pub const fn is_idle(&self, state: u32) -> bool {
        state == self.idle_state || state == self.in_transaction_state || state == self.aborted_state
    }
}
