//! Keeps a second agent out of a state directory.

use std::{
    fs::{DirBuilder, File, TryLockError},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use procfs::process::{Process, StatFlags};

/// An agent that has been killed keeps its files until the kernel has detached its probes, which can take seconds.
const EXITS_WITHIN: Duration = Duration::from_mins(1);
const RETRY_EVERY: Duration = Duration::from_millis(20);

/// Whether the process that holds the lock is on its way out.
fn is_holder_exiting(lock: &File) -> bool {
    let (Ok(metadata), Ok(locks)) = (lock.metadata(), procfs::locks()) else { return false };
    let Some(holder) = locks.iter().find(|held| held.inode == metadata.ino()) else { return false };
    let Some(Ok(holder)) = holder.pid.map(Process::new) else { return false };
    let is_killed =
        holder.status().is_ok_and(|status| (status.sigpnd | status.shdpnd) >> (libc::SIGKILL - 1) & 1 != 0);
    is_killed || holder.stat().is_ok_and(|stat| stat.flags & StatFlags::PF_EXITING.bits() != 0)
}

/// The lock lasts as long as the returned file is open.
pub fn lock_state_directory(path: &Path) -> Result<File> {
    // Others may enter, to reach the socket, but not list it.
    let lock = DirBuilder::new()
        .recursive(true)
        .mode(0o711)
        .create(path)
        .and_then(|()| File::options().create(true).append(true).mode(0o600).open(path.join("yagpcc.lock")))
        .map_err(|error| {
            anyhow!("cannot use {}: {error}; run as root, or pass another --state-dir", path.display())
        })?;
    let began = Instant::now();
    while matches!(lock.try_lock(), Err(TryLockError::WouldBlock))
        && began.elapsed() < EXITS_WITHIN
        && is_holder_exiting(&lock)
    {
        thread::sleep(RETRY_EVERY);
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
