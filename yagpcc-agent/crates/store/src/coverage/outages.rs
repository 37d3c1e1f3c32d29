//! Spans of time for which some host's figures are lacking, in bounded memory.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use yagpcc_model::Timestamp;

/// Past this many, the oldest two of one host become one.
const MAX_OUTAGES: usize = 2048;

/// The name of another agent's host, or `None` for this host.
pub type HostName = Option<Arc<str>>;

#[derive(Debug)]
struct Outage {
    host: HostName,
    time: Range<Timestamp>,
}

impl Outage {
    fn touches(&self, time: &Range<Timestamp>) -> bool {
        self.time.start <= time.end && time.start <= self.time.end
    }

    fn widen(&mut self, time: &Range<Timestamp>) {
        self.time = self.time.start.min(time.start)..self.time.end.max(time.end);
    }
}

#[derive(Debug, Default)]
pub struct OutageRanges {
    outages: VecDeque<Outage>,
}

impl OutageRanges {
    pub fn add(&mut self, host: &HostName, time: Range<Timestamp>) {
        let mut newest_first = self.outages.iter_mut().rev();
        if let Some(known) = newest_first.find(|known| known.host == *host && known.touches(&time)) {
            known.widen(&time);
            return;
        }
        self.outages.push_back(Outage { host: host.clone(), time });
        if self.outages.len() > MAX_OUTAGES {
            self.make_room();
        }
    }

    /// Merges the oldest two outages of one host. If no host has two, the oldest of all goes.
    fn make_room(&mut self) {
        let mut first_of_host = BTreeMap::new();
        let mut indexed = self.outages.iter().enumerate();
        let pair =
            indexed.find_map(|(index, outage)| Some((first_of_host.insert(&outage.host, index)?, index)));
        let Some((older, later)) = pair else {
            self.outages.pop_front();
            return;
        };
        let time = self.outages[older].time.clone();
        self.outages[later].widen(&time);
        self.outages.remove(older);
    }

    /// The hosts with an outage that touches that time, ends included.
    pub fn during(&self, from: Timestamp, to: Timestamp) -> impl Iterator<Item = Option<&str>> {
        let touching = self.outages.iter().filter(move |outage| outage.touches(&(from..to)));
        touching.map(|outage| outage.host.as_deref())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_outage_is_forgotten_however_many_there_are() {
        let mut ranges = OutageRanges::default();
        for index in 0..3000 {
            let host = Some(["a", "b"][usize::from(index % 2 == 0)].into());
            ranges.add(&host, Timestamp(10 * index)..Timestamp(10 * index + 1));
        }
        let is_lacking = |time| ranges.during(Timestamp(time), Timestamp(time)).next().is_some();
        assert!(ranges.outages.len() == MAX_OUTAGES && (0..3000).all(|index| is_lacking(10 * index)));
        assert!(!is_lacking(29_985));
    }
}
