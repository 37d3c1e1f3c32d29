//! Where a statement's executions stand among all those of a request.

/// The places of a statement's first and last execution. An execution's place is the number of executions, of any
/// statement, that come before it in the request.
#[derive(Clone, Copy, Debug)]
pub struct Places {
    pub first: u64,
    pub last: u64,
    /// How many executions the statement has.
    pub count: u64,
}

impl Places {
    pub const fn only(place: u64) -> Self {
        Self { first: place, last: place, count: 1 }
    }

    pub fn add(&mut self, other: Self) {
        self.first = self.first.min(other.first);
        self.last = self.last.max(other.last);
        self.count += other.count;
    }

    /// Makes room for one more execution at the request's start.
    pub const fn shift(&mut self) {
        self.first += 1;
        self.last += 1;
    }

    /// Leaves out the request's first `cut` executions, and returns whether the statement has any left. If it had some
    /// on both sides, `first` and `count` are only bounds afterwards.
    pub fn cut(&mut self, cut: u64) -> bool {
        let Some(last) = self.last.checked_sub(cut) else { return false };
        *self = Self {
            first: self.first.checked_sub(cut).unwrap_or(last),
            last,
            count: self.count.min(last + 1),
        };
        true
    }
}
