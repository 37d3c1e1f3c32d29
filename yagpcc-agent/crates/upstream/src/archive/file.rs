//! One archive file, which only ever holds whole lines.

use std::{
    fs::{self, File, Metadata},
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt, fchown},
    path::PathBuf,
};

use yagpcc_os::files::open_log;

/// Lines are written as soon as this many bytes of them wait.
const WRITE_AT_BYTES: usize = 1 << 20;
/// While the file cannot be written, lines past this are dropped.
const MAX_WAITING_BYTES: usize = 32 << 20;

/// A file that is renamed to end in `.1` once it has passed its size.
pub struct Rotating {
    path: PathBuf,
    max_bytes: u64,
    waiting: String,
    is_failing: bool,
    /// How many lines have been lost because too many waited.
    pub(super) dropped: u64,
}

impl Rotating {
    /// Fails at once if the file cannot be opened.
    pub fn create(path: PathBuf, max_bytes: u64) -> io::Result<Self> {
        open_log(&path)?;
        Ok(Self { path, max_bytes, waiting: String::new(), is_failing: false, dropped: 0 })
    }

    pub(super) fn add(&mut self, line: &str) {
        if self.waiting.len() >= MAX_WAITING_BYTES {
            self.dropped += 1;
        } else {
            self.waiting += line;
        }
        if self.waiting.len() >= WRITE_AT_BYTES && !self.is_failing {
            self.flush();
        }
    }

    /// Moves the file aside, and opens a new one. That is as readable as the old, for whatever ships it.
    fn rotate(&self, old: &Metadata) -> io::Result<File> {
        fs::rename(&self.path, self.path.with_added_extension("1"))?;
        let file = open_log(&self.path)?;
        // Only root can give a file away.
        let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
        file.set_permissions(old.permissions())?;
        Ok(file)
    }

    /// Appends the waiting lines, all or none. It opens the file each time, since something else may have moved it.
    fn write(&self) -> io::Result<()> {
        let mut file = open_log(&self.path)?;
        let old = file.metadata()?;
        if old.len() > self.max_bytes {
            file = self.rotate(&old)?;
        }
        let length = file.metadata()?.len();
        let mut last = [b'\n'];
        if let Some(end) = length.checked_sub(1) {
            file.read_exact_at(&mut last, end)?;
        }
        // Whoever wrote before may have been killed in the middle of a line.
        let start = if last == [b'\n'] { "" } else { "\n" };
        let written = file.write_all(start.as_bytes()).and_then(|()| file.write_all(self.waiting.as_bytes()));
        written.inspect_err(|_| _ = file.set_len(length))
    }

    pub(super) fn flush(&mut self) {
        if self.waiting.is_empty() {
            return;
        }
        let outcome = self.write();
        match &outcome {
            Ok(()) => self.waiting = String::new(),
            Err(_) if self.is_failing => {}
            Err(error) => tracing::warn!(
                "{} cannot be written, and will be tried each second: {error}",
                self.path.display()
            ),
        }
        self.is_failing = outcome.is_err();
    }

    /// How many lines still wait.
    pub(super) fn unwritten(&self) -> u64 {
        self.waiting.lines().count() as u64
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn lines_stay_whole_through_a_cut_line_a_failure_and_rotation() {
        let directory = tempfile::tempdir().unwrap();
        let [path, older] = ["a.json", "a.json.1"].map(|name| directory.path().join(name));
        fs::write(&path, "cut")
            .and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(0o604)))
            .unwrap();
        let mut file = Rotating::create(path.clone(), 5).unwrap();
        let mut write = |line| {
            file.add(line);
            file.flush();
            [&older, &path].map(|path| fs::read_to_string(path).unwrap_or_default())
        };
        assert_eq!(write("one\n"), ["", "cut\none\n"]);
        fs::create_dir(&older).unwrap();
        assert_eq!(write("two\n"), ["", "cut\none\n"]);
        fs::remove_dir(&older).unwrap();
        assert_eq!(write("three\n"), ["cut\none\n", "two\nthree\n"]);
        assert_eq!(write("four\n"), ["two\nthree\n", "four\n"]);
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o604);
    }
}
