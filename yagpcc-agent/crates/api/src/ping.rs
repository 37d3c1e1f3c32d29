//! `/ping`, in the form that upstream's health checks expect: `0;` and a text, or `2;` and the status 500.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use axum::http::StatusCode;
use tonic::transport::server::TcpIncoming;
use yagpcc_net::{Quota, listen, listen::ListenError};

use crate::{Api, Health};

impl Api {
    pub async fn ping(&self) -> (StatusCode, String) {
        answer(&self.health).await
    }
}

pub(super) async fn answer(health: &Health) -> (StatusCode, String) {
    let began = Instant::now();
    match health.check().await {
        Ok(()) => (StatusCode::OK, format!("0; All Ok, took {:?}", began.elapsed())),
        Err(why) => (StatusCode::INTERNAL_SERVER_ERROR, format!("2; Failed: {why}")),
    }
}

/// A port that has nothing else.
pub struct PingListener(TcpIncoming);

impl PingListener {
    pub fn bind(address: SocketAddr) -> Result<Self, ListenError> {
        listen::bind(address, "--ping").map(|(incoming, _)| Self(incoming))
    }

    /// Returns only if serving fails.
    pub async fn serve(self, health: Arc<Health>) -> Result<(), tonic::transport::Error> {
        let router = axum::Router::new()
            .route("/ping", axum::routing::any(move || async move { answer(&health).await }));
        listen::serve(listen::builder().accept_http1(true), router.into(), self.0, Quota::PING).await
    }
}
