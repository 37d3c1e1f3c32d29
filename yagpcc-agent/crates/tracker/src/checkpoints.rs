//! Keeps what the next collector needs in order to go on with a running statement under its key.
//!
//! The kernel and the server go on counting while no agent runs. So a checkpoint holds what a statement
//! had used at some moment, and its process's own counters at that moment. It holds no SQL.
//!
//! The file has one page for each checkpoint, which begins with a line of JSON. A kill cannot tear a
//! write within a page, and `fsync` is not needed, since no statement outlives the page cache.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fs::{File, OpenOptions},
    io::{self, Read},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use yagpcc_model::{MetricSet, SessionKey, Timestamp};

use crate::{ledger::boot_time, output::monotonic, reading::Reading, waits::Waits};

const PAGE_BYTES: usize = 4096;
/// This bounds the file at 256 MiB. Statements past it get no checkpoint.
const MAX_PAGES: usize = 1 << 16;

/// A running statement's checkpoint is written again this often.
const SAVE_EVERY_NANOS: u64 = 1_000_000_000;
/// A checkpoint that no source has resumed in this time is of a statement that has ended.
const UNCLAIMED_FOR_NANOS: u64 = 600_000_000_000;

/// The process that a checkpoint is for. Each has one at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holder {
    Session { id: i32, epoch: i32 },
    Executor { pid: i32, session: i32 },
}

impl From<SessionKey> for Holder {
    fn from(SessionKey { id, epoch }: SessionKey) -> Self {
        Self::Session { id, epoch }
    }
}

/// Metrics are stored by name, so that a later release can read them.
type Figures = BTreeMap<Cow<'static, str>, u64>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The statement's `query_start` in Unix nanoseconds, or 0 on an executor.
    pub query_start: i64,
    /// The count in the statement's key, or the one that the executor was sent.
    pub ccnt: i32,
    /// On a Greenplum coordinator, the first `gp_command_count` that the statement took.
    pub first_count: Option<i32>,
    /// When the statement began, by the monotonic clock like the next two.
    pub began: u64,
    /// When its execution began, if that was seen.
    pub started: Option<u64>,
    /// Since when its counters have been kept.
    pub counted_from: u64,
    /// The rows of its earlier fetches.
    pub rows: u64,
    pub counters: SavedCounters,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedCounters {
    own: Figures,
    used: Figures,
}

/// The figures of a statement that an earlier collector has followed.
pub struct Resumed {
    /// What the process uses from here on is to be added.
    pub baseline: Reading,
    pub used: Reading,
    pub waits: Waits,
}

impl SavedCounters {
    /// `own` has the process's counters, of which the source can read `readable`.
    pub fn new(own: &Reading, readable: MetricSet, used: &Reading, waits: &Waits) -> Self {
        // Spill is counted by the agent, and starts over with it.
        let own = own.by_name(readable.within(MetricSet::COUNTERS).without(MetricSet::SPILL));
        let used = used.by_name(MetricSet::COUNTERS | MetricSet::MEMORY).chain(waits.by_name());
        Self {
            own: own.map(|(name, value)| (name.into(), value)).collect(),
            used: used.filter(|(_, value)| *value != 0).map(|(name, value)| (name.into(), value)).collect(),
        }
    }

    /// Makes the next source count only from here.
    pub fn forget_use(&mut self) {
        self.used.clear();
    }

    /// Counters that the earlier source could not read count from `present`.
    pub fn resume(&self, present: &Reading) -> Resumed {
        let find_used = |name: &str| self.used.get(name).copied();
        Resumed {
            baseline: present.with_named(|name| self.own.get(name).copied()),
            used: Reading::default().with_named(find_used),
            waits: Waits::from_named(find_used),
        }
    }
}

#[derive(Debug)]
struct Entry {
    page: usize,
    /// The monotonic time at which it was last written or found.
    since: u64,
    /// Present while it waits for a source to resume it.
    unclaimed: Option<Box<Checkpoint>>,
}

#[derive(Default)]
pub struct Checkpoints {
    /// `None` keeps them only for the next source within this process.
    file: Option<File>,
    entries: HashMap<Holder, Entry>,
    free_pages: Vec<usize>,
    has_warned: bool,
}

