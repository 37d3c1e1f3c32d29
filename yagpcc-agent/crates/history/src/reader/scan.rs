//! Goes through the entries of a measure in a period, from whichever blocks and rows have them.

use std::borrow::Cow;

use foldhash::HashSet;
use yagpcc_model::Timestamp;

use super::{
    connection::Reader,
    entries::{Readable, RowScan, Stage},
    filter::Filter,
    sources::{ListedBlock, Needs},
    steps::{StepRequest, Steps},
};
use crate::{
    error::Result,
    labels::{Dimension, Labels, is_summed_tag},
    rollup::cube::{CubeBlock, Losses, Measure},
    sql::Sql,
};

/// A warehouse is asked for this many blocks at a time.
const BLOCKS_PER_QUERY: usize = 200;

/// One sum, or one row.
pub struct Entry<'a, M: Measure> {
    /// When its row ended, or its block began.
    pub time: Timestamp,
    pub shape: u64,
    /// Only those that the question groups by are sure to be there.
    pub labels: &'a Labels<'a>,
    pub facet: M::Facet,
    pub measure: &'a M,
}

/// A filter, made ready to test entries.
pub struct Selection {
    pub filter: Filter,
    pub grouped: Losses,
    /// The shapes that its ids and its text allow, or `None` for all.
    shapes: Option<HashSet<u64>>,
}

impl Selection {
    pub fn has_shape(&self, shape: u64) -> bool {
        self.shapes.as_ref().is_none_or(|shapes| shapes.contains(&shape))
    }

    pub fn matches(&self, shape: u64, labels: &Labels) -> bool {
        self.has_shape(shape) && self.filter.matches_labels(labels)
    }
}

/// Tells which groups may be too low, because a part of them has been folded in with others.
#[derive(Default)]
pub struct Doubts {
    /// Whether a label that the question needs has been lost anywhere.
    lacks_labels: bool,
    /// For each block that has lost shapes, the ones whose sums there are whole.
    whole_shapes: Vec<HashSet<u64>>,
    /// The shapes that a question without groups of them is about.
    filtered_shapes: Option<HashSet<u64>>,
}

impl Doubts {
    /// Whether a group may be too low. `shape` is its own, if the groups are of shapes.
    pub fn covers(&self, shape: Option<u64>) -> bool {
        let is_doubtful =
            |shape: u64| shape != 0 && self.whole_shapes.iter().any(|whole| !whole.contains(&shape));
        self.lacks_labels
            || match shape {
                Some(shape) => is_doubtful(shape),
                None => self.filtered_shapes.iter().flatten().any(|&shape| is_doubtful(shape)),
            }
    }
}

/// A question about one measure, whose sources have yet to be read.
pub struct Scan {
    selection: Selection,
    needs: Needs,
}

impl Reader {
    pub(super) fn select(&mut self, filter: &Filter, by: &[Dimension]) -> Result<Selection> {
        let filter = self.resolve(filter)?;
        let mut shapes =
            Some(filter.query_ids.iter().copied().collect::<HashSet<_>>()).filter(|ids| !ids.is_empty());
        if !filter.text.is_empty() {
            let select = Sql::build(|sql| filter.select_texts(sql, "shapes"));
            let matching = self.collect(&select, |mut row| row.read_id())?.into_iter();
            shapes = Some(matching.filter(|id| shapes.as_ref().is_none_or(|ids| ids.contains(id))).collect());
        }
        let grouped = by.iter().map(|dimension| dimension.label().map_or(Losses::SHAPES, Losses::of));
        Ok(Selection { filter, grouped: grouped.fold(Losses::NONE, Losses::with), shapes })
    }

    pub(super) fn prepare<M: Readable>(&mut self, filter: &Filter, by: &[Dimension]) -> Result<Scan> {
        self.cover(&filter.period)?;
        let selection = self.select(filter, by)?;
        let by_request =
            by.iter().any(|dimension| matches!(dimension, Dimension::Tag(key) if !is_summed_tag(key)));
        let needs = Needs {
            period: filter.period.start.max(self.horizons.retained_since)..filter.period.end,
            filtered: filter.needs(),
            grouped: selection.grouped,
            prefers_rows: M::HAS_TEXTS && (filter.needs_rows() || by_request),
            steps: None,
        };
        Ok(Scan { selection, needs })
    }

