//! Finished statements on their way to the archive files. A line cannot be corrected, so each waits
//! for its segments' reports first.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::BuildHasher,
    num::NonZeroU64,
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
use yagpcc_model::{
    Metric, PackedSlices, Plan, QueryKey, SegmentWork, Statement, StatementStatus, Timestamp,
};

use crate::{Bucket, SLOW_NANOS};

/// Past either, a short statement is summed at once, and any other is dropped.
const MAX_WAITING: usize = 30_000;
const MAX_WAITING_BYTES: usize = 64 << 20;
/// A quarter of each limit is kept for slow statements, so that a flood of quick errors cannot crowd them out.
const MAX_WAITING_BRIEF: usize = MAX_WAITING / 4 * 3;
const MAX_WAITING_BRIEF_BYTES: usize = MAX_WAITING_BYTES / 4 * 3;
/// Past this, new shapes share one sum per owner.
const MAX_SUM_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct ArchiveRules {
    /// Statements that succeed faster are summed.
    pub min_duration: Duration,
    pub window: Duration,
    pub delay: Duration,
    /// In one database and window.
    pub shapes_per_user: usize,
}

/// The short statements of one window, shape, plan and owner.
pub struct Sum {
    pub bucket: Bucket,
    pub plan: Option<Arc<Plan>>,
    pub end: Timestamp,
}

impl Sum {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.bucket.sql.bytes() + self.plan.as_deref().map_or(0, Plan::bytes)
    }
}

pub struct Archive {
    pub(super) rules: ArchiveRules,
    waiting: HashMap<QueryKey, Option<Arc<Statement>>>,
    /// With when each came, and its size then.
    oldest_first: VecDeque<(Timestamp, QueryKey, usize)>,
    waiting_bytes: usize,
    sums: BTreeMap<NonZeroU64, Sum>,
    /// By the window's end, the shape, the plan and the hash of the owner.
    index: HashMap<(Timestamp, u64, u64, u64), NonZeroU64>,
    /// By the window's end, and the hash of the user and the database.
    shapes: HashMap<(Timestamp, u64), usize>,
    sum_bytes: usize,
    next: NonZeroU64,
    pub dropped: u64,
}

impl Archive {
    pub fn new(rules: ArchiveRules) -> Self {
        Self {
            rules,
            waiting: HashMap::default(),
            oldest_first: VecDeque::new(),
            waiting_bytes: 0,
            sums: BTreeMap::new(),
            index: HashMap::default(),
            shapes: HashMap::default(),
            sum_bytes: 0,
            next: NonZeroU64::MIN,
            dropped: 0,
        }
    }

    fn is_short(&self, statement: &Statement) -> bool {
        statement.status == StatementStatus::Done
            && Duration::from_nanos(statement.metrics[Metric::Elapsed]) < self.rules.min_duration
    }

    /// One that the store does not keep is summed at once, and the number of its sum returned.
    pub(super) fn add(&mut self, statement: &Arc<Statement>, is_kept: bool) -> Option<NonZeroU64> {
        let is_full = if statement.metrics[Metric::Elapsed] >= SLOW_NANOS {
            self.waiting.len() >= MAX_WAITING || self.waiting_bytes >= MAX_WAITING_BYTES
        } else {
            self.waiting.len() >= MAX_WAITING_BRIEF || self.waiting_bytes >= MAX_WAITING_BRIEF_BYTES
        };
        if (is_full || !is_kept) && self.is_short(statement) {
            // The last figures of executors that are still running would count on top of their present ones.
            return Some(self.sum(statement))
                .filter(|_| !statement.segment_work().is_some_and(SegmentWork::is_running));
        }
        if is_full {
            self.dropped += 1;
        } else if self.waiting.insert(statement.key, Some(Arc::clone(statement))).is_none() {
            let bytes = statement.text_bytes() + statement.segment_work().map_or(0, SegmentWork::bytes);
            self.oldest_first.push_back((Timestamp::now(), statement.key, bytes));
            self.waiting_bytes += bytes;
        }
        None
    }

    pub(super) fn waiting(&mut self, key: QueryKey) -> Option<&mut Option<Arc<Statement>>> {
        self.waiting.get_mut(&key)
    }

    pub(super) fn add_work(&mut self, sum: NonZeroU64, work: &PackedSlices) {
        if let Some(sum) = self.sums.get_mut(&sum) {
            sum.bucket.add_work(work);
        }
    }

    fn sum(&mut self, statement: &Statement) -> NonZeroU64 {
        let length = i64::try_from(self.rules.window.as_nanos()).unwrap_or(i64::MAX).max(1);
        let start = Timestamp(statement.observed.0 - statement.observed.0.rem_euclid(length));
        let (end, owner, hasher) =
            (Timestamp(start.0.saturating_add(length)), &*statement.owner, self.index.hasher());
        let mut key = (
            end,
            statement.sql.shape.id,
            statement.plan.as_ref().map_or(0, |plan| plan.id),
            hasher.hash_one(owner),
        );
        let mut has_room = true;
        if !self.index.contains_key(&key) {
            let shapes =
                self.shapes.entry((end, hasher.hash_one((&owner.user, &owner.database)))).or_default();
            *shapes += 1;
            has_room = *shapes <= self.rules.shapes_per_user && self.sum_bytes < MAX_SUM_BYTES;
            if !has_room {
                (key.1, key.2) = (0, 0);
            }
        }
        let number = *self.index.entry(key).or_insert(self.next);
        let sum = self.sums.entry(number).or_insert_with(|| {
            let sum = Sum {
                bucket: Bucket::new(start, statement, has_room),
                plan: statement.plan.clone().filter(|_| has_room),
                end,
            };
            (self.next, self.sum_bytes) = (self.next.saturating_add(1), self.sum_bytes + sum.bytes());
            sum
        });
        sum.bucket.add(statement);
        number
    }

