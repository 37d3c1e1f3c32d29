//! The files in `/proc/PID` that hold a process's counters. Opening one costs about as much as reading it, so
//! those of a busy backend stay open.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
};

use nix::sys::resource::{Resource, getrlimit};

/// How many files may stay open in all. The listeners leave a quarter of the limit on open files for collecting,
/// and this is at most half of that. The kernel holds a page of memory for each.
static MAX_KEPT: LazyLock<u64> =
    LazyLock::new(|| getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| (soft / 8).min(3072)));

static KEPT: AtomicU64 = AtomicU64::new(0);

/// An open file that counts toward [`MAX_KEPT`].
struct KeptFile(File);

impl KeptFile {
    /// Closes the file and returns `None` if there is no room for it.
    fn new(file: File) -> Option<Self> {
        let add_one = |kept| (kept < *MAX_KEPT).then_some(kept + 1);
        KEPT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add_one).ok()?;
        Some(Self(file))
    }
}

impl Drop for KeptFile {
    fn drop(&mut self) {
        KEPT.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A file that is read whenever its process has run.
#[derive(Clone, Copy)]
pub enum CounterFile {
    Stat,
    Io,
    Schedstat,
}

impl CounterFile {
    const COUNT: usize = 3;

    const fn name(self) -> &'static str {
        match self {
            Self::Stat => "stat",
            Self::Io => "io",
            Self::Schedstat => "schedstat",
        }
    }
}

/// Reads one process's counter files.
pub struct CounterFiles {
    pub pid: i32,
    /// `None` while each file is closed after it has been read.
    kept: Option<[Option<KeptFile>; CounterFile::COUNT]>,
}

impl CounterFiles {
    pub const fn of(pid: i32) -> Self {
        Self { pid, kept: None }
    }

    /// From now on, leaves each file open if there is room for it.
    pub fn keep_open(&mut self) {
        self.kept.get_or_insert_default();
    }

    /// Parses the first 512 bytes of a file. `None` if the process is gone, or the file may not be read.
    pub fn parse<T>(&mut self, which: CounterFile, parse: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
        let mut buffer = [0; 512];
        let slot = self.kept.as_mut().map(|kept| &mut kept[which as usize]);
        // The kernel writes the file anew for each read at its start.
        let len = if let Some(Some(KeptFile(file))) = slot {
            file.read_at(&mut buffer, 0).ok()?
        } else {
            let file = File::open(format!("/proc/{}/{}", self.pid, which.name())).ok()?;
            let len = file.read_at(&mut buffer, 0).ok()?;
            if let Some(slot) = slot {
                *slot = KeptFile::new(file);
            }
            len
        };
        parse(&buffer[..len])
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn an_open_file_is_read_afresh_until_its_process_is_gone() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let pid = child.id().cast_signed();
        let mut files = CounterFiles::of(pid);
        files.keep_open();
        let mut is_zombie =
            || files.parse(CounterFile::Stat, |stat| Some(str::from_utf8(stat).unwrap().contains(") Z ")));
        assert_eq!(is_zombie(), Some(false));

        drop(child.stdin.take());
        let without_reaping = nix::sys::wait::WaitPidFlag::WEXITED | nix::sys::wait::WaitPidFlag::WNOWAIT;
        nix::sys::wait::waitid(nix::sys::wait::Id::Pid(nix::unistd::Pid::from_raw(pid)), without_reaping)
            .unwrap();
        assert_eq!(is_zombie(), Some(true));

        child.wait().unwrap();
        assert_eq!(is_zombie(), None);
        assert!(files.kept.unwrap()[CounterFile::Stat as usize].is_some());
    }
}
