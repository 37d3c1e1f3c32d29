//! Puts overrides in force on this host, and keeps them for its next start.

use std::{io, path::PathBuf, sync::Arc};

use parking_lot::{Mutex, RwLock};
use yagpcc_collector::CollectorHandle;
use yagpcc_os::files::write_whole;
use yagpcc_store::Store;

use crate::settings::{FILE_NAME, Overrides, SettingsError, Tuning};

pub struct Tuner {
    pub own: Tuning,
    pub group: String,
    pub state_directory: PathBuf,
    pub store: Arc<RwLock<Store>>,
    pub collector: CollectorHandle,
    pub in_force: Mutex<Overrides>,
}

impl Tuner {
    fn save(&self, overrides: &Overrides) -> Result<(), SettingsError> {
        let path = self.state_directory.join(FILE_NAME);
        let text = toml::to_string(&overrides.0).map_err(io::Error::other);
        text.and_then(|text| write_whole(&path, &text)).map_err(|error| SettingsError::Write(path, error))
    }

    /// `change` gets those in force, and the result is in force unless this fails.
    pub fn change(
        &self,
        change: impl FnOnce(&Overrides) -> Result<Overrides, SettingsError>,
    ) -> Result<(), SettingsError> {
        let mut in_force = self.in_force.lock();
        let new = change(&in_force)?;
        if new == *in_force {
            return Ok(());
        }
        self.save(&new)?;
        let [before, after] = [&*in_force, &new].map(|overrides| overrides.over(self.own, &self.group));
        if (before.requested_level, before.budget) != (after.requested_level, after.budget) {
            self.collector.configure(after.requested_level, after.budget);
        }
        self.store.write().min_precise = after.min_precise;
        tracing::info!("the cluster's settings are now {new}");
        *in_force = new;
        Ok(())
    }
}