    /// What has waited long enough by `now`, or with none, everything.
    pub fn take(&mut self, now: Option<Timestamp>) -> (Vec<Arc<Statement>>, Vec<Sum>) {
        let delay = self.rules.delay;
        let is_due = |since: Timestamp| now.is_none_or(|now| now >= since && now.since(since) >= delay);
        let mut statements = Vec::new();
        while let Some((_, key, bytes)) = self.oldest_first.pop_front_if(|oldest| is_due(oldest.0)) {
            self.waiting_bytes -= bytes;
            match self.waiting.remove(&key).flatten() {
                Some(short) if self.is_short(&short) => _ = self.sum(&short),
                other => statements.extend(other),
            }
        }
        // A statement comes a moment after its end, and may still be waiting.
        let horizon = self
            .oldest_first
            .front()
            .and_then(|oldest| Some(self.waiting.get(&oldest.1)?.as_ref()?.observed));
        let is_closed = |end: Timestamp| is_due(end) && horizon.is_none_or(|oldest| end <= oldest);
        let sums: Vec<_> =
            self.sums.extract_if(.., |_, sum| is_closed(sum.end)).map(|(_, sum)| sum).collect();
        if !sums.is_empty() {
            self.sum_bytes -= sums.iter().map(Sum::bytes).sum::<usize>();
            self.index.retain(|key, _| !is_closed(key.0));
            self.shapes.retain(|key, _| !is_closed(key.0));
        }
        (statements, sums)
    }
}

#[cfg(test)]
mod tests {
    use yagpcc_model::{SessionKey, Slice};

    use super::*;

    #[test]
    fn a_flood_of_quick_errors_leaves_room_for_a_slow_statement() {
        let [min_duration, window, delay] = [1, 600, 10].map(Duration::from_secs);
        let mut archive = Archive::new(ArchiveRules { min_duration, window, delay, shapes_per_user: 2 });
        let session = SessionKey { id: 1, epoch: 1 };
        let error = Statement {
            status: StatementStatus::Failed,
            ..Statement::example(session.query(0), "", Timestamp(0), 5)
        };
        for ccnt in 1..=31_000 {
            archive.add(&Arc::new(Statement { key: session.query(ccnt), ..error.clone() }), true);
        }
        archive.add(
            &Arc::new(Statement::example(session.query(0), "vacuum", Timestamp(0), 2_000_000_000)),
            true,
        );
        let (statements, _) = archive.take(None);
        assert_eq!(&*statements.last().unwrap().sql.text, "vacuum");
        assert_eq!(statements.len() as u64 + archive.dropped, 31_001);
    }

    #[test]
    fn each_statement_leaves_once_alone_or_in_the_sum_of_its_window() {
        let [min_duration, window, delay] = [1, 600, 10].map(Duration::from_secs);
        let mut archive = Archive::new(ArchiveRules { min_duration, window, delay, shapes_per_user: 2 });
        let (now, mut ccnt) = (Timestamp::now(), 0);
        let mut add = |text, nanos, is_kept| {
            ccnt += 1;
            let mut statement =
                Statement::example(SessionKey { id: 1, epoch: 1 }.query(ccnt), text, now, nanos);
            statement.observed = now;
            archive.add(&Arc::new(statement), is_kept)
        };
        let first = add("select 1", 5, false).unwrap();
        for (text, nanos, is_kept) in [
            ("select 2", 7, true),
            ("commit", 1, false),
            ("begin", 1, false),
            ("end", 1, false),
            ("vacuum", 1_000_000_000, true),
        ] {
            add(text, nanos, is_kept);
        }
        archive.add_work(first, &PackedSlices::of(&Slice::example(0, 1, 1, StatementStatus::Done, 9)));
        assert!(matches!(archive.take(Some(now)), (alone, sums) if alone.is_empty() && sums.is_empty()));

        let (alone, sums) = archive.take(Some(now.plus_nanos(700_000_000_000)));
        assert_eq!(alone.iter().map(|it| &*it.sql.text).collect::<Vec<_>>(), ["vacuum"]);
        assert!(sums.iter().all(|it| it.end.seconds() % 600 == 0 && it.end.since(it.bucket.start) == window));
        let sums: Vec<_> = sums
            .iter()
            .map(|Sum { bucket, .. }| (&*bucket.sql.text, bucket.timing.total, bucket.metrics[Metric::Cpu]))
            .collect();
        assert_eq!(sums, [("select 1", 12, 9), ("commit", 1, 0), ("Other queries", 2, 0)]);
        assert!(
            archive.take(None).1.is_empty()
                && archive.waiting_bytes + archive.sum_bytes + archive.index.len() == 0
        );
    }
}
