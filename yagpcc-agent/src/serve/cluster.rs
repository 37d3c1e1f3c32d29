//! Wiring of the agent's role in its cluster: what a master and a segment's agent run, and how each stops.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use yagpcc_api::{Api, JoinListener};
use yagpcc_cluster::{
    CaptureWorker, ClusterNode, Link, Master, MasterAddress, MemberIdentity, Outbox, SegmentHost, Shutdown,
    Tuner, into_outbox,
};
use yagpcc_host::LocalHost;
use yagpcc_model::Sink;
use yagpcc_net::Secret;

use crate::{config::Config, options::Role, signals::StopSignals};

/// How long a master waits after a request to stop, so that the request can be answered.
const STOP_REPLY_DELAY: Duration = Duration::from_millis(100);

/// What a role needs before the collector starts.
pub enum PreparedRole {
    Master { join_listener: Option<Box<JoinListener>> },
    Segment { masters: Vec<MasterAddress>, outbox: Arc<Mutex<Outbox>>, shutdown: Shutdown },
}

impl PreparedRole {
    pub fn new(config: &Config) -> Result<Self> {
        match config.cluster.role {
            Role::Master => Ok(Self::Master { join_listener: bind_join_listener(config)? }),
            Role::Segment => Self::segment(config),
        }
    }

    fn segment(config: &Config) -> Result<Self> {
        let options = &config.cluster;
        let max_bytes = options.report_buffer.as_u64().try_into().unwrap_or(usize::MAX);
        let outbox = if options.lacks_master() { Outbox::adrift() } else { Outbox::new(max_bytes) };
        Ok(Self::Segment {
            masters: options.master_addresses(&config.cluster_security())?,
            outbox: Arc::new(Mutex::new(outbox)),
            shutdown: Shutdown::new(options.shutdown_grace, options.shutdown_deadline),
        })
    }

    /// Where the collector's reports go. `local` leads to this host's store.
    pub fn sink(&self, local: Sink) -> Sink {
        match self {
            Self::Master { .. } => local,
            Self::Segment { outbox, .. } => into_outbox(outbox, local),
        }
    }

    /// Starts the cluster node. Also returns the listener on which other agents join it, if there is one.
    pub fn start(self, config: &Config, tuner: Tuner) -> Result<(ClusterNode, Option<Box<JoinListener>>)> {
        let identity =
            MemberIdentity { host: config.hostname.clone(), group: config.cluster.host_group.clone() };
        match self {
            Self::Master { join_listener } => {
                let master = Master::start(identity, tuner)?;
                Ok((ClusterNode::Master(master), join_listener))
            }
            Self::Segment { masters, outbox, shutdown } => {
                let host = SegmentHost {
                    capture_worker: CaptureWorker::new(tuner.collector.clone()),
                    local_host: LocalHost::start(tuner.collector.servers.clone())?,
                    outbox,
                    tuner,
                    shutdown,
                    abandoned: OnceLock::new(),
                };
                Ok((ClusterNode::Segment(Link::new(identity, masters, host)), None))
            }
        }
    }
}

fn bind_join_listener(config: &Config) -> Result<Option<Box<JoinListener>>> {
    let Some(address) = config.cluster.join_address() else { return Ok(None) };
    let security = config.cluster_security();
    let token = match &config.cluster.cluster_token_file {
        Some(path) => Some(Secret::read(path)?),
        // With an authority, agents show a certificate in place of a token.
        None if security.insecure || security.tls.authority.is_some() => None,
        None => Some(Secret::read_or_make(&config.state_directory.join("cluster.token"))?),
    };
    let listener = JoinListener::bind(address, &security.tls, token, security.insecure)?;
    Ok(Some(Box::new(listener)))
}

/// What asked the agent to stop.
#[derive(Clone, Copy)]
pub enum StoppedBy {
    Signal,
    /// `yagpcc cluster stop-agent`, or the same call from another client.
    Request,
}

/// Runs the cluster node until the agent has been asked to stop, and has wound down.
pub async fn run_until_stopped(
    api: &Api,
    join_listener: Option<Box<JoinListener>>,
    signals: StopSignals,
) -> Result<StoppedBy> {
    match &api.node {
        ClusterNode::Master(master) => run_master(master, api, join_listener, signals).await,
        ClusterNode::Segment(link) => Ok(run_segment(link, api, signals).await),
    }
}

/// Runs a master. It goes on accepting reports while it winds down.
async fn run_master(
    master: &Arc<Master>,
    api: &Api,
    join_listener: Option<Box<JoinListener>>,
    mut signals: StopSignals,
) -> Result<StoppedBy> {
    let mut stopped_by = StoppedBy::Request;
    let accept_agents = async {
        let Some(listener) = join_listener else { return std::future::pending().await };
        listener.serve(Arc::clone(master)).await
    };
    let run_and_wind_down = async {
        tokio::select! {
            () = signals.next() => stopped_by = StoppedBy::Signal,
            () = master.run() => tokio::time::sleep(STOP_REPLY_DELAY).await,
        }
        api.health.begin_shutdown();
        api.collector.finish().await;
        master.await_last_reports().await;
    };
    tokio::select! {
        () = run_and_wind_down => {}
        served = accept_agents => served.context("cannot go on taking agents")?,
    }
    Ok(stopped_by)
}

/// Runs a segment's agent. The first signal begins a graceful shutdown, and a further one cuts it short.
async fn run_segment(link: &Link<SegmentHost>, api: &Api, mut signals: StopSignals) -> StoppedBy {
    let mut stopped_by = StoppedBy::Request;
    let shutdown = &link.local.shutdown;
    let handle_signals = async {
        signals.next().await;
        // If a request came first, the exit code still says so.
        if shutdown.schedule().is_none() {
            stopped_by = StoppedBy::Signal;
        }
        shutdown.begin(None);
        loop {
            signals.next().await;
            shutdown.begin(Some(Duration::ZERO));
        }
    };
    let wind_down = async {
        shutdown.begun().await;
        api.health.begin_shutdown();
        link.wind_down(async || api.collector.finish().await).await;
    };
    tokio::select! {
        () = handle_signals => {}
        () = wind_down => {}
        never = link.run() => match never {},
    }
    link.leave().await;
    stopped_by
}
