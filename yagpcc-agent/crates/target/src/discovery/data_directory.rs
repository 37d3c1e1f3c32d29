//! What the files in a data directory say of its server, whether or not that is running.

use std::{
    fs::{self, OpenOptions},
    io::{self, Read},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use yagpcc_model::{ServerName, describe_mirror, describe_server};

use super::{proc::is_shortage, segment::segment_in};

/// The most that is read of a file: ten times a `postgresql.conf` with all its comments.
const MAX_FILE_BYTES: u64 = 256 << 10;

/// A server's data directory, of which only its owner's files are read.
pub struct DataDirectory {
    path: PathBuf,
    owner: u32,
}

impl DataDirectory {
    /// The working directory of a process that belongs to `owner`.
    pub(super) fn of_process(pid: i32, owner: u32) -> Self {
        Self { path: format!("/proc/{pid}/cwd").into(), owner }
    }

    /// Reads the start of one of its files. What is not a plain file of the owner's reads as empty.
    pub(super) fn read(&self, name: &str) -> io::Result<String> {
        // A link could lead to another user's file, and opening a FIFO could block for good.
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = OpenOptions::new().read(true).custom_flags(flags).open(self.path.join(name))?;
        let metadata = file.metadata()?;
        let mut bytes = Vec::new();
        if metadata.is_file() && metadata.uid() == self.owner {
            file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The contents of `PG_VERSION`.
    pub(super) fn major(&self) -> io::Result<String> {
        let text = self.read("PG_VERSION")?;
        Ok(text.chars().take_while(|c| c.is_ascii_digit() || *c == '.').take(8).collect())
    }

    /// The text of the server's configuration files, joined in the order in which it reads them.
    pub(super) fn settings(&self) -> io::Result<String> {
        let mut settings = Vec::new();
        for name in ["postgresql.conf", "internal.auto.conf", "postgresql.auto.conf"] {
            match self.read(name) {
                Ok(text) => settings.push(text),
                // Without its settings, a Greenplum server would be taken for PostgreSQL for good.
                Err(error) if is_shortage(&error) => return Err(error),
                Err(_) => {}
            }
        }
        Ok(settings.join("\n"))
    }

    /// Whether its server is a standby. Promotion removes the file that says so.
    pub(super) fn is_standby(&self) -> bool {
        ["recovery.conf", "standby.signal"].iter().any(|name| self.path.join(name).exists())
    }

    /// The name of the server that would start in that directory.
    pub fn server_in(path: &Path) -> io::Result<ServerName> {
        let directory = Self { path: path.into(), owner: fs::metadata(path)?.uid() };
        let major = directory.major()?;
        let segment = segment_in(&directory.settings()?, &[]);
        let title = match segment {
            Some(key) if directory.is_standby() => describe_mirror(key),
            _ => describe_server(&major, segment),
        };
        Ok(ServerName { title, data_directory: directory.path, segment })
    }
}
