//! What the tracker keeps for a backend on a Greenplum coordinator: which of the server's counts
//! each statement has taken, and the backend's own end of the interconnect.

use yagpcc_common::{Interconnect, ProbeGeneration, ProbeSet};
use yagpcc_model::{CommandRange, Distribution, Generator, Metrics, SegmentKey, Statement, UNNUMBERED};

use crate::{GreenplumTraits, Mark, Network, traffic::Traffic};

#[derive(Debug)]
pub struct Dispatch {
    pub coordinator: SegmentKey,
    /// `gp_command_count` when the last statement ended; `None` if that was not seen.
    counted: Option<i32>,
    /// The highest count that is some statement's key.
    issued: i32,
    /// These three are the open top-level statement's.
    first: Option<i32>,
    own_plan: Option<i32>,
    generator: Option<Generator>,
    pub traffic: Traffic,
    /// The present round trip has left an interconnect open.
    has_portal: bool,
}

const fn generator(interconnect: &Interconnect) -> Generator {
    if interconnect.is_optimized != 0 { Generator::Optimizer } else { Generator::Planner }
}

impl Dispatch {
    /// `counted` is `None` for a backend that was found running.
    pub fn new(traits: GreenplumTraits, counted: Option<i32>) -> Self {
        Self {
            coordinator: traits.segment,
            counted,
            issued: counted.unwrap_or(0),
            first: None,
            own_plan: None,
            generator: None,
            traffic: Traffic::new(traits),
            has_portal: false,
        }
    }

    fn first(&mut self, now: i32) -> i32 {
        // With no end seen before it, it is taken for a simple query that has counted twice.
        let before = self.counted.unwrap_or(now.saturating_sub(2).max(self.issued));
        *self.first.get_or_insert(before.saturating_add(1))
    }

    /// The first count of the open statement, once it has been needed.
    pub const fn first_count(&self) -> Option<i32> {
        self.first
    }

    /// Goes on with a statement to which an earlier collector gave the key `ccnt`.
    pub fn resume(&mut self, first_count: Option<i32>, ccnt: i32) {
        self.first = first_count;
        if ccnt < UNNUMBERED {
            self.issued = self.issued.max(ccnt);
        }
    }

    /// `None` if an earlier statement has that key.
    pub fn issue(&mut self, ccnt: i32) -> Option<i32> {
        let is_free = ccnt > self.issued;
        self.issued = self.issued.max(ccnt);
        is_free.then_some(ccnt)
    }

    /// The top-level statement's key: the count under which its segments and the server's log know it.
    ///
    /// A key never changes, so one that is given out before planning ends is one lower, and one given
    /// out in Parse or Bind is the count that the statement is about to take.
    pub fn number(&mut self, now: i32, has_nested: bool, is_over: bool) -> Option<i32> {
        let first = self.first(now);
        if now < first && is_over {
            return None;
        }
        let planned = if now > first && !has_nested { first + 1 } else { first };
        self.issue(self.own_plan.unwrap_or(planned)).or_else(|| {
            let next = self.issued.checked_add(1).filter(|&next| next <= now && !has_nested)?;
            self.issue(next)
        })
    }

    pub fn note_own_plan(&mut self, ccnt: i32, generator: Option<Generator>) {
        self.own_plan.get_or_insert(ccnt);
        self.generator = generator;
    }

    /// These two return what is new.
    pub fn record(&mut self, interconnect: &Interconnect, ccnt: i32) -> Metrics {
        if interconnect.layer != 0 {
            self.generator.get_or_insert(generator(interconnect));
            self.has_portal |= interconnect.is_closing == 0;
        }
        self.traffic.record(interconnect, ccnt)
    }

    pub fn sample(&mut self, network: &Network, ccnt: i32) -> Metrics {
        self.generator = self.generator.or_else(|| network.open.as_ref()?.last().map(generator));
        self.traffic.sample(network, ccnt)
    }

    /// Completes the top-level statement as it stands at `now`.
    pub fn describe(
        &mut self,
        statement: &mut Statement,
        began_in: ProbeGeneration,
        now: &Mark,
        is_suspended: bool,
    ) {
        let mut distribution =
            Distribution::new(self.coordinator, CommandRange { first: self.first(now.ccnt), last: now.ccnt });
        distribution.generator = self.generator;
        distribution.lingers = is_suspended || statement.sql.declares_cursor();
        statement.distribution = Some(distribution);
        let is_whole = now.mode.probe_set() != ProbeSet::Lean && began_in == now.mode;
        self.traffic.report(is_whole, &mut statement.metrics, &mut statement.quality);
    }

    /// Takes in that the top-level statement is over, with the count at `counted` if that is known.
    pub fn conclude(&mut self, counted: Option<i32>) {
        (self.counted, self.first, self.own_plan, self.generator) = (counted, None, None, None);
        self.traffic.restart();
    }

    /// `is_between_statements` is false if the client may go on with the last one.
    pub fn idle(&mut self, ccnt: i32, is_between_statements: bool) {
        if is_between_statements {
            self.counted = Some(ccnt);
        }
        if !std::mem::take(&mut self.has_portal) {
            self.traffic.forget_layers();
        }
    }

    /// The count that the open statement had reached when its session's counts started over.
    pub fn last_before_reset(&mut self, seen: i32) -> i32 {
        seen.max(self.first(seen).saturating_add(1))
    }

    pub fn start_over(&mut self) {
        (self.counted, self.issued, self.first) = (Some(0), 0, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(counted: Option<i32>) -> Dispatch {
        let traits = GreenplumTraits {
            segment: SegmentKey::COORDINATOR,
            has_wide_motion: false,
            counts_packets: false,
        };
        Dispatch::new(traits, counted)
    }

    #[test]
    fn a_key_is_the_count_that_segments_get() {
        let (simple, extended_or_utility, function, found_running) = (12, 11, 99, 40);
        assert_eq!(after(Some(10)).number(simple, false, true), Some(12));
        assert_eq!(after(Some(10)).number(extended_or_utility, false, true), Some(11));
        assert_eq!(after(Some(10)).number(function, true, false), Some(11));
        assert_eq!(after(None).number(found_running, false, false), Some(40));
    }

    #[test]
    fn a_statement_that_is_never_counted_takes_no_other_ones_key() {
        let mut dispatch = after(Some(10));
        assert_eq!(dispatch.number(10, false, true), None, "it failed in Parse");
        dispatch.conclude(Some(10));
        assert_eq!(dispatch.number(10, false, false), Some(11), "it is blocked in Parse");
        dispatch.conclude(Some(10));
        assert_eq!(
            dispatch.number(11, false, true),
            None,
            "the blocked one failed, and has this count's key"
        );
    }
}
