//! Short statements, folded into a bucket per minute, shape, owner and outcome.

use std::{cmp::Reverse, collections::VecDeque, hash::BuildHasher, sync::Arc};

use foldhash::HashMap;
use yagpcc_model::{
    Bucket, Metric, Metrics, PackedMetrics, PackedSlices, QueryKey, Statement, Timestamp,
    sql::{Shape, SqlText},
};

/// This many of the newest short statements can be found by key.
const MAX_REMEMBERED: usize = 100_000;

/// Past either of these in one minute, new shapes share one bucket per owner.
const MAX_BUCKETS_PER_MINUTE: usize = 5_000;
const MAX_TEXT_BYTES_PER_MINUTE: usize = 4 << 20;

/// Past this, the oldest minutes lose their texts and keep their ids and figures.
const MAX_CLOSED_TEXT_BYTES: usize = 8 << 20;

/// Whether a statement of `minute` begins a new one after `current`. Statements arrive slightly out of order,
/// but a step back of the clock must not freeze the minute.
#[inline]
pub const fn is_new_minute(minute: i64, current: i64) -> bool {
    minute > current || minute < current - 1
}

struct TrackedBucket<M> {
    bucket: Bucket<M>,
    /// Whether it has changed since it was last published.
    has_changed: bool,
}

impl TrackedBucket<PackedMetrics> {
    fn unpack(&self) -> Bucket {
        self.bucket.with_metrics(self.bucket.metrics.unpack())
    }
}

fn pack(bucket: &Bucket) -> Bucket<PackedMetrics> {
    bucket.with_metrics(bucket.metrics.pack())
}

struct ClosedMinute {
    buckets: Box<[TrackedBucket<PackedMetrics>]>,
    /// How many statements had ever been folded when it closed.
    folded_by_end: u64,
    text_bytes: usize,
    /// Whether any of its buckets may have changed since they were last published.
    has_changed: bool,
}

impl ClosedMinute {
    fn drop_texts(&mut self) {
        self.text_bytes = 0;
        for TrackedBucket { bucket, .. } in &mut self.buckets {
            let shape = Arc::new(Shape { id: bucket.sql.shape.id, ..Shape::default() });
            bucket.sql = SqlText { shape, ..SqlText::default() };
            if let Some(failure) = &mut bucket.failure {
                Arc::make_mut(failure).message = String::new();
            }
        }
    }
}

/// What the statements in one bucket of a minute have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct BucketKey {
    shape: u64,
    owner_hash: u64,
    nested: bool,
    status: u8,
    /// 0 without an error.
    sqlstate_hash: u64,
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
    open: Vec<TrackedBucket<Metrics>>,
    /// The index of each bucket in `open`.
    index: HashMap<BucketKey, usize>,
    text_bytes: usize,
    closed: VecDeque<ClosedMinute>,
    /// The newest statements, each with the index of its bucket in its minute. Scanning this takes a
    /// tenth of a millisecond, whereas indexing it would cost every statement a cache miss.
    remembered: VecDeque<(QueryKey, u32)>,
    /// How many statements have ever been folded.
    folded: u64,
}

