//! An agent's role in a cluster, and how it reaches the other agents.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use yagpcc_api::JoinListener;
use yagpcc_cluster::{MasterAddress, check_name};
use yagpcc_model::duration;
use yagpcc_net::{Bearer, CLUSTER_PORT, Secret, TlsFiles};

use super::parsers::AddressOrOff;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Role {
    /// Beside the coordinator or its standby, or on a lone server
    Master,
    /// Reports to a master, and opens no port
    Segment,
}

#[derive(Args)]
#[command(next_help_heading = "Many hosts")]
pub struct ClusterOptions {
    /// This agent's part in a cluster
    #[arg(long, env = "YAGPCC_ROLE", default_value = "master", ignore_case = true)]
    pub role: Role,
    /// On a master: where other agents join, such as 0.0.0.0:1434, or `off` [default: off]
    #[arg(long, env = "YAGPCC_CLUSTER_LISTEN", value_name = "ADDR", value_parser = AddressOrOff::parse)]
    cluster_listen: Option<AddressOrOff>,
    /// On a segment's host: the master, as HOST or HOST:PORT; repeat it for the standby's
    #[arg(long = "master", env = "YAGPCC_MASTER", value_delimiter = ',', value_name = "ADDR")]
    masters: Vec<String>,
    /// The token that agents join with [default on a master with no authority: cluster.token in the state directory]
    #[arg(long, env = "YAGPCC_CLUSTER_TOKEN_FILE", value_name = "FILE")]
    pub cluster_token_file: Option<PathBuf>,
    /// This agent's certificate chain, in PEM [default: the --tls-* files, if no --cluster-tls-* flag is given]
    #[arg(long, env = "YAGPCC_CLUSTER_TLS_CERT", requires = "cluster_tls_key", value_name = "FILE")]
    cluster_tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, env = "YAGPCC_CLUSTER_TLS_KEY", requires = "cluster_tls_cert", value_name = "FILE")]
    cluster_tls_key: Option<PathBuf>,
    /// Who signs the other agents' certificates; with one from it, an agent needs no token
    #[arg(long, env = "YAGPCC_CLUSTER_TLS_CA", value_name = "FILE")]
    cluster_tls_ca: Option<PathBuf>,
    /// This host's group, for `cluster set --group` and `profile --group`
    #[arg(long, env = "YAGPCC_HOST_GROUP", default_value = "default", value_name = "NAME", value_parser = check_name)]
    pub host_group: String,
    /// Finished work that is kept while no master takes it; past this, the oldest is dropped and marked
    #[arg(long, env = "YAGPCC_REPORT_BUFFER", default_value = "64MiB", value_name = "SIZE")]
    pub report_buffer: ByteSize,
    /// When asked to stop, how long a segment's agent goes on following running statements
    #[arg(long, env = "YAGPCC_SHUTDOWN_GRACE", default_value = "10s", value_name = "TIME", value_parser = duration::parse)]
    pub shutdown_grace: Duration,
    /// After this it exits, whatever is undelivered
    #[arg(long, env = "YAGPCC_SHUTDOWN_DEADLINE", default_value = "30s", value_name = "TIME", value_parser = duration::parse)]
    pub shutdown_deadline: Duration,
    /// The exit code after `yagpcc cluster stop-agent`, by which a supervisor can tell not to restart it
    #[arg(long, env = "YAGPCC_STOP_AGENT_EXIT_CODE", default_value_t = 0, value_name = "CODE")]
    pub stop_agent_exit_code: u8,
}

/// How the connections between agents are protected.
pub struct ClusterSecurity {
    pub tls: TlsFiles,
    /// Whether `--insecure` has waived the token and TLS.
    pub insecure: bool,
}

impl ClusterOptions {
    /// Where other agents join this one, if they may.
    pub fn join_address(&self) -> Option<SocketAddr> {
        self.cluster_listen?.address()
    }

    /// Whether this is a segment's agent with no master of ours to report to.
    pub fn lacks_master(&self) -> bool {
        self.role == Role::Segment && self.masters.is_empty()
    }

    /// The cluster's own TLS files, or the API's if it has none.
    pub fn tls(&self, api_tls: TlsFiles) -> TlsFiles {
        let own = TlsFiles {
            identity: self.cluster_tls_cert.clone().zip(self.cluster_tls_key.clone()),
            authority: self.cluster_tls_ca.clone(),
        };
        if own.identity.is_some() || own.authority.is_some() { own } else { api_tls }
    }

    pub fn master_addresses(&self, security: &ClusterSecurity) -> Result<Vec<MasterAddress>> {
        self.masters.iter().map(|name| self.master_address(name.trim(), security)).collect()
    }

    fn master_address(&self, name: &str, security: &ClusterSecurity) -> Result<MasterAddress> {
        // The last colon may belong to a URL's scheme or to an IPv6 address.
        let has_port = name.rsplit_once(':').is_some_and(|(_, port)| !port.contains(['/', ']']));
        let address = if has_port { name.into() } else { format!("{name}:{CLUSTER_PORT}") };
        let malformed = || format!("--master {name:?} is not HOST or HOST:PORT");
        let endpoint = security.tls.endpoint(&address)?.with_context(malformed)?;
        let host = endpoint.uri().host().unwrap_or_default();
        ensure!(!host.is_empty() && endpoint.uri().port().is_some(), malformed());

        let host = host.trim_matches(['[', ']']);
        let is_local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        ensure!(
            security.insecure || security.tls.applies_to(&address) || is_local,
            "{name} is another host, which needs TLS; use what `yagpcc cluster init` makes, or pass --cluster-tls-ca, or --insecure"
        );
        let bearer = Bearer::read(self.cluster_token_file.as_deref())?;
        Ok(MasterAddress { name: address, endpoint, bearer })
    }

    /// Finds what is wrong, without binding or writing anything.
    pub fn validate(&self, security: &ClusterSecurity, hostname: &str) -> Result<()> {
        match self.role {
            Role::Segment => self.validate_segment(security)?,
            Role::Master => {
                ensure!(self.masters.is_empty(), "--master is for --role segment");
                // A lone agent shows its name to no other, so any name will do.
                let Some(address) = self.join_address() else { return Ok(()) };
                self.validate_join_listener(address, security)?;
            }
        }
        check_name(hostname).map_err(|why| anyhow!("pass another --hostname: {why}"))?;
        Ok(())
    }

    fn validate_segment(&self, security: &ClusterSecurity) -> Result<()> {
        ensure!(
            self.join_address().is_none(),
            "--cluster-listen is for a master; a segment's agent opens no port"
        );
        let has_credential = self.cluster_token_file.is_some() || security.tls.identity.is_some();
        ensure!(
            security.insecure || self.lacks_master() || has_credential,
            "a master takes no agent without --cluster-token-file or a client certificate; `yagpcc cluster init` makes a token"
        );
        self.master_addresses(security)?;
        Ok(())
    }

    fn validate_join_listener(&self, address: SocketAddr, security: &ClusterSecurity) -> Result<()> {
        ensure!(
            security.tls.authority.is_none() || security.tls.identity.is_some(),
            "on a master, --cluster-tls-ca needs --cluster-tls-cert and --cluster-tls-key"
        );
        if let Some(path) = &self.cluster_token_file {
            Secret::read(path)?;
        }
        JoinListener::guard(&security.tls, security.insecure).server(address)?;
        Ok(())
    }
}
