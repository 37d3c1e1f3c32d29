//! What only a backend on a Greenplum coordinator goes through: its interconnect, and changes of its session
//! id.

use yagpcc_common::Interconnect;
use yagpcc_model::{Report, SessionKey};

use super::tracker::BackendTracker;
use crate::{builder::StatementOutcome, output::Reporter, snapshot::CounterSnapshot};

impl BackendTracker {
    /// Applies a probe's reading of an interconnect, made while `gp_command_count` was `ccnt`.
    pub fn on_interconnect(&mut self, interconnect: &Interconnect, ccnt: i32) {
        let Some(coordinator) = &mut self.session.coordinator else { return };
        let increase = coordinator.on_interconnect(interconnect, ccnt);
        self.network_revision += 1;
        if let Some(open) = self.phase.open_mut() {
            open.nested.add_network(&increase);
        }
    }

    /// Follows a change of `gp_session_id`, and returns the new id if the change has to wait for the
    /// statement's end.
    ///
    /// A session that loses its gang gets a new id, and its counts start over. That happens while it is idle,
    /// or as a statement aborts. Such a statement keeps the old id, so `now` is given a count from before the
    /// reset.
    #[inline]
    pub(super) fn follow_session_reset(
        &mut self,
        now: &mut CounterSnapshot,
        out: &mut Reporter,
    ) -> Option<i32> {
        let known_id = self.key().id;
        let coordinator = self.session.coordinator.as_mut()?;
        if now.session <= 0 || now.session == known_id {
            return None;
        }
        let running = self.phase.running();
        let has_old_key = running.is_some_and(|open| open.ccnt.is_some());
        let is_in_statement = self.pending_error.is_some() || running.is_some();
        if has_old_key || (now.ccnt == 0 && is_in_statement) {
            now.ccnt = coordinator.last_count_before_reset(self.totals.latest.ccnt);
            return Some(now.session);
        }
        self.change_session_id(now.session, out);
        None
    }

    /// Applies the session id that `pg_stat_activity` shows. No probe sees it change while the backend is
    /// idle.
    pub fn on_polled_session_id(&mut self, id: i32, out: &mut Reporter) {
        if id > self.key().id && !self.is_running() && self.pending_error.is_none() {
            self.change_session_id(id, out);
        }
    }

    pub(super) fn change_session_id(&mut self, id: i32, out: &mut Reporter) {
        if !self.is_running() {
            // A paused statement belongs to the old id.
            let last_idle = self.last_idle;
            self.end_statement(StatementOutcome::Succeeded, &last_idle, out);
        }
        let old_key = self.key();
        let Some(coordinator) = &mut self.session.coordinator else { return };
        coordinator.restart_counts();
        self.totals.latest.ccnt = 0;
        out.ccnts.give_back(&self.session.lease);
        self.session.lease = out.ccnts.lease(SessionKey { id, ..old_key });
        out.send(Report::SessionRenamed(old_key, id));
    }
}
