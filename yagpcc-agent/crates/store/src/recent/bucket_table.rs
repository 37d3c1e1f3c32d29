//! The buckets of one minute, within the limits on their shapes, their labels and their text.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use yagpcc_model::{
    Bucket, LabelRoom, Metric, Metrics, Owner, PackedMetrics, ShapeRoom, ShapeSpace, SumLabels, Tags,
    sql::{Shape, SqlText},
};

/// Past this much in one minute, a new shape goes to `Other queries`, unless it is costly enough for the reserve.
const ORDINARY_ROOM: ShapeSpace = ShapeSpace { shapes: 5_000, text_bytes: 4 << 20 };
const RESERVE: ShapeSpace = ShapeSpace { shapes: 1_000, text_bytes: 2 << 20 };
/// A shape that has had this part of a minute's cost is sure of a place in the next.
const FAVOURED_PART: u64 = 500;
/// Past this, a further bucket of a shape that already has one shows the template in place of a text of its own.
const MAX_EXTRA_TEXT_BYTES: usize = 1 << 20;

/// What decides which shapes are kept: the time that they have taken, or their CPU time if that is more.
#[inline]
pub fn cost_of(metrics: &Metrics) -> u64 {
    metrics[Metric::Elapsed].max(metrics[Metric::Cpu])
}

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

/// What the statements in one bucket of a minute have in common, apart from their labels.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BucketKind {
    pub shape: u64,
    /// The hash of the user, the database, and the resource group or queue.
    pub owner_hash: u64,
    pub nested: bool,
    pub status: u8,
    /// 0 without an error.
    pub sqlstate_hash: u64,
}

/// A statement or an estimate that is about to be added to a bucket.
pub struct Arrival<'a> {
    pub kind: BucketKind,
    pub owner: &'a Arc<Owner>,
    pub sql: &'a SqlText,
    /// The length of its error's message.
    pub message_bytes: usize,
    pub cost: u64,
}

/// What the buckets of one kind share.
struct SharedTexts {
    shape: Arc<Shape>,
    /// The template as a text, once a bucket has needed that.
    template: Option<Arc<str>>,
}

/// What is needed only in order to find and make buckets.
struct BucketIndex {
    /// The place of each bucket in the table, by its kind and the key of its labels.
    places: HashMap<(BucketKind, u64), usize>,
    kinds: HashMap<BucketKind, SharedTexts>,
    shapes: ShapeRoom,
    labels: LabelRoom,
    extra_text_bytes: usize,
}

impl Default for BucketIndex {
    fn default() -> Self {
        Self {
            places: HashMap::default(),
            kinds: HashMap::default(),
            shapes: ShapeRoom::new(ORDINARY_ROOM, RESERVE),
            labels: LabelRoom::default(),
            extra_text_bytes: 0,
        }
    }
}

impl BucketIndex {
    /// The kind of bucket that an arrival goes to, which is that of `Other queries` if its shape gets no place.
    fn kind_for(&mut self, arrival: &Arrival) -> BucketKind {
        let kind = arrival.kind;
        let text_bytes = arrival.sql.bytes() + arrival.message_bytes;
        if self.kinds.contains_key(&kind) || self.shapes.admit(kind.shape, text_bytes, arrival.cost) {
            return kind;
        }
        BucketKind { shape: 0, sqlstate_hash: 0, ..kind }
    }

    /// Lets a new bucket share what it can with the others of its kind, and returns the bytes of text that it adds.
    fn share_texts(&mut self, kind: BucketKind, bucket: &mut Bucket) -> usize {
        let Some(shared) = self.kinds.get_mut(&kind) else {
            self.kinds.insert(kind, SharedTexts { shape: Arc::clone(&bucket.sql.shape), template: None });
            return bucket.text_bytes();
        };
        bucket.sql.shape = Arc::clone(&shared.shape);
        let own_bytes = bucket.text_bytes() - shared.shape.template.len();
        if self.extra_text_bytes + own_bytes <= MAX_EXTRA_TEXT_BYTES || kind.shape == 0 {
            self.extra_text_bytes += own_bytes;
            return own_bytes;
        }
        if let Some(failure) = &mut bucket.failure {
            Arc::make_mut(failure).message = String::new();
        }
        let added = if shared.template.is_none() { shared.shape.template.len() } else { 0 };
        bucket.sql.text =
            Arc::clone(shared.template.get_or_insert_with(|| Arc::from(&*shared.shape.template)));
        added
    }
}

