//! Listens on TCP and on the Unix socket, and serves the same services on both.

use std::{
    fs, io,
    net::SocketAddr,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use nix::sys::resource::{Resource, getrlimit};
use tokio::net::UnixListener;
use tokio_stream::{StreamExt, wrappers::UnixListenerStream};
use tonic::{
    service::{Routes, interceptor::InterceptedService},
    transport::{Certificate, Identity, Server, ServerTlsConfig, server::TcpIncoming},
};
use yagpcc_proto::{
    action_service_server::ActionServiceServer, ext::v1::agent_server::AgentServer,
    get_gp_info_server::GetGpInfoServer,
};

use super::{Api, access::Right};

pub const SOCKET_NAME: &str = "yagpcc.sock";

/// Room for the longest page token.
const MAX_REQUEST_BYTES: usize = 1 << 20;
const MAX_DESCRIPTORS: u64 = 1024;
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A client that stops reading misses the pings, and is dropped with the replies queued for it.
const PING_EVERY: Duration = Duration::from_secs(10);
/// With the reply limit, this bounds the memory that one connection can hold.
const CALLS_PER_CONNECTION: u32 = 32;

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("{0} is in use; stop what listens there, or choose another address with --listen")]
    InUse(SocketAddr),
    #[error("cannot listen on {0}: {1}; choose another address with --listen")]
    Address(SocketAddr, io::Error),
    #[error(
        "{0} can be reached from other hosts, which needs TLS; pass --tls-cert and --tls-key, or --insecure"
    )]
    NeedsTls(SocketAddr),
    #[error("cannot listen on {0}: {1}; choose another --state-dir")]
    Socket(PathBuf, io::Error),
    #[error("cannot read {0}: {1}")]
    TlsFile(PathBuf, io::Error),
    #[error("the TLS files are no matching PEM certificate and key: {0}")]
    Tls(String),
}

/// PEM files.
#[derive(Clone, Debug)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// With it, clients must show a certificate that it signed.
    pub authority: Option<PathBuf>,
}

/// A PEM file, without the byte order mark that would hide its first line.
pub fn read_pem(path: &Path) -> Result<String, ListenError> {
    let bytes = fs::read(path).map_err(|error| ListenError::TlsFile(path.into(), error))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Descriptors are handed out lowest first, so a connection with a high one is one too many. It is
/// closed at once, which leaves collection the descriptors and the memory that it needs.
fn has_room(accepted: &io::Result<impl AsRawFd>) -> bool {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft / 2).min(MAX_DESCRIPTORS);
    accepted.as_ref().is_ok_and(|connection| u64::try_from(connection.as_raw_fd()).is_ok_and(|fd| fd < limit))
}

fn builder() -> Server {
    Server::builder()
        .timeout(CALL_TIMEOUT)
        .http2_keepalive_interval(Some(PING_EVERY))
        .http2_keepalive_timeout(Some(PING_EVERY))
        .max_concurrent_streams(CALLS_PER_CONNECTION)
}

fn with_tls(tls: &Tls) -> Result<Server, ListenError> {
    let identity = Identity::from_pem(read_pem(&tls.certificate)?, read_pem(&tls.key)?);
    let mut config = ServerTlsConfig::new().identity(identity).timeout(PING_EVERY);
    if let Some(authority) = &tls.authority {
        config = config.client_ca_root(Certificate::from_pem(read_pem(authority)?));
    }
    builder()
        .tls_config(config)
        .map_err(|error| ListenError::Tls(std::error::Error::source(&error).unwrap_or(&error).to_string()))
}

/// Sockets that are bound and not yet served, so that a bad address fails before anything attaches.
pub struct Listeners {
    pub address: SocketAddr,
    pub socket: PathBuf,
    tcp: (Server, TcpIncoming),
    unix: UnixListener,
}

impl Listeners {
    /// The caller must hold the state directory's lock.
    pub fn bind(
        address: SocketAddr,
        tls: Option<&Tls>,
        insecure: bool,
        state_directory: &Path,
    ) -> Result<Self, ListenError> {
        if tls.is_none() && !insecure && !address.ip().to_canonical().is_loopback() {
            return Err(ListenError::NeedsTls(address));
        }
        let server = tls.map_or_else(|| Ok(builder()), with_tls)?;
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::AddrInUse => ListenError::InUse(address),
            _ => ListenError::Address(address, error),
        };
        let incoming = TcpIncoming::bind(address).map_err(failed)?.with_nodelay(Some(true));

        let socket = state_directory.join(SOCKET_NAME);
        // Left by an agent that was killed. If it cannot be removed, binding says so.
        let _ = fs::remove_file(&socket);
        // Anyone may connect: what they may do goes by their credentials.
        let unix = UnixListener::bind(&socket)
            .and_then(|unix| fs::set_permissions(&socket, fs::Permissions::from_mode(0o666)).map(|()| unix))
            .map_err(|error| ListenError::Socket(socket.clone(), error))?;
        Ok(Self { address: incoming.local_addr().map_err(failed)?, socket, tcp: (server, incoming), unix })
    }

    /// Returns only if serving fails.
    pub async fn serve(self, api: Api) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let api = Arc::new(api);
        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_serving::<GetGpInfoServer<Api>>().await;
        health.set_serving::<ActionServiceServer<Api>>().await;
        health.set_serving::<AgentServer<Api>>().await;
        let reflection = || {
            let served =
                ["yagpcc.GetGPInfo", "yagpcc.ActionService", "yagpcc.ext.v1.Agent", "grpc.health.v1.Health"];
            let builder = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(yagpcc_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
            served.into_iter().fold(builder, tonic_reflection::server::Builder::with_service_name)
        };
        macro_rules! guarded {
            ($server:ident, $right:expr) => {{
                let (service, api) = ($server::from_arc(Arc::clone(&api)), Arc::clone(&api));
                InterceptedService::new(
                    service.max_decoding_message_size(MAX_REQUEST_BYTES),
                    move |request| api.admit($right, request),
                )
            }};
        }
        let routes = Routes::new(health_service)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?)
            .add_service(guarded!(GetGpInfoServer, Right::Read))
            .add_service(guarded!(AgentServer, Right::Read))
            .add_service(guarded!(ActionServiceServer, Right::Admin));

        let (mut server, incoming) = self.tcp;
        tokio::try_join!(
            server.add_routes(routes.clone()).serve_with_incoming(incoming.filter(has_room)),
            builder()
                .add_routes(routes)
                .serve_with_incoming(UnixListenerStream::new(self.unix).filter(has_room)),
        )?;
        Ok(())
    }
}
