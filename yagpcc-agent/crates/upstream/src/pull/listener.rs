//! The port that upstream's master pulls from. That master has neither TLS nor a token to show.

use std::{net::SocketAddr, sync::Arc};

use tonic::{service::Routes, transport::server::TcpIncoming};
use yagpcc_net::{Quota, listen, listen::ListenError};

use super::services::HostServices;

pub struct PullListener {
    pub address: SocketAddr,
    incoming: TcpIncoming,
}

impl PullListener {
    pub fn bind(address: SocketAddr) -> Result<Self, ListenError> {
        listen::bind(address, "--upstream-listen").map(|(incoming, address)| Self { address, incoming })
    }

    /// Serves the two services that a master pulls with. It returns only if serving fails.
    pub async fn serve(self, services: Arc<HostServices>) -> Result<(), tonic::transport::Error> {
        let routes = Routes::new(services.get_query_info()).add_service(services.agent_control());
        listen::serve(listen::builder(), routes, self.incoming, Quota::UPSTREAM).await
    }
}
