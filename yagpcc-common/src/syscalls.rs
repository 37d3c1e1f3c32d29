//! What the tracer of system calls shares with the agent.

use bytemuck::{Pod, Zeroable};

/// Byte offsets along the way from a system call to the inode that it works on.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct FileLayout {
    pub regs_first_argument: u32,
    pub task_files: u32,
    pub files_table: u32,
    pub table_size: u32,
    pub table_files: u32,
    pub file_inode: u32,
    pub inode_number: u32,
}

/// What a system call's first argument and its result are.
pub mod call_kind {
    pub const PLAIN: u32 = 0;
    pub const ON_FILE: u32 = 1;
    /// On a file, and it returns a count of bytes.
    pub const MOVES_BYTES: u32 = 2;
    /// How many system calls have a kind. Those with higher numbers are plain.
    pub const NUMBERS: u32 = 512;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct CallKey {
    /// 0 unless the call is on a file.
    pub inode: u64,
    pub descriptor: u32,
    pub number: u32,
    /// The calling thread. With it in the key, no two CPUs ever change one entry.
    pub thread: u32,
    pub kind: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct CallStats {
    pub count: u64,
    pub bytes: u64,
    pub nanos: u64,
    pub longest: u64,
}

/// A thread that is traced, keyed by its id.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct TracedThread {
    /// 0 outside a call, and in one that began before the tracing.
    pub entered_at: u64,
    pub call: CallKey,
    /// Calls that found the table full.
    pub lost: u64,
}
