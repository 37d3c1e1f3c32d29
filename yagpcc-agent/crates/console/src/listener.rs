//! The HTTP port.

use std::{net::SocketAddr, sync::Arc};

use tonic::transport::{Server, server::TcpIncoming};
use yagpcc_api::Api;
use yagpcc_net::{
    Quota, TlsFiles, listen,
    listen::{Guard, ListenError, PASS_TLS},
};

use crate::routes::Console;

/// The console's port, bound and not yet serving.
pub struct Listener {
    pub address: SocketAddr,
    is_tls: bool,
    server: Server,
    incoming: TcpIncoming,
}

impl Listener {
    pub fn bind(address: SocketAddr, tls: &TlsFiles, insecure: bool) -> Result<Self, ListenError> {
        let server = Guard { tls, insecure, remedy: PASS_TLS }.server(address)?.accept_http1(true);
        let (incoming, address) = listen::bind(address, "--http")?;
        Ok(Self { address, is_tls: tls.identity.is_some(), server, incoming })
    }

    /// The address at which a browser finds the console.
    pub fn url(&self, hostname: &str) -> String {
        let is_named = self.address.ip().is_unspecified() || (self.is_tls && !listen::is_local(self.address));
        let authority =
            if is_named { format!("{hostname}:{}", self.address.port()) } else { self.address.to_string() };
        format!("{}://{authority}", if self.is_tls { "https" } else { "http" })
    }

    /// Serves the console, and returns only if that fails. `names` are further names that browsers may know
    /// this host by.
    pub async fn serve(self, api: Arc<Api>, mut names: Vec<String>) -> Result<(), tonic::transport::Error> {
        names.extend(["localhost".into(), api.identity.hostname.clone()]);
        let console = Arc::new(Console {
            api,
            host_names: names,
            is_tls: self.is_tls,
            cookie_name: format!("yagpcc-{}", self.address.port()),
        });
        let router =
            axum::Router::new().fallback(move |request| async move { console.answer(request).await });
        listen::serve(self.server, router.into(), self.incoming, Quota::CONSOLE).await
    }
}
