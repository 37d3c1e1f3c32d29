//! Sums for each shape and set of labels, and their form as a block.
//!
//! A block has the shapes whose sums may be too low, a table of texts, a table of contexts, and then its entries.
//! A context is a text for each label and a facet. An entry is a context, a shape's id and a measure.

use std::hash::Hash;

use foldhash::{HashMap, HashSet};

use super::bytes::{Decoder, Dictionary, Encoder};
use crate::labels::{Label, Labels};

/// Something that is summed over a span of time.
pub trait Measure: Clone + Default {
    /// What its entries differ in besides their shapes and labels.
    type Facet: Copy + Eq + Hash;

    /// The first word of the kinds of its blocks.
    const SUBJECT: &'static str;
    /// Whether it also has blocks that leave out the shapes.
    const HAS_OWNER_BLOCKS: bool;

    fn merge(&mut self, other: &Self);

    /// Takes out what has been merged before, as far as that can be done. Returns whether anything is left.
    fn remove(&mut self, other: &Self) -> bool;

    /// How many rows or samples it sums.
    fn records(&self) -> u64;

    /// The figures by which it can be among the costliest, always in the same order.
    fn costs(&self) -> impl Iterator<Item = u64>;

    fn encode(&self, out: &mut Encoder);
    fn decode(bytes: Decoder) -> Option<Self>;
    fn encode_facet(facet: Self::Facet, out: &mut Encoder);
    fn decode_facet(bytes: &mut Decoder) -> Option<Self::Facet>;

    /// The id of a template that a facet names.
    fn template_of(_facet: Self::Facet) -> Option<u64> {
        None
    }

    /// What a facet becomes when its shape joins the other queries.
    fn without_shape(facet: Self::Facet) -> Self::Facet {
        facet
    }
}

/// What some sums no longer tell apart in all of their entries: shapes, and any of the labels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Losses(pub u32);

impl Losses {
    pub const NONE: Self = Self(0);
    pub const SHAPES: Self = Self(1);

    pub const fn of(label: Label) -> Self {
        Self(2 << label as u32)
    }

    #[must_use]
    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub const fn has_any(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

/// What an entry is the sum of. Its labels are places in its cube's texts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct EntryKey<F> {
    pub shape: u64,
    pub labels: [usize; Label::COUNT],
    pub facet: F,
}

/// The sums of one span of time.
pub struct Cube<M: Measure> {
    pub(super) texts: Dictionary<Box<str>>,
    /// The measures are boxed, since a table keeps room for more than it has.
    pub(super) entries: HashMap<EntryKey<M::Facet>, Box<M>>,
    pub losses: Losses,
    /// The shapes that came after some had joined the other queries, and so may have a part there.
    pub(super) doubtful: HashSet<u64>,
}

impl<M: Measure> Default for Cube<M> {
    fn default() -> Self {
        Self {
            texts: Dictionary::default(),
            entries: HashMap::default(),
            losses: Losses::NONE,
            doubtful: HashSet::default(),
        }
    }
}

impl<M: Measure> Cube<M> {
    pub fn records(&self) -> u64 {
        self.entries.values().map(|measure| measure.records()).sum()
    }

    fn key(&mut self, shape: u64, labels: Labels, facet: M::Facet) -> EntryKey<M::Facet> {
        EntryKey { shape, labels: labels.0.map(|text| self.texts.place_of(text)), facet }
    }

    pub fn add(&mut self, shape: u64, labels: Labels, facet: M::Facet, measure: &M) {
        let key = self.key(shape, labels, facet);
        self.entries
            .entry(key)
            .and_modify(|sum| sum.merge(measure))
            .or_insert_with(|| Box::new(measure.clone()));
    }

    fn iter(&self) -> impl Iterator<Item = (u64, Labels<'_>, M::Facet, &M)> {
        self.entries.iter().map(|(key, measure)| {
            (key.shape, Labels(key.labels.map(|place| &*self.texts.values[place])), key.facet, &**measure)
        })
    }

    pub fn shapes(&self) -> HashSet<u64> {
        self.entries.keys().map(|key| key.shape).collect()
    }

