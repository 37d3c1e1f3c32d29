//! Wiring of the gRPC API.

use std::{os::unix::net::UnixListener, sync::Arc};

use anyhow::Result;
use yagpcc_api::{
    AccessControl, Api, ConsoleUrl, Health, Listeners, PageKey, ShapeCounters, StatementCounters, Tokens,
};
use yagpcc_catalog::Catalog;
use yagpcc_cluster::ClusterNode;
use yagpcc_collector::CollectorHandle;
use yagpcc_history::History;
use yagpcc_model::{AgentIdentity, SpanCounts};
use yagpcc_store::SharedStore;
use yagpcc_target::Epochs;
use yagpcc_upstream::extension::Inbox;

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
    pub store: SharedStore,
    pub collector: CollectorHandle,
    pub epochs: Epochs,
    pub inbox: Arc<Inbox>,
    pub node: ClusterNode,
    pub history: Arc<History>,
    pub counters: StatementCounters,
    pub shapes: ShapeCounters,
    pub tokens: Option<Tokens>,
    pub console_url: ConsoleUrl,
    pub span_counts: Option<Arc<SpanCounts>>,
}

pub fn identity(config: &Config) -> AgentIdentity {
    AgentIdentity { cluster_id: config.replies.cluster_id.clone(), hostname: config.hostname.clone() }
}

pub fn build(config: &Config, parts: ApiParts) -> Result<Arc<Api>> {
    Ok(Arc::new(Api {
        rules: Arc::new(super::rules::open(config, &parts.history, &parts.console_url)),
        store: parts.store.clone(),
        collector: parts.collector,
        extension_counts: Box::new(move || parts.inbox.counts()),
        catalog: Arc::new(Catalog::new(parts.epochs).redacting(config.capture.redact_constants)),
        node: parts.node,
        history: parts.history,
        counters: parts.counters,
        shapes: parts.shapes,
        identity: identity(config),
        hidden_users: config.replies.hidden_users.clone(),
        plans_after: config.capture.plan_after,
        page_key: PageKey::generate()?,
        span_counts: parts.span_counts,
        access: AccessControl::new(parts.tokens, parts.console_url, parts.store.clone()),
        health: Health::start(parts.store),
    }))
}
