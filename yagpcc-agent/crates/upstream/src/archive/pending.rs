//! Finished statements on their way to the archive files. A line cannot be corrected, so each statement
//! waits for its segments' reports first.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::BuildHasher,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use yagpcc_model::{
    Bucket, FinishedQuery, Metric, PackedSlices, Plan, QueryKey, QuerySerial, Retention, SLOW_NANOS,
    Statement, StatementStatus, StoreSubscriber, Timestamp,
};

/// Past either, a short statement is summed at once, and any other is dropped.
const MAX_WAITING: usize = 30_000;
const MAX_WAITING_BYTES: usize = 64 << 20;
/// A quarter of each limit is kept for slow statements, so that a flood of quick errors cannot crowd them out.
const MAX_WAITING_BRIEF: usize = MAX_WAITING / 4 * 3;
const MAX_WAITING_BRIEF_BYTES: usize = MAX_WAITING_BYTES / 4 * 3;
/// Past this, new shapes share one sum per owner.
const MAX_SUM_BYTES: usize = 64 << 20;
/// Late work finds the sums of this many statements. The store marks a host as missing long before, when
/// the statement's own bucket is forgotten.
const MAX_SUMMED: usize = 1 << 18;

/// Which statements get a line of their own, and how the others are summed.
#[derive(Clone, Copy, Debug)]
pub struct ArchiveRules {
    /// Statements that succeed faster are summed.
    pub min_duration: Duration,
    /// The time that each sum covers.
    pub window: Duration,
    /// How long a statement or a sum waits for its segments' reports.
    pub delay: Duration,
    /// How many sums a user may have in one database and window, before the rest share one.
    pub shapes_per_user: usize,
}

/// The short statements of one window, shape, plan and owner.
pub struct WindowSum {
    pub bucket: Bucket,
    pub plan: Option<Arc<Plan>>,
    pub end: Timestamp,
}

impl WindowSum {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.bucket.sql.bytes() + self.plan.as_deref().map_or(0, Plan::bytes)
    }
}

/// What the statements of one sum have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SumKey {
    end: Timestamp,
    shape: u64,
    plan: u64,
    owner_hash: u64,
}

/// When a waiting statement came, and its size then.
struct Arrival {
    time: Timestamp,
    key: QueryKey,
    bytes: usize,
}

/// What to take of the pending statements and sums.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Due {
    /// What has waited long enough by then.
    By(Timestamp),
    Everything,
}

pub struct DueRecords {
    pub statements: Vec<Arc<Statement>>,
    pub sums: Vec<WindowSum>,
}

pub struct PendingArchive {
    rules: ArchiveRules,
    /// An entry is `None` only while the store revises its statement.
    waiting: HashMap<QueryKey, Option<Arc<Statement>>>,
    arrivals: VecDeque<Arrival>,
    waiting_bytes: usize,
    /// By their numbers, and so in the order that they were begun.
    sums: BTreeMap<u64, WindowSum>,
    /// The number of each sum.
    index: HashMap<SumKey, u64>,
    /// How many sums have been asked for, by the window's end and the hash of the user and the database.
    shapes: HashMap<(Timestamp, u64), usize>,
    /// The Greenplum statements that were summed as they came, in order, each with the number of its sum.
    summed: VecDeque<(QuerySerial, u64)>,
    sum_bytes: usize,
    next_sum: u64,
    dropped: u64,
}

impl PendingArchive {
    pub fn new(rules: ArchiveRules) -> Self {
        Self {
            rules,
            waiting: HashMap::default(),
            arrivals: VecDeque::new(),
            waiting_bytes: 0,
            sums: BTreeMap::new(),
            index: HashMap::default(),
            shapes: HashMap::default(),
            summed: VecDeque::new(),
            sum_bytes: 0,
            next_sum: 0,
            dropped: 0,
        }
    }

    /// How many statements have found no room.
    pub const fn dropped(&self) -> u64 {
        self.dropped
    }

    fn is_short(&self, statement: &Statement) -> bool {
        statement.status == StatementStatus::Done
            && Duration::from_nanos(statement.nanos_per_call().unwrap_or(0)) < self.rules.min_duration
    }

