//! Which sessions have which processes on which host.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use tonic::Status;
use yagpcc_model::{
    HostCoverage, Metric, MetricSet, Metrics, Owner, SegmentHosts, SegmentKey, SessionKey, Statement,
    Timestamp, UNNUMBERED,
};
use yagpcc_proto::{SegmentProcess, ext::v1::Host};
use yagpcc_store::{KnownServer, LiveSession, Store};

use crate::api::Api;

/// A host whose figures are older than this is missing from those of running statements.
const MAX_LAG_MILLIS: u64 = 3000;

/// What is copied out of the store for one session.
pub struct SessionCopy {
    pub key: SessionKey,
    pub owner: Arc<Owner>,
    pub state: String,
    /// Its top-level statement, while it has one.
    pub running: Option<Arc<Statement>>,
    /// The hosts that have their part in `running`.
    pub coverage: HostCoverage,
    hosts: SegmentHosts,
    /// The segment of its backend's server.
    segment: SegmentKey,
    /// The pid of its backend's postmaster.
    postmaster: i32,
    /// The pid of its backend, or 0 if that is not known.
    pid: i32,
    /// Whether its backend is gone, and some of its executors are not.
    is_orphaned: bool,
}

impl SessionCopy {
    fn of(session: &LiveSession, store: &Store, own_name: &str, now: Timestamp) -> Self {
        let running = session.stack.first().cloned();
        let server = store.server_of(session);
        Self {
            key: session.key,
            owner: Arc::clone(&session.login.owner),
            state: session.state().name.into(),
            coverage: store.coverage_of(running.as_deref().and_then(Statement::work_span), own_name, now),
            running,
            hosts: store.segment_hosts(session.key),
            segment: server.and_then(|server| server.info.segment).unwrap_or(SegmentKey::COORDINATOR),
            postmaster: session.login.postmaster,
            pid: session.login.pid,
            is_orphaned: session.is_orphaned,
        }
    }

    /// The name of the agent that follows one of its segments.
    fn agent_of<'a>(&'a self, segment: SegmentKey, own_name: &'a str) -> &'a str {
        self.hosts.agents.get(&segment).map_or(own_name, |name| name)
    }
}

/// What a running statement has done on one host.
#[derive(Default)]
pub struct WorkOnHost {
    /// The sum over its processes. That of memory covers only those that are still at work.
    pub metrics: Metrics,
    pub running_slices: usize,
    /// A slice, a segment and its CPU time, for each executor.
    pub cpu_times: Vec<(i32, SegmentKey, u64)>,
}

/// Adds the figures of other processes on the same host. A host holds the sum of their memory, whereas merging
/// takes the maximum.
pub fn add_on_host(sum: &mut Metrics, more: &Metrics) {
    let before = sum.clone();
    sum.merge(more);
    for metric in MetricSet::MEMORY.iter() {
        sum[metric] = before[metric].saturating_add(more[metric]);
    }
}

/// One session's part of one host.
pub struct SessionOnHost {
    pub session: Arc<SessionCopy>,
    pub processes: Vec<SegmentProcess>,
    /// Whether it also has a process there whose pid is not known, as with an extension for the only source.
    pub has_unknown_process: bool,
    /// `None` unless it is running a statement that has used the host.
    work: Option<Box<WorkOnHost>>,
}

impl SessionOnHost {
    /// The session's running statement and its work on the host, if it has done any there.
    pub fn running(&self) -> Option<(&Statement, &WorkOnHost)> {
        self.session.running.as_deref().zip(self.work.as_deref())
    }
}

/// One host, and the sessions that are on it.
pub struct PlacedHost {
    pub host: Host,
    /// Whether the store has the host's present sessions and figures.
    pub is_current: bool,
    /// The names that `gp_segment_configuration` has for it.
    configured_names: Vec<String>,
    pub segment_indexes: Vec<i32>,
    pub sessions: BTreeMap<SessionKey, SessionOnHost>,
}

impl PlacedHost {
    fn new(host: Host, own_name: &str) -> Self {
        let is_fresh = host.lag_ms.is_some_and(|lag| lag <= MAX_LAG_MILLIS);
        Self {
            is_current: host.name == own_name || (yagpcc_cluster::is_reporting(&host) && is_fresh),
            configured_names: Vec::new(),
            segment_indexes: host.segments.iter().map(|segment| segment.segindex).collect(),
            host,
            sessions: BTreeMap::new(),
        }
    }

    fn entry(&mut self, session: &Arc<SessionCopy>) -> &mut SessionOnHost {
        self.sessions.entry(session.key).or_insert_with(|| SessionOnHost {
            session: Arc::clone(session),
            processes: Vec::new(),
            has_unknown_process: false,
            work: None,
        })
    }

