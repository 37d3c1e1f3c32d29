//! Short statements, folded into a bucket per minute, shape, owner and outcome.

use std::{cmp::Reverse, collections::VecDeque, hash::BuildHasher, sync::Arc};

use foldhash::HashMap;
use yagpcc_model::{
    Failure, Generator, Histogram, Metric, Metrics, Owner, PackedMetrics, PackedSlices, Quality, QueryKey,
    Statement, StatementStatus, Timestamp, Timing,
    sql::{Shape, SqlText},
};

/// This many of the newest short statements can be found by key.
const REMEMBERED: usize = 100_000;

/// Past either of these in one minute, new shapes share one bucket per owner.
const MAX_BUCKETS_PER_MINUTE: usize = 5_000;
const MAX_TEXT_BYTES_PER_MINUTE: usize = 4 << 20;

/// Past this, the oldest minutes lose their texts and keep their ids and figures.
const MAX_CLOSED_TEXT_BYTES: usize = 8 << 20;

pub const OVERFLOW_TEXT: &str = "Other queries";

#[derive(Clone, Debug)]
pub struct Bucket<M = Metrics> {
    pub start: Timestamp,
    /// That of its first statement.
    pub sql: SqlText,
    pub owner: Arc<Owner>,
    pub server_query_id: i64,
    pub nested: bool,
    pub status: StatementStatus,
    /// The error of its first statement. The others have the same SQLSTATE.
    pub failure: Option<Arc<Failure>>,
    /// Its first statement, and the end of that, which history knows it by.
    pub earliest: (QueryKey, Timestamp),
    pub latest: QueryKey,
    pub timing: Timing,
    pub histogram: Histogram,
    pub quality: Quality,
    pub generator: Option<Generator>,
    /// The most that any of its statements had.
    pub slices: usize,
    pub is_distributed: bool,
    /// When its first statement began, and its last ended.
    pub first: Timestamp,
    pub last: Timestamp,
    /// History does not have it as it is now.
    pub has_news: bool,
    pub metrics: M,
}

impl Bucket {
    /// An empty one for statements like `first`, or unless `has_room`, for those of any shape.
    pub(super) fn new(start: Timestamp, first: &Statement, has_room: bool) -> Self {
        Self {
            start,
            server_query_id: if has_room { first.server_query_id } else { 0 },
            sql: if has_room {
                first.sql.clone()
            } else {
                SqlText { text: OVERFLOW_TEXT.into(), ..SqlText::default() }
            },
            owner: Arc::clone(&first.owner),
            nested: first.depth > 0,
            status: first.status,
            failure: if has_room { first.failure.clone().map(Arc::from) } else { None },
            earliest: (first.key, first.observed),
            latest: first.key,
            histogram: Histogram::default(),
            has_news: true,
            timing: Timing::default(),
            quality: first.quality,
            generator: first.generator(),
            slices: 1,
            first: first.submitted,
            last: first.observed,
            is_distributed: first.distribution.is_some(),
            metrics: Metrics::default(),
        }
    }

    #[inline]
    pub(super) fn add(&mut self, statement: &Statement) {
        let metrics = statement.total();
        (self.latest, self.has_news) = (statement.key, true);
        self.histogram.add(metrics[Metric::Elapsed], 1);
        self.timing.add(metrics[Metric::Elapsed]);
        self.metrics.merge(&metrics);
        self.quality.merge(&statement.quality);
        if self.is_distributed {
            (self.first, self.last) =
                (self.first.min(statement.submitted), self.last.max(statement.observed));
            self.slices = self.slices.max(statement.slice_count());
            self.generator = self.generator.or(statement.generator());
        }
    }

    pub(super) fn add_work(&mut self, work: &PackedSlices) {
        self.has_news = true;
        self.metrics.merge(&work.total);
        self.slices = self.slices.max(1 + work.slices.len());
        work.quality.iter().for_each(|quality| self.quality.add_segments(quality));
    }
}

impl<M> Bucket<M> {
    /// The memory that its texts and its error take.
    pub(super) fn text_bytes(&self) -> usize {
        self.sql.bytes() + self.failure.as_ref().map_or(0, |failure| failure.message.len())
    }

    fn with<N>(&self, metrics: N) -> Bucket<N> {
        Bucket {
            start: self.start,
            sql: self.sql.clone(),
            owner: Arc::clone(&self.owner),
            server_query_id: self.server_query_id,
            nested: self.nested,
            status: self.status,
            failure: self.failure.clone(),
            earliest: self.earliest,
            latest: self.latest,
            timing: self.timing,
            histogram: self.histogram.clone(),
            quality: self.quality,
            generator: self.generator,
            slices: self.slices,
            is_distributed: self.is_distributed,
            first: self.first,
            last: self.last,
            has_news: self.has_news,
            metrics,
        }
    }
}

