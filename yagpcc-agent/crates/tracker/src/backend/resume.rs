//! Carries a running statement over from one source to the next.

use yagpcc_common::{ProbeGeneration, ProbeSet};
use yagpcc_model::{Metric, MetricSet, Timestamp};

use super::{phase::Phase, tracker::BackendTracker};
use crate::{
    checkpoint::{Checkpoint, SavedCounters, SavedLabels},
    counters::ProcessCounters,
    event::EncodedText,
    open_statement::{ExecutionStage, OpenStatement},
    output::Reporter,
};

impl BackendTracker {
    /// The running statement's checkpoint. `None` unless a sample has shown it running.
    fn checkpoint(&self) -> Option<Checkpoint> {
        let open = self.phase.running()?;
        let mut used = ProcessCounters::default();
        // After a loss, the difference has other statements in it.
        if !open.marks.missing.contains(Metric::Cpu) {
            used = ProcessCounters::between(&open.begin.counters, &self.totals.latest.counters);
            for more in open.peaks.iter().chain(&open.used_earlier) {
                used.merge(more);
            }
        }
        let waits = open.waits.as_deref().cloned().unwrap_or_default();
        let readable = MetricSet::ALL.without(self.session.capabilities.missing);
        Some(Checkpoint {
            query_start: open.query_start?.0,
            ccnt: open.ccnt?,
            first_count: self
                .session
                .coordinator
                .as_ref()
                .and_then(|coordinator| coordinator.known_first_count()),
            began: open.begin.at,
            started: open.started,
            counted_from: open.begin.at,
            rows: open.rows,
            counters: SavedCounters::new(&self.totals.own_counters(), readable, &used, &waits),
            labels: Some(SavedLabels::of(&self.session.owner)),
        })
    }

    /// Notes the `query_start` that a sample has shown, and keeps the statement's checkpoint fresh.
    pub(super) fn save_checkpoint(&mut self, query_start: Option<Timestamp>, out: &mut Reporter) {
        let owner = self.key().into();
        let Some(open) = self.phase.open_mut() else { return };
        // Each message of the extended protocol has a start of its own.
        let has_changed = open.query_start != query_start;
        open.query_start = query_start;
        if (has_changed || out.checkpoints.is_due(owner, self.totals.latest.at))
            && let Some(checkpoint) = self.checkpoint()
        {
            out.checkpoints.save(owner, &checkpoint);
        }
    }

    /// Leaves the running statement to the next source.
    pub(super) fn hand_over(&mut self, out: &mut Reporter) {
        if let Some(checkpoint) = self.checkpoint() {
            out.checkpoints.hand_over(self.key().into(), checkpoint);
            return;
        }
        let will_be_found_again =
            self.phase.running().is_some_and(|open| !matches!(open.stage, ExecutionStage::Completed(_)));
        if will_be_found_again && self.totals.running.is_none() {
            // Nobody has seen its key, and the next source would count it a second time.
            self.phase = Phase::Idle;
        }
    }

    /// Goes on with the statement that a new backend was found running, if it has a checkpoint. Row 19 of the
    /// transition table.
    pub fn resume(&mut self, query_start: Timestamp, text: EncodedText, out: &mut Reporter) {
        let Some(checkpoint) = out.checkpoints.claim_statement(self.key(), query_start) else { return };
        let resumed = checkpoint.counters.resume(&self.last_idle.counters);
        let mut open = OpenStatement::untraced(self.analyze(text, out), &self.last_idle);
        open.ccnt = Some(checkpoint.ccnt);
        open.query_start = Some(query_start);
        open.begin.at = checkpoint.began;
        open.begin.counters = resumed.baseline;
        open.started = checkpoint.started;
        open.seen_executing = checkpoint.started.is_some();
        open.rows = checkpoint.rows;
        open.used_earlier = Some(Box::new(resumed.used));
        open.waits = Some(Box::new(resumed.waits));
        // Workers, files and slices may have come and gone while no agent watched.
        open.marks.partial = MetricSet::COUNTERS;
        if let Some(coordinator) = &mut self.session.coordinator {
            coordinator.resume(checkpoint.first_count, checkpoint.ccnt);
        }
        if let Some(labels) = &checkpoint.labels {
            self.session.owner = labels.restore(&self.session.owner);
        }
        self.phase = Phase::Running(open);
    }

    /// Lets the uprobes follow the rest of a statement that has just been resumed, and says whether they
    /// can. `text` is the whole of its message.
    pub fn trace_resumed(
        &mut self,
        text: EncodedText,
        generation: ProbeGeneration,
        out: &mut Reporter,
    ) -> bool {
        // Only uprobes see an execution begin, so without that time the earlier source had none either.
        let was_traced = self.phase.open().is_some_and(|open| open.started.is_some());
        if generation.probe_set() <= ProbeSet::Lean || !was_traced {
            return false;
        }
        let sql = self.analyze(text, out);
        let Some(open) = self.phase.open_mut() else { return false };
        // Nothing tells which of several statements in one string is running.
        if sql.several || !open.sql.matches(&sql) {
            return false;
        }
        open.sql = sql;
        open.traced = true;
        open.stage = ExecutionStage::Executing { row_limit: 0 };
        open.begin.generation = generation;
        open.marks.partial |= MetricSet::INHERITED;
        self.session.mark_network_gap();
        true
    }

    /// Whether the statement that the backend is known to be running has this `query_start`.
    pub fn is_running_statement(&self, query_start: Timestamp) -> bool {
        self.phase.running().is_some_and(|open| open.query_start == Some(query_start))
    }
}
