//! Opens a connection as a DSN says, to whichever server is there.

use std::{
    error::Error,
    hash::{BuildHasher, RandomState},
    io,
    net::SocketAddr,
    time::Duration,
};

use nix::unistd::{Uid, User, geteuid};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream, lookup_host},
};
use tokio_postgres::{
    Client, Config, NoTls,
    config::{self, ChannelBinding, SslNegotiation},
    error::SqlState,
    tls::MakeTlsConnect,
};
use yagpcc_model::Timestamp;

use crate::{
    Dsn, Expected,
    dsn::Host,
    identify_backend, passfile, require_auth,
    require_auth::{CheckedStream, CheckedTls},
    session_attrs, tls,
    tls::SslMode,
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
    /// The server is not what `require_auth`, `requirepeer` or `target_session_attrs` asks for.
    #[error("{0}")]
    Unmet(String),
    /// Nothing has been sent.
    #[error(
        "what listens there belongs to uid {0}, and the server does not; if it is a pooler or a forwarder of yours, pass --server-user for both uids"
    )]
    Stranger(u32),
}

/// How one attempt protects its traffic.
#[derive(Clone, Copy)]
enum Transport {
    Plain,
    Tls,
}

/// One attempt to log in at one host.
struct Attempt<'a> {
    dsn: &'a Dsn,
    host: &'a Host,
    config: &'a Config,
    transport: Transport,
    expected: Option<Expected<'a>>,
}

/// Applies the `keepalives` settings and `tcp_user_timeout`.
fn configure_socket(stream: &TcpStream, dsn: &Dsn) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let socket = SockRef::from(stream);
    if let Some(milliseconds) = dsn.positive("tcp_user_timeout") {
        socket.set_tcp_user_timeout(Some(Duration::from_millis(milliseconds.into())))?;
    }
    if dsn.get("keepalives").is_some() && dsn.positive("keepalives").is_none() {
        return Ok(());
    }
    // Without it, a server that vanishes in the middle of a reply would hold the socket for good.
    let mut keepalive = TcpKeepalive::new();
    if let Some(seconds) = dsn.positive("keepalives_idle") {
        keepalive = keepalive.with_time(Duration::from_secs(seconds.into()));
    }
    if let Some(seconds) = dsn.positive("keepalives_interval") {
        keepalive = keepalive.with_interval(Duration::from_secs(seconds.into()));
    }
    if let Some(count) = dsn.positive("keepalives_count") {
        keepalive = keepalive.with_retries(count);
    }
    socket
        .set_tcp_keepalive(&keepalive)
        .map_err(|error| io::Error::other(format!("the keepalives settings are out of range: {error}")))
}

fn login_failure(error: tokio_postgres::Error) -> DialError {
    match require_auth::refusal(&error) {
        Some(refusal) => DialError::Unmet(refusal),
        None => DialError::Postgres(error),
    }
}

/// The items in the order to try them in, which `load_balance_hosts=random` shuffles.
fn in_trial_order<T: std::hash::Hash>(dsn: &Dsn, items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    if dsn.get("load_balance_hosts") == Some("random") {
        let random = RandomState::new();
        items.sort_by_key(|item| random.hash_one(item));
    }
    items
}

impl Attempt<'_> {
    /// The name that the server's certificate must have.
    fn server_name(&self) -> String {
        match self.host.address {
            Some(address) if self.host.name.starts_with('/') => address.to_string(),
            _ => self.host.name.clone(),
        }
    }

    async fn log_in<S>(&self, stream: S) -> Result<Client, DialError>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let mut config = self.config.clone();
        let allowed = self.dsn.allowed_auth;
        match self.transport {
            Transport::Plain => {
                config.ssl_mode(config::SslMode::Disable);
                let login = config.connect_raw(CheckedStream::new(stream, allowed), NoTls);
                let (client, connection) = login.await.map_err(login_failure)?;
                tokio::spawn(connection);
                Ok(client)
            }
            Transport::Tls => {
                config.ssl_mode(config::SslMode::Require);
                let mut connector = tls::connector(self.dsn).map_err(DialError::Tls)?;
                let tls = MakeTlsConnect::<S>::make_tls_connect(&mut connector, &self.server_name())
                    .map_err(|error| DialError::Tls(error.to_string()))?;
                let login = config.connect_raw(stream, CheckedTls { tls, allowed });
                let (client, connection) = login.await.map_err(login_failure)?;
                tokio::spawn(connection);
                Ok(client)
            }
        }
    }

    async fn on_socket(&self) -> Result<Client, DialError> {
        let Host { name, port, .. } = self.host;
        let stream = UnixStream::connect(format!("{name}/.s.PGSQL.{port}")).await?;
        if let Some(expected) = self.expected
            && let Some(uid) = expected.stranger_on_socket(&stream, *port)?
        {
            return Err(DialError::Stranger(uid));
        }
        if let Some(required) = self.dsn.get("requirepeer") {
            let uid = stream.peer_cred()?.uid();
            if user_name(uid.into()).as_deref() != Some(required) {
                return Err(DialError::Unmet(format!(
                    "the socket belongs to uid {uid}, which is not the user that requirepeer names"
                )));
            }
        }
        self.log_in(stream).await
    }

    async fn on_port(&self, address: SocketAddr) -> Result<Client, DialError> {
        let stream = TcpStream::connect(address).await?;
        configure_socket(&stream, self.dsn)?;
        if let Some(expected) = self.expected
            && let Some(uid) = expected.stranger_on_port(&stream).await?
        {
            return Err(DialError::Stranger(uid));
        }
        self.log_in(stream).await
    }

    /// The stream is our own, so that we can see whose it is before a word is said.
    async fn connect(&self) -> Result<Client, DialError> {
        if self.host.is_socket() {
            return self.on_socket().await;
        }
        let addresses = match self.host.address {
            Some(address) => vec![(address, self.host.port).into()],
            None => in_trial_order(self.dsn, lookup_host((&*self.host.name, self.host.port)).await?),
        };
        let mut outcome = Err(io::Error::other("its name has no address").into());
        for address in addresses {
            match (self.on_port(address).await, &outcome) {
                (Ok(client), _) => return Ok(client),
                (
                    Err(DialError::Io(_)),
                    Err(DialError::Postgres(_) | DialError::Stranger(_) | DialError::Unmet(_)),
                ) => {}
                (failure, _) => outcome = failure,
            }
        }
        outcome
    }
}

