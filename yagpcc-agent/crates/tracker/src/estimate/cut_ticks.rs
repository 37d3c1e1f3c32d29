//! The ticks that have found only the start of a statement's text.
//!
//! Between two messages only the status entry has the text, and it keeps about a kilobyte. A quick statement spends much of
//! its CPU time there, in sending its reply and in reading the next request. That time is about the same for each call, so
//! such ticks are shared among the shapes that begin that way, by their samples.

use foldhash::HashMap;
use yagpcc_model::sql::SqlText;

use super::{bucket::round_with, shape::ShapeEvidence};

/// The ticks of further starts are left out until the next flush.
const MAX_STARTS: usize = 64;

/// One owner's ticks since the last flush, by the id of the cut text's shape.
#[derive(Debug, Default)]
pub struct CutTicks(HashMap<u64, (SqlText, u32)>);

impl CutTicks {
    pub fn add(&mut self, start: &SqlText) {
        if self.0.len() < MAX_STARTS || self.0.contains_key(&start.shape.id) {
            self.0.entry(start.shape.id).or_insert_with(|| (start.clone(), 0)).1 += 1;
        }
    }

    /// Gives the ticks to the shapes that have been seen since the last flush.
    pub fn share_among(&mut self, shapes: &mut HashMap<u64, ShapeEvidence>) {
        for (_, (start, ticks)) in self.0.drain() {
            let matching: Vec<_> =
                shapes.values_mut().filter(|shape| shape.has_news() && shape.begins_like(&start)).collect();
            let samples: f64 = matching.iter().map(|shape| shape.counts.samples()).sum();
            if samples == 0.0 {
                continue;
            }
            let mut remainder = 0.0;
            for shape in matching {
                let share = round_with(&mut remainder, f64::from(ticks) * shape.counts.samples() / samples);
                shape.add_ticks(share.try_into().unwrap_or(ticks));
            }
        }
    }
}
