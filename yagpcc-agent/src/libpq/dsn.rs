//! Connection settings, by libpq's conventions: a URL or `key=value` pairs, then `PG*` variables.
//!
//! tokio-postgres has a parser too, but it refuses the TLS keys and hides which keys were given.

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

use percent_encoding::percent_decode_str;

use super::tls::SslMode;

/// Each key, and the variable that stands in for it.
const KEYS: [(&str, &str); 15] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("dbname", "PGDATABASE"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    // Accepted and not needed: the host to use is the one that we watch.
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
];

/// Setting one of the first this many keys in the environment amounts to giving a DSN.
const ADDRESSING_KEYS: usize = 5;

const DEFAULT_PORT: u16 = 5432;

/// Where distributions' builds of libpq look, and where the project's own does.
fn default_socket_directory() -> String {
    Some("/var/run/postgresql").filter(|path| std::path::Path::new(path).is_dir()).unwrap_or("/tmp").into()
}

/// None of these repeats any of the DSN, since a misplaced password could be anywhere in it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DsnError {
    #[error("the DSN is neither postgres://user@host:port/database nor key=value pairs")]
    Syntax,
    #[error("the DSN's setting number {0} is unknown; the keys are {keys}", keys = KEYS.map(|key| key.0).join(", "))]
    UnknownKey(usize),
    #[error("the DSN's {0} is not valid: it must be {1}")]
    Value(&'static str, &'static str),
}

/// One place to try.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// A name, an address or a socket directory.
    pub name: String,
    pub address: Option<std::net::IpAddr>,
    pub port: u16,
}

#[derive(Clone)]
pub struct Dsn {
    settings: BTreeMap<&'static str, String>,
    pub hosts: Vec<Host>,
    pub ssl_mode: SslMode,
    pub connect_timeout: Option<Duration>,
    /// Users on this host, beside the server's owner, who may be sent the password.
    pub trusted: Vec<u32>,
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

fn url_pairs(url: &str) -> Option<Vec<(String, String)>> {
    let (url, query) = url.split_once('?').unwrap_or((url, ""));
    let (authority, database) = url.split_once('/').unwrap_or((url, ""));
    let (login, places) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = places
        .split(',')
        .map(|place| match place.strip_prefix('[').and_then(|place| place.split_once(']')) {
            Some((address, port)) => (address, port.trim_start_matches(':')),
            None => place.split_once(':').unwrap_or((place, "")),
        })
        .unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let fixed =
        [("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)];
    let fixed = fixed.into_iter().filter(|(_, value)| !value.is_empty()).map(Some);
    let pairs =
        fixed.chain(query.split('&').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('=')));
    pairs
        .map(|pair| Some((pair?.0.to_owned(), percent_decode_str(pair?.1).decode_utf8().ok()?.into_owned())))
        .collect()
}

fn keyword_pairs(mut rest: &str) -> Option<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !rest.trim().is_empty() {
        let (key, after) = rest.split_once('=')?;
        let mut characters = after.trim_start().chars();
        let quoted = characters.as_str().starts_with('\'') && characters.next().is_some();
        let mut value = String::new();
        loop {
            match characters.next() {
                None if quoted => return None,
                Some('\\') => value.extend(characters.next()),
                Some(next) if if quoted { next != '\'' } else { !next.is_whitespace() } => value.push(next),
                _ => break,
            }
        }
        pairs.push((key.trim().to_owned(), value));
        rest = characters.as_str();
    }
    Some(pairs)
}

impl Dsn {
    /// `None` if neither `text` nor the environment says where or as whom to connect.
    pub fn new(
        text: Option<&str>,
        environment: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, DsnError> {
        if text.is_none()
            && KEYS[..ADDRESSING_KEYS].iter().all(|(_, variable)| environment(variable).is_none())
        {
            return Ok(None);
        }
        let text = text.unwrap_or_default().trim();
        let url = text.strip_prefix("postgres://").or_else(|| text.strip_prefix("postgresql://"));
        let mut settings: BTreeMap<_, _> =
            KEYS.iter().filter_map(|&(key, variable)| Some((key, environment(variable)?))).collect();
        for (index, (key, value)) in url
            .map_or_else(|| keyword_pairs(text), url_pairs)
            .ok_or(DsnError::Syntax)?
            .into_iter()
            .enumerate()
        {
            let known = KEYS.iter().find(|known| known.0.eq_ignore_ascii_case(&key));
            settings.insert(known.ok_or(DsnError::UnknownKey(index + 1))?.0, value);
        }
        settings.retain(|_, value| !value.is_empty());

        let mut dsn = Self {
            settings,
            hosts: Vec::new(),
            ssl_mode: SslMode::Prefer,
            connect_timeout: None,
            trusted: Vec::new(),
        };
        dsn.hosts = dsn.list_hosts()?;
        if let Some(mode) = dsn.get("sslmode") {
            let modes = "disable, allow, prefer, require, verify-ca or verify-full";
            dsn.ssl_mode = SslMode::named(mode).ok_or(DsnError::Value("sslmode", modes))?;
        }
        if let Some(seconds) = dsn.get("connect_timeout") {
            let seconds: u32 =
                seconds.parse().map_err(|_| DsnError::Value("connect_timeout", "whole seconds"))?;
            dsn.connect_timeout = (seconds > 0).then(|| Duration::from_secs(seconds.into()));
        }
        Ok(Some(dsn))
    }

    fn list_hosts(&self) -> Result<Vec<Host>, DsnError> {
        let list = |key| self.get(key).map_or(Vec::new(), |list| list.split(',').map(str::trim).collect());
        let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
        let count = names.len().max(addresses.len()).max(1);
        if ports.len() > 1 && ports.len() != count {
            return Err(DsnError::Value("port", "one port, or one for each host"));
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
                address: address.transpose().map_err(|_| DsnError::Value("hostaddr", "a numeric address"))?,
                port: port
                    .transpose()
                    .map_err(|_| DsnError::Value("port", "a number up to 65535"))?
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

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Dsn, DsnError> {
        let environment = |name: &str| (name == "PGUSER").then(|| "from_environment".to_owned());
        Dsn::new(Some(text), environment).map(Option::unwrap)
    }

    #[test]
    fn both_forms_give_the_same_settings() {
        for text in [
            "postgresql://:p%40%20'x@a:1,[::1],%2Ftmp:3/d?sslmode=VERIFY-FULL",
            "host=a,::1,/tmp port = 1,,3 password='p@ \\'x' DBNAME=d sslmode=verify-full\r\n",
        ] {
            let dsn = parse(text).unwrap();
            let hosts: Vec<_> = dsn.hosts.iter().map(|host| (&*host.name, host.port)).collect();
            assert_eq!(hosts, [("a", 1), ("::1", 5432), ("/tmp", 3)]);
            let settings = ["user", "password", "dbname"].map(|key| dsn.get(key).unwrap());
            assert_eq!((settings, dsn.ssl_mode), (["from_environment", "p@ 'x", "d"], SslMode::VerifyFull));
            assert!(!format!("{dsn:?}").contains("p@"));
        }
        assert!(Dsn::new(None, |_| None).unwrap().is_none());
    }

    #[test]
    fn errors_name_the_cause_and_never_the_text() {
        for (text, expected) in [
            ("hunter2", "neither"),
            ("mysql://u:hunter2@h", "neither"),
            ("password='hunter2", "neither"),
            ("password=a hunter2=b", "number 2 is unknown"),
            ("postgres://u:hunter2/d", "port"),
            ("host=a,b,c port=1,2", "one for each host"),
            ("sslmode=hunter2", "verify-full"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{text}: {error}");
        }
    }
}