impl Checkpoints {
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
            match serde_json::from_slice::<(Holder, Box<Checkpoint>)>(line) {
                Ok((holder, checkpoint)) if !checkpoints.entries.contains_key(&holder) => {
                    let entry = Entry { page, since: monotonic(), unclaimed: Some(checkpoint) };
                    checkpoints.entries.insert(holder, entry);
                }
                _ => checkpoints.free_pages.push(page),
            }
        }
        if checkpoints.entries.is_empty() {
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

    /// Whether the holder has no checkpoint of its own, or an old one.
    pub fn is_due(&self, holder: Holder, now: u64) -> bool {
        let Some(entry) = self.entries.get(&holder) else { return true };
        entry.unclaimed.is_some() || now.saturating_sub(entry.since) >= SAVE_EVERY_NANOS
    }

    pub fn save(&mut self, holder: Holder, checkpoint: &Checkpoint) {
        let page = match self.entries.get(&holder) {
            Some(entry) => entry.page,
            None => self.free_pages.pop().unwrap_or(self.entries.len()),
        };
        let mut line = serde_json::to_vec(&(holder, checkpoint)).expect("its keys are strings");
        line.push(b'\n');
        if page < MAX_PAGES && line.len() <= PAGE_BYTES {
            self.write(page, &line);
            self.entries.insert(holder, Entry { page, since: monotonic(), unclaimed: None });
        }
    }

    /// Saves a checkpoint that this process's next source can resume too.
    pub fn hand_over(&mut self, holder: Holder, checkpoint: Checkpoint) {
        self.save(holder, &checkpoint);
        if let Some(entry) = self.entries.get_mut(&holder) {
            entry.unclaimed = Some(Box::new(checkpoint));
        }
    }

    /// The checkpoint of the session's statement with that `query_start`, if an earlier source has left one.
    pub fn claim_statement(&mut self, session: SessionKey, query_start: Timestamp) -> Option<Checkpoint> {
        self.claim(session.into(), |checkpoint| checkpoint.query_start == query_start.0)
    }

    pub fn claim(&mut self, holder: Holder, is_it: impl FnOnce(&Checkpoint) -> bool) -> Option<Checkpoint> {
        let entry = self.entries.get_mut(&holder)?;
        entry.unclaimed.take_if(|checkpoint| is_it(checkpoint)).map(|checkpoint| *checkpoint)
    }

    /// Deletes the holder's checkpoint, unless it waits for another source.
    #[inline]
    pub fn remove(&mut self, holder: Holder) {
        if let Some(Entry { page, unclaimed: None, .. }) = self.entries.get(&holder) {
            self.free(*page);
            self.entries.remove(&holder);
        }
    }

    fn free(&mut self, page: usize) {
        self.write(page, b"\n");
        self.free_pages.push(page);
    }

    /// Deletes the checkpoints that nobody has resumed for long.
    pub fn expire(&mut self, now: u64) {
        let is_old = |entry: &Entry| {
            entry.unclaimed.is_some() && now.saturating_sub(entry.since) > UNCLAIMED_FOR_NANOS
        };
        let pages: Vec<_> =
            self.entries.extract_if(|_, entry| is_old(entry)).map(|(_, entry)| entry.page).collect();
        for page in pages {
            self.free(page);
        }
    }
}

#[cfg(test)]
mod tests {
    use yagpcc_model::Metric;

    use super::*;

    const fn session(id: i32) -> SessionKey {
        SessionKey { id, epoch: 7 }
    }

    fn fullest(query_start: i64) -> Checkpoint {
        let full = Reading::default().with_named(|_| Some(u64::MAX));
        let counters =
            SavedCounters::new(&full, MetricSet::ALL, &full, &Waits::from_named(|_| Some(u64::MAX)));
        Checkpoint {
            query_start,
            began: u64::MAX,
            started: Some(u64::MAX),
            counters,
            ..Checkpoint::default()
        }
    }

    #[test]
    fn the_next_agent_finds_only_the_statements_that_were_running() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("running");
        let mut killed = Checkpoints::open(&path).unwrap();
        for id in 1..=3 {
            killed.save(session(id).into(), &fullest(id.into()));
        }
        killed.remove(session(1).into());
        killed.remove(session(2).into());
        killed.save(session(4).into(), &Checkpoint { query_start: 4, ..Checkpoint::default() });
        assert_eq!(killed.claim_statement(session(3), Timestamp(3)), None, "it is this source's own");

        let mut next = Checkpoints::open(&path).unwrap();
        assert_eq!(next.claim_statement(session(1), Timestamp(1)), None);
        assert_eq!(next.claim_statement(session(3), Timestamp(33)), None, "it has begun another one");
        assert_eq!(next.claim_statement(session(3), Timestamp(3)), Some(fullest(3)));
        next.save(session(5).into(), &fullest(5));
        next.expire(monotonic() + 2 * UNCLAIMED_FOR_NANOS);

        let mut last = Checkpoints::open(&path).unwrap();
        let found = [3, 4, 5].map(|id| last.claim_statement(session(id), Timestamp(id.into())).is_some());
        assert_eq!(found, [true, false, true]);
        assert!(path.metadata().unwrap().len() <= 3 * PAGE_BYTES as u64);
    }

    #[test]
    fn a_counter_that_the_earlier_source_could_not_read_counts_from_now() {
        let reading = |value| Reading::default().with_named(|_| Some(value));
        let readable = MetricSet::ALL.without(MetricSet::BUFFERS);
        let saved = SavedCounters::new(&reading(10), readable, &reading(3), &Waits::default());
        let Resumed { baseline, used, .. } = saved.resume(&reading(50));
        assert_eq!([Metric::Cpu, Metric::SharedHit, Metric::SpillBytes].map(|it| baseline[it]), [10, 50, 50]);
        assert_eq!((baseline.queued, used), (10, reading(3)));
    }
}
