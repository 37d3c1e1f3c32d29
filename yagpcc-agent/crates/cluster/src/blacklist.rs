//! Hosts that have lately been unreliable. It outlasts their membership, or one that keeps failing
//! would start clean each time.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// Times the number of offences.
const BLACKLISTED_FOR: Duration = Duration::from_secs(12);
const MAX_OFFENCES: u32 = 25;
/// Probation lasts this many times as long. An offence within it counts on from the ones before.
const PROBATION_FACTOR: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Blacklisted,
    OnProbation,
}

#[derive(Debug, Default)]
pub struct Blacklist(BTreeMap<String, (u32, Instant)>);

fn standing(&(offences, last): &(u32, Instant), now: Instant) -> Option<Standing> {
    let (term, served) = (BLACKLISTED_FOR * offences, now.saturating_duration_since(last));
    match served {
        _ if served < term => Some(Standing::Blacklisted),
        _ if served < term * (1 + PROBATION_FACTOR) => Some(Standing::OnProbation),
        _ => None,
    }
}

impl Blacklist {
    pub fn add(&mut self, host: &str, now: Instant) {
        self.0.retain(|_, record| standing(record, now).is_some());
        let (offences, last) = self.0.entry(host.into()).or_insert((0, now));
        (*offences, *last) = (MAX_OFFENCES.min(*offences + 1), now);
    }

    pub fn standings(&self, now: Instant) -> BTreeMap<String, Standing> {
        self.0.iter().filter_map(|(host, record)| Some((host.clone(), standing(record, now)?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{Standing::*, *};

    #[test]
    fn an_offence_on_probation_costs_more_and_one_after_it_does_not() {
        let (mut list, start) = (Blacklist::default(), Instant::now());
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
