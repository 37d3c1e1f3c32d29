//! The file that holds the checkpoints of running statements.
//!
//! It has one page for each checkpoint, which begins with a line of JSON. A kill cannot tear a
//! write within a page, and `fsync` is not needed, since no statement outlives the page cache.

use std::{
    fs::{File, OpenOptions},
    io::{self, Read},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

use foldhash::HashMap;
use yagpcc_tracker::{Checkpoint, CheckpointOwner, CheckpointStore};

use crate::clock::{boot_time, monotonic};

const PAGE_BYTES: usize = 4096;
/// This bounds the file at 256 MiB. Statements past it get no checkpoint.
const MAX_PAGES: usize = 1 << 16;

/// A running statement's checkpoint is written again this often.
const SAVE_EVERY_NANOS: u64 = 1_000_000_000;
/// A checkpoint that no source has resumed in this time is of a statement that has ended.
const MAX_UNCLAIMED_NANOS: u64 = 600_000_000_000;

/// Where one owner's checkpoint is in the file.
#[derive(Debug)]
struct SavedPage {
    page: usize,
    /// The monotonic time at which it was last written or found.
    since: u64,
    /// Present while it waits for a source to resume it.
    unclaimed: Option<Box<Checkpoint>>,
}

#[derive(Default)]
pub struct CheckpointFile {
    /// `None` keeps them only for the next source within this process.
    file: Option<File>,
    pages_by_owner: HashMap<CheckpointOwner, SavedPage>,
    free_pages: Vec<usize>,
    has_warned: bool,
}

impl CheckpointFile {
    /// Opens the file. Its checkpoints wait to be claimed, unless they are from before the last boot.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        let mut bytes = Vec::new();
        if file.metadata()?.modified()? >= boot_time() {
            (&file).take((MAX_PAGES * PAGE_BYTES) as u64).read_to_end(&mut bytes)?;
        }
        let mut checkpoints = Self::default();
        for (page, contents) in bytes.chunks(PAGE_BYTES).enumerate() {
            let line = contents.split(|&byte| byte == b'\n').next().unwrap_or_default();
            match serde_json::from_slice::<(CheckpointOwner, Box<Checkpoint>)>(line) {
                Ok((owner, checkpoint)) if !checkpoints.pages_by_owner.contains_key(&owner) => {
                    let saved = SavedPage { page, since: monotonic(), unclaimed: Some(checkpoint) };
                    checkpoints.pages_by_owner.insert(owner, saved);
                }
                _ => checkpoints.free_pages.push(page),
            }
        }
        if checkpoints.pages_by_owner.is_empty() {
            file.set_len(0)?;
            checkpoints.free_pages.clear();
        }
        checkpoints.file = Some(file);
        Ok(checkpoints)
    }

    fn write(&mut self, page: usize, line: &[u8]) {
        let Some(file) = &self.file else { return };
        if let Err(error) = file.write_all_at(line, (page * PAGE_BYTES) as u64)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!("running statements may get new keys if the agent restarts: {error}");
        }
    }

    fn free(&mut self, page: usize) {
        self.write(page, b"\n");
        self.free_pages.push(page);
    }
}

impl CheckpointStore for CheckpointFile {
    fn is_due(&self, owner: CheckpointOwner, now: u64) -> bool {
        let Some(saved) = self.pages_by_owner.get(&owner) else { return true };
        saved.unclaimed.is_some() || now.saturating_sub(saved.since) >= SAVE_EVERY_NANOS
    }

    fn save(&mut self, owner: CheckpointOwner, checkpoint: &Checkpoint) {
        let page = match self.pages_by_owner.get(&owner) {
            Some(saved) => saved.page,
            None => self.free_pages.pop().unwrap_or(self.pages_by_owner.len()),
        };
        let mut line = serde_json::to_vec(&(owner, checkpoint)).expect("its keys are strings");
        line.push(b'\n');
        if page < MAX_PAGES && line.len() <= PAGE_BYTES {
            self.write(page, &line);
            self.pages_by_owner.insert(owner, SavedPage { page, since: monotonic(), unclaimed: None });
        }
    }

    fn hand_over(&mut self, owner: CheckpointOwner, checkpoint: Checkpoint) {
        self.save(owner, &checkpoint);
        if let Some(saved) = self.pages_by_owner.get_mut(&owner) {
            saved.unclaimed = Some(Box::new(checkpoint));
        }
    }

