//! One attempt to log in at one host, with TLS or without.

use std::{
    hash::{BuildHasher, RandomState},
    io,
    net::SocketAddr,
    time::Duration,
};

use nix::unistd::{Uid, User};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream, lookup_host},
};
use tokio_postgres::{Client, Config, NoTls, config, tls::MakeTlsConnect};

use crate::{
    dsn::Dsn,
    error::DialError,
    hosts::Host,
    peer::Expected,
    require_auth::{self, CheckedStream, CheckedTls},
    tls,
};

/// How one attempt protects its traffic.
#[derive(Clone, Copy)]
pub enum Encryption {
    Plain,
    Tls,
}

/// One attempt to log in at one host.
pub struct LoginAttempt<'a> {
    pub dsn: &'a Dsn,
    pub host: &'a Host,
    /// The user, database, password and options to log in with.
    pub config: &'a Config,
    pub encryption: Encryption,
    /// Who must be at the other end, if that is known.
    pub expected: Option<Expected<'a>>,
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
pub fn in_trial_order<T: std::hash::Hash>(dsn: &Dsn, items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    if dsn.get("load_balance_hosts") == Some("random") {
        let random = RandomState::new();
        items.sort_by_key(|item| random.hash_one(item));
    }
    items
}

impl LoginAttempt<'_> {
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
        match self.encryption {
            Encryption::Plain => {
                config.ssl_mode(config::SslMode::Disable);
                let login = config.connect_raw(CheckedStream::new(stream, allowed), NoTls);
                let (client, connection) = login.await.map_err(login_failure)?;
                tokio::spawn(connection);
                Ok(client)
            }
            Encryption::Tls => {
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

    async fn connect_by_socket(&self) -> Result<Client, DialError> {
        let Host { name, port, .. } = self.host;
        let stream = UnixStream::connect(format!("{name}/.s.PGSQL.{port}")).await?;
        if let Some(expected) = self.expected
            && let Some(uid) = expected.untrusted_on_socket(&stream, *port)?
        {
            return Err(DialError::Untrusted(uid));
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

    async fn connect_by_tcp(&self, address: SocketAddr) -> Result<Client, DialError> {
        let stream = TcpStream::connect(address).await?;
        configure_socket(&stream, self.dsn)?;
        if let Some(expected) = self.expected
            && let Some(uid) = expected.untrusted_on_port(&stream).await?
        {
            return Err(DialError::Untrusted(uid));
        }
        self.log_in(stream).await
    }

    /// Connects and logs in, at each of the host's addresses in turn. The stream is opened here and not
    /// by tokio-postgres, so that its other end can be checked before anything is sent.
    pub async fn connect(&self) -> Result<Client, DialError> {
        if self.host.is_socket() {
            return self.connect_by_socket().await;
        }
        let addresses = match self.host.address {
            Some(address) => vec![(address, self.host.port).into()],
            None => in_trial_order(self.dsn, lookup_host((&*self.host.name, self.host.port)).await?),
        };
        let mut failure = DialError::Io(io::Error::other("its name has no address"));
        for address in addresses {
            let error = match self.connect_by_tcp(address).await {
                Ok(client) => return Ok(client),
                Err(error) => error,
            };
            // An address that answered says more than a later one that cannot be reached.
            let has_answer =
                matches!(failure, DialError::Postgres(_) | DialError::Untrusted(_) | DialError::Unmet(_));
            if !has_answer || !matches!(error, DialError::Io(_)) {
                failure = error;
            }
        }
        Err(failure)
    }
}

/// The name of an account of the operating system.
pub fn user_name(uid: Uid) -> Option<String> {
    User::from_uid(uid).ok().flatten().map(|user| user.name)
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
