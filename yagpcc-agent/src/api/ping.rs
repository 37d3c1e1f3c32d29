//! `/ping`, in the form that upstream's health checks expect: `0;` and a text, or `2;` and the status 500.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::http::StatusCode;
use parking_lot::RwLock;
use tonic::transport::server::TcpIncoming;

use super::Api;
use crate::{
    net::listen::{self, ListenError},
    store::Store,
};

const LOCKED_AT_MOST: Duration = Duration::from_secs(1);
const SILENT_AT_MOST: Duration = Duration::from_secs(30);

impl Api {
    pub async fn ping(&self) -> (StatusCode, String) {
        answer(&self.store).await
    }
}

async fn answer(store: &RwLock<Store>) -> (StatusCode, String) {
    let began = Instant::now();
    let failure = loop {
        if let Some(silence) = store.try_read().map(|store| store.collector_heard.elapsed()) {
            break (silence > SILENT_AT_MOST).then_some("the collector has stopped reporting");
        }
        if began.elapsed() > LOCKED_AT_MOST {
            break Some("the store stays locked");
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    };
    match failure {
        None => (StatusCode::OK, format!("0; All Ok, took {:?}", began.elapsed())),
        Some(why) => (StatusCode::INTERNAL_SERVER_ERROR, format!("2; Failed: {why}")),
    }
}

/// A port that has nothing else.
pub struct PingListener(TcpIncoming);

impl PingListener {
    pub fn bind(address: SocketAddr) -> Result<Self, ListenError> {
        listen::bind(address, "--ping").map(|(incoming, _)| Self(incoming))
    }

    /// Returns only if serving fails.
    pub async fn serve(self, store: Arc<RwLock<Store>>) -> Result<(), tonic::transport::Error> {
        let router = axum::Router::new()
            .route("/ping", axum::routing::any(move || async move { answer(&store).await }));
        listen::builder()
            .accept_http1(true)
            .add_routes(router.into())
            .serve_with_incoming(listen::admitted(self.0))
            .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_fails_while_the_store_is_stuck_or_the_collector_silent() {
        let (runtime, store) =
            (tokio::runtime::Runtime::new().unwrap(), RwLock::new(Store::new(Duration::ZERO)));
        let ping = || {
            Some(runtime.block_on(answer(&store)))
                .map(|(code, text)| format!("{} {}", code.as_u16(), &text[..2]))
                .unwrap()
        };
        assert_eq!(ping(), "200 0;");
        let mut held = store.write();
        assert_eq!(ping(), "500 2;");
        held.collector_heard -= SILENT_AT_MOST;
        drop(held);
        assert_eq!(ping(), "500 2;");
    }
}
