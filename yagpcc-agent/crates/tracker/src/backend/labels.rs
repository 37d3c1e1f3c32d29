//! Changes of a session's application, role, and resource group or queue.
//!
//! The probes report a change before any statement begins that it holds for. A statement that is open keeps the owner
//! that it began with.

use std::sync::Arc;

use yagpcc_common::Labels;
use yagpcc_model::RoleDirectory;

use super::tracker::BackendTracker;

impl BackendTracker {
    /// Applies the labels that a probe has reported, or that a backend has as its tracking begins.
    pub fn on_labels(&mut self, labels: &Labels) {
        self.labelled.on_labels(labels);
        self.follow_owner();
    }

    /// Applies a new reading of the server's roles.
    pub fn on_directory(&mut self, directory: &Arc<RoleDirectory>) {
        // The open statement follows a new name too, unless it has other labels than its session has now.
        let has_same_labels = self.session.owner == *self.labelled.current();
        self.labelled.on_directory(directory);
        if has_same_labels {
            self.session.owner = Arc::clone(self.labelled.current());
        }
        self.follow_owner();
    }

    /// Gives the next statement the session's present owner.
    #[inline]
    pub(super) fn follow_owner(&mut self) {
        let current = self.labelled.current();
        if self.phase.open().is_none() && !Arc::ptr_eq(&self.session.owner, current) {
            self.session.owner = Arc::clone(current);
        }
    }
}
