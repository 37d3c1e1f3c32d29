//! Finds the slices in which one segment has most of the work, and the key that has put it there.

use super::{Evidence, Finding, FindingKind};
use crate::plan::{
    sums::{SegmentPart, SliceSum},
    words::{bytes, rows_with_noun},
};

/// Work is skewed if the busiest segment has this many times the mean.
const FACTOR: f64 = 1.5;
/// The counts of rows on different segments are of different moments, so CPU time must bear them out by this factor.
const CONFIRMING_FACTOR: f64 = 1.25;
/// The least that the busiest segment must have above the mean.
const MIN_EXCESS_BYTES: f64 = 2e6;
const MIN_EXCESS_ROWS: f64 = 25_000.0;
const MIN_EXCESS_CPU_NANOS: f64 = 5e8;

/// The largest of some segments' amounts, against their mean.
#[derive(Clone, Copy)]
struct Spread {
    busiest: i32,
    most: u64,
    mean: f64,
}

impl Spread {
    /// `None` unless every one of the `segments` has an amount.
    fn of(amounts: impl Iterator<Item = (i32, u64)> + Clone, segments: u32) -> Option<Self> {
        let count = amounts.clone().count();
        let (busiest, most) = amounts.clone().max_by_key(|&(_, amount)| amount)?;
        let mean = amounts.map(|(_, amount)| amount as f64).sum::<f64>() / count as f64;
        (count > 1 && count >= segments as usize).then_some(Self { busiest, most, mean })
    }

    fn exceeds(self, factor: f64, min_excess: f64) -> bool {
        self.most as f64 >= factor * self.mean && self.most as f64 - self.mean >= min_excess
    }

    fn describe(self, amount: impl Fn(u64) -> String) -> String {
        let ratio = self.most as f64 / self.mean;
        format!("segment {} has {}, which is {ratio:.1} times the mean", self.busiest, amount(self.most))
    }
}

/// What a slice takes its rows from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Table,
    Redistribution,
}

impl Evidence<'_> {
    fn source_at(&self, index: usize) -> Option<Source> {
        let node = &self.sums.tree.nodes[index];
        if node.table.is_some() && !node.repeats {
            return Some(Source::Table);
        }
        node.detail("Hash Key").filter(|_| node.kind == "Motion").map(|_| Source::Redistribution)
    }

    /// Describes how unevenly a source's rows lie, if all its segments have been read and show that.
    fn uneven_rows(&self, index: usize, cpu: Option<Spread>) -> Option<String> {
        let segments = self.sums.tree.nodes[index].segments;
        let parts = self.sums.nodes[index].segments.iter();
        if self.source_at(index)? == Source::Table {
            let sizes = Spread::of(parts.filter_map(|part| Some((part.segment, part.size?))), segments)?;
            return sizes.exceeds(FACTOR, MIN_EXCESS_BYTES).then(|| sizes.describe(bytes));
        }
        let rows = Spread::of(parts.filter_map(|part| Some((part.segment, part.rows?))), segments)?;
        let is_borne_out = cpu?.busiest == rows.busiest && cpu?.exceeds(CONFIRMING_FACTOR, 0.0);
        (is_borne_out && rows.exceeds(FACTOR, MIN_EXCESS_ROWS))
            .then(|| rows.describe(|rows| rows_with_noun(rows as f64)))
    }

    /// The source to blame for a slice's skew, with the evidence against it.
    fn skewed_source(&self, number: i32, slice: &SliceSum) -> Option<(usize, String)> {
        let nodes = &self.sums.tree.nodes;
        let sources =
            (0..nodes.len()).filter(|&index| nodes[index].slice == number && self.source_at(index).is_some());
        let segments = nodes[sources.clone().next()?].segments;
        let cpu = Spread::of(slice.cpu.iter().map(|(&segment, &cpu)| (segment, cpu)), segments);
        if let Some(found) = sources.clone().find_map(|index| Some((index, self.uneven_rows(index, cpu)?))) {
            return Some(found);
        }
        // A segment with little to do is often done before it is first read, and then only its CPU time tells.
        let cpu = cpu.filter(|cpu| cpu.exceeds(FACTOR, MIN_EXCESS_CPU_NANOS))?;
        let on_busiest = |index: usize| {
            let parts = &self.sums.nodes[index].segments;
            let part: &SegmentPart = parts.iter().find(|part| part.segment == cpu.busiest)?;
            let row_bytes = u64::from(nodes[index].width.max(1).cast_unsigned());
            let bytes = part.size.or(part.rows.map(|rows| rows.saturating_mul(row_bytes)));
            (parts.len() < segments as usize || part.size.is_none()).then_some((bytes, index))
        };
        let (_, largest) = sources.filter_map(on_busiest).max()?;
        Some((largest, cpu.describe(|nanos| format!("used {:.1} s of CPU", nanos as f64 / 1e9))))
    }
}

fn skew(evidence: &Evidence, number: i32, slice: &SliceSum) -> Option<Finding> {
    let (index, spread) = evidence.skewed_source(number, slice)?;
    let node = &evidence.sums.tree.nodes[index];
    let (cause, remedy) = match (&node.table, node.detail("Hash Key")) {
        (Some(table), _) if node.distribution_key.is_empty() => (
            format!("{table}, which has no distribution key"),
            format!("ALTER TABLE {table} SET WITH (reorganize = true)."),
        ),
        (Some(table), _) => (
            format!("{table}, which is distributed by ({})", node.distribution_key),
            format!(
                "Distribute it by columns whose values are more even: ALTER TABLE {table} SET DISTRIBUTED BY (...), or RANDOMLY."
            ),
        ),
        (None, key) => (
            format!("the rows that are redistributed by {}", key?),
            format!(
                "A few values of {}, often NULL, have most of the rows. Filter those out first or treat them apart, \
                 or join or group on more columns.",
                key?
            ),
        ),
    };
    Some(Finding {
        kind: FindingKind::Skew,
        node: Some(index),
        evidence: format!("In slice {number}, {spread}. It reads {cause}."),
        remedy,
    })
}

pub fn find(evidence: &Evidence) -> Vec<Finding> {
    evidence.sums.slices.iter().filter_map(|(&number, slice)| skew(evidence, number, slice)).collect()
}
