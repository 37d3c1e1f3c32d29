//! How unevenly a shape's samples fall among the windows.
//!
//! A thousand samples from one burst say as little about the bursts that no window met as one sample does. So a
//! shape's samples count for fewer, by the ratio of the variance of its count in a window to the mean of that.

/// The past keeps this share of its weight at each flush.
const KEPT: f64 = 0.95;

/// Sums over the windows, of all of an owner's samples in each.
#[derive(Clone, Copy, Debug, Default)]
pub struct OwnerCounts {
    windows: f64,
    sum: f64,
    squares: f64,
}

impl OwnerCounts {
    /// Adds windows, whether or not the owner had samples in them.
    pub fn add_windows(&mut self, windows: u64) {
        self.windows += windows as f64;
    }

    pub fn add(&mut self, count: f64) {
        self.sum += count;
        self.squares += count * count;
    }

    pub fn age(&mut self) {
        *self = Self { windows: self.windows * KEPT, sum: self.sum * KEPT, squares: self.squares * KEPT };
    }
}

/// The same sums of one shape's samples, and of their products with the owner's.
#[derive(Clone, Copy, Debug, Default)]
pub struct ShapeCounts {
    sum: f64,
    squares: f64,
    products: f64,
}

impl ShapeCounts {
    pub fn add(&mut self, count: f64, of_owner: f64) {
        self.sum += count;
        self.squares += count * count;
        self.products += count * of_owner;
    }

    pub fn age(&mut self) {
        *self = Self { sum: self.sum * KEPT, squares: self.squares * KEPT, products: self.products * KEPT };
    }

    /// How many samples there have been lately.
    pub const fn samples(self) -> f64 {
        self.sum
    }

    /// How many of its samples are worth one that is drawn by itself.
    pub fn clumping(self, owner: OwnerCounts, mix: Mix) -> f64 {
        if self.sum == 0.0 {
            return 1.0;
        }
        let share = self.sum / owner.sum;
        let variation = match mix {
            Mix::Steady => self.squares - 2.0 * share * self.products + share * share * owner.squares,
            Mix::Changing => self.squares - self.sum * self.sum / owner.windows.max(1.0),
        };
        (variation / self.sum).max(1.0)
    }
}

/// Whether an owner's shapes come and go together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mix {
    /// They do. Then clumps do no harm, since the estimates are scaled to the owner's whole load.
    Steady,
    Changing,
}

impl Mix {
    /// The mix is steady unless some shape varies much more against the whole load than it does by itself.
    pub fn of(mut shapes: impl Iterator<Item = ShapeCounts>, owner: OwnerCounts) -> Self {
        const MIN_SHARE: f64 = 0.02;
        let goes_its_own_way = |shape: ShapeCounts| {
            shape.sum >= MIN_SHARE * owner.sum
                && shape.clumping(owner, Self::Steady) > 2.0 * shape.clumping(owner, Self::Changing)
        };
        if shapes.any(goes_its_own_way) { Self::Changing } else { Self::Steady }
    }
}