impl MinuteBuckets {
    /// Adds a statement to its bucket, and returns its number among all that were folded.
    #[inline]
    pub fn fold(&mut self, statement: &Statement) -> u64 {
        let minute = statement.observed.minute();
        if is_new_minute(minute, self.minute) {
            self.close_minute(minute);
        }
        let hasher = self.index.hasher();
        let key = BucketKey {
            shape: statement.sql.shape.id,
            owner_hash: hasher.hash_one(&*statement.owner),
            nested: statement.depth > 0,
            status: statement.status as u8,
            sqlstate_hash: statement.failure.as_ref().map_or(0, |failure| hasher.hash_one(&failure.sqlstate)),
        };
        let index = self.index.get(&key).copied().unwrap_or_else(|| self.make_bucket(key, statement));
        let tracked = &mut self.open[index];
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
    pub fn add_estimate(&mut self, mut estimate: Bucket) {
        let minute = estimate.first_end.minute();
        if is_new_minute(minute, self.minute) {
            self.close_minute(minute);
        }
        let mut key = BucketKey {
            shape: estimate.sql.shape.id,
            owner_hash: self.index.hasher().hash_one(&*estimate.owner),
            nested: estimate.nested,
            status: estimate.status as u8,
            sqlstate_hash: 0,
        };
        if !self.index.contains_key(&key) && self.is_full() {
            key.shape = 0;
            estimate.sql = SqlText { text: yagpcc_model::OVERFLOW_TEXT.into(), ..SqlText::default() };
        }
        if let Some(&index) = self.index.get(&key) {
            self.open[index].bucket.merge(&estimate);
            self.open[index].has_changed = true;
        } else {
            estimate.start = Timestamp::at_minute(self.minute);
            self.insert(key, estimate);
        }
    }

    const fn is_full(&self) -> bool {
        self.open.len() >= MAX_BUCKETS_PER_MINUTE || self.text_bytes >= MAX_TEXT_BYTES_PER_MINUTE
    }

    /// Returns the index of a new bucket for `first`, or if the minute is full, of its owner's overflow bucket.
    fn make_bucket(&mut self, key: BucketKey, first: &Statement) -> usize {
        let start = Timestamp::at_minute(self.minute);
        if !self.is_full() {
            return self.insert(key, Bucket::like(first, start));
        }
        let key = BucketKey { shape: 0, sqlstate_hash: 0, ..key };
        self.index.get(&key).copied().unwrap_or_else(|| self.insert(key, Bucket::overflow(first, start)))
    }

    fn insert(&mut self, key: BucketKey, mut bucket: Bucket) -> usize {
        // Statements with no known shape share a bucket, whatever the server calls them.
        if key.shape == 0 {
            bucket.server_query_id = 0;
        }
        let index = self.open.len();
        self.index.insert(key, index);
        self.text_bytes += bucket.text_bytes();
        self.open.push(TrackedBucket { bucket, has_changed: true });
        index
    }

    #[cold]
    fn close_minute(&mut self, next: i64) {
        self.minute = next;
        self.index.clear();
        let packed = self
            .open
            .drain(..)
            .map(|open| TrackedBucket { bucket: pack(&open.bucket), has_changed: open.has_changed });
        self.closed.push_back(ClosedMinute {
            buckets: packed.collect(),
            folded_by_end: self.folded,
            text_bytes: std::mem::take(&mut self.text_bytes),
            has_changed: true,
        });
        let forgotten = self.folded - self.remembered.len() as u64;
        while self.closed.pop_front_if(|minute| minute.folded_by_end <= forgotten).is_some() {}

        let mut kept_bytes = 0;
        for minute in self.closed.iter_mut().rev().take_while(|minute| minute.text_bytes > 0) {
            kept_bytes += minute.text_bytes;
            if kept_bytes > MAX_CLOSED_TEXT_BYTES {
                minute.drop_texts();
            }
        }
    }

    fn locate(&self, number: u64) -> Option<BucketPosition> {
        let age = usize::try_from(self.folded - number).ok()?;
        let (_, index) = self.remembered[self.remembered.len().checked_sub(age)?];
        let minute = self.closed.partition_point(|minute| minute.folded_by_end <= number);
        Some(BucketPosition { minute, index: index as usize })
    }

    /// Returns a copy of the bucket that a statement was folded into.
    pub fn find(&self, key: QueryKey) -> Option<Bucket> {
        let newer = self.remembered.iter().rev().position(|(remembered, _)| *remembered == key)?;
        let position = self.locate(self.folded - 1 - newer as u64)?;
        match self.closed.get(position.minute) {
            Some(minute) => minute.buckets.get(position.index).map(TrackedBucket::unpack),
            None => self.open.get(position.index).map(|open| open.bucket.clone()),
        }
    }

    /// Adds finished slices to the bucket of the statement with that number. Returns false if that is forgotten.
    pub fn add_work(&mut self, number: u64, work: &PackedSlices) -> bool {
        let Some(position) = self.locate(number) else { return false };
        if let Some(minute) = self.closed.get_mut(position.minute) {
            let mut bucket = minute.buckets[position.index].unpack();
            bucket.add_work(work);
            minute.buckets[position.index] = TrackedBucket { bucket: pack(&bucket), has_changed: true };
            minute.has_changed = true;
        } else {
            let open = &mut self.open[position.index];
            open.bucket.add_work(work);
            open.has_changed = true;
        }
        true
    }

    /// Calls `visit` with each bucket that has changed since the last call.
    pub fn visit_changed(&mut self, mut visit: impl FnMut(&Bucket)) {
        for minute in self.closed.iter_mut().filter(|minute| minute.has_changed) {
            minute.has_changed = false;
            for closed in minute.buckets.iter_mut().filter(|closed| closed.has_changed) {
                closed.has_changed = false;
                visit(&closed.unpack());
            }
        }
        for open in self.open.iter_mut().filter(|open| open.has_changed) {
            open.has_changed = false;
            visit(&open.bucket);
        }
    }

    /// Returns the `limit` buckets with the most CPU time. A `max_depth` of 0 leaves out nested statements.
    pub fn costliest(&self, limit: usize, max_depth: u32) -> Vec<Bucket> {
        let mut closed: Vec<_> = self.closed.iter().flat_map(|minute| &minute.buckets).collect();
        closed.retain(|closed| u32::from(closed.bucket.nested) <= max_depth);
        closed.sort_by_cached_key(|closed| Reverse(closed.bucket.metrics.get(Metric::Cpu)));
        let open =
            self.open.iter().map(|open| &open.bucket).filter(|bucket| u32::from(bucket.nested) <= max_depth);

        let mut all: Vec<_> = closed.into_iter().take(limit).map(TrackedBucket::unpack).collect();
        all.extend(open.cloned());
        all.sort_by_cached_key(|bucket| Reverse(bucket.metrics[Metric::Cpu]));
        all.truncate(limit);
        all
    }
}
