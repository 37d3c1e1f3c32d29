//! The files that hold each session's highest reserved statement number.
//!
//! There is one for each server epoch, with four bytes at each session id's offset. They need no `fsync`:
//! whatever empties the page cache also starts a new epoch.

use std::{
    collections::hash_map::Entry,
    fs::{self, File, OpenOptions},
    hash::{BuildHasher, RandomState},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use foldhash::HashMap;
use yagpcc_model::SessionKey;
use yagpcc_tracker::{CcntAllocator, CcntStore};

use crate::clock::boot_time;

#[derive(Default)]
pub struct CcntFiles {
    /// `None` keeps nothing.
    directory: Option<PathBuf>,
    open_by_epoch: HashMap<i32, File>,
    /// A file has failed since the last release, and none is tried until the next.
    is_failing: bool,
    has_warned: bool,
}

fn offset(session: SessionKey) -> u64 {
    u64::from(session.id.cast_unsigned()) * size_of::<i32>() as u64
}

impl CcntFiles {
    /// Opens the directory, and deletes the files from before the last boot.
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

    pub fn into_allocator(self) -> CcntAllocator {
        CcntAllocator::new(Box::new(self), RandomState::new().hash_one(()))
    }

    /// Runs `access` on the epoch's file, and says whether that has worked.
    fn with_file(&mut self, epoch: i32, access: impl FnOnce(&File) -> io::Result<()>) -> bool {
        let Some(directory) = &self.directory else { return true };
        if self.is_failing {
            return false;
        }
        let result = match self.open_by_epoch.entry(epoch) {
            Entry::Occupied(open) => access(open.get()),
            Entry::Vacant(vacant) => open_file(directory, epoch).and_then(|file| access(vacant.insert(file))),
        };
        let Err(error) = result else { return true };
        if !self.has_warned {
            self.has_warned = true;
            tracing::warn!(
                "cannot use {}: {error}; statements get very high numbers meanwhile",
                directory.display()
            );
        }
        self.is_failing = true;
        false
    }
}

fn open_file(directory: &Path, epoch: i32) -> io::Result<File> {
    let path = directory.join(epoch.to_string());
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

impl CcntStore for CcntFiles {
    fn read(&mut self, session: SessionKey) -> Option<i32> {
        // Past the end of the file, the zeros stay.
        let mut bytes = [0; 4];
        if !self.with_file(session.epoch, |file| file.read_at(&mut bytes, offset(session)).map(drop)) {
            return None;
        }
        Some(i32::from_le_bytes(bytes).max(0))
    }

    fn write(&mut self, session: SessionKey, ccnt: i32) -> bool {
        self.with_file(session.epoch, |file| file.write_all_at(&ccnt.to_le_bytes(), offset(session)))
    }

    /// Closes the files, which are opened again as needed. An epoch's last session can outlive its server,
    /// and a Greenplum epoch can end while its server runs on, so `forget_epoch` alone would leave some open
    /// for good.
    fn release(&mut self) {
        self.open_by_epoch.clear();
        self.is_failing = false;
    }

    fn forget_epoch(&mut self, epoch: i32) {
        self.open_by_epoch.remove(&epoch);
        if let Some(directory) = &self.directory {
            // If it stays, the first start after the next boot removes it.
            let _ = fs::remove_file(directory.join(epoch.to_string()));
        }
    }
}

#[cfg(test)]
mod tests {
    use yagpcc_model::UNNUMBERED;
    use yagpcc_tracker::CcntLease;

    use super::*;

    fn open(directory: &Path) -> CcntAllocator {
        CcntFiles::open(directory).unwrap().into_allocator()
    }

    const SESSION: SessionKey = SessionKey { id: 4_000_000, epoch: 7 };

    #[test]
    fn a_reused_pid_and_a_killed_agent_repeat_no_number() {
        let directory = tempfile::tempdir().unwrap();
        let mut ccnts = open(directory.path());
        let mut first = ccnts.lease(SESSION);
        assert_eq!([ccnts.next(&mut first), ccnts.next(&mut first)], [1, 2]);
        ccnts.give_back(&first);

        let mut reused = ccnts.lease(SESSION);
        let issued: Vec<_> = (0..1000).map(|_| ccnts.next(&mut reused)).collect();
        assert_eq!(issued, (3..1003).collect::<Vec<_>>());

        let mut restarted = open(directory.path());
        let mut resumed = restarted.lease(SESSION);
        assert!(restarted.next(&mut resumed) > 1002);
        let mut other_epoch = restarted.lease(SessionKey { epoch: 8, ..SESSION });
        assert_eq!(restarted.next(&mut other_epoch), 1);
    }

    #[test]
    fn a_session_that_outlives_its_server_leaves_no_file_open() {
        let directory = tempfile::tempdir().unwrap();
        let held = || {
            let targets =
                fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
            targets.filter(|target| target.starts_with(directory.path())).count()
        };
        let mut ccnts = open(directory.path());
        let mut late = ccnts.lease(SESSION);
        let mut other = ccnts.lease(SessionKey { epoch: 8, ..SESSION });
        assert_eq!([ccnts.next(&mut late), ccnts.next(&mut other)], [1, 1]);
        ccnts.store.release();
        ccnts.store.forget_epoch(SESSION.epoch);
        assert!(!directory.path().join("7").exists());

        ccnts.give_back(&late);
        ccnts.give_back(&other);
        assert_eq!(held(), 2);
        ccnts.store.release();
        assert_eq!(held(), 0);
        let mut reused = ccnts.lease(other.session);
        assert_eq!(ccnts.next(&mut reused), 2);
    }

    #[test]
    fn no_number_repeats_while_the_file_cannot_be_opened_or_after() {
        let parent = tempfile::tempdir().unwrap();
        let directory = parent.path().join("keys");
        let away = parent.path().join("away");
        let mut issued = Vec::new();
        let mut ccnts = open(&directory);
        let mut run = |ccnts: &mut CcntAllocator, lease: &mut CcntLease| {
            issued.extend((0..100).map(|_| ccnts.next(lease)));
        };

        let mut first = ccnts.lease(SESSION);
        run(&mut ccnts, &mut first);
        ccnts.store.release();
        fs::rename(&directory, &away).unwrap();
        run(&mut ccnts, &mut first);
        ccnts.give_back(&first);
        let mut second = ccnts.lease(SESSION);
        run(&mut ccnts, &mut second);

        fs::rename(&away, &directory).unwrap();
        ccnts.store.release();
        run(&mut ccnts, &mut second);
        let mut restarted = open(&directory);
        let mut third = restarted.lease(SESSION);
        run(&mut restarted, &mut third);

        assert!(issued[300] < UNNUMBERED / 2, "it goes back to the usual numbers");
        assert_eq!(issued.iter().collect::<std::collections::BTreeSet<_>>().len(), 500);
    }
}
