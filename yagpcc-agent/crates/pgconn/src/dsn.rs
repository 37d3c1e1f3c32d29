//! Connection settings, by libpq's conventions: the DSN first, then its service, then the `PG*` variables.

use std::{
    collections::BTreeMap,
    fmt,
    path::PathBuf,
    sync::{Arc, Once},
    time::Duration,
};

use crate::{
    conninfo, keys,
    keys::{KEYS, Key, Support},
    require_auth::AllowedAuth,
    service, tls,
    tls::SslMode,
};

/// Setting one of these variables amounts to giving a DSN.
const ADDRESSING_VARIABLES: [&str; 6] =
    ["PGHOST", "PGHOSTADDR", "PGPORT", "PGUSER", "PGPASSWORD", "PGSERVICE"];

/// The variables that say where files are. A warehouse's URL takes no others.
const FILE_VARIABLES: [&str; 3] = ["PGPASSFILE", "PGSERVICEFILE", "PGSYSCONFDIR"];

/// These variables have no key. libpq sends them to the server as settings.
const SESSION_VARIABLES: [&str; 3] = ["PGDATESTYLE", "PGTZ", "PGGEQO"];

const DEFAULT_PORT: u16 = 5432;

/// Looks up an environment variable.
pub(super) type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Where distributions' builds of libpq look, and where the project's own does.
fn default_socket_directory() -> String {
    Some("/var/run/postgresql").filter(|path| std::path::Path::new(path).is_dir()).unwrap_or("/tmp").into()
}

/// None of these repeats any of the DSN, since a misplaced password could be anywhere in it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DsnError {
    #[error("the DSN is neither postgres://user@host:port/database nor key=value pairs")]
    Syntax,
    #[error("the DSN's setting number {0} is unknown; the keys are those of libpq")]
    UnknownKey(usize),
    #[error("the DSN's {name} is not valid: it must be {1}", name = keys::describe(.0))]
    Value(&'static str, String),
    #[error("the DSN's {name} is not supported: {1}", name = keys::describe(.0))]
    Unsupported(&'static str, &'static str),
    #[error("the DSN's service (PGSERVICE) cannot be used: {0}")]
    Service(String),
    #[error(
        "{0} is set, and a connection as the server's owner cannot meet it; unset it, or pass --dsn with a role that can"
    )]
    NeedsDsn(&'static str),
}

/// One place to try.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    /// A name, an address or a socket directory.
    pub name: String,
    pub address: Option<std::net::IpAddr>,
    pub port: u16,
}

impl Host {
    /// Whether it is reached by a Unix socket. An address beats the name, whatever that is.
    pub fn is_socket(&self) -> bool {
        self.name.starts_with('/') && self.address.is_none()
    }
}

#[derive(Clone)]
pub struct Dsn {
    settings: BTreeMap<&'static str, String>,
    pub hosts: Vec<Host>,
    pub ssl_mode: SslMode,
    pub connect_timeout: Option<Duration>,
    pub(super) allowed_auth: AllowedAuth,
    /// Users on this host, beside the server's owner, who may be sent the password.
    pub trusted: Vec<u32>,
    /// A sentence for each setting that was given and has no effect.
    pub(super) warnings: Vec<String>,
    has_warned: Arc<Once>,
}

impl fmt::Debug for Dsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dsn").field("hosts", &self.hosts).finish_non_exhaustive()
    }
}

/// Without its password.
impl fmt::Display for Dsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(|host| format!("{}:{}", host.name, host.port)).collect();
        write!(
            f,
            "database {} on {}",
            self.get("dbname").unwrap_or(super::dial::DEFAULT_DATABASE),
            hosts.join(", ")
        )
    }
}

/// The DSN's own settings, with libpq's older spellings translated.
fn written_settings(text: &str) -> Result<BTreeMap<&'static str, String>, DsnError> {
    let mut settings = BTreeMap::new();
    for (index, (name, value)) in conninfo::parse(text).ok_or(DsnError::Syntax)?.into_iter().enumerate() {
        match (&*name, &*value) {
            ("ssl", "true") => settings.insert("sslmode", "require".into()),
            ("requiressl", value) if value.starts_with('1') => settings.insert("sslmode", "require".into()),
            ("requiressl", _) => settings.insert("sslmode", "prefer".into()),
            _ => settings.insert(keys::find(&name).ok_or(DsnError::UnknownKey(index + 1))?.name, value),
        };
    }
    Ok(settings)
}

