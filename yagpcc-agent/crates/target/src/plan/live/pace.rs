//! Works out how much longer something will take, from how its position has moved.

use yagpcc_model::plan::{Figure, NodeFigures, whole};

/// Before this position a scan may be held up by a motion whose receiver is not ready, so its pace is not yet taken.
const MIN_POSITION: f64 = 0.02;
/// A pace is known once the position has moved this far, over at least this long.
const MIN_ADVANCE: f64 = 0.005;
const MIN_NANOS: u64 = 350_000_000;

/// The reading from which a pace is measured.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace(Option<(u64, f64)>);

impl Pace {
    /// Takes the position that `figures` have at the monotonic time `now`, and gives them the time that is left.
    pub fn measure(&mut self, figures: &mut NodeFigures, now: u64) {
        let Some(position) = figures.fraction() else { return };
        let (since, from) = *self.0.get_or_insert((now, position));
        if position < MIN_POSITION {
            self.0 = Some((now, position));
        }
        let (nanos, advance) = (now.saturating_sub(since), position - from);
        if nanos >= MIN_NANOS && advance >= MIN_ADVANCE && position >= MIN_POSITION {
            figures.set(Figure::Remaining, whole(nanos as f64 / advance * (1.0 - position)));
        }
    }
}
