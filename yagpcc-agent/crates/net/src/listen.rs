//! What the API's port, the console's and the cluster's have in common.

use std::{io, net::SocketAddr, path::PathBuf, time::Duration};

use axum::extract::Request;
use tokio::net::TcpSocket;
use tokio_stream::{Stream, StreamExt};
use tonic::{
    service::Routes,
    transport::{Certificate, Identity, Server, ServerTlsConfig, server::TcpIncoming},
};

use crate::{
    Peer, Quota, TlsFiles,
    connection::{Connection, Socket},
    limit::Limit,
    read_pem,
};

/// How many connections may wait to be accepted. A client that finds the queue full waits a second or more.
const BACKLOG: u32 = 1024;
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A client that stops reading misses the pings, and is dropped with the replies queued for it.
const PING_EVERY: Duration = Duration::from_secs(10);
/// With the reply limit, this bounds the memory that one connection can hold.
const CALLS_PER_CONNECTION: u32 = 32;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Where a variant has a `&str`, that is the flag that gave the address.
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

/// A connection that finds no descriptor stays in the queue, so trying again at once would take a whole CPU.
fn paced<T>(incoming: impl Stream<Item = io::Result<T>>) -> impl Stream<Item = io::Result<T>> {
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
    let limit = Limit::new(quota);
    let connections = paced(incoming).map(move |accepted| Connection::admit(accepted?, &limit));
    let note_request = async |request: Request| {
        if let Some(peer) = request.extensions().get::<Peer>() {
            peer.note_request();
        }
        request
    };
    let router = routes.into_axum_router().layer(axum::middleware::map_request(note_request));
    server.add_routes(router.into()).serve_with_incoming(connections).await
}

pub fn builder() -> Server {
    Server::builder()
        .timeout(CALL_TIMEOUT)
        .http2_keepalive_interval(Some(PING_EVERY))
        .http2_keepalive_timeout(Some(PING_EVERY))
        .max_concurrent_streams(CALLS_PER_CONNECTION)
}

/// With an authority, a client's certificate must be from it; and unless `is_optional`, there must be one.
fn with_tls(tls: &TlsFiles, is_optional: bool) -> Result<Server, ListenError> {
    let Some((certificate, key)) = &tls.identity else { return Ok(builder()) };
    let identity = Identity::from_pem(read_pem(certificate)?, read_pem(key)?);
    let mut config = ServerTlsConfig::new().identity(identity).timeout(PING_EVERY);
    if let Some(authority) = &tls.authority {
        config = config
            .client_ca_root(Certificate::from_pem(read_pem(authority)?))
            .client_auth_optional(is_optional);
    }
    builder()
        .tls_config(config)
        .map_err(|error| ListenError::Tls(std::error::Error::source(&error).unwrap_or(&error).to_string()))
}

pub const fn is_local(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// The remedy for an address of the API or the console that has no TLS.
pub const PASS_TLS: &str = "pass --tls-cert and --tls-key";

/// Who may reach a port, and how.
#[derive(Clone, Copy)]
pub struct Guard<'a> {
    pub tls: &'a TlsFiles,
    pub insecure: bool,
    pub remedy: &'static str,
}

impl Guard<'_> {
    /// Fails if other hosts could reach the address without TLS.
    pub fn check(self, address: SocketAddr) -> Result<(), ListenError> {
        let is_exposed = self.tls.identity.is_none() && !self.insecure && !is_local(address);
        if is_exposed { Err(ListenError::NeedsTls(address, self.remedy)) } else { Ok(()) }
    }

    /// With `has_other_proof`, a client needs no certificate.
    pub fn server(self, address: SocketAddr, has_other_proof: bool) -> Result<Server, ListenError> {
        self.check(address).and_then(|()| with_tls(self.tls, has_other_proof))
    }
}

/// Also returns the address, with the port that was chosen for port 0.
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
