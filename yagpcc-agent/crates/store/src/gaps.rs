//! Spans of time for which some host's figures are lacking, in bounded memory.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

use yagpcc_model::Timestamp;

use crate::coverage::Host;

/// Past this many, the oldest two of any host become one.
const MAX_GAPS: usize = 2048;

#[derive(Debug, Default)]
pub struct Gaps(VecDeque<(Host, Range<Timestamp>)>);

impl Gaps {
    pub fn add(&mut self, host: &Host, gap: Range<Timestamp>) {
        let touches = |(of, known): &&mut (Host, Range<Timestamp>)| {
            of == host && known.start <= gap.end && gap.start <= known.end
        };
        if let Some((_, known)) = self.0.iter_mut().rev().find(touches) {
            *known = known.start.min(gap.start)..known.end.max(gap.end);
            return;
        }
        self.0.push_back((host.clone(), gap));
        if self.0.len() > MAX_GAPS {
            let mut firsts = BTreeMap::new();
            let pair = self
                .0
                .iter()
                .enumerate()
                .find_map(|(place, (host, _))| Some((firsts.insert(host, place)?, place)));
            if let Some((_, older)) = self.0.remove(pair.map_or(0, |pair| pair.0))
                && let Some((_, later)) = pair
            {
                let known = &mut self.0[later - 1].1;
                *known = known.start.min(older.start)..known.end.max(older.end);
            }
        }
    }

    /// The hosts with a gap that touches that time, ends included.
    pub fn during(&self, from: Timestamp, to: Timestamp) -> impl Iterator<Item = Option<&str>> {
        self.0
            .iter()
            .filter(move |(_, gap)| gap.start <= to && from <= gap.end)
            .map(|(host, _)| host.as_deref())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_gap_is_forgotten_however_many_there_are() {
        let mut gaps = Gaps::default();
        for place in 0..3000 {
            let host = Some(["a", "b"][usize::from(place % 2 == 0)].into());
            gaps.add(&host, Timestamp(10 * place)..Timestamp(10 * place + 1));
        }
        let is_lacking = |time| gaps.during(Timestamp(time), Timestamp(time)).next().is_some();
        assert!(gaps.0.len() == MAX_GAPS && (0..3000).all(|place| is_lacking(10 * place)));
        assert!(!is_lacking(29_985));
    }
}
