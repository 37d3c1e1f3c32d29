//! What a backend learns between its events, from samples and from the passing of time.

use yagpcc_model::{Metric, MetricSet, StatementStatus};

use super::{lean::UntracedMessage, phase::Phase, tracker::BackendTracker};
use crate::{
    builder::StatementOutcome,
    coordinator::KeyOccasion,
    output::Reporter,
    protocol::SocketBuffers,
    sample::{BackendSample, StatementSample},
    snapshot::{CounterSnapshot, WorkDone},
};

/// A statement that is prepared or fetched from in one round trip and goes on in the next is one
/// statement, if the client goes on within this time.
const MAX_PAUSE_NANOS: u64 = 1_000_000_000;

/// What decides whether a running statement gets uprobes of its own.
#[derive(Clone, Copy, Debug)]
pub struct SlowStatement {
    /// The monotonic time at which it began.
    pub began: u64,
    pub shape: u64,
    /// It is known to run statements inside it.
    pub has_steps: bool,
}

impl BackendTracker {
    /// The monotonic time at which the running statement began, or at which one would have.
    pub fn running_since(&self, received: Option<u64>) -> u64 {
        match &self.phase {
            Phase::Running(open) => open.begin.at,
            Phase::Continuing { message, .. } => message.at,
            Phase::Idle | Phase::Paused { .. } => received.unwrap_or(self.last_idle.at),
        }
    }

    pub const fn went_idle_after(&self, moment: u64) -> bool {
        self.last_idle.at > moment
    }

    /// Whether uprobes have told the running statement's text, so that a sample need not read it.
    pub fn knows_text(&self) -> bool {
        self.sampling.is_none() && self.is_running() && self.phase.open().is_some_and(|open| open.traced)
    }

    /// The address of the top-level statement's `QueryDesc`, while its executor runs.
    pub fn top_level_plan(&self) -> Option<u64> {
        self.phase.open()?.nested.top_level_plan
    }

    /// The count in the running statement's key, if it has been given one.
    pub fn running_ccnt(&self) -> Option<i32> {
        self.phase.running()?.ccnt
    }

    /// The monotonic time at which the running statement's plans are next worth reading.
    pub fn plans_due(&self) -> u64 {
        self.phase.open().and_then(|open| open.plans.as_ref()).map_or(0, |plans| plans.due)
    }

    /// When the nested statement with this `QueryDesc` began, if it is known to be running.
    pub fn step_began(&self, query_desc: u64) -> Option<u64> {
        self.phase.open()?.nested.began_with(query_desc)
    }

    /// What the backend has done for the running statement by `now`, if its start has been seen.
    pub fn own_work(&self, now: &CounterSnapshot) -> Option<WorkDone> {
        let begin = match &self.phase {
            _ if self.sampling.is_some() || self.has_lost_track => return None,
            Phase::Running(open) => &open.begin,
            Phase::Continuing { message, .. } => message,
            Phase::Idle | Phase::Paused { .. } => &self.last_idle,
        };
        Some(now.work_since(begin))
    }

    /// The running statement, if a sample has found it.
    pub fn slow_statement(&self) -> Option<SlowStatement> {
        let open = self.phase.running().filter(|open| open.query_start.is_some())?;
        let template = &open.sql.shape.template;
        let calls_procedure = template.starts_with("do ") || template.starts_with("call ");
        Some(SlowStatement {
            began: open.begin.at,
            shape: open.sql.shape.id,
            has_steps: calls_procedure || open.plans.as_ref().is_some_and(|plans| plans.has_nested()),
        })
    }

    /// Notes whether the probe on errors is detached, so that a failure looks like a success.
    pub const fn set_blind_to_errors(&mut self, is_blind: bool) {
        self.session.capabilities.blind_to_errors = is_blind;
    }

    /// Notes that the backend's own uprobes on nested statements have been detached.
    pub fn on_nested_probes_gone(&mut self, out: &mut Reporter) {
        if let Some(open) = self.phase.open_mut() {
            open.nested.lose_own_probes(&self.totals.latest, &self.session, out);
        }
    }

    /// Ends a paused statement that the client has not gone on with. Row 13 of the transition table.
    pub fn expire_pause(&mut self, now: u64, out: &mut Reporter) {
        let Some(&since) = self.phase.paused_since() else { return };
        if now.saturating_sub(since.at) <= MAX_PAUSE_NANOS {
            return;
        }
        self.start_new_run_if_continuing(out);
        if !self.is_running() {
            self.end_statement(StatementOutcome::Succeeded, &since, out);
        }
    }

