//! Binds, secures and serves the ports of the API, the console and the cluster.

use std::{io, net::SocketAddr, path::PathBuf, time::Duration};

use axum::extract::Request;
use tokio::net::TcpSocket;
use tokio_stream::{Stream, StreamExt};
use tonic::{
    service::Routes,
    transport::{Certificate, Identity, Server, ServerTlsConfig, server::TcpIncoming},
};

use crate::{
    connection::{LimitedConnection, Peer, Socket},
    limit::ConnectionLimiter,
    quota::Quota,
    tls::{TlsFiles, read_pem},
};

/// How many connections may wait to be accepted. A client that finds the queue full waits a second or more.
const BACKLOG: u32 = 1024;
/// How long a call may take to begin its reply.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a client is pinged, and how long it has to answer. One that stops reading misses the pings,
/// and is dropped with the replies queued for it.
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// The most calls at once on a connection. With the reply limit, this bounds the memory that it can hold.
const MAX_CALLS_PER_CONNECTION: u32 = 32;
/// How long a client has to complete its TLS handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Why a listener could not start.
///
/// The `&str` of `NeedsTls` is the remedy. Any other is the flag that gave the address.
#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("{0} is in use; stop what listens there, or choose another address with {1}")]
    InUse(SocketAddr, &'static str),
    #[error("cannot listen on {0}: {1}; choose another address with {2}")]
    Address(SocketAddr, io::Error, &'static str),
    #[error("{0} can be reached from other hosts, which needs TLS; {1}, or --insecure")]
    NeedsTls(SocketAddr, &'static str),
    #[error("cannot listen on {0}: {1}; choose another --state-dir")]
    Socket(PathBuf, io::Error),
    #[error(transparent)]
    File(#[from] io::Error),
    #[error("the TLS files are no matching PEM certificate and key: {0}")]
    Tls(String),
}

/// Waits a moment after each failure to accept.
///
/// A connection that finds no descriptor stays in the queue, so trying again at once would take a whole CPU.
fn pause_after_failures<T>(incoming: impl Stream<Item = io::Result<T>>) -> impl Stream<Item = io::Result<T>> {
    incoming.then(|accepted| async move {
        if accepted.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::ConnectionAborted) {
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
        }
        accepted
    })
}

/// Serves a listener's connections, within its quota. Returns only if serving fails.
pub async fn serve<S: Socket>(
    mut server: Server,
    routes: Routes,
    incoming: impl Stream<Item = io::Result<S>>,
    quota: Quota,
) -> Result<(), tonic::transport::Error> {
    let limiter = ConnectionLimiter::new(quota);
    let connections =
        pause_after_failures(incoming).map(move |accepted| LimitedConnection::admit(accepted?, &limiter));
    let note_request = async |request: Request| {
        if let Some(peer) = request.extensions().get::<Peer>() {
            peer.note_request();
        }
        request
    };
    let router = routes.into_axum_router().layer(axum::middleware::map_request(note_request));
    server.add_routes(router.into()).serve_with_incoming(connections).await
}

/// A server without TLS, with the timeouts and limits that all listeners share.
pub fn builder() -> Server {
    Server::builder()
        .timeout(CALL_TIMEOUT)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_INTERVAL))
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
}

/// Whether a client must present a certificate, where an authority is configured.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ClientCertificate {
    Required,
    Optional,
}

/// A server that uses TLS if the files include an identity.
///
/// With an authority, any certificate that a client presents must be from it.
fn with_tls(tls: &TlsFiles, client_certificate: ClientCertificate) -> Result<Server, ListenError> {
    let Some((certificate, key)) = &tls.identity else { return Ok(builder()) };
    let identity = Identity::from_pem(read_pem(certificate)?, read_pem(key)?);
    let mut config = ServerTlsConfig::new().identity(identity).timeout(HANDSHAKE_TIMEOUT);
    if let Some(authority) = &tls.authority {
        config = config
            .client_ca_root(Certificate::from_pem(read_pem(authority)?))
            .client_auth_optional(client_certificate == ClientCertificate::Optional);
    }
    builder()
        .tls_config(config)
        .map_err(|error| ListenError::Tls(std::error::Error::source(&error).unwrap_or(&error).to_string()))
}

/// Whether only this host can reach an address.
pub const fn is_local(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// The remedy for an address of the API or the console that has no TLS.
pub const PASS_TLS: &str = "pass --tls-cert and --tls-key";

/// Who may reach a port, and how.
#[derive(Clone, Copy)]
pub struct Guard<'a> {
    pub tls: &'a TlsFiles,
    /// Whether other hosts may connect without TLS.
    pub insecure: bool,
    /// What the error tells the user to do about an exposed address.
    pub remedy: &'static str,
}

impl Guard<'_> {
    /// Fails if other hosts could reach the address without TLS.
    pub fn check(self, address: SocketAddr) -> Result<(), ListenError> {
        let is_exposed = self.tls.identity.is_none() && !self.insecure && !is_local(address);
        if is_exposed { Err(ListenError::NeedsTls(address, self.remedy)) } else { Ok(()) }
    }

    /// A server for an address that passes [`Self::check`]. If there is an authority, every client needs a
    /// certificate.
    pub fn server(self, address: SocketAddr) -> Result<Server, ListenError> {
        self.check(address)?;
        with_tls(self.tls, ClientCertificate::Required)
    }

    /// Like [`Self::server`], for clients that may present a token in place of a certificate.
    pub fn server_accepting_tokens(self, address: SocketAddr) -> Result<Server, ListenError> {
        self.check(address)?;
        with_tls(self.tls, ClientCertificate::Optional)
    }
}

/// Listens on an address that `flag` gave. Also returns the address, with the port that was chosen for
/// port 0.
pub fn bind(address: SocketAddr, flag: &'static str) -> Result<(TcpIncoming, SocketAddr), ListenError> {
    let failed = |error: io::Error| match error.kind() {
        io::ErrorKind::AddrInUse => ListenError::InUse(address, flag),
        _ => ListenError::Address(address, error, flag),
    };
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    let incoming = TcpIncoming::from(listen().map_err(failed)?).with_nodelay(Some(true));
    let bound = incoming.local_addr().map_err(failed)?;
    Ok((incoming, bound))
}
