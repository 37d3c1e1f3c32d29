//! Decides which shapes are summed by themselves when there is no room for all.
//!
//! A sum cannot be taken back once it has been published, so no shape ever loses its place. A reserve is kept instead,
//! and once the ordinary room is full, only a shape that shows itself to be costly gets a place there.

use foldhash::{HashMap, HashSet};

/// An ordinary text takes at most this part of the room that is left, so long texts cannot crowd out short ones.
const MAX_PART_OF_TEXT_ROOM: usize = 8;
/// The costs of this many shapes without a place are followed. Past that, the cheaper half is forgotten.
const MAX_CANDIDATES: usize = 8192;

/// A number of shapes, and the bytes of their texts.
#[derive(Clone, Copy, Debug, Default)]
pub struct ShapeSpace {
    pub shapes: usize,
    pub text_bytes: usize,
}

/// The room for the shapes of one period.
#[derive(Debug)]
pub struct ShapeRoom {
    ordinary: ShapeSpace,
    reserve: ShapeSpace,
    used: ShapeSpace,
    /// The cost of all the period's statements so far.
    total_cost: u64,
    /// What each shape without a place has cost.
    candidates: HashMap<u64, u64>,
    /// The shapes that were costly in the period before, and need not show that again.
    favoured: HashSet<u64>,
}

impl ShapeRoom {
    pub fn new(ordinary: ShapeSpace, reserve: ShapeSpace) -> Self {
        Self {
            ordinary,
            reserve,
            used: ShapeSpace::default(),
            total_cost: 0,
            candidates: HashMap::default(),
            favoured: HashSet::default(),
        }
    }

    /// Begins a period in which `used` is taken already.
    pub fn restart(&mut self, used: ShapeSpace, favoured: HashSet<u64>) {
        *self = Self { used, favoured, ..Self::new(self.ordinary, self.reserve) };
    }

    /// Counts what a statement has cost, whether or not its shape has a place.
    #[inline]
    pub const fn add_cost(&mut self, cost: u64) {
        self.total_cost = self.total_cost.saturating_add(cost);
    }

    pub const fn total_cost(&self) -> u64 {
        self.total_cost
    }

    /// Says whether a shape without a place gets one, now that a statement of it has cost `cost`.
    ///
    /// If the reserve has room for `n` more like it, the shape needs one `n`th of the period's cost so far. The bar so
    /// rises as the reserve fills, and there is nearly always room for a shape that matters.
    pub fn admit(&mut self, shape: u64, text_bytes: usize, cost: u64) -> bool {
        let is_admitted = self.has_ordinary_room(text_bytes) || self.earns_reserve(shape, text_bytes, cost);
        if is_admitted {
            self.used.shapes += 1;
            self.used.text_bytes += text_bytes;
        }
        is_admitted
    }

    const fn has_ordinary_room(&self, text_bytes: usize) -> bool {
        let text_room = self.ordinary.text_bytes.saturating_sub(self.used.text_bytes);
        let is_first = self.used.shapes == 0;
        is_first
            || (self.used.shapes < self.ordinary.shapes && text_bytes <= text_room / MAX_PART_OF_TEXT_ROOM)
    }

    fn earns_reserve(&mut self, shape: u64, text_bytes: usize, cost: u64) -> bool {
        let shapes_left = (self.ordinary.shapes + self.reserve.shapes).saturating_sub(self.used.shapes);
        let bytes_left =
            (self.ordinary.text_bytes + self.reserve.text_bytes).saturating_sub(self.used.text_bytes);
        let places = shapes_left.min(self.reserve.shapes).min(bytes_left / text_bytes.max(1)) as u64;
        let so_far = self.candidates.remove(&shape).unwrap_or(0).saturating_add(cost);
        if places > 0 && (self.favoured.contains(&shape) || so_far.saturating_mul(places) > self.total_cost) {
            return true;
        }
        if self.candidates.len() == MAX_CANDIDATES {
            self.forget_cheaper_half();
        }
        self.candidates.insert(shape, so_far);
        false
    }

    #[cold]
    fn forget_cheaper_half(&mut self) {
        let mut costs: Vec<_> = self.candidates.values().copied().collect();
        let median = *costs.select_nth_unstable(MAX_CANDIDATES / 2).1;
        self.candidates.retain(|_, cost| *cost > median);
    }
}
