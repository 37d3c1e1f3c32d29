//! Counters that only rise, for Prometheus, and the last hour's load.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use yagpcc_model::{Metric, Statement, StatementStatus, Timestamp};

use crate::Session;

pub const TALLIED: [Metric; 8] = [
    Metric::Cpu,
    Metric::Rchar,
    Metric::Wchar,
    Metric::ReadBytes,
    Metric::WriteBytes,
    Metric::SpillBytes,
    Metric::SentTotalBytes,
    Metric::Retransmits,
];

pub type Amounts = [u64; TALLIED.len()];

const MILLISECOND: u64 = 1_000_000;
pub const DURATION_BOUNDS: [u64; 8] = [
    MILLISECOND,
    10 * MILLISECOND,
    100 * MILLISECOND,
    1000 * MILLISECOND,
    10_000 * MILLISECOND,
    60_000 * MILLISECOND,
    600_000 * MILLISECOND,
    3_600_000 * MILLISECOND,
];

/// Further pairs of database and user share one.
const MAX_OWNERS: usize = 100;
const OTHER: &str = "(other)";

const SAMPLE_EVERY: Duration = Duration::from_secs(5);
const SAMPLES: usize = 720;

/// The sessions at one time, and all that had been used by then.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub at: Timestamp,
    pub running: u64,
    pub waiting: u64,
    pub statements: u64,
    pub used: Amounts,
}

#[derive(Debug, Default)]
pub struct Tally {
    /// Top-level statements that were done, failed and were cancelled.
    pub outcomes: [u64; 3],
    /// Those up to each bound and over the one before, and then the rest.
    pub durations: [u64; DURATION_BOUNDS.len() + 1],
    pub elapsed_nanos: u128,
    /// By database and user.
    pub owners: BTreeMap<(String, String), Amounts>,
    pub load: VecDeque<Load>,
}

pub(super) fn add(sum: &mut Amounts, more: &Amounts) {
    sum.iter_mut().zip(more).for_each(|(sum, more)| *sum = sum.saturating_add(*more));
}

impl Tally {
    #[inline]
    pub(super) fn count(&mut self, statement: &Statement) {
        let elapsed = statement.metrics[Metric::Elapsed];
        self.outcomes[usize::from(statement.status == StatementStatus::Failed)
            + 2 * usize::from(statement.status == StatementStatus::Canceled)] += 1;
        self.durations[DURATION_BOUNDS.iter().take_while(|&&bound| bound < elapsed).count()] += 1;
        self.elapsed_nanos += u128::from(elapsed);
    }

    /// Adds what the session has used since the last call.
    pub(super) fn collect(&mut self, session: &mut Session) {
        if session.total[Metric::Cpu] <= session.tallied[0] || session.is_own() {
            return;
        }
        let (now, owner) = (TALLIED.map(|metric| session.total[metric]), &session.login.owner);
        let mut key = (owner.database.clone(), owner.user.clone());
        if self.owners.len() >= MAX_OWNERS && !self.owners.contains_key(&key) {
            key = (OTHER.into(), OTHER.into());
        }
        add(
            self.owners.entry(key).or_default(),
            &std::array::from_fn(|place| now[place].saturating_sub(session.tallied[place])),
        );
        session.tallied = now;
    }

    pub(super) fn sample<'a>(&mut self, sessions: impl Iterator<Item = &'a mut Session>, now: Timestamp) {
        if self.load.back().is_some_and(|last| last.at <= now && now.since(last.at) < SAMPLE_EVERY) {
            return;
        }
        let mut load = Load { at: now, statements: self.outcomes.iter().sum(), ..Load::default() };
        for session in sessions {
            self.collect(session);
            if !session.stack.is_empty() && !session.is_own() {
                *if session.state().reason.is_empty() { &mut load.running } else { &mut load.waiting } += 1;
            }
        }
        self.owners.values().for_each(|amounts| add(&mut load.used, amounts));
        if self.load.len() == SAMPLES {
            self.load.pop_front();
        }
        self.load.push_back(load);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use yagpcc_model::{Login, Owner, SessionKey};

    use super::*;

    #[test]
    fn any_number_of_users_takes_a_bounded_number_of_labels_and_counts_once() {
        let mut tally = Tally::default();
        for id in 0..1000 {
            let owner = Arc::new(Owner { user: id.to_string(), ..Owner::default() });
            let mut session = Session::new(SessionKey { id, epoch: 1 }, Login { owner, ..Login::default() });
            session.total[Metric::Cpu] = 7;
            (0..2).for_each(|_| tally.collect(&mut session));
        }
        assert_eq!(
            (tally.owners.len(), tally.owners.values().map(|amounts| amounts[0]).sum::<u64>()),
            (MAX_OWNERS + 1, 7000)
        );
    }
}
