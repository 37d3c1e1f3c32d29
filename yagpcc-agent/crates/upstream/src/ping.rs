//! The port that has only `/ping`, for the health checks that were set up for upstream's agent.

use std::{net::SocketAddr, sync::Arc};

use tonic::transport::server::TcpIncoming;
use yagpcc_api::Health;
use yagpcc_net::{Quota, listen, listen::ListenError};

pub struct PingListener(TcpIncoming);

impl PingListener {
    pub fn bind(address: SocketAddr) -> Result<Self, ListenError> {
        listen::bind(address, "--ping").map(|(incoming, _)| Self(incoming))
    }

    /// Answers `/ping`. It returns only if serving fails.
    pub async fn serve(self, health: Arc<Health>) -> Result<(), tonic::transport::Error> {
        let router = axum::Router::new()
            .route("/ping", axum::routing::any(move || async move { health.ping().await }));
        listen::serve(listen::builder().accept_http1(true), router.into(), self.0, Quota::PING).await
    }
}
