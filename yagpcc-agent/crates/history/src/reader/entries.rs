//! Reads each measure's entries from the finest records that it has: rows of `statements`, or moments.

use std::{borrow::Cow, ops::Range};

use yagpcc_model::{Metric, MetricSet, PackedMarks, Timestamp};

use super::{
    filter::{Filter, during},
    scan::{Entry, Selection},
};
use crate::{
    backend::Backend,
    error::Result,
    horizons::Horizons,
    labels::{Label, Labels},
    records::parse_status,
    rollup::{
        blocks::{self, MOMENTS, NEW_MOMENTS, Span},
        bytes::Decoder,
        cube::{Losses, Measure},
        load::{SampledTime, TimeKind},
        moments::{self, StoredMoment},
        plan_runs::{PlanFacet, PlanRuns},
        totals::{Durations, Outcome, StoredMarks, Sum},
    },
    sql::{Row, Sql, comma_list},
};

/// Whether the records that are asked for are in the sums, or have yet to be rolled up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Rolled,
    Unrolled,
}

/// One reading of rows or of moments.
pub struct RowScan<'a> {
    pub backend: &'a mut dyn Backend,
    pub horizons: &'a Horizons,
    pub selection: &'a Selection,
    pub period: Range<Timestamp>,
    pub stage: Stage,
}

/// A measure that a question can read.
pub trait Readable: Measure {
    /// Which of its figures a question needs.
    type Wanted: Copy;

    /// Whether its finest records have the statements' texts, and not only their shapes.
    const HAS_TEXTS: bool = true;
    /// Whether its steps always begin on round times, and not only where that is much quicker.
    const HAS_ROUND_STEPS: bool = false;

    /// The time from which its finest records are all there.
    fn rows_since(horizons: &Horizons) -> Timestamp;

    fn matches(facet: Self::Facet, filter: &Filter) -> bool;

    /// Whether entries with this facet are read whatever the filter is.
    fn is_always_read(_facet: Self::Facet) -> bool {
        false
    }

    fn decode_wanted(bytes: Decoder, _wanted: Self::Wanted) -> Option<Self> {
        Self::decode(bytes)
    }

    fn read_rows(scan: RowScan, wanted: Self::Wanted, visit: &mut dyn FnMut(Entry<Self>)) -> Result<()>;
}

impl RowScan<'_> {
    /// Gives `each` the rows of `statements` that match, with their labels and their outcomes. It reads `columns` itself.
    fn statements(
        self,
        condition: &str,
        columns: &str,
        mut each: impl FnMut(Timestamp, u64, Labels, Outcome, Row),
    ) -> Result<()> {
        let Range { start, end } = self.period;
        let period = match self.stage {
            Stage::Rolled => start..end.min(self.horizons.rolled_until),
            Stage::Unrolled => start.max(self.horizons.rolled_until)..end,
        };
        if period.is_empty() {
            return Ok(());
        }
        let labels: Vec<_> = Label::ALL
            .into_iter()
            .filter(|&label| self.selection.grouped.has_any(Losses::of(label)))
            .collect();
        let label_columns: String = labels.iter().map(|label| label.expression() + ", ").collect();
        let select = Sql::build(|sql| {
            format!(
                "select ended, query_id, status, depth, missing, sampled, partial, later_marks, is_batch, missing_hosts, \
                   {}, is_outcome_missing, {label_columns}{columns} from statements where {}{}{condition}",
                Metric::ProcessTime.column(),
                during(sql, "ended", &period),
                self.selection.filter.and_all_but_period(sql),
            )
        });
        self.backend.query(&select, &mut |mut row| {
            let (ended, shape) = (row.read(), row.read_id());
            let status = parse_status(&row.read::<Cow<str>>());
            let is_nested = row.read();
            let (marks, is_batch, missing_hosts): (PackedMarks, _, Cow<str>) =
                (row.read(), row.read(), row.read());
            let quality = StoredMarks {
                marks: &marks,
                is_batch,
                missing_hosts: &missing_hosts,
                process_time: row.read(),
                is_outcome_missing: row.read(),
            }
            .quality();
            let mut values: [Cow<str>; Label::COUNT] = Default::default();
            for &label in &labels {
                values[label as usize] = row.read();
            }
            let labels = Labels(values.each_ref().map(|value| &**value));
            each(ended, shape, labels, Outcome { status, is_nested, quality }, row);
        })
    }
}

