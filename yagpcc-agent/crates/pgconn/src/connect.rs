//! Opens a connection as a DSN says, to whichever server is there.

use std::time::Duration;

use nix::unistd::geteuid;
use tokio_postgres::{
    Client, Config,
    config::{ChannelBinding, SslNegotiation},
};
use yagpcc_model::{Login, Timestamp};

use crate::{
    attempt::{Encryption, LoginAttempt, in_trial_order, user_name},
    backend::identify_backend,
    dsn::{DEFAULT_DATABASE, Dsn},
    error::DialError,
    hosts::Host,
    passfile::{self, PasswordKey},
    peer::Expected,
    session_attrs,
    ssl_settings::SslMode,
};

/// How long a host has to answer, unless the DSN has a `connect_timeout`.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Looks in the password file. As in libpq, a Unix socket also matches the host `localhost`.
fn password_from_file(dsn: &Dsn, host: &Host, database: &str, user: &str) -> Option<String> {
    let path = dsn.file("passfile", ".pgpass")?;
    let key = PasswordKey { host: &host.name, port: host.port, database, user };
    let password = passfile::look_up(&path, key);
    if password.is_none() && host.is_socket() {
        return passfile::look_up(&path, PasswordKey { host: "localhost", ..key });
    }
    password
}

fn login_config(dsn: &Dsn, host: &Host, database: Option<&str>, options: Option<String>) -> Config {
    let user = dsn.get("user").map(str::to_owned).or_else(|| user_name(geteuid())).unwrap_or_default();
    let database = database.or(dsn.get("dbname")).unwrap_or(DEFAULT_DATABASE);
    let application = dsn.get("application_name").or(dsn.get("fallback_application_name"));

    let mut config = Config::new();
    config.user(&user).dbname(database).application_name(application.unwrap_or(Login::AGENT_APPLICATION));
    if let Some(options) = options {
        config.options(options);
    }
    let password = dsn.get("password").map(str::to_owned);
    if let Some(password) = password.or_else(|| password_from_file(dsn, host, database, &user)) {
        config.password(password);
    }
    config.channel_binding(match dsn.get("channel_binding") {
        Some("require") => ChannelBinding::Require,
        Some("disable") => ChannelBinding::Disable,
        _ => ChannelBinding::Prefer,
    });
    if dsn.get("sslnegotiation") == Some("direct") {
        config.ssl_negotiation(SslNegotiation::Direct);
    }
    config
}

/// The kinds of connection that `sslmode` allows, in the order to try them in.
fn encryptions(dsn: &Dsn, host: &Host) -> &'static [Encryption] {
    match dsn.ssl_mode {
        _ if host.is_socket() => &[Encryption::Plain],
        SslMode::Disable => &[Encryption::Plain],
        // There is no channel to bind without TLS.
        _ if dsn.get("channel_binding") == Some("require") => &[Encryption::Tls],
        SslMode::Allow => &[Encryption::Plain, Encryption::Tls],
        SslMode::Prefer => &[Encryption::Tls, Encryption::Plain],
        SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => &[Encryption::Tls],
    }
}

/// Connects to one host.
///
/// `database` overrides the DSN's, and `options` are sent in place of the DSN's. With `expected`,
/// nothing is sent to a listener on this host that belongs to a user who is not trusted.
pub async fn open(
    dsn: &Dsn,
    host: &Host,
    database: Option<&str>,
    options: Option<String>,
    expected: Option<Expected<'_>>,
) -> Result<Client, DialError> {
    dsn.warn_once();
    let config = login_config(dsn, host, database, options);
    let mut failures = Vec::new();
    for &encryption in encryptions(dsn, host) {
        let attempt = LoginAttempt { dsn, host, config: &config, encryption, expected };
        match attempt.connect().await {
            Ok(client) => return Ok(client),
            // Neither a bad file nor an unmet demand is a reason to go on without TLS.
            Err(error @ (DialError::Tls(_) | DialError::Unmet(_))) => return Err(error),
            Err(error) => failures.push(error),
        }
    }
    // The server's own word says more than a refused handshake does.
    let is_from_server =
        |error: &DialError| matches!(error, DialError::Postgres(cause) if cause.as_db_error().is_some());
    let index = failures.iter().position(is_from_server).unwrap_or(failures.len() - 1);
    Err(failures.swap_remove(index))
}

/// Connects to the first host that accepts the login and is what `target_session_attrs` asks for.
/// `options` go after the DSN's own. `claim` gets the pid and the start of each backend that is tried,
/// before any other statement runs there.
pub async fn connect_anywhere(
    dsn: &Dsn,
    options: &str,
    claim: impl Fn(i32, Timestamp),
) -> Result<Client, String> {
    let options = format!("{} {options}", dsn.get("options").unwrap_or_default());
    let time_limit = dsn.connect_timeout.unwrap_or(CONNECT_TIMEOUT);
    let hosts = in_trial_order(dsn, &dsn.hosts);
    let mut failures = Vec::new();
    for wanted in session_attrs::passes(dsn) {
        failures.clear();
        for host in &hosts {
            let attempt = async {
                let client = open(dsn, host, None, Some(options.clone()), None).await?;
                if let (pid, Some(started)) = identify_backend(&client).await? {
                    claim(pid, started);
                }
                wanted.check(&client).await?;
                Ok::<_, DialError>(client)
            };
            let why = match Box::pin(tokio::time::timeout(time_limit, attempt)).await {
                Ok(Ok(client)) => return Ok(client),
                Ok(Err(error)) => error.to_string(),
                Err(_) => "it did not answer in time".into(),
            };
            failures.push(format!("{}:{}: {why}", host.name, host.port));
        }
    }
    Err(failures.join("; "))
}
