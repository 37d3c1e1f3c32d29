//! Remembers which hosts have lately been unreliable, so that profiles can leave them out.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// How long a host is blacklisted for each failure on its record.
const TERM_PER_FAILURE: Duration = Duration::from_secs(12);

/// The most failures that count, which limits a term to 5 minutes.
const MAX_FAILURES: u32 = 25;

/// Probation lasts this many times as long as the blacklisting before it.
const PROBATION_FACTOR: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// The host is left out of profiles.
    Blacklisted,
    /// The host takes part again, but another failure adds to its earlier ones.
    OnProbation,
}

#[derive(Debug)]
struct FailureRecord {
    failures: u32,
    last_failure: Instant,
}

impl FailureRecord {
    /// Returns the host's standing, or `None` once its probation is over.
    fn standing(&self, now: Instant) -> Option<Standing> {
        let term = TERM_PER_FAILURE * self.failures;
        let elapsed = now.saturating_duration_since(self.last_failure);
        if elapsed < term {
            Some(Standing::Blacklisted)
        } else if elapsed < term * (1 + PROBATION_FACTOR) {
            Some(Standing::OnProbation)
        } else {
            None
        }
    }
}

/// The recent failures of each host. A record outlasts its host's membership, or a host that keeps
/// failing would start clean each time.
#[derive(Debug, Default)]
pub struct Blacklist(BTreeMap<String, FailureRecord>);

impl Blacklist {
    /// Records a failure of `host`, and forgets the hosts whose probation is over.
    pub fn add(&mut self, host: &str, now: Instant) {
        self.0.retain(|_, record| record.standing(now).is_some());
        let earlier = self.0.get(host).map_or(0, |record| record.failures);
        let failures = MAX_FAILURES.min(earlier + 1);
        self.0.insert(host.into(), FailureRecord { failures, last_failure: now });
    }

    /// Returns the hosts that are blacklisted or on probation.
    pub fn standings(&self, now: Instant) -> BTreeMap<String, Standing> {
        self.0.iter().filter_map(|(host, record)| Some((host.clone(), record.standing(now)?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{Standing::*, *};

    #[test]
    fn a_failure_on_probation_costs_more_and_one_after_it_does_not() {
        let mut list = Blacklist::default();
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let after =
            |list: &Blacklist, times: [u64; 2]| times.map(|seconds| list.standings(at(seconds)).remove("a"));
        list.add("a", at(0));
        assert_eq!(after(&list, [11, 12]), [Some(Blacklisted), Some(OnProbation)]);
        list.add("a", at(70));
        assert_eq!(after(&list, [93, 94]), [Some(Blacklisted), Some(OnProbation)]);
        assert_eq!(after(&list, [213, 214]), [Some(OnProbation), None]);
        list.add("a", at(300));
        assert_eq!(after(&list, [311, 312]), [Some(Blacklisted), Some(OnProbation)]);
    }
}
