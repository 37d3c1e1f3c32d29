//! Carries a running statement over from one collector to the next.

use yagpcc_common::{ProbeGeneration, ProbeSet};
use yagpcc_model::{Metric, MetricSet, Timestamp};

use super::{Backend, Open, Outcome, Stage};
use crate::{
    RawText,
    checkpoints::{Checkpoint, SavedCounters},
    output::Output,
    reading::Reading,
};

impl Backend {
    /// `None` unless a sample has shown a statement running.
    fn checkpoint(&self) -> Option<Checkpoint> {
        let open = self.open.as_ref().filter(|open| open.paused.is_none())?;
        let mut used = Reading::between(&open.begin.reading, &self.totals.latest.reading);
        for more in open.peaks.iter().chain(&open.used_earlier) {
            used.absorb(more);
        }
        let waits = open.waits.as_deref().cloned().unwrap_or_default();
        let readable = MetricSet::ALL.without(self.session.traits.missing);
        // With a stale boundary, the difference has other statements in it.
        if open.flaws.missing.contains(Metric::Cpu) {
            used = Reading::default();
        }
        Some(Checkpoint {
            query_start: open.query_start?.0,
            ccnt: open.ccnt?,
            first_count: self.session.dispatch.as_ref().and_then(|dispatch| dispatch.first_count()),
            began: open.begin.at,
            started: open.started,
            counted_from: open.begin.at,
            rows: open.rows,
            counters: SavedCounters::new(&self.totals.own_reading(), readable, &used, &waits),
        })
    }

    /// Takes in the `query_start` that a sample has shown, and keeps the statement's checkpoint fresh.
    pub(super) fn save_checkpoint(&mut self, query_start: Option<Timestamp>, out: &mut Output) {
        let holder = self.key().into();
        let Some(open) = &mut self.open else { return };
        // Each message of the extended protocol has a start of its own.
        let has_changed = std::mem::replace(&mut open.query_start, query_start) != query_start;
        if (has_changed || out.checkpoints.is_due(holder, self.totals.latest.at))
            && let Some(checkpoint) = self.checkpoint()
        {
            out.checkpoints.save(holder, &checkpoint);
        }
    }

    /// Leaves the running statement to the next collector.
    pub(super) fn hand_over(&mut self, out: &mut Output) {
        if let Some(checkpoint) = self.checkpoint() {
            out.checkpoints.hand_over(self.key().into(), checkpoint);
        } else if self.totals.running.is_none() {
            // Nobody has seen its key, and the next collector would count it a second time.
            self.open.take_if(|open| open.paused.is_none() && !matches!(open.stage, Stage::Completed(_)));
        }
    }

    /// Goes on with the statement that a new backend was found running, if it has a checkpoint.
    pub fn resume(&mut self, query_start: Timestamp, text: RawText, out: &mut Output) {
        let Some(checkpoint) = out.checkpoints.claim_statement(self.key(), query_start) else { return };
        let resumed = checkpoint.counters.resume(&self.boundary.reading);
        let mut open = Open::new(self.analyze(text, out), &self.boundary);
        open.ccnt = Some(checkpoint.ccnt);
        open.query_start = Some(query_start);
        open.begin.at = checkpoint.began;
        open.begin.reading = resumed.baseline;
        open.started = checkpoint.started;
        open.seen_executing = checkpoint.started.is_some();
        open.rows = checkpoint.rows;
        open.used_earlier = Some(Box::new(resumed.used));
        open.waits = Some(Box::new(resumed.waits));
        // Workers, files and slices may have come and gone while no agent watched.
        open.flaws.partial = MetricSet::COUNTERS;
        if let Some(dispatch) = &mut self.session.dispatch {
            dispatch.resume(checkpoint.first_count, checkpoint.ccnt);
        }
        self.open = Some(open);
    }

    /// Lets the uprobes follow the rest of a statement that has just been resumed, and says whether they
    /// can. `text` is the whole of its message.
    pub fn trace_resumed(&mut self, text: RawText, mode: ProbeGeneration, out: &mut Output) -> bool {
        // Only uprobes see an execution begin, so without that time the earlier collector had none either.
        if mode.probe_set() == ProbeSet::Lean || self.open.as_ref().is_none_or(|open| open.started.is_none())
        {
            return false;
        }
        let sql = self.analyze(text, out);
        // Nothing tells which of several statements in one string is running.
        let Some(open) = self.open.as_mut().filter(|open| !sql.several && open.sql.matches(&sql)) else {
            return false;
        };
        open.sql = sql;
        open.traced = true;
        open.stage = Stage::Executing { row_limit: 0 };
        open.begin.mode = mode;
        open.flaws.partial |= MetricSet::INHERITED;
        if let Some(dispatch) = &mut self.session.dispatch {
            dispatch.traffic.has_gap = true;
        }
        true
    }

    /// Whether the statement that has this `query_start` is the one that it is known to be running.
    pub fn is_running_since(&self, query_start: Timestamp) -> bool {
        self.open.as_ref().is_some_and(|open| open.paused.is_none() && open.query_start == Some(query_start))
    }

    /// Takes in that no probe saw a part of the running statement.
    pub fn note_gap_in_statement(&mut self, out: &mut Output) {
        self.totals.note_losses(0);
        if let Some(dispatch) = &mut self.session.dispatch {
            dispatch.traffic.has_gap = true;
        }
        if let Some(open) = &mut self.open {
            open.flaws.partial |= MetricSet::COUNTERS;
            open.nested.close_all(Outcome::Unknown, &self.totals.latest, &self.session, out);
        }
    }
}
