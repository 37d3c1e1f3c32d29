//! Starts the agent's parts, in order.
//!
//! Every port, socket and file is opened before the collector starts. So a mistake in one of them stops
//! the agent before any probe has been attached.

use std::sync::Arc;

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use yagpcc_api::{Api, ConsoleUrl, Listeners, ShapeCounters, StatementCounters, Tokens};
use yagpcc_cluster::ClusterNode;
use yagpcc_collector::Collector;
use yagpcc_history::History;
use yagpcc_model::sql::Analyzer;
use yagpcc_store::SharedStore;
use yagpcc_target::Search;
use yagpcc_upstream::{
    archive::ArchiveFiles,
    extension::{ExtensionSource, Inbox},
    pull::{HostServices, PullRecords, with_records},
};

use super::{
    agent::{Endpoints, RunningAgent},
    api::{self, ApiParts},
    archive, catalog,
    cluster::PreparedRole,
    collector::StartupTuning,
    console::ConsoleEndpoint,
    lock::lock_state_directory,
    otlp,
    upstream::{self, UpstreamListeners},
};
use crate::{config::Config, options::FirstOwners};

/// What is opened before anything attaches.
struct OpenedResources {
    tokens: Option<Tokens>,
    role: PreparedRole,
    upstream: UpstreamListeners,
    api: Listeners,
    archive: Option<ArchiveFiles>,
    console: ConsoleEndpoint,
}

impl OpenedResources {
    fn open(config: &Config) -> Result<Self> {
        let tokens = if config.insecure { None } else { Some(Tokens::load(&config.state_directory)?) };
        let role = PreparedRole::new(config)?;
        let mut upstream = UpstreamListeners::bind(config)?;
        let api = api::bind(config, upstream.api_socket.take())?;
        let archive = archive::open(config)?;
        let console = ConsoleEndpoint::bind(config)?;
        Ok(Self { tokens, role, upstream, api, archive, console })
    }
}

/// Starts collecting, and returns the agent with the endpoints that it is to serve.
pub async fn build(config: &Config) -> Result<(RunningAgent, Endpoints)> {
    let dsn = config.servers.dsn()?;
    let history_settings = config.history_settings()?;
    raise_open_file_limit()?;
    let state_lock = lock_state_directory(&config.state_directory)?;
    let bounds = config.servers.bounds(&config.state_directory, FirstOwners::Record)?;
    catalog::check_servers(Search::among(&bounds.admission(&config.collector)), dsn.as_ref()).await?;
    let opened = OpenedResources::open(config)?;

    let tuning = StartupTuning::load(config)?;
    let store = SharedStore::new(tuning.effective.min_precise);
    // The subscribers come before the collector, so that they miss no statement.
    let counters = StatementCounters::default();
    store.subscribe(counters.subscriber());
    let shapes = ShapeCounters::default();
    store.subscribe(shapes.subscriber());
    let history = Arc::new(History::start(history_settings, Arc::new(store.clone()))?);
    if let Some(subscriber) = history.subscriber() {
        store.subscribe(subscriber);
    }
    if let Some(subscriber) = history.listing_subscriber() {
        store.subscribe(subscriber);
    }
    let close_archive = opened.archive.map(|files| archive::start(config, files, &store)).transpose()?;
    let span_export = otlp::start(config, &store)?;

    let records = Arc::new(PullRecords::new(upstream::max_records(config)).into());
    let sink = with_records(&records, opened.role.sink(store.sink()));
    let inbox = Arc::new(Inbox::default());
    let extension = Box::new(ExtensionSource::new(Arc::clone(&inbox)));
    let settings = tuning.collector_settings(config);
    let epochs = settings.epochs.clone();
    let collector = Collector::start(bounds, settings, Some(extension), sink)?;

    let tuner = tuning.into_tuner(config, &store, &collector.handle);
    let (node, join_listener) = opened.role.start(config, tuner)?;
    if let ClusterNode::Master(master) = &node {
        let analyzer =
            if config.capture.redact_constants { Analyzer::redacting() } else { Analyzer::default() };
        history.sample_load(master.load_source(analyzer))?;
    }
    let parts = ApiParts {
        store,
        collector: collector.handle.clone(),
        epochs,
        inbox: Arc::clone(&inbox),
        node,
        history,
        counters,
        shapes,
        tokens: opened.tokens,
        console_url: opened.console.url.clone(),
        span_counts: span_export.as_ref().map(yagpcc_otlp::SpanExport::counts),
    };
    let api = api::build(config, parts)?;
    let host_services = Arc::new(HostServices {
        inbox,
        records,
        local_host: Arc::clone(api.node.local_host()),
        max_message_bytes: config.upstream.max_message_bytes(),
    });
    let servers = collector.handle.servers.clone();
    let upstream =
        Box::pin(opened.upstream.start(Arc::clone(&host_services), servers, Arc::clone(&api.health))?);

    let endpoints =
        Endpoints { api: opened.api, console: opened.console, join_listener, host_services, upstream };
    announce(config, &api, &endpoints);
    let socket = endpoints.api.socket.clone();
    Ok((RunningAgent { api, dsn, close_archive, span_export, socket, collector, state_lock }, endpoints))
}

/// Allows as many open files as the system does. The listeners' connections may take three quarters of them.
fn raise_open_file_limit() -> nix::Result<()> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)
}

/// Logs what the agent has found and where it listens. The last line says that it has started.
fn announce(config: &Config, api: &Api, endpoints: &Endpoints) {
    let store = api.store.read();
    let servers = store.servers();
    if servers.is_empty() && !servers.collector().has_standby() {
        tracing::warn!(
            "no running PostgreSQL or Greenplum server found; waiting for one to start (if one is up, check --data-dir)"
        );
    }
    if !config.is_master() && servers.iter().any(|server| server.info.takes_clients()) {
        tracing::warn!(
            "a segment's agent reports only segments' work; the agent beside the coordinator must be the master"
        );
    }
    if config.insecure
        && let Some(address) = endpoints.api.address
    {
        tracing::warn!("--insecure: whoever reaches {address} can read all SQL and end any session");
    }
    if let Some(listener) = &endpoints.join_listener {
        tracing::info!("agents may join on {}", listener.address);
    }
    if let ConsoleUrl::Served(url) = &endpoints.console.url {
        tracing::info!("the console is at {url}; `yagpcc console` prints a link that signs in");
    }
    let tcp = endpoints.api.address.map(|address| format!("{address} and ")).unwrap_or_default();
    let socket = endpoints.api.socket.display();
    tracing::info!("collecting at {}; listening on {tcp}{socket}", servers.level().name());
}
