//! This host's work as upstream's master pulls it: a record for each slice and segment of a statement.
//!
//! They are copies, so whoever clears them takes nothing from our own master. Upstream keeps the
//! greatest of each figure that it pulls, so a record that grows after it was cleared is sent whole again.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use yagpcc_model::{
    ExecutorId, Report, SegmentKey, SessionKey, Sink, SliceReport, SliceStats, Statement, Timestamp,
    UNNUMBERED,
};

const MAX_BYTES: usize = 32 << 20;
const KEPT_FOR: Duration = Duration::from_mins(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecordKey {
    pub session: i32,
    pub ccnt: i32,
    pub segment: SegmentKey,
    pub slice: i32,
}

#[derive(Clone, Debug)]
pub enum PullRecord {
    Backend(Arc<Statement>),
    Slice(Box<SliceStats>),
}

impl PullRecord {
    fn bytes(&self) -> usize {
        match self {
            Self::Backend(statement) => size_of::<Statement>() + statement.text_bytes(),
            Self::Slice(_) => size_of::<SliceStats>(),
        }
    }

    fn add(&mut self, other: Self) {
        match (self, other) {
            (Self::Slice(sum), Self::Slice(stats)) => sum.merge(&stats),
            (earlier, later) => *earlier = later,
        }
    }
}

#[derive(Clone)]
struct HeldRecord {
    key: RecordKey,
    record: PullRecord,
    /// Whether it has been cleared, and has had no news since.
    is_cleared: bool,
}

impl HeldRecord {
    const fn new(key: RecordKey, record: PullRecord) -> Self {
        Self { key, record, is_cleared: false }
    }

    /// Adds another part with the same key.
    fn merge(&mut self, other: &Self) {
        self.record.add(other.record.clone());
        self.is_cleared &= other.is_cleared;
    }
}

struct KnownExecutor {
    session: i32,
    running: Option<HeldRecord>,
}

/// The records that wait to be pulled.
pub struct PullRecords {
    /// How many finished records are kept. With 0, nothing at all is.
    limit: usize,
    executors: HashMap<ExecutorId, KnownExecutor>,
    /// The running statements of each session.
    stacks: HashMap<SessionKey, Vec<HeldRecord>>,
    finished: BTreeMap<RecordKey, HeldRecord>,
    /// The keys of `finished`, each with when it came.
    oldest_first: VecDeque<(Timestamp, RecordKey)>,
    bytes: usize,
    /// The time of the collector's last tick, which saves reading the clock for each record.
    now: Timestamp,
    pub(super) reset_at: Timestamp,
    /// How many records have been cleared since the reset.
    pub(super) cleared: u64,
    /// How many have made room since the reset, before anyone had cleared them.
    pub(super) evicted: u64,
}

impl PullRecords {
    pub fn new(limit: usize) -> Self {
        let now = Timestamp::now();
        Self {
            limit,
            executors: HashMap::default(),
            stacks: HashMap::default(),
            finished: BTreeMap::new(),
            oldest_first: VecDeque::new(),
            bytes: 0,
            now,
            reset_at: now,
            cleared: 0,
            evicted: 0,
        }
    }

    pub(super) const fn is_enabled(&self) -> bool {
        self.limit > 0
    }

    fn apply(&mut self, report: &Report) {
        match report {
            Report::ExecutorJoined(executor) => {
                self.executors
                    .insert(executor.id, KnownExecutor { session: executor.session.id, running: None });
            }
            Report::ExecutorLeft(id) => _ = self.executors.remove(id),
            Report::Slice(slice) => self.on_slice(slice),
            // A connection straight to a segment is unknown to upstream, and its SQL must not reach an open port.
            Report::Statement(statement) if statement.key.session.id < UNNUMBERED => {
                self.on_statement(statement);
            }
            Report::SessionClosed(key) | Report::SessionRenamed(key, _) => _ = self.stacks.remove(key),
            Report::Collector(_) => {
                self.now = Timestamp::now();
                self.make_room();
            }
            _ => {}
        }
    }

    fn on_slice(&mut self, report: &SliceReport) {
        let Some(executor) = self.executors.get_mut(&report.executor) else { return };
        executor.running = None;
        // Only the session can be charged with this work, and upstream has no record for that.
        if report.ccnt == 0 {
            return;
        }
        let key = RecordKey {
            session: executor.session,
            ccnt: report.ccnt,
            segment: report.executor.segment,
            slice: report.stats.slice,
        };
        let held = HeldRecord::new(key, PullRecord::Slice(Box::new(report.stats.clone())));
        if report.stats.status.is_final() {
            self.finish(held);
        } else {
            executor.running = Some(held);
        }
    }

    fn on_statement(&mut self, statement: &Arc<Statement>) {
        let key = RecordKey {
            session: statement.key.session.id,
            ccnt: statement.key.ccnt,
            segment: statement.coordinator(),
            slice: -1,
        };
        let held = HeldRecord::new(key, PullRecord::Backend(Arc::clone(statement)));
        let is_final = statement.status.is_final();
        let stack = self.stacks.entry(statement.key.session).or_default();
        stack.retain(|running| running.key != key && !(is_final && statement.depth == 0));
        if is_final { self.finish(held) } else { stack.push(held) }
    }

    fn finish(&mut self, held: HeldRecord) {
        let key = held.key;
        if let Some(known) = self.finished.get_mut(&key) {
            self.bytes -= known.record.bytes();
            known.record.add(held.record);
            known.is_cleared = false;
            self.bytes += known.record.bytes();
        } else {
            self.bytes += held.record.bytes();
            self.finished.insert(key, held);
            self.oldest_first.push_back((self.now, key));
        }
        self.make_room();
    }

    fn make_room(&mut self) {
        while let Some((_, key)) = self.oldest_first.pop_front_if(|(since, _)| {
            self.finished.len() > self.limit || self.bytes > MAX_BYTES || self.now.since(*since) > KEPT_FOR
        }) && let Some(held) = self.finished.remove(&key)
        {
            self.bytes -= held.record.bytes();
            self.evicted += u64::from(!held.is_cleared);
        }
    }

    fn running(&mut self) -> impl Iterator<Item = &mut HeldRecord> {
        let slices = self.executors.values_mut().filter_map(|executor| executor.running.as_mut());
        slices.chain(self.stacks.values_mut().flatten())
    }

    /// The records that have news since they were last cleared, finished ones first.
    pub(super) fn list(&mut self) -> impl Iterator<Item = (RecordKey, PullRecord)> {
        let mut running = BTreeMap::<_, HeldRecord>::new();
        for held in self.running() {
            running.entry(held.key).and_modify(|sum| sum.merge(held)).or_insert_with(|| held.clone());
        }
        // A slice can run again under the same key, and is then sent with its earlier runs.
        for (key, sum) in &mut running {
            if let Some(earlier @ HeldRecord { record: PullRecord::Slice(_), .. }) = self.finished.get(key) {
                sum.merge(earlier);
            }
        }
        let running_keys: Vec<_> = running.keys().copied().collect();
        let finished = self
            .finished
            .values()
            .filter(move |held| !held.is_cleared && running_keys.binary_search(&held.key).is_err());
        let running = running.into_values().filter(|held| !held.is_cleared);
        finished.cloned().chain(running).map(|held| (held.key, held.record))
    }

    /// Leaves these records out of [`Self::list`] until they have news.
    pub(super) fn clear(&mut self, mut keys: Vec<RecordKey>) {
        keys.sort_unstable();
        for held in self.running() {
            held.is_cleared |= keys.binary_search(&held.key).is_ok();
        }
        self.cleared += keys.len() as u64;
        for key in keys {
            self.finished.entry(key).and_modify(|held| held.is_cleared = true);
        }
    }

    /// Drops the finished records and the counts, and clears the running records.
    pub(super) fn reset(&mut self) {
        for held in self.running() {
            held.is_cleared = true;
        }
        let executors = std::mem::take(&mut self.executors);
        let stacks = std::mem::take(&mut self.stacks);
        *self = Self { executors, stacks, ..Self::new(self.limit) };
    }
}

/// Returns a sink that makes records of the reports on their way to `rest`.
pub fn with_records(records: &Arc<Mutex<PullRecords>>, mut rest: Sink) -> Sink {
    if !records.lock().is_enabled() {
        return rest;
    }
    let records = Arc::clone(records);
    // `rest` may leave reports, and then gets them again with the next ones.
    let mut seen = 0;
    Box::new(move |reports, when_busy| {
        let mut records = records.lock();
        for report in &reports[seen..] {
            records.apply(report);
        }
        drop(records);
        rest(reports, when_busy);
        seen = reports.len();
    })
}

#[cfg(test)]
mod tests {
    use yagpcc_model::{Executor, Metric, SessionRef, StatementStatus};

    use super::*;

    fn pull(records: &mut PullRecords) -> Vec<(i32, StatementStatus, u64)> {
        let listed: Vec<_> = records.list().collect();
        records.clear(listed.iter().map(|record| record.0).collect());
        let summary = |(key, record): (RecordKey, _)| match record {
            PullRecord::Slice(stats) => (key.ccnt, stats.status, stats.metrics[Metric::Cpu]),
            PullRecord::Backend(_) => unreachable!(),
        };
        listed.into_iter().map(summary).collect()
    }

    #[test]
    fn a_record_is_sent_whole_whenever_it_has_news_and_a_running_one_is_never_evicted() {
        let mut records = PullRecords::new(2);
        let work = |records: &mut PullRecords, index, ccnt, status, cpu| {
            let work = SliceReport::example(index, 1, ccnt, status, cpu);
            let session = SessionRef { id: 7, cluster_start: None, epoch: None, seen: Timestamp(0) };
            records.apply(&Report::ExecutorJoined(Arc::new(Executor {
                id: work.executor,
                session,
                owner: Arc::default(),
            })));
            records.apply(&Report::Slice(Box::new(work)));
        };
        for (status, cpu, sum) in [
            (StatementStatus::Started, 3, 3),
            (StatementStatus::Done, 5, 5),
            (StatementStatus::Started, 1, 6),
            (StatementStatus::Done, 2, 7),
        ] {
            work(&mut records, 0, 2, status, cpu);
            assert_eq!((pull(&mut records), pull(&mut records)), (vec![(2, status, sum)], vec![]));
        }
        work(&mut records, 1, 4, StatementStatus::Started, 1);
        for ccnt in 5..9 {
            work(&mut records, 0, ccnt, StatementStatus::Done, 1);
        }
        assert_eq!(
            (pull(&mut records).iter().map(|record| record.0).collect(), records.evicted),
            (vec![7, 8, 4], 2)
        );
    }
}
