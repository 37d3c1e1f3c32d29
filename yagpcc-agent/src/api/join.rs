//! The port on which other agents join the master, and who may.

use std::{io, net::SocketAddr, os::fd::AsRawFd, sync::Arc};

use tokio::net::TcpStream;
use tokio_stream::StreamExt;
use tonic::{
    Request, Status,
    service::interceptor::InterceptedService,
    transport::{Server, server::TcpIncoming},
};
use yagpcc_proto::cluster::v1::master_server::MasterServer;

use crate::{
    cluster::{MAX_MESSAGE_BYTES, Master, MasterService},
    net::{
        Secret, TlsFiles,
        listen::{self, Guard, ListenError},
        presented,
    },
};

/// Two for each host, and some that are about to be found dead.
const MOST_CONNECTIONS: u64 = 12_288;
/// Of a stream, so that a usual report needs one round trip.
const WINDOW_BYTES: u32 = 2 << 20;

pub struct JoinListener {
    pub address: SocketAddr,
    server: Server,
    incoming: TcpIncoming,
    token: Option<Secret>,
}

/// Gives a connection a descriptor above the API's, so that hundreds of hosts shut no client out.
fn move_up(accepted: io::Result<TcpStream>) -> Option<io::Result<TcpStream>> {
    let first = listen::api_descriptors();
    let end = (first + MOST_CONNECTIONS).min(listen::most_descriptors() / 4 * 3);
    let moved = rustix::io::fcntl_dupfd_cloexec(accepted.ok()?, first.try_into().ok()?).ok()?;
    u64::try_from(moved.as_raw_fd()).is_ok_and(|fd| fd < end).then(|| TcpStream::from_std(moved.into()))
}

impl JoinListener {
    /// Who may reach the port, and how.
    pub const fn guard(tls: &TlsFiles, insecure: bool) -> Guard<'_> {
        let remedy = "use what `yagpcc cluster init` makes, or pass --cluster-tls-cert and --cluster-tls-key";
        Guard { tls, insecure, remedy }
    }

    /// With neither a token nor an authority in `tls`, anyone may join.
    pub fn bind(
        address: SocketAddr,
        tls: &TlsFiles,
        token: Option<Secret>,
        insecure: bool,
    ) -> Result<Self, ListenError> {
        let server = Self::guard(tls, insecure)
            .server(address, token.is_some())?
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES);
        let (incoming, address) = listen::bind(address, "--cluster-listen")?;
        Ok(Self { address, server, incoming, token })
    }

    /// Returns only if serving fails.
    pub async fn serve(mut self, master: Arc<Master>) -> Result<(), tonic::transport::Error> {
        let token = self.token;
        let admit = move |request: Request<()>| {
            // TLS has checked any certificate, and with no token it has insisted on one.
            let has_certificate = request.peer_certs().is_some_and(|chain| !chain.is_empty());
            if has_certificate || token.is_none_or(|token| presented(&request).is_some_and(|it| token.is(it)))
            {
                return Ok(request);
            }
            Err(Status::unauthenticated(
                "the cluster token is wrong or missing; pass the master's with --cluster-token-file",
            ))
        };
        let service = MasterServer::new(MasterService(master)).max_decoding_message_size(MAX_MESSAGE_BYTES);
        self.server
            .add_service(InterceptedService::new(service, admit))
            .serve_with_incoming(listen::paced(self.incoming).filter_map(move_up))
            .await
    }
}
