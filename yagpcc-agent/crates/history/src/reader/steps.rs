//! The steps of time that a series or the load is divided into.

use std::ops::Range;

use yagpcc_model::Timestamp;

/// The step that a question asks for, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub enum StepRequest {
    /// The caller has chosen it. It is lengthened only where history is not that fine any more.
    Given(u64),
    /// It is a round one that suits the period, and a longer one will do if that is much quicker.
    Suggested(u64),
}

impl StepRequest {
    pub const fn nanos(self) -> u64 {
        match self {
            Self::Given(nanos) | Self::Suggested(nanos) => nanos,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Steps {
    pub origin: Timestamp,
    pub nanos: u64,
}

impl Steps {
    /// Steps from the last multiple of `unit` that is not after `since`. They are lengthened to a multiple of it too.
    pub fn aligned(since: Timestamp, nanos: u64, unit: u64) -> Self {
        let origin = since.nanos_since(Timestamp(0)) / unit * unit;
        Self { origin: Timestamp(0).plus_nanos(origin), nanos: nanos.div_ceil(unit).saturating_mul(unit) }
    }

    /// The start of the step that a time is in.
    pub fn start_of(self, time: Timestamp) -> Timestamp {
        self.origin.plus_nanos(time.nanos_since(self.origin) / self.nanos * self.nanos)
    }

    pub fn has_in_one(self, period: &Range<Timestamp>) -> bool {
        self.start_of(period.start) == self.start_of(Timestamp(period.end.0 - 1))
    }
}
