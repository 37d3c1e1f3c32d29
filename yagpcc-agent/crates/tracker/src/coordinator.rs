//! What the tracker keeps for a backend on a Greenplum coordinator: which of the server's command counts
//! each statement has taken, and the backend's own end of the interconnect.
//!
//! The server raises `gp_command_count` when a simple query arrives, and again for each plan that it starts.
//! Segments and the server's log know a statement by the count of its own plan, so that becomes its key.

use yagpcc_common::{Interconnect, ProbeGeneration};
use yagpcc_model::{CommandRange, Distribution, Generator, Metrics, SegmentKey, UNNUMBERED};

use crate::{
    builder::StatementBuilder,
    capabilities::GreenplumCapabilities,
    network::{NetworkCounters, Teardowns},
    sample::NetworkSample,
    snapshot::CounterSnapshot,
};

/// What needs a top-level statement's key. On Greenplum that decides which count the key gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyOccasion {
    /// It is reported as running.
    Sample,
    /// A nested statement starts, and has taken the latest count for itself.
    NestedStart,
    End,
}

/// The command counts and the interconnect of one backend on a coordinator.
#[derive(Debug)]
pub struct CoordinatorState {
    pub segment: SegmentKey,
    /// `gp_command_count` when the last statement ended, or `None` if that was not seen.
    last_count: Option<i32>,
    /// The highest count that is some statement's key.
    highest_key: i32,
    /// The first count of the open top-level statement, once it has been needed.
    first_count: Option<i32>,
    /// The count under which the open top-level statement's own plan started.
    plan_count: Option<i32>,
    /// What made that plan, if a probe saw it start.
    generator: Option<Generator>,
    pub network: NetworkCounters,
    /// The present round trip has left an interconnect open.
    has_portal: bool,
}

impl CoordinatorState {
    /// `last_count` is `None` for a backend whose login was not seen.
    pub fn new(capabilities: GreenplumCapabilities, last_count: Option<i32>) -> Self {
        Self {
            segment: capabilities.segment,
            last_count,
            highest_key: last_count.unwrap_or(0),
            first_count: None,
            plan_count: None,
            generator: None,
            network: NetworkCounters::new(capabilities),
            has_portal: false,
        }
    }

    /// The first count of the open statement, given that the server's count is `current`.
    fn first_count(&mut self, current: i32) -> i32 {
        // With no end seen before it, it is taken for a simple query that has counted twice.
        let before = self.last_count.unwrap_or(current.saturating_sub(2).max(self.highest_key));
        *self.first_count.get_or_insert(before.saturating_add(1))
    }

    /// The first count of the open statement, if it has been settled.
    pub const fn known_first_count(&self) -> Option<i32> {
        self.first_count
    }

    /// Goes on with a statement to which an earlier source gave the key `ccnt`.
    pub fn resume(&mut self, first_count: Option<i32>, ccnt: i32) {
        self.first_count = first_count;
        if ccnt < UNNUMBERED {
            self.highest_key = self.highest_key.max(ccnt);
        }
    }

    /// Makes `ccnt` a statement's key. Returns `None` if an earlier statement may have that key.
    pub fn claim(&mut self, ccnt: i32) -> Option<i32> {
        if ccnt <= self.highest_key {
            return None;
        }
        self.highest_key = ccnt;
        Some(ccnt)
    }

    /// Chooses the top-level statement's key, given that the server's count is `current`.
    ///
    /// A key never changes, so one that is given out before planning ends is one lower, and one given
    /// out in Parse or Bind is the count that the statement is about to take.
    pub fn top_level_ccnt(&mut self, current: i32, occasion: KeyOccasion) -> Option<i32> {
        let first = self.first_count(current);
        if current < first && occasion == KeyOccasion::End {
            // The server never counted it.
            return None;
        }
        let owns_current = occasion != KeyOccasion::NestedStart;
        let planned = if current > first && owns_current { first + 1 } else { first };
        if let Some(ccnt) = self.claim(self.plan_count.unwrap_or(planned)) {
            return Some(ccnt);
        }
        let next = self.highest_key.checked_add(1)?;
        if next <= current && owns_current { self.claim(next) } else { None }
    }

    pub fn on_top_level_plan(&mut self, ccnt: i32, generator: Option<Generator>) {
        self.plan_count.get_or_insert(ccnt);
        self.generator = generator;
    }

