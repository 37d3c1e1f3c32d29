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
    ExecutorId, Report, SegmentKey, SessionKey, Sink, Slice, SliceStats, Statement, Timestamp, UNNUMBERED,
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
pub enum Record {
    Backend(Arc<Statement>),
    Slice(Box<SliceStats>),
}

impl Record {
    fn bytes(&self) -> usize {
        match self {
            Self::Backend(statement) => size_of::<Statement>() + statement.text_bytes(),
            Self::Slice(_) => size_of::<SliceStats>(),
        }
    }

    fn add(&mut self, other: Self) {
        match (self, other) {
            (Self::Slice(sum), Self::Slice(share)) => sum.merge(&share),
            (earlier, later) => *earlier = later,
        }
    }
}

struct Held {
    key: RecordKey,
    record: Record,
    is_cleared: bool,
}

#[derive(Default)]
pub struct Records {
    /// Of finished ones. With 0, nothing at all is kept.
    pub limit: usize,
    /// Each with its session's id.
    executors: HashMap<ExecutorId, (i32, Option<Held>)>,
    stacks: HashMap<SessionKey, Vec<Held>>,
    finished: BTreeMap<RecordKey, Held>,
    oldest_first: VecDeque<(Timestamp, RecordKey)>,
    bytes: usize,
    now: Timestamp,
    pub reset_at: Timestamp,
    /// Since the reset: how many were cleared, and how many made room before anyone had.
    pub cleared: u64,
    pub evicted: u64,
}

impl Records {
    pub fn new(limit: usize) -> Self {
        Self { limit, now: Timestamp::now(), reset_at: Timestamp::now(), ..Self::default() }
    }

    fn take(&mut self, report: &Report) {
        match report {
            Report::ExecutorJoined(it) => _ = self.executors.insert(it.id, (it.session.id, None)),
            Report::ExecutorLeft(id) => _ = self.executors.remove(id),
            Report::Work(work) => self.take_work(work),
            // A connection straight to a segment is unknown to upstream, and its SQL must not reach an open port.
            Report::Statement(statement) if statement.key.session.id < UNNUMBERED => {
                self.take_statement(statement);
            }
            Report::SessionClosed(key) | Report::SessionRenamed(key, _) => _ = self.stacks.remove(key),
            Report::Collector(_) => {
                self.now = Timestamp::now();
                self.make_room();
            }
            _ => {}
        }
    }

    fn take_work(&mut self, work: &Slice) {
        let Some((session, running)) = self.executors.get_mut(&work.executor) else { return };
        let key = RecordKey {
            session: *session,
            ccnt: work.ccnt,
            segment: work.executor.segment,
            slice: work.stats.slice,
        };
        *running = (work.ccnt != 0).then(|| Held {
            key,
            record: Record::Slice(Box::new(work.stats.clone())),
            is_cleared: false,
        });
        if let Some(held) = running.take_if(|_| work.stats.status.is_final()) {
            self.finish(held);
        }
    }

    fn take_statement(&mut self, statement: &Arc<Statement>) {
        let key = RecordKey {
            session: statement.key.session.id,
            ccnt: statement.key.ccnt,
            segment: statement.coordinator(),
            slice: -1,
        };
        let held = Held { key, record: Record::Backend(Arc::clone(statement)), is_cleared: false };
        let (stack, is_final) =
            (self.stacks.entry(statement.key.session).or_default(), statement.status.is_final());
        stack.retain(|running| running.key != key && !(is_final && statement.depth == 0));
        if is_final { self.finish(held) } else { stack.push(held) }
    }

