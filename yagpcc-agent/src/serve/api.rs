//! Wiring of the gRPC API.

use std::{os::unix::net::UnixListener, sync::Arc};

use anyhow::Result;
use parking_lot::{Mutex, RwLock};
use yagpcc_api::{AgentIdentity, Api, ConsoleUrl, Health, Links, Listeners, PageKey, Tokens};
use yagpcc_catalog::Catalog;
use yagpcc_cluster::{ClusterNode, Records};
use yagpcc_collector::CollectorHandle;
use yagpcc_history::History;
use yagpcc_store::Store;

use crate::config::Config;

/// Binds the API's port and its socket in the state directory. `extra_socket` is that of `--socket-file`.
pub fn bind(config: &Config, extra_socket: Option<UnixListener>) -> Result<Listeners> {
    let address = config.listen.api_address(config.cluster.role);
    let mut listeners = Listeners::bind(address, &config.tls, config.insecure, &config.state_directory)?;
    listeners.other = extra_socket;
    Ok(listeners)
}

/// The parts of the agent that the API answers from.
pub struct ApiParts {
    pub store: Arc<RwLock<Store>>,
    pub collector: CollectorHandle,
    pub node: ClusterNode,
    pub history: Arc<History>,
    pub records: Arc<Mutex<Records>>,
    pub tokens: Option<Tokens>,
    pub console_url: ConsoleUrl,
}

pub fn build(config: &Config, parts: ApiParts) -> Result<Arc<Api>> {
    Ok(Arc::new(Api {
        store: Arc::clone(&parts.store),
        collector: parts.collector,
        catalog: Arc::new(Catalog::default()),
        node: parts.node,
        history: parts.history,
        records: parts.records,
        max_message_bytes: config.upstream.max_message_bytes(),
        identity: AgentIdentity {
            cluster_id: config.replies.cluster_id.clone(),
            hostname: config.hostname.clone(),
        },
        hidden_users: config.replies.hidden_users.clone(),
        tokens: parts.tokens,
        page_key: PageKey::generate()?,
        links: Links::new(parts.console_url),
        health: Health::start(parts.store),
    }))
}
