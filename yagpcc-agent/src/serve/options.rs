//! The flags of `serve`, and those that `doctor` shares.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use clap::{Args, Command, FromArgMatches, builder::BoolishValueParser};
use nix::unistd::User;
use yagpcc_cluster::percentage;
use yagpcc_collector::{Bounds, CollectorSettings, RequestedLevel};
use yagpcc_model::duration;
use yagpcc_net::{
    TlsFiles,
    listen::{Guard, PASS_TLS},
};
use yagpcc_os::state_directory::StateDirectory;
use yagpcc_pgconn::Dsn;
use yagpcc_target::{Admission, Layouts};

use super::{
    archiving::ArchiveOptions,
    keeping::HistoryOptions,
    roles::{ClusterOptions, Role},
    standing_in::UpstreamOptions,
};
use crate::{config::Config, logging::LogOptions};

const API_ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 1432);

pub const HTTP_ADDRESS: SocketAddr = SocketAddr::new(API_ADDRESS.ip(), 1433);

/// Which servers, and how to reach them.
#[derive(Args)]
pub struct ServerOptions {
    /// Connection for sessions, locks and actions, as a libpq URL or key=value pairs [default: the PG* variables, or else the server's socket as its owner]
    #[arg(long, env = "YAGPCC_DSN", hide_env_values = true, value_name = "URL")]
    dsn: Option<String>,
    /// Watch only the server with this data directory; repeatable [default: every server of a --server-user]
    #[arg(long = "data-dir", env = "YAGPCC_DATA_DIR", value_name = "DIR")]
    data_directories: Vec<PathBuf>,
    /// Whose servers are watched, as names or uids separated by commas [default: postgres, gpadmin, whoever starts the agent, and the sole owner of the servers that ran at its first start]
    #[arg(long, env = "YAGPCC_SERVER_USER", value_delimiter = ',', value_name = "USERS")]
    server_user: Vec<String>,
    /// How many of the servers' processes eBPF follows at once; further ones are polled
    #[arg(long, env = "YAGPCC_MAX_PROCESSES", default_value_t = yagpcc_common::Process::CAPACITY, value_name = "N", value_parser = clap::value_parser!(u32).range(16..=1 << 20))]
    max_processes: u32,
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
        let mut dsn = Dsn::new(self.dsn.as_deref(), |name| std::env::var(name).ok())?;
        let uid = |user: &str| user.parse().ok().or_else(|| Some(User::from_name(user).ok()??.uid.as_raw()));
        if let Some(dsn) = &mut dsn {
            dsn.trusted = self.server_user.iter().filter_map(|user| uid(user.trim())).collect();
        }
        Ok(dsn)
    }

    /// For a collector that keeps no state.
    pub fn settings(&self, choice: RequestedLevel) -> Result<CollectorSettings> {
        // The loss of one disk must not leave the servers on the others unwatched.
        let are_all_missing = self.data_directories.iter().all(|path| matches!(path.try_exists(), Ok(false)));
        if let Some(missing) = self.data_directories.first().filter(|_| are_all_missing) {
            bail!(
                "--data-dir {} does not exist; `show data_directory` in psql prints the right one",
                missing.display()
            );
        }
        Ok(CollectorSettings {
            portable: self.portable_probes,
            count_packets: self.count_packets,
            ..CollectorSettings::new(choice, self.data_directories.clone(), Layouts::load(&self.layouts)?)
        })
    }

    /// The state directory has a say in whose servers are watched, unless the flags have said.
    pub fn bounds(&self, state: &Path, may_record: bool) -> Result<Bounds> {
        let mut admission = Admission::new(self.data_directories.clone(), &self.server_user);
        admission.add_first_owners(state, !self.server_user.is_empty(), may_record)?;
        Ok(Bounds { owners: admission.users, most_processes: self.max_processes })
    }
}

