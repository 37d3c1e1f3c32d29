//! Short statements, folded into a bucket per minute, shape, owner, set of tags and outcome.

use std::{cmp::Reverse, collections::VecDeque, hash::BuildHasher};

use foldhash::fast::RandomState;
use yagpcc_model::{
    Bucket, Level, Metric, Metrics, Owner, PackedMetrics, PackedSlices, QueryKey, Statement, Timestamp,
};

use super::bucket_table::{Arrival, BucketKind, BucketTable, TrackedBucket, cost_of, pack};

/// This many of the newest short statements can be found by key, and a minute is kept until as many have followed it.
const MAX_REMEMBERED: usize = 100_000;

/// Past this, the oldest minutes lose their texts and keep their ids and figures.
const MAX_CLOSED_TEXT_BYTES: usize = 8 << 20;

/// Whether a statement of `minute` begins a new one after `current`. Statements arrive slightly out of order,
/// but a step back of the clock must not freeze the minute.
#[inline]
pub const fn is_new_minute(minute: i64, current: i64) -> bool {
    minute > current || minute < current - 1
}

struct ClosedMinute {
    minute: i64,
    table: BucketTable<PackedMetrics>,
    /// How many statements had ever been folded when it closed.
    folded_by_end: u64,
    /// How many statements had ever been folded or estimated when it closed.
    seen_by_end: u64,
    /// Whether any of its buckets may have changed since they were last published.
    has_changed: bool,
}

impl ClosedMinute {
    fn change(&mut self, index: usize, change: impl FnOnce(&mut Bucket)) {
        let mut bucket = self.table.buckets[index].unpack();
        change(&mut bucket);
        self.table.buckets[index] = TrackedBucket { bucket: pack(&bucket), has_changed: true };
        self.has_changed = true;
    }
}

/// Where a statement's bucket is.
struct BucketPosition {
    /// An index into the closed minutes, or one past them for the open minute.
    minute: usize,
    index: usize,
}

#[derive(Default)]
pub struct MinuteBuckets {
    minute: i64,
    open: BucketTable<Metrics>,
    hasher: RandomState,
    closed: VecDeque<ClosedMinute>,
    /// The newest statements, each with the index of its bucket in its minute. Scanning this takes a
    /// tenth of a millisecond, whereas indexing it would cost every statement a cache miss.
    remembered: VecDeque<(QueryKey, u32)>,
    /// How many statements have ever been folded.
    folded: u64,
    /// How many statements have ever been estimated. An estimate with no calls counts as one.
    estimated: u64,
}

impl MinuteBuckets {
    #[inline]
    fn owner_hash(&self, owner: &Owner) -> u64 {
        self.hasher.hash_one((owner.fixed_labels(), &owner.resource_queue))
    }

    /// Adds a statement to its bucket, and returns its number among all that were folded.
    #[inline]
    pub fn fold(&mut self, statement: &Statement) -> u64 {
        let minute = statement.observed.minute();
        if is_new_minute(minute, self.minute) {
            self.close_minute(minute);
        }
        let hasher = &self.hasher;
        let kind = BucketKind {
            shape: statement.sql.shape.id,
            owner_hash: self.owner_hash(&statement.owner),
            nested: statement.depth > 0,
            status: statement.status as u8,
            sqlstate_hash: statement.failure.as_ref().map_or(0, |failure| hasher.hash_one(&failure.sqlstate)),
        };
        let arrival = Arrival {
            kind,
            owner: &statement.owner,
            sql: &statement.sql,
            message_bytes: statement.failure.as_ref().map_or(0, |failure| failure.message.len()),
            cost: cost_of(&statement.metrics),
        };
        let like = || Bucket::like(statement, Timestamp::at_minute(self.minute));
        let index = self.open.find_or_make(&arrival, like, |bucket| bucket);
        let tracked = &mut self.open.buckets[index];
        tracked.bucket.add(statement);
        tracked.has_changed = true;

        if self.remembered.len() == MAX_REMEMBERED {
            self.remembered.pop_front();
        }
        self.remembered.push_back((statement.key, index.try_into().unwrap_or(u32::MAX)));
        self.folded += 1;
        self.folded - 1
    }

    /// Adds an estimate to the bucket of the statements that it stands for.
    pub fn add_estimate(&mut self, estimate: &Bucket) {
        let minute = estimate.first_end.minute();
        if is_new_minute(minute, self.minute) {
            self.close_minute(minute);
        }
        let kind = BucketKind {
            shape: estimate.sql.shape.id,
            owner_hash: self.owner_hash(&estimate.owner),
            nested: estimate.nested,
            status: estimate.status as u8,
            sqlstate_hash: 0,
        };
        let cost = cost_of(&estimate.metrics);
        let arrival = Arrival { kind, owner: &estimate.owner, sql: &estimate.sql, message_bytes: 0, cost };
        self.estimated += estimate.timing.calls.max(1);
        if minute < self.minute {
            return self.add_late_estimate(&arrival, estimate);
        }
        let start = Timestamp::at_minute(minute);
        let index = self.open.find_or_make(&arrival, || estimate.emptied(start), |bucket| bucket);
        let tracked = &mut self.open.buckets[index];
        tracked.bucket.merge(estimate);
        tracked.has_changed = true;
    }

