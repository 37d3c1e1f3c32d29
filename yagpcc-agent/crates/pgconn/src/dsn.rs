//! A connection's settings, checked, with warnings for those that have no effect.

use std::{
    fmt,
    path::PathBuf,
    sync::{Arc, Once},
    time::Duration,
};

use crate::{
    error::DsnError,
    hosts::{self, Host},
    keys::{self, ConnectionKey, KEYS, KeySupport},
    require_auth::AllowedAuth,
    service::Environment,
    settings::{self, ConnectionSettings},
    ssl_settings::{self, SslMode},
};

/// The database to connect to if none is named.
pub const DEFAULT_DATABASE: &str = "postgres";

/// Setting one of these variables amounts to giving a DSN.
const ADDRESSING_VARIABLES: [&str; 6] =
    ["PGHOST", "PGHOSTADDR", "PGPORT", "PGUSER", "PGPASSWORD", "PGSERVICE"];

/// The variables that say where files are. The history database's URL takes no others.
const FILE_VARIABLES: [&str; 3] = ["PGPASSFILE", "PGSERVICEFILE", "PGSYSCONFDIR"];

/// These variables have no key. libpq sends them to the server as settings.
const SESSION_VARIABLES: [&str; 3] = ["PGDATESTYLE", "PGTZ", "PGGEQO"];

/// Where, as whom and how to connect.
#[derive(Clone)]
pub struct Dsn {
    settings: ConnectionSettings,
    /// The hosts to try, of which there is at least one.
    pub hosts: Vec<Host>,
    pub ssl_mode: SslMode,
    /// The versions of TLS that may be used, of which there is at least one.
    pub(super) tls_versions: Vec<&'static rustls::SupportedProtocolVersion>,
    pub connect_timeout: Option<Duration>,
    pub(super) allowed_auth: AllowedAuth,
    /// Users on this host, beside the server's owner, who may be sent the password.
    pub trusted: Vec<u32>,
    /// A sentence for each setting that was given and has no effect.
    pub(super) warnings: Vec<String>,
    /// Whether the warnings have been logged. Clones share it.
    has_warned: Arc<Once>,
}

/// Leaves out the settings, which may hold a password.
impl fmt::Debug for Dsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dsn").field("hosts", &self.hosts).finish_non_exhaustive()
    }
}

/// Names the database and the hosts, and never the password.
impl fmt::Display for Dsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(|host| format!("{}:{}", host.name, host.port)).collect();
        write!(f, "database {} on {}", self.get("dbname").unwrap_or(DEFAULT_DATABASE), hosts.join(", "))
    }
}

/// Checks the variables when there is no DSN, and so the agent connects as each server's owner.
fn check_variables_without_dsn(environment: Environment) -> Result<(), DsnError> {
    let mut unused = Vec::new();
    for variable in keys::variables().chain(SESSION_VARIABLES) {
        let Some(value) = environment(variable) else { continue };
        let is_demand = match variable {
            "PGREQUIREAUTH" | "PGREQUIREPEER" => true,
            "PGCHANNELBINDING" | "PGGSSENCMODE" | "PGSSLCERTMODE" => value.eq_ignore_ascii_case("require"),
            _ => false,
        };
        if is_demand {
            return Err(DsnError::NeedsDsn(variable));
        }
        unused.push(variable);
    }
    if !unused.is_empty() {
        tracing::info!(
            "no DSN is given, so each server is reached by its socket as its owner, without {}",
            unused.join(", ")
        );
    }
    Ok(())
}

