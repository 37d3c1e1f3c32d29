//! Listens on TCP and on the Unix socket, and serves the same services on both.

use std::{
    fs,
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{
    service::{Routes, interceptor::InterceptedService},
    transport::{Server, server::TcpIncoming},
};
use yagpcc_proto::{
    action_service_server::ActionServiceServer,
    agent_control_server::AgentControlServer,
    ext::v1::{
        agent_server::AgentServer, cluster_admin_server::ClusterAdminServer, cluster_server::ClusterServer,
        history_server::HistoryServer, profiles_server::ProfilesServer,
    },
    get_gp_info_server::GetGpInfoServer,
    get_query_info_server::GetQueryInfoServer,
    set_query_info_server::SetQueryInfoServer,
};

use super::{Api, access::Right};
use crate::{
    net::{
        TlsFiles,
        listen::{self, Guard, ListenError, PASS_TLS, admitted},
    },
    state_directory::SOCKET_NAME,
};

/// Room for the longest page token.
pub(super) const MAX_REQUEST_BYTES: usize = 1 << 20;

/// Sockets that are bound and not yet served, so that a bad address fails before anything attaches.
pub struct Listeners {
    pub address: Option<SocketAddr>,
    pub socket: PathBuf,
    tcp: Option<(Server, TcpIncoming)>,
    unix: UnixListener,
    /// Another socket to serve on.
    pub other: Option<std::os::unix::net::UnixListener>,
}

impl Listeners {
    /// The caller must hold the state directory's lock.
    pub fn bind(
        address: Option<SocketAddr>,
        tls: &TlsFiles,
        insecure: bool,
        state_directory: &Path,
    ) -> Result<Self, ListenError> {
        let bind = |address| {
            let server = Guard { tls, insecure, remedy: PASS_TLS }.server(address, false)?;
            let (incoming, address) = listen::bind(address, "--listen")?;
            Ok::<_, ListenError>(((server, incoming), address))
        };
        let (tcp, address) = address.map(bind).transpose()?.unzip();

        let socket = state_directory.join(SOCKET_NAME);
        // Left by an agent that was killed. If it cannot be removed, binding says so.
        let _ = fs::remove_file(&socket);
        // Anyone may connect: what they may do goes by their credentials.
        let unix = UnixListener::bind(&socket)
            .and_then(|unix| fs::set_permissions(&socket, fs::Permissions::from_mode(0o666)).map(|()| unix))
            .map_err(|error| ListenError::Socket(socket.clone(), error))?;
        Ok(Self { address, socket, tcp, unix, other: None })
    }

    /// Returns only if serving fails.
    pub async fn serve(self, api: Arc<Api>) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_serving::<GetGpInfoServer<Api>>().await;
        health.set_serving::<ActionServiceServer<Api>>().await;
        health.set_serving::<AgentServer<Api>>().await;
        let reflection = || {
            let served = [
                "yagpcc.GetGPInfo",
                "yagpcc.ActionService",
                "yagpcc.SetQueryInfo",
                "yagpcc.GetQueryInfo",
                "yagpcc.AgentControl",
                "yagpcc.ext.v1.Agent",
                "yagpcc.ext.v1.Cluster",
                "yagpcc.ext.v1.ClusterAdmin",
                "yagpcc.ext.v1.History",
                "yagpcc.ext.v1.Profiles",
                "grpc.health.v1.Health",
            ];
            let builder = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(yagpcc_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
            served.into_iter().fold(builder, tonic_reflection::server::Builder::with_service_name)
        };
        macro_rules! guarded {
            ($server:ident, $right:expr) => {
                guarded!($server, $right, MAX_REQUEST_BYTES)
            };
            ($server:ident, $right:expr, $most_bytes:expr) => {{
                let (service, api) = ($server::from_arc(Arc::clone(&api)), Arc::clone(&api));
                InterceptedService::new(service.max_decoding_message_size($most_bytes), move |request| {
                    api.admit($right, request)
                })
            }};
        }
        let routes = Routes::new(health_service)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?)
            .add_service(guarded!(GetGpInfoServer, Right::Read))
            .add_service(guarded!(AgentServer, Right::Read))
            .add_service(guarded!(ClusterServer, Right::Read))
            .add_service(guarded!(HistoryServer, Right::Read))
            .add_service(guarded!(GetQueryInfoServer, Right::Read))
            .add_service(guarded!(AgentControlServer, Right::Read))
            .add_service(guarded!(SetQueryInfoServer, Right::Admin, api.max_message_bytes))
            .add_service(guarded!(ClusterAdminServer, Right::Admin))
            .add_service(guarded!(ProfilesServer, Right::Admin))
            .add_service(guarded!(ActionServiceServer, Right::Admin));

        let on_tcp = async {
            let Some((mut server, incoming)) = self.tcp else { return Ok(()) };
            server.add_routes(routes.clone()).serve_with_incoming(admitted(incoming)).await
        };
        let on_socket = async |socket: Option<UnixListener>| {
            let Some(incoming) = socket.map(UnixListenerStream::new) else { return Ok(()) };
            listen::builder().add_routes(routes.clone()).serve_with_incoming(admitted(incoming)).await
        };
        let other = self.other.map(UnixListener::from_std).transpose()?;
        tokio::try_join!(on_tcp, on_socket(Some(self.unix)), on_socket(other))?;
        Ok(())
    }
}
