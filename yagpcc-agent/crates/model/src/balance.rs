//! Decides when CPU that no statement accounts for has stopped being noise.

use std::time::Duration;

use crate::Timestamp;

/// How long a disagreement must stand before it is reported.
pub const AUDIT_PATIENCE: Duration = Duration::from_secs(10);

const MILLISECOND: u64 = 1_000_000;
/// Less unattributed CPU than this in one round starts no suspicion.
const MIN_NANOS_IN_A_ROUND: u64 = 10 * MILLISECOND;
/// A disagreement with less unattributed CPU than this in all is not reported.
const MIN_NANOS_IN_ALL: u64 = 250 * MILLISECOND;
/// A disagreement ends when this much CPU has been accounted for since the last loss, and [`CLEARS_AFTER`] has passed.
const CLEARING_NANOS: u64 = 100 * MILLISECOND;
/// How old the last loss must be for a disagreement to end.
const CLEARS_AFTER: Duration = Duration::from_secs(3);
/// On an idle server nothing can prove that all is well again, so a disagreement also ends after this long.
const EXPIRES_AFTER: Duration = Duration::from_mins(1);

/// CPU nanoseconds that were used, and the part of them that is in no statement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuSpent {
    pub used: u64,
    pub unattributed: u64,
}

impl CpuSpent {
    pub const fn add(&mut self, more: Self) {
        self.used = self.used.saturating_add(more.used);
        self.unattributed = self.unattributed.saturating_add(more.unattributed);
    }

    /// Whether over a quarter is unattributed. Some always is, since a process works between statements too.
    const fn disagrees(self) -> bool {
        self.unattributed > self.used / 4
    }
}

/// CPU that has gone unattributed since some time.
#[derive(Clone, Copy, Debug)]
pub struct Disagreement {
    pub since: Timestamp,
    pub spent: CpuSpent,
    last_loss: Timestamp,
    attributed_since_last_loss: u64,
}

#[derive(Clone, Copy, Debug, Default)]
enum BalanceState {
    #[default]
    Agreeing,
    Suspected(Disagreement),
    Confirmed(Disagreement),
}

/// Compares, round by round, the CPU that a server has used with the CPU in its statements.
#[derive(Clone, Debug, Default)]
pub struct CpuBalance {
    pub total: CpuSpent,
    state: BalanceState,
}

impl CpuBalance {
    /// Records one round of the audit, which covers the time from `from` to `now`.
    pub fn record(&mut self, round: CpuSpent, from: Timestamp, now: Timestamp) {
        self.total.add(round);
        let has_loss = round.disagrees() && round.unattributed >= MIN_NANOS_IN_A_ROUND;
        if let BalanceState::Suspected(disagreement) | BalanceState::Confirmed(disagreement) = &mut self.state
        {
            disagreement.spent.add(round);
            if has_loss {
                disagreement.last_loss = now;
                disagreement.attributed_since_last_loss = 0;
            } else {
                disagreement.attributed_since_last_loss += round.used.saturating_sub(round.unattributed);
            }
        }
        self.state = match self.state {
            BalanceState::Agreeing if has_loss => BalanceState::Suspected(Disagreement {
                since: from,
                spent: round,
                last_loss: now,
                attributed_since_last_loss: 0,
            }),
            BalanceState::Suspected(disagreement) if !disagreement.spent.disagrees() => {
                BalanceState::Agreeing
            }
            BalanceState::Suspected(disagreement) if now.since(disagreement.since) < AUDIT_PATIENCE => {
                self.state
            }
            BalanceState::Suspected(disagreement) if disagreement.spent.unattributed >= MIN_NANOS_IN_ALL => {
                BalanceState::Confirmed(disagreement)
            }
            BalanceState::Confirmed(disagreement) if !disagreement.is_over(now) => self.state,
            _ => BalanceState::Agreeing,
        };
    }

    pub const fn agrees(&self) -> bool {
        matches!(self.state, BalanceState::Agreeing)
    }

    /// The disagreement, once it has stood for long enough to be reported.
    pub const fn confirmed(&self) -> Option<&Disagreement> {
        match &self.state {
            BalanceState::Confirmed(disagreement) => Some(disagreement),
            BalanceState::Agreeing | BalanceState::Suspected(_) => None,
        }
    }
}

impl Disagreement {
    fn is_over(&self, now: Timestamp) -> bool {
        let calm_for = now.since(self.last_loss);
        calm_for >= EXPIRES_AFTER
            || (calm_for >= CLEARS_AFTER && self.attributed_since_last_loss >= CLEARING_NANOS)
    }

    /// Says how much is unattributed, as in "0.6 s of 0.7 s of CPU".
    pub fn describe(&self) -> String {
        let seconds = |nanos| Duration::from_nanos(nanos).as_secs_f64();
        format!("{:.1} s of {:.1} s of CPU", seconds(self.spent.unattributed), seconds(self.spent.used))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays rounds of a second, each as milliseconds used and unattributed, and says in which it was confirmed.
    fn confirmed_in(rounds: impl IntoIterator<Item = (u64, u64)>) -> Vec<i64> {
        let mut balance = CpuBalance::default();
        let mut seconds = Vec::new();
        for (second, (used, unattributed)) in (1..).zip(rounds) {
            let round = CpuSpent { used: used * MILLISECOND, unattributed: unattributed * MILLISECOND };
            balance.record(round, Timestamp((second - 1) * 1_000_000_000), Timestamp(second * 1_000_000_000));
            seconds.extend(balance.confirmed().map(|_| second));
        }
        seconds
    }

    #[test]
    fn a_steady_loss_is_reported_after_ten_seconds_and_until_work_is_seen_again() {
        let rounds = [[(500, 490); 12].as_slice(), &[(500, 0); 10]].concat();
        assert_eq!(confirmed_in(rounds), [10, 11, 12, 13, 14]);
    }

    #[test]
    fn one_lost_scan_on_an_idle_server_is_reported_for_a_minute() {
        let seconds = confirmed_in([[(557, 550)].as_slice(), &[(1, 0); 100]].concat());
        assert_eq!((seconds.first(), seconds.last()), (Some(&10), Some(&60)));
    }

    #[test]
    fn noise_and_a_passing_loss_are_not_reported() {
        assert_eq!(confirmed_in([(1000, 200); 30]), [0; 0]);
        assert_eq!(confirmed_in([(15, 15); 30]), [0; 0]);
        assert_eq!(confirmed_in([[(1000, 1000)].as_slice(), &[(1000, 0); 30]].concat()), [0; 0]);
    }
}
