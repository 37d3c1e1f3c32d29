//! Puts the cluster's overrides in force on this host, and saves them for its next start.

use std::path::PathBuf;

use parking_lot::Mutex;
use yagpcc_collector::CollectorHandle;
use yagpcc_store::SharedStore;

use super::{
    overrides::Overrides,
    tuning::{SettingsError, Tuning},
};

/// Applies the cluster's overrides to this host's collector and store.
pub struct Tuner {
    /// The host's own settings, which hold where nothing overrides them.
    pub own: Tuning,
    /// The host's group, which decides which overrides apply to it.
    pub group: String,
    pub state_directory: PathBuf,
    pub store: SharedStore,
    pub collector: CollectorHandle,
    /// The overrides in force. It stays locked throughout a change, so changes come one at a time.
    pub in_force: Mutex<Overrides>,
}

impl Tuner {
    /// Returns a copy of the overrides in force.
    pub(crate) fn overrides(&self) -> Overrides {
        self.in_force.lock().clone()
    }

    /// Replaces the overrides in force with what `change` makes of them. On an error nothing changes.
    pub(crate) fn change(
        &self,
        change: impl FnOnce(&Overrides) -> Result<Overrides, SettingsError>,
    ) -> Result<(), SettingsError> {
        let mut in_force = self.in_force.lock();
        let changed = change(&in_force)?;
        if changed == *in_force {
            return Ok(());
        }
        changed.save(&self.state_directory)?;
        let before = in_force.over(self.own, &self.group);
        let after = changed.over(self.own, &self.group);
        if (before.requested_level, before.budget) != (after.requested_level, after.budget) {
            self.collector.configure(after.requested_level, after.budget);
        }
        self.store.set_min_precise(after.min_precise);
        tracing::info!("the cluster's settings are now {changed}");
        *in_force = changed;
        Ok(())
    }
}
