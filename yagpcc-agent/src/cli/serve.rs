//! `yagpcc serve`: puts the collector, the catalog, the store and the API together.

use std::{
    fs::{DirBuilder, File, TryLockError},
    net::{SocketAddr, ToSocketAddrs},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use clap::{Args, builder::BoolishValueParser};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::RwLock;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::StateDirectory;
use crate::{
    api::{Api, Listeners, PageKey, Place, Tls, Tokens},
    catalog::{Catalog, ConnectError, Connector, Dsn, Purpose},
    collect::{Choice, Collector, Handle, Settings, Sink},
    model::SegmentKey,
    store::Store,
    target::{Layouts, Postmaster, Search},
};

/// Which servers, and how to reach them.
#[derive(Args)]
pub struct ServerOptions {
    /// Connection for sessions, locks and actions, as a libpq URL or key=value pairs [default: the PG* variables, or else the server's socket as its owner]
    #[arg(long, env = "YAGPCC_DSN", hide_env_values = true, value_name = "URL")]
    dsn: Option<String>,
    /// Watch only the server with this data directory; repeatable [default: every server on the host]
    #[arg(long = "data-dir", env = "YAGPCC_DATA_DIR", value_name = "DIR")]
    pub data_directories: Vec<PathBuf>,
    /// Struct layout of a server that is not built in, from `cargo xtask layout`; repeatable
    #[arg(long = "layout", env = "YAGPCC_LAYOUT", value_name = "FILE")]
    layouts: Vec<PathBuf>,
    /// Use only what Linux 5.8 has, whatever this kernel offers
    #[arg(long, env = "YAGPCC_PORTABLE_PROBES", value_parser = BoolishValueParser::new())]
    portable_probes: bool,
    /// On Greenplum, count interconnect packets from system calls, even where the server's own counters can be found
    #[arg(long, env = "YAGPCC_COUNT_PACKETS", value_parser = BoolishValueParser::new())]
    count_packets: bool,
}

impl ServerOptions {
    pub fn dsn(&self) -> Result<Option<Dsn>> {
        Ok(Dsn::new(self.dsn.as_deref(), |name| std::env::var(name).ok())?)
    }

    /// For a collector that keeps no state.
    pub fn settings(&self, choice: Choice) -> Result<Settings> {
        if let Some(missing) =
            self.data_directories.iter().find(|path| matches!(path.try_exists(), Ok(false)))
        {
            bail!(
                "--data-dir {} does not exist; `show data_directory` in psql prints the right one",
                missing.display()
            );
        }
        Ok(Settings {
            choice,
            budget: 1.0,
            data_directories: self.data_directories.clone(),
            layouts: Layouts::load(&self.layouts)?,
            ledger_directory: None,
            redact_constants: false,
            portable: self.portable_probes,
            count_packets: self.count_packets,
            trace: None,
        })
    }
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    servers: ServerOptions,
    /// Address of the gRPC API; any but loopback needs TLS
    #[arg(long, env = "YAGPCC_LISTEN", default_value = "127.0.0.1:1432", value_name = "ADDR", value_parser = address)]
    listen: SocketAddr,
    /// How statements are captured
    #[arg(long, env = "YAGPCC_COLLECTOR", default_value = "auto", ignore_case = true)]
    collector: Choice,
    /// Share of the host's CPU that `auto` lets the probes use
    #[arg(long, env = "YAGPCC_OVERHEAD_BUDGET", default_value = "1%", value_name = "PERCENT", value_parser = percentage)]
    overhead_budget: f64,
    /// Statements that succeed faster than this are folded into per-minute buckets
    #[arg(long, env = "YAGPCC_MIN_PRECISE_DURATION", default_value = "100ms", value_name = "TIME", value_parser = humantime::parse_duration)]
    min_precise_duration: Duration,
    /// Serve every statement's template in place of its text
    #[arg(long, env = "YAGPCC_REDACT_CONSTANTS", value_parser = BoolishValueParser::new())]
    redact_constants: bool,
    /// Users whose sessions are listed only with show_system, separated by commas
    #[arg(long, env = "YAGPCC_HIDDEN_USERS", value_delimiter = ',', value_name = "USERS")]
    hidden_users: Vec<String>,
    /// The `cluster_id` in replies
    #[arg(long, env = "YAGPCC_CLUSTER_ID", default_value = "unknown", value_name = "ID")]
    cluster_id: String,
    /// The `hostname` in replies [default: this host's]
    #[arg(long, env = "YAGPCC_HOSTNAME", value_name = "NAME")]
    hostname: Option<String>,
    /// Certificate chain for the API, in PEM
    #[arg(long, env = "YAGPCC_TLS_CERT", requires = "tls_key", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, env = "YAGPCC_TLS_KEY", requires = "tls_cert", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Accept only clients with a certificate from this authority
    #[arg(long, env = "YAGPCC_TLS_CA", requires = "tls_cert", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Ask for no token and no TLS: whoever reaches the port reads all SQL and can end any session
    #[arg(long, env = "YAGPCC_INSECURE", value_parser = BoolishValueParser::new())]
    insecure: bool,
    #[command(flatten)]
    state: StateDirectory,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.to_socket_addrs()
        .ok()
        .and_then(|mut found| found.next())
        .ok_or("write it as HOST:PORT, such as 127.0.0.1:1432")
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    percent
        .filter(|percent| *percent > 0.0 && *percent <= 100.0)
        .map(|percent| percent / 100.0)
        .ok_or("write it as a percentage above 0 and up to 100, such as 1%")
}

/// The lock lasts as long as the returned file is open.
fn lock_state_directory(path: &Path) -> Result<File> {
    // Others may enter, to reach the socket, but not list it.
    let lock = DirBuilder::new()
        .recursive(true)
        .mode(0o711)
        .create(path)
        .and_then(|()| File::options().create(true).append(true).mode(0o600).open(path.join("yagpcc.lock")))
        .map_err(|error| {
            anyhow!("cannot use {}: {error}; run as root, or pass another --state-dir", path.display())
        })?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => {
            bail!("another agent uses {}; stop it, or pass another --state-dir", path.display())
        }
        Err(TryLockError::Error(error)) => {
            bail!("cannot lock {}: {error}; pass another --state-dir", path.display())
        }
    }
}

