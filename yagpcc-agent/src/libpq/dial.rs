//! Opens a connection as a DSN says, to whichever server is there.

use std::{error::Error, io, net::SocketAddr, time::Duration};

use nix::{
    sys::socket::{setsockopt, sockopt::KeepAlive},
    unistd::{Uid, User, geteuid},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream, lookup_host},
};
use tokio_postgres::{Client, Config, config, error::SqlState, tls::MakeTlsConnect};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{
    Dsn, Expected,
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

/// Whether the server is starting, stopping or full.
pub fn is_busy(error: &tokio_postgres::Error) -> bool {
    let busy = [SqlState::CANNOT_CONNECT_NOW, SqlState::TOO_MANY_CONNECTIONS, SqlState::ADMIN_SHUTDOWN];
    error.code().is_some_and(|code| busy.contains(code))
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("{}", describe(.0))]
    Postgres(#[from] tokio_postgres::Error),
    #[error("error connecting to server: {0}")]
    Io(#[from] io::Error),
    #[error("{0}")]
    Tls(String),
    /// Nothing has been sent.
    #[error(
        "what listens there belongs to uid {0}, and the server does not; if it is a pooler or a forwarder of yours, pass --server-user for both uids"
    )]
    Stranger(u32),
}

/// `host` is what a certificate must name.
async fn log_in(
    config: &Config,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    (host, mut tls): (&str, MakeRustlsConnect),
) -> Result<Client, DialError> {
    fn for_stream<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        _: &S,
        host: &str,
        tls: &mut MakeRustlsConnect,
    ) -> Result<<MakeRustlsConnect as MakeTlsConnect<S>>::TlsConnect, DialError> {
        MakeTlsConnect::<S>::make_tls_connect(tls, host).map_err(|error| DialError::Tls(error.to_string()))
    }
    let tls = for_stream(&stream, host, &mut tls)?;
    let (client, connection) = config.connect_raw(stream, tls).await?;
    tokio::spawn(connection);
    Ok(client)
}

/// The stream is our own, so that we can see whose it is before a word is said.
async fn connect(
    config: &Config,
    host: &Host,
    tls: &MakeRustlsConnect,
    expected: Option<Expected<'_>>,
) -> Result<Client, DialError> {
    let (name, port) = (&*host.name, host.port);
    if name.starts_with('/') && host.address.is_none() {
        let stream = UnixStream::connect(format!("{name}/.s.PGSQL.{port}")).await?;
        return match expected.map(|it| it.stranger_on_socket(&stream, port)).transpose()?.flatten() {
            Some(uid) => Err(DialError::Stranger(uid)),
            None => log_in(config, stream, ("localhost", tls.clone())).await,
        };
    }
    let addresses: Vec<SocketAddr> = match host.address {
        Some(address) => vec![(address, port).into()],
        None => lookup_host((name, port)).await?.collect(),
    };
    let mut outcome = Err(io::Error::other("its name has no address").into());
    for address in addresses {
        let attempt = async {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            // Without it, a server that vanishes in the middle of a reply would hold the socket for good.
            setsockopt(&stream, KeepAlive, &true).map_err(io::Error::from)?;
            if let Some(expected) = expected
                && let Some(uid) = expected.stranger_on_port(&stream).await?
            {
                return Err(DialError::Stranger(uid));
            }
            log_in(config, stream, (name, tls.clone())).await
        };
        match (attempt.await, &outcome) {
            (Ok(client), _) => return Ok(client),
            (Err(DialError::Io(_)), Err(DialError::Postgres(_) | DialError::Stranger(_))) => {}
            (failure, _) => outcome = failure,
        }
    }
    outcome
}

pub fn user_name(uid: Uid) -> Option<String> {
    User::from_uid(uid).ok().flatten().map(|user| user.name)
}

pub async fn open(
    dsn: &Dsn,
    host: &Host,
    database: Option<&str>,
    options: Option<String>,
    expected: Option<Expected<'_>>,
) -> Result<Client, DialError> {
    let user = dsn.get("user").map(str::to_owned).or_else(|| user_name(geteuid())).unwrap_or_default();
    let database = database.or(dsn.get("dbname")).unwrap_or(DEFAULT_DATABASE);
    let (name, port, on_socket) = (&*host.name, host.port, host.name.starts_with('/'));

    let mut config = Config::new();
    config.user(&user).dbname(database).application_name(dsn.get("application_name").unwrap_or(APPLICATION));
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
    let (tls, mut failures) = (tls::connector(dsn).map_err(DialError::Tls)?, Vec::new());
    for &mode in modes {
        match connect(config.ssl_mode(mode), host, &tls, expected).await {
            Ok(client) => return Ok(client),
            Err(error) => failures.push(error),
        }
    }
    // The server's own word says more than a refused handshake does.
    let is_its_word =
        |error: &DialError| matches!(error, DialError::Postgres(it) if it.as_db_error().is_some());
    Err(failures.swap_remove(failures.iter().position(is_its_word).unwrap_or(failures.len() - 1)))
}

/// To the first of its hosts that takes us. `options` go after the DSN's own.
pub async fn connect_anywhere(dsn: &Dsn, options: &str) -> Result<Client, String> {
    let (options, mut failures) =
        (format!("{} {options}", dsn.get("options").unwrap_or_default()), Vec::new());
    for host in &dsn.hosts {
        let attempt = open(dsn, host, None, Some(options.clone()), None);
        failures.push(
            match tokio::time::timeout(dsn.connect_timeout.unwrap_or(CONNECT_TIMEOUT), attempt).await {
                Ok(Ok(client)) => return Ok(client),
                Ok(Err(why)) => why.to_string(),
                Err(_) => format!("{} did not answer in time", host.name),
            },
        );
    }
    Err(failures.join("; "))
}