struct ClosedMinute {
    buckets: Box<[Bucket<PackedMetrics>]>,
    /// How many statements had ever been folded when it closed.
    folded_by_end: u64,
    text_bytes: usize,
    has_news: bool,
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

#[derive(Default)]
pub struct Buckets {
    minute: i64,
    open: Vec<Bucket>,
    index: HashMap<BucketKey, usize>,
    text_bytes: usize,
    closed: VecDeque<ClosedMinute>,
    /// The newest statements and their buckets' places in their minutes. Scanning it takes a
    /// tenth of a millisecond, whereas indexing it would cost every statement a cache miss.
    recent: VecDeque<(QueryKey, u32)>,
    folded: u64,
}

impl Buckets {
    /// Returns the statement's number among all that were folded.
    #[inline]
    pub fn fold(&mut self, statement: &Statement) -> u64 {
        let minute = statement.observed.minute();
        // Statements arrive slightly out of order, but a step of the clock must not freeze the minute.
        if minute > self.minute || minute < self.minute - 1 {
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
        let place = if let Some(&place) = self.index.get(&key) {
            place
        } else if self.open.len() < MAX_BUCKETS_PER_MINUTE && self.text_bytes < MAX_TEXT_BYTES_PER_MINUTE {
            self.open_bucket(key, statement, true)
        } else {
            let key = BucketKey { shape: 0, sqlstate_hash: 0, ..key };
            self.index.get(&key).copied().unwrap_or_else(|| self.open_bucket(key, statement, false))
        };

        self.open[place].add(statement);
        if self.recent.len() == REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back((statement.key, place.try_into().unwrap_or(u32::MAX)));
        self.folded += 1;
        self.folded - 1
    }

    fn open_bucket(&mut self, key: BucketKey, first: &Statement, has_room: bool) -> usize {
        self.index.insert(key, self.open.len());
        let bucket = self.open.push_mut(Bucket::new(Timestamp::at_minute(self.minute), first, has_room));
        if key.shape == 0 {
            bucket.server_query_id = 0;
        }
        self.text_bytes += bucket.text_bytes();
        self.open.len() - 1
    }

    #[cold]
    fn close_minute(&mut self, next: i64) {
        self.minute = next;
        self.index.clear();
        self.closed.push_back(ClosedMinute {
            buckets: self.open.drain(..).map(|bucket| bucket.with(bucket.metrics.pack())).collect(),
            folded_by_end: self.folded,
            text_bytes: std::mem::take(&mut self.text_bytes),
            has_news: true,
        });
        let forgotten = self.folded - self.recent.len() as u64;
        while self.closed.pop_front_if(|minute| minute.folded_by_end <= forgotten).is_some() {}

        let mut kept = 0;
        for minute in self.closed.iter_mut().rev().take_while(|minute| minute.text_bytes > 0) {
            kept += minute.text_bytes;
            if kept > MAX_CLOSED_TEXT_BYTES {
                minute.text_bytes = 0;
                for bucket in &mut minute.buckets {
                    let shape = Arc::new(Shape { id: bucket.sql.shape.id, ..Shape::default() });
                    bucket.sql = SqlText { shape, ..SqlText::default() };
                    if let Some(failure) = &mut bucket.failure {
                        Arc::make_mut(failure).message = String::new();
                    }
                }
            }
        }
    }

    /// The closed minute that a statement's bucket is in, or one past those, and its place there.
    fn locate(&self, number: u64) -> Option<(usize, usize)> {
        let position = self.recent.len().checked_sub((self.folded - number).try_into().ok()?)?;
        Some((
            self.closed.partition_point(|minute| minute.folded_by_end <= number),
            self.recent[position].1 as usize,
        ))
    }

    pub fn find(&self, key: QueryKey) -> Option<Bucket> {
        let newer = self.recent.iter().rev().position(|(remembered, _)| *remembered == key)?;
        let (minute, place) = self.locate(self.folded - 1 - newer as u64)?;
        match self.closed.get(minute) {
            Some(minute) => minute.buckets.get(place).map(|bucket| bucket.with(bucket.metrics.unpack())),
            None => self.open.get(place).cloned(),
        }
    }

    /// Adds finished work to the bucket that its statement was folded into. False if that is forgotten.
    pub fn amend(&mut self, number: u64, work: &PackedSlices) -> bool {
        let Some((minute, place)) = self.locate(number) else { return false };
        if let Some(minute) = self.closed.get_mut(minute) {
            let packed = &mut minute.buckets[place];
            let mut bucket = packed.with(packed.metrics.unpack());
            bucket.add_work(work);
            (*packed, minute.has_news) = (bucket.with(bucket.metrics.pack()), true);
        } else {
            self.open[place].add_work(work);
        }
        true
    }

    /// Gives a copy of each that has changed since the last call.
    pub fn take_changed(&mut self, mut take: impl FnMut(Bucket)) {
        for minute in self.closed.iter_mut().filter(|minute| minute.has_news) {
            minute.has_news = false;
            for bucket in minute.buckets.iter_mut().filter(|bucket| bucket.has_news) {
                bucket.has_news = false;
                take(bucket.with(bucket.metrics.unpack()));
            }
        }
        for bucket in self.open.iter_mut().filter(|bucket| bucket.has_news) {
            bucket.has_news = false;
            take(bucket.clone());
        }
    }

    pub fn costliest(&self, limit: usize, with_nested: bool) -> Vec<Bucket> {
        let closed = self
            .closed
            .iter()
            .flat_map(|minute| &minute.buckets)
            .filter(|bucket| with_nested || !bucket.nested);
        let mut closed: Vec<_> = closed.collect();
        closed.sort_by_cached_key(|bucket| Reverse(bucket.metrics.get(Metric::Cpu)));
        let closed = closed.into_iter().take(limit).map(|bucket| bucket.with(bucket.metrics.unpack()));
        let mut all: Vec<_> =
            closed.chain(self.open.iter().filter(|bucket| with_nested || !bucket.nested).cloned()).collect();
        all.sort_by_cached_key(|bucket| Reverse(bucket.metrics[Metric::Cpu]));
        all.truncate(limit);
        all
    }
}
