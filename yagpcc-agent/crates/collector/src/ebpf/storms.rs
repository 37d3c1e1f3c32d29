//! Keeps the probes on errors within their share of the budget at `sampled`.

use yagpcc_common::Probe;

use super::{governor::Allowance, meter::MeteredLoad};
use crate::clock::SECOND;

/// Each of the two probes may take this share of the budget, saved up for this long. Past that it is detached for
/// a while.
const SHARE: f64 = 0.4;
const BURST_NANOS: f64 = 10e9;
const SHED_FOR_NANOS: u64 = 20 * SECOND;

/// What the servers report too much of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Storm {
    #[default]
    None,
    /// Notices or lines of the log. The probe on recovery still sees the errors that are not fatal.
    Messages,
    Errors,
}

impl Storm {
    /// Whether that probe is detached meanwhile.
    pub const fn sheds(self, probe: Probe) -> bool {
        matches!(
            (self, probe),
            (Self::Messages | Self::Errors, Probe::Error) | (Self::Errors, Probe::Recovery)
        )
    }
}

/// One probe's share of the budget.
#[derive(Debug)]
struct Share {
    allowance: Allowance,
    /// The monotonic time at which the probe is attached again.
    returns_at: u64,
}

impl Share {
    /// Pays for the probe's hits, and says whether it is to be detached.
    fn is_overspent(&mut self, cost: f64, elapsed: f64, now: u64) -> bool {
        if !self.allowance.spend(cost, elapsed) && now >= self.returns_at {
            self.returns_at = now + SHED_FOR_NANOS;
        }
        now < self.returns_at
    }
}

#[derive(Debug)]
pub struct StormWatch {
    messages: Share,
    errors: Share,
}

impl StormWatch {
    /// `budget` is in CPUs.
    pub fn new(budget: f64) -> Self {
        let share = || Share { allowance: Allowance::new(SHARE * budget, BURST_NANOS), returns_at: 0 };
        Self { messages: share(), errors: share() }
    }

    /// Accounts for the load since the last step, and returns the storm that there is now.
    pub fn step(&mut self, metered: &MeteredLoad, now: u64) -> Storm {
        let elapsed = metered.load.elapsed;
        let has_messages = self.messages.is_overspent(metered.in_error_probe, elapsed, now);
        let has_errors = self.errors.is_overspent(metered.in_recovery_probe, elapsed, now);
        match (has_errors, has_messages) {
            (true, _) => Storm::Errors,
            (false, true) => Storm::Messages,
            (false, false) => Storm::None,
        }
    }
}
