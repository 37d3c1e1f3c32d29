//! Nested statements that are followed from outside, by the executors that samples find running.
//!
//! This is how a function's slow steps are shown while the probes on nested statements are away, and how a
//! step that began while they were is shown once they are back.

use yagpcc_common::ProbeSet;
use yagpcc_model::sql::SqlText;

use super::{FrameEnd, InheritedWork, NestedFrame, NestedStack};
use crate::{
    builder::StatementOutcome, output::Reporter, session::ProbedSession, snapshot::CounterSnapshot,
    waits::WaitTimes,
};

/// A nested statement whose executor a sample has found.
#[derive(Debug)]
pub struct RunningStep {
    pub query_desc: u64,
    pub text_address: u64,
    pub sql: SqlText,
}

/// A step that one sample has found. It gets a frame only if the next finds it too, since it may have been
/// over a moment later.
#[derive(Debug)]
pub struct Sighting {
    step: RunningStep,
    at: CounterSnapshot,
}

impl RunningStep {
    fn is(&self, other: &Self) -> bool {
        self.query_desc == other.query_desc
            && self.text_address == other.text_address
            && self.sql.text == other.sql.text
    }

    fn runs_in(&self, frame: &NestedFrame) -> bool {
        frame.executor() == Some(self.query_desc) && frame.text_address == self.text_address
    }
}

impl NestedStack {
    /// Whether the probes under which the open statements began are still attached at `now`.
    pub fn is_probed(&self, now: &CounterSnapshot) -> bool {
        self.generation.is_none_or(|generation| generation == now.generation)
    }

    /// Catches up with a change of the probes, during which executors may have ended unseen.
    #[inline]
    pub fn on_probes(&mut self, now: &CounterSnapshot, session: &ProbedSession, out: &mut Reporter) {
        if !self.is_probed(now) {
            self.lose_probes(now, session, out);
        }
        self.generation = Some(now.generation);
    }

    /// Notes that the backend's own uprobes are being removed, which takes a while.
    pub fn lose_own_probes(&mut self, now: &CounterSnapshot, session: &ProbedSession, out: &mut Reporter) {
        self.has_lost_own_probes = true;
        self.lose_probes(now, session, out);
    }

    /// Whether a statement whose start a probe has seen at `now` may have no probe on its end.
    pub(super) fn may_end_unseen(&self, now: &CounterSnapshot) -> bool {
        self.has_lost_own_probes && now.generation.probe_set() < ProbeSet::Nested
    }

    /// Leaves to the samples the statements whose plans they have read, and gives up the others.
    fn lose_probes(&mut self, now: &CounterSnapshot, session: &ProbedSession, out: &mut Reporter) {
        self.incomplete = true;
        self.top_level_plan = None;
        let cannot_be_polled = |frame: &NestedFrame| frame.plans.is_none() || frame.is_cursor();
        self.close_where(cannot_be_polled, StatementOutcome::Lost, now, session, out);
        for frame in &mut self.frames {
            frame.last_seen.get_or_insert_with(|| Box::new(*now));
        }
    }

    /// Applies the steps that a reading which began at `read_at` has found, the outermost first. `top_level` is
    /// the `ccnt` of the top-level statement.
    pub fn on_running_steps(
        &mut self,
        steps: Vec<RunningStep>,
        read_at: u64,
        top_level: i32,
        now: &CounterSnapshot,
        session: &mut ProbedSession,
        out: &mut Reporter,
    ) {
        let is_gone =
            |frame: &NestedFrame| frame.last_seen.is_some() && !steps.iter().any(|step| step.runs_in(frame));
        while let Some(index) = self.frames.iter().rposition(is_gone) {
            self.close(index, FrameEnd::Inferred, StatementOutcome::Lost, now, session, out);
        }
        for last_seen in self.frames.iter_mut().filter_map(|frame| frame.last_seen.as_deref_mut()) {
            *last_seen = *now;
        }
        let mut earlier = std::mem::take(&mut self.sightings);
        for step in steps {
            // A probe has seen a step that has since ended, if it has seen any begin during the reading.
            let is_known = |frame: &NestedFrame| step.runs_in(frame) || frame.begin.at > read_at;
            if self.frames.iter().any(is_known) {
                continue;
            }
            match earlier.iter().position(|sighting| sighting.step.is(&step)) {
                Some(index) => self.open_found(earlier.swap_remove(index), top_level, now, session, out),
                None => self.sightings.push(Sighting { step, at: *now }),
            }
        }
    }

    /// Forgets a sighting whose executor a probe has seen end, since the next is another execution.
    pub(super) fn forget_sighting(&mut self, query_desc: u64) {
        self.sightings.retain(|sighting| sighting.step.query_desc != query_desc);
    }

    fn open_found(
        &mut self,
        sighting: Sighting,
        top_level: i32,
        now: &CounterSnapshot,
        session: &mut ProbedSession,
        out: &mut Reporter,
    ) {
        let Sighting { step, at } = sighting;
        self.incomplete = true;
        // The statements that probes have seen begin since the sighting run inside this one.
        let place = self.frames.partition_point(|frame| frame.begin.at <= at.at);
        let parent = self.frames[..place].iter().rfind(|frame| !frame.is_cursor());
        let (parent, depth) = parent.map_or((top_level, 1), |parent| (parent.ccnt, parent.depth + 1));
        let frame = NestedFrame {
            ccnt: session.next_ccnt(|coordinator| coordinator.claim(at.ccnt), out),
            parent,
            depth,
            sql: step.sql,
            begin: at,
            query_desc: Some(step.query_desc),
            inner_plan: None,
            rows: None,
            stack_pointer: u64::MAX,
            text_address: step.text_address,
            cursor: None,
            generator: None,
            network: None,
            inherited: InheritedWork::default(),
            waits: WaitTimes::default(),
            plans: None,
            last_seen: Some(Box::new(*now)),
            was_found: true,
        };
        self.frames.insert(place, frame);
    }
}