    /// Prepares a question whose answer has a part for each step of time.
    pub(super) fn prepare_series<M: Readable>(
        &mut self,
        filter: &Filter,
        by: &[Dimension],
        step: StepRequest,
    ) -> Result<(Scan, Steps)> {
        let mut scan = self.prepare::<M>(filter, by)?;
        let steps = self.catalog::<M>(&scan.needs)?.steps(&filter.period, step, M::HAS_ROUND_STEPS);
        scan.needs.steps = Some(steps);
        Ok((scan, steps))
    }

    /// Gives `visit` every entry that a question is about, in no order.
    pub(super) fn scan<M: Readable>(
        &mut self,
        scan: &Scan,
        wanted: M::Wanted,
        visit: &mut dyn FnMut(Entry<M>),
    ) -> Result<Doubts> {
        let Scan { selection, needs } = scan;
        let sources = self.catalog::<M>(needs)?.sources(needs);
        if M::HAS_TEXTS {
            self.coverage.complete_since = self.if_reached(&needs.period, self.horizons.complete_since);
        }
        if needs.prefers_rows && !sources.blocks.is_empty() {
            self.coverage.detail_since = Some(M::rows_since(&self.horizons));
        }
        self.coverage.widened_to = Some(sources.period.clone()).filter(|period| *period != needs.period);
        self.coverage.is_abridged = sources.blocks.iter().any(|block| block.losses.has_any(needs.all()));

        let mut doubts = Doubts { filtered_shapes: selection.shapes.clone(), ..Doubts::default() };
        let mut blocks = sources.blocks;
        blocks.sort_by_key(|block| (block.layer.span, block.layer.has_shapes));
        for of_layer in blocks.chunk_by(|one, other| one.layer == other.layer) {
            for chunk in of_layer.chunks(BLOCKS_PER_QUERY) {
                self.read_blocks(chunk, scan, wanted, &mut doubts, visit)?;
            }
        }
        let rolled = sources.rows.into_iter().map(|period| (period, Stage::Rolled));
        for (period, stage) in rolled.chain([(sources.period, Stage::Unrolled)]) {
            let rows =
                RowScan { backend: &mut *self.backend, horizons: &self.horizons, selection, period, stage };
            M::read_rows(rows, wanted, visit)?;
        }
        Ok(doubts)
    }

    /// Reads blocks of one layer.
    fn read_blocks<M: Readable>(
        &mut self,
        blocks: &[ListedBlock],
        Scan { selection, needs }: &Scan,
        wanted: M::Wanted,
        doubts: &mut Doubts,
        visit: &mut dyn FnMut(Entry<M>),
    ) -> Result<()> {
        let select = Sql::build(|sql| {
            let kind = sql.bind(blocks[0].layer.kind::<M>());
            let starts = sql.bind_all(blocks.iter().map(|block| block.began));
            format!("select began, losses, data from rollups where kind = {kind} and began in ({starts})")
        });
        self.backend.query(&select, &mut |mut row| {
            let time = row.read();
            let lost = Losses(row.read::<u32>() & needs.all().0);
            let data: Cow<[u8]> = row.read();
            let Some(block) = CubeBlock::<M>::open(&data) else {
                doubts.lacks_labels = true;
                return;
            };
            doubts.lacks_labels |= lost.has_any(Losses(!Losses::SHAPES.0));
            if lost.has_any(Losses::SHAPES) {
                let mut whole: HashSet<_> = block.entries().map(|(shape, ..)| shape).collect();
                for shape in &block.doubtful {
                    whole.remove(shape);
                }
                doubts.whole_shapes.push(whole);
            }
            let filter = &selection.filter;
            let matching: Vec<_> = block
                .contexts
                .iter()
                .map(|(labels, facet)| M::matches(*facet, filter) && filter.matches_labels(labels))
                .collect();
            for (shape, context, bytes) in block.entries() {
                let (labels, facet) = &block.contexts[context];
                if (M::is_always_read(*facet) || (matching[context] && selection.has_shape(shape)))
                    && let Some(measure) = M::decode_wanted(bytes, wanted)
                {
                    visit(Entry { time, shape, labels, facet: *facet, measure: &measure });
                }
            }
        })
    }
}
