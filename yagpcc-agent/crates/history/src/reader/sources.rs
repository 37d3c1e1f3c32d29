//! Chooses the blocks and the rows that a question about a period reads.
//!
//! Each hour is read from its own block if that answers the question, or else by five minutes, and those likewise
//! from their blocks or else from the rows. Where the finer records have gone, the coarser block has to do.

use std::{collections::BTreeMap, ops::Range};

use yagpcc_model::Timestamp;

use super::{
    connection::Reader,
    entries::Readable,
    steps::{StepRequest, Steps},
};
use crate::{
    error::Result,
    horizons::Horizons,
    rollup::{
        blocks::{Layer, Span, starting_in},
        cube::Losses,
    },
    sql::Sql,
};

/// With more records than this in its period, a series has steps that its blocks fit into.
const MAX_RECORDS_BETWEEN_BLOCKS: u64 = 50_000;
/// With more than this in its blocks of five minutes, a series has steps of whole hours unless it is given others.
const MAX_QUICK_BYTES: u64 = 8 << 20;

/// What a question needs of the sums.
#[derive(Clone, Debug)]
pub struct Needs {
    pub period: Range<Timestamp>,
    /// What it filters by. It reads finer records rather than a block that has lost any of that.
    pub filtered: Losses,
    /// What it groups by. The costliest groups stay apart in any block.
    pub grouped: Losses,
    /// Whether it is answered better by rows than by any block.
    pub prefers_rows: bool,
    pub steps: Option<Steps>,
}