    /// Adds an estimate to the minute before the open one. Estimates come a few seconds late, and one that began
    /// a bucket of the open minute would have history store that whole bucket under the wrong minute.
    fn add_late_estimate(&mut self, arrival: &Arrival, estimate: &Bucket) {
        let minute = estimate.first_end.minute();
        if self.closed.back().is_none_or(|last| last.minute != minute) {
            let (folded_by_end, seen_by_end) =
                self.closed.back().map_or((0, 0), |last| (last.folded_by_end, last.seen_by_end));
            let table = BucketTable::default();
            self.push_closed(ClosedMinute { minute, table, folded_by_end, seen_by_end, has_changed: true });
        }
        let Some(closed) = self.closed.back_mut() else { return };
        let start = Timestamp::at_minute(minute);
        let index = closed.table.find_or_make(arrival, || estimate.emptied(start), |bucket| pack(&bucket));
        closed.change(index, |bucket| bucket.merge(estimate));
    }

    #[cold]
    fn close_minute(&mut self, next: i64) {
        let seen = self.folded + self.estimated;
        let table = self.open.take_packed();
        let minute = std::mem::replace(&mut self.minute, next);
        self.push_closed(ClosedMinute {
            minute,
            table,
            folded_by_end: self.folded,
            seen_by_end: seen,
            has_changed: true,
        });

        while let Some(old) = self.closed.pop_front_if(|old| seen - old.seen_by_end >= MAX_REMEMBERED as u64)
        {
            let newer = usize::try_from(self.folded - old.folded_by_end).unwrap_or(usize::MAX);
            self.remembered.drain(..self.remembered.len().saturating_sub(newer));
        }

        let mut kept_bytes = 0;
        for closed in self.closed.iter_mut().rev().filter(|closed| closed.table.text_bytes() > 0) {
            kept_bytes += closed.table.text_bytes();
            if kept_bytes > MAX_CLOSED_TEXT_BYTES {
                closed.table.drop_texts();
            }
        }
    }

    /// Only the newest closed minute can still gain buckets, so the one before it lets go of its index.
    fn push_closed(&mut self, closed: ClosedMinute) {
        if let Some(last) = self.closed.back_mut() {
            last.table.drop_index();
        }
        self.closed.push_back(closed);
    }

    fn locate(&self, number: u64) -> Option<BucketPosition> {
        let age = usize::try_from(self.folded - number).ok()?;
        let (_, index) = self.remembered[self.remembered.len().checked_sub(age)?];
        let minute = self.closed.partition_point(|minute| minute.folded_by_end <= number);
        Some(BucketPosition { minute, index: index as usize })
    }

    /// Returns a copy of the bucket that a statement was folded into, or of the estimated one that has this key.
    pub fn find(&self, key: QueryKey) -> Option<Bucket> {
        self.find_folded(key).or_else(|| self.find_estimated(key))
    }

    /// A listing shows a bucket under the key of its latest estimate, which is no folded statement's.
    fn find_estimated(&self, key: QueryKey) -> Option<Bucket> {
        fn has_key<M>(tracked: &TrackedBucket<M>, key: QueryKey) -> bool {
            tracked.bucket.latest_key == key && tracked.bucket.quality.level <= Level::Sampled
        }
        if self.estimated == 0 {
            return None;
        }
        if let Some(open) = self.open.buckets.iter().find(|open| has_key(open, key)) {
            return Some(open.bucket.clone());
        }
        let mut closed = self.closed.iter().flat_map(|minute| &minute.table.buckets);
        closed.rfind(|closed| has_key(closed, key)).map(TrackedBucket::unpack)
    }

    fn find_folded(&self, key: QueryKey) -> Option<Bucket> {
        let newer = self.remembered.iter().rev().position(|(remembered, _)| *remembered == key)?;
        let position = self.locate(self.folded - 1 - newer as u64)?;
        match self.closed.get(position.minute) {
            Some(minute) => minute.table.buckets.get(position.index).map(TrackedBucket::unpack),
            None => self.open.buckets.get(position.index).map(|open| open.bucket.clone()),
        }
    }

    /// Adds finished slices to the bucket of the statement with that number. Returns false if that is forgotten.
    pub fn add_work(&mut self, number: u64, work: &PackedSlices) -> bool {
        let Some(position) = self.locate(number) else { return false };
        if let Some(minute) = self.closed.get_mut(position.minute) {
            minute.change(position.index, |bucket| bucket.add_work(work));
        } else {
            let open = &mut self.open.buckets[position.index];
            open.bucket.add_work(work);
            open.has_changed = true;
        }
        true
    }

    /// Calls `visit` with each bucket that has changed since the last call.
    pub fn visit_changed(&mut self, mut visit: impl FnMut(&Bucket)) {
        for minute in self.closed.iter_mut().filter(|minute| minute.has_changed) {
            minute.has_changed = false;
            for closed in minute.table.buckets.iter_mut().filter(|closed| closed.has_changed) {
                closed.has_changed = false;
                visit(&closed.unpack());
            }
        }
        for open in self.open.buckets.iter_mut().filter(|open| open.has_changed) {
            open.has_changed = false;
            visit(&open.bucket);
        }
    }

    /// Returns the `limit` buckets with the most CPU time. A `max_depth` of 0 leaves out nested statements.
    pub fn costliest(&self, limit: usize, max_depth: u32) -> Vec<Bucket> {
        let mut closed: Vec<_> = self.closed.iter().flat_map(|minute| &minute.table.buckets).collect();
        closed.retain(|closed| u32::from(closed.bucket.nested) <= max_depth);
        closed.sort_by_cached_key(|closed| Reverse(closed.bucket.metrics.get(Metric::Cpu)));
        let open = self
            .open
            .buckets
            .iter()
            .map(|open| &open.bucket)
            .filter(|bucket| u32::from(bucket.nested) <= max_depth);

        let mut all: Vec<_> = closed.into_iter().take(limit).map(TrackedBucket::unpack).collect();
        all.extend(open.cloned());
        all.sort_by_cached_key(|bucket| Reverse(bucket.metrics[Metric::Cpu]));
        all.truncate(limit);
        all
    }
}
