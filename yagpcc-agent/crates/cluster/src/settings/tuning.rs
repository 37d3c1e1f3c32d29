//! The settings that can change while an agent runs, and how their values are written.

use std::{io, path::PathBuf, time::Duration};

use clap::ValueEnum;
use yagpcc_collector::RequestedLevel;

/// The most overrides that a cluster can have.
pub const MAX_SETTINGS: usize = 1024;

/// The longest value of a setting. An error quotes no more than this of what it was given.
const MAX_VALUE_LENGTH: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("there is no setting {0:?}; there are collector, overhead-budget and min-precise-duration")]
    Unknown(String),
    /// A setting's name, the value that it was given, and what is wrong with that value.
    #[error("{0} cannot be {1:?}: {2}")]
    Value(String, String, String),
    #[error("a cluster has {MAX_SETTINGS} settings at most")]
    TooMany,
    #[error("cannot use {0}: {1}; mend it, or delete it to go back to the flags")]
    Read(PathBuf, String),
    #[error("cannot write {0}: {1}")]
    Write(PathBuf, io::Error),
}

impl SettingsError {
    pub(super) fn bad_value(name: &str, value: &str, reason: &str) -> Self {
        Self::Value(name.into(), excerpt(value), reason.into())
    }
}

fn excerpt(text: &str) -> String {
    text.chars().take(MAX_VALUE_LENGTH).collect()
}

/// Parses a percentage such as `1%` into a fraction.
pub fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    match number {
        Some(percent) if percent > 0.0 && percent <= 100.0 => Ok(percent / 100.0),
        _ => Err("write it as a percentage above 0 and up to 100, such as 1%"),
    }
}

/// The values of the settings on one host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tuning {
    /// The setting `collector`.
    pub requested_level: RequestedLevel,
    /// The setting `overhead-budget`, as a fraction.
    pub budget: f64,
    /// The setting `min-precise-duration`.
    pub min_precise: Duration,
}

impl Tuning {
    /// Values to start from where it does not matter what they are.
    pub(super) const PLACEHOLDER: Self =
        Self { requested_level: RequestedLevel::Auto, budget: 1.0, min_precise: Duration::ZERO };

    /// Checks that there is such a setting, and that it can have this value.
    pub(super) fn validate(name: &str, value: &str) -> Result<(), SettingsError> {
        let mut scratch = Self::PLACEHOLDER;
        scratch.set(name, value)
    }

    pub(super) fn set(&mut self, name: &str, value: &str) -> Result<(), SettingsError> {
        let bad_value = |reason: &str| SettingsError::bad_value(name, value, reason);
        match name {
            "collector" | "overhead-budget" | "min-precise-duration" if value.len() > MAX_VALUE_LENGTH => {
                return Err(bad_value("it is too long"));
            }
            "collector" => {
                self.requested_level = RequestedLevel::from_str(value, true)
                    .map_err(|_| bad_value("it is auto, detail, lean, procfs or extension"))?;
            }
            "overhead-budget" => self.budget = percentage(value).map_err(bad_value)?,
            "min-precise-duration" => {
                self.min_precise = yagpcc_model::duration::parse(value)
                    .map_err(|_| bad_value("write it with a unit, such as 100ms or 2min"))?;
            }
            _ => return Err(SettingsError::Unknown(excerpt(name))),
        }
        Ok(())
    }
}
