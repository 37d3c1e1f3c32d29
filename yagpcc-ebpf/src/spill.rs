//! Temporary files, at every level.
//!
//! | Uprobe | Yields |
//! |---|---|
//! | `pgstat_report_tempfile` | The spill counters of later records |
//! | The server's stubs for `stat` and `unlink` | The same, where the compiler has inlined that function |
//!
//! The server calls it as it deletes a file, with the size that `log_temp_files` prints. It has
//! that size from a `stat` just before the `unlink`.

use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use yagpcc_common::{Memory, PendingStat, Probe, Process};

use crate::{backend::Backend, memory::User};

/// The first words of `struct stat`, which end with its times. They are where they are on x86-64.
type FileStatus = [u64; 15];
const SIZE_WORD: usize = 6;

/// The first argument of `__xstat` is a small version number, and never an address.
const MAX_STAT_VERSION: u32 = 3;

/// The end of `pgsql_tmp`, the name of every directory of temporary files.
const TEMPORARY: u64 = u64::from_be_bytes(*b"gsql_tmp");
/// In a tablespace, that name ends at most 49 bytes into a path.
const PATH_PREFIX: usize = 64;

#[uprobe]
fn temp_file(context: ProbeContext) {
    let Some(Backend { process, .. }) = Backend::current(Probe::TempFile) else { return };
    count(process, context.arg(0).unwrap_or(0));
}

#[uprobe]
fn file_stat(context: ProbeContext) {
    let Some(Backend { process, .. }) = Backend::current(Probe::TempFile) else { return };
    // All are read first, since the verifier allows the context only at fixed offsets.
    let [first, second, third]: [u64; 3] = core::hint::black_box([
        context.arg(0).unwrap_or(0),
        context.arg(1).unwrap_or(0),
        context.arg(2).unwrap_or(0),
    ]);
    let has_version = first <= MAX_STAT_VERSION.into();
    let path = if has_version { second } else { first };
    let buffer = if has_version { third } else { second };
    process.stat = PendingStat { path, buffer, digest: digest(&read_status(buffer)) };
}

#[uprobe]
fn file_unlink(context: ProbeContext) {
    let Some(Backend { process, .. }) = Backend::current(Probe::TempFile) else { return };
    let path = context.arg(0).unwrap_or(0);
    let is_pending = process.stat.path == path;
    process.stat.path = 0;
    if !is_pending || !is_temporary(path) {
        return;
    }
    // The server deletes a large file's segments until one is not there. A `stat` that fails
    // leaves its buffer as it was.
    let status = read_status(process.stat.buffer);
    if digest(&status) != process.stat.digest {
        count(process, status[SIZE_WORD]);
    }
}

#[inline(always)]
fn count(process: &mut Process, bytes: u64) {
    process.spill_files += 1;
    process.spill_bytes = process.spill_bytes.wrapping_add(bytes);
}

/// A page of the stack that was never touched cannot be read, and holds zeros.
#[inline(always)]
fn read_status(buffer: u64) -> FileStatus {
    let mut status = core::mem::MaybeUninit::<FileStatus>::uninit();
    // SAFETY: the copy fills all of `status`, with zeros if it fails, and any bytes are valid words.
    unsafe {
        User::copy(buffer, status.as_mut_ptr().cast(), size_of::<FileStatus>());
        status.assume_init()
    }
}

/// Changes whenever any one word does.
#[inline(always)]
fn digest(status: &FileStatus) -> u64 {
    const ODD_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
    status.iter().fold(0, |sum, word| (sum ^ word).wrapping_mul(ODD_MULTIPLIER))
}

#[inline(always)]
fn is_temporary(path: u64) -> bool {
    let mut prefix = [0; PATH_PREFIX];
    User.text(path, &mut prefix);
    let mut window = 0_u64;
    for byte in prefix {
        window = window << 8 | u64::from(byte);
        if window == TEMPORARY {
            return true;
        }
    }
    false
}
