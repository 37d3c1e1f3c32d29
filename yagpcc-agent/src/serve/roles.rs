//! The flags that give an agent its part in a cluster, and what each part runs.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use parking_lot::Mutex;
use yagpcc_api::{Health, JoinListener};
use yagpcc_cluster::{
    CaptureWorker, ClusterNode, Link, Master, MasterAddress, MemberIdentity, Outbox, SegmentHost, Shutdown,
    Tuner, check_name, into_outbox,
};
use yagpcc_model::Sink;
use yagpcc_net::{Bearer, CLUSTER_PORT, Secret, TlsFiles};

use super::options::{AddressOrOff, address_or_off};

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
    #[arg(long, env = "YAGPCC_CLUSTER_LISTEN", value_name = "ADDR", value_parser = address_or_off)]
    cluster_listen: Option<AddressOrOff>,
    /// On a segment's host: the master, as HOST or HOST:PORT; repeat it for the standby's
    #[arg(long = "master", env = "YAGPCC_MASTER", value_delimiter = ',', value_name = "ADDR")]
    masters: Vec<String>,
    /// The token that agents join with [default on a master with no authority: cluster.token in the state directory]
    #[arg(long, env = "YAGPCC_CLUSTER_TOKEN_FILE", value_name = "FILE")]
    cluster_token_file: Option<PathBuf>,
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
    report_buffer: ByteSize,
    /// When asked to stop, how long a segment's agent goes on following running statements
    #[arg(long, env = "YAGPCC_SHUTDOWN_GRACE", default_value = "10s", value_name = "TIME", value_parser = yagpcc_model::duration::parse)]
    shutdown_grace: Duration,
    /// After this it exits, whatever is undelivered
    #[arg(long, env = "YAGPCC_SHUTDOWN_DEADLINE", default_value = "30s", value_name = "TIME", value_parser = yagpcc_model::duration::parse)]
    shutdown_deadline: Duration,
    /// The exit code after `yagpcc cluster stop-agent`, by which a supervisor can tell not to restart it
    #[arg(long, env = "YAGPCC_STOP_AGENT_EXIT_CODE", default_value_t = 0, value_name = "CODE")]
    pub stop_agent_exit_code: u8,
}

/// A role whose flags have been checked and whose port is bound, before anything attaches.
pub enum Prepared {
    Master(Option<Box<JoinListener>>),
    Segment(Vec<MasterAddress>, Arc<Mutex<Outbox>>, Shutdown),
}

impl ClusterOptions {
    fn master_address(&self, name: &str, tls: &TlsFiles, insecure: bool) -> Result<MasterAddress> {
        let name = name.trim();
        let has_port = name.rsplit_once(':').is_some_and(|(_, port)| !port.contains(['/', ']']));
        let address = if has_port { name.into() } else { format!("{name}:{CLUSTER_PORT}") };
        let endpoint = tls
            .endpoint(&address)?
            .filter(|it| it.uri().port().is_some() && it.uri().host().is_some_and(|host| !host.is_empty()));
        let endpoint = endpoint.with_context(|| format!("--master {name:?} is not HOST or HOST:PORT"))?;
        let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
        ensure!(
            insecure
                || tls.applies_to(&address)
                || host == "localhost"
                || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()),
            "{name} is another host, which needs TLS; use what `yagpcc cluster init` makes, or pass --cluster-tls-ca, or --insecure"
        );
        Ok(MasterAddress {
            name: address,
            endpoint,
            bearer: Bearer::read(self.cluster_token_file.as_deref())?,
        })
    }

    pub fn is_adrift(&self) -> bool {
        self.role == Role::Segment && self.masters.is_empty()
    }

    /// `api_tls` stands in where the cluster has no TLS files of its own.
    fn tls(&self, api_tls: &TlsFiles) -> TlsFiles {
        let own = TlsFiles {
            identity: self.cluster_tls_cert.clone().zip(self.cluster_tls_key.clone()),
            authority: self.cluster_tls_ca.clone(),
        };
        if own.identity.is_some() || own.authority.is_some() { own } else { api_tls.clone() }
    }

    fn master_addresses(&self, tls: &TlsFiles, insecure: bool) -> Result<Vec<MasterAddress>> {
        self.masters.iter().map(|name| self.master_address(name, tls, insecure)).collect()
    }

    /// Finds what is wrong without binding or writing anything.
    pub fn check(&self, api_tls: &TlsFiles, insecure: bool, hostname: &str) -> Result<()> {
        let tls = self.tls(api_tls);
        if self.role == Role::Segment {
            ensure!(
                self.cluster_listen.flatten().is_none(),
                "--cluster-listen is for a master; a segment's agent opens no port"
            );
            ensure!(
                insecure || self.is_adrift() || self.cluster_token_file.is_some() || tls.identity.is_some(),
                "a master takes no agent without --cluster-token-file or a client certificate; `yagpcc cluster init` makes a token"
            );
            self.master_addresses(&tls, insecure)?;
        } else {
            ensure!(self.masters.is_empty(), "--master is for --role segment");
            let Some(address) = self.cluster_listen.flatten() else { return Ok(()) };
            ensure!(
                tls.authority.is_none() || tls.identity.is_some(),
                "on a master, --cluster-tls-ca needs --cluster-tls-cert and --cluster-tls-key"
            );
            self.cluster_token_file.as_deref().map(Secret::read).transpose()?;
            JoinListener::guard(&tls, insecure).server(address, false)?;
        }
        check_name(hostname).map(drop).map_err(|why| anyhow!("pass another --hostname: {why}"))
    }

    /// For flags that have passed [`Self::check`].
    pub fn prepare(&self, api_tls: &TlsFiles, insecure: bool, state: &Path) -> Result<Prepared> {
        let tls = self.tls(api_tls);
        if self.role == Role::Segment {
            let limit = self.report_buffer.as_u64().try_into().unwrap_or(usize::MAX);
            let outbox = if self.is_adrift() { Outbox::adrift() } else { Outbox::new(limit) };
            return Ok(Prepared::Segment(
                self.master_addresses(&tls, insecure)?,
                Arc::new(outbox.into()),
                Shutdown::new(self.shutdown_grace, self.shutdown_deadline),
            ));
        }
        let Some(address) = self.cluster_listen.flatten() else { return Ok(Prepared::Master(None)) };
        let token = match &self.cluster_token_file {
            Some(path) => Some(Secret::read(path)?),
            None if insecure || tls.authority.is_some() => None,
            None => Some(Secret::read_or_make(&state.join("cluster.token"))?),
        };
        Ok(Prepared::Master(Some(Box::new(JoinListener::bind(address, &tls, token, insecure)?))))
    }
}