    fn finish(&mut self, held: Held) {
        let key = held.key;
        if let Some(known) = self.finished.get_mut(&key) {
            self.bytes -= known.record.bytes();
            known.record.add(held.record);
            (known.is_cleared, self.bytes) = (false, self.bytes + known.record.bytes());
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

    fn running(&mut self) -> impl Iterator<Item = &mut Held> {
        self.executors
            .values_mut()
            .filter_map(|(_, held)| held.as_mut())
            .chain(self.stacks.values_mut().flatten())
    }

    /// Those that have news since they were last cleared, finished ones first.
    pub fn list(&mut self) -> impl Iterator<Item = (RecordKey, Record)> {
        let mut running = BTreeMap::<_, (Record, bool)>::new();
        for held in self.running() {
            if let Some((sum, is_cleared)) = running.get_mut(&held.key) {
                sum.add(held.record.clone());
                *is_cleared &= held.is_cleared;
            } else {
                running.insert(held.key, (held.record.clone(), held.is_cleared));
            }
        }
        for (key, (record, is_cleared)) in &mut running {
            if let Some(Held { record: earlier @ Record::Slice(_), is_cleared: was_cleared, .. }) =
                self.finished.get(key)
            {
                record.add(earlier.clone());
                *is_cleared &= was_cleared;
            }
        }
        let keys: Vec<_> = running.keys().copied().collect();
        let finished =
            self.finished.values().filter(move |it| !it.is_cleared && keys.binary_search(&it.key).is_err());
        let running = running.into_iter().filter(|(_, (_, is_cleared))| !is_cleared);
        finished.map(|it| (it.key, it.record.clone())).chain(running.map(|(key, (record, _))| (key, record)))
    }

    pub fn clear(&mut self, mut keys: Vec<RecordKey>) {
        keys.sort_unstable();
        self.running().for_each(|held| held.is_cleared |= keys.binary_search(&held.key).is_ok());
        self.cleared += keys.len() as u64;
        for key in keys {
            self.finished.entry(key).and_modify(|held| held.is_cleared = true);
        }
    }

    pub fn reset(&mut self) {
        self.running().for_each(|held| held.is_cleared = true);
        let (executors, stacks) = (std::mem::take(&mut self.executors), std::mem::take(&mut self.stacks));
        *self = Self { executors, stacks, ..Self::new(self.limit) };
    }
}

/// Copies what passes on its way to `rest`.
pub fn with_records(records: &Arc<Mutex<Records>>, mut rest: Sink) -> Sink {
    if records.lock().limit == 0 {
        return rest;
    }
    // `rest` may leave reports, and then gets them again with the next ones.
    let (records, mut seen) = (Arc::clone(records), 0);
    Box::new(move |reports, insist| {
        let mut records = records.lock();
        reports[seen..].iter().for_each(|report| records.take(report));
        drop(records);
        rest(reports, insist);
        seen = reports.len();
    })
}

#[cfg(test)]
mod tests {
    use yagpcc_model::{Executor, Metric, SessionRef, StatementStatus};

    use super::*;

    fn pull(records: &mut Records) -> Vec<(i32, StatementStatus, u64)> {
        let listed: Vec<_> = records.list().collect();
        records.clear(listed.iter().map(|it| it.0).collect());
        let summary = |(key, record): (RecordKey, _)| match record {
            Record::Slice(share) => (key.ccnt, share.status, share.metrics[Metric::Cpu]),
            Record::Backend(_) => unreachable!(),
        };
        listed.into_iter().map(summary).collect()
    }

    #[test]
    fn a_record_is_sent_whole_whenever_it_has_news_and_a_running_one_is_never_evicted() {
        let mut records = Records::new(2);
        let work = |records: &mut Records, index, ccnt, status, cpu| {
            let work = Slice::example(index, 1, ccnt, status, cpu);
            let session = SessionRef { id: 7, cluster_start: None, epoch: None, seen: Timestamp(0) };
            records.take(&Report::ExecutorJoined(Arc::new(Executor {
                id: work.executor,
                session,
                owner: Arc::default(),
            })));
            records.take(&Report::Work(Box::new(work)));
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
        (5..9).for_each(|ccnt| work(&mut records, 0, ccnt, StatementStatus::Done, 1));
        assert_eq!((pull(&mut records).iter().map(|it| it.0).collect(), records.evicted), (vec![7, 8, 4], 2));
    }
}