/// Gives `each` the moments of a period that are at one stage, in no order.
pub fn read_moments(
    backend: &mut dyn Backend,
    period: &Range<Timestamp>,
    stage: Stage,
    mut each: impl FnMut(&StoredMoment),
) -> Result<()> {
    let kind = if stage == Stage::Rolled { MOMENTS } else { NEW_MOMENTS };
    // No block reaches out of its five minutes.
    blocks::read(backend, kind, &(Span::FiveMinutes.floor(period.start)..period.end), |row| {
        if row.ended > period.start {
            moments::decode(&row.data, |moment| {
                if period.contains(&moment.time) {
                    each(moment);
                }
            });
        }
    })
}

#[derive(Clone, Copy)]
pub struct WantedSums {
    pub metrics: MetricSet,
    pub durations: bool,
}

impl Readable for Sum {
    type Wanted = WantedSums;

    fn rows_since(horizons: &Horizons) -> Timestamp {
        horizons.detail_since
    }

    fn matches(outcome: Outcome, filter: &Filter) -> bool {
        filter.matches_outcome(outcome)
    }

    fn decode_wanted(bytes: Decoder, wanted: WantedSums) -> Option<Self> {
        if wanted.durations { Self::decode(bytes) } else { Some(Self::decode_figures(bytes)?.0) }
    }

    fn read_rows(scan: RowScan, wanted: WantedSums, visit: &mut dyn FnMut(Entry<Self>)) -> Result<()> {
        let durations = if wanted.durations { ", min_ns, max_ns, histogram" } else { "" };
        let columns = format!("calls, {}{durations}", comma_list(wanted.metrics.iter().map(Metric::column)));
        let mut sum = Self { records: 1, ..Self::default() };
        scan.statements("", &columns, |time, shape, labels, facet, mut row| {
            sum.calls = row.read();
            for metric in wanted.metrics.iter() {
                sum.metrics[metric] = row.read();
            }
            if wanted.durations {
                let extremes = row.read::<Option<u64>>().zip(row.read::<Option<u64>>());
                let histogram: Option<Cow<str>> = row.read();
                sum.durations = Durations::of_row(
                    sum.calls,
                    sum.metrics[Metric::Elapsed],
                    extremes,
                    histogram.as_deref(),
                );
            }
            visit(Entry { time, shape, labels: &labels, facet, measure: &sum });
        })
    }
}

impl Readable for PlanRuns {
    type Wanted = ();

    /// A statement that has a plan is a slow one, unless `--plan-after` is very low.
    fn rows_since(horizons: &Horizons) -> Timestamp {
        horizons.slow_since
    }

    fn matches(facet: PlanFacet, filter: &Filter) -> bool {
        filter.matches_outcome(facet.outcome)
    }

    fn read_rows(scan: RowScan, (): (), visit: &mut dyn FnMut(Entry<Self>)) -> Result<()> {
        let columns = format!("plan_id, tmid, ssid, ccnt, calls, {}", Metric::Elapsed.column());
        scan.statements(" and plan_id is not null", &columns, |time, shape, labels, outcome, mut row| {
            let facet = PlanFacet { plan_id: row.read_id(), outcome };
            let runs = Self::one(row.read(), time, row.read(), row.read());
            visit(Entry { time, shape, labels: &labels, facet, measure: &runs });
        })
    }
}

impl Readable for SampledTime {
    type Wanted = ();

    const HAS_TEXTS: bool = false;
    const HAS_ROUND_STEPS: bool = true;

    fn rows_since(horizons: &Horizons) -> Timestamp {
        horizons.minutes_since
    }

    fn matches(_: TimeKind, _: &Filter) -> bool {
        true
    }

    fn is_always_read(kind: TimeKind) -> bool {
        kind != TimeKind::Active
    }

    fn read_rows(scan: RowScan, (): (), visit: &mut dyn FnMut(Entry<Self>)) -> Result<()> {
        read_moments(scan.backend, &scan.period, scan.stage, |moment| {
            for (shape, labels, facet, measure) in moment.entries() {
                if Self::is_always_read(facet) || scan.selection.matches(shape, &labels) {
                    visit(Entry { time: moment.time, shape, labels: &labels, facet, measure: &measure });
                }
            }
        })
    }
}
