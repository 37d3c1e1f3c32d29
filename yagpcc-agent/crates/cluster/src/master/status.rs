//! The cluster as the master shows it: the members, against the database's own list of hosts.

use yagpcc_model::{SegmentConfig, Timestamp};
use yagpcc_proto::{
    SegmentKey,
    ext::v1::{ClusterStatus, HostHealth},
};
use yagpcc_store::Store;

use super::{
    agent::Master,
    hosts::{Departure, MasterState},
};
use crate::{
    protocol::millis,
    statestore::SUSPECT_AFTER,
    status::{HostState, HostTable, describe_members, is_reporting, problems},
    store_access,
};

impl Master {
    pub(crate) fn status(&self) -> ClusterStatus {
        let own_name = &self.identity.host;
        let (mut status, mut hosts) = describe_agents(&mut self.state.lock());
        status.role = if store_access::is_standby(&self.tuner.store) { "standby" } else { "master" }.into();
        status.settings = self.tuner.in_force.lock().shown().collect();
        store_access::read(&self.tuner.store, |store| {
            let health =
                HostHealth { resources: self.local_host.resources(), ..problems::collector_health(store) };
            hosts.get_or_add(own_name, HostState::Alive).health = Some(health);
            add_lags(store, own_name, &mut hosts);
            status.problems = problems::found_by(hosts.reporting());
            place_segments(store, own_name, &mut status, &mut hosts);
            if lacks_coordinator(store, &hosts) {
                problems::add_absent_coordinator(
                    &mut status.problems,
                    store.servers().last_coordinator(),
                    own_name,
                );
            }
        });
        ClusterStatus { hosts: hosts.into_rows(), ..status }
    }
}

/// Describes the statestore, and every agent that is a member or has been one.
fn describe_agents(state: &mut MasterState) -> (ClusterStatus, HostTable) {
    let (mut status, mut hosts) = describe_members(state.current_membership());
    status.topics = state.statestore.topic_statuses();
    status.subscribers = state.statestore.subscriber_statuses();
    for (name, known) in &state.hosts {
        hosts.get_or_add(name, HostState::Alive).health.clone_from(&known.health);
        match known.departure {
            Some(Departure::Failed) => hosts.set_state(name, HostState::Failed),
            Some(Departure::Stopped) => hosts.set_state(name, HostState::Stopped),
            None => {}
        }
    }
    for subscriber in &status.subscribers {
        // The limit also counts the heartbeat that is due.
        if subscriber.missed_heartbeats + 1 >= SUSPECT_AFTER {
            hosts.set_state(&subscriber.host, HostState::Suspect);
        }
    }
    // The rest of a silent host's health is shown as last heard, but its CPU and memory would pass for present.
    for host in hosts.rows_mut().filter(|host| !is_reporting(host)) {
        if let Some(health) = &mut host.health {
            health.resources = None;
        }
    }
    (status, hosts)
}

/// Gives each host the age of its figures.
fn add_lags(store: &Store, own_name: &str, hosts: &mut HostTable) {
    let now = Timestamp::now();
    for host in hosts.rows_mut() {
        // The store knows its own host by no name.
        let key = if host.name == own_name { None } else { Some(host.name.as_str().into()) };
        let through = store.coverage().through(&key).filter(|through| through.0 > 0);
        host.lag_ms = through.map(|through| millis(now.since(through)));
    }
}

/// Tells whether this is a Greenplum cluster whose master has neither a coordinator nor a standby.
fn lacks_coordinator(store: &Store, hosts: &HostTable) -> bool {
    let has_segments = hosts.has_several() || store.servers().iter().any(|server| server.info.is_greenplum());
    let has_coordinator = store.servers().iter().any(|server| server.info.is_coordinator());
    has_segments && !has_coordinator && !store.servers().collector().has_standby()
}

/// Gives each segment of `gp_segment_configuration` to its host, and lists those that are down.
fn place_segments(store: &Store, own_name: &str, status: &mut ClusterStatus, hosts: &mut HostTable) {
    let without_agent = if status.recovering { HostState::Awaited } else { HostState::NoAgent };
    for segment in store.servers().iter().flat_map(|server| server.segments.iter()) {
        let is_watched = store.coverage().follower(segment).is_some();
        let last_watcher =
            store.coverage().last_follower(segment).map(|host| host.as_deref().unwrap_or(own_name));
        // An agent's name need not be the name that the database has for its host.
        let host = match last_watcher {
            Some(name) if is_watched || hosts.is_reporting(name) => name,
            _ if segment.is_stopped_here => own_name,
            _ => &segment.host,
        };
        if !is_watched && let Some(message) = describe_unwatched(segment, host, hosts) {
            problems::add_down_segment(&mut status.problems, segment, host, message);
        }
        if segment.is_primary {
            let key = SegmentKey { dbid: segment.key.dbid, segindex: segment.key.index };
            hosts.get_or_add(host, without_agent).segments.push(key);
        }
    }
}

/// Says what is wrong with a segment that no agent watches, if the fault may be the segment's.
fn describe_unwatched(segment: &SegmentConfig, host: &str, hosts: &HostTable) -> Option<&'static str> {
    if !segment.is_up {
        Some("is marked down in gp_segment_configuration")
    } else if !segment.is_primary || !hosts.is_reporting(host) {
        None
    } else if segment.is_stopped_here {
        Some("is down")
    } else {
        Some("is down, or its host's agent does not watch it")
    }
}
