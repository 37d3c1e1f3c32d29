//! Opens a connection as a DSN says, to whichever server is there.

use std::{error::Error, time::Duration};

use nix::unistd::{Uid, User, geteuid};
use tokio_postgres::{Client, Config, config, error::SqlState};

use super::{
    ConnectError, Dsn,
    dsn::Host,
    passfile,
    tls::{self, SslMode},
};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
pub const DEFAULT_DATABASE: &str = "postgres";
pub const APPLICATION: &str = "yagpcc";

/// An error with its causes, in one line.
pub fn describe(error: &tokio_postgres::Error) -> String {
    if let Some(from_server) = error.as_db_error() {
        return from_server.message().to_owned();
    }
    let causes = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

pub fn classify(error: &tokio_postgres::Error, otherwise: fn(String) -> ConnectError) -> ConnectError {
    let busy = [SqlState::CANNOT_CONNECT_NOW, SqlState::TOO_MANY_CONNECTIONS, SqlState::ADMIN_SHUTDOWN];
    if error.code().is_some_and(|code| busy.contains(code)) {
        ConnectError::Busy(describe(error))
    } else {
        otherwise(describe(error))
    }
}

pub fn user_name(uid: Uid) -> Option<String> {
    User::from_uid(uid).ok().flatten().map(|user| user.name)
}

pub async fn open(
    dsn: &Dsn,
    host: &Host,
    database: Option<&str>,
    options: Option<String>,
) -> Result<Client, ConnectError> {
    let user = dsn.get("user").map(str::to_owned).or_else(|| user_name(geteuid())).unwrap_or_default();
    let database = database.or(dsn.get("dbname")).unwrap_or(DEFAULT_DATABASE);
    let (name, port, on_socket) = (&*host.name, host.port, host.name.starts_with('/'));

    let mut config = Config::new();
    config
        .host(name)
        .port(port)
        .user(&user)
        .dbname(database)
        .application_name(dsn.get("application_name").unwrap_or(APPLICATION));
    if let Some(address) = host.address {
        config.hostaddr(address);
    }
    if let Some(options) = options {
        config.options(options);
    }
    let from_file = || {
        let (path, port) = (dsn.file("passfile", ".pgpass")?, port.to_string());
        let mut names = [name].into_iter().chain(on_socket.then_some("localhost"));
        names.find_map(|name| passfile::look_up(&path, [name, &port, database, &user]))
    };
    if let Some(password) = dsn.get("password").map(str::to_owned).or_else(from_file) {
        config.password(password);
    }

    let (plain, encrypted) = (config::SslMode::Disable, config::SslMode::Require);
    let modes: &[_] = match dsn.ssl_mode {
        _ if on_socket => &[plain],
        SslMode::Disable => &[plain],
        SslMode::Allow => &[plain, encrypted],
        SslMode::Prefer => &[encrypted, plain],
        _ => &[encrypted],
    };
    let tls = tls::connector(dsn).map_err(ConnectError::Dsn)?;
    let mut failures = Vec::new();
    for &mode in modes {
        match config.ssl_mode(mode).connect(tls.clone()).await {
            Ok((client, connection)) => {
                tokio::spawn(connection);
                return Ok(client);
            }
            Err(error) => failures.push(error),
        }
    }
    // The server's own word says more than a refused handshake does.
    let telling = failures.iter().find(|error| error.as_db_error().is_some()).or(failures.last());
    Err(telling.map_or(ConnectError::Elsewhere, |error| classify(error, ConnectError::Dsn)))
}

/// To the first of its hosts that takes us. `options` go after the DSN's own.
pub async fn connect_anywhere(dsn: &Dsn, options: &str) -> Result<Client, String> {
    let (options, mut failures) =
        (format!("{} {options}", dsn.get("options").unwrap_or_default()), Vec::new());
    for host in &dsn.hosts {
        let attempt = open(dsn, host, None, Some(options.clone()));
        failures.push(
            match tokio::time::timeout(dsn.connect_timeout.unwrap_or(CONNECT_TIMEOUT), attempt).await {
                Ok(Ok(client)) => return Ok(client),
                Ok(Err(ConnectError::Dsn(why))) => why,
                Ok(Err(other)) => other.to_string(),
                Err(_) => format!("{} did not answer in time", host.name),
            },
        );
    }
    Err(failures.join("; "))
}
