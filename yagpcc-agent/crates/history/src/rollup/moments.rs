//! Each second's samples of the active sessions, as a block.
//!
//! A block is deflated. It has a table of texts, one of shapes, one of labels and one of statements, and then its moments.

use std::io::{Read, Write};

use flate2::{Compression, read::DeflateDecoder, write::DeflateEncoder};
use foldhash::HashMap;
use yagpcc_model::{Moment, QueryKey, SessionKey, Tags, Timestamp};

use super::{
    bytes::{Decoder, Dictionary, Encoder},
    load::{SampledTime, TimeKind},
};
use crate::labels::{Label, Labels, tags_to_json};

/// No more than this is inflated, which is many times what a block has.
const MAX_BYTES: u64 = 256 << 20;

/// A [`yagpcc_model::SessionSample`] as it is stored.
#[derive(Clone, Copy, Debug)]
pub struct StoredSample<'a> {
    pub key: QueryKey,
    pub started: Option<Timestamp>,
    pub shape: u64,
    pub labels: Labels<'a>,
    pub millis: u32,
    pub disk_bytes: u64,
    /// The id of the session in its way, and that one's application.
    pub blocker: Option<(i32, &'a str)>,
}

/// A [`yagpcc_model::Outsider`] as it is stored.
#[derive(Clone, Copy, Debug)]
pub struct StoredOutsider<'a> {
    pub host: &'a str,
    pub name: &'a str,
    pub pid: i32,
    pub cpu_millis: u32,
    pub disk_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct StoredMoment<'a> {
    /// The middle of the time that it stands for.
    pub time: Timestamp,
    pub millis: u32,
    pub is_partial: bool,
    pub samples: Vec<StoredSample<'a>>,
    pub outsiders: Vec<StoredOutsider<'a>>,
}

impl<'a> StoredMoment<'a> {
    /// What it adds to the sums of the load.
    pub fn entries(&self) -> impl Iterator<Item = (u64, Labels<'a>, TimeKind, SampledTime)> {
        let watched = if self.is_partial { TimeKind::PartlyWatched } else { TimeKind::Watched };
        let active = self.samples.iter();
        active
            .map(|sample| (sample.shape, sample.labels, TimeKind::Active, SampledTime::one(sample.millis)))
            .chain([(0, Labels::default(), watched, SampledTime::one(self.millis))])
    }
}

/// The time that a moment is stored under, which is the middle of the time that it stands for.
pub fn stored_time(moment: &Moment) -> Timestamp {
    Timestamp(moment.taken.0 - i64::from(moment.millis) * 500_000)
}

/// Makes a block of moments that have just been taken.
pub fn encode_new(moments: &[Moment]) -> Vec<u8> {
    let mut tags = HashMap::<&Tags, String>::default();
    for sample in moments.iter().flat_map(|moment| &moment.samples) {
        tags.entry(&sample.tags).or_insert_with(|| tags_to_json(&sample.tags.for_sums()));
    }
    let stored = moments.iter().map(|moment| {
        let samples = moment.samples.iter().map(|sample| StoredSample {
            key: sample.key,
            started: sample.started,
            shape: sample.shape.id,
            labels: Labels::of(&sample.owner, &tags[&sample.tags])
                .with(Label::Host, &sample.host)
                .with(Label::Wait, &sample.wait),
            millis: sample.millis,
            disk_bytes: sample.disk_bytes,
            blocker: sample.blocker.as_ref().map(|blocker| (blocker.session, &*blocker.application)),
        });
        let outsiders = moment.outsiders.iter().map(|outsider| StoredOutsider {
            host: &outsider.host,
            name: &outsider.name,
            pid: outsider.pid,
            cpu_millis: outsider.cpu_millis,
            disk_bytes: outsider.disk_bytes,
        });
        StoredMoment {
            time: stored_time(moment),
            millis: moment.millis,
            is_partial: moment.is_partial,
            samples: samples.collect(),
            outsiders: outsiders.collect(),
        }
    });
    let mut encoder = MomentsEncoder::default();
    for moment in stored {
        encoder.add(&moment);
    }
    encoder.finish()
}

/// Makes a block of moments.
#[derive(Default)]
pub struct MomentsEncoder {
    texts: Dictionary<Box<str>>,
    shapes: Dictionary<u64>,
    labels: Dictionary<[usize; Label::COUNT]>,
    /// Each one's key, its start, and the place of its shape.
    statements: Dictionary<(QueryKey, Timestamp, usize)>,
    moments: Encoder,
}

