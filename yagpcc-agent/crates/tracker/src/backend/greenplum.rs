//! What only a backend on a Greenplum coordinator goes through.

use yagpcc_common::Interconnect;
use yagpcc_model::{Report, SessionKey};

use super::{Backend, Outcome};
use crate::{Mark, output::Output};

impl Backend {
    pub fn record(&mut self, interconnect: &Interconnect, ccnt: i32) {
        let Some(dispatch) = &mut self.session.dispatch else { return };
        let new = dispatch.record(interconnect, ccnt);
        self.interconnect_generation += 1;
        if let Some(open) = &mut self.open {
            open.nested.add_network(&new);
        }
    }

    /// A session that loses its gang gets a new id, and its counts start over. That happens while
    /// it is idle, or as a statement aborts. Such a statement keeps the old id, and the new one is
    /// returned for when it is over.
    #[inline]
    pub(super) fn follow_reset(&mut self, now: &mut Mark, out: &mut Output) -> Option<i32> {
        let id = self.key().id;
        let dispatch = self.session.dispatch.as_mut().filter(|_| now.session > 0 && now.session != id)?;
        let has_old_key = self.open.as_ref().is_some_and(|open| open.paused.is_none() && open.ccnt.is_some());
        let is_in_statement =
            self.failure.is_some() || self.open.as_ref().is_some_and(|open| open.paused.is_none());
        if has_old_key || (now.ccnt == 0 && is_in_statement) {
            now.ccnt = dispatch.last_before_reset(self.totals.latest.ccnt);
            return Some(now.session);
        }
        self.rename(now.session, out);
        None
    }

    /// Takes in the id that the server's own view shows, which may be news while it is idle.
    pub fn note_id(&mut self, id: i32, out: &mut Output) {
        if id > self.key().id && !self.is_running() && self.failure.is_none() {
            self.rename(id, out);
        }
    }

    pub(super) fn rename(&mut self, id: i32, out: &mut Output) {
        if !self.is_running() {
            self.conclude(Outcome::Succeeded, &self.boundary.clone(), out);
        }
        let (old, Some(dispatch)) = (self.key(), &mut self.session.dispatch) else { return };
        dispatch.start_over();
        self.totals.latest.ccnt = 0;
        out.ledger.end(&self.session.numbers);
        self.session.numbers = out.ledger.begin(SessionKey { id, ..old });
        out.send(Report::SessionRenamed(old, id));
    }
}
