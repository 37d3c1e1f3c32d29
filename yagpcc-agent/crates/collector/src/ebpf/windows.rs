//! When the windows of `sampled` open and close.
//!
//! Time is cut into periods, and each has one window at a random place in it. So no rhythm of the load can keep
//! in step with the windows, and no stretch of it goes long without one.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::clock::MILLISECOND;

const MIN_LENGTH_NANOS: f64 = 8.0 * MILLISECOND as f64;
const MAX_LENGTH_NANOS: f64 = 120.0 * MILLISECOND as f64;
/// The windows' share of the time stays within these, whatever the budget.
const MIN_SHARE: f64 = 0.004;
const MAX_SHARE: f64 = 0.5;
/// Windows are made shorter than the least length before they come further apart than this.
const MAX_PERIOD_NANOS: f64 = 1000.0 * MILLISECOND as f64;
/// A window is long enough for attaching and detaching to be no more than this share of its cost.
const MAX_SWITCH_SHARE: f64 = 0.25;
/// Windows grow while they cut more than the first share of their round trips, and shrink below the second.
const MANY_CUT: f64 = 0.2;
const FEW_CUT: f64 = 0.05;
const GROWTH: f64 = 1.5;

/// What windows cost, and what they may.
#[derive(Clone, Copy, Debug)]
pub struct WindowCosts {
    /// The CPUs that the hooks and their records take while a window is open.
    pub while_open: f64,
    /// The CPU nanoseconds that opening and closing one takes.
    pub switch: f64,
    /// The CPUs that windows may take on average.
    pub allowed: f64,
}

/// What the hooks are to do now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowEdge {
    Open,
    Close,
}

/// The schedule of the windows. Its times are monotonic nanoseconds.
#[derive(Debug)]
pub struct WindowSchedule {
    length: f64,
    share: f64,
    /// The length that round trips need in order to fit in a window.
    fitting_length: f64,
    /// The end of the last period that has been given its window.
    period_end: u64,
    next: (u64, WindowEdge),
    seed: u64,
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "lengths are small and positive")]
impl WindowSchedule {
    pub fn new(now: u64, costs: WindowCosts) -> Self {
        let mut schedule = Self {
            length: MIN_LENGTH_NANOS,
            share: MIN_SHARE,
            fitting_length: MIN_LENGTH_NANOS,
            period_end: now,
            next: (now, WindowEdge::Open),
            seed: now,
        };
        schedule.fit_to(costs);
        schedule.on_closed(now);
        schedule
    }

    /// The next edge, and when it is due.
    pub const fn next(&self) -> (u64, WindowEdge) {
        self.next
    }

    /// The share of the time that the windows take.
    pub const fn share(&self) -> f64 {
        self.share
    }

    /// Gives the windows as much of the time as their cost allows.
    pub fn fit_to(&mut self, costs: WindowCosts) {
        let worth_switching =
            costs.switch * (1.0 - MAX_SWITCH_SHARE) / (MAX_SWITCH_SHARE * costs.while_open.max(1e-9));
        self.length = worth_switching.clamp(self.fitting_length, MAX_LENGTH_NANOS);
        let affordable = costs.allowed / (costs.while_open + costs.switch / self.length);
        self.share = affordable.clamp(MIN_SHARE, MAX_SHARE);
        self.length = self.length.min(self.share * MAX_PERIOD_NANOS);
    }

    /// Notes the share of the round trips that have ended in a window which they did not begin in.
    pub fn on_cut_share(&mut self, cut: f64) {
        if cut > MANY_CUT {
            self.fitting_length = (self.fitting_length * GROWTH).min(MAX_LENGTH_NANOS);
        } else if cut < FEW_CUT {
            self.fitting_length = (self.fitting_length / GROWTH).max(MIN_LENGTH_NANOS);
        }
    }

    pub const fn on_opened(&mut self, now: u64) {
        self.next = (now + self.length as u64, WindowEdge::Close);
    }

    /// Places the next window in the next period.
    pub fn on_closed(&mut self, now: u64) {
        let period = (self.length / self.share) as u64;
        // After a delay the periods that were missed are not made up for.
        let start = self.period_end.max(now.saturating_sub(period / 2));
        self.period_end = start + period;
        let offset = xxh3_64_with_seed(&start.to_ne_bytes(), self.seed) % period;
        self.next = ((start + offset).max(now), WindowEdge::Open);
    }

    /// Moves the schedule on by a time in which no probe was attached.
    pub fn postpone(&mut self, nanos: u64) {
        self.period_end += nanos;
        self.next.0 += nanos;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::SECOND;

    const COSTS: WindowCosts = WindowCosts { while_open: 0.2, switch: 200_000.0, allowed: 0.01 };

    /// The windows of that many seconds, as their starts and ends.
    fn windows(mut schedule: WindowSchedule, seconds: u64) -> Vec<(u64, u64)> {
        let mut windows = Vec::new();
        while schedule.next().0 < seconds * SECOND {
            let opened = schedule.next().0;
            schedule.on_opened(opened);
            windows.push((opened, schedule.next().0));
            schedule.on_closed(schedule.next().0);
        }
        windows
    }

    #[test]
    fn windows_cost_what_is_allowed() {
        let windows = windows(WindowSchedule::new(0, COSTS), 600);
        let cost =
            |&(opened, closed): &(u64, u64)| (closed - opened) as f64 * COSTS.while_open + COSTS.switch;
        let spent = windows.iter().map(cost).sum::<f64>() / (600 * SECOND) as f64;
        assert!((spent / COSTS.allowed - 1.0).abs() < 0.01, "{spent}");
    }

    #[test]
    fn a_load_with_their_own_period_is_seen_at_every_phase() {
        let schedule = WindowSchedule::new(0, COSTS);
        let period = schedule.length / schedule.share;
        let windows = windows(schedule, 600);
        let early = windows.iter().filter(|(opened, _)| *opened as f64 % period < period / 4.0).count();
        let share = early as f64 / windows.len() as f64;
        assert!((share - 0.25).abs() < 0.03, "{share}");
    }

    #[test]
    fn with_nothing_to_spend_there_is_still_a_window_each_second() {
        let costs = WindowCosts { while_open: 0.0, allowed: 0.0, ..COSTS };
        assert_eq!(windows(WindowSchedule::new(0, costs), 60).len(), 60);
    }

    #[test]
    fn windows_grow_until_round_trips_fit() {
        let mut schedule = WindowSchedule::new(0, COSTS);
        let mut lengths = vec![schedule.length];
        for cut in [0.5, 0.1, 0.0] {
            schedule.on_cut_share(cut);
            schedule.fit_to(COSTS);
            lengths.push(schedule.length);
        }
        assert_eq!(lengths, [8e6, 12e6, 12e6, 8e6]);
    }
}
