//! What a backend does about records that were lost, and about times when the probes were away.

use yagpcc_common::Lost;
use yagpcc_model::MetricSet;

use super::tracker::BackendTracker;
use crate::{builder::StatementOutcome, output::Reporter};

/// What the agent adds to a leader for each parallel worker.
const WORKER_METRICS: MetricSet = MetricSet::COUNTERS.without(MetricSet::SERVER_COUNTERS);

fn total(lost: Lost) -> u64 {
    u64::from(lost.top_level) + u64::from(lost.nested)
}

impl BackendTracker {
    /// Whether records were lost since the backend was last known to be idle, so that it may be idle again.
    pub const fn has_lost_track(&self) -> bool {
        self.has_lost_track
    }

    /// Catches up with the kernel's cumulative count of this backend's lost records.
    #[inline]
    pub fn on_lost_count(&mut self, lost: Lost, out: &mut Reporter) {
        let newly_lost = self.lost.catch_up(lost);
        if total(newly_lost) == 0 {
            return;
        }
        self.session.mark_network_gap();
        self.transcript.on_loss();
        self.totals.add_lost_records(total(newly_lost));
        if newly_lost.top_level != 0 {
            self.lose_track(out);
            self.labelled.forget_labels();
            self.follow_owner();
        } else if let Some(open) = self.phase.open_mut() {
            open.nested.close_all(StatementOutcome::Lost, &self.totals.latest, &self.session, out);
        }
    }

    /// Notes that a new backend was found idle after these losses, which so take nothing from its next
    /// statement.
    pub fn on_found_idle(&mut self, lost: Lost) {
        if let Some(coordinator) = &mut self.session.coordinator {
            coordinator.end_statement(Some(self.last_idle.ccnt));
        }
        self.lost = lost;
        self.totals.add_lost_records(total(lost));
    }

    /// Notes that no probe saw the backend's statements until the monotonic time `until`.
    pub fn on_gap(&mut self, until: u64, out: &mut Reporter) {
        self.gap_until = until;
        self.totals.mark_gap();
        self.lose_track(out);
    }

    /// Notes that no probe saw a part of the running statement, which is known to be the same one still.
    pub fn on_gap_within_statement(&mut self, out: &mut Reporter) {
        self.totals.mark_gap();
        self.session.mark_network_gap();
        if let Some(open) = self.phase.open_mut() {
            open.marks.partial |= MetricSet::COUNTERS;
            open.nested.close_all(StatementOutcome::Lost, &self.totals.latest, &self.session, out);
        }
    }

    /// Notes that a parallel worker's records were lost, and with them what it used.
    pub fn on_worker_lost(&mut self) {
        if let Some(open) = self.phase.running_mut() {
            open.marks.partial |= WORKER_METRICS;
        }
        self.totals.partial |= WORKER_METRICS;
    }

    /// Row 18 of the transition table.
    fn lose_track(&mut self, out: &mut Reporter) {
        self.pending_error = None;
        self.transcript.on_gap();
        self.has_lost_track = true;
        let latest = self.totals.latest;
        self.end_statement(StatementOutcome::Lost, &latest, out);
        self.session.executed.forget();
        if let Some(coordinator) = &mut self.session.coordinator {
            coordinator.end_statement(None);
        }
    }
}