    /// The ids of the templates that its entries name.
    pub fn templates(&self) -> HashSet<u64> {
        let ids = self.entries.keys().flat_map(|key| [Some(key.shape), M::template_of(key.facet)]);
        ids.flatten().filter(|&id| id != 0).collect()
    }

    /// Adds the entries of a cube that has lost nothing.
    pub fn add_all(&mut self, other: &Self, keeps_shapes: bool) {
        if keeps_shapes && self.losses.has_any(Losses::SHAPES) {
            self.doubtful.extend(other.shapes().difference(&self.shapes()));
        }
        for (shape, labels, facet, measure) in other.iter() {
            self.add(if keeps_shapes { shape } else { 0 }, labels, facet, measure);
        }
    }

    /// Takes out entries that have been added before, from wherever they have been folded to since.
    pub fn remove_all(&mut self, other: &Self, keeps_shapes: bool) {
        for (shape, labels, facet, measure) in other.iter() {
            let key = self.key(if keeps_shapes { shape } else { 0 }, labels, facet);
            let Some(key) = self.folded_forms(key).into_iter().find(|key| self.entries.contains_key(key))
            else {
                continue;
            };
            if self.entries.get_mut(&key).is_some_and(|sum| !sum.remove(measure)) {
                self.entries.remove(&key);
            }
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut texts = Dictionary::default();
        let mut contexts = Dictionary::default();
        let mut entries = Encoder::default();
        let mut measure_bytes = Encoder::default();
        for (shape, labels, facet, measure) in self.iter() {
            entries.count(contexts.place((labels.0.map(|text| texts.place(text)), facet)));
            entries.id(shape);
            measure_bytes.0.clear();
            measure.encode(&mut measure_bytes);
            entries.bytes(&measure_bytes.0);
        }

        let mut out = Encoder::default();
        out.count(self.doubtful.len());
        for &shape in &self.doubtful {
            out.id(shape);
        }
        out.texts(texts.values.iter().copied());
        out.count(contexts.values.len());
        for (labels, facet) in contexts.values {
            for place in labels {
                out.count(place);
            }
            M::encode_facet(facet, &mut out);
        }
        out.0.extend(entries.0);
        out.0
    }

    /// Reads as much of a block as is well formed.
    pub fn decode(bytes: &[u8], losses: Losses) -> Self {
        let mut cube = Self { losses, ..Self::default() };
        let Some(block) = CubeBlock::<M>::open(bytes) else { return cube };
        for (shape, context, measure) in block.entries() {
            let (labels, facet) = block.contexts[context];
            if let Some(measure) = M::decode(measure) {
                cube.add(shape, labels, facet, &measure);
            }
        }
        cube.doubtful.extend(block.doubtful);
        cube
    }
}

/// A stored cube, whose entries are read one by one.
pub struct CubeBlock<'a, M: Measure> {
    pub doubtful: Vec<u64>,
    pub contexts: Vec<(Labels<'a>, M::Facet)>,
    entries: Decoder<'a>,
}

impl<'a, M: Measure> CubeBlock<'a, M> {
    pub fn open(bytes: &'a [u8]) -> Option<Self> {
        let mut decoder = Decoder(bytes);
        let doubtful = decoder.list(Decoder::id)?;
        let texts = decoder.texts()?;
        let contexts = decoder.list(|decoder| {
            let mut labels = Labels::default();
            for text in &mut labels.0 {
                *text = decoder.one_of(&texts)?;
            }
            Some((labels, M::decode_facet(decoder)?))
        })?;
        Some(Self { doubtful, contexts, entries: decoder })
    }

    /// Each entry's shape, the place of its context, and its measure's bytes.
    pub fn entries(&self) -> impl Iterator<Item = (u64, usize, Decoder<'a>)> {
        let mut rest = self.entries;
        std::iter::from_fn(move || {
            let context = rest.number().filter(|&place| place < self.contexts.len())?;
            Some((rest.id()?, context, Decoder(rest.bytes()?)))
        })
    }
}
