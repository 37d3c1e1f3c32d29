//! The hosts that a DSN lists in `host`, `hostaddr` and `port`.

use std::{net::IpAddr, path::Path};

use crate::{error::DsnError, settings::ConnectionSettings};

const DEFAULT_PORT: u16 = 5432;

/// One place to try to connect to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    /// A name, an address or a socket directory.
    pub name: String,
    /// Its `hostaddr`, which is used in place of looking up the name.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Host {
    /// Whether it is reached by a Unix socket. An address beats the name, whatever that is.
    pub fn is_socket(&self) -> bool {
        self.name.starts_with('/') && self.address.is_none()
    }

    /// Makes a host of one item from each list.
    fn parse(name: Option<&str>, address: Option<&str>, port: Option<&str>) -> Result<Self, DsnError> {
        let name = name.or(address).unwrap_or_else(|| default_socket_directory()).to_owned();
        let address = address.map(str::parse).transpose();
        let address = address.map_err(|_| DsnError::Value("hostaddr", "a numeric address".into()))?;
        let port = port.map_or(Ok(DEFAULT_PORT), str::parse);
        let port = port.map_err(|_| DsnError::Value("port", "a number up to 65535".into()))?;
        Ok(Self { name, address, port })
    }
}

/// Where distributions' builds of libpq look for a socket, or else where PostgreSQL's own does.
fn default_socket_directory() -> &'static str {
    const DISTRIBUTIONS: &str = "/var/run/postgresql";
    if Path::new(DISTRIBUTIONS).is_dir() { DISTRIBUTIONS } else { "/tmp" }
}

/// An item of a list, unless it is missing or empty, which both mean the default.
fn item<'a>(list: &[&'a str], index: usize) -> Option<&'a str> {
    list.get(index).copied().filter(|item| !item.is_empty())
}

/// The hosts that the settings list. There is at least one.
pub fn list(settings: &ConnectionSettings) -> Result<Vec<Host>, DsnError> {
    let split = |key| settings.get(key).map_or(Vec::new(), |list| list.split(',').map(str::trim).collect());
    let names = split("host");
    let addresses = split("hostaddr");
    let ports = split("port");
    let count = names.len().max(addresses.len()).max(1);
    if ports.len() > 1 && ports.len() != count {
        return Err(DsnError::Value("port", "one port, or one for each host".into()));
    }
    let mut hosts = Vec::new();
    for index in 0..count {
        let port = item(&ports, if ports.len() == 1 { 0 } else { index });
        hosts.push(Host::parse(item(&names, index), item(&addresses, index), port)?);
    }
    Ok(hosts)
}
