//! The buckets of one minute, within the limits on their number and their text.

use std::sync::Arc;

use foldhash::HashMap;
use yagpcc_model::{
    Bucket, Metrics, PackedMetrics,
    sql::{Shape, SqlText},
};

/// Past either of these in one minute, new shapes share one bucket per owner.
const MAX_BUCKETS: usize = 5_000;
const MAX_TEXT_BYTES: usize = 4 << 20;

pub struct TrackedBucket<M> {
    pub bucket: Bucket<M>,
    /// Whether it has changed since it was last published.
    pub has_changed: bool,
}

impl TrackedBucket<PackedMetrics> {
    pub fn unpack(&self) -> Bucket {
        self.bucket.with_metrics(self.bucket.metrics.unpack())
    }
}

pub fn pack(bucket: &Bucket) -> Bucket<PackedMetrics> {
    bucket.with_metrics(bucket.metrics.pack())
}

/// What the statements in one bucket of a minute have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BucketKey {
    pub shape: u64,
    pub owner_hash: u64,
    pub nested: bool,
    pub status: u8,
    /// 0 without an error.
    pub sqlstate_hash: u64,
}

/// One minute's buckets. `M` is the form of their figures.
#[derive(Default)]
pub struct BucketTable<M> {
    pub buckets: Vec<TrackedBucket<M>>,
    /// The index of each bucket in `buckets`.
    index: HashMap<BucketKey, usize>,
    text_bytes: usize,
}

impl<M> BucketTable<M> {
    /// Returns the index of the bucket with this key, or if there is no room for it, of its owner's overflow bucket.
    ///
    /// A new bucket is made by `empty`, and put in this table's form by `convert`.
    #[inline]
    pub fn find_or_make(
        &mut self,
        mut key: BucketKey,
        empty: impl FnOnce() -> Bucket,
        convert: impl FnOnce(Bucket) -> Bucket<M>,
    ) -> usize {
        if let Some(&index) = self.index.get(&key) {
            return index;
        }
        let mut bucket = if self.buckets.len() < MAX_BUCKETS && self.text_bytes < MAX_TEXT_BYTES {
            empty()
        } else {
            key = BucketKey { shape: 0, sqlstate_hash: 0, ..key };
            if let Some(&index) = self.index.get(&key) {
                return index;
            }
            empty().into_overflow()
        };
        // Statements with no known shape share a bucket, whatever the server calls them.
        if key.shape == 0 {
            bucket.server_query_id = 0;
        }
        let index = self.buckets.len();
        self.index.insert(key, index);
        self.text_bytes += bucket.text_bytes();
        self.buckets.push(TrackedBucket { bucket: convert(bucket), has_changed: true });
        index
    }

    /// The memory that its buckets' texts and errors take.
    pub const fn text_bytes(&self) -> usize {
        self.text_bytes
    }

    /// Frees the index, once no more buckets will be looked for or made.
    pub fn drop_index(&mut self) {
        self.index = HashMap::default();
        self.buckets.shrink_to_fit();
    }

    /// Leaves the buckets only their ids and figures.
    pub fn drop_texts(&mut self) {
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

impl BucketTable<Metrics> {
    /// Moves the buckets to a table in which their figures are packed.
    pub fn take_packed(&mut self) -> BucketTable<PackedMetrics> {
        let packed = self
            .buckets
            .drain(..)
            .map(|open| TrackedBucket { bucket: pack(&open.bucket), has_changed: open.has_changed });
        BucketTable {
            buckets: packed.collect(),
            index: std::mem::take(&mut self.index),
            text_bytes: std::mem::take(&mut self.text_bytes),
        }
    }
}
