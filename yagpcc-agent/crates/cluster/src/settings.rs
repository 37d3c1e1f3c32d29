//! The settings that `yagpcc cluster set` changes on every host, where they beat the host's own.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::ValueEnum;
use yagpcc_collector::RequestedLevel;
use yagpcc_model::Timestamp;

use crate::check_name;

pub(super) const FILE_NAME: &str = "cluster-settings.toml";
/// Of two sets of settings, the one where this is higher is the newer.
const REVISION: &str = "revision";
const MOST: usize = 1024;
const LONGEST_VALUE: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("there is no setting {0:?}; there are collector, overhead-budget and min-precise-duration")]
    Unknown(String),
    #[error("{0} cannot be {1:?}: {2}")]
    Value(String, String, String),
    #[error("a cluster has {MOST} settings at most")]
    TooMany,
    #[error("cannot use {0}: {1}; mend it, or delete it to go back to the flags")]
    Read(PathBuf, String),
    #[error("cannot write {0}: {1}")]
    Write(PathBuf, io::Error),
}

pub fn percentage(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    percent
        .filter(|percent| *percent > 0.0 && *percent <= 100.0)
        .map(|percent| percent / 100.0)
        .ok_or("write it as a percentage above 0 and up to 100, such as 1%")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tuning {
    pub requested_level: RequestedLevel,
    pub budget: f64,
    pub min_precise: Duration,
}

impl Tuning {
    const ANY: Self =
        Self { requested_level: RequestedLevel::Auto, budget: 1.0, min_precise: Duration::ZERO };

    fn set(&mut self, name: &str, value: &str) -> Result<(), SettingsError> {
        let bad = |why: &str| {
            SettingsError::Value(name.into(), value.chars().take(LONGEST_VALUE).collect(), why.into())
        };
        match name {
            "collector" | "overhead-budget" | "min-precise-duration" if value.len() > LONGEST_VALUE => {
                return Err(bad("it is too long"));
            }
            "collector" => {
                self.requested_level = RequestedLevel::from_str(value, true)
                    .map_err(|_| bad("it is auto, detail, lean, procfs or extension"))?;
            }
            "overhead-budget" => self.budget = percentage(value).map_err(bad)?,
            "min-precise-duration" => {
                self.min_precise = yagpcc_model::duration::parse(value)
                    .map_err(|_| bad("write it with a unit, such as 100ms or 2min"))?;
            }
            _ => return Err(SettingsError::Unknown(name.chars().take(LONGEST_VALUE).collect())),
        }
        Ok(())
    }
}

/// By `NAME` or `GROUP/NAME`. A name that only a newer release knows is kept and has no effect.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Overrides(pub BTreeMap<String, String>);

impl Overrides {
    pub fn load(state_directory: &Path) -> Result<Self, SettingsError> {
        let path = state_directory.join(FILE_NAME);
        let failed = |why: &str| SettingsError::Read(path.clone(), why.into());
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            read => read.map_err(|error| failed(&error.to_string()))?,
        };
        let loaded = Self(
            toml::from_str(&encoding_rs::UTF_8.decode(&bytes).0).map_err(|error| failed(error.message()))?,
        );
        loaded.check().map_err(|error| failed(&error.to_string()))?;
        Ok(loaded)
    }

    pub fn check(&self) -> Result<(), SettingsError> {
        if self.0.len() > MOST {
            return Err(SettingsError::TooMany);
        }
        let check = |(key, value): (&String, &String)| match { Tuning::ANY }
            .set(key.rsplit('/').next().unwrap_or(key), value)
        {
            Err(SettingsError::Unknown(_)) => Ok(()),
            checked => checked,
        };
        self.0.iter().try_for_each(check)
    }

    pub fn revision(&self) -> i64 {
        self.0.get(REVISION).and_then(|revision| revision.parse().ok()).unwrap_or(0)
    }

    pub fn shown(&self) -> impl Iterator<Item = (String, String)> {
        self.0.iter().filter(|(key, _)| *key != REVISION).map(|(key, value)| (key.clone(), value.clone()))
    }

    /// An empty `group` is all hosts, and an empty value removes a setting.
    pub fn changed<'a>(
        &self,
        group: &str,
        changes: impl IntoIterator<Item = (&'a String, &'a String)>,
    ) -> Result<Self, SettingsError> {
        if !group.is_empty() {
            check_name(group).map_err(|why| {
                SettingsError::Value(
                    "the group".into(),
                    group.chars().take(LONGEST_VALUE).collect(),
                    why.into(),
                )
            })?;
        }
        let mut new = self.clone();
        for (name, value) in changes {
            let (name, value) = (name.trim().to_lowercase().replace('_', "-"), value.trim());
            let key = if group.is_empty() { name.clone() } else { format!("{group}/{name}") };
            match { Tuning::ANY }.set(&name, value) {
                Err(SettingsError::Value(..)) if value.is_empty() => new.0.remove(&key),
                checked => checked.map(|()| new.0.insert(key, value.into()))?,
            };
        }
        // By the clock, so that a master that has lost its file still has the last word.
        new.0.insert(
            REVISION.into(),
            Timestamp::now().seconds().max(self.revision().saturating_add(1)).to_string(),
        );
        new.check().map(|()| new)
    }

    pub fn over(&self, mut own: Tuning, group: &str) -> Tuning {
        let for_all = self.0.iter().map(|(key, value)| (key.as_str(), value));
        let for_group = self
            .0
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(group)?.strip_prefix('/')?, value)));
        // Those that fail are other groups', or a newer release's.
        for_all.chain(for_group).for_each(|(name, value)| _ = own.set(name, value));
        own
    }
}

impl std::fmt::Display for Overrides {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.shown()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(from: &Overrides, group: &str, name: &str, value: &str) -> Result<Overrides, SettingsError> {
        from.changed(group, [(&name.to_owned(), &value.to_owned())])
    }

    #[test]
    fn a_groups_setting_beats_the_clusters_which_beats_the_hosts() {
        let all = changed(&Overrides::default(), "", "Collector", " LEAN ").unwrap();
        let both = changed(&all, "a", "collector", "procfs").unwrap();
        assert_eq!(
            ["a", "ab"].map(|group| both.over(Tuning::ANY, group).requested_level),
            [RequestedLevel::Procfs, RequestedLevel::Lean]
        );
        assert_eq!(changed(&all, "", "collector", "").unwrap().over(Tuning::ANY, "a"), Tuning::ANY);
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
            (saved.over(Tuning::ANY, "").requested_level, saved.revision()),
            (RequestedLevel::Lean, 7)
        );
        assert!(
            load("collector = \"fast\"").unwrap_err().to_string().contains("collector cannot be \"fast\"")
        );
    }
}
