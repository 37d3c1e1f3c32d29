//! Where the API and the console listen, what replies say, and how callers are authenticated.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use clap::{Args, builder::BoolishValueParser};
use yagpcc_net::TlsFiles;

use super::{cluster::Role, parsers::AddressOrOff};

const DEFAULT_API_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 1432);
pub const DEFAULT_CONSOLE_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 1433);

#[derive(Args)]
#[group(skip)]
pub struct ListenOptions {
    /// Address of the gRPC API, or `off`; any but loopback needs TLS [default: 127.0.0.1:1432, and none on a segment's host]
    #[arg(long, env = "YAGPCC_LISTEN", value_name = "ADDR", value_parser = AddressOrOff::parse)]
    listen: Option<AddressOrOff>,
    /// Address of the web console and /metrics, or `off`; any but loopback needs TLS [default: 127.0.0.1:1433, and none on a segment's host]
    #[arg(long, env = "YAGPCC_HTTP", value_name = "ADDR", value_parser = AddressOrOff::parse)]
    pub http: Option<AddressOrOff>,
    /// Further names by which browsers may reach the console without TLS, separated by commas
    #[arg(long, env = "YAGPCC_HTTP_HOST", value_delimiter = ',', value_name = "NAMES")]
    pub http_host: Vec<String>,
}

impl ListenOptions {
    /// The API's TCP address, if it has one. A segment's agent opens no port unless it is asked to.
    pub const fn api_address(&self, role: Role) -> Option<SocketAddr> {
        match (self.listen, role) {
            (Some(given), _) => given.address(),
            (None, Role::Master) => Some(DEFAULT_API_ADDRESS),
            (None, Role::Segment) => None,
        }
    }
}

#[derive(Args)]
#[group(skip)]
pub struct ReplyOptions {
    /// Users whose sessions are listed only with show_system, separated by commas
    #[arg(long, env = "YAGPCC_HIDDEN_USERS", value_delimiter = ',', value_name = "USERS")]
    pub hidden_users: Vec<String>,
    /// The `cluster_id` in replies
    #[arg(long, env = "YAGPCC_CLUSTER_ID", default_value = "unknown", value_name = "ID")]
    pub cluster_id: String,
    /// This host's name in replies and among the cluster's agents [default: this host's]
    #[arg(long, env = "YAGPCC_HOSTNAME", value_name = "NAME")]
    hostname: Option<String>,
}

impl ReplyOptions {
    pub fn hostname(&self) -> nix::Result<String> {
        match &self.hostname {
            Some(given) => Ok(given.clone()),
            None => Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned()),
        }
    }
}

#[derive(Args)]
#[group(skip)]
pub struct SecurityOptions {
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
}

impl SecurityOptions {
    pub fn tls(&self) -> TlsFiles {
        TlsFiles { identity: self.tls_cert.clone().zip(self.tls_key.clone()), authority: self.tls_ca.clone() }
    }
}