/// Every setting that has a value, from the strongest source that has its key.
fn merged_settings(text: &str, environment: Environment) -> Result<BTreeMap<&'static str, String>, DsnError> {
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
    settings.retain(|_, value| !value.is_empty());
    if environment("PGREQUIRESSL").is_some_and(|value| value.starts_with('1')) {
        settings.entry("sslmode").or_insert_with(|| "require".into());
    }
    Ok(settings)
}

/// Checks the variables when there is no DSN, and so the agent connects as each server's owner.
fn check_variables_without_dsn(environment: Environment) -> Result<(), DsnError> {
    let mut unused = Vec::new();
    for variable in keys::variables().chain(SESSION_VARIABLES) {
        let Some(value) = environment(variable) else { continue };
        let is_demand = matches!(variable, "PGREQUIREAUTH" | "PGREQUIREPEER")
            || (matches!(variable, "PGCHANNELBINDING" | "PGGSSENCMODE" | "PGSSLCERTMODE")
                && value.eq_ignore_ascii_case("require"));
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

    fn resolve(text: &str, environment: Environment) -> Result<Self, DsnError> {
        let mut dsn = Self {
            settings: merged_settings(text, environment)?,
            hosts: Vec::new(),
            ssl_mode: SslMode::Prefer,
            connect_timeout: None,
            allowed_auth: AllowedAuth::ANY,
            trusted: Vec::new(),
            warnings: Vec::new(),
            has_warned: Arc::new(Once::new()),
        };
        for key in KEYS {
            dsn.validate(key)?;
        }
        dsn.hosts = dsn.list_hosts()?;
        dsn.ssl_mode = tls::mode(&dsn)?;
        tls::versions(&dsn)?;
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
    fn validate(&mut self, key: &Key) -> Result<(), DsnError> {
        let Some(value) = self.settings.get_mut(key.name) else { return Ok(()) };
        match key.support {
            Support::Text => {}
            Support::Number => {
                if value.trim().parse::<u32>().is_err() {
                    return Err(DsnError::Value(key.name, "a whole number".into()));
                }
            }
            Support::Choice(choices) => match keys::choose(choices, value) {
                Some(choice) => *value = choice.into(),
                None => return Err(DsnError::Value(key.name, format!("one of {}", choices.join(", ")))),
            },
            Support::Limited(choices, why) => match keys::choose(choices, value) {
                Some(choice) => *value = choice.into(),
                None => return Err(DsnError::Unsupported(key.name, why)),
            },
            Support::NoEffect(why) => self.note_no_effect(key.name, why),
            Support::Refused(why) => return Err(DsnError::Unsupported(key.name, why)),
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

    fn list_hosts(&self) -> Result<Vec<Host>, DsnError> {
        let list = |key| self.get(key).map_or(Vec::new(), |list| list.split(',').map(str::trim).collect());
        let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
        let count = names.len().max(addresses.len()).max(1);
        if ports.len() > 1 && ports.len() != count {
            return Err(DsnError::Value("port", "one port, or one for each host".into()));
        }
        let host = |index: usize| {
            let given = |list: &[&str], index: usize| {
                list.get(index).filter(|item| !item.is_empty()).map(ToString::to_string)
            };
            let port = given(&ports, if ports.len() == 1 { 0 } else { index }).map(|port| port.parse());
            let address = given(&addresses, index).map(|address| address.parse());
            Ok(Host {
                name: given(&names, index)
                    .or_else(|| given(&addresses, index))
                    .unwrap_or_else(default_socket_directory),
                address: address
                    .transpose()
                    .map_err(|_| DsnError::Value("hostaddr", "a numeric address".into()))?,
                port: port
                    .transpose()
                    .map_err(|_| DsnError::Value("port", "a number up to 65535".into()))?
                    .unwrap_or(DEFAULT_PORT),
            })
        };
        (0..count).map(host).collect()
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.settings.get(key).map(String::as_str)
    }

    /// The file that `key` names, or else the one at `default` in the home directory if it exists.
    pub fn file(&self, key: &str, default: &str) -> Option<PathBuf> {
        self.get(key)
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(default)).filter(|path| path.exists()))
    }
}