    /// Applies a probe's reading of an interconnect, and returns the traffic that is new.
    pub fn on_interconnect(&mut self, interconnect: &Interconnect, ccnt: i32) -> Metrics {
        if interconnect.layer != 0 {
            self.has_portal |= interconnect.is_closing == 0;
        }
        self.network.on_probe(interconnect, ccnt)
    }

    /// Applies a reading from outside, and returns the traffic that is new.
    pub fn on_network_sample(&mut self, sample: &NetworkSample, ccnt: i32) -> Metrics {
        self.network.on_sample(sample, ccnt)
    }

    /// Says how the top-level statement is distributed, given that the server's count is `current`.
    pub fn add_distribution(&mut self, builder: &mut StatementBuilder, current: i32) {
        let commands = CommandRange { first: self.first_count(current), last: current };
        let mut distribution = Distribution::new(self.segment, commands);
        distribution.generator = self.generator;
        *builder.distribution_mut() = Some(distribution);
    }

    /// Gives the top-level statement, which began under the probes `began_in`, the backend's own traffic.
    pub fn add_network(
        &self,
        builder: &mut StatementBuilder,
        began_in: ProbeGeneration,
        now: &CounterSnapshot,
    ) {
        // A statement with one plan has one teardown, which a uprobe of its own may have seen.
        let has_seen_only_one =
            self.network.has_seen_teardown() && self.first_count.is_some_and(|first| now.ccnt <= first + 1);
        let was_probed = (!now.is_lean() && began_in == now.generation) || has_seen_only_one;
        let teardowns = if was_probed { Teardowns::AllSeen } else { Teardowns::MayBeMissed };
        self.network.copy_sum_to(builder.metrics_mut());
        self.network.add_marks(teardowns, builder.quality_mut());
    }

    /// Notes that the top-level statement is over, with the server's count at `last_count` if that is known.
    pub fn end_statement(&mut self, last_count: Option<i32>) {
        self.last_count = last_count;
        self.first_count = None;
        self.plan_count = None;
        self.generator = None;
        self.network.restart_sum();
    }

    /// Notes the server's count at a moment when no statement is open.
    pub const fn set_last_count(&mut self, ccnt: i32) {
        self.last_count = Some(ccnt);
    }

    pub fn end_round_trip(&mut self) {
        if !self.has_portal {
            self.network.forget_layers();
        }
        self.has_portal = false;
    }

    /// The count that the open statement had reached when its session's counts started over.
    pub fn last_count_before_reset(&mut self, last_seen: i32) -> i32 {
        last_seen.max(self.first_count(last_seen).saturating_add(1))
    }

    /// Follows the server, which counts from 0 again when the session gets a new id.
    pub const fn restart_counts(&mut self) {
        self.last_count = Some(0);
        self.highest_key = 0;
        self.first_count = None;
    }
}

#[cfg(test)]
mod tests {
    use super::{
        KeyOccasion::{End, NestedStart, Sample},
        *,
    };
    use crate::tests::GREENPLUM;

    fn after(last_count: Option<i32>) -> CoordinatorState {
        CoordinatorState::new(GREENPLUM, last_count)
    }

    #[test]
    fn a_key_is_the_count_that_segments_get() {
        assert_eq!(after(Some(10)).top_level_ccnt(12, End), Some(12), "a simple query");
        assert_eq!(
            after(Some(10)).top_level_ccnt(11, End),
            Some(11),
            "an extended query, or a utility command"
        );
        assert_eq!(after(Some(10)).top_level_ccnt(99, NestedStart), Some(11), "a function");
        assert_eq!(after(None).top_level_ccnt(40, Sample), Some(40), "found running");
    }

    #[test]
    fn a_statement_that_is_never_counted_takes_no_other_ones_key() {
        let mut coordinator = after(Some(10));
        assert_eq!(coordinator.top_level_ccnt(10, End), None, "it failed in Parse");
        coordinator.end_statement(Some(10));
        assert_eq!(coordinator.top_level_ccnt(10, Sample), Some(11), "it is blocked in Parse");
        coordinator.end_statement(Some(10));
        assert_eq!(
            coordinator.top_level_ccnt(11, End),
            None,
            "the blocked one failed, and has this count's key"
        );
    }
}
