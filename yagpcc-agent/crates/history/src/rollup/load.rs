//! The time that sessions were active, and the time that they were watched.

use super::{
    bytes::{Decoder, Encoder},
    cube::Measure,
};

/// What a length of time is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TimeKind {
    /// Sessions were active for it.
    Active = 0,
    /// The agent took samples for it. Such an entry has no shape and no labels.
    Watched = 1,
    /// The agent took samples that may lack some sessions.
    PartlyWatched = 2,
}

#[derive(Clone, Debug, Default)]
pub struct SampledTime {
    pub samples: u64,
    pub millis: u64,
}

impl SampledTime {
    pub fn one(millis: u32) -> Self {
        Self { samples: 1, millis: millis.into() }
    }
}

impl Measure for SampledTime {
    type Facet = TimeKind;

    const SUBJECT: &'static str = "load";
    const HAS_OWNER_BLOCKS: bool = true;

    fn merge(&mut self, other: &Self) {
        self.samples = self.samples.saturating_add(other.samples);
        self.millis = self.millis.saturating_add(other.millis);
    }

    fn remove(&mut self, other: &Self) -> bool {
        self.samples = self.samples.saturating_sub(other.samples);
        self.millis = self.millis.saturating_sub(other.millis);
        self.samples > 0
    }

    fn records(&self) -> u64 {
        self.samples
    }

    fn costs(&self) -> impl Iterator<Item = u64> {
        [self.millis].into_iter()
    }

    fn encode(&self, out: &mut Encoder) {
        out.number(self.samples);
        out.number(self.millis);
    }

    fn decode(mut bytes: Decoder) -> Option<Self> {
        Some(Self { samples: bytes.number()?, millis: bytes.number()? })
    }

    fn encode_facet(kind: TimeKind, out: &mut Encoder) {
        out.number(kind as u8);
    }

    fn decode_facet(bytes: &mut Decoder) -> Option<TimeKind> {
        bytes.one_of(&[TimeKind::Active, TimeKind::Watched, TimeKind::PartlyWatched])
    }
}
