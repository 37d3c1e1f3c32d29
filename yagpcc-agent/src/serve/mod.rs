//! `yagpcc serve`: puts the collector, the catalog, the store and the API together.

mod archiving;
mod keeping;
mod lock;
mod options;
mod roles;
mod standing_in;

use std::{convert::Infallible, fmt::Display, process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use lock::lock_state_directory;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use options::HTTP_ADDRESS;
pub use options::{Options, ServerOptions};
use parking_lot::RwLock;
use roles::{Role, StoppedBy};
use tokio::signal::unix::{SignalKind, signal};
use yagpcc_api::{AgentIdentity, Api, ConsoleUrl, Health, JoinListener, Links, Listeners, PageKey, Tokens};
use yagpcc_catalog::{Catalog, ConnectError, Connector, Purpose};
use yagpcc_cluster::{MemberIdentity, Overrides, Records, Tuner, Tuning, with_records};
use yagpcc_collector::{Collector, CollectorHandle, CollectorSettings};
use yagpcc_console as web;
use yagpcc_history::History;
use yagpcc_model::{SegmentKey, Sink};
use yagpcc_os::heap::release_freed_memory;
use yagpcc_pgconn::Dsn;
use yagpcc_store::{Archive, Store};
use yagpcc_target::{Postmaster, Search};
use yagpcc_tracker::output::UnfinishedWork;

use crate::{config::Config, signals::StopSignals};

const TRIM_EVERY: Duration = Duration::from_secs(20);

/// A DSN that fails while a server is up is wrong, and worth stopping for. With none up, nobody can tell.
/// A stranger at its address must not be able to keep the agent from starting.
async fn check_dsn(dsn: &Dsn, running: Vec<Postmaster>) -> Result<()> {
    let mut verdict = Ok(());
    for postmaster in
        running.into_iter().filter(|it| it.segment.is_none_or(SegmentKey::is_coordinator) && !it.is_mirror())
    {
        match Connector::new(postmaster, Some(dsn.clone())).by_dsn(Purpose::default()).await {
            Ok(_) | Err(ConnectError::Busy(_) | ConnectError::Stranger(_)) => return Ok(()),
            Err(error) => verdict = Err(error.into()),
        }
    }
    verdict
}

pub fn into_store(store: &Arc<RwLock<Store>>) -> Sink {
    let store = Arc::clone(store);
    Box::new(move |reports, insist| {
        if let Some(mut store) = if insist { Some(store.write()) } else { store.try_write() } {
            reports.drain(..).for_each(|report| store.apply(report));
        }
    })
}

/// Stops the process, as Ctrl-Z asks. Probes that nobody reads would go on costing the database, and a
/// smart shutdown would wait for its connections, so both go first.
async fn suspend(catalog: &Catalog, history: &History, collector: &CollectorHandle) {
    let _paused = history.pause().await;
    catalog.disconnect().await;
    collector.while_suspended(|| _ = nix::sys::signal::raise(nix::sys::signal::SIGSTOP)).await;
}

/// What is kept for long is scattered among what is not, so glibc can rarely shrink a heap from its end.
async fn trim_heaps() -> Infallible {
    loop {
        tokio::time::sleep(TRIM_EVERY).await;
        release_freed_memory();
    }
}

async fn check_servers(search: Search, dsn: Option<&Dsn>) -> Result<()> {
    if let (Some(why), true) = (search.why_out_of_reach(), search.found.is_empty()) {
        bail!(why);
    }
    let Some(dsn) = dsn else { return Ok(()) };
    check_dsn(dsn, search.found).await
}

/// Returns the console's listener if there is one, and what `yagpcc console` is told.
fn bind_console(options: &Options, hostname: &str) -> Result<(Option<web::Listener>, ConsoleUrl)> {
    let bind = |address| web::Listener::bind(address, &options.tls(), options.insecure);
    let listener = match (options.http, options.cluster.role) {
        (Some(Some(address)), _) => bind(address)?,
        (Some(None), _) => return Ok((None, ConsoleUrl::TurnedOff)),
        (None, Role::Segment) => return Ok((None, ConsoleUrl::OnSegment)),
        (None, Role::Master) => match bind(HTTP_ADDRESS) {
            Ok(listener) => listener,
            // Nobody asked for this port, which another product has for its own.
            Err(error) => {
                tracing::warn!("there is no console: {error}");
                return Ok((None, ConsoleUrl::Unavailable(error.to_string())));
            }
        },
    };
    let url = ConsoleUrl::Served(listener.url(hostname));
    Ok((Some(listener), url))
}

fn announce(
    options: &Options,
    store: &Store,
    listeners: &Listeners,
    joining: Option<&JoinListener>,
    console: &ConsoleUrl,
) {
    if store.servers.is_empty() && !store.collector.has_standby() {
        tracing::warn!(
            "no running PostgreSQL or Greenplum server found; waiting for one to start (if one is up, check --data-dir)"
        );
    }
    if options.cluster.role == Role::Segment && store.servers.iter().any(|server| server.info.takes_clients())
    {
        tracing::warn!(
            "a segment's agent reports only segments' work; the agent beside the coordinator must be the master"
        );
    }
    if let Some(address) = listeners.address.filter(|_| options.insecure) {
        tracing::warn!("--insecure: whoever reaches {address} can read all SQL and end any session");
    }
    if let Some(joining) = joining {
        tracing::info!("agents may join on {}", joining.address);
    }
    if let ConsoleUrl::Served(url) = console {
        tracing::info!("the console is at {url}; `yagpcc console` prints a link that signs in");
    }
    let tcp = listeners.address.map(|address| format!("{address} and ")).unwrap_or_default();
    tracing::info!(
        "collecting at {}; listening on {tcp}{}",
        store.level().name(),
        listeners.socket.display()
    );
}

/// Keeps the catalog's connections to the servers that the collector finds.
async fn follow(catalog: &Catalog, dsn: Option<Dsn>, collector: CollectorHandle, store: Arc<RwLock<Store>>) {
    let (servers, claimed) = (collector.servers.clone(), Arc::clone(&store));
    let (forward, waits) = (
        Arc::new(move |report| collector.forward(report)),
        Arc::new(move |pid| store.read().waits_on_segments(pid)),
    );
    catalog
        .follow(
            dsn,
            servers,
            forward,
            waits,
            Arc::new(move |pid, started| claimed.write().claim_backend(pid, started)),
        )
        .await;
}

/// Says what there is to say of the file and the flags, and fails if they will not do.
fn vet(options: &mut Options, config: Option<Config>) -> Result<()> {
    if let Some(config) = config {
        config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        let errors = config.errors();
        for error in &errors {
            eprintln!("{error}");
        }
        ensure!(errors.is_empty(), "cannot start with {}; mend what is listed above", config.path.display());
        options.upstream.unasked = config.unasked;
    }
    if options.cluster.is_adrift() && !options.upstream.is_pulled() {
        // Upstream's files name no master, and must not stop the agent.
        ensure!(
            !options.upstream.unasked.is_empty() || options.config.is_some(),
            "--role segment needs --master ADDR"
        );
        if !options.insecure {
            tracing::warn!(
                "no master gets this host's figures; set `master` for ours, or `upstream_listen` for upstream's"
            );
        }
    }
    options.check()
}

/// With what the flags say, and what `yagpcc cluster set` has said over them.
fn tune(
    options: &Options,
    settings: CollectorSettings,
    overrides: &Overrides,
) -> (Tuning, CollectorSettings, Store) {
    let own = Tuning {
        requested_level: options.collector,
        budget: options.overhead_budget,
        min_precise: options.min_precise_duration,
    };
    let tuning = overrides.over(own, &options.cluster.host_group);
    if tuning != own {
        tracing::info!("`yagpcc cluster set` overrides some flags: {overrides}");
    }
    let settings = CollectorSettings {
        requested_level: tuning.requested_level,
        may_fall_back: tuning.requested_level != own.requested_level,
        budget: tuning.budget,
        state_directory: Some(options.state.own()),
        work_at_exit: match options.cluster.role {
            Role::Master => UnfinishedWork::Discarded,
            Role::Segment => UnfinishedWork::Delivered,
        },
        redact_constants: options.redact_constants,
        plans_after: options.plan_after,
        ..settings
    };
    let mut store = Store::new(tuning.min_precise);
    store.archive =
        options.archive.rules().filter(|_| options.cluster.role == Role::Master).map(Archive::new);
    (own, settings, store)
}

/// The error for a listener that has ended, which none does of its own accord.
fn stopped_serving(what: &str, cause: Option<impl Display>) -> anyhow::Error {
    match cause {
        Some(cause) => anyhow!("cannot go on serving {what}: {cause:#}"),
        None => anyhow!("cannot go on serving {what}"),
    }
}

pub async fn run(mut options: Options, config: Option<Config>) -> Result<ExitCode> {
    vet(&mut options, config)?;
    let mut stop_signals = StopSignals::listen()?;
    let mut suspend_requests = signal(SignalKind::from_raw(libc::SIGTSTP))?;
    let (dsn, state, tls) = (options.servers.dsn()?, options.state.own(), options.tls());
    let is_master = options.cluster.role == Role::Master;
    let (address, hostname) = (options.api_address(), options.host()?);
    let keeping = options.history.settings(is_master, &state, &hostname)?;
    let settings = options.servers.settings(options.collector)?;
    // The listeners' connections may take up to three quarters of these.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    let _lock = lock_state_directory(&state)?;
    let bounds = options.servers.bounds(&state, true)?;
    check_servers(Search::among(&bounds.admission(&settings)), dsn.as_ref()).await?;
    let tokens = (!options.insecure).then(|| Tokens::load(&state)).transpose()?;
    let role = options.cluster.prepare(&tls, options.insecure, &state)?;
    let mut stand_in = options.upstream.bind()?;
    let mut listeners = Listeners::bind(address, &tls, options.insecure, &state)?;
    listeners.other = stand_in.api_socket.take();
    let archive = if is_master { options.archive.open()? } else { None };
    let socket = listeners.socket.clone();
    let (console, url) = bind_console(&options, &hostname)?;

    let (overrides, group) = (Overrides::load(&state)?, options.cluster.host_group.clone());
    let (own, settings, store) = tune(&options, settings, &overrides);
    let store = Arc::new(RwLock::new(store));
    let records = Arc::new(Records::new(options.upstream.records(options.cluster.is_adrift())).into());
    let history = Arc::new(History::start(keeping, &store)?);
    let collector =
        Collector::start_within(bounds, settings, with_records(&records, role.sink(into_store(&store))))?;

    let (catalog, handle) = (Arc::new(Catalog::default()), collector.handle.clone());
    let identity = MemberIdentity { host: hostname.clone(), group: group.clone() };
    let tuner = Tuner {
        own,
        group,
        state_directory: state,
        store: Arc::clone(&store),
        collector: handle.clone(),
        in_force: overrides.into(),
    };
    let (node, joining) = role.start(identity, tuner)?;
    let api = Arc::new(Api {
        store: Arc::clone(&store),
        collector: handle.clone(),
        catalog: Arc::clone(&catalog),
        node: node.clone(),
        history: Arc::clone(&history),
        records,
        max_message_bytes: options.upstream.max_message_bytes(),
        identity: AgentIdentity { cluster_id: options.cluster_id.clone(), hostname },
        hidden_users: options.hidden_users.clone(),
        tokens,
        page_key: PageKey::generate()?,
        links: Links::new(url.clone()),
        health: Health::start(Arc::clone(&store)),
    });
    let standing_in = stand_in.start(&handle, Arc::clone(&api))?;
    let closing_archive = archive.map(|files| files.start(Arc::clone(&api))).transpose()?;
    announce(&options, &store.read(), &listeners, joining.as_deref(), &url);
    let pages = async {
        let Some(console) = console else { return std::future::pending().await };
        console.serve(Arc::clone(&api), options.http_host).await
    };
    let following = async {
        loop {
            tokio::select! {
                () = follow(&catalog, dsn.clone(), handle.clone(), Arc::clone(&store)) => return,
                Some(()) = suspend_requests.recv() => {}
            }
            suspend(&catalog, &history, &handle).await;
        }
    };
    let playing = roles::play(
        &node,
        joining,
        &api.health,
        async || stop_signals.next().await,
        async || collector.handle.finish().await,
    );
    let outcome = tokio::select! {
        played = playing => played,
        never = trim_heaps() => match never {},
        served = standing_in => Err(stopped_serving("upstream's ports", served.err())),
        served = pages => Err(stopped_serving("the console", served.err())),
        served = listeners.serve(Arc::clone(&api)) => Err(stopped_serving("the API", served.err())),
        () = following => {
            Err(anyhow!("the collector has stopped, which is a bug; please report the lines above"))
        }
    };
    api.health.finish_shutdown().await;
    if let Some(closing) = closing_archive {
        closing.await;
    }
    history.close().await;
    // One that stays is replaced at the next start.
    let _ = std::fs::remove_file(socket);
    Ok(match outcome? {
        StoppedBy::Signal => ExitCode::SUCCESS,
        StoppedBy::Request => options.cluster.stop_agent_exit_code.into(),
    })
}