impl Needs {
    pub const fn all(&self) -> Losses {
        self.filtered.with(self.grouped)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ListedBlock {
    pub layer: Layer,
    pub began: Timestamp,
    pub losses: Losses,
    records: u64,
    bytes: u64,
}

/// The blocks and the rows that cover the rolled-up part of a period.
#[derive(Default)]
pub struct Sources {
    pub blocks: Vec<ListedBlock>,
    pub rows: Vec<Range<Timestamp>>,
    /// The period that they cover, which a block at an edge can have widened.
    pub period: Range<Timestamp>,
}

/// The block that suits a question best, for each span that has any.
pub struct Catalog {
    best: BTreeMap<(Span, Timestamp), ListedBlock>,
    horizons: Horizons,
    /// The time from which the rows, or the moments, are all there.
    rows_since: Timestamp,
    /// The time from which the blocks of five minutes that the question needs are.
    minutes_since: Timestamp,
}

impl Reader {
    pub(super) fn catalog<M: Readable>(&mut self, needs: &Needs) -> Result<Catalog> {
        let needs_shapes = needs.all().has_any(Losses::SHAPES) || !M::HAS_OWNER_BLOCKS;
        let horizons = self.horizons;
        let mut best = BTreeMap::<_, ListedBlock>::new();
        // Those without shapes come first, and one with shapes is better only if it has lost less.
        for layer in Layer::all::<M>().filter(|layer| layer.has_shapes || !needs_shapes) {
            let period = Span::Hour.floor(needs.period.start)..needs.period.end;
            let select = Sql::build(|sql| {
                format!(
                    "select began, losses, records, bytes from rollups where {}",
                    starting_in(sql, &layer.kind::<M>(), &period)
                )
            });
            self.backend.query(&select, &mut |mut row| {
                let (began, losses) = (row.read(), Losses(row.read()));
                let block = ListedBlock { layer, began, losses, records: row.read(), bytes: row.read() };
                let known = best.entry((layer.span, began)).or_insert(block);
                if known.losses.has_any(needs.all()) && !losses.has_any(needs.all()) {
                    *known = block;
                }
            })?;
        }
        let minutes_since = if needs_shapes { horizons.minutes_since } else { horizons.hours_since };
        Ok(Catalog { best, horizons, rows_since: M::rows_since(&horizons), minutes_since })
    }
}

impl Catalog {
    fn of_span(&self, span: Span, period: &Range<Timestamp>) -> impl Iterator<Item = &ListedBlock> {
        let start = span.floor(period.start);
        self.best.range((span, start)..(span, period.end.max(start))).map(|(_, block)| block)
    }

    /// The steps for a series over a period. With `is_aligned` they are always on round times.
    pub fn steps(&self, period: &Range<Timestamp>, request: StepRequest, is_aligned: bool) -> Steps {
        let [five_minutes, hour] = [Span::FiveMinutes, Span::Hour].map(|span| span.nanos().cast_unsigned());
        let first =
            self.of_span(Span::Hour, period).next().map_or(period.end, |block| block.began).max(period.start);
        let minutes_bytes: u64 = self.of_span(Span::FiveMinutes, period).map(|block| block.bytes).sum();
        let is_slow_by_minutes = matches!(request, StepRequest::Suggested(nanos) if nanos > five_minutes)
            && minutes_bytes > MAX_QUICK_BYTES;
        if is_slow_by_minutes || (first < self.rows_since && first < self.minutes_since) {
            return Steps::aligned(period.start, request.nanos(), hour);
        }
        let nanos = if first < self.rows_since {
            request.nanos().div_ceil(five_minutes).saturating_mul(five_minutes)
        } else {
            request.nanos()
        };
        let records: u64 = self.of_span(Span::Hour, period).map(|block| block.records).sum();
        let units: &[u64] = if is_aligned {
            &[hour, five_minutes, 60_000_000_000, 1_000_000_000]
        } else if first < self.rows_since || records > MAX_RECORDS_BETWEEN_BLOCKS {
            &[hour, five_minutes]
        } else {
            &[]
        };
        // A period that starts on a round time keeps that start, as midnight does in a zone with half an hour's offset.
        let is_round = period.start == Span::FiveMinutes.floor(period.start);
        match units.iter().find(|&&unit| nanos.is_multiple_of(unit)) {
            Some(&unit) if !is_round => Steps::aligned(period.start, nanos, unit),
            _ => Steps { origin: period.start, nanos },
        }
    }

    pub fn sources(&self, needs: &Needs) -> Sources {
        let mut sources = Sources { period: needs.period.clone(), ..Sources::default() };
        for hour in self.of_span(Span::Hour, &needs.period) {
            let has_minutes = hour.began >= self.minutes_since;
            if !has_minutes || self.answers(hour, needs) {
                self.add_block_or_rows(hour, needs, &mut sources);
                continue;
            }
            let span = Span::Hour.around(hour.began);
            for block in self.of_span(
                Span::FiveMinutes,
                &(span.start.max(needs.period.start)..span.end.min(needs.period.end)),
            ) {
                self.add_block_or_rows(block, needs, &mut sources);
            }
        }
        sources
    }

    /// The time that a block has the sums of. A block of new moments can reach to the end of its minute.
    fn extent(&self, block: &ListedBlock) -> Range<Timestamp> {
        let rolled_until = Timestamp::at_minute(Timestamp(self.horizons.rolled_until.0 - 1).minute() + 1);
        let span = block.layer.span.around(block.began);
        span.start..span.end.min(rolled_until)
    }

    /// Whether a block is all inside the period and one step, and tells apart what the question filters by.
    fn answers(&self, block: &ListedBlock, needs: &Needs) -> bool {
        let extent = self.extent(block);
        needs.period.start <= extent.start
            && extent.end <= needs.period.end
            && needs.steps.is_none_or(|steps| steps.has_in_one(&extent))
            && !needs.prefers_rows
            && !block.losses.has_any(needs.filtered)
    }

    fn add_block_or_rows(&self, block: &ListedBlock, needs: &Needs, sources: &mut Sources) {
        let extent = self.extent(block);
        let part = extent.start.max(needs.period.start)..extent.end.min(needs.period.end);
        if part.is_empty() {
            return;
        }
        if self.answers(block, needs) || part.start < self.rows_since {
            sources.blocks.push(*block);
            sources.period = sources.period.start.min(extent.start)..sources.period.end.max(extent.end);
        } else if let Some(last) = sources.rows.last_mut().filter(|last| last.end == part.start) {
            last.end = part.end;
        } else {
            sources.rows.push(part);
        }
    }
}