/// A DSN that fails while a server is up is wrong, and worth stopping for. With none up, nobody can tell.
async fn check_dsn(dsn: &Dsn, running: Vec<Postmaster>) -> Result<()> {
    let mut verdict = Ok(());
    for postmaster in
        running.into_iter().filter(|it| it.segment.is_none_or(SegmentKey::is_coordinator) && !it.is_mirror())
    {
        match Connector::new(postmaster, Some(dsn.clone())).by_dsn(Purpose::default()).await {
            Ok(_) | Err(ConnectError::Busy(_)) => return Ok(()),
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

/// On Ctrl-Z, detaches before it stops: probes that nobody reads would go on costing the database.
async fn suspend_on_request(mut requests: Signal, collector: &Handle) {
    while requests.recv().await.is_some() {
        collector.while_suspended(|| _ = nix::sys::signal::raise(nix::sys::signal::SIGSTOP)).await;
    }
}

pub async fn run(options: Options) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let suspend = signal(SignalKind::from_raw(libc::SIGTSTP))?;
    let (dsn, state) = (options.servers.dsn()?, options.state.own());
    let settings = Settings {
        budget: options.overhead_budget,
        ledger_directory: Some(state.join("keys")),
        redact_constants: options.redact_constants,
        ..options.servers.settings(options.collector)?
    };
    let search = Search::run(&settings.data_directories);
    if let (Some(pid), true) = (search.forbidden.first(), search.found.is_empty()) {
        bail!("the server with pid {pid} belongs to another user; run as root, or as that user");
    }
    if let Some(dsn) = &dsn {
        check_dsn(dsn, search.found).await?;
    }
    // The API's clients may take up to half of these.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    let _lock = lock_state_directory(&state)?;
    let tokens = (!options.insecure).then(|| Tokens::load(&state)).transpose()?;
    let tls = options.tls_cert.zip(options.tls_key).map(|(certificate, key)| Tls {
        certificate,
        key,
        authority: options.tls_ca,
    });
    let listeners = Listeners::bind(options.listen, tls.as_ref(), options.insecure, &state)?;
    let socket = listeners.socket.clone();

    let store = Arc::new(RwLock::new(Store::new(options.min_precise_duration)));
    let collector = Collector::start(settings, into_store(&store))?;
    if collector.handle.servers.borrow().is_empty() {
        tracing::warn!(
            "no running PostgreSQL or Greenplum server found; waiting for one to start (if one is up, check --data-dir)"
        );
    }
    if options.insecure {
        tracing::warn!(
            "--insecure: whoever reaches {} can read all SQL and end any session",
            listeners.address
        );
    }
    let level = store.read().collector.level.name();
    tracing::info!("collecting at {level}; listening on {} and {}", listeners.address, socket.display());

    let (catalog, handle) = (Arc::new(Catalog::default()), collector.handle.clone());
    let hostname = options
        .hostname
        .map_or_else(|| nix::unistd::gethostname().map(|name| name.to_string_lossy().into_owned()), Ok)?;
    let api = Api {
        store: Arc::clone(&store),
        collector: handle.clone(),
        catalog: Arc::clone(&catalog),
        place: Place { cluster_id: options.cluster_id, hostname },
        hidden_users: options.hidden_users,
        tokens,
        page_key: PageKey::generate()?,
    };
    let (servers, waits) = (handle.servers.clone(), Arc::new(move |pid| store.read().waits_on_segments(pid)));
    let outcome = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        () = suspend_on_request(suspend, &collector.handle) => Ok(()),
        served = listeners.serve(api) => served.map_err(|error| anyhow!("cannot go on serving: {error}")),
        () = catalog.follow(dsn, servers, Arc::new(move |report| handle.forward(report)), waits) => {
            Err(anyhow!("the collector has stopped, which is a bug; please report the lines above"))
        }
    };
    // One that stays is replaced at the next start.
    let _ = std::fs::remove_file(socket);
    outcome
}
