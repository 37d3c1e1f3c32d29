//! The file `rules.json` in the state directory, by which an agent goes on where the last one stopped.

use std::{fs, io, path::Path};

use serde::{Deserialize, Serialize};

use crate::{ledger::SavedMark, survey::SavedBaseline, webhook::Notification};

pub const FILE_NAME: &str = "rules.json";

/// A later version may add fields, which this one ignores. Times are in nanoseconds since 1970.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedState {
    /// What the rules have already done.
    pub marks: Vec<SavedMark>,
    /// The destructive actions of the last minute, so that restarts do not lift the limit.
    pub action_times: Vec<i64>,
    pub baselines: Vec<SavedBaseline>,
    /// What the webhook has yet to take.
    pub notifications: Vec<Notification>,
}

impl SavedState {
    /// Reads the file. Without it the rules still work, so a failure is only logged.
    pub fn read(path: &Path) -> Self {
        let read = fs::read(path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
        read.unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                let path = path.display();
                tracing::warn!(
                    "cannot read {path}, so a rule may hit a running statement a second time: {error}"
                );
            }
            Self::default()
        })
    }

    pub fn write(&self, path: &Path) -> io::Result<()> {
        yagpcc_os::files::write_whole(path, &serde_json::to_string(self)?)
    }
}
