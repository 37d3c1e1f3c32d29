//! Keeps a second agent out of a state directory.

use std::{
    fs::{DirBuilder, File, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use procfs::process::{Process, StatFlags};

/// How long to wait for the lock of an agent that is exiting.
///
/// One that has been killed keeps its files until the kernel has detached its probes, which can take seconds.
const MAX_EXIT_WAIT: Duration = Duration::from_mins(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// SIGKILL's bit in a mask of pending signals.
const SIGKILL_MASK: u64 = 1 << (libc::SIGKILL - 1);

/// Whether the process that holds the lock is on its way out.
fn is_holder_exiting(lock: &File) -> bool {
    let Some(holder) = holder_of(lock) else { return false };
    let is_killed = holder.status().is_ok_and(|status| (status.sigpnd | status.shdpnd) & SIGKILL_MASK != 0);
    is_killed || holder.stat().is_ok_and(|stat| stat.flags & StatFlags::PF_EXITING.bits() != 0)
}

fn holder_of(lock: &File) -> Option<Process> {
    let inode = lock.metadata().ok()?.ino();
    let held = procfs::locks().ok()?.into_iter().find(|held| held.inode == inode)?;
    Process::new(held.pid?).ok()
}

/// Opens the lock's file, and makes the directory if there is none.
fn open_lock_file(directory: &Path) -> io::Result<File> {
    // Others may enter, to reach the socket, but not list it.
    DirBuilder::new().recursive(true).mode(0o711).create(directory)?;
    File::options().create(true).append(true).mode(0o600).open(directory.join("yagpcc.lock"))
}

/// Locks the directory for as long as the returned file is open.
pub fn lock_state_directory(path: &Path) -> Result<File> {
    let lock = open_lock_file(path).map_err(|error| {
        anyhow!("cannot use {}: {error}; run as root, or pass another --state-dir", path.display())
    })?;
    let began = Instant::now();
    while matches!(lock.try_lock(), Err(TryLockError::WouldBlock))
        && began.elapsed() < MAX_EXIT_WAIT
        && is_holder_exiting(&lock)
    {
        thread::sleep(RETRY_INTERVAL);
    }
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => {
            bail!("another agent uses {}; stop it, or pass another --state-dir", path.display())
        }
        Err(TryLockError::Error(error)) => {
            bail!("cannot lock {}: {error}; pass another --state-dir", path.display())
        }
    }
}