#[derive(Args)]
pub struct Options {
    /// A YAML file whose keys are these flags' names, or those of open-gpdb/yagpcc; flags and variables beat it
    #[arg(long, env = "YAGPCC_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub servers: ServerOptions,
    /// Address of the gRPC API, or `off`; any but loopback needs TLS [default: 127.0.0.1:1432, and none on a segment's host]
    #[arg(long, env = "YAGPCC_LISTEN", value_name = "ADDR", value_parser = address_or_off)]
    pub listen: Option<AddressOrOff>,
    /// Address of the web console and /metrics, or `off`; any but loopback needs TLS [default: 127.0.0.1:1433, and none on a segment's host]
    #[arg(long, env = "YAGPCC_HTTP", value_name = "ADDR", value_parser = address_or_off)]
    pub http: Option<AddressOrOff>,
    /// Further names by which browsers may reach the console without TLS, separated by commas
    #[arg(long, env = "YAGPCC_HTTP_HOST", value_delimiter = ',', value_name = "NAMES")]
    pub http_host: Vec<String>,
    /// How statements are captured
    #[arg(long, env = "YAGPCC_COLLECTOR", default_value = "auto", ignore_case = true)]
    pub collector: RequestedLevel,
    /// Share of the host's CPU that `auto` lets the probes use
    #[arg(long, env = "YAGPCC_OVERHEAD_BUDGET", default_value = "1%", value_name = "PERCENT", value_parser = percentage)]
    pub overhead_budget: f64,
    /// Statements that succeed faster than this are folded into per-minute buckets
    #[arg(long, env = "YAGPCC_MIN_PRECISE_DURATION", default_value = "100ms", value_name = "TIME", value_parser = duration::parse)]
    pub min_precise_duration: Duration,
    /// How long a statement runs before its plan is read from the backend's memory, or `off`
    #[arg(long, env = "YAGPCC_PLAN_AFTER", default_value = "1s", value_name = "TIME", value_parser = time_or_off)]
    pub plan_after: TimeOrOff,
    /// Serve every statement's template in place of its text
    #[arg(long, env = "YAGPCC_REDACT_CONSTANTS", value_parser = BoolishValueParser::new())]
    pub redact_constants: bool,
    /// Users whose sessions are listed only with show_system, separated by commas
    #[arg(long, env = "YAGPCC_HIDDEN_USERS", value_delimiter = ',', value_name = "USERS")]
    pub hidden_users: Vec<String>,
    /// The `cluster_id` in replies
    #[arg(long, env = "YAGPCC_CLUSTER_ID", default_value = "unknown", value_name = "ID")]
    pub cluster_id: String,
    /// This host's name in replies and among the cluster's agents [default: this host's]
    #[arg(long, env = "YAGPCC_HOSTNAME", value_name = "NAME")]
    pub hostname: Option<String>,
    /// Certificate chain for the API, in PEM
    #[arg(long, env = "YAGPCC_TLS_CERT", requires = "tls_key", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, env = "YAGPCC_TLS_KEY", requires = "tls_cert", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Accept only clients with a certificate from this authority
    #[arg(long, env = "YAGPCC_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Ask for no token and no TLS: whoever reaches the port reads all SQL and can end any session
    #[arg(long, env = "YAGPCC_INSECURE", value_parser = BoolishValueParser::new())]
    pub insecure: bool,
    #[command(flatten)]
    pub state: StateDirectory,
    #[command(flatten)]
    pub log: LogOptions,
    #[command(flatten)]
    pub cluster: ClusterOptions,
    #[command(flatten)]
    pub history: HistoryOptions,
    #[command(flatten)]
    pub upstream: UpstreamOptions,
    #[command(flatten)]
    pub archive: ArchiveOptions,
}

impl Options {
    /// Those that the file alone gives.
    pub fn from_file(config: &Config) -> Result<Self, clap::Error> {
        let serve = Self::augment_args(Command::new("serve").no_binary_name(true));
        Self::from_arg_matches(&serve.clone().try_get_matches_from(config.arguments(&serve))?)
    }

    /// Finds what is wrong without binding or writing anything.
    pub fn check(&self) -> Result<()> {
        let (is_master, tls) = (self.cluster.role == Role::Master, self.tls());
        ensure!(
            !is_master || tls.authority.is_none() || tls.identity.is_some(),
            "--tls-ca needs --tls-cert and --tls-key"
        );
        self.servers.settings(self.collector)?;
        self.cluster.check(&tls, self.insecure, &self.host()?)?;
        for address in self.api_address().into_iter().chain(self.http.flatten()) {
            Guard { tls: &tls, insecure: self.insecure, remedy: PASS_TLS }.server(address, false)?;
        }
        self.history.settings(is_master, &self.state.own(), "")?;
        let mut archives = std::collections::BTreeSet::new();
        for path in self.archive.paths().filter(|_| is_master) {
            let path = std::path::absolute(path)?;
            ensure!(
                path.parent().is_some_and(|it| it.is_dir() || it == self.state.own()),
                "the archive file {} is in no directory that exists",
                path.display()
            );
            ensure!(archives.insert(path.clone()), "{} is named for two archive files", path.display());
        }
        Ok(())
    }

    pub fn api_address(&self) -> Option<SocketAddr> {
        self.listen.unwrap_or((self.cluster.role == Role::Master).then_some(API_ADDRESS))
    }

    pub fn host(&self) -> nix::Result<String> {
        let own_name = || nix::unistd::gethostname().map(|name| name.to_string_lossy().into_owned());
        self.hostname.clone().map_or_else(own_name, Ok)
    }

    pub fn tls(&self) -> TlsFiles {
        TlsFiles { identity: self.tls_cert.clone().zip(self.tls_key.clone()), authority: self.tls_ca.clone() }
    }
}

/// Under its own name, or clap would take it for a flag that may be left out.
type TimeOrOff = Option<Duration>;

pub type AddressOrOff = Option<SocketAddr>;

pub fn address_or_off(text: &str) -> Result<AddressOrOff, &'static str> {
    (!text.trim().eq_ignore_ascii_case("off")).then(|| address(text)).transpose()
}

fn time_or_off(text: &str) -> Result<TimeOrOff, duration::DurationError> {
    (!text.trim().eq_ignore_ascii_case("off")).then(|| duration::parse(text)).transpose()
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.to_socket_addrs()
        .ok()
        .and_then(|mut found| found.next())
        .ok_or("write it as HOST:PORT, such as 127.0.0.1:1432")
}
