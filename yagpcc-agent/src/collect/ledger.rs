//! Numbers the statements of PostgreSQL sessions, which have no command count of their own.
//!
//! A key must never name a second statement, even when its pid is reused or the agent is killed.
//! So a file per server epoch holds, at each pid's place, a number that no statement of that pid
//! has passed. It needs no `fsync`: whatever empties the page cache also starts a new epoch.

use std::{
    fs::{self, File, OpenOptions},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use foldhash::HashMap;

use crate::model::SessionKey;

/// Numbers are reserved in steps that grow up to this, so that writes are rare.
const LONGEST_LEASE: i32 = 1 << 16;
const FIRST_LEASE: i32 = 64;

/// One session's place in the ledger.
#[derive(Debug)]
pub struct Numbers {
    pub session: SessionKey,
    last: i32,
    leased: i32,
}

#[derive(Default)]
pub struct Ledger {
    /// `None` keeps nothing, for a collector whose keys nobody sees.
    directory: Option<PathBuf>,
    files: HashMap<i32, File>,
    warned: bool,
}

fn place(session: SessionKey) -> u64 {
    u64::from(session.id.cast_unsigned()) * size_of::<i32>() as u64
}

impl Ledger {
    pub fn open(directory: &Path) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        let booted = UNIX_EPOCH + std::time::Duration::from_secs(procfs::boot_time_secs().unwrap_or(0));
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            if entry.metadata()?.modified()? < booted {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(Self { directory: Some(directory.into()), ..Self::default() })
    }

    /// Runs `access` on the session's file. Monitoring is worth more than the guarantee, so a
    /// failure is only reported.
    fn with_file(&mut self, session: SessionKey, access: impl FnOnce(&File) -> io::Result<()>) {
        let Some(directory) = &self.directory else { return };
        let result = if let Some(file) = self.files.get(&session.epoch) {
            access(file)
        } else {
            let path = directory.join(session.epoch.to_string());
            let opened =
                OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
            opened.and_then(|file| access(self.files.entry(session.epoch).or_insert(file)))
        };
        if let Err(error) = result
            && !std::mem::replace(&mut self.warned, true)
        {
            tracing::warn!(
                "cannot use {}: {error}; query keys may repeat after a restart",
                directory.display()
            );
        }
    }

    fn record(&mut self, session: SessionKey, number: i32) {
        self.with_file(session, |file| file.write_all_at(&number.to_le_bytes(), place(session)));
    }

    pub fn begin(&mut self, session: SessionKey) -> Numbers {
        let mut bytes = [0; 4];
        self.with_file(session, |file| file.read_at(&mut bytes, place(session)).map(drop));
        let last = i32::from_le_bytes(bytes).max(0);
        Numbers { session, last, leased: last }
    }

    /// After 2^31 statements in one session the count starts over at 1.
    #[inline]
    pub fn next(&mut self, numbers: &mut Numbers) -> i32 {
        if numbers.last == numbers.leased {
            numbers.last %= i32::MAX;
            numbers.leased = numbers.last.saturating_add(numbers.last.clamp(FIRST_LEASE, LONGEST_LEASE));
            self.record(numbers.session, numbers.leased);
        }
        numbers.last += 1;
        numbers.last
    }

    /// Gives back the rest of the lease.
    pub fn end(&mut self, numbers: &Numbers) {
        if numbers.last != numbers.leased {
            self.record(numbers.session, numbers.last);
        }
    }

    /// They are opened again as needed. An epoch's last session can outlive its server, and a Greenplum
    /// epoch can end while its server runs on, so [`Self::forget`] alone would leave some open for good.
    pub fn close_files(&mut self) {
        self.files.clear();
    }

    /// Deletes the file of a server that has stopped.
    pub fn forget(&mut self, epoch: i32) {
        self.files.remove(&epoch);
        if let Some(directory) = &self.directory {
            // If it stays, the first start after the next boot removes it.
            let _ = fs::remove_file(directory.join(epoch.to_string()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SESSION: SessionKey = SessionKey { id: 4_000_000, epoch: 7 };

    #[test]
    fn a_reused_pid_and_a_killed_agent_repeat_no_number() {
        let directory = tempfile::tempdir().unwrap();
        let mut ledger = Ledger::open(directory.path()).unwrap();
        let mut first = ledger.begin(SESSION);
        assert_eq!([ledger.next(&mut first), ledger.next(&mut first)], [1, 2]);
        ledger.end(&first);

        let mut reused = ledger.begin(SESSION);
        let issued: Vec<_> = (0..1000).map(|_| ledger.next(&mut reused)).collect();
        assert_eq!(issued, (3..1003).collect::<Vec<_>>());

        let mut restarted = Ledger::open(directory.path()).unwrap();
        let mut resumed = restarted.begin(SESSION);
        assert!(restarted.next(&mut resumed) > 1002);
        let mut other_epoch = restarted.begin(SessionKey { epoch: 8, ..SESSION });
        assert_eq!(restarted.next(&mut other_epoch), 1);
    }

    #[test]
    fn a_session_that_outlives_its_server_leaves_no_file_open() {
        let directory = tempfile::tempdir().unwrap();
        let held = || {
            let targets =
                fs::read_dir("/proc/self/fd").unwrap().filter_map(|it| fs::read_link(it.ok()?.path()).ok());
            targets.filter(|it| it.starts_with(directory.path())).count()
        };
        let mut ledger = Ledger::open(directory.path()).unwrap();
        let (mut late, mut other) = (ledger.begin(SESSION), ledger.begin(SessionKey { epoch: 8, ..SESSION }));
        assert_eq!([ledger.next(&mut late), ledger.next(&mut other)], [1, 1]);
        ledger.close_files();
        ledger.forget(SESSION.epoch);
        assert!(!directory.path().join("7").exists());

        ledger.end(&late);
        ledger.end(&other);
        assert_eq!(held(), 2);
        ledger.close_files();
        assert_eq!(held(), 0);
        let mut reused = ledger.begin(other.session);
        assert_eq!(ledger.next(&mut reused), 2);
    }

    #[test]
    fn the_count_wraps_to_one() {
        let mut ledger = Ledger::default();
        let mut numbers = Numbers { session: SESSION, last: i32::MAX - 1, leased: i32::MAX - 1 };
        assert_eq!([(); 3].map(|()| ledger.next(&mut numbers)), [i32::MAX, 1, 2]);
    }
}