pub fn user_name(uid: Uid) -> Option<String> {
    User::from_uid(uid).ok().flatten().map(|user| user.name)
}

fn login_config(dsn: &Dsn, host: &Host, database: Option<&str>, options: Option<String>) -> Config {
    let user = dsn.get("user").map(str::to_owned).or_else(|| user_name(geteuid())).unwrap_or_default();
    let database = database.or(dsn.get("dbname")).unwrap_or(DEFAULT_DATABASE);
    let application = dsn.get("application_name").or(dsn.get("fallback_application_name"));

    let mut config = Config::new();
    config.user(&user).dbname(database).application_name(application.unwrap_or(APPLICATION));
    if let Some(options) = options {
        config.options(options);
    }
    let from_file = || {
        let path = dsn.file("passfile", ".pgpass")?;
        let port = host.port.to_string();
        let mut names = [&*host.name].into_iter().chain(host.is_socket().then_some("localhost"));
        names.find_map(|name| passfile::look_up(&path, [name, &port, database, &user]))
    };
    if let Some(password) = dsn.get("password").map(str::to_owned).or_else(from_file) {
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

/// The transports to try, in order.
fn transports(dsn: &Dsn, host: &Host) -> &'static [Transport] {
    match dsn.ssl_mode {
        _ if host.is_socket() => &[Transport::Plain],
        SslMode::Disable => &[Transport::Plain],
        // There is no channel to bind without TLS.
        _ if dsn.get("channel_binding") == Some("require") => &[Transport::Tls],
        SslMode::Allow => &[Transport::Plain, Transport::Tls],
        SslMode::Prefer => &[Transport::Tls, Transport::Plain],
        SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => &[Transport::Tls],
    }
}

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
    for &transport in transports(dsn, host) {
        let attempt = Attempt { dsn, host, config: &config, transport, expected };
        match attempt.connect().await {
            Ok(client) => return Ok(client),
            // Neither a bad file nor an unmet demand is a reason to go on without TLS.
            Err(error @ (DialError::Tls(_) | DialError::Unmet(_))) => return Err(error),
            Err(error) => failures.push(error),
        }
    }
    // The server's own word says more than a refused handshake does.
    let is_its_word =
        |error: &DialError| matches!(error, DialError::Postgres(it) if it.as_db_error().is_some());
    Err(failures.swap_remove(failures.iter().position(is_its_word).unwrap_or(failures.len() - 1)))
}

/// Connects to the first host that takes us and is what `target_session_attrs` asks for.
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn dsn(text: &str) -> Dsn {
        Dsn::new(Some(text), |_| None).unwrap().unwrap()
    }

    #[tokio::test]
    async fn the_keepalive_settings_reach_the_socket() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let configured = async |settings: &str| {
            let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            configure_socket(&stream, &dsn(settings)).unwrap();
            stream
        };
        assert!(SockRef::from(&configured("").await).keepalive().unwrap());
        assert!(!SockRef::from(&configured("keepalives=0").await).keepalive().unwrap());

        let stream = configured(
            "keepalives_idle=11 keepalives_interval=12 keepalives_count=13 tcp_user_timeout=14000",
        )
        .await;
        let socket = SockRef::from(&stream);
        assert_eq!(socket.tcp_keepalive_time().unwrap().as_secs(), 11);
        assert_eq!(socket.tcp_keepalive_interval().unwrap().as_secs(), 12);
        assert_eq!(socket.tcp_keepalive_retries().unwrap(), 13);
        assert_eq!(socket.tcp_user_timeout().unwrap(), Some(Duration::from_secs(14)));
    }

    #[test]
    fn hosts_are_shuffled_only_on_request() {
        let orders = |settings: &str| {
            let dsn = dsn(settings);
            (0..100).map(|_| in_trial_order(&dsn, ["a", "b"]).concat()).collect::<BTreeSet<_>>()
        };
        assert_eq!(Vec::from_iter(orders("")), ["ab"]);
        assert_eq!(Vec::from_iter(orders("load_balance_hosts=random")), ["ab", "ba"]);
    }
}
