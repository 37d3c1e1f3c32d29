//! What statements add up to.

use yagpcc_model::{
    Histogram, Merge, Metric, MetricSet, Metrics, PackedMarks, Quality, StatementStatus, pack_metrics,
    unpack_metrics,
};

use super::{
    bytes::{Decoder, Encoder},
    cube::Measure,
};
use crate::{
    records::{parse_histogram, parse_status},
    tables::StatementRow,
};

/// A status is stored as its place here.
const STATUSES: [StatementStatus; 4] =
    [StatementStatus::Done, StatementStatus::Failed, StatementStatus::Canceled, StatementStatus::Started];

/// How some statements ended, and how well they were measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Outcome {
    pub status: StatementStatus,
    pub is_nested: bool,
    /// The marks, and whether the statements were batches. It has no level.
    pub quality: Quality,
}

/// The columns of `statements` that make a row's [`Outcome::quality`].
pub struct StoredMarks<'a> {
    pub marks: &'a PackedMarks,
    pub is_batch: bool,
    pub is_outcome_missing: bool,
    pub missing_hosts: &'a str,
    pub process_time: u64,
}

impl StoredMarks<'_> {
    pub fn quality(&self) -> Quality {
        let mut quality =
            Quality { batch: self.is_batch, outcome_missing: self.is_outcome_missing, ..self.marks.unpack() };
        // Rows from before version 2 have neither the processes' times nor marks for them.
        if self.process_time == 0 {
            quality.missing |= MetricSet::TIMES;
        }
        if !self.missing_hosts.is_empty() {
            quality.partial |= MetricSet::PER_PROCESS;
        }
        quality.sampled = quality.sampled.without(quality.missing);
        quality.partial = quality.partial.without(quality.missing);
        quality
    }
}

impl Outcome {
    pub fn of(row: &StatementRow) -> Self {
        let marks = StoredMarks {
            marks: &row.marks,
            is_batch: row.is_batch,
            is_outcome_missing: row.is_outcome_missing,
            missing_hosts: &row.missing_hosts,
            process_time: row.metrics[Metric::ProcessTime],
        };
        Self { status: parse_status(&row.status), is_nested: row.depth > 0, quality: marks.quality() }
    }
}

/// The elapsed times of the calls that were timed, in nanoseconds. With none, `max` is 0.
#[derive(Clone, Debug, Default)]
pub struct Durations {
    pub min: u64,
    pub max: u64,
    pub histogram: Histogram,
}

impl Durations {
    /// Those of a row. One with no histogram is a single statement, or a batch whose calls count as having taken their mean.
    pub fn of_row(calls: u64, elapsed: u64, extremes: Option<(u64, u64)>, histogram: Option<&str>) -> Self {
        let mean = elapsed.checked_div(calls).unwrap_or(0);
        let (min, max) = extremes.unwrap_or((mean, mean));
        let mut durations = Self { min, max, histogram: Histogram::default() };
        match histogram {
            _ if max == 0 => {}
            Some(json) => durations.histogram = parse_histogram(json),
            None => durations.histogram.add(max, calls),
        }
        durations
    }

    pub fn merge(&mut self, other: &Self) {
        self.min = Merge::Min.apply(self.min, other.min);
        self.max = self.max.max(other.max);
        self.histogram.merge(&other.histogram);
    }

    /// The duration that this share of the calls does not exceed.
    pub fn percentile(&self, percent: u8) -> u64 {
        self.histogram.percentile(percent).max(self.min).min(self.max)
    }

    fn encode(&self, out: &mut Encoder) {
        out.number(self.min);
        out.number(self.max);
        let mut previous = 0;
        for (number, count) in self.histogram.numbered_bins() {
            out.number(number - previous);
            out.number(count);
            previous = number;
        }
    }

    fn decode(mut bytes: Decoder) -> Option<Self> {
        let (min, max) = (bytes.number()?, bytes.number()?);
        let mut number = 0_u32;
        let bins = std::iter::from_fn(|| {
            number = number.checked_add(bytes.number()?)?;
            Some((number, bytes.number()?))
        });
        Some(Self { min, max, histogram: Histogram::from_numbered_bins(bins) })
    }
}