    /// Reports the running statement as a sample shows it.
    pub fn on_sample(&mut self, sample: BackendSample, out: &mut Reporter) {
        let BackendSample { snapshot: mut now, in_flight, running, idle, labels, untracked } = sample;
        let is_outdated = self.sampling.as_ref().is_some_and(|sampling| sampling.has_run_since(now.at));
        if is_outdated || self.follow_session_reset(&mut now, out).is_some() {
            return;
        }
        let start = running.as_ref().and_then(|running| running.activity_start);
        self.follow_level(start, SocketBuffers::default(), &now, out);
        self.totals.advance(&mut now);
        self.totals.set_untracked(untracked);
        self.start_new_run_if_continuing(out);
        let owner = self.owner_by_reading(labels.as_deref());
        let Some(running) = running else {
            if untracked {
                // No end will be seen of what it was running, or of anything that it runs now.
                self.on_gap(now.at, out);
            } else if let Some(idle) = idle.filter(|_| self.sampling.is_some()) {
                self.on_polled_idle(&idle, owner, &now, out);
            } else if self.has_lost_track {
                self.regain_track(&now, out);
            }
            return;
        };
        if self.sampling.is_some() {
            self.on_polled_running(&running, owner, &now, out);
        } else if let Some(text) = &running.text {
            if self.has_lost_track && !self.is_running() && !now.window.continues(self.last_idle.window) {
                // It has begun at `sampled`, so its figures count from here.
                self.regain_track(&now, out);
            }
            let sql = self.analyze(text.as_raw(), out);
            let start = self.round_trip_start(running.received, running.activity_start, &now, out);
            self.enter_untraced(sql, start, UntracedMessage::MayBeFetch, out);
        }
        now.counters.merge(&in_flight);
        self.update_running(&running, &now, out);
        self.publish_running(&running, &now, out);
    }

    /// Lets the next statement count from `now`, at which the backend was found idle after a loss.
    pub(super) fn regain_track(&mut self, now: &CounterSnapshot, out: &mut Reporter) {
        self.end_statement(StatementOutcome::Lost, now, out);
        self.last_idle = *now;
        self.has_lost_track = false;
        if std::mem::take(&mut self.follows_estimates) {
            self.transcript.on_gap();
        }
        if let Some(coordinator) = &mut self.session.coordinator {
            coordinator.end_statement(Some(now.ccnt));
        }
    }

    /// Adds to the running statement what only a sample can tell.
    fn update_running(&mut self, sample: &StatementSample, now: &CounterSnapshot, out: &mut Reporter) {
        let Phase::Running(open) = &mut self.phase else { return };
        open.keep_peaks(&now.counters);
        open.on_sleepers(&sample.sleepers, now);
        open.nested.on_probes(now, &self.session, out);
        if let Some(plans) = &sample.plans {
            let steps = open.plans.get_or_insert_default().on_sample(plans, &open.sql, self.encoding, out);
            let top_level = open.ensure_ccnt(KeyOccasion::Sample, now, &mut self.session, out);
            open.nested.on_running_steps(steps, plans.began, top_level, now, &mut self.session, out);
            open.nested.on_plans(plans);
        }
        if let Some(plans) = &mut open.plans {
            let read_at = out.clock.wall(now.at);
            plans.on_figures(&sample.plan_figures, read_at);
            open.nested.on_plan_figures(&sample.plan_figures, read_at);
        }
        open.server_query_id = sample.server_query_id;
        open.seen_executing |= sample.executing;
        if let (Some(coordinator), Some(network)) = (&mut self.session.coordinator, &sample.network) {
            open.nested.add_network(&coordinator.on_network_sample(network, now.ccnt));
        }
    }

    fn publish_running(&mut self, sample: &StatementSample, now: &CounterSnapshot, out: &mut Reporter) {
        let Phase::Running(open) = &mut self.phase else { return };
        let mut builder = open.describe(KeyOccasion::Sample, now, &mut self.session, out);
        builder.set_activity_start(sample.activity_start);
        if open.sql.several {
            builder.mark_batch();
        }
        let was_canceled =
            self.pending_error.as_ref().is_some_and(|failure| failure.status() == StatementStatus::Canceled);
        let mut nested_status = StatementStatus::Started;
        if sample.cancelling || was_canceled {
            builder.set_status(StatementStatus::Cancelling);
            nested_status = StatementStatus::Cancelling;
        } else if !open.seen_executing && open.is_preparing() {
            builder.set_status(StatementStatus::Submitted);
            builder.set_started(None);
        }
        match sample.rows.or_else(|| open.plans.as_ref()?.rows()) {
            Some(rows) => builder.metrics_mut().add(Metric::Rows, rows),
            None => builder.mark_missing(Metric::Rows),
        }
        if sample.has_workers {
            builder.mark_partial(MetricSet::SERVER_COUNTERS);
        }
        if self.has_leftover_spill {
            builder.keep_own_spill(self.spill_context(true));
        }
        // The checkpoint comes first, so that no key is seen that a restart would lose.
        self.save_checkpoint(sample.activity_start, out);
        self.totals.running = Some(builder.publish(out));
        if let Some(open) = self.phase.open() {
            open.nested.publish_running(nested_status, now, &self.session, out);
        }
    }
}