    fn claim(
        &mut self,
        owner: CheckpointOwner,
        is_wanted: &dyn Fn(&Checkpoint) -> bool,
    ) -> Option<Checkpoint> {
        let saved = self.pages_by_owner.get_mut(&owner)?;
        saved.unclaimed.take_if(|checkpoint| is_wanted(checkpoint)).map(|checkpoint| *checkpoint)
    }

    fn remove(&mut self, owner: CheckpointOwner) {
        if let Some(SavedPage { page, unclaimed: None, .. }) = self.pages_by_owner.get(&owner) {
            self.free(*page);
            self.pages_by_owner.remove(&owner);
        }
    }

    fn expire(&mut self, now: u64) {
        let is_old = |saved: &SavedPage| {
            saved.unclaimed.is_some() && now.saturating_sub(saved.since) > MAX_UNCLAIMED_NANOS
        };
        let pages: Vec<_> =
            self.pages_by_owner.extract_if(|_, saved| is_old(saved)).map(|(_, saved)| saved.page).collect();
        for page in pages {
            self.free(page);
        }
    }
}

#[cfg(test)]
mod tests {
    use yagpcc_model::{MetricSet, Owner, SessionKey, Timestamp};
    use yagpcc_tracker::{ProcessCounters, SavedCounters, SavedLabels, WaitTimes};

    use super::*;

    const fn session(id: i32) -> SessionKey {
        SessionKey { id, epoch: 7 }
    }

    fn fullest(query_start: i64) -> Checkpoint {
        let full = ProcessCounters::default().with_named(|_| Some(u64::MAX));
        let counters =
            SavedCounters::new(&full, MetricSet::ALL, &full, &WaitTimes::from_named(|_| Some(u64::MAX)));
        // JSON takes more bytes for no other character that an application's name can have.
        let longest = "\u{fffd}".repeat(63);
        Checkpoint {
            query_start,
            began: u64::MAX,
            started: Some(u64::MAX),
            counters,
            labels: Some(SavedLabels::of(&Owner {
                application: longest.clone(),
                role: longest.clone(),
                resource_group: longest,
                ..Owner::default()
            })),
            ..Checkpoint::default()
        }
    }

    #[test]
    fn the_next_agent_finds_only_the_statements_that_were_running() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("running");
        let mut killed = CheckpointFile::open(&path).unwrap();
        for id in 1..=3 {
            killed.save(session(id).into(), &fullest(id.into()));
        }
        killed.remove(session(1).into());
        killed.remove(session(2).into());
        killed.save(session(4).into(), &Checkpoint { query_start: 4, ..Checkpoint::default() });
        assert_eq!(killed.claim_statement(session(3), Timestamp(3)), None, "it is this source's own");

        let mut next = CheckpointFile::open(&path).unwrap();
        assert_eq!(next.claim_statement(session(1), Timestamp(1)), None);
        assert_eq!(next.claim_statement(session(3), Timestamp(33)), None, "it has begun another one");
        assert_eq!(next.claim_statement(session(3), Timestamp(3)), Some(fullest(3)));
        next.save(session(5).into(), &fullest(5));
        next.expire(monotonic() + 2 * MAX_UNCLAIMED_NANOS);

        let mut last = CheckpointFile::open(&path).unwrap();
        let found = [3, 4, 5].map(|id| last.claim_statement(session(id), Timestamp(id.into())).is_some());
        assert_eq!(found, [true, false, true]);
        assert!(path.metadata().unwrap().len() <= 3 * PAGE_BYTES as u64);
    }

    #[test]
    fn a_file_of_an_earlier_release_is_read() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("running");
        let line = r#"[{"session":{"id":3,"epoch":7}},{"query_start":9,"ccnt":4,"first_count":null,"began":1,"started":2,"counted_from":1,"rows":5,"counters":{"own":{},"used":{"queued":6}}}]"#;
        std::fs::write(&path, format!("{line}\n")).unwrap();
        let checkpoint =
            CheckpointFile::open(&path).unwrap().claim_statement(session(3), Timestamp(9)).unwrap();
        let used = checkpoint.counters.resume(&ProcessCounters::default()).used;
        assert_eq!((checkpoint.ccnt, checkpoint.started, checkpoint.rows, used.queued), (4, Some(2), 5, 6));
    }
}