/// The sum of some rows of `statements`.
#[derive(Clone, Debug, Default)]
pub struct Sum {
    pub records: u64,
    pub calls: u64,
    pub metrics: Metrics,
    pub durations: Durations,
}

impl Sum {
    pub fn of(row: &StatementRow) -> Self {
        let extremes = row.min_ns.zip(row.max_ns);
        Self {
            records: 1,
            calls: row.calls,
            metrics: Metrics::clone(&row.metrics),
            durations: Durations::of_row(
                row.calls,
                row.metrics[Metric::Elapsed],
                extremes,
                row.histogram.as_deref(),
            ),
        }
    }

    /// Reads all but the durations, which take longer than the rest. Returns their bytes too.
    pub fn decode_figures(mut bytes: Decoder) -> Option<(Self, Decoder)> {
        let (records, calls) = (bytes.number()?, bytes.number()?);
        let metrics = unpack_metrics(bytes.bytes()?, Metric::LAST)?;
        Some((Self { records, calls, metrics, durations: Durations::default() }, bytes))
    }
}

impl Measure for Sum {
    type Facet = Outcome;

    const SUBJECT: &'static str = "totals";
    const HAS_OWNER_BLOCKS: bool = true;

    fn merge(&mut self, other: &Self) {
        self.records = self.records.saturating_add(other.records);
        self.calls = self.calls.saturating_add(other.calls);
        for &metric in Metric::ALL {
            self.metrics[metric] = match metric.merge() {
                Merge::Sum => self.metrics[metric].saturating_add(other.metrics[metric]),
                merge => merge.apply(self.metrics[metric], other.metrics[metric]),
            };
        }
        self.durations.merge(&other.durations);
    }

    /// The highest and the lowest figures stay. A row is only ever replaced by one that covers more of the same work.
    fn remove(&mut self, other: &Self) -> bool {
        self.records = self.records.saturating_sub(other.records);
        self.calls = self.calls.saturating_sub(other.calls);
        for &metric in Metric::ALL.iter().filter(|metric| metric.merge() == Merge::Sum) {
            self.metrics[metric] = self.metrics[metric].saturating_sub(other.metrics[metric]);
        }
        self.durations.histogram.remove(&other.durations.histogram);
        self.records > 0
    }

    fn records(&self) -> u64 {
        self.records
    }

    fn costs(&self) -> impl Iterator<Item = u64> {
        Metric::ALL.iter().map(|&metric| self.metrics[metric]).chain([self.calls, self.durations.max])
    }

    fn encode(&self, out: &mut Encoder) {
        out.number(self.records);
        out.number(self.calls);
        let mut metrics = Vec::new();
        pack_metrics(&self.metrics, &mut metrics);
        out.bytes(&metrics);
        self.durations.encode(out);
    }

    fn decode(bytes: Decoder) -> Option<Self> {
        let (sum, rest) = Self::decode_figures(bytes)?;
        Some(Self { durations: Durations::decode(rest)?, ..sum })
    }

    fn encode_facet(outcome: Outcome, out: &mut Encoder) {
        out.count(STATUSES.iter().position(|&status| status == outcome.status).unwrap_or(0));
        out.number(outcome.is_nested);
        out.number(outcome.quality.batch);
        out.number(outcome.quality.outcome_missing);
        let marks = PackedMarks::of(&outcome.quality);
        for word in [marks.missing, marks.sampled, marks.partial] {
            out.number(word);
        }
        out.bytes(marks.later.as_bytes());
    }

    fn decode_facet(bytes: &mut Decoder) -> Option<Outcome> {
        let status = bytes.one_of(&STATUSES)?;
        let is_nested = bytes.one_of(&[false, true])?;
        let batch = bytes.one_of(&[false, true])?;
        let outcome_missing = bytes.one_of(&[false, true])?;
        let marks = PackedMarks {
            missing: bytes.number()?,
            sampled: bytes.number()?,
            partial: bytes.number()?,
            later: str::from_utf8(bytes.bytes()?).ok()?.into(),
        };
        Some(Outcome { status, is_nested, quality: Quality { batch, outcome_missing, ..marks.unpack() } })
    }
}
