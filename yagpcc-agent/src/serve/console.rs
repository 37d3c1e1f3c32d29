//! Wiring of the web console and `/metrics`.

use std::sync::Arc;

use anyhow::Result;
use yagpcc_api::{Api, ConsoleUrl};
use yagpcc_console::Listener;

use crate::{
    config::Config,
    options::{AddressOrOff, DEFAULT_CONSOLE_ADDRESS, Role},
};

/// The console's port, if it has one.
pub struct ConsoleEndpoint {
    listener: Option<Listener>,
    /// What `yagpcc console` is told: the console's URL, or why there is none.
    pub url: ConsoleUrl,
    /// The names of `--http-host`.
    extra_hosts: Vec<String>,
}

impl ConsoleEndpoint {
    pub fn bind(config: &Config) -> Result<Self> {
        let bind = |address| Listener::bind(address, &config.tls, config.insecure);
        let listener = match (config.listen.http, config.cluster.role) {
            (Some(AddressOrOff::Address(address)), _) => bind(address)?,
            (Some(AddressOrOff::Off), _) => return Ok(Self::absent(ConsoleUrl::TurnedOff)),
            (None, Role::Segment) => return Ok(Self::absent(ConsoleUrl::OnSegment)),
            (None, Role::Master) => match bind(DEFAULT_CONSOLE_ADDRESS) {
                Ok(listener) => listener,
                // Nobody asked for this port, and another product uses it by default.
                Err(error) => {
                    tracing::warn!("there is no console: {error}");
                    return Ok(Self::absent(ConsoleUrl::Unavailable(error.to_string())));
                }
            },
        };
        let url = ConsoleUrl::Served(listener.url(&config.hostname));
        Ok(Self { listener: Some(listener), url, extra_hosts: config.listen.http_host.clone() })
    }

    const fn absent(reason: ConsoleUrl) -> Self {
        Self { listener: None, url: reason, extra_hosts: Vec::new() }
    }

    /// Serves the console, and ends only if that fails.
    pub async fn serve(self, api: Arc<Api>) -> Result<()> {
        let Some(listener) = self.listener else { return std::future::pending().await };
        listener.serve(api, self.extra_hosts).await?;
        Ok(())
    }
}
