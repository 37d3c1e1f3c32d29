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
use tonic::transport::{Server, server::TcpIncoming};
use yagpcc_net::{
    Quota, TlsFiles, listen,
    listen::{Guard, ListenError, PASS_TLS},
};
use yagpcc_os::state_directory::SOCKET_NAME;

use crate::{
    api::Api,
    routes::{GuardedRoutes, all_routes},
};

/// Sockets that are bound and not yet served, so that a bad address fails before anything attaches.
pub struct Listeners {
    pub address: Option<SocketAddr>,
    pub socket: PathBuf,
    tcp: Option<(Server, TcpIncoming)>,
    unix: UnixListener,
    /// A second Unix socket to serve on, which the caller has bound.
    pub other: Option<std::os::unix::net::UnixListener>,
}

impl Listeners {
    /// Binds both. The caller must hold the state directory's lock.
    pub fn bind(
        address: Option<SocketAddr>,
        tls: &TlsFiles,
        insecure: bool,
        state_directory: &Path,
    ) -> Result<Self, ListenError> {
        let mut tcp = None;
        let mut bound_address = None;
        if let Some(address) = address {
            let server = Guard { tls, insecure, remedy: PASS_TLS }.server(address)?;
            let (incoming, address) = listen::bind(address, "--listen")?;
            tcp = Some((server, incoming));
            bound_address = Some(address);
        }

        let socket = state_directory.join(SOCKET_NAME);
        // Left by an agent that was killed. If it cannot be removed, binding says so.
        let _ = fs::remove_file(&socket);
        // Anyone may connect: what they may do goes by their credentials.
        let unix = UnixListener::bind(&socket)
            .and_then(|unix| fs::set_permissions(&socket, fs::Permissions::from_mode(0o666)).map(|()| unix))
            .map_err(|error| ListenError::Socket(socket.clone(), error))?;
        Ok(Self { address: bound_address, socket, tcp, unix, other: None })
    }

    /// Serves the API's services and those that `add_more` adds. It returns only if serving fails.
    pub async fn serve(
        self,
        api: Arc<Api>,
        add_more: impl FnOnce(&mut GuardedRoutes),
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let routes = all_routes(&api, add_more)?;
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