    fn has_room_for(&self, statement: &Statement) -> bool {
        if statement.metrics[Metric::Elapsed] >= SLOW_NANOS {
            self.waiting.len() < MAX_WAITING && self.waiting_bytes < MAX_WAITING_BYTES
        } else {
            self.waiting.len() < MAX_WAITING_BRIEF && self.waiting_bytes < MAX_WAITING_BRIEF_BYTES
        }
    }

    /// Has a statement wait. One that the store has folded is summed at once, since no revision of it will come.
    fn add(&mut self, query: FinishedQuery, serial: QuerySerial) {
        let statement = query.statement;
        let has_room = self.has_room_for(statement);
        if (!has_room || query.retention == Retention::Folded) && self.is_short(statement) {
            let number = self.sum(statement);
            // The last figures of executors that are still running would count on top of their present ones.
            if statement.segment_work().is_some_and(|work| !work.is_running()) {
                if self.summed.len() == MAX_SUMMED {
                    self.summed.pop_front();
                }
                self.summed.push_back((serial, number));
            }
        } else if !has_room {
            self.dropped += 1;
        } else if self.waiting.insert(statement.key, Some(Arc::clone(statement))).is_none() {
            let bytes = statement.text_bytes() + statement.slice_bytes();
            self.arrivals.push_back(Arrival { time: Timestamp::now(), key: statement.key, bytes });
            self.waiting_bytes += bytes;
        }
    }

    fn add_late_work(&mut self, serial: QuerySerial, work: &PackedSlices) {
        if let Ok(index) = self.summed.binary_search_by_key(&serial, |(serial, _)| *serial)
            && let Some(sum) = self.sums.get_mut(&self.summed[index].1)
        {
            sum.bucket.add_work(work);
        }
    }

    /// Adds a statement to its sum, and returns the number of that.
    fn sum(&mut self, statement: &Statement) -> u64 {
        let window = self.window_of(statement.observed);
        let key = SumKey {
            end: window.end,
            shape: statement.sql.shape.id,
            plan: statement.plan.as_ref().map_or(0, |plan| plan.id),
            owner_hash: self.index.hasher().hash_one(statement.owner.fixed_labels()),
        };
        let number = self.index.get(&key).copied().unwrap_or_else(|| {
            self.begin_sum(key, Bucket::like(statement, window.start), statement.plan.clone())
        });
        if let Some(sum) = self.sums.get_mut(&number) {
            sum.bucket.add(statement);
        }
        number
    }

    /// Adds an estimate to the sum of the statements that it stands for.
    fn sum_estimate(&mut self, estimate: &Bucket) {
        let window = self.window_of(estimate.first_end);
        let key = SumKey {
            end: window.end,
            shape: estimate.sql.shape.id,
            plan: 0,
            owner_hash: self.index.hasher().hash_one(estimate.owner.fixed_labels()),
        };
        let known = self.index.get(&key).copied();
        let number = known.unwrap_or_else(|| self.begin_sum(key, estimate.emptied(window.start), None));
        if let Some(sum) = self.sums.get_mut(&number) {
            sum.bucket.merge(estimate);
        }
    }

    fn window_of(&self, time: Timestamp) -> Range<Timestamp> {
        let length = i64::try_from(self.rules.window.as_nanos()).unwrap_or(i64::MAX).max(1);
        let start = time.0 - time.0.rem_euclid(length);
        Timestamp(start)..Timestamp(start.saturating_add(length))
    }

    /// Returns the number of a new sum that begins as `empty`, or if there are too many, of its owner's overflow sum.
    fn begin_sum(&mut self, key: SumKey, empty: Bucket, plan: Option<Arc<Plan>>) -> u64 {
        let end = key.end;
        let user_hash = self.index.hasher().hash_one((&empty.owner.user, &empty.owner.database));
        let shapes = self.shapes.entry((end, user_hash)).or_default();
        *shapes += 1;
        if *shapes <= self.rules.shapes_per_user && self.sum_bytes < MAX_SUM_BYTES {
            return self.insert_sum(key, WindowSum { bucket: empty, plan, end });
        }
        let key = SumKey { shape: 0, plan: 0, ..key };
        match self.index.get(&key) {
            Some(&number) => number,
            None => self.insert_sum(key, WindowSum { bucket: empty.into_overflow(), plan: None, end }),
        }
    }