impl Dsn {
    /// The settings for the watched servers, or `None` if neither `text` nor the environment says
    /// where or as whom to connect.
    pub fn new(
        text: Option<&str>,
        environment: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, DsnError> {
        let non_empty = |name: &str| environment(name).filter(|value| !value.is_empty());
        if text.is_none() && ADDRESSING_VARIABLES.iter().all(|name| non_empty(name).is_none()) {
            check_variables_without_dsn(&non_empty)?;
            return Ok(None);
        }
        let mut dsn = Self::resolve(text.unwrap_or_default(), &non_empty)?;
        for (key, default) in [("target_session_attrs", "any"), ("load_balance_hosts", "disable")] {
            if dsn.get(key).is_some_and(|value| value != default) {
                dsn.note_no_effect(key, "the agent uses the first host that is a server it watches");
            }
        }
        for variable in SESSION_VARIABLES.into_iter().filter(|name| non_empty(name).is_some()) {
            dsn.warnings.push(format!("{variable} has no effect: the agent chooses its sessions' settings"));
        }
        Ok(Some(dsn))
    }

    /// The settings for the history database. The variables describe the watched servers, whose
    /// password must go nowhere else, so it takes only those that say where files are.
    pub fn for_warehouse(url: &str, environment: impl Fn(&str) -> Option<String>) -> Result<Self, DsnError> {
        let non_empty = |name: &str| environment(name).filter(|value| !value.is_empty());
        let files_only = |name: &str| if FILE_VARIABLES.contains(&name) { non_empty(name) } else { None };
        let mut dsn = Self::resolve(url, &files_only)?;
        let is_given = |variable: &str| {
            KEYS.iter().any(|key| key.variable == Some(variable) && dsn.get(key.name).is_some())
        };
        let unused: Vec<_> = keys::variables()
            .filter(|name| !FILE_VARIABLES.contains(name) && !ADDRESSING_VARIABLES.contains(name))
            .filter(|name| non_empty(name).is_some() && !is_given(name))
            .collect();
        if !unused.is_empty() {
            let unused = unused.join(", ");
            dsn.warnings.push(format!("--history does not take {unused}; put what it needs in its URL"));
        }
        Ok(dsn)
    }

    /// Merges and checks the settings.
    fn resolve(text: &str, environment: Environment) -> Result<Self, DsnError> {
        let mut dsn = Self {
            settings: settings::merge(text, environment)?,
            hosts: Vec::new(),
            ssl_mode: SslMode::Prefer,
            tls_versions: Vec::new(),
            connect_timeout: None,
            allowed_auth: AllowedAuth::ANY,
            trusted: Vec::new(),
            warnings: Vec::new(),
            has_warned: Arc::new(Once::new()),
        };
        for key in KEYS {
            dsn.validate(key)?;
        }
        dsn.hosts = hosts::list(&dsn.settings)?;
        dsn.ssl_mode = ssl_settings::mode(&dsn.settings)?;
        dsn.tls_versions = ssl_settings::versions(&dsn.settings)?;
        dsn.connect_timeout =
            dsn.positive("connect_timeout").map(|seconds| Duration::from_secs(seconds.into()));
        if let Some(list) = dsn.get("require_auth") {
            dsn.allowed_auth = AllowedAuth::parse(list)?;
        }
        if dsn.get("requirepeer").is_some() && !dsn.hosts.iter().all(Host::is_socket) {
            dsn.note_no_effect("requirepeer", "as in libpq, a host that is reached by TCP is not checked");
        }
        Ok(dsn)
    }

    /// Checks one key's value, if it has one. A choice is then spelled as libpq spells it.
    fn validate(&mut self, key: &ConnectionKey) -> Result<(), DsnError> {
        let Some(value) = self.settings.get_mut(key.name) else { return Ok(()) };
        match key.support {
            KeySupport::Text => {}
            KeySupport::Number => {
                if value.trim().parse::<u32>().is_err() {
                    return Err(DsnError::Value(key.name, "a whole number".into()));
                }
            }
            KeySupport::Choice(choices) => match keys::choose(choices, value) {
                Some(choice) => *value = choice.into(),
                None => return Err(DsnError::Value(key.name, format!("one of {}", choices.join(", ")))),
            },
            KeySupport::Limited(choices, why) => match keys::choose(choices, value) {
                Some(choice) => *value = choice.into(),
                None => return Err(DsnError::Unsupported(key.name, why)),
            },
            KeySupport::NoEffect(why) => self.note_no_effect(key.name, why),
            KeySupport::Refused(why) => return Err(DsnError::Unsupported(key.name, why)),
        }
        Ok(())
    }

    fn note_no_effect(&mut self, key: &str, why: &str) {
        self.warnings.push(format!("the DSN's {} has no effect: {why}", keys::describe(key)));
    }

    /// Logs the settings that have no effect, the first time that this or a clone of it is used.
    pub(super) fn warn_once(&self) {
        self.has_warned.call_once(|| {
            for warning in &self.warnings {
                tracing::warn!("{warning}");
            }
        });
    }

    /// A numeric setting, unless it is absent or 0. To libpq both mean the default.
    pub(super) fn positive(&self, key: &str) -> Option<u32> {
        self.get(key)?.trim().parse().ok().filter(|&number| number > 0)
    }

    /// The value of one of libpq's keys, if it has one.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.settings.get(key).map(String::as_str)
    }

    /// The file that `key` names, or else the one at `default` in the home directory if it exists.
    pub fn file(&self, key: &str, default: &str) -> Option<PathBuf> {
        if let Some(path) = self.get(key) {
            return Some(path.into());
        }
        let path = std::env::home_dir()?.join(default);
        path.exists().then_some(path)
    }
}
