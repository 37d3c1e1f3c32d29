//! The cluster's overrides of the hosts' settings, and the file in which each agent keeps them.

use std::{collections::BTreeMap, fmt, fs, io, path::Path};

use yagpcc_model::Timestamp;
use yagpcc_os::files::write_whole;

use super::tuning::{MAX_SETTINGS, SettingsError, Tuning};
use crate::protocol::check_name;

const FILE_NAME: &str = "cluster-settings.toml";

/// The key of the revision. Of two sets of overrides, the one with the higher revision is the newer.
const REVISION: &str = "revision";

/// The cluster's overrides, keyed by `NAME` for all hosts or by `GROUP/NAME` for one group.
///
/// A name that only a newer release knows is kept, and has no effect.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Overrides(pub BTreeMap<String, String>);

impl Overrides {
    /// Reads the overrides that the agent had when it last ran. Without the file there are none.
    pub fn load(state_directory: &Path) -> Result<Self, SettingsError> {
        let path = state_directory.join(FILE_NAME);
        let unusable = |reason: &str| SettingsError::Read(path.clone(), reason.into());
        let bytes = match fs::read(&path) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            Err(error) => return Err(unusable(&error.to_string())),
        };
        // An editor may have saved the file with a byte order mark.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let entries = toml::from_str(&text).map_err(|error| unusable(error.message()))?;
        Self(entries).validated().map_err(|error| unusable(&error.to_string()))
    }

    pub(super) fn save(&self, state_directory: &Path) -> Result<(), SettingsError> {
        let path = state_directory.join(FILE_NAME);
        let text = toml::to_string(&self.0).map_err(io::Error::other);
        text.and_then(|text| write_whole(&path, &text)).map_err(|error| SettingsError::Write(path, error))
    }

    /// Returns these overrides, unless there are too many or a known setting has a bad value.
    pub(crate) fn validated(self) -> Result<Self, SettingsError> {
        if self.0.len() > MAX_SETTINGS {
            return Err(SettingsError::TooMany);
        }
        for (key, value) in &self.0 {
            let name = key.rsplit('/').next().unwrap_or(key);
            match Tuning::validate(name, value) {
                Ok(()) | Err(SettingsError::Unknown(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(self)
    }

    pub(crate) fn revision(&self) -> i64 {
        self.0.get(REVISION).and_then(|revision| revision.parse().ok()).unwrap_or(0)
    }

    /// Lists the keys and values to show to a user, which leaves out the revision.
    pub fn shown(&self) -> impl Iterator<Item = (String, String)> {
        self.0.iter().filter(|(key, _)| *key != REVISION).map(|(key, value)| (key.clone(), value.clone()))
    }

    /// Returns the next revision of these overrides, with `changes` made for `group`.
    ///
    /// An empty `group` stands for all hosts, and an empty value removes an override.
    pub fn changed<'a>(
        &self,
        group: &str,
        changes: impl IntoIterator<Item = (&'a String, &'a String)>,
    ) -> Result<Self, SettingsError> {
        if !group.is_empty() {
            check_name(group).map_err(|reason| SettingsError::bad_value("the group", group, reason))?;
        }
        let mut entries = self.0.clone();
        for (name, value) in changes {
            let name = name.trim().to_lowercase().replace('_', "-");
            let value = value.trim();
            let key = if group.is_empty() { name.clone() } else { format!("{group}/{name}") };
            match Tuning::validate(&name, value) {
                Ok(()) => entries.insert(key, value.into()),
                Err(SettingsError::Value(..)) if value.is_empty() => entries.remove(&key),
                Err(error) => return Err(error),
            };
        }
        // The revision follows the clock, so that a master that has lost its file still has the last word.
        let revision = Timestamp::now().seconds().max(self.revision().saturating_add(1));
        entries.insert(REVISION.into(), revision.to_string());
        Self(entries).validated()
    }

    /// Lays these overrides over a host's own settings: first those for all hosts, then its group's.
    pub fn over(&self, mut tuning: Tuning, group: &str) -> Tuning {
        let for_all = self.0.iter().map(|(key, value)| (key.as_str(), value));
        let for_group = self
            .0
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(group)?.strip_prefix('/')?, value)));
        for (name, value) in for_all.chain(for_group) {
            // A key that is refused belongs to a group or to a newer release, or is the revision.
            let _ = tuning.set(name, value);
        }
        tuning
    }
}

impl fmt::Display for Overrides {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.shown()).finish()
    }
}

#[cfg(test)]
mod tests {
    use yagpcc_collector::RequestedLevel;

    use super::*;

    fn changed(from: &Overrides, group: &str, name: &str, value: &str) -> Result<Overrides, SettingsError> {
        from.changed(group, [(&name.to_owned(), &value.to_owned())])
    }

    #[test]
    fn a_groups_setting_beats_the_clusters_which_beats_the_hosts() {
        let all = changed(&Overrides::default(), "", "Collector", " LEAN ").unwrap();
        let both = changed(&all, "a", "collector", "procfs").unwrap();
        assert_eq!(
            ["a", "ab"].map(|group| both.over(Tuning::PLACEHOLDER, group).requested_level),
            [RequestedLevel::Procfs, RequestedLevel::Lean]
        );
        assert_eq!(
            changed(&all, "", "collector", "").unwrap().over(Tuning::PLACEHOLDER, "a"),
            Tuning::PLACEHOLDER
        );
        assert!(both.revision() > all.revision() && both.shown().count() == 2);
        for (name, value) in
            [("revision", "1"), ("colector", ""), ("overhead-budget", "5"), ("a/collector", "lean")]
        {
            assert!(changed(&all, "", name, value).is_err(), "{name}");
        }
    }

    #[test]
    fn a_file_reads_however_it_was_saved_and_a_bad_value_is_named() {
        let directory = tempfile::tempdir().unwrap();
        let load = |text: &str| {
            fs::write(directory.path().join(FILE_NAME), text)
                .map(|()| Overrides::load(directory.path()))
                .unwrap()
        };
        let saved = load("\u{feff}collector = \"Lean\"\r\nlater = \"x\"\r\nrevision = \"7\"\r\n").unwrap();
        assert_eq!(
            (saved.over(Tuning::PLACEHOLDER, "").requested_level, saved.revision()),
            (RequestedLevel::Lean, 7)
        );
        assert!(
            load("collector = \"fast\"").unwrap_err().to_string().contains("collector cannot be \"fast\"")
        );
    }
}