    fn insert_sum(&mut self, key: SumKey, sum: WindowSum) -> u64 {
        let number = self.next_sum;
        self.next_sum += 1;
        self.sum_bytes += sum.bytes();
        self.index.insert(key, number);
        self.sums.insert(number, sum);
        number
    }

    pub fn take_due(&mut self, due: Due) -> DueRecords {
        let delay = self.rules.delay;
        let is_due = |since: Timestamp| match due {
            Due::By(now) => now >= since && now.since(since) >= delay,
            Due::Everything => true,
        };
        let mut statements = Vec::new();
        while let Some(arrival) = self.arrivals.pop_front_if(|oldest| is_due(oldest.time)) {
            self.waiting_bytes -= arrival.bytes;
            match self.waiting.remove(&arrival.key).flatten() {
                Some(short) if self.is_short(&short) => _ = self.sum(&short),
                other => statements.extend(other),
            }
        }
        // A statement comes a moment after its end, so one of a window that is over may still be waiting.
        let oldest_waiting = self.arrivals.front().and_then(|oldest| self.waiting.get(&oldest.key)?.as_ref());
        let horizon = oldest_waiting.map(|statement| statement.observed);
        let is_closed = |end: Timestamp| is_due(end) && horizon.is_none_or(|oldest| end <= oldest);
        let sums: Vec<_> =
            self.sums.extract_if(.., |_, sum| is_closed(sum.end)).map(|(_, sum)| sum).collect();
        if !sums.is_empty() {
            self.sum_bytes -= sums.iter().map(WindowSum::bytes).sum::<usize>();
            self.index.retain(|key, _| !is_closed(key.end));
            self.shapes.retain(|(end, _), _| !is_closed(*end));
            while self.summed.pop_front_if(|(_, number)| !self.sums.contains_key(number)).is_some() {}
        }
        DueRecords { statements, sums }
    }
}

/// Puts what the store publishes among the pending statements and sums.
pub struct ArchiveSubscriber(pub Arc<Mutex<PendingArchive>>);

impl StoreSubscriber for ArchiveSubscriber {
    fn precise_from(&self) -> Duration {
        self.0.lock().rules.min_duration
    }

    fn on_finished(&mut self, query: FinishedQuery, serial: QuerySerial) {
        self.0.lock().add(query, serial);
    }

    fn on_estimate(&mut self, estimate: &Bucket) {
        self.0.lock().sum_estimate(estimate);
    }

    fn before_revision(&mut self, key: QueryKey, _: Retention) {
        if let Some(copy) = self.0.lock().waiting.get_mut(&key) {
            *copy = None;
        }
    }

    fn on_revised(&mut self, query: FinishedQuery) {
        if let Some(copy) = self.0.lock().waiting.get_mut(&query.statement.key) {
            *copy = Some(Arc::clone(query.statement));
        }
    }

