//! Fits the counts of an owner's shapes to the rise of its sessions' change counts.
//!
//! The server counts each change to a backend's status entry, and a statement makes about a dozen. Samples tell
//! how many each shape makes, so the counts' exact rise says how many statements there have been.

use super::{
    Sampling,
    clumping::{Mix, OwnerCounts},
    profile::Mean,
    shape::{FirstCount, ShapeEvidence},
};

/// The rise of the change count for a plain statement, until a sample has told.
pub const USUAL_CHANGES: f64 = 12.0;
/// The least share of the statements that windows are taken to have seen.
pub const MIN_SHARE: f64 = 1e-4;
/// The square of the relative error that the counts of an owner's shapes have in common.
const COMMON_VARIANCE: f64 = 0.04 * 0.04;
/// The fit raises a count by no more than this factor, and this many of its standard errors. The rest is likelier
/// to belong to a shape that has not been seen.
const MAX_RAISE: f64 = 1.5;
const MAX_STANDARD_ERRORS: f64 = 3.0;
/// Hooks slow a load that waits for its replies by no more than this share.
const MAX_SLOWDOWN: f64 = 0.25;
/// The slowdown is learnt only after this many fits. Their error comes from the hooks' cost, which is learnt first.
const FITS_TO_SETTLE: u64 = 3;

/// Counts the brief executions of an owner's shapes.
#[derive(Debug, Default)]
pub struct CallCounter {
    /// The fraction by which the owner's rate of statements drops while a window is open, as learnt so far.
    slowdown: f64,
    fits: u64,
}

/// The rise of the change count that goes with each count.
struct ChangeModel {
    usual: f64,
}

impl ChangeModel {
    fn new(counts: &[FirstCount]) -> Self {
        let mut usual = Mean::default();
        for each in counts.iter().filter_map(|count| count.changes_each) {
            usual.add(each, 1.0);
        }
        Self { usual: usual.get().unwrap_or(USUAL_CHANGES) }
    }

    fn each(&self, count: &FirstCount) -> f64 {
        count.changes_each.unwrap_or(self.usual)
    }

    fn of_estimated(&self, count: &FirstCount) -> f64 {
        count.executions * self.each(count)
    }

    fn total(&self, counts: &[FirstCount]) -> f64 {
        let of =
            |count: &FirstCount| (count.executions + count.counted) * self.each(count) + count.in_batches;
        counts.iter().map(of).sum()
    }
}

impl CallCounter {
    /// `of_time` is the windows' share of the time, and `changes` the rise of the change counts if it is known.
    /// That is lessened by what the counts explain.
    pub fn count(
        &mut self,
        shapes: &[&mut ShapeEvidence],
        owner: OwnerCounts,
        of_time: f64,
        changes: Option<&mut f64>,
        sampling: Sampling,
    ) -> Vec<FirstCount> {
        let mix = Mix::of(shapes.iter().map(|shape| shape.counts), owner);
        let count_at = |share: f64, mix: Mix| -> Vec<_> {
            shapes
                .iter()
                .map(|shape| shape.first_count(share, shape.counts.clumping(owner, mix), sampling))
                .collect()
        };
        let share = (of_time * (1.0 - self.slowdown)).clamp(MIN_SHARE, 1.0);
        let mut counts = count_at(share, mix);
        let Some(unexplained) = changes else { return counts };
        let model = ChangeModel::new(&counts);
        let limit = |count: &FirstCount| {
            count.executions
                * count.outlier_factor
                * (MAX_RAISE + MAX_STANDARD_ERRORS * count.variance.sqrt())
        };
        // Windows may have missed most of a load that comes and goes, however steady its mix is.
        let by_themselves = count_at(share, Mix::Changing);
        let unfitted: Vec<_> = counts.iter().map(|count| count.executions).collect();
        let limits: Vec<_> =
            counts.iter().zip(&by_themselves).map(|(count, alone)| limit(count).max(limit(alone))).collect();
        // What a shape with many ticks and no sample has changed is not known, and must go to no other.
        let is_any_unknown = shapes.iter().any(|shape| shape.awaits_sample());
        let changes = if is_any_unknown { unexplained.min(model.total(&counts)) } else { *unexplained };
        if mix == Mix::Steady {
            // Windows have met the same share of each shape, and that is the one at which the counts fit.
            let (mut low, mut high) = (MIN_SHARE, 1.0_f64);
            for _ in 0..12 {
                let share = (low * high).sqrt();
                counts = count_at(share, mix);
                if model.total(&counts) > changes { low = share } else { high = share }
            }
        }
        let common_error = correct(&mut counts, changes, &model);
        self.fits += 1;
        if self.fits > FITS_TO_SETTLE {
            self.slowdown = (self.slowdown + common_error).clamp(0.0, MAX_SLOWDOWN);
        }
        for ((count, limit), unfitted) in counts.iter_mut().zip(limits).zip(unfitted) {
            // A fit past the limit shows a shape that has not been seen. It then says little about this one, whose
            // count is raised only as far as it is in doubt.
            if count.executions > limit {
                count.executions = unfitted + count.doubt * (limit - unfitted);
            }
            count.executions = count.executions.max(count.least);
        }
        *unexplained = if is_any_unknown { 0.0 } else { (*unexplained - model.total(&counts)).max(0.0) };
        counts
    }
}

/// Makes the counts fit. Each takes a part of the correction by how likely it is to be the cause: through the error
/// that they have in common, or through its own. Returns the share by which the common error has raised them.
fn correct(counts: &mut [FirstCount], changes: f64, model: &ChangeModel) -> f64 {
    let lacking = changes - model.total(counts);
    let common =
        COMMON_VARIANCE * counts.iter().map(|count| count.doubt * model.of_estimated(count)).sum::<f64>();
    let part = |count: &FirstCount| count.doubt * common + count.variance * model.of_estimated(count);
    let whole: f64 = counts.iter().map(|count| part(count) * model.of_estimated(count)).sum();
    if whole <= 0.0 {
        return 0.0;
    }
    for count in counts {
        count.executions *= (1.0 + part(count) * lacking / whole).max(0.0);
    }
    common * lacking / whole
}