    fn add_process(&mut self, session: &Arc<SessionCopy>, segment: SegmentKey, pid: i32, postmaster: i32) {
        let entry = self.entry(session);
        if !(1..UNNUMBERED).contains(&pid) {
            entry.has_unknown_process = true;
            return;
        }
        entry.processes.push(SegmentProcess {
            gp_segment_id: segment.index.into(),
            sess_id: session.key.id.into(),
            pid: pid.into(),
            postmaster_pid: postmaster.into(),
        });
    }

    pub fn goes_by(&self, name: &str) -> bool {
        self.host.name == name || self.configured_names.iter().any(|configured| configured == name)
    }
}

/// Every host of the cluster, by name.
pub struct Placement(pub BTreeMap<String, PlacedHost>);

impl Placement {
    /// Places the sessions that `is_wanted` picks. The agent's own are never among them.
    pub fn of(api: &Api, is_wanted: impl Fn(&LiveSession) -> bool) -> Self {
        let own_name = &*api.identity.hostname;
        let hosts = api.node.status().hosts.into_iter();
        let mut placement =
            Self(hosts.map(|host| (host.name.clone(), PlacedHost::new(host, own_name))).collect());

        let store = api.store.read();
        let now = Timestamp::now();
        let wanted = store.sessions().filter(|session| !session.is_own() && is_wanted(session));
        let sessions: HashMap<_, _> = wanted
            .map(|session| (session.key, Arc::new(SessionCopy::of(session, &store, own_name, now))))
            .collect();
        let executors = store.executors(|key| sessions.contains_key(&key));
        let servers: Vec<_> = store.servers().iter().cloned().collect();
        drop(store);

        placement.add_configuration(&servers, own_name);
        for executor in executors {
            let session = &sessions[&executor.session];
            if let Some(host) = placement.0.get_mut(session.agent_of(executor.id.segment, own_name)) {
                host.add_process(session, executor.id.segment, executor.id.pid, 0);
            }
        }
        for session in sessions.values() {
            if !session.is_orphaned
                && let Some(host) = placement.0.get_mut(own_name)
            {
                host.add_process(session, session.segment, session.pid, session.postmaster);
            }
            placement.add_work(session, own_name);
        }
        placement
    }

    /// Gives the hosts their names in `gp_segment_configuration`, and this one its PostgreSQL servers.
    fn add_configuration(&mut self, servers: &[KnownServer], own_name: &str) {
        let configured: HashMap<_, _> = servers
            .iter()
            .flat_map(|server| server.segments.iter())
            .map(|segment| (segment.key.dbid, &segment.host))
            .collect();
        let takes_clients = servers.iter().any(|server| server.info.takes_clients());
        for placed in self.0.values_mut() {
            let names = placed.host.segments.iter().filter_map(|segment| configured.get(&segment.dbid));
            placed.configured_names = names.map(|&name| name.clone()).collect();
            placed.configured_names.dedup();
            if takes_clients && placed.host.name == own_name {
                placed.segment_indexes.push(SegmentKey::COORDINATOR.index);
            }
            placed.segment_indexes.sort_unstable();
            placed.segment_indexes.dedup();
        }
    }

    /// Divides the figures of a session's running statement among the hosts.
    fn add_work(&mut self, session: &Arc<SessionCopy>, own_name: &str) {
        let Some(statement) = &session.running else { return };
        let slices = statement.processes().slices_by_process(|executor, slice| (executor, slice));
        for ((executor, slice), mut stats) in slices {
            let is_backend = executor.pid == 0;
            let name = if is_backend { own_name } else { session.agent_of(executor.segment, own_name) };
            let Some(host) = self.0.get_mut(name) else { continue };
            let work = host.entry(session).work.get_or_insert_default();

            let is_running = !stats.status.is_final();
            if !is_running {
                stats.metrics.clear(MetricSet::MEMORY);
            }
            add_on_host(&mut work.metrics, &stats.metrics);
            work.running_slices += usize::from(is_running);
            if !executor.segment.is_coordinator() {
                work.cpu_times.push((slice, executor.segment, stats.metrics[Metric::Cpu]));
            }
        }
    }

    /// Keeps the hosts that have this name, as an agent's or else in `gp_segment_configuration`.
    pub fn keep_named(&mut self, name: &str) -> Result<(), Status> {
        let is_an_agents = self.0.contains_key(name);
        self.0.retain(|agent, host| if is_an_agents { agent == name } else { host.goes_by(name) });
        if self.0.is_empty() {
            return Err(Status::not_found("no host has that name; `yagpcc hosts` lists them"));
        }
        Ok(())
    }
}

/// Whether a session counts in a host's figures. Hidden users' do, since they use the host like any other.
pub const fn is_workload(session: &LiveSession) -> bool {
    session.summary.is_client || !session.stack.is_empty()
}
