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
    server::NamedService,
    service::{Routes, interceptor::InterceptedService},
    transport::{Server, server::TcpIncoming},
};
use tonic_health::pb::health_server::HealthServer;
use yagpcc_net::{
    Quota, TlsFiles, listen,
    listen::{Guard, ListenError, PASS_TLS},
};
use yagpcc_os::state_directory::SOCKET_NAME;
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

use crate::{Api, access::Right, health::HealthService};

/// Room for the longest page token.
pub(super) const MAX_REQUEST_BYTES: usize = 1 << 20;

/// The limit for health and reflection, which anyone may call. Their requests hold only a name.
const MAX_OPEN_REQUEST_BYTES: usize = 4 << 10;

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
        let routes = routes(&api)?;
        let on_tcp = async {
            let Some((server, incoming)) = self.tcp else { return Ok(()) };
            listen::serve(server, routes.clone(), incoming, Quota::API).await
        };
        let on_socket = async |socket: Option<UnixListener>, quota| {
            let Some(incoming) = socket.map(UnixListenerStream::new) else { return Ok(()) };
            listen::serve(listen::builder(), routes.clone(), incoming, quota).await
        };
        let other = self.other.map(UnixListener::from_std).transpose()?;
        tokio::try_join!(
            on_tcp,
            on_socket(Some(self.unix), Quota::SOCKET),
            on_socket(other, Quota::SOCKET_FILE)
        )?;
        Ok(())
    }
}

const fn name_of<S: NamedService>(_: &S) -> &'static str {
    S::NAME
}

/// Every service. Reflection and health learn their names as they are added, so neither can miss one.
fn routes(api: &Arc<Api>) -> Result<Routes, tonic_reflection::server::Error> {
    let mut routes = Routes::builder();
    let mut names = vec![HealthServer::<HealthService>::NAME];
    macro_rules! add_guarded {
        ($server:ident, $right:expr) => {
            add_guarded!($server, $right, MAX_REQUEST_BYTES)
        };
        ($server:ident, $right:expr, $max_bytes:expr) => {{
            let service = $server::from_arc(Arc::clone(api)).max_decoding_message_size($max_bytes);
            let api = Arc::clone(api);
            names.push(name_of(&service));
            routes.add_service(InterceptedService::new(service, move |request| api.admit($right, request)));
        }};
    }
    add_guarded!(GetGpInfoServer, Right::Read);
    add_guarded!(AgentServer, Right::Read);
    add_guarded!(ClusterServer, Right::Read);
    add_guarded!(HistoryServer, Right::Read);
    add_guarded!(GetQueryInfoServer, Right::Read);
    add_guarded!(AgentControlServer, Right::Read);
    add_guarded!(SetQueryInfoServer, Right::Admin, api.max_message_bytes);
    add_guarded!(ClusterAdminServer, Right::Admin);
    add_guarded!(ProfilesServer, Right::Admin);
    add_guarded!(ActionServiceServer, Right::Admin);

    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(yagpcc_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
        names.iter().copied().fold(builder, tonic_reflection::server::Builder::with_service_name)
    };
    let v1 = reflection().build_v1()?.max_decoding_message_size(MAX_OPEN_REQUEST_BYTES);
    let v1alpha = reflection().build_v1alpha()?.max_decoding_message_size(MAX_OPEN_REQUEST_BYTES);
    names.extend([name_of(&v1), name_of(&v1alpha)]);

    let health = HealthServer::new(HealthService::new(Arc::clone(&api.health), names));
    routes.add_service(v1).add_service(v1alpha);
    routes.add_service(health.max_decoding_message_size(MAX_OPEN_REQUEST_BYTES));
    Ok(routes.routes())
}
