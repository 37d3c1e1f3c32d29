//! The port that upstream's master pulls from. That has neither TLS nor a token to show.

use std::{net::SocketAddr, sync::Arc};

use tonic::{service::Routes, transport::server::TcpIncoming};
use yagpcc_net::{Quota, listen, listen::ListenError};
use yagpcc_proto::{agent_control_server::AgentControlServer, get_query_info_server::GetQueryInfoServer};

use crate::{Api, server::MAX_REQUEST_BYTES};

pub struct PullListener {
    pub address: SocketAddr,
    incoming: TcpIncoming,
}

impl PullListener {
    pub fn bind(address: SocketAddr) -> Result<Self, ListenError> {
        listen::bind(address, "--upstream-listen").map(|(incoming, address)| Self { address, incoming })
    }

    /// Returns only if serving fails.
    pub async fn serve(self, api: Arc<Api>) -> Result<(), tonic::transport::Error> {
        let queries =
            GetQueryInfoServer::from_arc(Arc::clone(&api)).max_decoding_message_size(MAX_REQUEST_BYTES);
        let control = AgentControlServer::from_arc(api).max_decoding_message_size(MAX_REQUEST_BYTES);
        let routes = Routes::new(queries).add_service(control);
        listen::serve(listen::builder(), routes, self.incoming, Quota::UPSTREAM).await
    }
}