impl Prepared {
    /// `local` leads to this host's store.
    pub fn sink(&self, local: Sink) -> Sink {
        match self {
            Self::Master(_) => local,
            Self::Segment(_, outbox, _) => into_outbox(outbox, local),
        }
    }

    pub fn start(
        self,
        identity: MemberIdentity,
        tuner: Tuner,
    ) -> Result<(ClusterNode, Option<Box<JoinListener>>)> {
        Ok(match self {
            Self::Master(listener) => (ClusterNode::Master(Master::start(identity, tuner)?), listener),
            Self::Segment(masters, outbox, shutdown) => (
                ClusterNode::Segment(Link::new(
                    identity,
                    masters,
                    SegmentHost {
                        station: CaptureWorker::new(tuner.collector.clone()),
                        outbox,
                        tuner,
                        shutdown,
                        abandoned: OnceLock::new(),
                    },
                )),
                None,
            ),
        })
    }
}

/// What asked the agent to stop.
#[derive(Clone, Copy)]
pub enum StoppedBy {
    Signal,
    /// `yagpcc cluster stop-agent`, or the same call from another client.
    Request,
}

/// Plays the part until the agent is asked to stop, by `signal` or through the API, and has wound down.
pub async fn play(
    node: &ClusterNode,
    listener: Option<Box<JoinListener>>,
    health: &Health,
    mut signal: impl AsyncFnMut(),
    stop_collecting: impl AsyncFnOnce(),
) -> Result<StoppedBy> {
    let mut stopped_by = StoppedBy::Request;
    match node {
        ClusterNode::Master(master) => {
            let joining = async {
                let Some(listener) = listener else { return std::future::pending().await };
                listener.serve(Arc::clone(master)).await
            };
            let winding_down = async {
                tokio::select! {
                    () = signal() => stopped_by = StoppedBy::Signal,
                    // The call that asked for it needs a moment to be answered.
                    () = master.run() => tokio::time::sleep(Duration::from_millis(100)).await,
                }
                health.begin_shutdown();
                stop_collecting().await;
                master.await_last_reports().await;
            };
            tokio::select! {
                () = winding_down => {}
                served = joining => served.context("cannot go on taking agents")?,
            }
        }
        ClusterNode::Segment(link) => {
            let shutdown = &link.local.shutdown;
            let signals = async {
                signal().await;
                if shutdown.schedule().is_none() {
                    stopped_by = StoppedBy::Signal;
                }
                shutdown.begin(None);
                loop {
                    signal().await;
                    shutdown.begin(Some(Duration::ZERO));
                }
            };
            let winding_down = async {
                shutdown.begun().await;
                health.begin_shutdown();
                link.wind_down(stop_collecting).await;
            };
            tokio::select! {
                () = signals => {}
                () = winding_down => {}
                never = link.run() => match never {},
            }
            link.leave().await;
        }
    }
    Ok(stopped_by)
}
