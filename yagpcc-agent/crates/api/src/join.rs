//! The port on which other agents join the master, and who may.

use std::{net::SocketAddr, sync::Arc};

use tonic::{
    Request, Status,
    service::{Routes, interceptor::InterceptedService},
    transport::{Server, server::TcpIncoming},
};
use yagpcc_cluster::{MAX_MESSAGE_BYTES, Master, MasterService};
use yagpcc_net::{
    Peer, Quota, Secret, TlsFiles, listen,
    listen::{Guard, ListenError},
    presented,
};
use yagpcc_proto::cluster::v1::master_server::MasterServer;

/// The flow-control window of a stream. It is large so that a usual report needs one round trip.
const WINDOW_BYTES: u32 = 2 << 20;

pub struct JoinListener {
    pub address: SocketAddr,
    server: Server,
    incoming: TcpIncoming,
    token: Option<Secret>,
}

impl JoinListener {
    /// Who may reach the port, and how.
    pub const fn guard(tls: &TlsFiles, insecure: bool) -> Guard<'_> {
        let remedy = "use what `yagpcc cluster init` makes, or pass --cluster-tls-cert and --cluster-tls-key";
        Guard { tls, insecure, remedy }
    }

    /// Binds the port. With neither a token nor an authority in `tls`, anyone may join.
    pub fn bind(
        address: SocketAddr,
        tls: &TlsFiles,
        token: Option<Secret>,
        insecure: bool,
    ) -> Result<Self, ListenError> {
        let guard = Self::guard(tls, insecure);
        let server =
            if token.is_some() { guard.server_accepting_tokens(address)? } else { guard.server(address)? };
        let server =
            server.initial_stream_window_size(WINDOW_BYTES).initial_connection_window_size(WINDOW_BYTES);
        let (incoming, address) = listen::bind(address, "--cluster-listen")?;
        Ok(Self { address, server, incoming, token })
    }

    /// Serves the master's service. It returns only if serving fails.
    pub async fn serve(self, master: Arc<Master>) -> Result<(), tonic::transport::Error> {
        let token = self.token;
        let admit = move |request: Request<()>| {
            // TLS has checked any certificate, and with no token it has insisted on one.
            let has_certificate = Peer::certificate(&request).is_some();
            let has_token =
                token.is_none_or(|token| presented(&request).is_some_and(|given| token.is(given)));
            if has_certificate || has_token {
                Peer::note_authenticated(&request);
                return Ok(request);
            }
            Err(Status::unauthenticated(
                "the cluster token is wrong or missing; pass the master's with --cluster-token-file",
            ))
        };
        let service = MasterServer::new(MasterService(master)).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let routes = Routes::new(InterceptedService::new(service, admit));
        listen::serve(self.server, routes, self.incoming, Quota::CLUSTER).await
    }
}
