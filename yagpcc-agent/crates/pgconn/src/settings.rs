//! Merges the sources of connection settings as libpq does: the DSN first, then its service, then the
//! `PG*` variables.

use std::collections::BTreeMap;

use crate::{
    conninfo,
    error::DsnError,
    keys::{self, KEYS},
    service::{self, Environment},
};

/// The value of each key that has one, by the key's name.
pub type ConnectionSettings = BTreeMap<&'static str, String>;

/// The DSN's own settings, with libpq's older spellings translated.
fn written_settings(text: &str) -> Result<ConnectionSettings, DsnError> {
    let mut settings = BTreeMap::new();
    for (index, (name, value)) in conninfo::parse(text).ok_or(DsnError::Syntax)?.into_iter().enumerate() {
        match (&*name, &*value) {
            ("ssl", "true") => {
                settings.insert("sslmode", "require".into());
            }
            ("requiressl", flag) => {
                let mode = if flag.starts_with('1') { "require" } else { "prefer" };
                settings.insert("sslmode", mode.into());
            }
            _ => {
                let key = keys::find(&name).ok_or(DsnError::UnknownKey(index + 1))?;
                settings.insert(key.name, value);
            }
        }
    }
    Ok(settings)
}

/// Every setting that has a value, from the strongest source that has its key.
pub fn merge(text: &str, environment: Environment) -> Result<ConnectionSettings, DsnError> {
    let mut settings = written_settings(text)?;
    let service = settings.get("service").cloned().or_else(|| environment("PGSERVICE"));
    if let Some(name) = service.filter(|name| !name.is_empty()) {
        for (key, value) in service::look_up(&name, environment).map_err(DsnError::Service)? {
            settings.entry(key).or_insert(value);
        }
    }
    for key in KEYS {
        if let Some(value) = key.variable.and_then(environment) {
            settings.entry(key.name).or_insert(value);
        }
    }
    // An empty value has kept the weaker sources out, and now means the default.
    settings.retain(|_, value| !value.is_empty());
    if environment("PGREQUIRESSL").is_some_and(|value| value.starts_with('1')) {
        settings.entry("sslmode").or_insert_with(|| "require".into());
    }
    Ok(settings)
}
