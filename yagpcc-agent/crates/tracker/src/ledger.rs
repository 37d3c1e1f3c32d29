//! Numbers the statements of PostgreSQL sessions, which have no command count of their own.
//!
//! A key must never name a second statement, even when its pid is reused or the agent is killed.
//! So a file per server epoch holds, at each pid's place, a number that no statement of that pid
//! has passed. It needs no `fsync`: whatever empties the page cache also starts a new epoch.
//!
//! While that file cannot be read or written, numbers come from a spare range far above those, through
//! one counter for all sessions that starts at a random place.

use std::{
    fs::{self, File, OpenOptions},
    hash::{BuildHasher, RandomState},
    io,
    ops::Range,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use foldhash::HashMap;
use yagpcc_model::{SessionKey, UNNUMBERED};

/// Numbers are reserved in steps that grow up to this, so that writes are rare.
const LONGEST_LEASE: i32 = 1 << 16;
const FIRST_LEASE: i32 = 64;

/// The spare numbers. They end below those that stand for a statement that Greenplum has not counted.
const SPARE: Range<i32> = UNNUMBERED / 2..UNNUMBERED;

/// One session's place in the ledger.
#[derive(Debug)]
pub struct Numbers {
    pub session: SessionKey,
    /// `None` until its place in the file has been read.
    last: Option<i32>,
    leased: i32,
}

pub struct Ledger {
    /// `None` keeps nothing, for a collector whose keys nobody sees.
    directory: Option<PathBuf>,
    files: HashMap<i32, File>,
    /// The spare number that was given out last.
    spare: i32,
    /// A file has failed since [`Self::close_files`] was last called, and none is tried until the next call.
    is_failing: bool,
    warned: bool,
}

impl Default for Ledger {
    fn default() -> Self {
        let random = RandomState::new().hash_one(()) % SPARE.len() as u64;
        let spare = SPARE.start + i32::try_from(random).unwrap_or(0);
        Self { directory: None, files: HashMap::default(), spare, is_failing: false, warned: false }
    }
}

pub fn boot_time() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(procfs::boot_time_secs().unwrap_or(0))
}

fn place(session: SessionKey) -> u64 {
    u64::from(session.id.cast_unsigned()) * size_of::<i32>() as u64
}

impl Ledger {
    pub fn open(directory: &Path) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        let booted = boot_time();
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            if entry.metadata()?.modified()? < booted {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(Self { directory: Some(directory.into()), ..Self::default() })
    }

    /// Runs `access` on the session's file, and says whether that has worked.
    fn with_file(&mut self, session: SessionKey, access: impl FnOnce(&File) -> io::Result<()>) -> bool {
        let Some(directory) = &self.directory else { return true };
        if self.is_failing {
            return false;
        }
        let result = if let Some(file) = self.files.get(&session.epoch) {
            access(file)
        } else {
            let path = directory.join(session.epoch.to_string());
            let opened =
                OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
            opened.and_then(|file| access(self.files.entry(session.epoch).or_insert(file)))
        };
        let Err(error) = result else { return true };
        if !std::mem::replace(&mut self.warned, true) {
            tracing::warn!(
                "cannot use {}: {error}; statements get very high numbers meanwhile",
                directory.display()
            );
        }
        self.is_failing = true;
        false
    }

    fn record(&mut self, session: SessionKey, number: i32) -> bool {
        self.with_file(session, |file| file.write_all_at(&number.to_le_bytes(), place(session)))
    }

    /// A number that no statement of that session's id has passed.
    fn read(&mut self, session: SessionKey) -> Option<i32> {
        let mut bytes = [0; 4];
        let is_read = self.with_file(session, |file| file.read_at(&mut bytes, place(session)).map(drop));
        is_read.then(|| i32::from_le_bytes(bytes).max(0))
    }

    pub fn begin(&mut self, session: SessionKey) -> Numbers {
        let last = self.read(session);
        Numbers { session, last, leased: last.unwrap_or(0) }
    }

    /// After 2^31 statements in one session the count starts over at 1.
    #[inline]
    pub fn next(&mut self, numbers: &mut Numbers) -> i32 {
        match &mut numbers.last {
            Some(last) if *last != numbers.leased => {
                *last += 1;
                *last
            }
            _ => self.renew_lease(numbers).unwrap_or_else(|| self.next_spare()),
        }
    }

    /// Reserves more numbers in the file, and returns the first of them.
    #[cold]
    fn renew_lease(&mut self, numbers: &mut Numbers) -> Option<i32> {
        let last = numbers.last.or_else(|| self.read(numbers.session))? % i32::MAX;
        let leased = last.saturating_add(last.clamp(FIRST_LEASE, LONGEST_LEASE));
        if !self.record(numbers.session, leased) {
            return None;
        }
        numbers.last = Some(last + 1);
        numbers.leased = leased;
        numbers.last
    }

    fn next_spare(&mut self) -> i32 {
        self.spare = if SPARE.contains(&(self.spare + 1)) { self.spare + 1 } else { SPARE.start };
        self.spare
    }

    /// Gives back the rest of the lease. If that fails, the next holder of the id starts after it.
    pub fn end(&mut self, numbers: &Numbers) {
        if let Some(last) = numbers.last.filter(|&last| last != numbers.leased) {
            self.record(numbers.session, last);
        }
    }

    /// They are opened again as needed. An epoch's last session can outlive its server, and a Greenplum
    /// epoch can end while its server runs on, so [`Self::forget`] alone would leave some open for good.
    pub fn close_files(&mut self) {
        self.files.clear();
        self.is_failing = false;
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
    fn no_number_repeats_while_the_file_cannot_be_opened_or_after() {
        let parent = tempfile::tempdir().unwrap();
        let (directory, away) = (parent.path().join("keys"), parent.path().join("away"));
        let mut issued = Vec::new();
        let mut ledger = Ledger::open(&directory).unwrap();
        let mut run = |ledger: &mut Ledger, numbers: &mut Numbers| {
            issued.extend((0..100).map(|_| ledger.next(numbers)));
        };

        let mut first = ledger.begin(SESSION);
        run(&mut ledger, &mut first);
        ledger.close_files();
        fs::rename(&directory, &away).unwrap();
        run(&mut ledger, &mut first);
        ledger.end(&first);
        let mut second = ledger.begin(SESSION);
        run(&mut ledger, &mut second);

        fs::rename(&away, &directory).unwrap();
        ledger.close_files();
        run(&mut ledger, &mut second);
        let mut restarted = Ledger::open(&directory).unwrap();
        let mut third = restarted.begin(SESSION);
        run(&mut restarted, &mut third);

        assert!(issued[300] < SPARE.start, "it goes back to the usual numbers");
        assert_eq!(issued.iter().collect::<std::collections::BTreeSet<_>>().len(), 500);
    }

    #[test]
    fn the_count_wraps_to_one() {
        let mut ledger = Ledger::default();
        let mut numbers = Numbers { session: SESSION, last: Some(i32::MAX - 1), leased: i32::MAX - 1 };
        assert_eq!([(); 3].map(|()| ledger.next(&mut numbers)), [i32::MAX, 1, 2]);
    }
}
