//! What a backend learns between its events, from samples and from the passing of time.

use yagpcc_model::{Metric, MetricSet, StatementStatus, sql::Encoding};

use super::{Backend, Occasion, Outcome, Stage, publish};
use crate::{Mark, RawText, Running, Sample, output::Output};

/// A statement that is prepared or fetched from in one round trip and goes on in the next is one
/// statement, if the client goes on within this time.
const LONGEST_PAUSE_NANOS: u64 = 1_000_000_000;

impl Backend {
    /// When the statement that is running, or would be, began.
    pub fn began(&self, received: Option<u64>) -> u64 {
        let open = self.open.as_ref().filter(|open| open.paused.is_none());
        let begin = self.continuation.as_deref().or(open.map(|open| &open.begin));
        begin.map_or(received.unwrap_or(self.boundary.at), |begin| begin.at)
    }

    /// Whether records were lost since it was last known to be idle, and it may be idle again.
    pub const fn has_lost_track(&self) -> bool {
        self.boundary_stale
    }

    pub const fn went_idle_after(&self, moment: u64) -> bool {
        self.boundary.at > moment
    }

    /// Whether uprobes have told us the running statement's text.
    pub fn knows_text(&self) -> bool {
        self.is_running() && self.open.as_ref().is_some_and(|open| open.traced)
    }

    pub fn own_plan(&self) -> Option<u64> {
        self.open.as_ref()?.nested.own_plan
    }

    /// The key of the statement that is running, if it has been given one.
    pub fn running_ccnt(&self) -> Option<i32> {
        self.open.as_ref().filter(|open| open.paused.is_none())?.ccnt
    }

    /// When the running statement's plans are next worth reading.
    pub fn plans_due(&self) -> u64 {
        self.open.as_ref().and_then(|open| open.plans.as_ref()).map_or(0, |plans| plans.due)
    }

    pub const fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// Ends a statement that the client has not gone on with.
    pub fn expire_pause(&mut self, now: u64, out: &mut Output) {
        let paused = self.open.as_ref().and_then(|open| open.paused.as_deref().copied());
        if let Some(paused) = paused.filter(|paused| now.saturating_sub(paused.at) > LONGEST_PAUSE_NANOS) {
            self.start_new_run(out);
            if !self.is_running() {
                self.conclude(Outcome::Succeeded, &paused, out);
            }
        }
    }

    /// Reports the running statement as a sample shows it.
    pub fn observe(&mut self, mut sample: Sample, out: &mut Output) {
        if self.follow_reset(&mut sample.mark, out).is_some() {
            return;
        }
        self.totals.observe(&mut sample);
        self.start_new_run(out);
        let Some(running) = sample.running else {
            if sample.untracked {
                // No end will be seen of what it was running, or of anything that it runs now.
                self.note_gap(sample.mark.at, out);
            } else if self.boundary_stale {
                self.conclude(Outcome::Unknown, &sample.mark, out);
                (self.boundary, self.boundary_stale) = (sample.mark, false);
                if let Some(dispatch) = &mut self.session.dispatch {
                    dispatch.conclude(Some(sample.mark.ccnt));
                }
            }
            return;
        };
        if let Some((bytes, cut)) = &running.text {
            let sql = self.analyze(RawText { bytes, cut: *cut }, out);
            let start = self.start_of(running.received, running.activity_start, &sample.mark, out);
            self.enter(sql, start, true, out);
        }
        sample.mark.reading.absorb(&sample.in_flight);
        self.publish_running(&running, &sample.mark, out);
    }

    fn publish_running(&mut self, running: &Running, now: &Mark, out: &mut Output) {
        let Some(open) = self.open.as_mut().filter(|open| open.paused.is_none()) else { return };
        open.note_memory(&now.reading);
        open.note_waits(&running.sleepers, now);
        if let Some(survey) = &running.survey {
            open.nested.note_plans(survey);
            open.plans.get_or_insert_default().take(survey, &open.sql, self.encoding, out);
        }
        open.server_query_id = running.server_query_id;
        open.seen_executing |= running.executing;
        if now.mode != open.begin.mode {
            open.nested.close_all(Outcome::Unknown, now, &self.session, out);
            open.nested.own_plan = None;
        }
        if let (Some(dispatch), Some(network)) = (&mut self.session.dispatch, &running.network) {
            open.nested.add_network(&dispatch.sample(network, now.ccnt));
        }
        let mut statement = open.statement(Occasion::Sample, now, &mut self.session, out);
        statement.activity_start = running.activity_start;
        statement.quality.batch |= open.sql.several;
        let cancelled =
            self.failure.as_ref().is_some_and(|failure| failure.status() == StatementStatus::Canceled);
        if running.cancelling || cancelled {
            statement.status = StatementStatus::Cancelling;
        } else if !open.seen_executing && matches!(open.stage, Stage::Preparing) {
            (statement.status, statement.started) = (StatementStatus::Submitted, None);
        }
        match running.rows.or_else(|| open.plans.as_ref()?.rows()) {
            Some(rows) => statement.metrics.add(Metric::Rows, rows),
            None => statement.quality.missing |= Metric::Rows,
        }
        if running.has_workers {
            statement.quality.partial |= MetricSet::BUFFERS;
        }
        let inner = if statement.status == StatementStatus::Cancelling {
            StatementStatus::Cancelling
        } else {
            StatementStatus::Started
        };
        self.save_checkpoint(running.activity_start, out);
        self.totals.running = Some(publish(statement, out));
        if let Some(open) = &mut self.open {
            open.nested.publish_running(inner, now, &self.session, out);
        }
    }
}