/// One minute's buckets. `M` is the form of their figures.
#[derive(Default)]
pub struct BucketTable<M> {
    pub buckets: Vec<TrackedBucket<M>>,
    /// `None` until a bucket is looked for, and once no more will be.
    index: Option<Box<BucketIndex>>,
    text_bytes: usize,
}

impl<M> BucketTable<M> {
    /// Returns the place of the bucket that an arrival belongs to, as far as there is room to tell it apart.
    ///
    /// A new bucket is made by `empty`, and put in this table's form by `convert`.
    #[inline]
    pub fn find_or_make(
        &mut self,
        arrival: &Arrival,
        empty: impl FnOnce() -> Bucket,
        convert: impl FnOnce(Bucket) -> Bucket<M>,
    ) -> usize {
        let index = self.index.get_or_insert_default();
        index.shapes.add_cost(arrival.cost);
        let tags = arrival.sql.tags.for_sums();
        let mut labels = index.labels.labels_of(arrival.owner, &tags);
        if let Some(&place) = index.places.get(&(arrival.kind, labels.key())) {
            return place;
        }
        let kind = index.kind_for(arrival);
        let is_first = !index.kinds.contains_key(&kind);
        index.labels.fit(&mut labels, is_first, |key| index.places.contains_key(&(kind, key)));
        let next = self.buckets.len();
        let place = *index.places.entry((kind, labels.key())).or_insert(next);
        if place == next {
            let mut bucket = labelled(empty(), kind, &labels, &tags);
            self.text_bytes += index.share_texts(kind, &mut bucket);
            self.buckets.push(TrackedBucket { bucket: convert(bucket), has_changed: true });
        }
        place
    }

    /// The memory that its buckets' texts and errors take.
    pub const fn text_bytes(&self) -> usize {
        self.text_bytes
    }

    /// Frees the index, once no more buckets will be looked for or made.
    pub fn drop_index(&mut self) {
        self.index = None;
        self.buckets.shrink_to_fit();
    }

    /// Leaves the buckets only their ids, their labels and their figures. `Other queries` keeps its name.
    pub fn drop_texts(&mut self) {
        self.text_bytes = 0;
        for TrackedBucket { bucket, .. } in &mut self.buckets {
            if bucket.sql.shape.id != 0 {
                let shape = Arc::new(Shape { id: bucket.sql.shape.id, ..Shape::default() });
                bucket.sql = SqlText { shape, tags: bucket.sql.tags.clone(), ..SqlText::default() };
            }
            if let Some(failure) = &mut bucket.failure {
                Arc::make_mut(failure).message = String::new();
            }
        }
    }
}

/// Gives a new bucket of that kind its labels. `tags` are those that the labels were made from.
fn labelled(mut bucket: Bucket, kind: BucketKind, labels: &SumLabels, tags: &Tags) -> Bucket {
    // Statements whose text is not known are among the other queries too, and keep their error.
    if kind.shape == 0 {
        let failure = bucket.failure.take().filter(|_| kind.sqlstate_hash != 0);
        bucket = Bucket { failure, ..bucket.into_overflow() };
    }
    (bucket.owner, bucket.sql.tags) = labels.apply(&bucket.owner, tags);
    bucket
}

impl BucketTable<Metrics> {
    /// The shapes that have had a notable part of the cost.
    fn costly_shapes(&self) -> HashSet<u64> {
        let mut costs: HashMap<u64, u64> = HashMap::default();
        for TrackedBucket { bucket, .. } in &self.buckets {
            let cost = costs.entry(bucket.sql.shape.id).or_default();
            *cost = cost.saturating_add(cost_of(&bucket.metrics));
        }
        let least = self.index.as_ref().map_or(0, |index| index.shapes.total_cost()) / FAVOURED_PART;
        costs.into_iter().filter(|&(_, cost)| cost > least).map(|(shape, _)| shape).collect()
    }

    /// Moves the buckets to a table in which their figures are packed, and begins the next minute.
    pub fn take_packed(&mut self) -> BucketTable<PackedMetrics> {
        let mut next = Box::<BucketIndex>::default();
        next.shapes.restart(ShapeSpace::default(), self.costly_shapes());
        let packed = self
            .buckets
            .drain(..)
            .map(|open| TrackedBucket { bucket: pack(&open.bucket), has_changed: open.has_changed });
        BucketTable {
            buckets: packed.collect(),
            index: self.index.replace(next),
            text_bytes: std::mem::take(&mut self.text_bytes),
        }
    }
}
