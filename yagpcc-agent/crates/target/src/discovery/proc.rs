//! Questions to `/proc` about a process that may or may not be a server.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use procfs::{
    ProcError,
    process::{Process, Stat},
};

/// The user that a process runs as.
///
/// It is `None` if the process has gone, or runs a set-id program, whose rights are not its user's.
pub fn owner_of(pid: i32) -> Option<u32> {
    let status = Process::new(pid).ok()?.status().ok()?;
    let has_one_uid = status.ruid == status.euid && status.suid == status.euid;
    let has_one_gid = status.rgid == status.egid && status.sgid == status.egid;
    (has_one_uid && has_one_gid).then_some(status.euid)
}

/// Whether the process's working directory is one of `directories`. An empty list matches any.
pub fn works_in(pid: i32, directories: &[PathBuf]) -> io::Result<bool> {
    let working = device_and_inode(format!("/proc/{pid}/cwd"))?;
    let is_working = |path| device_and_inode(path).is_ok_and(|other| other == working);
    Ok(directories.is_empty() || directories.iter().any(is_working))
}

/// What identifies a file, whichever path leads to it.
pub fn device_and_inode(path: impl AsRef<Path>) -> io::Result<(u64, u64)> {
    let metadata = fs::metadata(path)?;
    Ok((metadata.dev(), metadata.ino()))
}

/// Whether the agent or its host is short of descriptors or memory. Such an error says nothing of
/// the process that was asked about.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

/// [`is_shortage`] for an error of the `procfs` crate.
pub fn is_shortage_in_proc(error: &ProcError) -> bool {
    matches!(error, ProcError::Io(cause, _) if is_shortage(cause))
}

/// The `stat` file of every process that can be read.
pub fn every_process() -> impl Iterator<Item = Stat> {
    procfs::process::all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok())
}