    fn on_late_work(&mut self, serial: QuerySerial, work: &PackedSlices) {
        self.0.lock().add_late_work(serial, work);
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU64;

    use yagpcc_model::{CommandRange, Distribution, SegmentKey, SessionKey, SliceReport};

    use super::*;

    fn serial(ccnt: i32) -> QuerySerial {
        QuerySerial(NonZeroU64::MIN.saturating_add(ccnt.cast_unsigned().into()))
    }

    fn add(archive: &mut PendingArchive, statement: Statement, retention: Retention) {
        let serial = serial(statement.key.ccnt);
        archive.add(FinishedQuery { statement: &Arc::new(statement), retention }, serial);
    }

    #[test]
    fn a_flood_of_quick_errors_leaves_room_for_a_slow_statement() {
        let [min_duration, window, delay] = [1, 600, 10].map(Duration::from_secs);
        let mut archive =
            PendingArchive::new(ArchiveRules { min_duration, window, delay, shapes_per_user: 2 });
        let session = SessionKey { id: 1, epoch: 1 };
        let error = Statement {
            status: StatementStatus::Failed,
            ..Statement::example(session.query(0), "", Timestamp(0), 5)
        };
        for ccnt in 1..=31_000 {
            add(&mut archive, Statement { key: session.query(ccnt), ..error.clone() }, Retention::Precise);
        }
        let slow = Statement::example(session.query(0), "vacuum", Timestamp(0), 2_000_000_000);
        add(&mut archive, slow, Retention::Precise);
        let statements = archive.take_due(Due::Everything).statements;
        assert_eq!(&*statements.last().unwrap().sql.text, "vacuum");
        assert_eq!(statements.len() as u64 + archive.dropped, 31_001);
    }

    #[test]
    fn a_long_batch_of_short_calls_and_an_estimate_join_the_sum_of_their_shape() {
        let [min_duration, window, delay] = [1, 600, 10].map(Duration::from_secs);
        let rules = ArchiveRules { min_duration, window, delay, shapes_per_user: 1 };
        let archive = Arc::new(Mutex::new(PendingArchive::new(rules)));
        let key = SessionKey { id: 1, epoch: 1 }.query(1);
        let example = |text, nanos| Statement::example(key, text, Timestamp(0), nanos);
        let batch = Statement { calls: 5000, ..example("insert", 2_000_000_000) };
        add(&mut archive.lock(), batch, Retention::Folded);
        let mut subscriber = ArchiveSubscriber(Arc::clone(&archive));
        subscriber.on_estimate(&Bucket::example_estimate(&example("insert", 5), 70, 3));
        subscriber.on_estimate(&Bucket::example_estimate(&example("commit", 5), 0, 9));

        let due = archive.lock().take_due(Due::Everything);
        let sums: Vec<_> = due
            .sums
            .iter()
            .map(|WindowSum { bucket, .. }| {
                (&*bucket.sql.text, bucket.timing.calls, bucket.metrics[Metric::Cpu])
            })
            .collect();
        assert_eq!(sums, [("insert", 5070, 3), ("Other queries", 0, 9)]);
    }

    #[test]
    fn each_statement_leaves_once_alone_or_in_the_sum_of_its_window() {
        let [min_duration, window, delay] = [1, 600, 10].map(Duration::from_secs);
        let mut archive =
            PendingArchive::new(ArchiveRules { min_duration, window, delay, shapes_per_user: 2 });
        let now = Timestamp::now();
        for (ccnt, text, nanos, retention) in [
            (1, "select 1", 5, Retention::Folded),
            (2, "select 2", 7, Retention::Precise),
            (3, "commit", 1, Retention::Folded),
            (4, "begin", 1, Retention::Folded),
            (5, "end", 1, Retention::Folded),
            (6, "vacuum", 1_000_000_000, Retention::Precise),
        ] {
            let mut statement =
                Statement::example(SessionKey { id: 1, epoch: 1 }.query(ccnt), text, now, nanos);
            statement.observed = now;
            statement.distribution = Some(Distribution::new(SegmentKey::COORDINATOR, CommandRange::NONE));
            add(&mut archive, statement, retention);
        }
        archive.add_late_work(
            serial(1),
            &PackedSlices::of(&SliceReport::example(0, 1, 1, StatementStatus::Done, 9)),
        );
        let due = archive.take_due(Due::By(now));
        assert!(due.statements.is_empty() && due.sums.is_empty());

        let due = archive.take_due(Due::By(now.plus_nanos(700_000_000_000)));
        assert_eq!(due.statements.iter().map(|alone| &*alone.sql.text).collect::<Vec<_>>(), ["vacuum"]);
        assert!(
            due.sums
                .iter()
                .all(|sum| sum.end.seconds() % 600 == 0 && sum.end.since(sum.bucket.start) == window)
        );
        let sums: Vec<_> = due
            .sums
            .iter()
            .map(|WindowSum { bucket, .. }| {
                (&*bucket.sql.text, bucket.timing.total, bucket.metrics[Metric::Cpu])
            })
            .collect();
        assert_eq!(sums, [("select 1", 12, 9), ("commit", 1, 0), ("Other queries", 2, 0)]);
        assert!(archive.take_due(Due::Everything).sums.is_empty());
        assert_eq!(archive.waiting_bytes + archive.sum_bytes + archive.index.len() + archive.summed.len(), 0);
    }
}
