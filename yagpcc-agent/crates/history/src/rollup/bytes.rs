//! The parts that blocks are made of: varints, and tables of the values that they repeat.
//!
//! People can edit the database, so whatever reads these returns `None` for bytes that are malformed.

use std::hash::Hash;

use foldhash::HashMap;
use prost::encoding::encode_varint;
use yagpcc_model::{Timestamp, take_varint};

use crate::sql::time_from_micros;

#[derive(Default)]
pub struct Encoder(pub Vec<u8>);

impl Encoder {
    pub fn number(&mut self, number: impl Into<u64>) {
        encode_varint(number.into(), &mut self.0);
    }

    pub fn count(&mut self, count: usize) {
        self.number(count as u64);
    }

    pub fn signed(&mut self, number: i32) {
        self.number(number.cast_unsigned());
    }

    /// A hash, which a varint would only lengthen.
    pub fn id(&mut self, id: u64) {
        self.0.extend(id.to_le_bytes());
    }

    pub fn time(&mut self, time: Timestamp) {
        self.number(time.nanos_since(Timestamp(0)) / 1000);
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.count(bytes.len());
        self.0.extend(bytes);
    }

    pub fn texts<'a>(&mut self, texts: impl ExactSizeIterator<Item = &'a str>) {
        self.count(texts.len());
        for text in texts {
            self.bytes(text.as_bytes());
        }
    }
}

#[derive(Clone, Copy)]
pub struct Decoder<'a>(pub &'a [u8]);

impl<'a> Decoder<'a> {
    #[inline]
    pub fn number<T: TryFrom<u64>>(&mut self) -> Option<T> {
        take_varint(&mut self.0)?.try_into().ok()
    }

    pub fn signed(&mut self) -> Option<i32> {
        self.number().map(u32::cast_signed)
    }

    #[inline]
    pub fn id(&mut self) -> Option<u64> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_le_bytes(*bytes))
    }

    pub fn time(&mut self) -> Option<Timestamp> {
        self.number().map(time_from_micros)
    }

    #[inline]
    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let length: usize = self.number()?;
        self.0.split_off(..length)
    }

    /// Reads a count, and then that many items. Each must take a byte at least.
    pub fn list<T>(&mut self, mut read: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.number::<usize>()?).map(|_| read(self)).collect()
    }

    pub fn texts(&mut self) -> Option<Vec<&'a str>> {
        self.list(|decoder| str::from_utf8(decoder.bytes()?).ok())
    }

    /// Reads a place in a table, and returns what is there.
    #[inline]
    pub fn one_of<T: Copy>(&mut self, table: &[T]) -> Option<T> {
        table.get(self.number::<usize>()?).copied()
    }
}

/// Distinct values, each with its place in the order that they came in.
#[derive(Clone)]
pub struct Dictionary<T> {
    pub values: Vec<T>,
    places: HashMap<T, usize>,
}

impl<T> Default for Dictionary<T> {
    fn default() -> Self {
        Self { values: Vec::new(), places: HashMap::default() }
    }
}

impl<T: Clone + Eq + Hash> Dictionary<T> {
    pub fn place(&mut self, value: T) -> usize {
        *self.places.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() - 1
        })
    }
}

impl Dictionary<Box<str>> {
    /// Like [`Self::place`], but copies only a text that is new.
    pub fn place_of(&mut self, text: &str) -> usize {
        match self.places.get(text) {
            Some(&place) => place,
            None => self.place(text.into()),
        }
    }
}
