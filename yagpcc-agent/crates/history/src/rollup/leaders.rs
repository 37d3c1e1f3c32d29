//! The highest figures of each metric in a span of time, with when their rows ended.
//!
//! A ranking reads only the rows that these lead to, and the costliest statements are chosen from them.

use std::collections::BTreeMap;

use yagpcc_model::{Metric, Timestamp};

use super::bytes::{Decoder, Encoder};
use crate::tables::StatementRow;

/// One more than a usual page has, since a listing reads a row past its page.
pub const PER_LIST: usize = 21;

/// The rows that a list is of. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// Top-level statements that are stored by themselves.
    Single = 0,
    /// Buckets, and nested statements.
    Other = 1,
    /// Those of the first class that failed. They have a list for the elapsed time alone.
    Failed = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Leader {
    pub figure: u64,
    pub ended: Timestamp,
}

/// Each list has its highest figure first, and no zero. It is under its class and its metric's id.
#[derive(Default)]
pub struct Leaders(BTreeMap<(Class, usize), Vec<Leader>>);

impl Leaders {
    pub fn list(&self, class: Class, metric: Metric) -> &[Leader] {
        self.0.get(&(class, metric as usize)).map_or(&[], Vec::as_slice)
    }

    fn offer(&mut self, list: (Class, usize), leader: Leader) {
        if leader.figure == 0 {
            return;
        }
        let list = self.0.entry(list).or_default();
        if list.get(PER_LIST - 1).is_some_and(|last| leader <= *last) {
            return;
        }
        // A row that is written again takes its own place.
        if let Some(place) = list.iter().position(|other| other.ended == leader.ended) {
            if list[place] >= leader {
                return;
            }
            list.remove(place);
        }
        list.insert(list.partition_point(|other| *other > leader), leader);
        list.truncate(PER_LIST);
    }

    pub fn add(&mut self, row: &StatementRow) {
        let class = if row.histogram.is_none() && row.depth == 0 { Class::Single } else { Class::Other };
        let ended = Timestamp(row.ended.0 / 1000 * 1000);
        for &metric in Metric::ALL {
            self.offer((class, metric as usize), Leader { figure: row.metrics[metric], ended });
        }
        if class == Class::Single && row.status != "done" {
            self.offer(
                (Class::Failed, Metric::Elapsed as usize),
                Leader { figure: row.metrics[Metric::Elapsed], ended },
            );
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (&list, leaders) in &other.0 {
            for &leader in leaders {
                self.offer(list, leader);
            }
        }
    }

    /// Makes the block of the span that starts at `began`.
    pub fn encode(&self, began: Timestamp) -> Vec<u8> {
        let mut out = Encoder::default();
        let mut entries = Encoder::default();
        for (&(class, metric), leaders) in &self.0 {
            out.number(class as u8);
            out.count(metric);
            entries.0.clear();
            for leader in leaders {
                entries.number(leader.figure);
                entries.number(leader.ended.nanos_since(began) / 1000);
            }
            out.bytes(&entries.0);
        }
        out.0
    }

    /// Reads a block's lists: those of one metric, or with `None` all.
    pub fn decode(bytes: &[u8], began: Timestamp, only: Option<Metric>) -> Self {
        let mut decoder = Decoder(bytes);
        let lists = std::iter::from_fn(|| {
            let class = decoder.one_of(&[Class::Single, Class::Other, Class::Failed])?;
            Some(((class, decoder.number::<usize>()?), Decoder(decoder.bytes()?)))
        });
        let wanted = lists.filter(|((_, metric), _)| only.is_none_or(|only| only as usize == *metric));
        let read = |mut entries: Decoder| {
            let leaders = std::iter::from_fn(|| {
                let figure = entries.number()?;
                Some(Leader {
                    figure,
                    ended: began.plus_nanos(entries.number::<u64>()?.saturating_mul(1000)),
                })
            });
            leaders.collect()
        };
        Self(wanted.map(|(list, entries)| (list, read(entries))).collect())
    }
}