impl MomentsEncoder {
    pub fn add(&mut self, moment: &StoredMoment) {
        let out = &mut self.moments;
        out.time(moment.time);
        out.number(moment.millis);
        out.number(moment.is_partial);
        out.count(moment.samples.len());
        for sample in &moment.samples {
            let shape = self.shapes.place(sample.shape);
            out.count(self.statements.place((sample.key, sample.started.unwrap_or_default(), shape)));
            out.count(self.labels.place(sample.labels.0.map(|text| self.texts.place_of(text))));
            out.number(sample.millis);
            out.number(sample.disk_bytes);
            out.number(sample.blocker.is_some());
            if let Some((session, application)) = sample.blocker {
                out.signed(session);
                out.count(self.texts.place_of(application));
            }
        }
        out.count(moment.outsiders.len());
        for outsider in &moment.outsiders {
            out.count(self.texts.place_of(outsider.host));
            out.count(self.texts.place_of(outsider.name));
            out.signed(outsider.pid);
            out.number(outsider.cpu_millis);
            out.number(outsider.disk_bytes);
        }
    }

    pub fn finish(self) -> Vec<u8> {
        let mut out = Encoder::default();
        out.texts(self.texts.values.iter().map(|text| &**text));
        out.count(self.shapes.values.len());
        for shape in self.shapes.values {
            out.id(shape);
        }
        out.count(self.labels.values.len());
        for place in self.labels.values.into_iter().flatten() {
            out.count(place);
        }
        out.count(self.statements.values.len());
        for (key, started, shape) in self.statements.values {
            for part in [key.session.epoch, key.session.id, key.ccnt] {
                out.signed(part);
            }
            out.time(started);
            out.count(shape);
        }
        out.0.extend(self.moments.0);

        let mut deflater = DeflateEncoder::new(Vec::new(), Compression::fast());
        // A vector takes every write.
        deflater.write_all(&out.0).and_then(|()| deflater.finish()).unwrap_or_default()
    }
}

/// Gives `each` the moments of a block, as far as it is well formed.
pub fn decode(block: &[u8], mut each: impl FnMut(&StoredMoment)) {
    let mut bytes = Vec::new();
    if DeflateDecoder::new(block).take(MAX_BYTES).read_to_end(&mut bytes).is_err() {
        return;
    }
    let mut decoder = Decoder(&bytes);
    let Some(tables) = Tables::read(&mut decoder) else { return };
    while let Some(moment) = tables.read_moment(&mut decoder) {
        each(&moment);
    }
}

struct Tables<'a> {
    texts: Vec<&'a str>,
    labels: Vec<Labels<'a>>,
    statements: Vec<(QueryKey, Timestamp, u64)>,
}

impl<'a> Tables<'a> {
    fn read(decoder: &mut Decoder<'a>) -> Option<Self> {
        let texts = decoder.texts()?;
        let shapes = decoder.list(Decoder::id)?;
        let labels = decoder.list(|decoder| {
            let mut labels = Labels::default();
            for text in &mut labels.0 {
                *text = decoder.one_of(&texts)?;
            }
            Some(labels)
        })?;
        let statements = decoder.list(|decoder| {
            let key = SessionKey { epoch: decoder.signed()?, id: decoder.signed()? }.query(decoder.signed()?);
            Some((key, decoder.time()?, decoder.one_of(&shapes)?))
        })?;
        Some(Self { texts, labels, statements })
    }

    fn read_moment(&self, decoder: &mut Decoder<'a>) -> Option<StoredMoment<'a>> {
        Some(StoredMoment {
            time: decoder.time()?,
            millis: decoder.number()?,
            is_partial: decoder.one_of(&[false, true])?,
            samples: decoder.list(|decoder| self.read_sample(decoder))?,
            outsiders: decoder.list(|decoder| {
                Some(StoredOutsider {
                    host: decoder.one_of(&self.texts)?,
                    name: decoder.one_of(&self.texts)?,
                    pid: decoder.signed()?,
                    cpu_millis: decoder.number()?,
                    disk_bytes: decoder.number()?,
                })
            })?,
        })
    }

    fn read_sample(&self, decoder: &mut Decoder<'a>) -> Option<StoredSample<'a>> {
        let (key, started, shape) = decoder.one_of(&self.statements)?;
        let labels = decoder.one_of(&self.labels)?;
        let (millis, disk_bytes) = (decoder.number()?, decoder.number()?);
        let is_blocked = decoder.one_of(&[false, true])?;
        let blocker = if is_blocked { Some((decoder.signed()?, decoder.one_of(&self.texts)?)) } else { None };
        let started = Some(started).filter(|&started| started != Timestamp(0));
        Some(StoredSample { key, started, shape, labels, millis, disk_bytes, blocker })
    }
}
